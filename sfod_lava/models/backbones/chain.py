"""A chain of 3x3 convolutions, optionally followed by one branch for each level of the head."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from sfod_lava.models.backbones.base import Backbone
from sfod_lava.models.connectivity import TopologyBuilder

if TYPE_CHECKING:
    from sfod_lava.models.presets import Architecture


class ChainBackbone(Backbone):
    def check_architecture(self, architecture: "Architecture") -> None:
        if not architecture.chain:
            raise ValueError("backbone = 'chain' needs at least one [channels, stride] pair in chain")
        if architecture.pyramid or architecture.extras:
            raise ValueError("a chain takes branches, not a pyramid or extras")
        if architecture.branches and not architecture.decoder:
            raise ValueError("branches need a decoder")
        if architecture.decoder:
            architecture.decoder.check_level_count(len(architecture.branches) or 1)

    def add_layers(self, builder: TopologyBuilder, architecture: "Architecture") -> list[str]:
        chain_output = _add_chain(builder, "backbone", builder.input, architecture.chain)
        branch_outputs = [
            _add_chain(builder, f"branch{number}", chain_output, layers)
            for number, layers in enumerate(architecture.branches, start=1)
        ]
        return branch_outputs or [chain_output]


def _add_chain(builder: TopologyBuilder, prefix: str, source: str, layers: Sequence[tuple[int, int]]) -> str:
    """Add a convolution for each (channel count, stride) in `layers`, and return the name of the last node."""
    for number, (channel_count, stride) in enumerate(layers, start=1):
        source = builder.add_conv(f"{prefix}.layer{number}", source, channel_count, kernel=3, stride=stride)
    return source
