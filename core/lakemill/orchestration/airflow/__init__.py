"""The pipeline under Airflow: its DAGs, their operators, and the REST API that starts them. `build_dags` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lakemill.orchestration.airflow.dags import build_dags

__all__ = ["build_dags"]


def __getattr__(name: str) -> Any:
    # Lazy, because `lakemill trigger` imports this package on machines without Airflow.
    if name != "build_dags":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lakemill.orchestration.airflow import dags

    return dags.build_dags
