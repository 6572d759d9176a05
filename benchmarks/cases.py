"""The cases and implementations that `compare.py` times. Imports no torch, which would add to every worker's memory."""

from pathlib import Path
from typing import NamedTuple

SFOD_LAVA = "sfod-lava"
SFOD_LAVA_WITH_HEAD = "sfod-lava, host windows to boxes"
SPIKINGJELLY = "SpikingJelly"
STOCK_SLAYER = "stock SLAYER"
STOCK_LAVA = "stock Lava"


class Case(NamedTuple):
    job: str  # "simulate" or "train"
    preset: str
    batch_size: int
    device: str  # "cpu" or "gpu"

    def __str__(self) -> str:
        return f"{self.job}:{self.preset}:{self.batch_size}"

    def get_directory(self, parent: Path) -> Path:
        """Return the directory under `parent` that holds this case's network and input."""
        return parent / f"{self.job}-{self.preset}-{self.batch_size}"


class Variant(NamedTuple):
    """A configuration of SpikingJelly. On a GPU every variant also runs inside a CUDA graph."""

    bfloat16: bool = True
    channels_last: bool = True
    triton_neurons: bool = False  # with bfloat16 state; otherwise a bfloat16 neuron runs as torch operations
    compiled: bool = False
    frozen: bool = False  # the compiler treats the parameters as constants

    def __str__(self) -> str:
        labels = ("bfloat16", "channels last", "Triton neurons", "compiled", "frozen")
        enabled_labels = [label for label, enabled in zip(labels, self, strict=True) if enabled]
        return ", ".join([SPIKINGJELLY, *([] if self.bfloat16 else ["float32"]), *enabled_labels])


type Contestant = str | Variant


def list_contestants(case: Case, has_bfloat16: bool) -> list[Contestant]:
    """Return every contestant besides `SFOD_LAVA`. Without `has_bfloat16`, bfloat16 is emulated, and slow."""
    is_simulation = case.job == "simulate"
    eager = Variant(bfloat16=has_bfloat16)
    compiled = eager._replace(compiled=True)
    variants = [eager, compiled]
    if is_simulation:
        variants.append(compiled._replace(frozen=True))
    if case.device == "gpu":
        variants += [eager._replace(triton_neurons=True), compiled._replace(triton_neurons=True)]
        return [SFOD_LAVA_WITH_HEAD, *variants] if is_simulation else [*variants]
    variants.append(eager._replace(channels_last=False))
    if has_bfloat16:
        variants.append(Variant(bfloat16=False))
    return [*variants, STOCK_SLAYER, STOCK_LAVA] if is_simulation else [*variants, STOCK_SLAYER]
