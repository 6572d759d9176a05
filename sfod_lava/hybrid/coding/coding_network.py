"""The benchmark of Zhao et al.'s Supplementary Note 5: encoder, spiking relay, decoder and a CNN."""

from collections.abc import Iterable, Sequence
from itertools import batched, pairwise, product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sfod_lava.datasets.samples import select_spaced_indices
from sfod_lava.energy.counts import ScoreTables
from sfod_lava.engines.engine import Spikes
from sfod_lava.evaluation.results import Evaluation
from sfod_lava.graph import Graph, GraphBuilder
from sfod_lava.hybrid.base import HostCost, Hybrid, InferenceBatch
from sfod_lava.hybrid.images import LabelledImages, load_digit_images, read_class_directories
from sfod_lava.hybrid.recipes import CodingRecipe
from sfod_lava.models.presets import SPIKE_CODES
from sfod_lava.models.units import SpikeEncoder, spike_decoder, spike_encoder
from sfod_lava.training.stage import Stage

RELAY_LAYER = "relay"
PIXEL_LEVELS = 256
HIDDEN_FEATURES = 128
BATCH_SIZE = 200  # for scoring


class CodingPair(nn.Module):
    """One spike encoder and one decoder, with a CNN that classifies the decoded images."""

    def __init__(self, recipe: CodingRecipe, encoder: SpikeEncoder, decoder_code: str) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = spike_decoder(decoder_code, recipe.window)
        layers: list[nn.Module] = [nn.BatchNorm2d(recipe.image[0])]  # the decoders' outputs differ in scale
        for index, (in_channels, out_channels) in enumerate(pairwise((recipe.image[0], *recipe.channels))):
            layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU()]
            if index % 2:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
        features = nn.Sequential(*layers, nn.Flatten()).eval()
        feature_count = features(torch.zeros(1, *recipe.image)).shape[1]
        self.classifier = nn.Sequential(
            *features, nn.Linear(feature_count, HIDDEN_FEATURES), nn.ReLU(), nn.Linear(HIDDEN_FEATURES, recipe.classes)
        )

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Return the (..., steps) spike train of each pixel value in [0, 255]."""
        return self.encoder(pixels[..., None] / (PIXEL_LEVELS - 1))

    def forward(self, spikes: Tensor) -> Tensor:
        """Return the class logits for (N, C, H, W, steps) `spikes`."""
        return self.classifier(self.decoder(spikes)[..., 0])

    def classify_images(self, pixels: Tensor) -> Tensor:
        """Return the class logits for (N, C, H, W) uint8 `pixels`.

        The units are deterministic, so a lookup table of all pixel values replaces encoding and decoding each pixel.
        """
        with torch.no_grad():
            lookup_table = self.decoder(self.encode_pixels(torch.arange(PIXEL_LEVELS, device=pixels.device)))[:, 0]
        return self.classifier(lookup_table[pixels.long()])

    def compute_classification_loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self.classify_images(pixels), labels)

    def compute_reconstruction_loss(self, pixels: Tensor) -> Tensor:
        """Return the decoded values' mean squared error, which gives a Gaussian bound on their mutual information."""
        return functional.mse_loss(self.decoder(self.encode_pixels(pixels))[..., 0], pixels / (PIXEL_LEVELS - 1))


