"""The Kubernetes manifest against the command and the routes that it relies on."""

from pathlib import Path

import yaml
from typer.testing import CliRunner

from lakemill.cli.main import app
from lakemill_serving.server import running
from lakemill_serving.server.app import routes
from support.serving import configure

MANIFEST = Path(__file__).parents[3] / "infra" / "kubernetes" / "serving.yaml"


def test_the_pod_runs_a_valid_command_on_the_port_that_its_probes_and_services_use(tmp_path, monkeypatch):
    deployment, *services = yaml.safe_load_all(MANIFEST.read_text())
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    (port,) = container["ports"]
    (tmp_path / "lakemill.yaml").write_text(yaml.safe_dump(configure(tmp_path).plain()))
    mount = next(each["mountPath"] for each in container["volumeMounts"] if each["name"] == "config")
    calls = []
    monkeypatch.setattr(running, "serve", lambda ref, config, *address: calls.append((ref, config.name, *address)))

    CliRunner().invoke(app, [word.replace(mount, str(tmp_path)) for word in container["command"][1:]])

    assert calls == [("champion", "mill", "0.0.0.0", port["containerPort"])]
    for probe in (container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")):
        assert (probe["path"] in {route.path for route in routes.routes}, probe["port"]) == (True, port["name"])
    for service in services:
        assert service["spec"]["selector"] == pod["metadata"]["labels"]
        assert service["spec"]["ports"][0]["targetPort"] == port["name"]
