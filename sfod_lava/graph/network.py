"""An exported network: an event encoder, the integer graph, and a non-spiking head."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from sfod_lava.errors import GraphError
from sfod_lava.files import Settings
from sfod_lava.files.display import Displayable
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.head import Head
from sfod_lava.graph.nodes import Array, Shape

Fraction = Annotated[float, Field(ge=0, le=1)]
Task = Literal["detection", "classification"]
MAX_SENSOR_SIZE = 8192
MAX_CUBE_VALUES = 1 << 31
MAX_BINS = 1 << 20
MAX_WINDOW_US = 1 << 40

Duration = Annotated[int, Field(gt=0, le=MAX_WINDOW_US)]
SensorDimension = Annotated[int, Field(gt=0, le=MAX_SENSOR_SIZE)]


class Encoder(Settings):
    """The settings that convert a window of events to input spikes.

    `crops` marks each recording as a cut-out that is resized to fill the input. `resize` is the rule for a sensor whose
    size differs from the input's; "auto" means "nearest" for cut-outs and "area" otherwise.
    """

    width: SensorDimension
    height: SensorDimension
    window_us: Duration = 100_000
    steps: PositiveInt = 5
    micro_bins: PositiveInt = 2
    crops: bool = False
    sensor: tuple[SensorDimension, SensorDimension] | None = None  # width and height, for files that do not state them
    resize: Literal["auto", "area", "nearest"] = "auto"

    @model_validator(mode="after")
    def _check_window_limits(self) -> "Encoder":
        value_count = self.steps * math.prod(self.shape)
        bin_count = self.steps * self.micro_bins
        if value_count > MAX_CUBE_VALUES or bin_count > MAX_BINS:
            raise ValueError(
                f"a window is past the limit of {MAX_CUBE_VALUES:,} values or {MAX_BINS:,} bins, "
                f"with {value_count:,} values and {bin_count:,} bins"
            )
        return self

    @property
    def shape(self) -> Shape:
        """The (C, H, W) of one step, with one channel per polarity and micro bin."""
        return (2 * self.micro_bins, self.height, self.width)

    def select_resize(self, sensor: tuple[int, int]) -> Literal["area", "nearest"]:
        """Return the rule for a `sensor` of this width and height.

        "nearest" skips pixels, so an encoder that states its training sensor does not apply it to any other.
        """
        if self.crops:
            return "area" if self.resize == "area" else "nearest"
        return "nearest" if self.resize == "nearest" and self.sensor in (None, sensor) else "area"

    def restore_resize(self, training_sensor: tuple[int, int] | None = None) -> "Encoder":
        """Return this stored encoder with `resize="nearest"` if its file states a sensor but no `resize`.

        Such a network was trained by nearest neighbour on that sensor. A recipe states it as `training_sensor`.
        """
        if "resize" in self.model_fields_set or not (training_sensor or self.sensor):
            return self
        return self.model_copy(update={"resize": "nearest"})


class Provenance(Settings):
    """Where a network came from: its name, training data and training progress."""

    name: str = "network"
    trained: bool = False
    parameters: NonNegativeInt | None = None  # of the model, before batch norm was folded
    data: str | None = None
    stopped_at_step: PositiveInt | None = Field(default=None, exclude_if=lambda step: step is None)  # if incomplete
    protocol: str | None = Field(default=None, exclude_if=lambda name: name is None)  # from the recipe, if set


class TrainedUnit(NamedTuple):
    """A trained hybrid unit: maps each neuron's spikes to `relu(spikes @ kernel + offset) @ weights`."""

    kernel: Array  # (steps, filters)
    offset: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class HeadLevel:
    """Batch norm (`scale`, `shift`) and a convolution, on the firing rates of `source` or to `unit`'s
    output.

    `Head` defines a detector's kernel size and output channels. A classifier has a 1x1 kernel and one channel per
    class.
    """

    source: str
    scale: Array
    shift: Array
    weight: Array
    bias: Array
    unit: TrainedUnit | None = None

    def count_macs(self, source_shape: Shape) -> int:
        """Return the multiply-accumulates of the unit, batch norm, and the kernel taps that lie inside the map."""
        channel_count, height, width = source_shape
        radius = self.weight.shape[-1] // 2
        tap_count = math.prod(
            sum(max(0, size - abs(offset)) for offset in range(-radius, radius + 1)) for size in (height, width)
        )
        unit_macs = self.unit.kernel.size + self.unit.weights.size if self.unit else 0
        return channel_count * (height * width * (1 + unit_macs) + tap_count * len(self.bias))

    def count_values(self, source_shape: Shape) -> int:
        """Return the number of weights, inputs and outputs that one window reads or writes."""
        channel_count, height, width = source_shape
        return self.weight.size + (channel_count + len(self.bias)) * height * width


