"""Read a video at any frame rate, interpolating between its frames by optical flow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sfod_lava.errors import InputError
from sfod_lava.events.recording import Size
from sfod_lava.graph.nodes import Array

VIDEO_SUFFIXES = (".mp4", ".avi", ".mov", ".mkv", ".webm", ".m4v")
FLOW_SCALE = 2  # flow is estimated on upscaled frames, because its patches are 8 pixels wide
MIN_FRAME_RATE = 1
MAX_FRAME_RATE = 100_000


def open_video(path: Path) -> Any:
    """Return OpenCV's `VideoCapture`. It gets the path as bytes, since it crashes on a string that is not UTF-8."""
    import cv2

    return cv2.VideoCapture(bytes(path.resolve()))  # type: ignore[call-overload]


class VideoReader:
    """A video file with frames of `size` pixels that are `frame_us` microseconds apart. It can be read once."""

    def __init__(self, path: Path) -> None:
        import cv2

        self.path = path
        self._capture = open_video(path)
        properties = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FPS)
        width, height, frame_rate = map(self._capture.get, properties)
        if not (self._capture.isOpened() and MIN_FRAME_RATE <= frame_rate <= MAX_FRAME_RATE):
            raise InputError(
                f"{path} is not a video that OpenCV can read, with {MIN_FRAME_RATE} to {MAX_FRAME_RATE:,} "
                "frames per second; save it as MP4"
            )
        self.size = Size(int(width), int(height))
        self.frame_us = 1e6 / frame_rate
        self.frames_read = 0

    def read_frames(self, size: Size, interval_us: int) -> Iterator[Array]:
        """Yield a uint8 RGB (H, W, 3) frame of `size` every `interval_us`, from the video's first frame to its last."""
        import cv2

        estimator: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        estimator.setFinestScale(0)
        flow_size = (size.width * FLOW_SCALE, size.height * FLOW_SCALE)
        grid = np.stack(np.meshgrid(*map(np.arange, flow_size)), 2).astype(np.float32)

        def estimate_flow(source: Array, target: Array) -> Array:
            return estimator.calc(*(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (source, target)), None)

        def apply_flow(image: Array, flow: Array, fraction: float) -> Array:
            coordinates = grid - np.float32(fraction) * flow
            return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)

        previous = None
        time_us = 0
        while True:
            is_read, decoded = self._capture.read()
            if not is_read:
                return
            current = cv2.cvtColor(cv2.resize(decoded, flow_size, interpolation=cv2.INTER_AREA), cv2.COLOR_BGR2RGB)
            if previous is None:
                previous = current
            flows = None
            # `fraction` is the position of `time_us` between the previous frame (0) and the current one (1).
            while (fraction := time_us / self.frame_us - self.frames_read + 1) <= 1 + 1e-9:
                flows = flows or (estimate_flow(previous, current), estimate_flow(current, previous))
                warped_previous = apply_flow(previous, flows[0], fraction)
                warped_current = apply_flow(current, flows[1], 1 - fraction)
                blended = cv2.addWeighted(warped_previous, 1 - fraction, warped_current, fraction, 0)
                yield cv2.resize(blended, size, interpolation=cv2.INTER_AREA)
                time_us += interval_us
            previous = current
            self.frames_read += 1
