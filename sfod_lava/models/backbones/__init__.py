"""Spiking backbones. To add one, subclass `Backbone` in a new module and register it in `BACKBONES`.

`model.backbone` may also name a user's torch module (`custom`) or a timm network (`pretrained`).
"""

from sfod_lava.models.backbones.base import Backbone
from sfod_lava.models.backbones.chain import ChainBackbone
from sfod_lava.models.backbones.densenet import DenseNetBackbone

BACKBONES: dict[str, Backbone] = {"chain": ChainBackbone(), "densenet": DenseNetBackbone()}  # by `model.backbone`
