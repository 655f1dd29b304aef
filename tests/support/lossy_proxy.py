"""An HTTP proxy on loopback that passes a request on, and then loses or spoils the reply."""

import http.client
import re
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Proxy:
    url: str = ""
    spoiled: list = field(default_factory=list)  # the requests whose replies were lost, as "METHOD PATH"
    choose: object = staticmethod(lambda request, body: None)  # gives the fault for a request that has taken effect

    def lose(self, pattern, fault, times=1, meanwhile=lambda: None):
        """Spoil the next replies to matching requests, by "drop", by "500", or by a "cut" halfway through the body."""
        left, self.spoiled = iter(range(times)), []

        def choose(request, _):
            if re.search(pattern, request) and next(left, None) is not None:
                meanwhile()
                return fault
            return None

        self.choose = choose


@contextmanager
def lossy_proxy(upstream):
    proxy = Proxy()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            with closing(http.client.HTTPConnection(urlsplit(upstream).netloc)) as connection:
                connection.request(self.command, self.path, body, headers)
                reply = connection.getresponse()
                status, headers, content = reply.status, dict(reply.getheaders()), reply.read()
            if fault := proxy.choose(request := f"{self.command} {self.path}", body):
                proxy.spoiled.append(request)
                self.close_connection = True
            if fault == "drop":
                return
            if fault == "500":
                status, headers, content = 500, {"Connection": "close"}, b""
            self.send_response_only(status)
            for name, value in headers.items():
                if name.lower() not in ("transfer-encoding", "content-length"):
                    self.send_header(name, value)
            size = reply.getheader("Content-Length", 0) if self.command == "HEAD" else len(content)
            self.send_header("Content-Length", size)
            self.end_headers()
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

        do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        proxy.url = f"http://127.0.0.1:{server.server_address[1]}"
        try:
            yield proxy
        finally:
            server.shutdown()
