"""Write a copy of N-MNIST that was binned to 20x2x28x28 as event files, for the `hmn-binned` recipe.

    python benchmarks/binned_nmnist.py NPZ_DIRECTORY OUTPUT_DIRECTORY

Each `SPLIT_DIGIT_NUMBER.npz` holds a boolean `data`. Each set cell becomes one event, and a bin lasts 15 ms.
"""

import sys
from pathlib import Path

import numpy as np

from sfod_lava.events import Events, Size
from sfod_lava.events.formats.dat import write_dat

BIN_US = 15_000

source, out = map(Path, sys.argv[1:])
for path in source.glob("*.npz"):
    split, digit, number = path.stem.split("_")
    with np.load(path) as stored:
        bins, on, y, x = stored["data"].nonzero()
    (out / split / digit).mkdir(parents=True, exist_ok=True)
    write_dat(
        out / split / digit / f"{number}.dat",
        Events.from_arrays(bins * BIN_US, x, y, on),
        Size(28, 28),
        "Binned N-MNIST",
    )
