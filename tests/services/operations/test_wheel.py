"""The built wheel, installed away from the checkout."""

import re
from pathlib import Path
from zipfile import ZipFile

from support.wheel import CHECKOUT, Installation, build_wheel


def test_the_demo_runs_from_an_installed_wheel(tmp_path):
    wheel = build_wheel(tmp_path / "dist")
    sources = [file for file in CHECKOUT.glob("*/lakemill*/**/*.*") if "__pycache__" not in file.parts]
    assert {str(Path(*file.relative_to(CHECKOUT).parts[1:])) for file in sources} <= set(ZipFile(wheel).namelist())
    installed = Installation(tmp_path / "env", wheel, "all")
    code = (
        "import lakemill, lakemill_etl, lakemill_training, lakemill_serving as s; print(lakemill.__file__, s.__file__)"
    )
    assert all(Path(file).is_relative_to(installed.packages) for file in installed.execute(code).split())

    output = installed.lakemill(
        "demo", "--set=train.steps=10", "--set=evaluate.max_megabytes_per_source=0.01", cwd=tmp_path
    )
    assert "succeeded" in output
    assert re.search(r"champion +version 1", output)
    assert "\nReturn the" in output
