"""The demo's lake and config. The text is the running Python's own documentation, so nothing is downloaded."""

import ast
import json
import logging
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from lakemill.cli.starter import RECIPE, make_folder
from lakemill.errors import UsageError
from lakemill.storage import locate

log = logging.getLogger(__name__)

PROMPT = "Return the"
_HEADING = "# The lakemill demo: Python's documentation, tensor-parallel on two ranks.\n"
_CONFIG = f"""{_HEADING}name: demo
sources:
  - {{name: docstrings, path: lake/docstrings.jsonl, id_field: id}}
  - {{name: reference, path: lake/reference/}}
tokenizer: {{vocab_size: 4096}}
{RECIPE}  micro_batch: 16
  steps: 300
  checkpoint_every: 100
parallel: {{tensor: 2}}
"""
_NOT_PROSE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data", "lib2to3"}
_SHORTEST_DOCUMENT = 200


def write_demo(folder: Path) -> Path:
    """Write what is missing of the demo, and return its config."""
    config = folder / "lakemill.yaml"
    if config.exists():
        if not config.read_bytes().startswith(_HEADING.encode()):
            raise UsageError(f"{config} belongs to another pipeline. Give the demo a folder of its own.")
        return config
    from pydoc_data.topics import topics

    if (folder / "lake").exists() and not (folder / "lake" / "reference").exists():
        raise UsageError(f"{folder / 'lake'} is not the demo's. Give the demo a folder of its own.")
    log.info("Writing Python's documentation to %s", folder / "lake")
    make_folder(folder / "lake" / "reference")
    for name, text in topics.items():
        (folder / "lake" / "reference" / f"{name}.txt").write_text(text, encoding="utf-8")
    with open(folder / "lake" / "docstrings.jsonl", "w", encoding="utf-8") as file:
        file.writelines(json.dumps({"id": key, "text": text}) + "\n" for key, text in docstrings())
    locate(config).write_bytes(_CONFIG.encode())  # last, so that an interrupted demo starts over
    return config


def docstrings() -> Iterator[tuple[str, str]]:
    """Yield one document for each class of the standard library, and one for the rest of each module."""
    library = Path(sysconfig.get_path("stdlib"))
    for path in _modules(library):
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(path.read_bytes())  # parsed and not imported, so that none of it runs
        except (SyntaxError, ValueError, OSError):
            continue
        name = ".".join(path.relative_to(library).with_suffix("").parts)
        classes = {f"{name}.{node.name}": node for node in module.body if isinstance(node, ast.ClassDef)}
        scopes: dict[str, ast.Module | ast.ClassDef] = {name: module, **classes}
        for key, scope in scopes.items():
            functions = [node for node in scope.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
            text = "\n\n".join(filter(None, [ast.get_docstring(scope), *map(ast.get_docstring, functions)]))
            if len(text) >= _SHORTEST_DOCUMENT:
                yield key, text.encode(errors="replace").decode()


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.name not in _NOT_PROSE and (path / "__init__.py").exists():
            yield from _modules(path)
