"""The `[model]` settings of a recipe, and the named presets. Does not import torch."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, model_validator

from sfod_lava.files import CaseInsensitive, Settings
from sfod_lava.graph.network import Encoder, Task
from sfod_lava.heads import RegisteredHead
from sfod_lava.heads.ssd import SsdHead
from sfod_lava.models.backbones import BACKBONES
from sfod_lava.models.backbones.base import Backbone
from sfod_lava.models.layers import Topology

MAX_CLASSES = 10_000
MAX_STAGES = 12
Width = Annotated[int, Field(gt=0, le=8192)]
Widths = Annotated[tuple[Width, ...], Field(max_length=MAX_STAGES)]
Depth = Annotated[int, Field(ge=0, le=256)]
Neurons = Annotated[Literal["loihi", "float", "relu"], CaseInsensitive]
SPIKE_CODES = ("learnable", "rate", "first-spike", "interval")  # the spike codes of hybrid units
MAX_CHAIN_LAYERS = 256
TIMM_PREFIX = "timm/"
IMPORT_PATH = r"\w+(\.\w+)*:\w+(\.\w+)*"
OptionalName = Annotated[str | None, BeforeValidator(lambda name: name or None)]  # false overrides a base recipe
Stride = Annotated[int, Field(gt=0, le=64)]
Chain = Annotated[tuple[tuple[Width, Stride], ...], Field(max_length=MAX_CHAIN_LAYERS)]


class Architecture(Settings):
    """The input encoding, the spiking layers and the head of a model.

    With a `decoder` it is a detector, and otherwise a classifier. Only `loihi` neurons can be exported: `float` neurons
    measure the cost of quantisation, and `relu` neurons give a non-spiking teacher.
    """

    classes: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_CLASSES)]
    encoder: Encoder
    backbone: OptionalName = None  # a key of BACKBONES, timm/NAME, or an import path such as package.module:Class
    head: OptionalName = None  # an import path of spiking layers between the backbone and the predictors
    topology: Topology | None = None  # all spiking layers; filled in by tracing a custom backbone or head
    chain: Chain = ()  # the channels and stride of each 3x3 convolution
    branches: Annotated[tuple[Chain, ...], Field(max_length=MAX_STAGES)] = ()  # from the chain's end to each level
    stem_stride: Stride = 2
    growth: Width = 24
    dense_layers: Annotated[tuple[Depth, ...], Field(min_length=1, max_length=MAX_STAGES)] = (6, 12, 24, 16)
    transitions: Widths = ()  # each one's output channels; by default half of its input channels
    extras: tuple[tuple[Width, Width], ...] = ()  # each block's 1x1 channel divisor and output channels
    fusion_channels: Width = 128
    pyramid: Widths = ()
    enhancement: Annotated[Literal["residual", "dense", "none"], CaseInsensitive] = "none"
    decoder: RegisteredHead | None = None
    decoding: Annotated[Literal["rate", "count", "membrane", "learnable"], CaseInsensitive] = "rate"
    neurons: Neurons = "loihi"

    @model_validator(mode="after")
    def _check_settings(self) -> "Architecture":
        if len({name.lower() for name in self.classes}) != len(self.classes):
            raise ValueError(f"two classes have the same name, ignoring case: {', '.join(self.classes)}")
        if self.decoding == "learnable" and self.neurons == "relu":
            raise ValueError("relu neurons have no steps for a learnable decoder to read")
        if self.head and not re.fullmatch(IMPORT_PATH, self.head):
            raise ValueError(f"head must be an import path such as package.module:Class, got '{self.head}'")
        if self.has_module_backbone:
            self._check_module_backbone()
        if self.topology:
            self._check_topology(self.topology)
        elif not self.has_module_backbone:  # a module's levels are known only once it is traced
            self.registered_backbone.check_architecture(self)
        return self

    def _check_module_backbone(self) -> None:
        if not re.fullmatch(rf"{TIMM_PREFIX}[\w.-]+|{IMPORT_PATH}", str(self.backbone)):
            raise ValueError(
                f"backbone must be {', '.join(BACKBONES)}, {TIMM_PREFIX}NAME or package.module:Class, "
                f"got '{self.backbone}'"
            )
        if self.has_timm_backbone and (self.neurons != "relu" or self.head):
            raise ValueError(f"the backbone {self.backbone} does not spike; set neurons = 'relu', and no head")

    def _check_topology(self, topology: Topology) -> None:
        if self.decoder:
            self.decoder.check_level_count(len(topology.outputs))
        elif len(topology.outputs) != 1:
            raise ValueError(f"a classifier's layers must return one map, got {len(topology.outputs)}")

    @property
    def registered_backbone(self) -> Backbone:
        """The entry of `BACKBONES` that `backbone` names. The default is "chain" if `chain` is set, else "densenet"."""
        return BACKBONES[self.backbone or ("chain" if self.chain else "densenet")]

    @property
    def has_module_backbone(self) -> bool:
        """Whether `backbone` names a torch module, by an import path or in timm."""
        return bool(self.backbone) and self.backbone not in BACKBONES

    @property
    def has_timm_backbone(self) -> bool:
        return bool(self.backbone and self.backbone.startswith(TIMM_PREFIX))

    @property
    def has_import_paths(self) -> bool:
        """Whether `backbone` or `head` names a user's module."""
        return bool(self.has_module_backbone or self.head) and not self.has_timm_backbone

    @property
    def level_count(self) -> int:
        """The number of feature maps that the head reads."""
        return self.decoder.level_count if self.decoder else 1

    @property
    def has_head(self) -> bool:
        """Whether non-spiking layers follow. If not, the last spiking layer's rates or counts are the class scores."""
        has_custom_layers = bool(self.has_module_backbone or self.head or self.topology)
        return bool(self.decoder) or has_custom_layers or self.decoding in ("membrane", "learnable")

    @property
    def task(self) -> Task:
        return "detection" if self.decoder else "classification"