class CodingNetwork(Hybrid):
    """The exported pair of encoder and decoder, and the other pairs that it is compared with."""

    EMBEDDED_DATA = "scikit-learn's handwritten digits"
    host: CodingPair

    def __init__(self, recipe: CodingRecipe) -> None:
        super().__init__()
        self.recipe = recipe
        exported_codes = (recipe.encoder, recipe.decoder)
        # A learnable encoder trains with the learnable decoder, and is then shared with the other decoders.
        required_codes = dict.fromkeys([(recipe.encoder, "learnable"), exported_codes])
        encoders = {code: spike_encoder(code, recipe.window) for code in SPIKE_CODES}
        self._pairs = {
            (encoder_code, decoder_code): CodingPair(recipe, encoders[encoder_code], decoder_code)
            for encoder_code, decoder_code in (product(SPIKE_CODES, SPIKE_CODES) if recipe.grid else required_codes)
        }
        self.host = self._pairs[exported_codes]
        self.others = nn.ModuleList(pair for pair in self._pairs.values() if pair is not self.host)

    def read_data(self, path: Path | None, split: str) -> LabelledImages:
        if path is None:
            return load_digit_images(split, self.recipe.image)
        return read_class_directories(path, split, self.recipe.image, self.recipe.classes)

    def create_stages(self, data: LabelledImages) -> Sequence[Stage]:
        recipe = self.recipe

        def draw_pixels(rng: np.random.Generator) -> tuple[Tensor]:
            return (torch.from_numpy(rng.choice(data.pixels.ravel(), recipe.units.batch_size)),)

        def draw_images(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
            indices = rng.integers(len(data.labels), size=recipe.classifier.batch_size)
            return torch.from_numpy(data.pixels[indices]), torch.from_numpy(data.labels[indices])

        stages = []
        for (encoder_code, decoder_code), pair in self._pairs.items():
            title = f"{encoder_code} to {decoder_code}"
            if decoder_code == "learnable":
                units = nn.ModuleList([pair.encoder, pair.decoder])
                stages.append(
                    self.create_stage(title, units, recipe.units, draw_pixels, pair.compute_reconstruction_loss, [0])
                )
            compute_loss = pair.compute_classification_loss
            stages.append(self.create_stage(title, pair.classifier, recipe.classifier, draw_images, compute_loss, [1]))
        return stages

    def build_graph(self) -> Graph:
        builder = GraphBuilder(self.recipe.image)
        relay = builder.add_max_pool(RELAY_LAYER, builder.input, (1, 1), (1, 1))
        return builder.create_graph([relay], self.recipe.window, reset=False)

    def compute_host_cost(self) -> HostCost:
        spikes = torch.zeros(1, *self.recipe.image, self.recipe.window)
        cost = HostCost.measure_module(self.host, spikes)
        return cost._replace(macs=cost.macs + spikes.numel())  # the encoder adds one MAC per pixel and step

    @torch.no_grad()
    def _build_batch(self, graph: Graph, images: LabelledImages, indices: Sequence[int]) -> InferenceBatch:
        @torch.no_grad()
        def decode_classes(spikes: Spikes) -> list[int]:
            return self.host(torch.from_numpy(spikes[RELAY_LAYER]).movedim(1, -1)).argmax(1).tolist()

        def describe_prediction(window_index: int, class_index: int) -> dict[str, int]:
            return {"image": indices[window_index], "class": class_index}

        spike_trains = self.host.encode_pixels(torch.from_numpy(images.pixels[indices]))
        windows = spike_trains.movedim(-1, 1).byte().contiguous().numpy()
        return InferenceBatch(graph, windows, decode_classes, describe_prediction)

    def create_batches(self, graph: Graph, data: LabelledImages, count: int) -> Iterable[InferenceBatch]:
        return [self._build_batch(graph, data, select_spaced_indices(len(data.labels), count))]

    def score_graph(self, graph: Graph, data: LabelledImages, backend: str) -> Evaluation:
        predictions = []
        for indices in _split_indices(len(data.labels)):
            predictions += self._build_batch(graph, data, indices).predict_windows(backend)
        return Evaluation(len(predictions), {"accuracy": float(np.mean(data.labels == predictions))})

    @torch.no_grad()
    def score_variants(self, data: LabelledImages) -> ScoreTables:
        if not self.recipe.grid:
            return {}
        pixels = torch.from_numpy(data.pixels)
        grid: dict[str, dict[str, float]] = {}
        for (encoder_code, decoder_code), pair in self._pairs.items():
            predictions = torch.cat(
                [pair.classify_images(pixels[indices]).argmax(1) for indices in _split_indices(len(pixels))]
            )
            accuracy = float(np.mean(predictions.numpy() == data.labels))
            grid.setdefault(f"{encoder_code} encoder", {})[f"{decoder_code} decoder"] = accuracy
        return {"grid": grid}


def _split_indices(count: int) -> list[list[int]]:
    """Return the indices below `count`, in batches of BATCH_SIZE."""
    return [list(indices) for indices in batched(range(count), BATCH_SIZE)]
