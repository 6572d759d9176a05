"""Replace a function's launches by one CUDA graph."""

from collections.abc import Callable

import torch


class Replay[Result]:
    """Calls `function`, whose tensors must keep their addresses. Each call overwrites the previous one's result.

    The first call runs it, which compiles its kernels. The second captures a graph, and later ones only replay that.
    On any other device, as under Triton's interpreter, every call runs it.
    """

    def __init__(self, function: Callable[[], Result], device: torch.device) -> None:
        self._function = function
        self._is_cuda = device.type == "cuda"
        self._has_run = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Result:
        if not (self._is_cuda and self._has_run):
            self._has_run = True
            return self._function()
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._result = self._function()
            self._graph = graph
        self._graph.replay()
        return self._result
