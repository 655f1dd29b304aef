"""Servers that a remote pipeline talks to: MLflow, and something that takes pushed weights."""

import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from support.processes import free_port, server

LOGIN = ("admin", "a-password-for-the-test")


@contextmanager
def mlflow_server(folder, login=False):
    port, environment = free_port(), dict(os.environ)
    options = [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
    if login:
        (folder / "auth.ini").write_text(
            f"[mlflow]\ndefault_permission = NO_PERMISSIONS\ndatabase_uri = sqlite:///{folder}/auth.db\n"
            f"admin_username = {LOGIN[0]}\nadmin_password = {LOGIN[1]}\nauth_cache_ttl_seconds = 600\n"
        )
        environment |= {"MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"), "MLFLOW_FLASK_SERVER_SECRET_KEY": "test"}
        options.append("--app-name=basic-auth")
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1", *options]
    with server(command, port, folder / "mlflow.log", cwd=folder, env=environment):
        if login:
            assert httpx.get(f"http://127.0.0.1:{port}/api/2.0/mlflow/registered-models/search").status_code == 401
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
