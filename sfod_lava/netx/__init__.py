"""Read and write NetX HDF5 files. `docs/netx-format.md` specifies the format."""

from sfod_lava.netx.reader import AnyNetwork, ensure_network, is_hdf5, is_network, is_netx, load
from sfod_lava.netx.writer import save

__all__ = ["AnyNetwork", "ensure_network", "is_hdf5", "is_network", "is_netx", "load", "save"]
