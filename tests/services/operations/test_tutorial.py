"""The commands of docs/tutorial.md, taken from the page and run in order by a shell. Only the ports are replaced."""

import hashlib
import json
import os
import re
import signal
import subprocess
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import pytest

from support.pipelines import mlflow_client
from support.processes import LAKEMILL, free_port, is_listening, kill_tree, wait_for

PAGE = Path(__file__).parents[3] / "docs" / "tutorial.md"


class Reader:
    """Types the page's blocks one by one. The test names a part of each, so that none can be skipped or added."""

    def __init__(self, folder):
        install, *self.blocks = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.S | re.M)
        assert install.startswith("make setup")
        self.folder, self.scratch = folder, folder
        self.environment = os.environ | {"PATH": f"{Path(LAKEMILL).parent}{os.pathsep}{os.environ['PATH']}"}
        self.ports, self.terminals = {}, []

    def run(self, part):
        """Run the next block, and return what it printed."""
        script = f"{self._next(part)}\npwd > {self.scratch / 'pwd'}"
        done = subprocess.run(["bash", "-ec", script], **self._options(subprocess.PIPE), text=True, timeout=900)
        print(done.stdout)
        assert done.returncode == 0, done.stdout
        self.folder = Path((self.scratch / "pwd").read_text().strip())
        return done.stdout

    def start(self, part, is_ready):
        """Leave the next block running, as in another terminal, and return what it has printed once it is ready."""
        log = self.scratch / f"terminal-{len(self.terminals)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(["bash", "-ec", f"exec {self._next(part)}"], **self._options(output))
        self.terminals.append(process)
        wait_for(lambda: process.poll() is not None or is_ready(log.read_text()), part, 400, pause=0.5)
        print(log.read_text())
        assert process.poll() is None, log.read_text()
        return log.read_text()

    def _next(self, part):
        block = self.blocks.pop(0)
        assert part in block
        print(f"$ {block}")
        return re.sub(r"(?<=port )\d+|(?<=127\.0\.0\.1:)\d+", self._free_port, block)

    def _free_port(self, shown):
        return str(self.ports.setdefault(int(shown[0]), free_port()))

    def _options(self, output):
        return {"cwd": self.folder, "env": self.environment, "stdout": output, "stderr": subprocess.STDOUT}


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    yield reader
    for process in reader.terminals:
        if process.poll() is None:
            kill_tree(process)


def aliases(reader):
    model = mlflow_client(reader.folder / "lakemill.yaml").get_registered_model("handbook")
    return {alias: int(version) for alias, version in model.aliases.items()}


def served_champion(reader):
    port = reader.ports[8000]
    return is_listening(port) and httpx.get(f"http://127.0.0.1:{port}/v1/models/champion").json().get("version")


def airflow_dags(reader, password):
    with httpx.Client(base_url=f"http://127.0.0.1:{reader.ports[8080]}", timeout=60) as api:
        token = api.post("/auth/token", json={"username": "admin", "password": password}).json()["access_token"]
        dags = api.get("/api/v2/dags", headers={"Authorization": f"Bearer {token}"}).json()["dags"]
    return {dag["dag_id"]: dag["timetable_summary"] for dag in dags if not dag["is_paused"]}


def test_the_tutorial_leads_from_a_folder_to_a_scheduled_and_served_model(reader):
    reader.run("lakemill init")
    reader.run("pydoc_data")
    first, later = ({file.name for file in (reader.folder / name).iterdir()} for name in ("lake", "later"))
    doc_id = hashlib.sha256(topics["pass"].encode()).hexdigest()[:32]
    previewed = json.loads(reader.run("lakemill data preview"))
    assert (previewed["doc_id"], previewed["text"]) == (doc_id, topics["pass"])

    reader.run("cat > lakemill.yaml")
    assert f" {len(first)} rows accepted, 0 rejected" in reader.run("lakemill run")
    assert aliases(reader) == {"champion": 1}
    assert re.search(r"up.to.date.*\n.* succeeded ", reader.run("lakemill status"))

    assert re.search(r"^The value.", reader.run("lakemill generate"), re.S | re.M)
    read = set(re.findall(r"\S+\.txt", reader.run("lakemill trace step")))
    assert read and read <= first
    assert doc_id in reader.run("lakemill trace doc")

    assert f" {len(later)} rows accepted, 0 rejected" in reader.run("retrain.mode=continue")
    assert aliases(reader) == {"champion": 2}
    second = mlflow_client(reader.folder / "lakemill.yaml").get_model_version("handbook", "2")
    assert second.tags["parent_version"] == "1"

    reader.run("schedule")
    password = re.search(r"password:? (\S+)", reader.start("lakemill up", lambda said: "Ctrl-C" in said))[1]
    assert airflow_dags(reader, password) == {"handbook_ingest": "*/15 * * * *", "handbook_retrain": "0 3 * * 1"}
    assert "Refused" in reader.run("lakemill trigger")
    assert aliases(reader) == {"champion": 2, "challenger": 3}
    assert re.search(r"^2 +champion .*\n3 +challenger ", reader.run("lakemill models list"), re.M)

    reader.start("lakemill serve", lambda _: served_champion(reader))
    answer = json.loads(reader.run("/v1/completions"))
    assert answer["model"] == "handbook:2" and answer["choices"][0]["text"]

    reader.run("lakemill models rollback")
    assert aliases(reader)["champion"] == 1
    wait_for(lambda: served_champion(reader) == 1, "the server to follow the rollback")
    assert json.loads(reader.run("/v1/models/champion"))["weights"] == "handbook:1"

    assert reader.blocks == []
    for process in reader.terminals:
        process.send_signal(signal.SIGINT)
    assert [process.wait(120) for process in reader.terminals] == [0, 0]