@dataclass(frozen=True, eq=False)
class ExportedHead:
    """A detector's head: the trained arrays of each level, and the settings that decode their outputs."""

    levels: tuple[HeadLevel, ...]
    decoder: Head


@dataclass(frozen=True, eq=False, repr=False)
class Network(Displayable):
    """A detector if `head` is an `ExportedHead`, and otherwise a classifier.

    A classifier's score for a class is the mean of one channel of its `head`, or without one, of the graph's output.
    """

    displayed_attributes = ("provenance", "classes", "encoder")

    graph: Graph
    encoder: Encoder
    classes: tuple[str, ...]
    head: ExportedHead | HeadLevel | None = None
    provenance: Provenance = Provenance()  # noqa: RUF009 (it is frozen)

    def __post_init__(self) -> None:
        graph = self.graph
        if (self.encoder.steps, self.encoder.shape) != (graph.steps, graph.input.shape):
            raise GraphError(
                f"the encoder does not give {graph.steps} steps of shape {graph.input.shape}, "
                f"but {self.encoder.steps} of shape {self.encoder.shape}"
            )
        class_count = len(self.classes)
        if not class_count:
            raise GraphError("the network names no classes")
        if self.head is None and [graph[name].shape[0] for name in graph.outputs] != [class_count]:
            raise GraphError(f"a classifier needs one output, with a channel for each of {class_count} classes")
        if isinstance(self.head, ExportedHead):
            try:
                self.head.decoder.check_level_count(len(self.head.levels))
            except ValueError as error:
                raise GraphError(str(error)) from None
        for index, level in enumerate(self.head_levels):
            self._check_level(index, level)

    def _check_level(self, index: int, level: HeadLevel) -> None:
        graph = self.graph
        if not {channel_slice.producer for channel_slice in graph.resolve_producers(level.source)} <= set(
            graph.outputs
        ):
            raise GraphError(f"the head reads '{level.source}', which is not among the outputs")
        channel_count = graph[level.source].shape[0]
        output_count = len(self.classes)
        kernel_size = 1
        if isinstance(self.head, ExportedHead):
            output_count = self.head.decoder.count_output_channels(index, len(self.classes))
            kernel_size = self.head.decoder.kernel_size
        weight_shape = (output_count, channel_count, kernel_size, kernel_size)
        expected_shapes = [(channel_count,), (channel_count,), weight_shape, (output_count,)]
        if level.unit:
            filter_count = level.unit.weights.size
            expected_shapes += [(graph.steps, filter_count), (filter_count,), (filter_count,)]
        arrays = (level.scale, level.shift, level.weight, level.bias, *(level.unit or ()))
        is_finite = all(np.isfinite(array).all() for array in arrays)
        if not is_finite or [array.shape for array in arrays] != expected_shapes:
            raise GraphError(f"level {index} of the head needs finite arrays of shapes {expected_shapes}")

    @property
    def task(self) -> Task:
        return "detection" if isinstance(self.head, ExportedHead) else "classification"

    @property
    def head_levels(self) -> tuple[HeadLevel, ...]:
        if isinstance(self.head, ExportedHead):
            return self.head.levels
        return (self.head,) if self.head else ()

    @property
    def head_values(self) -> int:
        """The number of weights, inputs and outputs that the head reads or writes for one window."""
        return sum(level.count_values(self.graph[level.source].shape) for level in self.head_levels)

    @property
    def head_macs(self) -> int:
        """The head's multiply-accumulates for one window."""
        return sum(level.count_macs(self.graph[level.source].shape) for level in self.head_levels)