_DENSENETS = {121: (6, 12, 24, 16), 169: (6, 12, 32, 32)}
_GROWTHS = (16, 24, 32)
_EXTRAS = ((2, 640), (4, 320), (2, 320))
_NCARS = Architecture(classes=("background", "cars"), encoder=Encoder(width=64, height=64, crops=True))
_SFOD = Architecture(
    classes=("car", "pedestrian"),
    encoder=Encoder(width=304, height=240),
    pyramid=(512, 512, 256, 256, 256, 256),
    decoder=SsdHead(),
)


def _derive_preset(base: Architecture, **changes: object) -> Architecture:
    """Return a validated copy of `base` with `changes`."""
    return Architecture.model_validate(base.model_dump() | changes)


PRESETS = {
    "sfod-r": _derive_preset(_SFOD, enhancement="residual"),
    "sfod-b": _SFOD,
    "sfod-d": _derive_preset(_SFOD, enhancement="dense"),
    "sfod-b4": _derive_preset(_SFOD, extras=_EXTRAS[:1]),
    "sfod-tiny": _derive_preset(
        _SFOD,
        encoder=Encoder(width=128, height=96),
        growth=8,
        dense_layers=(1, 2, 2, 1),
        fusion_channels=16,
        pyramid=(32, 32),
        enhancement="residual",
        decoder=SsdHead(aspect_ratios=((2, 3), (2, 3)), scales=(0.27, 0.42)),
    ),
    **{
        f"densenet{depth}-{growth}-ssd": _derive_preset(
            _SFOD, growth=growth, dense_layers=_DENSENETS[depth], extras=_EXTRAS, pyramid=()
        )
        for depth, growth in ((121, 16), (121, 24), (169, 16))
    },
    **{
        f"densenet{depth}-{growth}": _derive_preset(_NCARS, growth=growth, dense_layers=layers)
        for depth, layers in _DENSENETS.items()
        for growth in _GROWTHS
    },
}
PRESETS["sfod-nano"] = _derive_preset(
    _SFOD,
    encoder=Encoder(width=304, height=240, steps=8),  # 5 steps would also need a reset period of 8
    stem_stride=4,
    growth=8,
    dense_layers=(1, 1, 1, 0),
    transitions=(28, 64, 64),
    fusion_channels=28,
    pyramid=(56, 64),
    decoder=SsdHead(aspect_ratios=((1.5,), (1.5,)), scales=(0.16, 0.32)),
)
# Widths of 5 * 2^k fill 3,840 of a core's 4,095 neurons. The branches are equally deep, so no relays align the outputs.
PRESETS["sfod-chain"] = Architecture(
    classes=("person", "car"),
    encoder=Encoder(width=256, height=192, window_us=40_000, steps=4),
    chain=((8, 2), (24, 2), (80, 2), (80, 1), (160, 2), (160, 1)),
    branches=(((160, 1), (160, 1)), ((256, 2), (160, 1))),
    decoder=SsdHead(aspect_ratios=((3,), (3,)), scales=(0.17, 0.45), nms_iou=0.55),
)
