"""The `view` command: show a network in Netron, or write the ONNX file for it."""

import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sfod_lava import netx
from sfod_lava.api.arguments import resolve_network
from sfod_lava.compiler.structure import compute_network_structure
from sfod_lava.energy import energy
from sfod_lava.energy.counts import Counts
from sfod_lava.errors import InputError
from sfod_lava.extras import require_extra
from sfod_lava.files import PathLike, write_result
from sfod_lava.graph.fanout import ACTIVE
from sfod_lava.report.units import format_percent, format_si


def draw(
    network: netx.AnyNetwork | PathLike,
    output: PathLike,
    counts: Counts | PathLike | None = None,
    profile: PathLike = "loihi2",
    overwrite: bool = False,
) -> Path:
    """Write the ONNX file that Netron draws. A simulation's `counts` add each layer's firing rate and energy."""
    if Path(output).suffix.lower() != ".onnx" or Path(output).is_dir():
        raise InputError(f"{output} is not the name of an .onnx file; give one for Netron to open")
    write_result(output, _create_onnx(network, counts, profile), overwrite)
    return Path(output)


@contextmanager
def view(
    network: netx.AnyNetwork | PathLike,
    counts: Counts | PathLike | None = None,
    profile: PathLike = "loihi2",
    port: int = 0,
    browse: bool = False,
) -> Iterator[str]:
    """Serve Netron on 127.0.0.1 until the `with` block exits, and yield its URL. `browse` opens a web browser."""
    from sfod_lava.report.netron_server import serve_netron

    if not 0 <= port < 1 << 16:
        raise InputError(f"port must be from 1 to 65535, or 0 for any free port, got {port}")
    with serve_netron(_create_onnx(network, counts, profile), port) as address:
        if browse:
            webbrowser.open(address)
        yield address


def _create_onnx(network: netx.AnyNetwork | PathLike, counts: Counts | PathLike | None, profile: PathLike) -> bytes:
    require_extra("view", "drawing a network")
    from sfod_lava.exchange.drawing import serialize_onnx

    network = resolve_network(network)
    return serialize_onnx(network, {} if counts is None else _describe_layers(network, counts, profile))


def _describe_layers(
    network: netx.AnyNetwork, counts: Counts | PathLike, profile: PathLike
) -> dict[str, dict[str, str]]:
    """Return each layer's firing rate and energy as text, by layer name and attribute name."""
    report = energy(counts, [profile])
    structure = report.counts.structure
    (energy_estimate,) = report.profiles.values()
    if structure.digest != compute_network_structure(network).digest:
        counts_name = "these counts" if isinstance(counts, Counts) else f"the counts in {counts}"
        raise InputError(f"{counts_name} are of another network; simulate this one")
    attributes = {}
    for layer, spike_count in zip(structure.layers, report.counts.mean.spikes[ACTIVE].tolist(), strict=True):
        attributes[layer.name] = {"firing_rate": format_percent(spike_count / layer.neuron_count / structure.steps)}
        if energy_estimate.total_joules:
            joules = format_si(energy_estimate.layers[layer.name], "J")
            attributes[layer.name]["energy"] = f"{joules} a window on {energy_estimate.profile.title}"
    return attributes
