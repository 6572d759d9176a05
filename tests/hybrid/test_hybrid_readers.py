"""The image and CLEVRER readers of the hybrid networks."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from sfod_lava.errors import InputError
from sfod_lava.hybrid.images import read_class_directories
from sfod_lava.hybrid.reasoning.clevrer import read_split
from sfod_lava.hybrid.reasoning.generated import write_videos


def read_positions(root):
    return [read_split(root, split, 1)[0][0].motion.positions.tolist() for split in ("train", "test")]


def test_splits_with_equal_scene_indices_read_annotations_from_their_directories(tmp_path):
    root = write_videos(tmp_path / "data", {"train": 1, "test": 1})
    expected = read_positions(root)
    assert expected[0] != expected[1]
    (video,) = json.loads((root / "validation.json").read_text())
    (root / "validation").mkdir()
    (root / f"annotation_{video['scene_index']:05}.json").rename(root / "validation/annotation_00000.json")
    (root / "validation.json").write_text(json.dumps([video | {"scene_index": 0}]))
    assert read_positions(root) == expected
    shutil.copytree(root / "validation", root / "backup")
    with pytest.raises(InputError, match="directory with its name"):
        read_split(root, "train", 1)


@pytest.mark.parametrize(
    ("white_level", "dtype", "suffix"),
    [(65535, "u2", "png"), (4095, "u2", "png"), (255, "u2", "png"), (1, "f4", "tif")],
)
def test_images_of_more_than_8_bits_are_scaled_to_8_bits(white_level, dtype, suffix, tmp_path):
    bright = np.arange(1, 65).reshape(8, 8) * 3
    for split, expected in (("train", bright), ("test", bright // 32)):
        (tmp_path / split / "a").mkdir(parents=True)
        Image.fromarray((expected * white_level / 255).astype(dtype)).save(tmp_path / split / f"a/0.{suffix}")
        np.testing.assert_array_equal(read_class_directories(tmp_path, split, (1, 8, 8), 1).pixels[0, 0], expected)


def test_images_outside_the_splits_add_no_class(tmp_path):
    for directory in ("train/a", "runs/plots"):
        (tmp_path / directory).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / directory / "0.png")
    assert read_class_directories(tmp_path, "train", (1, 8, 8), 1).labels.tolist() == [0]
