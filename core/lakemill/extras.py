"""Loading the parts that need an extra, by name, so that core never imports them."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from lakemill.errors import UsageError

# The modules whose absence shows that an extra is not installed.
EXTRAS = {
    "etl": ("pyspark", "pyiceberg", "pyarrow", "tokenizers", "numba"),
    "training": ("torch", "safetensors", "mlflow"),
    "serving": ("torch", "transformers", "mlflow", "fastapi"),
    "airflow": ("airflow",),
    "s3": ("boto3",),
    "kubernetes": ("kubernetes",),
}


def missing(extra: str) -> list[str]:
    return [module for module in EXTRAS[extra] if find_spec(module) is None]


def require(extra: str) -> None:
    if absent := missing(extra):
        raise UsageError(
            f'This needs the "{extra}" extra ({absent[0]} is not installed). '
            f'In the lakemill checkout, run: pip install ".[{extra}]"'
        )


def load(module: str) -> ModuleType:
    """Import one of lakemill's modules, first checking for the extra that its package needs."""
    extra = module.partition(".")[0].removeprefix("lakemill_")
    if extra in EXTRAS:
        require(extra)
    return import_module(module)
