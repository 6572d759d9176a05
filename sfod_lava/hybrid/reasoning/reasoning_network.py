"""The reasoning network: detected events are bound into the spiking reasoner, which runs each question's program."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sfod_lava.engines.engine import Spikes
from sfod_lava.errors import InputError
from sfod_lava.evaluation.results import Evaluation
from sfod_lava.graph import Graph
from sfod_lava.hybrid.base import HostCost, Hybrid, InferenceBatch
from sfod_lava.hybrid.reasoning import clevrer
from sfod_lava.hybrid.reasoning.binding import bind_scene
from sfod_lava.hybrid.reasoning.collisions import (
    CLOSENESS_FEATURE,
    FEATURE_COUNT,
    CollisionUnit,
    compute_collision_offsets,
    compute_pair_features,
    list_object_pairs,
)
from sfod_lava.hybrid.reasoning.connectivity import LAYER_NAME, NeuronLayout
from sfod_lava.hybrid.reasoning.dynamics import FUTURE_FRAME_COUNT, Scene
from sfod_lava.hybrid.reasoning.generated import FRAME_COUNT, generate_video
from sfod_lava.hybrid.reasoning.programs import compile_program
from sfod_lava.hybrid.reasoning.scene import QUESTION_TYPES, Program, Question, SymbolicScene
from sfod_lava.hybrid.reasoning.symbolic import execute_program
from sfod_lava.hybrid.recipes import ReasoningRecipe
from sfod_lava.training.stage import Stage

CROP_FRAME_COUNT = 48  # length of a training example, which includes the pair's closest approach
PROGRAMS_PER_SCENE = 24  # typical number, over which the collision unit's cost is amortized
type Videos = list[tuple[Scene, list[Question]]]


class ReasoningNetwork(Hybrid):
    """A trained collision detector on the host, and a spiking reasoner with fixed prior connectivity."""

    EMBEDDED_DATA = "generated scenes and questions in CLEVRER's formats"
    host: CollisionUnit

    def __init__(self, recipe: ReasoningRecipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.host = CollisionUnit(recipe.channels)
        self._layout = NeuronLayout(recipe.objects, recipe.events)

    def read_data(self, path: Path | None, split: str) -> Videos:
        video_count = self.recipe.scenes.get_count(split)
        needs_questions = split != "train"
        videos: Videos = []
        if path is None:
            for index in range(video_count):
                annotation, entry = generate_video(split, index, self.recipe.seed, needs_questions)
                _, questions = clevrer.parse_questions(entry, split)
                videos.append((clevrer.parse_scene(annotation, split), questions))
        else:
            videos = clevrer.read_split(path, split, video_count)
        for video_number, (scene, questions) in enumerate(videos, start=1):
            try:
                self._check_video(scene, questions if needs_questions else [])
            except InputError as error:
                raise InputError(f"{path or self.recipe.name}, {split} video {video_number}: {error}") from None
        if needs_questions and not any(questions for _, questions in videos):
            raise InputError(f"{path} has no questions in its {split} split; add at least one")
        return videos

    def _check_video(self, scene: Scene, questions: list[Question]) -> None:
        """Raise InputError if the scene or a program exceeds the recipe's limits, or a program is invalid."""
        event_count = len(scene.derive_symbolic_scene().events) - 2  # without start and end
        for key, count in (("objects", len(scene.attributes)), ("events", event_count)):
            limit = getattr(self.recipe, key)
            if count > limit:
                raise InputError(
                    f"the scene has {count} {key}, but the limit is {limit}; increase `{key}` in the recipe"
                )
        frame_count = len(scene.motion.is_present)
        if frame_count < CROP_FRAME_COUNT:
            raise InputError(f"the scene has {frame_count} frames, fewer than {CROP_FRAME_COUNT}; use a longer video")
        for question_number, question in enumerate(questions, start=1):
            try:
                for program in question.programs:
                    compile_program(program, self._layout, self.recipe.steps)
            except InputError as error:
                raise InputError(f"question {question_number}: {error}") from None

    def create_stages(self, data: Videos) -> Sequence[Stage]:
        phase = self.recipe.collisions

        def draw_batch(rng: np.random.Generator) -> tuple[Tensor, ...]:
            examples = [self._draw_example(data, rng) for _ in range(phase.batch_size)]
            return tuple(torch.from_numpy(np.stack(field)) for field in zip(*examples, strict=True))

        return [self.create_stage("Collision unit", self.host, phase, draw_batch, self.host.compute_loss, [0])]

    def _draw_example(self, videos: Videos, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and collision offsets of a random pair of objects, for CROP_FRAME_COUNT frames."""
        scene, _ = videos[rng.integers(len(videos))]
        pairs = list_object_pairs(scene.motion)
        features = compute_pair_features(scene.motion, pairs, self.recipe.noise, rng)
        closeness = features[:, CLOSENESS_FEATURE]
        sampling_weights = closeness.max(1) ** 2 + 0.05  # near misses are the hardest negative examples
        pair_index = rng.choice(len(pairs), p=sampling_weights / sampling_weights.sum())
        max_start = features.shape[2] - CROP_FRAME_COUNT
        start = np.clip(closeness[pair_index].argmax() - rng.integers(CROP_FRAME_COUNT), 0, max_start)
        crop = slice(start, start + CROP_FRAME_COUNT)
        return features[pair_index, :, crop], compute_collision_offsets(scene.motion, pairs[pair_index])[crop]

    def build_graph(self) -> Graph:
        return self._layout.build_graph(self.recipe.steps)

    def compute_host_cost(self) -> HostCost:
        """Return the collision unit's cost per program: all pairs in the observed, future and counterfactual frames."""
        frame_count = FRAME_COUNT * (1 + self.recipe.objects) + FUTURE_FRAME_COUNT
        cost = HostCost.measure_module(
            self.host, torch.zeros(len(self._layout.object_pairs), FEATURE_COUNT, frame_count)
        )
        return HostCost(*(count // PROGRAMS_PER_SCENE for count in cost))

    def _detect_events(self, scene: Scene, video_index: int) -> SymbolicScene:
        """Return `scene` with the collision unit's detections. The last ones are dropped if they exceed the layout."""
        rng = self.create_rng(1, video_index)
        detected = scene.derive_symbolic_scene(
            lambda motion: self.host.detect_collisions(motion, self.recipe.noise, rng)
        )
        collisions = [event for event in detected.events if event.kind == "collision"]
        excess_count = max(0, len(detected.events) - len(self._layout.event_items))
        dropped = collisions[::-1][:excess_count]
        return replace(detected, events=[event for event in detected.events if event not in dropped])

    def _build_batch(
        self, graph: Graph, scene: SymbolicScene, programs: Sequence[Program], video_index: int = 0
    ) -> InferenceBatch:
        compiled_programs = [compile_program(program, self._layout, self.recipe.steps) for program in programs]

        def decode_results(spikes: Spikes) -> list[str | None]:
            return [
                program.decode_result(self._layout, window_spikes)
                for program, window_spikes in zip(compiled_programs, spikes[LAYER_NAME], strict=True)
            ]

        def describe_prediction(window_index: int, result: str | None) -> dict[str, object]:
            return {"video": video_index, "program": " ".join(programs[window_index]), "answer": result}

        windows = np.stack([program.window for program in compiled_programs])
        return InferenceBatch(bind_scene(graph, self._layout, scene), windows, decode_results, describe_prediction)

    def create_batches(self, graph: Graph, data: Videos, count: int) -> Iterator[InferenceBatch]:
        """Yield one batch per scene, because each scene has different weights."""
        remaining_count = count
        for video_index, (scene, questions) in enumerate(data):
            if programs := _list_programs(questions)[:remaining_count]:
                yield self._build_batch(graph, self._detect_events(scene, video_index), programs, video_index)
                remaining_count -= len(programs)

    def score_graph(self, graph: Graph, data: Videos, backend: str) -> Evaluation:
        """Return the accuracy with detected collisions, and the agreement with the executor given the true ones.

        A multiple-choice question is correct only if all its choices are.
        """
        agreements = []
        matches_by_type = {question_type: list[list[bool]]() for question_type in QUESTION_TYPES}
        for video_index, (scene, questions) in enumerate(data):
            if not questions:
                continue
            all_programs = _list_programs(questions)
            true_scene = scene.derive_symbolic_scene()
            detected_scene = self._detect_events(scene, video_index)
            oracle_results = iter(self._build_batch(graph, true_scene, all_programs).predict_windows(backend))
            predictions = iter(self._build_batch(graph, detected_scene, all_programs).predict_windows(backend))
            for question_type, programs, expected_results in questions:
                executor_results = [execute_program(program, true_scene) for program in programs]
                agreements.append(list(islice(oracle_results, len(programs))) == executor_results)
                matches_by_type[question_type].append([next(predictions) == expected for expected in expected_results])
        rows = {
            question_type: {
                "per question": _compute_fraction(map(all, matches)),
                "per choice": _compute_fraction(chain.from_iterable(matches)),
                "share of questions": len(matches) / len(agreements),
            }
            for question_type, matches in matches_by_type.items()
            if matches
        }
        accuracy = _compute_fraction(map(all, chain.from_iterable(matches_by_type.values())))
        scores = {"accuracy": accuracy, "agreement": _compute_fraction(agreements)}
        return Evaluation(len(agreements), scores, {"kinds": rows})


def _list_programs(questions: list[Question]) -> list[Program]:
    return [program for question in questions for program in question.programs]


def _compute_fraction(flags: Iterable[bool]) -> float:
    """Return the fraction of `flags` that are true."""
    return float(np.mean(list(flags)))
