"""The interface of a spiking backbone."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from sfod_lava.models.connectivity import TopologyBuilder

if TYPE_CHECKING:
    from sfod_lava.models.presets import Architecture


class Backbone(ABC):
    """The spiking layers between the input and the head. Its module must not import torch."""

    def check_architecture(self, architecture: "Architecture") -> None:  # noqa: B027 (overriding is optional)
        """Raise ValueError if this backbone cannot be built with the settings in `architecture`."""

    @abstractmethod
    def add_layers(self, builder: TopologyBuilder, architecture: "Architecture") -> list[str]:
        """Add the layers to `builder`, and return the `architecture.level_count` nodes that the head reads.

        `training.freeze` and `training.start_from` treat the layers named "backbone.*" as the backbone.
        """
