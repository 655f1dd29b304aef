"""Telling which of the wheel's extras are installed, and naming the one that some work lacks."""

from importlib.util import find_spec

from lakemill.errors import UsageError

# The modules whose absence shows that an extra is not installed.
EXTRAS = {
    "etl": ("pyspark", "pyiceberg", "pyarrow", "tokenizers", "numba"),
    "documents": ("pypdfium2", "docx", "pptx", "python_calamine"),
    "training": ("torch", "safetensors", "mlflow"),
    "serving": ("torch", "transformers", "mlflow", "fastapi"),
    "tasks": ("lm_eval",),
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


def require_for(module: str) -> None:
    """Check for the extra of the package that a module belongs to. Core's own modules need none."""
    extra = module.partition(".")[0].removeprefix("lakemill_")
    if extra in EXTRAS:
        require(extra)
