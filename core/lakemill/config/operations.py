"""When to retrain, what to promote, and the services around a pipeline."""

from typing import Annotated, Literal

from croniter import croniter
from pydantic import AfterValidator, Field, ValidationInfo

from lakemill.config.section import Count, Positive, Section, Share, Whole, beside_config
from lakemill.graph import STAGES

ON_NEW_DATA = "on_new_data"


def _cron(value: str) -> str:
    if (value.startswith("@") or len(value.split()) == 5) and croniter.is_valid(value):
        try:
            croniter(value).get_next()
        except ValueError:
            raise ValueError("names a date that never comes") from None
        return value
    raise ValueError('should be a cron expression of five fields (minute hour day month weekday), such as "0 3 * * 1"')


def _schedule(value: str) -> str:
    return value if value == ON_NEW_DATA else _cron(value)


def _web_address(value: str) -> str:
    if not value.startswith(("http://", "https://")):
        raise ValueError("should start with http:// or https://")
    return value


def _tracking_uri(value: str, info: ValidationInfo) -> str:
    if value.startswith("sqlite:///"):
        return f"sqlite:///{beside_config(value.removeprefix('sqlite:///'), info)}"
    if value.startswith("file:") or not ("://" in value or value.startswith(("databricks", "arn:"))):
        raise ValueError("should be a server or a database, such as http://mlflow:5000 or sqlite:///mlflow.db")
    return value


def _stage_name(value: str) -> str:
    names = [stage.name for stage in STAGES]
    if value not in names:
        raise ValueError(f"should be one of the stages: {', '.join(names)}")
    return value


WebAddress = Annotated[str, AfterValidator(_web_address)]


class Retrain(Section):
    schedule: Annotated[str, AfterValidator(_schedule)] | None = None
    ingest_schedule: Annotated[str, AfterValidator(_cron)] | None = "*/15 * * * *"
    mode: Literal["scratch", "continue"] = "scratch"
    replay: Annotated[Share, Field(lt=1)] = 0.3
    min_new_documents: Whole = 1
    allow_erased_parent: bool = False


class Evaluate(Section):
    max_megabytes_per_source: Positive = 2.0
    prompts: list[str] = ["The", "In the", "This is"]
    head_scores: bool = False


class Gate(Section):
    max_source_regression: Annotated[float, Field(ge=0)] = 0.02
    confidence: Annotated[float, Field(ge=0.5, lt=1)] = 0.95


class Mlflow(Section):
    tracking_uri: Annotated[str, AfterValidator(_tracking_uri)] | None = None
    ui_url: WebAddress | None = None


class Airflow(Section):
    url: WebAddress | None = None
    username: str | None = None
    password: str | None = None
    failure_webhook: WebAddress | None = None
    timeout_hours: dict[Annotated[str, AfterValidator(_stage_name)], Positive] = {}


class Keep(Section):
    versions: Count = 3
    runs: Count = 200


class S3(Section):
    endpoint_url: WebAddress | None = None
    region: str | None = None
