"""SFOD's Spiking DenseNet, and for a detector its extra blocks, fusion module and pyramid."""

from typing import TYPE_CHECKING

from sfod_lava.models.backbones.base import Backbone
from sfod_lava.models.connectivity import TopologyBuilder

if TYPE_CHECKING:
    from sfod_lava.models.presets import Architecture

TAP_COUNT = 3  # a detector reads the first two transitions and the last dense block
BOTTLENECK_FACTOR = 4
UPSAMPLING = (((4, 4), 2), ((8, 8), 4), ((11, 12), 7))  # the kernel and stride of each tap after the first
ENHANCEMENT_LAYER_COUNT = 2


class DenseNetBackbone(Backbone):
    """Without a `pyramid`, the head reads the taps and the extra blocks directly; with one, they are fused first."""

    def check_architecture(self, architecture: "Architecture") -> None:
        if architecture.branches:
            raise ValueError("branches need a chain")
        block_count = len(architecture.dense_layers)
        min_size = (2**block_count - 2) * architecture.stem_stride + 1
        encoder = architecture.encoder
        if min(encoder.width, encoder.height) < min_size:
            raise ValueError(
                f"{block_count} dense blocks need an input of at least {min_size}x{min_size}, "
                f"got {encoder.width}x{encoder.height}"
            )
        if len(architecture.transitions) not in (0, block_count - 1):
            raise ValueError(
                f"transitions needs one number between each two dense blocks: {block_count - 1}, "
                f"got {len(architecture.transitions)}"
            )
        if architecture.decoder is None:
            if architecture.pyramid or architecture.extras:
                raise ValueError("a pyramid or extra blocks need a decoder")
            return
        if block_count != TAP_COUNT + 1:
            raise ValueError(f"a detector has {TAP_COUNT + 1} dense blocks, but dense_layers has {block_count}")
        if architecture.pyramid and len(architecture.extras) > 1:
            raise ValueError(f"fusion takes at most one extra block, but extras has {len(architecture.extras)}")
        architecture.decoder.check_level_count(len(architecture.pyramid) or TAP_COUNT + len(architecture.extras))

    def add_layers(self, builder: TopologyBuilder, architecture: "Architecture") -> list[str]:
        stage_outputs = _add_densenet(builder, architecture)
        if architecture.decoder is None:
            return stage_outputs[-1:]
        taps = [*stage_outputs[:2], stage_outputs[-1]]
        for number, (divisor, channel_count) in enumerate(architecture.extras, start=1):
            squeezed = builder.add_conv(
                f"extra{number}.squeeze", taps[-1], max(1, builder.get_channel_count(taps[-1]) // divisor)
            )
            taps.append(builder.add_conv(f"extra{number}.conv", squeezed, channel_count, kernel=3, stride=2))
        if not architecture.pyramid:
            return taps
        return _add_pyramid(builder, _add_fusion(builder, taps, architecture.fusion_channels), architecture)


def _add_densenet(builder: TopologyBuilder, architecture: "Architecture") -> list[str]:
    """Add the stem and the dense blocks. Return the output of each transition and of the last block."""
    growth = architecture.growth
    stride = architecture.stem_stride
    node = builder.add_conv("backbone.stem", builder.input, 2 * growth, kernel=max(3, stride | 1), stride=stride)
    node = builder.add_downsampling("backbone.pool", node, kernel=3, padding=1)
    stage_outputs = []
    for number, layer_count in enumerate(architecture.dense_layers, start=1):
        node = _add_dense_block(builder, f"backbone.block{number}", node, layer_count, growth)
        if number < len(architecture.dense_layers):
            transitions = architecture.transitions
            channel_count = transitions[number - 1] if transitions else builder.get_channel_count(node) // 2
            node = builder.add_conv(f"backbone.transition{number}.conv", node, channel_count)
            node = builder.add_downsampling(f"backbone.transition{number}.pool", node, kernel=2)
        stage_outputs.append(node)
    return stage_outputs


def _add_dense_block(builder: TopologyBuilder, prefix: str, source: str, layer_count: int, growth: int) -> str:
    features = [source]
    for number in range(1, layer_count + 1):
        squeezed = builder.add_conv(f"{prefix}.layer{number}.squeeze", source, BOTTLENECK_FACTOR * growth)
        features.append(builder.add_conv(f"{prefix}.layer{number}.conv", squeezed, growth, kernel=3))
        source = builder.add_concat(f"{prefix}.layer{number}.concat", features)
    return source


def _add_fusion(builder: TopologyBuilder, taps: list[str], channel_count: int) -> str:
    """Project each tap to `channel_count` channels, upsample it to the first tap's size, and concatenate them all."""
    size = builder.get_shape(taps[0])[1:]
    branches = []
    for index, tap in enumerate(taps):
        branch = builder.add_conv(f"fusion.tap{index + 1}.squeeze", tap, channel_count)
        if index:
            branch = builder.add_upsampling(f"fusion.tap{index + 1}.upsample", branch, *UPSAMPLING[index - 1], size)
        branches.append(branch)
    return builder.add_concat("fusion.concat", branches)


def _add_pyramid(builder: TopologyBuilder, source: str, architecture: "Architecture") -> list[str]:
    """Add the pyramid's stages, and return the output of each."""
    levels = []
    node = source
    for number, channel_count in enumerate(architecture.pyramid, start=1):
        prefix = f"pyramid.stage{number}"
        squeezed_channels = max(2, builder.get_channel_count(node) // 2)
        node = builder.add_conv(f"{prefix}.squeeze", node, squeezed_channels)
        if architecture.enhancement == "residual":
            residual = builder.add_conv(f"{prefix}.residual1", node, squeezed_channels // 2, kernel=3)
            residual = builder.add_conv(f"{prefix}.residual2", residual, squeezed_channels, kernel=3)
            node = builder.add_sum(f"{prefix}.sum", [node, residual])
        elif architecture.enhancement == "dense":
            node = _add_dense_block(builder, f"{prefix}.dense", node, ENHANCEMENT_LAYER_COUNT, architecture.growth)
        node = builder.add_conv(f"{prefix}.conv", node, channel_count, kernel=3, stride=1 if number == 1 else 2)
        levels.append(node)
    return levels
