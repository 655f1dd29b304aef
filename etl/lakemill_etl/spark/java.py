"""Finding a Java that Spark can run on, without starting it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lakemill.errors import UsageError

OLDEST = 17


@dataclass(frozen=True)
class Java:
    home: Path
    version: int


def find_java() -> Java:
    """Find the first Java that is new enough: in JAVA_HOME, on PATH, or in this environment's `jdk` folder."""
    bundled = Path(sys.prefix, "jdk")
    homes = [os.environ.get("JAVA_HOME"), bundled / "lib" / "jvm", bundled]
    programs: list[str | Path | None] = [home and Path(home, "bin", "java") for home in homes]
    programs.insert(1, shutil.which("java"))
    found = []
    for program in programs:
        if program and (java := _inspect(Path(program).resolve())):
            if java.version >= OLDEST:
                return java
            found.append(java)
    problem = f"{found[0].home} is Java {found[0].version}" if found else "there is none in JAVA_HOME or on PATH"
    raise UsageError(f"Spark needs Java {OLDEST} or newer, and {problem}. Install it with: {_installer(bundled)}")


def _inspect(program: Path) -> Java | None:
    if not os.access(program, os.X_OK):
        return None
    home = program.parent.parent
    with suppress(OSError):
        if version := re.search(r'^JAVA_VERSION="(?:1\.)?(\d+)', (home / "release").read_text(), re.M):
            return Java(home, int(version[1]))
    with suppress(OSError, subprocess.TimeoutExpired):  # a shim, as macOS and version managers install
        command = [str(program), "-XshowSettings:properties", "-version"]
        settings = subprocess.run(command, capture_output=True, text=True, timeout=30).stderr
        if told := re.search(r"java\.home = (.*?)\n.*java\.specification\.version = (?:1\.)?(\d+)", settings, re.S):
            return Java(Path(told[1]), int(told[2]))
    return None


def _installer(bundled: Path) -> str:
    commands = {
        "apt-get": "sudo apt-get install -y default-jre-headless",
        "dnf": "sudo dnf install -y java-21-openjdk-headless",
        "brew": "brew install --cask temurin@21",
    }
    conda = f"micromamba create -y -p {shlex.quote(str(bundled))} -c conda-forge openjdk=17"
    if shutil.which("micromamba"):
        return conda
    return next((command for tool, command in commands.items() if shutil.which(tool)), conda)
