"""An engine in a new interpreter. Lava's processes are forks, in which torch can hang and CUDA cannot initialise."""

import subprocess
import sys
from collections.abc import Collection, Mapping
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from sfod_lava.engines import Engine, State, create_engine
from sfod_lava.engines.engine import RunOutput
from sfod_lava.errors import RunError
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Array


class RemoteEngine(Engine):
    """A proxy for the `backend` engine in a subprocess, which exits when this process closes the pipe to it."""

    def __init__(self, graph: Graph, backend: str) -> None:
        super().__init__(graph)
        self._connection, server_connection = Pipe()
        with server_connection:
            descriptor = server_connection.fileno()
            program = (
                "import sys; sys.path[:] = sys.argv[2:]; "
                f"from {__name__} import serve_requests; serve_requests(int(sys.argv[1]))"
            )
            command = [sys.executable, "-c", program, str(descriptor), *sys.path]
            self._server = subprocess.Popen(command, stdout=subprocess.DEVNULL, pass_fds=[descriptor])
        self._send_request(graph, backend)

    def _run_steps(
        self, spikes: Array, state: State, record: Collection[str], bias: Mapping[str, Array], keep_state: bool
    ) -> RunOutput:
        return self._send_request(spikes, state, record, bias, keep_state)

    def _send_request(self, *arguments: object) -> Any:
        """Send `arguments` to the subprocess and return its response. Raise RunError if it fails or exits."""
        try:
            self._connection.send(arguments)
            response, error_message = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RunError(f"the engine's process ended with status {self._server.wait()}") from None
        if error_message:
            raise RunError(error_message)
        return response


def serve_requests(descriptor: int) -> None:
    """Create an engine from the first request on the pipe `descriptor`, then run each further request on it.

    Each response is (result, error message). The server stops after an error, or when the pipe closes.
    """
    connection = Connection(descriptor)
    try:
        engine = create_engine(*connection.recv())
        connection.send((None, None))
        while True:
            connection.send((engine._run_steps(*connection.recv()), None))
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        connection.send((None, f"{type(error).__name__}: {error}"))
