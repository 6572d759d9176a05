"""Reading image data sets: layouts, sources, ignore regions and optical flow."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from sfod_lava import api
from sfod_lava.datasets.canvases import FLOW_STRIDE, load_canvases
from sfod_lava.datasets.images import OTHER_CLASS, ImageDataSet
from sfod_lava.datasets.settings import ImageSettings
from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.events.boxes import IGNORE, IGNORE_CLASS_BASE
from tests.support.image_sets import (
    CLASSES,
    HEIGHT,
    OBJECTS,
    VIDEO_SHIFT,
    WIDTH,
    draw_image,
    format_voc,
    write_coco,
    write_file,
    write_mot,
    write_voc,
    write_yolo,
)

CANVAS = Size(240, 120)


def read_dataset(root, **settings):
    return ImageDataSet.find_dataset(root, ImageSettings(**{"aliases": {"pedestrian": "person"}} | settings))


def read_class_column(dataset, classes=CLASSES):
    return dataset.build_labels(dataset.get_images("train"), classes)[..., 4].tolist()


@pytest.mark.parametrize("write_layout", [write_voc, write_yolo, write_coco, write_mot])
def test_every_layout_gives_the_same_images_and_boxes(tmp_path, write_layout):
    dataset = read_dataset(write_layout(tmp_path, {"train": 3, "val": 2}))
    assert {split: len(images) for split, images in dataset.entries.items()} == {"train": 3, "val": 2}
    assert dataset.classes == CLASSES
    images = dataset.get_images("val")
    labels = dataset.build_labels(images, CLASSES) * (WIDTH, HEIGHT, WIDTH, HEIGHT, 1)
    expected = [(*box, CLASSES.index(name)) for name, box in OBJECTS]
    np.testing.assert_allclose(labels, [expected] * 2, atol=1e-4)
    records = load_canvases(images, CANVAS)
    np.testing.assert_array_equal(records["pixels"][1, 0, :, :WIDTH], draw_image())
    assert records["size"].tolist() == [[WIDTH, HEIGHT]] * 2


def test_difficult_objects_and_crowds_are_ignored_for_their_class(tmp_path):
    write_voc(tmp_path / "a", {"train": 1}, difficult=["car"])
    write_coco(tmp_path / "b", {"train": 1}, crowds=["person"])
    assert read_class_column(read_dataset(tmp_path)) == [[IGNORE_CLASS_BASE, 1], [0, IGNORE_CLASS_BASE - 1]]


def test_classes_outside_the_network_are_background_unless_ignored(tmp_path):
    write_voc(tmp_path, {"train": 1})
    assert read_class_column(read_dataset(tmp_path), ["person"]) == [[OTHER_CLASS, 0]]
    assert read_class_column(read_dataset(tmp_path, ignored=["Car"]), ["person"]) == [[IGNORE, 0]]


@pytest.mark.parametrize(
    ("row_ends", "expected"),
    [
        # Visible, hidden, excluded, a reflection, an occluder and a car, in MOT16's columns.
        (["1,1,0.36", "1,1,0.34", "0,1,1", "0,12,1", "0,9,1", "0,3,1"], [1, -11, -11, -11, 0]),
        # MOT15 labels no cars, so a last row ignores them in the whole frame.
        (["1,-1,-1,-1", "0,3.2,16.3,0.4"], [1, -11, -10]),
    ],
)
def test_mot_confidence_class_and_visibility_select_the_ignored_boxes(tmp_path, row_ends, expected):
    write_mot(tmp_path, {"train": 1})
    write_file(tmp_path / "train/sequence/gt/gt.txt", "\n".join(f"1,1,5,5,20,40,{end}" for end in row_ends))
    assert read_class_column(read_dataset(tmp_path)) == [expected]


def test_class_list_declares_classes_that_never_occur(tmp_path):
    write_voc(tmp_path, {"train": 1}, OBJECTS[:1])
    assert read_class_column(read_dataset(tmp_path)) == [[0, IGNORE_CLASS_BASE - 1]]
    write_file(tmp_path / "classes.txt", "car\nperson\n")
    assert read_class_column(read_dataset(tmp_path)) == [[0]]


@pytest.mark.parametrize("as_video", [False, True])
def test_video_frames_get_their_optical_flow(tmp_path, as_video):
    dataset = read_dataset(write_mot(tmp_path, {"train": 5}, VIDEO_SHIFT, as_video), frame_step=2)
    records = load_canvases(dataset.get_images("train"), CANVAS)
    assert records["has_flow"].tolist() == [False, True, True]
    assert records["flow"][2, :, 80 // FLOW_STRIDE, 64 // FLOW_STRIDE] == pytest.approx([VIDEO_SHIFT, 0], abs=0.2)
    difference = records["pixels"][2, 0, :, :WIDTH].astype(int) - draw_image(shift=4 * VIDEO_SHIFT)
    assert np.abs(difference).mean() < 3


def test_exif_orientation_and_16_bit_pixels_decode_to_the_original_image(tmp_path):
    write_yolo(tmp_path, {"train": 2})
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate clockwise to display
    Image.fromarray(np.rot90(draw_image())).save(tmp_path / "images/train/0.png", exif=exif)
    write_file(tmp_path / "images/train/1.png", draw_image().astype(np.uint16) * 257)
    pixels = load_canvases(read_dataset(tmp_path).get_images("train"), CANVAS)["pixels"]
    np.testing.assert_allclose(pixels[:, 0, :, :WIDTH], [draw_image().astype(int)] * 2, atol=2)


def test_replaced_image_is_decoded_again(tmp_path):
    images = read_dataset(write_voc(tmp_path, {"train": 1})).get_images("train")
    load_canvases(images, CANVAS)
    write_file(images[0].path, np.full((HEIGHT, WIDTH), 7, np.uint8))
    assert (load_canvases(images, CANVAS)["pixels"] == 7).all()


def test_sources_are_weighted_and_each_contributes_to_the_validation_split(tmp_path):
    write_voc(tmp_path / "Photos", {"train": 4})
    write_mot(tmp_path / "video", {"train": 4})
    write_yolo(tmp_path / "unused", {"train": 1})
    dataset = read_dataset(tmp_path, weights={"photos": 3, "unused": 0})
    dataset.reserve_validation_split(0.25)
    assert dataset.get_weights("train").tolist() == [3, 3, 3, 1, 1, 1]
    assert [image.path.name for image in dataset.get_images("val")] == ["train3.png", "000004.png"]
    assert api.inspect(tmp_path)["sources"] == {"photos": 4, "unused": 1, "video": 4}


def test_recordings_take_precedence_over_their_preview_images(tmp_path):
    write_file(tmp_path / "xml/train/clip.xml", format_voc())
    write_file(tmp_path / "xml/train/clip.png", draw_image())
    assert read_dataset(tmp_path) is not None
    write_file(tmp_path / "events/train/clip.csv", "t,x,y,p\n1,2,3,1\n")
    assert read_dataset(tmp_path) is None


@pytest.mark.parametrize(
    ("write_layout", "path", "contents", "message"),
    [
        (write_voc, "JPEGImages/train0.png", "text", "cannot be decoded"),
        (write_voc, "Annotations/train0.xml", format_voc([("car", (0, 0, "nan", 5))]), "missing or infinite"),
        (write_yolo, "labels/train/0.txt", "2 0.5 0.5 0.2 0.2", "class id 2"),
        (write_yolo, "data.yaml", "names: [dog, cat]", "images.aliases"),
        (write_yolo, "data.yaml", "names: [", "must be YAML"),
        (write_coco, "annotations/instances_train2017.json", '{"images": [', "not COCO JSON"),
        (write_mot, "train/sequence/gt/gt.txt", "", "comma-separated"),
        (write_mot, "train/sequence/gt/gt.txt", "1,1,5,5,20,40,1,1,1\n#REF!,1,5,5,20,40,1,1,1", "#REF!"),
        (write_mot, "train/sequence/gt/gt.txt", "1,1,5,5,20,40,1,1,nan", "infinite value in row 1"),
        (write_mot, "train/sequence/gt/gt.txt", "9,1,5,5,20,40,1,1,1", "labels 9 frames"),
        (write_mot, "train/sequence/gt/gt.txt", "1,1,5,5,20,40,1,20,1", "class id 20"),
        (write_mot, "train/sequence/seqinfo.ini", "[Sequence]\nimWidth=0", "imWidth"),
    ],
)
def test_corrupted_file_raises_an_error_that_names_the_cause(tmp_path, write_layout, path, contents, message):
    write_layout(tmp_path, {"train": 2})
    write_file(tmp_path / path, contents)
    with pytest.raises(InputError, match=re.escape(message)):
        dataset = read_dataset(tmp_path)
        read_class_column(dataset)
        load_canvases(dataset.get_images("train"), CANVAS)


def test_missing_images_and_unknown_sources_are_errors(tmp_path):
    write_coco(tmp_path, {"train": 2})
    with pytest.raises(InputError, match=r"images\.weights names misspelt"):
        read_dataset(tmp_path, weights={"misspelt": 2})
    shutil.copy(tmp_path / "annotations/instances_train2017.json", tmp_path / "annotations/instances_val2017.json")
    with pytest.raises(InputError, match="listed 2 times"):
        read_dataset(tmp_path)
    (tmp_path / "train2017/1.png").unlink()
    with pytest.raises(InputError, match="matches 0 files"):
        read_dataset(tmp_path)
