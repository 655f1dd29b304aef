"""Stand-ins on loopback for the HTTP services around a broker: Schema Registry, and an OAuth token endpoint."""

import base64
import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

import fastavro


@contextmanager
def serving(answer):
    """Yields the `host:port` of a server that replies with the status and JSON of `answer(path, login, form)`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
            form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
            status, body = answer(self.path.partition("?")[0], login, form)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


class Registry:
    """Answers the two requests of Schema Registry's API that a consumer makes."""

    def __init__(self, login=""):
        self.login, self.is_down, self.asked = login, False, []
        self._entries, self._named = {}, {}

    def __call__(self, path, login, form):
        self.asked.append(path)
        if self.is_down or login != self.login:
            return (503, {"error_code": 50003}) if self.is_down else (401, {"error_code": 401})
        if path in self._entries:
            return 200, self._entries[path]
        return 404, {"error_code": 40403 if path.startswith("/schemas/ids/") else 404, "message": "Not found"}

    def register(self, schema, kind="AVRO", subject=None, references=()):
        """Store a schema, and return a function that serializes a datum under it."""
        number = len(self._entries) + 1
        entry = {"schema": json.dumps(schema)} | ({} if kind == "AVRO" else {"schemaType": kind})
        entry["references"] = [{"name": name, "subject": name, "version": 1} for name in references]
        self._entries[f"/schemas/ids/{number}"] = entry
        if subject:
            self._entries[f"/subjects/{subject}/versions/1"] = entry
        parsed = fastavro.parse_schema(schema, self._named) if kind == "AVRO" else None

        def serialize(datum):
            if parsed:
                fastavro.schemaless_writer(data := io.BytesIO(), parsed, datum)
            return b"\0" + number.to_bytes(4) + (data.getvalue() if parsed else json.dumps(datum).encode())

        return serialize
