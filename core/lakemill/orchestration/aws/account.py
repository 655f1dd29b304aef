"""Reaching AWS, and the names that a pipeline's resources have there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lakemill import extras
from lakemill.config import Config
from lakemill.errors import LakemillError, UsageError


def stack_name(config: Config) -> str:
    """Name the stack and its state machine. The names of the queues and job definitions begin with this too."""
    return f"lakemill-{config.name.replace('_', '-')}"


def queue_name(config: Config, *, gpu: bool) -> str:
    return f"{stack_name(config)}-{'gpu' if gpu else 'cpu'}"


def nodes_definition_name(config: Config) -> str:
    return f"{stack_name(config)}-nodes"


def glue_database(config: Config) -> str:
    return config.name.lower().replace("-", "_")


def config_uri(config: Config) -> str:
    """Return where `infra deploy` stores the config that the jobs read."""
    return f"{config.home}/pipelines/{config.name}/lakemill.yaml"


def client(config: Config, service: str) -> Any:
    extras.require("s3")
    import boto3
    from botocore.config import Config as ClientConfig

    settings = ClientConfig(connect_timeout=10, retries={"mode": "standard", "max_attempts": 5})
    with aws_errors(f"reach {service}"):
        return boto3.Session().client(service, region_name=config.s3.region, config=settings)


def error_code(error: Exception) -> str:
    return getattr(error, "response", {}).get("Error", {}).get("Code", "")


@contextmanager
def aws_errors(action: str) -> Iterator[None]:
    """Turn boto3's failures into lakemill's errors. `action` completes the words "Cannot ..."."""
    from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, NoRegionError

    try:
        yield
    except NoRegionError:
        raise UsageError("No AWS region is chosen. Set s3.region, or AWS_DEFAULT_REGION.") from None
    except NoCredentialsError:
        raise UsageError(f"Cannot {action} without AWS credentials. Set AWS_PROFILE, or log in.") from None
    except (ClientError, BotoCoreError) as error:
        raise LakemillError(f"Cannot {action}: {error}. Check the region and this identity's permissions.") from error
