"""A gateway in front of a REST or Glue catalog, which loses replies and holds requests back."""

import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

_FAILURE = {"__type": "InternalServiceException", "error": {"message": "lost", "type": "ServerError", "code": 500}}
_STALE = {"__type": "ConcurrentModificationException", "Message": "stale VersionId"}


class Gateway:
    """`fates` yields what becomes of each change: "answered", "lost" (applied, then 500) or "late" (500, kept)."""

    def __init__(self, upstream):
        self._client = httpx.Client(base_url=upstream, trust_env=False)
        self.fates, self.lost, self.late = iter(()), 0, []

    def handle(self, method, path, headers, body):
        action = headers.get("X-Amz-Target", "").partition(".")[2]
        is_change = not action.startswith("Get") if action else method == "POST"
        fate = next(self.fates, "answered") if is_change else "answered"
        deliver = partial(self._deliver, method, path, headers, body)
        if fate == "answered":
            return deliver()
        if fate == "late":
            self.late.append(deliver)
        elif (reply := deliver())[0] != 200:
            return reply
        else:
            self.lost += 1
        return 500, json.dumps(_FAILURE).encode()

    def _deliver(self, method, path, headers, body):
        headers = {name: value for name, value in headers.items() if name.lower() != "content-length"}
        if headers.get("X-Amz-Target") == "AWSGlue.UpdateTable":  # moto does not check VersionId, and Glue does
            request = json.loads(body)
            table = {"DatabaseName": request["DatabaseName"], "Name": request["TableInput"]["Name"]}
            now = self._client.post(path, headers=headers | {"X-Amz-Target": "AWSGlue.GetTable"}, json=table).json()
            if now["Table"]["VersionId"] != request["VersionId"]:
                return 400, json.dumps(_STALE).encode()
        reply = self._client.request(method, path, headers=headers, content=body)
        return reply.status_code, reply.content


@contextmanager
def lossy(upstream):
    """Yields a Gateway, whose address is its `url`."""
    gateway = Gateway(upstream)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, answer = gateway.handle(self.command, self.path, dict(self.headers), body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(answer)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        gateway.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield gateway
        finally:
            server.shutdown()
