"""Reading a video and its box file as a clip of images, events and boxes."""

import numpy as np
import pytest

from sfod_lava.errors import InputError
from sfod_lava.events import Size
from sfod_lava.events.video_reader import VideoReader
from sfod_lava.hybrid.sensing.videos import read_track, read_video_clip
from tests.support.hybrids import FRAME_COUNT, PIXELS_PER_FRAME, write_video


@pytest.fixture
def video(tmp_path):
    return write_video(tmp_path)


def test_interpolated_images_follow_the_motion_instead_of_blending(video):
    images = np.array(list(VideoReader(video).read_frames(Size(96, 64), 20_000)), float)
    assert len(images) == 2 * FRAME_COUNT - 1
    expected = np.roll(images[2], PIXELS_PER_FRAME // 4, axis=1)
    assert np.abs(images[3] - expected).mean() < np.abs((images[2] + images[4]) / 2 - expected).mean() / 2


def test_events_lie_inside_the_moving_box(video):
    clip = read_video_clip(video, Size(96, 64), 25, 5000, np.random.default_rng(0))
    np.testing.assert_allclose(clip.boxes[[0, 4, -1], 0], [(10, 20, 30, 40), (12, 20, 32, 40), (30, 20, 50, 40)])
    left, _, right, _ = clip.boxes[clip.events.t // 5000, 0].T
    assert np.mean((clip.events.x > left - 3) & (clip.events.x < right + 3)) > 0.85
    assert clip.events.x[clip.events.on].mean() > clip.events.x[~clip.events.on].mean() + 5


def test_mismatched_boxes_and_invalid_videos_are_rejected(video):
    boxes = video.with_suffix(".txt")
    boxes.write_text(boxes.read_text() * 2)
    with pytest.raises(InputError, match=r"6 frames, but .* 12 boxes"):
        read_video_clip(video, Size(96, 64), 25, 5000, np.random.default_rng(0))
    for box in ("2000,900,50,50", "0.3,0.4,0.1,0.2"):
        boxes.write_text(box)
        with pytest.raises(InputError, match="at most a pixel of the 192x128 video"):
            read_video_clip(video, Size(96, 64), 25, 5000, np.random.default_rng(0))
    video.write_text("no video")
    with pytest.raises(InputError, match="not a video"):
        VideoReader(video)


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2,3,4\n5,6,7,8",
        "1.5\t2\t3\t4\r\n\r\n5\t6\t7\t8\r\n",
        "\ufeffMy track\nX;Y;Width;Height\n1,5;2;3;4\n;;;\n5;6;7;8\n",
        "# x y w h\n1.5,2,3,4\n5,6,7,8",
        "frame,h,w,y,x\n0,4,3,2,1.5\n1,8,7,6,5\n",
    ],
)
def test_box_files_are_read_with_any_separator_title_and_header(tmp_path, text):
    (tmp_path / "a.csv").write_text(text, "utf-8", newline="")
    assert read_track(tmp_path / "a.csv").tolist() == [[1.5, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize(
    "text",
    ["x1,y1,x2,y2\n1,2,3,4", "1,2,3,4\n1,2,3", "1,2,3,4\n0,0,0,0", "1 2 3 4 5\n1 2 3 4", "x1 y1 x2 y2\n1 2 3 4", ""],
)
def test_ambiguous_or_malformed_box_files_are_rejected(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=r"a\.txt"):
        read_track(tmp_path / "a.txt")
