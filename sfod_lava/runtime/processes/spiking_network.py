"""The network as a Lava Process, and its models."""

from collections.abc import Callable
from typing import Any

import numpy as np
from lava.magma.core.decorator import implements, requires, tag
from lava.magma.core.model.py.model import PyLoihiProcessModel
from lava.magma.core.model.py.ports import PyInPort, PyOutPort
from lava.magma.core.model.py.type import LavaPyType
from lava.magma.core.model.sub.model import AbstractSubProcessModel
from lava.magma.core.process.ports.ports import InPort, OutPort
from lava.magma.core.process.process import AbstractProcess
from lava.magma.core.resources import CPU, GPU
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol

from sfod_lava.compiler.pipeline import lower_graph
from sfod_lava.compiler.schedule import compute_latency
from sfod_lava.engines import Engine, create_engine
from sfod_lava.engines.modulation import UNMODULATED, Modulation, check_modulation
from sfod_lava.engines.remote import RemoteEngine
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array
from sfod_lava.runtime.fused import FusedTimeline
from sfod_lava.runtime.ports import compute_output_port_shape
from sfod_lava.runtime.stock import StockProcessGraph


class SpikingNetwork(AbstractProcess):
    """A graph with ports. `run_config` selects the stock process graph or a fused model to run it.

    `inp` receives one (W, H, C) frame per step: a window's `graph.steps` frames, then zeros until `graph.cycle`. `out`
    sends the response to each frame `latency` steps later; `output_spikes` unpacks it.

    Args:
        graph: The integer graph.
        full_period: Whether a fused model computes the idle steps. Otherwise it sends zeros in them, unless the graph
            keeps state from one window to the next.
        on_window: Called by a fused model, in its OS process, with each window's (3, 2, producers) counts.
        modulation: The biases of some layers for each window.
    """

    def __init__(
        self,
        graph: Graph,
        full_period: bool = False,
        on_window: Callable[[Array], None] | None = None,
        modulation: Modulation = UNMODULATED,
    ) -> None:
        super().__init__(graph=graph, full_period=full_period, on_window=on_window, modulation=modulation)
        check_modulation(graph, modulation)
        self.graph = graph
        self.latency = compute_latency(graph)
        self.modulation = modulation
        self.inp = InPort(shape=graph.input.shape[::-1])
        self.out = OutPort(shape=compute_output_port_shape(graph))


class StockNetwork(SpikingNetwork):
    """A network without a fused model, so that every run configuration, even a chip's, uses Lava's own processes."""


class _FusedModel(PyLoihiProcessModel):
    """Runs the entire graph in one process, on an engine."""

    inp: PyInPort = LavaPyType(PyInPort.VEC_DENSE, np.uint8)  # Lava widens it to the sender's dtype
    out: PyOutPort = LavaPyType(PyOutPort.VEC_DENSE, np.int32, precision=24)  # the type that Lava's neurons send

    def __init__(self, proc_params: Any) -> None:
        super().__init__(proc_params)
        engine = self._create_engine(proc_params["graph"])
        self._timeline = FusedTimeline(
            engine, proc_params["full_period"], proc_params["on_window"], proc_params["modulation"]
        )

    def _create_engine(self, graph: Graph) -> Engine:
        raise NotImplementedError

    def run_spk(self) -> None:
        # Sending before receiving, as Lava's synapses do, allows a feedback loop from the output to the input.
        self.out.send(self._timeline.emit_frame())
        self._timeline.accept_frame(self.inp.recv())


@implements(proc=SpikingNetwork, protocol=LoihiProtocol)
@requires(CPU)
@tag("fixed_pt", "bit_accurate_loihi")
class FusedCpuModel(_FusedModel):
    def _create_engine(self, graph: Graph) -> Engine:
        return create_engine(graph, "cpu")


@implements(proc=SpikingNetwork, protocol=LoihiProtocol)
@requires(GPU)
@tag("gpu")
class FusedGpuModel(_FusedModel):
    def _create_engine(self, graph: Graph) -> Engine:
        return RemoteEngine(graph, "gpu")


class _ProcessGraphModel(AbstractSubProcessModel):
    """Expands the network into Lava's own synapse and neuron processes."""

    def __init__(self, process: SpikingNetwork) -> None:
        self._process_graph = StockProcessGraph(lower_graph(process.graph), process.modulation)
        self._process_graph.add_network(process.inp)
        self._process_graph.add_output().connect(process.out)

    def find_sub_procs(self) -> dict[str, AbstractProcess]:
        return {f"process{index}": process for index, process in enumerate(self._process_graph.processes)}


@implements(proc=SpikingNetwork, protocol=LoihiProtocol)
@tag("fixed_pt", "bit_accurate_loihi")
class StockModel(_ProcessGraphModel):
    pass


@implements(proc=StockNetwork, protocol=LoihiProtocol)
class StockOnlyModel(_ProcessGraphModel):
    pass
