"""All patches that lava-nc 0.10 and lava-dl 0.6 need. Lava is archived, so upstream will not fix these defects.

Importing this module applies them; `sfod_lava.runtime` does so before it imports Lava.
"""

import dataclasses
import functools
import importlib
import multiprocessing
import operator
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np


def _import_lava() -> None:
    # Lava sets the start method on import, which raises if the program has used multiprocessing before.
    force_start_method = functools.partial(multiprocessing.set_start_method, force=True)
    with mock.patch.object(multiprocessing, "set_start_method", force_start_method):
        # Import these first, so that the patch below applies only to the dataclasses of var_model.
        for dependency in ("lava.magma.compiler.mappable_interface", "lava.magma.core.process.variable"):
            importlib.import_module(dependency)
        # Its dataclasses have dataclass instances as defaults, which `dataclass` accepts only if they are hashable.
        with mock.patch.object(dataclasses, "dataclass", functools.partial(dataclasses.dataclass, unsafe_hash=True)):
            importlib.import_module("lava.magma.compiler.var_model")
        importlib.import_module("lava.magma.runtime.message_infrastructure.multiprocessing")


def _patch_convolution_geometry() -> None:
    """Make `Conv`'s geometry int32. As int8 it overflows at 128 groups, or when NumPy 2 adds a size that large."""
    from lava.magma.core.model.py.type import LavaPyType
    from lava.proc.conv.models import AbstractPyConvModel

    for name in ("kernel_size", "stride", "padding", "dilation", "groups"):
        setattr(AbstractPyConvModel, name, LavaPyType(np.ndarray, np.int32, precision=32))


def _apply_convolution_exponent() -> None:
    """Make the fixed-point model of `Conv` apply `weight_exp`, which it documents but ignores."""
    from lava.proc.conv.models import PyConvModelFixed

    original_clamp_precision = PyConvModelFixed.clamp_precision

    def clamp_precision(model: Any, sums: Any) -> Any:
        exponent = model.weight_exp.item()
        return original_clamp_precision(model, sums << exponent if exponent >= 0 else sums >> -exponent)

    PyConvModelFixed.clamp_precision = clamp_precision


def _patch_reshape_port() -> None:
    """Replace the transforms of `ReshapePort`, which pass `np.reshape` the unsupported parameter `newshape`."""
    from lava.magma.core.process.ports.ports import ReshapePort

    ReshapePort.get_transform_func_fwd = lambda port: operator.methodcaller("reshape", port.shape)
    ReshapePort.get_transform_func_bwd = lambda port: operator.methodcaller("reshape", port.old_shape)


def _patch_netx_input(hdf5: ModuleType) -> None:
    """Pass scalars to `Network.create_input`, which calls `int()` on one-element arrays; NumPy rejects that."""
    original_create_input = hdf5.Network.create_input

    @functools.wraps(original_create_input)
    def create_input(layer_config: Any, *args: Any, **kwargs: Any) -> Any:
        scalar_config = {key: layer_config[key] for key in ("shape", "neuron")}
        for key in layer_config.keys() & {"weight", "bias"}:
            scalar_config[key] = layer_config[key].item()
        return original_create_input(scalar_config, *args, **kwargs)

    hdf5.Network.create_input = staticmethod(create_input)


class _NetxImportHook(SourceFileLoader):
    """Patches the NetX loader when a program imports it. An eager import would add SLAYER to every start-up."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "lava.lib.dl.netx.hdf5":
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _patch_netx_input(module)


_import_lava()
_patch_convolution_geometry()
_apply_convolution_exponent()
_patch_reshape_port()
sys.meta_path.insert(0, _NetxImportHook)
