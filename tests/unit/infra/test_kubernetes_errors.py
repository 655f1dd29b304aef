"""What `infra deploy` says when a cluster is down or refuses."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from support.processes import free_port, lakemill_json

EXAMPLE = Path(__file__).parents[3] / "infra" / "kubernetes" / "example.yaml"


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    def deploy(url, status):
        settings = {
            "current-context": "test",
            "clusters": [{"name": "c", "cluster": {"server": url}}],
            "users": [{"name": "u", "user": {"token": "for-the-test"}}],
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(settings))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        return lakemill_json("infra", "deploy", "-c", EXAMPLE, status=status)["error"]

    return deploy


@contextmanager
def answering(status, body):
    """A plain HTTP server that gives every request one answer. Yields its address and the logins that it has seen."""
    logins = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            logins.append(self.headers["Authorization"])
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}", logins
        finally:
            server.shutdown()


def test_a_cluster_that_is_down_is_named(deploy):
    url = f"https://127.0.0.1:{free_port()}"
    error = deploy(url, status=1)
    assert error.startswith(f"Kubernetes at {url} does not answer: ")
    assert error.endswith("Connection refused. Check the cluster and kubernetes.context.")


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (401, '{"message": "Unauthorized"}', "Kubernetes refused: Unauthorized. Log in again."),
        (503, "no healthy upstream\n", "Kubernetes refused: no healthy upstream."),
    ],
)
def test_a_refusal_is_passed_on_after_one_request(deploy, status, body, expected):
    with answering(status, body) as (address, logins):
        assert deploy(f"http://{address}", status=1) == expected
    assert logins == ["Bearer for-the-test"]
