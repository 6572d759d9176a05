"""Processes that connect a port to a Python function, which runs in the process's own fork."""

from collections.abc import Callable
from typing import Any

import numpy as np
from lava.magma.core.decorator import implements, requires
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort, PyRefPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.process.ports.ports import InPort, OutPort, RefPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

from sfod_lava.graph.nodes import Array


class Source(AbstractProcess):
    """Sends `get_frame(step)` in each step, counting from 0, or zeros if that returns None."""

    def __init__(self, shape: tuple[int, ...], get_frame: Callable[[int], Array | None]) -> None:
        super().__init__(get_frame=get_frame)
        self.out = OutPort(shape=shape)


class GradedSource(Source):
    """A `Source` of int32 values, which take four times the bytes of binary spikes."""


class Sink(AbstractProcess):
    """Calls `consume_frame(step, frame)` with each frame that arrives from `port`."""

    def __init__(self, port: OutPort, consume_frame: Callable[[int, Array], None]) -> None:
        super().__init__(consume_frame=consume_frame)
        self.inp = InPort(shape=port.shape)
        port.connect(self.inp)


class VarWriter(AbstractProcess):
    """Sets a process's `variable` to `get_value(step)` before each step but the first, unless that returns None."""

    def __init__(self, variable: Any, get_value: Callable[[int], Array | None]) -> None:
        super().__init__(get_value=get_value)
        self.target = RefPort(shape=variable.shape)
        self.target.connect_var(variable)


class _SourceModel(PyLoihiProcessModel):
    out: PyOutPort

    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        self._get_frame = proc_params["get_frame"]

    def run_spk(self) -> None:
        frame = self._get_frame(self.time_step - 1)
        self.out.send(np.zeros(self.out.shape, np.uint8) if frame is None else frame)


@implements(proc=Source, protocol=LoihiProtocol)
@requires(CPU)
class SourceModel(_SourceModel):
    out: PyOutPort = LavaPyType(PyOutPort.VEC_DENSE, np.uint8)


@implements(proc=GradedSource, protocol=LoihiProtocol)
@requires(CPU)
class GradedSourceModel(_SourceModel):
    out: PyOutPort = LavaPyType(PyOutPort.VEC_DENSE, np.int32)


@implements(proc=Sink, protocol=LoihiProtocol)
@requires(CPU)
class SinkModel(PyLoihiProcessModel):
    inp: PyInPort = LavaPyType(PyInPort.VEC_DENSE, np.uint8)

    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        self._consume_frame = proc_params["consume_frame"]

    def run_spk(self) -> None:
        self._consume_frame(self.time_step - 1, self.inp.recv())


@implements(proc=VarWriter, protocol=LoihiProtocol)
@requires(CPU)
class VarWriterModel(PyLoihiProcessModel):
    target: PyRefPort = LavaPyType(PyRefPort.VEC_DENSE, np.int32)

    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        self._get_value = proc_params["get_value"]

    def post_guard(self) -> bool:
        self._value = self._get_value(self.time_step)
        return self._value is not None

    def run_post_mgmt(self) -> None:
        self.target.write(self._value)
        self.target.wait()  # otherwise the next step could start with the old value
