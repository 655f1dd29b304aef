"""The image and the compose file, as far as they can be checked without a container engine."""

import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from lakemill.orchestration.kubernetes import pods
from lakemill.orchestration.placement import Size
from lakemill.pipeline.config_file import load_config
from support.stores import program

ROOT = Path(__file__).parents[3]
DOCKER = ROOT / "infra" / "docker"
DOCKERFILE = (DOCKER / "Dockerfile").read_text()
STAGES = dict(re.findall(r"^FROM \S+ AS (\w+)\n(.*?)(?=^FROM |\Z)", DOCKERFILE, re.M | re.S))
SECRETS = {"LAKEMILL_PASSWORD": "a-test-password", "LAKEMILL_AIRFLOW_KEY": "a-test-key"}


def compose_config(variables):
    """Compose's own parser, which needs no engine."""
    command = [program("docker-compose"), "--env-file", os.devnull, "--file", DOCKER / "compose.yaml", "config"]
    return subprocess.run([*command, "--format=json"], env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    done = compose_config(SECRETS)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


def test_five_services_are_published_and_only_on_loopback(services):
    published = {
        name: [port["host_ip"] for port in each["ports"]] for name, each in services.items() if "ports" in each
    }
    assert published == {name: ["127.0.0.1"] for name in ("kafka", "s3", "postgres", "mlflow", "airflow")}
    assert not any("network_mode" in each for each in services.values())


def test_there_is_no_default_password():
    done = compose_config({"LAKEMILL_AIRFLOW_KEY": "a-test-key"})
    assert done.returncode and "LAKEMILL_PASSWORD" in done.stderr


def test_the_example_pipeline_names_the_services_and_has_its_variables_where_its_tasks_run(services, monkeypatch):
    variables = services["scheduler"]["environment"]
    monkeypatch.setenv("LAKEMILL_PASSWORD", variables["LAKEMILL_PASSWORD"])
    config = load_config(DOCKER / "pipelines" / "example.yaml")
    addresses = [config.catalog.uri, config.mlflow.tracking_uri, config.airflow.url, variables["AWS_ENDPOINT_URL_S3"]]
    for host, port in (re.search(r"(\w+):(\d+)(/|$)", address).groups()[:2] for address in addresses):
        assert [each["target"] for each in services[host]["ports"]] == [int(port)]
    broker = config.sources[1].kafka
    assert f"://{broker.bootstrap_servers}" in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    assert services["topic"]["command"][-1] == broker.topic


def test_no_image_runs_as_root_and_pods_run_as_the_images_user(services):
    built = {each["build"]["target"] for each in services.values() if "build" in each} | {[*STAGES][-1]}
    users = {name: re.findall(r"^USER (\S+)", STAGES[name], re.M)[-1] for name in built}
    pod = pods.pod_spec(load_config(ROOT / "infra/kubernetes/example.yaml"), "", [], Size(1, 1), {})
    ours = "{runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    assert users == {"lakemill": ours, "airflow": ours, "s3": "mambauser"}


def test_the_build_context_holds_what_the_wheel_needs_and_nothing_else():
    copied = {path for line in re.findall(r"^COPY (?:--\S+ )?(.+) \S+$", DOCKERFILE, re.M) for path in line.split()}
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*" and copied == {rule[1:] for rule in rules if rule.startswith("!")}
    assert all((ROOT / path).exists() for path in copied)

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert {project["project"]["readme"], *(package.partition("/")[0] for package in packages)} <= copied
    extras = {extra for listed in re.findall(r'pip install "\S*\[(\S+)\]"', DOCKERFILE) for extra in listed.split(",")}
    assert extras == set(re.search(r"\[(.+)\]", project["project"]["optional-dependencies"]["all"][0])[1].split(","))
