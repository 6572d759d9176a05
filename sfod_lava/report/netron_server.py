"""A loopback HTTP server for Netron's web page and one ONNX model.

Netron's bundled server would allow the page to make external requests, for geolocation and usage telemetry.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from typing import Any

LOOPBACK = "127.0.0.1"
MODEL_FILE_NAME = "network.onnx"
SAME_ORIGIN_POLICY = "default-src 'self' 'unsafe-inline' data: blob:"


@contextmanager
def serve_netron(onnx_model: bytes, port: int) -> Iterator[str]:
    """Serve Netron and the serialized `onnx_model` on `port` (0 selects a free one), and yield the page's URL."""

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments, directory=str(files("netron")))

        def do_GET(self) -> None:
            # Reject DNS rebinding: another site can resolve its host name to this machine.
            if self.headers.get("Host", "").partition(":")[0] not in (LOOPBACK, "localhost"):
                self.send_error(HTTPStatus.FORBIDDEN)
            elif self.path.partition("?")[0] == f"/{MODEL_FILE_NAME}":
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Length", str(len(onnx_model)))
                self.end_headers()
                self.wfile.write(onnx_model)
            else:
                super().do_GET()

        def end_headers(self) -> None:
            self.send_header("Content-Security-Policy", SAME_ORIGIN_POLICY)
            super().end_headers()

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer((LOOPBACK, port), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}/?url={MODEL_FILE_NAME}"
        finally:
            server.shutdown()
