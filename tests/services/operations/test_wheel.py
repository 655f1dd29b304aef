"""The built wheel, installed away from the checkout."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

CHECKOUT = Path(__file__).parents[3]


def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    def call(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        environment["PATH"] += f"{os.pathsep}{sys.prefix}/jdk/bin"  # where `make setup` may have put Java
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    call(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT)  # the wheel is built from the source archive
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    python = tmp_path / "env" / "bin" / "python"
    [wheel] = (tmp_path / "dist").glob("*.whl")
    sources = [file for file in CHECKOUT.glob("*/lakemill*/**/*.*") if "__pycache__" not in file.parts]
    assert {str(Path(*file.relative_to(CHECKOUT).parts[1:])) for file in sources} <= set(ZipFile(wheel).namelist())
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # Dependencies are borrowed, to save minutes. Their .pth files are not read, so the checkout stays out of reach.
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    code = (
        "import lakemill, lakemill_etl, lakemill_training, lakemill_serving as s; print(lakemill.__file__, s.__file__)"
    )
    assert all(Path(file).is_relative_to(packages) for file in call(python, "-c", code).split())

    output = call(
        python.with_name("lakemill"), "demo", "--set=train.steps=10", "--set=evaluate.max_megabytes_per_source=0.01"
    )
    assert "succeeded" in output
    assert re.search(r"champion +version 1", output)
    assert "\nReturn the" in output
