"""The engine for NVIDIA GPUs, and the check that its Triton kernels can run."""

import os
from importlib.util import find_spec

import torch

from sfod_lava.errors import InputError


def get_gpu_device(allow_interpreter: bool = True) -> torch.device:
    """Return the torch device of the GPU kernels, or raise InputError if they cannot run.

    With `allow_interpreter` and TRITON_INTERPRET=1 that is the CPU, where Triton's interpreter runs them.
    """
    is_interpreted = allow_interpreter and os.environ.get("TRITON_INTERPRET") == "1"
    if not (is_interpreted or torch.cuda.is_available()):
        raise InputError("a GPU was requested, but torch finds none; check the NVIDIA driver, or use cpu")
    if not find_spec("triton"):
        raise InputError(
            f"the GPU kernels need Triton, which is not installed with torch {torch.__version__}; "
            "install torch's CUDA build, or use cpu"
        )
    if not is_interpreted and torch.cuda.get_device_capability() < (8, 0):
        raise InputError(
            f"the GPU kernels need compute capability 8.0, and {torch.cuda.get_device_name()} is older; use cpu"
        )
    return torch.device("cpu" if is_interpreted else "cuda")
