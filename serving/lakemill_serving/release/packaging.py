"""Wrapping a Hugging Face folder as an MLflow model that `mlflow.pyfunc` loads."""

import json
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

from lakemill.chat.template import template_in
from lakemill.registry.connection import Connection
from lakemill.registry.registry import WEIGHTS

_LOADER = Path(__file__).parents[1] / "lakemill_generation.py"
_PARAMS = {"max_new_tokens": ("long", 64), "temperature": ("double", 0.8), "seed": ("long", 0)}


def log_model(connection: Connection, mlflow_run_id: str, export: Path) -> None:
    """Log the model as the run's artifact `model`."""
    with connection.client() as client, tempfile.TemporaryDirectory(prefix="lakemill-") as scratch:
        import mlflow.pyfunc
        from mlflow.models import ModelSignature
        from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

        text = Schema([ColSpec("string")])
        params = ParamSchema([ParamSpec(name, kind, default) for name, (kind, default) in _PARAMS.items()])
        # No schema of MLflow's describes "texts or conversations", so a model that chats checks its input itself.
        can_chat = template_in(json.loads((export / "tokenizer_config.json").read_bytes()))
        # MLflow would copy the weights here first, so it is shown an empty folder and they go up directly.
        placeholder = Path(scratch) / Path(WEIGHTS).name
        placeholder.mkdir()
        # With an example, MLflow would load the model to try it; `evaluate` has already generated from it.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        mlflow.pyfunc.save_model(
            f"{scratch}/model",
            loader_module=_LOADER.stem,
            code_paths=[str(_LOADER)],
            data_path=str(placeholder),
            signature=ModelSignature(None if can_chat else text, text, params),
            pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")],
        )
        client.log_artifacts(mlflow_run_id, f"{scratch}/model", "model")
        client.log_artifacts(mlflow_run_id, str(export), f"model/{WEIGHTS}")
