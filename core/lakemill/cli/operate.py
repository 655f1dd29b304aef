"""Commands for day-to-day operation."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lakemill.cli.options import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    ParentOption,
    SetOption,
    VariantOption,
    open_home,
    print_json,
    stdout_to_stderr,
)
from lakemill.errors import UsageError
from lakemill.progress import console

if TYPE_CHECKING:
    from lakemill.orchestration.airflow.rest import Login
    from lakemill.orchestration.local.stack import Addresses
    from lakemill.storage.home import Home

PortOption = Annotated[int, typer.Option(min=1, max=65535, metavar="N")]
Started = tuple[dict[str, Any], Callable[[], bool]]  # what to print, and a wait that says whether the run succeeded


def up(
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    airflow_port: PortOption = 8080,
    mlflow_port: PortOption = 5000,
    as_json: JsonOption = False,
) -> None:
    """Run Airflow and the MLflow UI on loopback, until Ctrl-C."""
    import signal

    from lakemill.orchestration.local.stack import serve

    def announce(addresses: "Addresses") -> None:
        login = addresses.airflow
        if as_json:
            urls = {"airflow_url": login.url, "mlflow_url": addresses.mlflow_url, "models_url": addresses.models_url}
            print_json(urls | {"username": login.username, "password": login.password})
        else:
            print(f"Airflow  {login.url}  user {login.username}, password {login.password}")
            print(f"MLflow   {addresses.models_url}\nLogs     {addresses.logs}")
            print("Start a run in Airflow or with `lakemill trigger --wait`. Ctrl-C stops everything.")
        sys.stdout.flush()

    home = open_home(config, overrides, create=True)
    if not config.is_file():
        raise UsageError("Airflow reads the config from this machine. Give `up` a local copy of it.")
    console.print("Starting Airflow and MLflow, which takes about a minute.")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    try:
        serve(home, config, overrides or [], airflow_port, mlflow_port, announce)
    except KeyboardInterrupt:
        console.print("Stopped.")


def trigger(
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow the run, and end with its result.")] = False,
    force: Annotated[str | None, typer.Option(metavar="STAGE", help="Ignore this stage's cache.")] = None,
    aws: Annotated[bool, typer.Option("--aws", help="Start the deployed state machine instead.")] = False,
    as_json: JsonOption = False,
    variant: VariantOption = None,
    parent: ParentOption = None,
) -> None:
    """Start a run of NAME_retrain through Airflow's REST API. --set fills in the trigger form."""
    from lakemill.cli.reports import print_closing_summary
    from lakemill.pipeline.runs import Run

    home = open_home(config, overrides)
    form = _form_values(home, overrides or [], force, variant, parent)
    value, succeeds = (_start_execution if aws else _start_dag_run)(home, form)
    run_id = value["run_id"]
    if not wait:
        print_json(value) if as_json else print(f"Started {run_id}: {value['url']}")
        return

    console.print(f"Started {run_id}: {value['url']}")
    succeeded = succeeds()
    try:
        result = Run.open(home, run_id).result()
    except UsageError:  # a remote Airflow's `home` need not be visible from here
        result = None
    value |= {"status": "succeeded"} | (result.model_dump(mode="json") if result else {})
    if as_json:
        print_json(value if succeeded else value | {"status": "failed"})
    elif succeeded:
        print_closing_summary(result, config) if result else print(f"Run {run_id}: succeeded")
    if not succeeded:
        console.print(f"Error: {(result and result.error) or 'The run failed.'}\nSee {value['url']}", style="red")
        raise typer.Exit(1)


def _start_dag_run(home: "Home", form: dict[str, Any]) -> Started:
    from lakemill.orchestration.airflow.rest import AirflowApi

    api, dag_id = AirflowApi(_login(home)), f"{home.config.name}_retrain"
    run_id = api.trigger(dag_id, form)
    value = {"run_id": run_id, "dag_id": dag_id, "url": api.run_url(dag_id, run_id), "status": "queued"}
    return value, lambda: api.wait(dag_id, run_id) == "success"


def _start_execution(home: "Home", form: dict[str, Any]) -> Started:
    from lakemill.orchestration.aws import executions

    started = executions.start(home.config, form)
    value = {"run_id": started.run_id, "execution": started.arn, "url": started.url, "status": "running"}
    return value, lambda: executions.succeeds(home.config, started)


def _form_values(
    home: "Home", overrides: list[str], force: str | None, variant: str | None, parent: str | None
) -> dict[str, Any]:
    from lakemill.config.loading import value_at
    from lakemill.orchestration.trigger_form import FORCE, PARENT, VARIANT, filled_in
    from lakemill.pipeline.variants import check_name, section_of

    if variant is not None:
        check_name(variant)
    # These say which Airflow and which pipeline, and so stay here.
    keys = [each.partition("=")[0] for each in overrides if section_of(each) not in ("airflow", "name", "home", "s3")]
    filled_in(dict.fromkeys(keys))
    values = {key: value_at(home.config, key) for key in keys}
    return filled_in(values | {FORCE: force, VARIANT: variant, PARENT: parent})


def _login(home: "Home") -> "Login":
    from lakemill.orchestration.airflow.rest import Login
    from lakemill.orchestration.local.stack import local_login

    remote = home.config.airflow
    if remote.url:
        if not remote.username or not remote.password:
            raise UsageError("airflow.url needs airflow.username and airflow.password. Use ${VAR} for the password.")
        return Login(remote.url, remote.username, remote.password)
    if login := local_login(home):
        return login
    raise UsageError(f"No Airflow is ready for {home.config.name}. Start one with `lakemill up`, or set airflow.url.")


def gc(
    config: ConfigOption = DEFAULT_CONFIG,
    overrides: SetOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much would go.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Free the checkpoints, shards and snapshots that no kept model or live run needs."""
    from rich.filesize import decimal

    from lakemill.pipeline.garbage import collect

    with stdout_to_stderr():
        freed = collect(open_home(config, overrides), dry_run)
    sizes = freed.bytes_by_kind
    if as_json:
        totals = {"dry_run": dry_run, "freed_bytes": sum(sizes.values()), "by_kind": sizes}
        spared = {"kept_versions": freed.kept_versions, "busy_stages": freed.busy_stages}
        print_json(totals | spared | {"merged_files": freed.merged_files})
        return
    parts = ", ".join(f"{name} {decimal(size)}" for name, size in sizes.items())
    print(f"{'Would free' if dry_run else 'Freed'} {decimal(sum(sizes.values()))}: {parts}.")
    if freed.merged_files:
        print(f"Merged {freed.merged_files:,} small files of the tables.")
    if freed.kept_versions:
        print(f"Kept whole: version {', '.join(map(str, freed.kept_versions))}. Older versions still load from MLflow.")
    if freed.busy_stages:
        print(f"Running now, so left alone: {', '.join(freed.busy_stages)}.")
