"""`lakemill erase`, from choosing the documents to the audit record."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

from lakemill.errors import LakemillError, UsageError
from lakemill.lineage.documents import DocumentRow, RejectRow, Unchecked
from lakemill.lineage.erasures import Erasure, Selection, Selector, read_erasures, write_erasure
from lakemill.lineage.model_texts import clean_models, erase_model_texts, tag_versions
from lakemill.lineage.versions import Versions
from lakemill.pipeline.checks.records import unreadable_results
from lakemill.pipeline.graph import STAGES
from lakemill.pipeline.pins import delete_pin
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.runs import Run, new_run_id
from lakemill.pipeline.stage import Erasing
from lakemill.pipeline.stage_loading import load_stage
from lakemill.pipeline.suites import SUITES_PIN
from lakemill.pipeline.turns import nobody_at
from lakemill.providers.etl import TableEraser
from lakemill.providers.loading import load_etl
from lakemill.registry.history import actor
from lakemill.registry.model_records import variant_records
from lakemill.registry.registry import Registry
from lakemill.storage.artifacts import Record
from lakemill.storage.home import Home

_SECONDS_BETWEEN_TASKS = 120  # an orchestrator's run has no process then


class Erased(Record):
    """What `erase` removed, or would remove."""

    erased: bool
    erasure: str | None = None  # the audit record's id
    documents: int  # distinct texts
    rejects: int
    affected_models: list[int]
    unchecked: list[Unchecked] = []  # the versions that count as affected because they cannot be checked
    affected_variants: list[str] = []  # they are deleted
    rows: list[DocumentRow | RejectRow]
    near_duplicates: list[DocumentRow] = []  # that remain
    notes: list[str] = []


def preview(home: Home, selector: Selector) -> Erased:
    """Say what `erase` would remove, and change nothing."""
    tables = load_etl().eraser(home)
    if not (selection := tables.select(selector)):
        return _nothing(home, selector)
    readers = Versions(Registry(home)).readers(selection.doc_ids, with_steps=False)
    return _describe(home, tables, selection, readers.numbers).model_copy(update={"unchecked": readers.unchecked})


def erase(home: Home, selector: Selector | None, reason: str) -> Erased:
    """Finish any erasure that was cut short, and then carry out the one that `selector` asks for."""
    tables, registry = load_etl().eraser(home), Registry(home)
    with _no_run_at_work(home), tables.writers_lease():
        result = None
        for erasure in read_erasures(home):
            if erasure.finished is None:
                result = _carry_out(tables, registry, erasure, Selection.of(erasure), selector)
        if selector is None:
            if result is None:
                raise UsageError("No erasure is waiting to be finished. Give --doc, --origin, --contains or --where.")
            return result
        if not (selection := tables.select(selector)):
            return result or _nothing(home, selector)
        readers = Versions(registry).readers(selection.doc_ids, with_steps=False)
        erasure = Erasure(
            id=new_run_id(),
            started=datetime.now(UTC),
            by=actor(),
            reason=reason,
            selector=selector.kind,
            rows=selection.audit_rows(),
            keys=selection.blocked_keys,
            affected_models=readers.numbers,
            unchecked=readers.unchecked,
        )
        write_erasure(home, erasure)
        return _carry_out(tables, registry, erasure, selection, selector)


def _carry_out(
    tables: TableEraser, registry: Registry, erasure: Erasure, selection: Selection, selector: Selector | None
) -> Erased:
    """Remove the documents everywhere. The tables come last, because finding quotations takes the text they hold."""
    home = registry.home
    result = _describe(home, tables, selection, erasure.affected_models)
    for place in (home.set_aside, *unreadable_results(home)):  # they may quote anything, and cannot be edited
        place.delete()
    delete_pin(home, SUITES_PIN)  # the reference text or a question may be a copy of a document
    tag_versions(registry, erasure)
    clean_variants = _keep_only_clean_variants(home, result.affected_variants)
    erasing = Erasing(erasure.doc_ids, clean_models(registry, erasure) | clean_variants)
    erase_model_texts(registry, erasure, erasing.clean_models)
    for spec in STAGES:
        load_stage(spec).erase(StoredResults(home, spec.name), erasing)
    tables.remove(erasure, [selector.value] if selector and selector.kind == "contains" else [])
    notes = [*result.notes, *_erase_old_objects(registry)]
    write_erasure(home, erasure.model_copy(update={"finished": datetime.now(UTC)}))
    done = {"erased": True, "erasure": erasure.id, "unchecked": erasure.unchecked, "notes": notes}
    return result.model_copy(update=done)


def _keep_only_clean_variants(home: Home, affected: list[str]) -> set[str]:
    """Delete the records of all variants but those known not to have read the documents. Returns those models' ids."""
    clean = {name: record for name, record in variant_records(home).items() if name not in affected}
    for file in home.variants.children():
        if file.name.removesuffix(".json") not in clean:
            file.delete()
    for run in Run.newest_first(home):
        if run.spec.variant and run.spec.run_id not in {record.run_id for record in clean.values()}:
            run.delete()
    return {record.model_id for record in clean.values()}


