"""The ResNet topology that the ANN and the SNN share, and the tracker's non-spiking modules."""

from typing import cast

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from sfod_lava.graph.network import Encoder
from sfod_lava.graph.nodes import Shape
from sfod_lava.heads.anchors import Anchors
from sfod_lava.heads.ssd import SsdHead
from sfod_lava.hybrid.recipes import SensingRecipe
from sfod_lava.models.connectivity import TopologyBuilder
from sfod_lava.models.model import OBJECT_PRIOR_LOGIT
from sfod_lava.models.predictor import Predictor
from sfod_lava.models.spiking_module import SpikingModule

STRIDE = 8  # input pixels per feature map cell
EXPANSION = 4  # ratio of a bottleneck block's output channels to its inner channels
SSD_HEAD = SsdHead(aspect_ratios=((1.4, 2),), scales=(0.22, 0.4))  # six per cell


def build_resnet(input_shape: Shape, recipe: SensingRecipe) -> tuple[TopologyBuilder, str]:
    """Return a ResNet's topology and the name of its output node. The paper's sizes give ResNet-22."""
    topology = TopologyBuilder(input_shape)
    output = topology.add_conv("backbone.stem", topology.input, recipe.channels, kernel=7, stride=2)
    for stage_index, block_count in enumerate(recipe.bottlenecks):
        channels = recipe.channels << stage_index
        summands = [
            topology.add_conv(f"backbone.stage{stage_index + 1}.shortcut", output, EXPANSION * channels, stride=2)
        ]
        for block_index in range(block_count):
            name = f"backbone.stage{stage_index + 1}.block{block_index + 1}"
            hidden = topology.add_conv(f"{name}.squeeze", output, channels)
            hidden = topology.add_conv(f"{name}.conv", hidden, channels, kernel=3, stride=1 if block_index else 2)
            summands.append(topology.add_conv(f"{name}.expand", hidden, EXPANSION * channels))
            output = topology.add_sum(f"{name}.sum", summands)
    return topology, output


class FrameNetwork(nn.Module):
    """The ANN, which maps (N, 3, H, W) uint8 images to (N, *shape) features."""

    def __init__(self, recipe: SensingRecipe) -> None:
        super().__init__()
        topology, self._output_name = build_resnet((3, recipe.height, recipe.width), recipe)
        self.circuit = SpikingModule(topology, "relu")
        self.shape = topology.get_shape(self._output_name)

    def forward(self, images: Tensor) -> Tensor:
        return self.circuit(images[..., None] / 255)[self._output_name][..., 0]


class TrackingHead(nn.Module):
    """Four convolutions that scale and shift the searched features by the template, then predict each anchor's box."""

    def __init__(self, feature_shape: Shape, channels: int, encoder: Encoder) -> None:
        super().__init__()
        self.anchors = Anchors(SSD_HEAD, encoder, [feature_shape])
        self.template = nn.Conv2d(feature_shape[0], 2 * channels, 1)
        self.search = nn.Conv2d(feature_shape[0], channels, 3, padding=1)
        priors = ([0.0] * SsdHead.offset_count + [OBJECT_PRIOR_LOGIT]) * SSD_HEAD.count_anchors_per_pixel(0)
        self.mix = nn.Conv2d(channels, channels, 3, padding=1)
        self.predict = nn.Conv2d(channels, len(priors), 3, padding=1)
        self.predict.bias = nn.Parameter(torch.tensor(priors))
        nn.init.normal_(self.predict.weight, std=0.01)

    def forward(self, features: Tensor, templates: Tensor) -> tuple[Tensor, Tensor]:
        """Return each anchor's logit and box offsets, for (N, C, H, W) `features` and (N, C, 1, 1) `templates`."""
        gains, shifts = self.template(templates).chunk(2, 1)
        matched = torch.addcmul(shifts, self.search(features), 1 + gains).relu()
        return self.anchors.split_predictions([self.predict(self.mix(matched).relu())])

    def predict_boxes(self, features: Tensor, templates: Tensor) -> Tensor:
        """Return the (N, 4) corners that each sample's highest-scoring anchor predicts."""
        logits, offsets = self(features, templates)
        best_indices = logits[..., 0].argmax(1)
        return SSD_HEAD.decode_boxes(
            offsets[range(len(best_indices)), best_indices], self.anchors.get_boxes(offsets)[best_indices]
        )


class Tracker(nn.Module):
    """The host's modules: the ANN, the unit that decodes the SNN's spikes to a feature change, and the head."""

    def __init__(self, recipe: SensingRecipe, encoder: Encoder) -> None:
        super().__init__()
        self.frames = FrameNetwork(recipe)
        channels = self.frames.shape[0]
        self.unit = Predictor(channels, [0.0] * channels, 1, recipe.decoding, recipe.steps)
        self.head = TrackingHead(self.frames.shape, recipe.head_channels, encoder)


def extract_templates(features: Tensor, boxes: Tensor) -> Tensor:
    """Return the (N, C, 1, 1) mean of each sample's `features` inside its row of the (N, 4) corners `boxes`."""
    batch_indices = torch.arange(len(boxes)).to(boxes)[:, None]
    # The receptive field of a cell is centred on its top-left pixel, not on its middle.
    regions = torch.cat([batch_indices, boxes + (STRIDE - 1) / 2], 1)
    return cast(Tensor, roi_align(features, regions, 1, 1 / STRIDE, 2, aligned=True))
