"""Hardware profiles: each operation's cost on a target, the target's limits, and the source of each constant."""

import os
from typing import Annotated, ClassVar, Literal

from pydantic import Field, PositiveInt, field_validator, model_validator

from sfod_lava.compiler.hardware import Limits, SourcedValue
from sfod_lava.energy.estimate import Estimate
from sfod_lava.files import (
    CaseInsensitive,
    PathLike,
    Settings,
    get_bundled_directory,
    read_toml,
    resolve_named_file,
    validate_settings,
)

FORMAT_VERSION = 1
MICRO = ("u", "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}")
PREFIXES = {"f": 1e-15, "p": 1e-12, "n": 1e-9, **dict.fromkeys(MICRO, 1e-6), "m": 1e-3, "": 1}


Amount = Annotated[float, Field(ge=1e-18, le=1e15, strict=True)]


class Quantity(SourcedValue):
    """A physical constant with its unit and optional bounds. `UNITS` maps each accepted unit to its SI factor."""

    UNITS: ClassVar[dict[str, float]]

    value: Amount
    unit: str
    low: Amount | None = None
    high: Amount | None = None

    @field_validator("unit")
    @classmethod
    def _validate_unit(cls, unit: str) -> str:
        if unit not in cls.UNITS:
            unit_names = [name for name in cls.UNITS if name.isascii()]
            raise ValueError(f"'{unit}' is not a unit of {cls.__name__.lower()}; use one of {', '.join(unit_names)}")
        return unit

    @model_validator(mode="after")
    def _validate_bounds(self) -> "Quantity":
        if not (self.low or self.value) <= self.value <= (self.high or self.value):
            raise ValueError(f"value must lie between low and high, got {self.value} outside [{self.low}, {self.high}]")
        return self

    @property
    def si(self) -> Estimate:
        """The value and its bounds in SI units."""
        return Estimate(self.value, self.low or self.value, self.high or self.value) * self.UNITS[self.unit]


def _build_prefixed_units(unit: str) -> dict[str, float]:
    return {prefix + unit: factor for prefix, factor in PREFIXES.items()}


class Energy(Quantity):
    UNITS: ClassVar = _build_prefixed_units("J")


class Power(Quantity):
    UNITS: ClassVar = _build_prefixed_units("W")


class Time(Quantity):
    UNITS: ClassVar = _build_prefixed_units("s")


class Frequency(Quantity):
    UNITS: ClassVar = {"Hz": 1, "kHz": 1e3, "MHz": 1e6, "GHz": 1e9}


class Throughput(Quantity):
    UNITS: ClassVar = {"GOPS": 1e9, "TOPS": 1e12, "GFLOPS": 1e9, "TFLOPS": 1e12}


class Bandwidth(Quantity):
    UNITS: ClassVar = {"MB/s": 1e6, "GB/s": 1e9, "TB/s": 1e12}


class BaseProfile(Settings):
    """The fields that all kinds of profile have."""

    title: str
    notes: str = ""

    def get_constants(self) -> dict[str, Quantity]:
        """Return the physical constants that the profile specifies, by key."""
        return {name: value for name, value in self if isinstance(value, Quantity)}


class Arithmetic(BaseProfile):
    """A semiconductor process node, described only by the energy of its additions and multiplications."""

    kind: Literal["arithmetic"]
    accumulate: Energy
    multiply_accumulate: Energy


class Processor(BaseProfile):
    """A conventional processor, timed by the roofline model. A MAC is two operations."""

    kind: Literal["processor"]
    peak: Throughput
    bandwidth: Bandwidth
    power: Power
    standby_power: Power | None = None  # between windows
    bits: PositiveInt  # of a weight or an activation at that peak


class Chip(BaseProfile):
    """A neuromorphic chip. A constant that is omitted is unknown.

    `synaptic_cost` says what `accumulate` includes: only the synapse ("marginal"), all dynamic energy ("dynamic"), or
    the static energy too ("all-in").
    """

    kind: Literal["chip"]
    synaptic_cost: Annotated[Literal["marginal", "dynamic", "all-in"], CaseInsensitive]
    accumulate: Energy | None = None
    neuron_update: Energy | None = None
    spike: Energy | None = None
    static_power: Power | None = None  # of one chip
    clock: Frequency | None = None
    clock_energy: Energy | None = None  # of one idle cycle
    step_time: Time | None = None  # the minimum
    accumulate_time: Time | None = None  # on one core
    neuron_time: Time | None = None
    host: str | None = None  # the processor profile that runs the head
    limits: Limits | None = None

    @model_validator(mode="after")
    def _validate_constants(self) -> "Chip":
        included = {
            "marginal": [],
            "dynamic": ["neuron_update", "spike"],
            "all-in": ["neuron_update", "spike", "static_power", "clock_energy"],
        }
        for name in included[self.synaptic_cost]:
            if getattr(self, name):
                raise ValueError(f"synaptic_cost '{self.synaptic_cost}' already includes {name}; remove one of them")
        if bool(self.clock) != bool(self.clock_energy):
            raise ValueError("clock and clock_energy must be set together")
        if self.clock and not self.static_power:
            raise ValueError("clock_energy is added to static_power, which must also be set")
        if not self.limits and (self.static_power or self.accumulate_time or self.neuron_time):
            raise ValueError(
                "static_power, accumulate_time and neuron_time need [limits], to count the cores and chips"
            )
        return self


Profile = Arithmetic | Processor | Chip
KINDS: dict[str, type[Profile]] = {"arithmetic": Arithmetic, "processor": Processor, "chip": Chip}


class _ProfileKind(Settings):
    kind: Annotated[Literal["arithmetic", "processor", "chip"], CaseInsensitive]


def list_profile_names() -> list[str]:
    """Return the sorted names of the shipped profiles."""
    return sorted(path.stem for path in get_bundled_directory("hw_profiles").glob("*.toml"))


def load_profile(name: PathLike) -> Profile:
    """Load a shipped profile by name, or a TOML file. A `host` file is first searched for in the same directory."""
    path = resolve_named_file(name, [get_bundled_directory("hw_profiles")], ".toml", "a hardware profile")
    values = read_toml(path, FORMAT_VERSION)
    kind = validate_settings(_ProfileKind, {key: values[key] for key in values.keys() & {"kind"}}, path).kind
    if isinstance(host := values.get("host"), str) and os.path.isfile(host_path := path.parent / host):
        values["host"] = str(host_path)
    return validate_settings(KINDS[kind], values | {"kind": kind}, path)