@contextmanager
def _no_run_at_work(home: Home) -> Iterator[None]:
    """Hold every stage's lease for the length of the block, or refuse if a run is under way."""
    with ExitStack() as leases:
        for stage in STAGES:
            leases.enter_context(nobody_at(home, stage.name, "an erasure"))
        for run in Run.newest_first(home)[:20]:
            idle = run.seconds_idle()
            if idle < _SECONDS_BETWEEN_TASKS and run.result().status == "unfinished":
                raise LakemillError(
                    f"Run {run.spec.run_id} is between two stages. Try again when it ends, "
                    f"or in {_SECONDS_BETWEEN_TASKS - idle:.0f} s if it was abandoned."
                )
        yield


def _nothing(home: Home, selector: Selector) -> Erased:
    if selector.kind == "doc" and not any(row.goes_by(selector.value) for e in read_erasures(home) for row in e.rows):
        raise UsageError(
            f'{home.config.name} has no document with the id or key "{selector.value}". '
            "`lakemill data dump raw` lists them."
        )
    return Erased(erased=False, documents=0, rejects=0, affected_models=[], rows=[])


def _describe(home: Home, tables: TableEraser, selection: Selection, affected: list[int]) -> Erased:
    near, notes = tables.near_duplicates(selection.doc_ids), []
    if near.only_of_first is not None:
        notes.append(f"Near-duplicates were sought only for the first {near.only_of_first:,} documents.")
    if others := [each.name for each in (home.root / "pipelines").children() if each.name != home.config.name]:
        notes.append(f"This home also holds {', '.join(others)}. Each pipeline needs an erasure of its own.")
    return Erased(
        erased=False,
        documents=len(selection.doc_ids),
        rejects=len(selection.rejects),
        affected_models=affected,
        affected_variants=Versions(Registry(home)).variant_readers(selection.doc_ids)
        if home.variants.children()
        else [],
        rows=[*selection.documents, *selection.rejects],
        near_duplicates=near.rows,
        notes=notes,
    )


def _erase_old_objects(registry: Registry) -> Iterator[str]:
    """Delete the copies in a versioned bucket and in this machine's cache of it. Yields notes on what is left."""
    home, name = registry.home, registry.name
    if home.config.mlflow.tracking_uri:
        yield "The MLflow server's backups, and old versions of objects in its own artifact store, are untouched."
    if home.root.is_local:
        return
    from lakemill.storage.s3 import S3Location

    yield "Other machines that have run this pipeline may hold shards in their cache of S3, ~/.cache/lakemill."
    for place in (home.pipeline, home.warehouse / name, home.root / "mlflow" / "artifacts" / name):
        assert isinstance(place, S3Location)
        place.forget_fetched()
        try:
            place.delete_old_versions()
        except LakemillError as error:
            yield (
                f"Old object versions under {place} could NOT be deleted, so the text may still be in them. Delete "
                f"them with a role that has s3:ListBucketVersions and s3:DeleteObjectVersion. {error}"
            )
