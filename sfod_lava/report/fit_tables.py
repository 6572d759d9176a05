"""Tables that describe how a network fits a chip: cores per layer, and violated limits."""

from collections.abc import Iterable

from sfod_lava.compiler.fitting import Finding, Fit
from sfod_lava.report.table import FRACTION, INTEGER, TEXT, Cell, ReportTable


def _build_core_table(profile_name: str, fit: Fit) -> ReportTable:
    rows: list[list[Cell]] = []
    for layer in fit.layers:
        tile = "{2}x{1}x{0}".format(*layer.tile) if layer.cores else ""
        rows.append([layer.name, tile, layer.cores, layer.relay_cores, layer.synapse_bytes])
    columns = {"Layer": TEXT, "Tile (WxHxC)": TEXT, "Cores": INTEGER, "Relay cores": INTEGER, "Synapse memory": "B"}
    return ReportTable(f"Cores: {profile_name}", columns, rows, summed_columns=list(columns)[2:])


def _build_finding_table(title: str, findings: Iterable[Finding]) -> ReportTable:
    """Return one row per distinct finding, with the names of all layers that it applies to."""
    layer_names: dict[tuple[str, str, str], list[str]] = {}
    for finding in findings:
        layer_names.setdefault((finding.limit, finding.problem, finding.remedy), []).append(finding.layer)
    rows: list[list[Cell]] = [[*cells, ", ".join(names)] for cells, names in layer_names.items()]
    return ReportTable(title, dict.fromkeys(("Limit", "Problem", "What to change", "Layers"), TEXT), rows)


def build_fit_tables(profile_name: str, fit: Fit) -> list[ReportTable]:
    """Return the tables of cores, violated limits and unverified shapes. The last two may have no rows."""
    return [
        _build_core_table(profile_name, fit),
        _build_finding_table(f"Limits broken: {profile_name}", fit.broken),
        _build_finding_table(f"Not known to compile: {profile_name}", fit.unproven),
    ]


def build_costliest_layer_table(fit: Fit) -> ReportTable:
    """Return the layers that need most cores, with their fractions of the network's."""
    rows: list[list[Cell]] = [
        [layer.name, layer.cores, layer.relay_cores, (layer.cores + layer.relay_cores) / fit.cores]
        for layer in fit.list_costliest_layers()
    ]
    columns = {"Layer": TEXT, "Cores": INTEGER, "Relay cores": INTEGER, "Of all cores": FRACTION}
    return ReportTable("Costliest layers", columns, rows)
