"""Group samples into sequences, within which neuron state may persist from one window to the next."""

from collections.abc import Sequence
from itertools import pairwise

from sfod_lava.datasets.samples import Sample


def split_into_sequences(samples: Sequence[Sample]) -> list[slice]:
    """Partition `samples` into sequences: windows of one recording, each of which starts where the previous ends."""
    starts = [
        index
        for index, (previous, sample) in enumerate(pairwise(samples), start=1)
        if sample.windows is not previous.windows or sample.start != previous.start + previous.windows.encoder.window_us
    ]
    return [slice(start, stop) for start, stop in pairwise([0, *starts, len(samples)])]
