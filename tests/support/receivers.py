"""Servers that a remote pipeline talks to: MLflow, and something that takes pushed weights."""

import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.processes import free_port, server


@contextmanager
def mlflow_server(folder):
    port = free_port()
    options = [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1", *options]
    with server(command, port, folder / "mlflow.log", cwd=folder):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def weight_receiver():
    """Yields its URL, and a list that gets each push's Authorization header."""
    logins = []

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            logins.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{receiver.server_port}", logins
        finally:
            receiver.shutdown()
