"""The trainable network: a spiking module and its head."""

import math
from typing import Any, Self, cast

from torch import Tensor, nn

from sfod_lava.graph.network import ExportedHead, HeadLevel, Network, Provenance
from sfod_lava.graph.nodes import Array, Shape
from sfod_lava.heads.anchors import Anchors
from sfod_lava.models.backbones.pretrained import PretrainedBackbone
from sfod_lava.models.predictor import Predictor
from sfod_lava.models.presets import Architecture
from sfod_lava.models.spiking_module import SpikingModule
from sfod_lava.models.topology import build_topology
from sfod_lava.models.units import RateDecoder, spike_decoder

OBJECT_PRIOR_LOGIT = math.log(0.01 / 0.99)  # the initial logit; focal loss needs a low initial score
type Outputs = tuple[Tensor, ...]


class Model(nn.Module):
    """Maps (N, C, H, W, T) spikes to (N, classes) scores, or for a detector to class logits and box offsets.

    The logits and offsets are (N, anchors, ...). The attribute names `circuit` and `predictors` are checkpoint keys.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self._is_backbone_frozen = False
        self.circuit: Any
        if architecture.has_timm_backbone:
            self.circuit = PretrainedBackbone(architecture)
            self.feature_nodes = list(self.circuit.shapes)
            shapes = list(self.circuit.shapes.values())
        else:
            builder, self.feature_nodes = build_topology(architecture)
            self.circuit = SpikingModule(builder, architecture.neurons)
            shapes = [builder.get_shape(name) for name in self.feature_nodes]
        self.feature_shapes: list[Shape] = shapes
        self.predictors: Any = nn.ModuleList()
        class_count = len(architecture.classes)
        decoding = (architecture.decoding, architecture.encoder.steps)
        if decoder := architecture.decoder:
            self.anchors = Anchors(decoder, architecture.encoder, shapes)
            anchor_priors = [0.0] * decoder.offset_count + [OBJECT_PRIOR_LOGIT] * class_count
            for level_index, (channel_count, _, _) in enumerate(shapes):
                priors = anchor_priors * decoder.count_anchors_per_pixel(level_index)
                self.predictors.append(Predictor(channel_count, priors, decoder.kernel_size, *decoding))
        elif architecture.has_head:
            self.predictors.append(Predictor(shapes[0][0], [1 / class_count] * class_count, 1, *decoding))
        else:
            self.unit = cast(RateDecoder, spike_decoder(*decoding))

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def get_backbone_modules(self) -> dict[str, nn.Module]:
        """Return the modules that hold the backbone's weights, by their names in this model."""
        if self.architecture.has_timm_backbone:
            return {"circuit.body": self.circuit.body}
        blocks = self.circuit.blocks.items()
        return {f"circuit.blocks.{key}": block for key, block in blocks if key.partition("/")[0] == "backbone"}

    def freeze_backbone(self) -> None:
        """Fix the backbone's weights and batch-norm statistics, so that training does not change its spikes."""
        self._is_backbone_frozen = True
        for module in self.get_backbone_modules().values():
            module.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._is_backbone_frozen:
            self.freeze_backbone()
        return self

    def forward(self, spikes: Tensor) -> Tensor | Outputs:
        outputs, _ = self.compute_outputs(spikes)
        return outputs if self.architecture.decoder else outputs[0]

    def compute_outputs(self, spikes: Tensor) -> tuple[Outputs, Tensor]:
        """Return the outputs, and in training the fraction of synapses that carried a spike."""
        maps, activity = self.extract_features(spikes)
        return self.apply_head(maps), activity

    def extract_features(self, spikes: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the (N, C, H, W) maps that the head reads, and in training the fraction of active synapses.

        For learnable decoding the maps are (N, C, H, W, T) spikes.
        """
        return self.circuit.compute_rates(spikes, self.feature_nodes, self.architecture.decoding == "learnable")

    def apply_head(self, maps: list[Tensor]) -> Outputs:
        """Return the outputs for the `maps` of `extract_features`."""
        if self.predictors:
            maps = [predictor(rates) for predictor, rates in zip(self.predictors, maps, strict=True)]
        if self.architecture.decoder:
            return self.anchors.split_predictions(maps)
        return (maps[0].mean((2, 3)) * (1 if self.predictors else self.unit.gain),)

    def record_spikes(self, windows: Array) -> dict[str, Array]:
        """Return every layer's spikes in evaluation mode. They and `windows` are (N, T, C, H, W)."""
        spikes = self.circuit.record_spikes(windows)
        self.train(self.training)  # recording resets the mode of every block, including frozen ones
        return spikes

    def export_network(self, name: str = "network") -> Network:
        """Export the quantised graph and the head as a `Network` with the given `name`."""
        architecture = self.architecture
        graph = self.circuit.export_graph(self.feature_nodes, architecture.encoder.steps)
        levels = tuple(
            predictor.export_level(name) for predictor, name in zip(self.predictors, self.feature_nodes, strict=False)
        )
        head: ExportedHead | HeadLevel | None = None
        if architecture.decoder:
            head = ExportedHead(levels, architecture.decoder)
        elif levels:
            head = levels[0]
        provenance = Provenance(name=name, parameters=self.parameter_count)
        return Network(graph, architecture.encoder, architecture.classes, head, provenance)
