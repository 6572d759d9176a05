"""Continual learning of permuted tasks, and the baselines of Zhao et al.'s Supplementary Note 2."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sfod_lava.datasets.samples import select_spaced_indices
from sfod_lava.energy.counts import ScoreTables
from sfod_lava.engines import create_engine
from sfod_lava.engines.engine import Spikes
from sfod_lava.evaluation.results import Evaluation
from sfod_lava.graph import Graph, Layer
from sfod_lava.graph.nodes import Array
from sfod_lava.hybrid.base import HostCost, Hybrid, InferenceBatch
from sfod_lava.hybrid.modulation.branch import CLOSED_GATE_BIAS, LAYER_NAMES, BranchNetwork
from sfod_lava.hybrid.modulation.modulator import GATED_LAYER_COUNT, Modulator
from sfod_lava.hybrid.modulation.tasks import (
    PackedRecordings,
    compute_similarity,
    generate_permutations,
    read_recordings,
    simulate_digit_recordings,
)
from sfod_lava.hybrid.recipes import TASKS_PER_GROUP, ModulationRecipe
from sfod_lava.training.stage import Stage

GATE_SAMPLE_COUNT = 200  # training recordings over which a task's gates are averaged
RECORDINGS_PER_TASK = 10_000  # the size of N-MNIST's test split
SAMPLES_PER_TASK = 4  # in a batch of the modulator
BATCH_SIZE = 500  # for scoring
# The baselines' names, which are also checkpoint keys.
ANN_ONLY = "ANN only"
SNN_ONLY = "SNN only"
RANDOM_GATES = "random gates"


class TaskGating(nn.Module):
    """A modulator, and the gates that it computed for the tasks that the branch network learns."""

    gates: Tensor  # (tasks, gated layers, neurons), true if open
    orders: Tensor  # (tasks, inputs) permutations; the name is a key in checkpoints and NetX files

    def __init__(self, modulator: Modulator, permutations: Array, neuron_count: int) -> None:
        super().__init__()
        self.modulator = modulator
        self.register_buffer("orders", torch.from_numpy(permutations).int())
        self.register_buffer("gates", torch.ones(len(permutations), GATED_LAYER_COUNT, neuron_count, dtype=torch.bool))

    @torch.no_grad()
    def update_gates(self, training_data: PackedRecordings) -> None:
        """Set each task's gates by thresholding the modulator's mean output. At least one per layer is open."""
        indices = np.array(select_spaced_indices(len(training_data.labels), GATE_SAMPLE_COUNT))
        for task, permutation in enumerate(self.orders.numpy()):
            mean_gates = self.modulator(torch.from_numpy(training_data.unpack_spikes(indices, permutation))).mean(0)
            self.gates[task] = (mean_gates > 0.5) | (mean_gates == mean_gates.amax(1, keepdim=True))


class ModulationNetwork(Hybrid):
    """A gated branch network and its baselines. A `baseline` argument of None selects the exported network."""

    EMBEDDED_DATA = "events generated from scikit-learn's handwritten digits"
    host: TaskGating

    def __init__(self, recipe: ModulationRecipe) -> None:
        super().__init__()
        self.recipe = recipe
        self._input_count = math.prod(recipe.encoder.shape)
        self._permutations = generate_permutations(
            recipe.other_tasks + recipe.tasks, self._input_count, self.create_rng(0)
        )
        branch_permutations = self._permutations[-recipe.tasks :]
        self.host = TaskGating(Modulator(recipe, self._input_count), branch_permutations, recipe.neurons)
        self.branch = BranchNetwork(recipe, self._input_count)
        self.baselines: Any = nn.ModuleDict()
        if recipe.baselines:
            spiking_modulator = Modulator(recipe, self._input_count, is_spiking=True)
            self.spiking_gating = TaskGating(spiking_modulator, branch_permutations, recipe.neurons)
            for baseline in (ANN_ONLY, SNN_ONLY, RANDOM_GATES):
                self.baselines[baseline] = BranchNetwork(recipe, self._input_count, is_spiking=baseline != ANN_ONLY)

    def read_data(self, path: Path | None, split: str) -> PackedRecordings:
        if path is None:
            return simulate_digit_recordings(split, self.recipe.encoder)
        return read_recordings(path, split, self.recipe.encoder, self.recipe.classes)

    def _get_gates(self, baseline: str | None, task: int) -> Tensor:
        """Return (gated layers, neurons) gates. The random ones are a permutation of the modulator's."""
        gates = (self.spiking_gating if baseline == SNN_ONLY else self.host).gates[task]
        return (
            gates[:, self.create_rng(1, task).permutation(self.recipe.neurons)] if baseline == RANDOM_GATES else gates
        )

    def create_stages(self, data: PackedRecordings) -> Sequence[Stage]:
        recipe = self.recipe
        gatings = {"Modulator": self.host}
        if recipe.baselines:
            gatings["Spiking modulator"] = self.spiking_gating
        stages = []
        for title, gating in gatings.items():
            modulator = gating.modulator
            draw_batch = partial(self._draw_modulator_batch, data)
            update_gates = partial(gating.update_gates, data)
            stages.append(
                self.create_stage(
                    title, modulator, recipe.modulator, draw_batch, modulator.compute_loss, [2], update_gates
                )
            )
        for baseline, branch in {None: self.branch, **self.baselines}.items():
            phase = recipe.branch
            if baseline == ANN_ONLY:
                phase = phase.model_copy(update={"learning_rate": recipe.ann_learning_rate or phase.learning_rate})
            for task in range(recipe.tasks):
                title = f"Task {task + 1}, {baseline}" if baseline else f"Task {task + 1}"
                draw_batch = partial(self._draw_task_batch, data, task)
                compute_loss = partial(self._compute_task_loss, branch, baseline, task)
                stages.append(self.create_stage(title, branch, phase, draw_batch, compute_loss, [3, task]))
        return stages

    def _draw_modulator_batch(self, data: PackedRecordings, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return spikes from two tasks of each of several groups, and the (N, N) similarity of their tasks.

        Up to half of the groups are ones that the branch network learns, because their gates matter most. Of those
        groups, the modulator trains only on the middle two tasks.
        """
        other_group_count = self.recipe.other_tasks // TASKS_PER_GROUP
        max_group_count = self.recipe.modulator.batch_size // (2 * SAMPLES_PER_TASK)
        branch_groups = other_group_count + rng.permutation(self.recipe.tasks // TASKS_PER_GROUP)
        branch_groups = branch_groups[: max(2, max_group_count // 2)]
        other_groups = rng.permutation(other_group_count)[: max_group_count - len(branch_groups)]
        groups = np.concatenate([branch_groups, other_groups])
        members = [rng.permutation(TASKS_PER_GROUP)[:2] if group < other_group_count else (1, 2) for group in groups]
        permutations = self._permutations[(TASKS_PER_GROUP * groups[:, None] + members).ravel()]
        spikes = [
            data.unpack_spikes(rng.integers(len(data.labels), size=SAMPLES_PER_TASK), permutation)
            for permutation in permutations
        ]
        similarity = compute_similarity(permutations).repeat(SAMPLES_PER_TASK, 0).repeat(SAMPLES_PER_TASK, 1)
        return torch.from_numpy(np.concatenate(spikes)), torch.from_numpy(similarity)

    def _draw_task_batch(self, data: PackedRecordings, task: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        indices = rng.integers(len(data.labels), size=self.recipe.branch.batch_size)
        spikes = data.unpack_spikes(indices, self._permutations[self.recipe.other_tasks + task])
        return torch.from_numpy(spikes), torch.from_numpy(data.labels[indices])

    def _compute_task_loss(
        self, branch: BranchNetwork, baseline: str | None, task: int, spikes: Tensor, labels: Tensor
    ) -> Tensor:
        return functional.cross_entropy(branch(spikes, self._get_gates(baseline, task)), labels)

    def build_graph(self) -> Graph:
        return self.branch.build_graph()

    def compute_host_cost(self) -> HostCost:
        """Return the cost of computing one task's gates, amortized over RECORDINGS_PER_TASK recordings."""
        cost = HostCost.measure_module(
            self.host.modulator, torch.zeros(1, self.recipe.encoder.steps, self._input_count)
        )
        return HostCost(*(count * GATE_SAMPLE_COUNT // RECORDINGS_PER_TASK for count in cost))

    def get_window_us(self) -> int:
        return self.recipe.encoder.window_us

    def record_spikes(self, batch: InferenceBatch) -> Spikes:
        biases = {name: torch.from_numpy(bias).flatten(1) for name, bias in batch.modulation.items()}
        output_spikes = self.branch.record_spikes(torch.from_numpy(batch.windows).flatten(2), biases)
        return {name: spikes[..., None, None].byte().numpy() for name, spikes in output_spikes.items()}

    def _compute_gate_biases(self, tasks: Sequence[int]) -> dict[str, Array]:
        """Return, for each gated layer, the (tasks, neurons, 1, 1) biases that implement the gates of `tasks`."""
        biases = np.where(self.host.gates.numpy()[tasks], 0, CLOSED_GATE_BIAS).swapaxes(0, 1)[..., None, None]
        return dict(zip(LAYER_NAMES[:GATED_LAYER_COUNT], biases, strict=True))

    def create_batches(self, graph: Graph, data: PackedRecordings, count: int) -> Iterable[InferenceBatch]:
        indices = select_spaced_indices(len(data.labels), count)
        permutations = self.host.orders.numpy()
        task_count = len(permutations)
        # Step by one group per window, so that consecutive windows have unrelated tasks.
        tasks = [TASKS_PER_GROUP * window_index % (task_count + 1) % task_count for window_index in range(len(indices))]
        spikes = [
            data.unpack_spikes(slice(index, index + 1), permutations[task])
            for index, task in zip(indices, tasks, strict=True)
        ]

        def describe_prediction(window_index: int, class_index: int) -> dict[str, int]:
            return {"recording": indices[window_index], "task": tasks[window_index], "class": class_index}

        windows = np.concatenate(spikes)[..., None, None]
        return [InferenceBatch(graph, windows, _decode_classes, describe_prediction, self._compute_gate_biases(tasks))]

    def _iterate_task_spikes(self, data: PackedRecordings, task: int) -> Iterable[Array]:
        """Yield the spikes of all recordings with the permutation of `task`, in batches."""
        permutation = self.host.orders[task].numpy()
        for start in range(0, len(data.labels), BATCH_SIZE):
            yield data.unpack_spikes(slice(start, start + BATCH_SIZE), permutation)

    def score_graph(self, graph: Graph, data: PackedRecordings, backend: str) -> Evaluation:
        accuracies = []
        for task in range(self.recipe.tasks):
            # The biases are constant within a task, so they go into the graph, which allows the fastest kernels.
            for name, bias in self._compute_gate_biases([task]).items():
                graph = graph.replace_layer(replace(cast(Layer, graph[name]), bias=bias.ravel()))
            engine = create_engine(graph, backend)
            predictions = [
                _decode_classes(engine.run(spikes[..., None, None]).spikes)
                for spikes in self._iterate_task_spikes(data, task)
            ]
            accuracies.append(float(np.mean(np.concatenate(predictions) == data.labels)))
        groups = {}
        for start in range(0, len(accuracies), TASKS_PER_GROUP):
            stop = start + TASKS_PER_GROUP
            groups[f"tasks {start + 1} to {stop}"] = {"accuracy": float(np.mean(accuracies[start:stop]))}
        scores = {"accuracy": float(np.mean(accuracies))}
        scores |= {f"reuse_{name}": fraction for name, fraction in self._compute_weight_reuse(None).items()}
        return Evaluation(len(data.labels) * len(accuracies), scores, {"groups": groups})

    @torch.no_grad()
    def score_variants(self, data: PackedRecordings) -> ScoreTables:
        def compute_accuracy(baseline: str, task: int) -> float:
            branch = self.baselines[baseline]
            gates = self._get_gates(baseline, task)
            predictions = [
                branch(torch.from_numpy(spikes), gates).argmax(1) for spikes in self._iterate_task_spikes(data, task)
            ]
            return float(np.mean(np.concatenate(predictions) == data.labels))

        rows = {}
        for baseline in self.baselines:
            accuracy = float(np.mean([compute_accuracy(baseline, task) for task in range(self.recipe.tasks)]))
            reuse = {f"reuse, {name}": fraction for name, fraction in self._compute_weight_reuse(baseline).items()}
            rows[baseline] = {"accuracy": accuracy} | reuse
        return {"baselines": rows} if rows else {}

    def _compute_weight_reuse(self, baseline: str | None) -> dict[str, float]:
        """Return the mean fraction of a task's weights that another task also uses, within and across groups."""
        tasks = np.arange(self.recipe.tasks)
        gates = torch.stack([self._get_gates(baseline, task) for task in tasks.tolist()], 1).double()
        # For each hidden layer and pair of tasks, the number of neurons that are open in both.
        first_overlap, second_overlap = (gates @ gates.mT).numpy()
        common_weights = (
            first_overlap * self._input_count + first_overlap * second_overlap + second_overlap * self.recipe.classes
        )
        fractions = common_weights / common_weights.diagonal()
        is_related = tasks[:, None] // TASKS_PER_GROUP == tasks // TASKS_PER_GROUP
        return {
            "related": float(fractions[is_related & (tasks[:, None] != tasks)].mean()),
            "unrelated": float(fractions[~is_related].mean()),
        }


def _decode_classes(spikes: Spikes) -> list[int]:
    """Return, for each window, the index of the output neuron with the most spikes."""
    return spikes[LAYER_NAMES[-1]].sum((1, 3, 4)).argmax(1).tolist()
