"""The Lava run configuration of each back end."""

from collections.abc import Sequence
from typing import Any

from lava.magma.core.run_configs import Loihi2SimCfg
from lava.proc.conv.models import PyConvModelFixed
from lava.proc.dense.models import PyDenseModelBitAcc
from lava.proc.lif.models import PyLifModelBitAcc, PyLifResetModelBitAcc
from lava.proc.sdn.models import PyDeltaModelFixed, PySigmaDeltaModelFixed, PySigmaModelFixed
from lava.proc.sparse.models import PyDelaySparseModelBitAcc, PySparseModelBitAcc

from sfod_lava.errors import InputError
from sfod_lava.runtime.processes.io import GradedSourceModel, SinkModel, SourceModel, VarWriterModel
from sfod_lava.runtime.processes.spiking_network import FusedCpuModel, FusedGpuModel, StockModel, StockOnlyModel

NETWORK_MODELS: dict[str, Any] = {"cpu": FusedCpuModel, "gpu": FusedGpuModel, "stock": StockModel}
OTHER_MODELS: tuple[Any, ...] = (
    PyConvModelFixed,
    PyDenseModelBitAcc,
    PySparseModelBitAcc,
    PyDelaySparseModelBitAcc,
    PyLifModelBitAcc,
    PyLifResetModelBitAcc,
    PyDeltaModelFixed,
    PySigmaDeltaModelFixed,
    PySigmaModelFixed,
    SourceModel,
    GradedSourceModel,
    SinkModel,
    VarWriterModel,
    StockOnlyModel,
)


class _ModelsByClass(dict[Any, Any]):
    """A map from process classes to models that also accepts process instances as keys.

    Lava skips its model search, which executes source files again for every process, only if it finds the instance.
    """

    def __contains__(self, process: object) -> bool:
        return super().__contains__(process) or super().__contains__(type(process))

    def __missing__(self, process: object) -> Any:
        return self[type(process)]


def run_config(backend: str = "cpu", models: Sequence[Any] = ()) -> Loihi2SimCfg:
    """Return a run configuration in which every `SpikingNetwork` runs on `backend`: "cpu", "gpu" or "stock".

    Other processes use their fixed-point models, or the process model classes in `models`.
    """
    if backend not in NETWORK_MODELS:
        raise InputError(f"there is no back end '{backend}'; choose one of {', '.join(NETWORK_MODELS)}")
    if backend == "gpu":
        from sfod_lava.engines.gpu import get_gpu_device

        get_gpu_device()  # without a GPU, raise here instead of in a worker
    model_map = _ModelsByClass(
        {model.implements_process: model for model in (NETWORK_MODELS[backend], *OTHER_MODELS, *models)}
    )
    return Loihi2SimCfg(select_tag="fixed_pt", exception_proc_model_map=model_map)
