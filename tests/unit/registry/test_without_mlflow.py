"""The registry on a machine that has core alone."""

import subprocess
import sys


def test_a_registry_command_names_the_extra_that_it_lacks(tmp_path):
    (tmp_path / "lakemill.yaml").write_text(
        "name: p\nsources: [{name: docs, path: lake}]\nmlflow: {tracking_uri: 'sqlite:///registry.db'}"
    )
    program = "import sys; sys.modules['mlflow'] = None; from lakemill.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "models", "list"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert 'pip install ".[serving]"' in done.stderr
