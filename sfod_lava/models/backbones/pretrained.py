"""An ImageNet-pretrained timm network on event windows. It does not spike, so it serves as a teacher."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from sfod_lava.errors import InputError
from sfod_lava.extras import require_extra
from sfod_lava.graph.nodes import Array, Shape
from sfod_lava.models.presets import TIMM_PREFIX, Architecture

OUTPUT_LAYER_COUNT = 2  # 3x3 convolutions on each level of the neck


class PretrainedBackbone(nn.Module):
    """The last stages of a timm network with a top-down neck, behind the interface of `SpikingModule`.

    Every time bin and polarity is an input channel. Construction downloads nothing; see `load_pretrained_weights`.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        encoder = architecture.encoder
        self._name = str(architecture.backbone)
        input_channels = encoder.steps * encoder.shape[0]
        self.body = _create_timm_model(self._name, in_chans=input_channels)
        with torch.no_grad():
            stages = self.body.eval()(torch.zeros(1, input_channels, encoder.height, encoder.width))
        self.body.train()
        if len(stages) < architecture.level_count:
            raise InputError(f"{self._name} has {len(stages)} stages, but the head reads {architecture.level_count}")
        stages = stages[-architecture.level_count :]
        channels = architecture.fusion_channels
        self.laterals = nn.ModuleList(_create_layer(stage.shape[1], channels, 1) for stage in stages)
        self.outputs = nn.ModuleList(_create_output_layers(channels) for _ in stages)
        self.shapes: dict[str, Shape] = {
            f"level{number}": (channels, stage.shape[2], stage.shape[3]) for number, stage in enumerate(stages, start=1)
        }

    def load_pretrained_weights(self) -> None:
        """Load the ImageNet weights, from the Hugging Face cache or else from the hub."""
        weights = _create_timm_model(self._name, pretrained=True).state_dict()
        for name, values in self.body.state_dict().items():
            if weights[name].shape != values.shape:
                weights[name] = convert_colour_filter(weights[name], values.shape[1] // 2)
        self.body.load_state_dict(weights)

    def compute_rates(
        self, spikes: Tensor, output_names: Sequence[str], per_step: bool = False
    ) -> tuple[list[Tensor], Tensor]:
        """Return each level's float32 (N, C, H, W) map for (N, C, H, W, T) `spikes`, and an activity of 1."""
        dtype = torch.bfloat16 if spikes.is_cuda else torch.float32
        channels_last = spikes.permute(0, 2, 3, 4, 1).flatten(3).contiguous()
        images = channels_last.to(dtype).permute(0, 3, 1, 2)
        # A CUDA graph cannot use autocast's cache of converted weights.
        with torch.autocast(spikes.device.type, torch.bfloat16, enabled=spikes.is_cuda, cache_enabled=False):
            stages = self.body(images)[-len(output_names) :]
            maps = [lateral(stage) for lateral, stage in zip(self.laterals, stages, strict=True)]
            for index in reversed(range(len(maps) - 1)):
                maps[index] = maps[index] + functional.interpolate(maps[index + 1], maps[index].shape[2:])
            maps = [layers(level).float() for layers, level in zip(self.outputs, maps, strict=True)]
        return maps, maps[0].new_ones(())

    def record_spikes(self, windows: Array) -> dict[str, Array]:
        """Return no layers, because none spikes."""
        return {}

    def export_graph(self, output_names: Sequence[str], steps: int) -> NoReturn:
        raise InputError(f"the backbone {self._name} has no integers to export; use it as a training.teacher")


def convert_colour_filter(weight: Tensor, bin_count: int) -> Tensor:
    """Return an (out, 3, H, W) filter as (out, 2 * bin_count, H, W): its grey filter, negated for OFF events."""
    grey = weight.sum(1, keepdim=True) / bin_count**0.5
    return torch.cat([-grey, grey], 1).repeat(1, bin_count, 1, 1)


def _create_timm_model(name: str, **options: Any) -> Any:
    require_extra("timm", f"the backbone {name}")
    import timm

    try:
        return timm.create_model(name.removeprefix(TIMM_PREFIX), features_only=True, **options)
    except (RuntimeError, OSError) as error:
        raise InputError(f"timm cannot load the backbone {name}: {error}") from error


def _create_layer(input_channels: int, output_channels: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(input_channels, output_channels, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True))


def _create_output_layers(channels: int) -> nn.Module:
    return nn.Sequential(*(_create_layer(channels, channels, 3) for _ in range(OUTPUT_LAYER_COUNT)))
