"""Whether a home is where it was made, and adopting it where it is."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from lakemill import secrets
from lakemill.errors import UsageError
from lakemill.pipeline.runs import Run
from lakemill.providers.loading import load_etl
from lakemill.registry.connection import Connection
from lakemill.registry.database import relocate_registry
from lakemill.storage.home import FORMAT_VERSION, Home, Marker
from lakemill.storage.leases import Lease
from lakemill.storage.problems import Problem, Repairs, Survey
from lakemill.storage.records import DamagedFile
from lakemill.storage.relocation import Relocation

_ADOPTION = "adoption"
_OF_MODELS = ("/tokenizer.json", "/tokenizer_config.json", "/config.json")  # they hold users' text, and no location


def problems(survey: Survey) -> Iterator[Problem]:
    home = survey.home
    try:
        was = home.former_place()
    except DamagedFile:
        state = "damaged" if home.marker_file.exists() else "missing"
        yield Problem(f"{home.marker_file} is {state}.", "writes it again", _write_marker, stops_runs=True)
        return
    if was:
        what = f"{home.root} was made at {was}, and its tables and models still refer to files there."
        yield Problem(what, "adopts the home at this place", partial(_adopt, was), stops_runs=True)


def _write_marker(repairs: Repairs) -> None:
    """Write the marker by what each pipeline's newest run says of where it was, since this may be a copy."""
    home, moved = repairs.home, {}
    for name in home.pipeline_names():
        runs = Run.newest_first(replace(home, config=home.config.model_copy(update={"name": name})))
        if runs and not home.is_at(was := runs[0].spec.config["home"]):
            moved[name] = was
    repairs.set_aside(home.marker_file)
    home.marker_file.write_bytes(Marker(version=FORMAT_VERSION, location=home.place, moved=moved).as_bytes())


def _adopt(was: str, repairs: Repairs) -> None:
    """Point everything that the pipeline has stored to its present place. The marker changes last."""
    home = repairs.home
    with Lease(home.lease_file(_ADOPTION), "adopting the home"):
        if not home.former_place():
            return
        runs = Run.newest_first(home)
        _refuse_shared_services(home, was, runs)
        etl = load_etl() if (home.warehouse / home.config.name).exists() else None
        spellings = {was, *(run.spec.config["home"] for run in runs), *(etl.former_roots(home) if etl else ())}
        relocation = Relocation(home, spellings)
        for file in home.leases.children():  # copied from processes that work on the original
            if file != home.lease_file(_ADOPTION):
                file.delete()
        home.cache.delete()
        if etl:
            etl.relocate_tables(home, relocation)
        relocate_registry(Connection(home), relocation)
        for info in list(home.pipeline.walk()):
            ours = info.uri.endswith((".json", ".json.gz")) and not info.uri.endswith(_OF_MODELS)
            if ours and not info.uri.startswith((f"{home.leases}/", f"{home.set_aside}/")):
                relocation.rewrite(home.locate(info.uri))
        _mark_adopted(home)


def _refuse_shared_services(home: Home, was: str, runs: list[Run]) -> None:
    """Refuse to take over a catalog's tables or a server's model while the original may still be using them."""
    if not runs or not (home.locate(was) / "format.json").exists():
        return
    then, now = runs[0].spec.config, secrets.hide(home.config.plain())
    shared = {
        "catalog": now["catalog"] == then["catalog"] and (now["catalog"]["uri"] or now["catalog"]["type"] == "glue"),
        "mlflow.tracking_uri": now["mlflow"]["tracking_uri"]
        and now["mlflow"]["tracking_uri"] == then["mlflow"]["tracking_uri"],
    }
    if keys := " and ".join(key for key, is_shared in shared.items() if is_shared):
        raise UsageError(
            f"The original is still at {was}, and this copy has the same {keys}. Give the copy its own. "
            f"Or, if it is to replace the original, stop all work there and delete {was}/format.json."
        )


def _mark_adopted(home: Home) -> None:
    while True:
        stored, marker = home.marker_file.read_bytes(), home.read_marker()
        assert marker
        places = {name: marker.moved.get(name, marker.location) for name in home.pipeline_names()}
        moved = {name: was for name, was in places.items() if was and name != home.config.name and not home.is_at(was)}
        if home.marker_file.swap(stored, Marker(version=marker.version, location=home.place, moved=moved).as_bytes()):
            return
