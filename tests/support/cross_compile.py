"""Compile the kernels that a function launches for a GPU architecture, without a GPU and without running them."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction


def compile_launches(function, capability):
    """Return the compiled kernel of each launch in `function`, in order. TRITON_INTERPRET must be unset."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its compiled kernels by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    kernels = []
    run = JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        kernels.append(run(kernel, *arguments, warmup=True, **options))

    triton.runtime.driver.set_active(driver)
    with mock.patch.object(JITFunction, "run", compile_only):
        function()
    return kernels


def build_command(function):
    """Return the command line that calls a test module's `function` in a new interpreter."""
    imports = (
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); import {function.__module__} as module"
    )
    return [sys.executable, "-c", f"{imports}; module.{function.__name__}()"]


def run_in_subprocess(function):
    """Call `function` in a new interpreter without TRITON_INTERPRET, which Triton reads on import."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(build_command(function), env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
