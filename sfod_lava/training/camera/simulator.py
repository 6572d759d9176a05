"""Convert labelled images to labelled event windows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sfod_lava.datasets.images import OTHER_CLASS
from sfod_lava.datasets.protocols import EvaluationProtocol
from sfod_lava.datasets.settings import ImageSettings
from sfod_lava.events.boxes import PADDING
from sfod_lava.graph.network import Encoder
from sfod_lava.training.camera import compositing
from sfod_lava.training.camera.boxes import clip_boxes, mark_small_objects
from sfod_lava.training.camera.compositing import LabelledEvents
from sfod_lava.training.camera.cutouts import insert_cutouts
from sfod_lava.training.camera.motion import MotionModel, upsample_field
from sfod_lava.training.camera.sampling import ParameterSampler
from sfod_lava.training.camera.sensor import SensorModel
from sfod_lava.training.camera.view import ViewTransform, draw_full_view, draw_view

MOTION_STRIDE = 4  # input pixels for one motion vector


class CanvasBatch(NamedTuple):
    """A batch of the fields of `load_canvases`, and the label rows of `ImageDataSet.build_labels`."""

    pixels: Tensor
    flow: Tensor
    size: Tensor
    has_flow: Tensor
    labels: Tensor


@dataclass(frozen=True)
class CameraSimulator:
    """Simulates an event camera that moves over still images or video frames.

    Without `augment`, an image fills the input's height, and the sensor has only noise and dropped events. Objects
    below the size limits of `protocol` become ignore regions. `flip` allows mirroring.
    """

    encoder: Encoder
    settings: ImageSettings
    protocol: EvaluationProtocol
    augment: bool = False
    flip: bool = False

    @property
    def bin_count(self) -> int:
        return self.encoder.steps * self.encoder.micro_bins

    @torch.no_grad()
    def simulate_events(self, frames: CanvasBatch, cutouts: Sequence[Tensor] = ()) -> LabelledEvents:
        """Return one window for each of `frames`. Its labels are those at the end of the window."""
        sampler = ParameterSampler(len(frames.pixels), frames.pixels.device)
        sensor = SensorModel(sampler, self.settings, self.bin_count, self.augment)
        size = sampler.make_pair(self.encoder.width, self.encoder.height)
        with torch.autocast("cuda", enabled=False):
            if self.augment:
                view = draw_view(frames.size, frames.labels, size, self.settings, sampler)
            else:
                view = draw_full_view(frames.size, size, sampler)
            if self.flip:
                view = view.mirror_randomly(size, sampler)
            windows = self._record_view(frames, view, size, sensor, sampler)
            image_box = view.map_boxes(functional.pad(frames.size, (2, 0))[:, None])
            extent = clip_boxes(image_box, functional.pad(size, (2, 0))[None])[:, 0]
            windows = compositing.crop_windows(windows, extent, sampler)
            if self.augment:
                windows = compositing.make_mosaics(windows, extent, self.settings.mosaic, sampler)
                if cutouts:
                    windows = insert_cutouts(windows, cutouts, self.settings.cutouts, size, sampler)
                windows = windows._replace(labels=compositing.mark_invisible_objects(windows, sampler))
            bitmasks = sensor.add_noise(windows.bitmasks)
            if self.augment:
                bitmasks = sensor.simulate_resize(bitmasks)
        return LabelledEvents(bitmasks, mark_small_objects(windows.labels, self.protocol))

    def _record_view(
        self, frames: CanvasBatch, view: ViewTransform, size: Tensor, sensor: SensorModel, sampler: ParameterSampler
    ) -> LabelledEvents:
        """Return the noise-free events of `frames` under `view` and random motion, with labels in input pixels."""

        def make_points(stride: int) -> Tensor:
            coordinates = []
            for length in (self.encoder.width, self.encoder.height):
                point_count = math.ceil(length / stride)
                coordinates.append(sampler.make_centres(point_count) * (length / point_count))
            return torch.stack(torch.meshgrid(*coordinates, indexing="xy"))

        canvas_size = sampler.make_pair(frames.pixels.shape[3], frames.pixels.shape[2])
        boxes = view.map_boxes(frames.labels[..., :4] * frames.size.repeat(1, 2)[:, None])
        classes = frames.labels[..., 4:]
        coarse_points = make_points(MOTION_STRIDE)
        coarse_grid = view.make_grid(coarse_points, canvas_size).permute(0, 2, 3, 1)
        scale = view.scale[..., None, None]
        video_flow = functional.grid_sample(frames.flow.float(), coarse_grid, align_corners=False) / scale
        motion_model = MotionModel(sampler, self.settings, coarse_points, size, self.augment)
        flow = motion_model.draw_flow(video_flow, frames.has_flow, torch.cat([boxes, classes], 2))
        motion = upsample_field(flow * (scale * 2 / canvas_size[:, None, None]), *self.encoder.shape[1:])
        bitmasks = sensor.detect_changes(frames.pixels, view.make_grid(make_points(1), canvas_size), motion)
        return LabelledEvents(bitmasks, torch.cat([boxes, classes.masked_fill(classes == OTHER_CLASS, PADDING)], 2))
