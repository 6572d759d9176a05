"""The base class of hybrid networks: what training, export and `HybridWorkload` require of each."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from sfod_lava.energy.counts import ScoreTables
from sfod_lava.engines import create_engine
from sfod_lava.engines.engine import Spikes
from sfod_lava.engines.modulation import UNMODULATED, Modulation
from sfod_lava.engines.session import Session
from sfod_lava.evaluation.results import Evaluation
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.recipes import Phase
from sfod_lava.training.stage import LossStage, Stage


class InferenceBatch(NamedTuple):
    """Input windows for the spiking part, with the host functions that decode its output."""

    graph: Graph
    windows: Array  # (N, steps, C, H, W)
    decode_spikes: Callable[[Spikes], list[Any]]  # output spikes -> one prediction per window
    describe_prediction: Callable[[int, Any], dict[str, Any]]  # (window index, prediction) -> its entry in answers.json
    modulation: Modulation = UNMODULATED

    def predict_windows(self, backend: str) -> list[Any]:
        """Run the windows on the engine `backend`, and return one prediction per window."""
        session = Session(create_engine(self.graph, backend), self.modulation)
        output_spikes, _ = session.run_windows(self.windows)
        return self.decode_spikes(output_spikes)


class HostCost(NamedTuple):
    """The cost of the non-spiking part."""

    macs: int
    values: int  # the number of weights and inputs that are read

    @staticmethod
    def measure_module(module: nn.Module, *inputs: Tensor) -> "HostCost":
        """Return the cost of one forward pass of `module` on `inputs`, with MACs from torch's FLOP counter."""
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            module(*inputs)
        value_count = sum(tensor.numel() for tensor in (*module.parameters(), *inputs))
        return HostCost(counter.get_total_flops() // 2, value_count)


class Hybrid(nn.Module):
    """A spiking graph combined with a non-spiking `host` module.

    A NetX file stores only the graph and `host`. Other submodules serve training and comparisons.
    """

    EMBEDDED_DATA: ClassVar[str]  # the description of its embedded data set
    host: nn.Module
    recipe: Any

    def read_data(self, path: Path | None, split: str) -> Any:
        """Return the `split` ("train" or "test") of the data at `path`, or of the embedded data if `path` is None."""
        raise NotImplementedError

    def create_stages(self, data: Any) -> Sequence[Stage]:
        """Return the training stages for the training split `data`, in order."""
        raise NotImplementedError

    def build_graph(self) -> Graph:
        """Return the integer graph of the spiking part."""
        raise NotImplementedError

    def compute_host_cost(self) -> HostCost:
        """Return the host's cost per window."""
        raise NotImplementedError

    def get_window_us(self) -> int | None:
        """Return the microseconds between windows, or None if no sensor sets their rate."""
        return None

    def record_spikes(self, batch: InferenceBatch) -> Spikes:
        """Return the spikes that the torch model computes on `batch`, by layer. Hand-wired layers are omitted."""
        return {}

    def create_batches(self, graph: Graph, data: Any, count: int) -> Iterable[InferenceBatch]:
        """Return batches for `graph` with at most `count` windows in total, sampled from all of `data`."""
        raise NotImplementedError

    def score_graph(self, graph: Graph, data: Any, backend: str) -> Evaluation:
        """Return the scores on `data`, from the spikes of `graph` on the engine `backend`, decoded by the host."""
        raise NotImplementedError

    def score_variants(self, data: Any) -> ScoreTables:
        """Return the scores on `data` of the variants that are trained alongside the network but not exported."""
        return {}

    def has_same_host(self, other: "Hybrid") -> bool:
        """Return whether the host of `other` has exactly the same weights."""
        weights = self.host.state_dict()
        other_weights = other.host.state_dict()
        return weights.keys() == other_weights.keys() and all(
            torch.equal(weights[name], other_weights[name]) for name in weights
        )

    def create_rng(self, *key: int) -> np.random.Generator:
        """Return a random generator that depends only on the recipe's seed and `key`."""
        # NumPy ignores trailing zeros in a seed, so the final 1 keeps keys such as (1,) and (1, 0) distinct.
        return np.random.default_rng([self.recipe.seed, *key, 1])

    def create_stage(
        self,
        title: str,
        module: nn.Module,
        phase: Phase,
        draw_batch: Callable[[np.random.Generator], tuple[Any, ...]],
        compute_loss: Callable[..., Tensor],
        key: Sequence[int] = (),
        on_finish: Callable[[], None] = lambda: None,
    ) -> Stage:
        """Return a training stage.

        Args:
            title: Its name in the progress bar and the logs.
            module: The module whose parameters it trains.
            phase: Its step count and optimizer schedule.
            draw_batch: Returns the arguments of `compute_loss`, using the generator of the current step.
            compute_loss: Returns the scalar loss.
            key: Seeds the generators, so that stages with the same `key` draw the same batches.
            on_finish: Called after the last step.
        """
        return LossStage(
            title,
            module,
            phase,
            phase.steps,
            lambda step: draw_batch(self.create_rng(*key, step)),
            compute_loss,
            on_finish,
        )
