"""A chip's resource limits: the `[limits]` table of a hardware profile."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from sfod_lava.files import CaseInsensitive, Settings


class SourcedValue(Settings):
    """A value's provenance: how it was obtained, and a citation."""

    basis: Annotated[Literal["measured", "simulated", "derived", "specified"], CaseInsensitive]
    source: str = Field(min_length=1)


class KnownShapes(SourcedValue):
    """The convolution geometries that are known to compile for the chip. Others are unverified."""

    kernels: tuple[PositiveInt, ...]
    strides: tuple[PositiveInt, ...]
    padding: NonNegativeInt
    channels: PositiveInt


class Limits(SourcedValue):
    """The maximum of each resource. A limit that is omitted is unknown, and is not checked."""

    cores_per_chip: PositiveInt
    neurons_per_core: PositiveInt
    synapse_bytes_per_core: PositiveInt | None = None
    shares_kernels: bool = False  # a core stores a convolution's weights once
    listed_synapse_bits: PositiveInt | None = None  # of a synapse that is stored individually; default: weight_bits
    splits_layers: bool = True
    chips: PositiveInt | None = None
    weight_bits: PositiveInt | None = None
    state_bits: PositiveInt | None = None
    inputs_per_core: PositiveInt | None = None
    fan_in: PositiveInt | None = None
    delay: NonNegativeInt | None = None
    reset_period: PositiveInt | None = None  # the maximum, in steps
    leaky_neurons: bool | None = None
    graded_spikes: bool | None = None
    kernel: PositiveInt | None = None
    strides: tuple[PositiveInt, ...] | None = None
    padding: NonNegativeInt | None = None
    channels: PositiveInt | None = None
    input_side: PositiveInt | None = None
    output_side: PositiveInt | None = None
    destinations: PositiveInt | None = None
    known_shapes: KnownShapes | None = None

    @property
    def unchecked(self) -> list[str]:
        """The names of the main limits that this profile does not specify."""
        main_limits = ("synapse_bytes_per_core", "weight_bits", "state_bits", "delay", "reset_period", "leaky_neurons")
        names = [name for name in main_limits if getattr(self, name) is None]
        if not (self.fan_in or self.inputs_per_core):
            names.append("fan_in")
        return names
