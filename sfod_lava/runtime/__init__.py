"""The network as a Lava Process, its process models, and the patches and supervision that Lava needs."""

from sfod_lava.runtime import compat  # noqa: F401  # isort: skip
from sfod_lava.runtime.config import run_config
from sfod_lava.runtime.ports import output_spikes, to_port_order
from sfod_lava.runtime.processes.spiking_network import SpikingNetwork
from sfod_lava.runtime.stock_check import StockTestVector, stock_trial

__all__ = ["SpikingNetwork", "StockTestVector", "output_spikes", "run_config", "stock_trial", "to_port_order"]
