"""MLflow's server with a first page that suits a registry of trained models: `mlflow server --app-name lakemill`.

Only the page changes. If MLflow renames what this refers to, the UI looks as it does without it.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

# Programs read every tag of a version, and so does its own page. In the table, each would add a line to every row.
_HEAD = """
<style>
[role=row]:has(.model-version) div:has(> [role=status]:is(
  [title^="lakemill."], [title^="iceberg."], [title^="kafka."], [title^="gate."], [title=promoted], [title=rolled_back]
):not([title="gate.verdict"])) { display: none; }
</style>
<script>
// The first visit: the view that has runs and a registry, without the assistant's panel, on the list of models.
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
if (!location.hash) location.hash = "#/models";
</script>
"""


def create_app() -> "FastAPI":
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    page = Path(pages.static_folder or "", "index.html").read_text(encoding="utf-8")
    pages.view_functions["serve"] = lambda: page.replace("</head>", f"{_HEAD}</head>")
    return app
