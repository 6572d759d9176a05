"""The `Workload` protocol, and the values that the API exchanges with its implementations."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from sfod_lava import netx
from sfod_lava.energy.counts import WindowImage
from sfod_lava.engines.engine import Spikes
from sfod_lava.engines.modulation import UNMODULATED, Modulation
from sfod_lava.errors import InputError
from sfod_lava.evaluation.results import Evaluation
from sfod_lava.files import PathLike
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array, Node
from sfod_lava.inference.results import WindowDetections
from sfod_lava.workloads.options import EvaluationOptions, SimulationOptions
from sfod_lava.workloads.simulator import Simulator

OUTPUTS_NAME = "outputs.npz"
HYBRID_PREDICTIONS_NAME = "answers.json"


class SimulationExtras(NamedTuple):
    """What a simulation returns in addition to its output files and its activity counts."""

    example_images: tuple[WindowImage, ...] = ()
    outputs: dict[str, Array] | None = None  # of a network without a head, with time first
    idle_sample: tuple[int, ...] | None = None  # the windows whose idle steps were counted; None for all
    detections: tuple[WindowDetections, ...] = ()


class SimulationPlan(NamedTuple):
    """A validated simulation that has not yet run or written anything."""

    network: netx.AnyNetwork  # with the input options applied
    source_name: str
    input_key: object  # everything that determines the input windows; its digest identifies a repeated simulation
    write_outputs: Callable[[Path], SimulationExtras]  # runs the windows, and writes into the directory argument
    window_us: int | None
    missing_steps: int = 0
    is_idle_sampled: bool = False


@dataclass(frozen=True)
class SourceModel:
    """The SLAYER model that a network was exported from. `load` is called only by a workload that accepts one."""

    name: str
    load: Callable[[], object]

    def create_mismatch_error(self, difference: str = "other layers") -> InputError:
        """Return the error for a model that has `difference` compared with the network."""
        return InputError(f"{self.name} has {difference} than the network; give the model that it was exported from")


class VerificationInput(NamedTuple):
    """The graph and the windows on which `verify` compares back ends."""

    graph: Graph
    windows: Array  # (N, steps, C, H, W)
    model_spikes: Spikes | None = None  # the source model's spikes on `windows`
    origins: Sequence[str] | None = None  # each window's recording and start time, if it has them
    modulation: Modulation = UNMODULATED


class Evaluator(Protocol):
    """A network or a float model, with the data to score it on."""

    def evaluate_test_split(self, options: EvaluationOptions) -> Evaluation:
        """Return the scores on the test split."""


class Workload(Evaluator, Protocol):
    """A network with its input. Each method raises InputError for an option that this kind of network rejects."""

    def prepare_simulation(self, simulator: Simulator, options: SimulationOptions) -> SimulationPlan:
        """Select the input windows, and return the plan that runs them on `simulator`."""

    def select_verification_input(
        self, window_count: int | None, layer_by_layer: bool | None, model: SourceModel | None
    ) -> VerificationInput:
        """Return `window_count` windows to compare, with the spikes of `model` on them.

        If `window_count` is None the workload chooses it, and may choose fewer for a `layer_by_layer` run.
        """


def has_same_shapes(nodes: Iterable[Node], other_nodes: Iterable[Node]) -> bool:
    """Return whether two graphs' nodes have the same names and shapes, in the same order."""
    return [(node.name, node.shape) for node in nodes] == [(node.name, node.shape) for node in other_nodes]


def reject_figure(figure_path: PathLike | None) -> None:
    """Raise InputError if `figure_path` is set. Every workload but a detector calls this."""
    if figure_path is not None:
        raise InputError("only a detector has precision-recall curves; give no --output")
