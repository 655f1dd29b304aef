"""`erase`, from choosing the documents to the audit record."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from lakemill.artifacts import Record
from lakemill.erasures import Erasure, Selector, read_erasures, write_erasure
from lakemill.errors import LakemillError, UsageError
from lakemill.graph import STAGES
from lakemill.home import Home
from lakemill.lineage.versions import Versions
from lakemill.runs import Run, new_run_id
from lakemill.tracking.history import actor
from lakemill.tracking.registry import Registry
from lakemill_etl.curation.similarity import near_duplicates_of
from lakemill_etl.erasure.models import erase_model_texts, tag_versions
from lakemill_etl.erasure.purge import Purge
from lakemill_etl.erasure.quotes import Quotes, erase_quotes
from lakemill_etl.erasure.selection import Selection, select
from lakemill_etl.erasure.shards import erase_from_shards
from lakemill_etl.ingestion import ledger as ledgers
from lakemill_etl.lineage.search import NAMING, Row, among, current_files, search, stored_files
from lakemill_etl.tables.parts import read_part
from lakemill_etl.tables.store import Tables, existing_table

_SECONDS_BETWEEN_TASKS = 120  # an orchestrator's run has no process then
_COMPARED_CHARACTERS = 64_000_000


class Erased(Record):
    """What `erase` removed, or would remove."""

    erased: bool
    erasure: str | None = None  # the audit record's id
    documents: int  # distinct texts
    rejects: int
    affected_models: list[int]
    rows: list[Row]
    near_duplicates: list[Row] = []  # that remain
    notes: list[str] = []


def preview(home: Home, selector: Selector) -> Erased:
    tables = _tables(home)
    selection = select(tables, selector)
    if not selection.documents and not selection.rejects:
        return _nothing(home, selector)
    return _describe(tables, selection, Versions(Registry(home)).affected(selection.doc_ids))


def erase(home: Home, selector: Selector | None, reason: str) -> Erased:
    """Finish any erasure that was cut short, and then carry out the one that `selector` asks for."""
    tables, registry = _tables(home), Registry(home)
    with _alone(tables):
        result = None
        for erasure in read_erasures(home):
            if erasure.finished is None:
                rows = [row.model_dump(exclude={"key_hash"}) | {"key": None} for row in erasure.rows]
                left = Selection([r for r in rows if r["doc_id"]], [r for r in rows if not r["doc_id"]], erasure.keys)
                result = _carry_out(tables, registry, erasure, left, selector)
        if selector is None:
            if result is None:
                raise UsageError("No erasure is waiting to be finished. Give --doc, --origin or --contains.")
            return result
        selection = select(tables, selector)
        if not selection.documents and not selection.rejects:
            return result or _nothing(home, selector)
        erasure = Erasure(
            id=new_run_id(),
            started=datetime.now(UTC),
            by=actor(),
            reason=reason,
            selector=selector.kind,
            rows=selection.audit_rows(),
            keys=selection.blocked_keys,
            affected_models=Versions(registry).affected(selection.doc_ids),
        )
        write_erasure(home, erasure)
        return _carry_out(tables, registry, erasure, selection, selector)


def _carry_out(
    tables: Tables, registry: Registry, erasure: Erasure, selection: Selection, selector: Selector | None
) -> Erased:
    """The tables come last, because finding quotations takes the text that they hold."""
    home = tables.home
    result = _describe(tables, selection, erasure.affected_models)
    tag_versions(registry, erasure)
    erase_model_texts(registry, erasure)
    searched = [selector.value] if selector and selector.kind == "contains" else []
    erase_quotes(home, Quotes([*searched, *(text[:200] for text in _texts(tables, erasure.doc_ids))]))
    erase_from_shards(home, erasure.doc_ids)
    Purge(tables, erasure).run()
    notes = [*result.notes, *_erase_old_objects(registry)]
    write_erasure(home, erasure.model_copy(update={"finished": datetime.now(UTC)}))
    return result.model_copy(update={"erased": True, "erasure": erasure.id, "notes": notes})


def _tables(home: Home) -> Tables:
    found = existing_table(home, "raw")
    if found is None:
        raise UsageError(f'Pipeline "{home.config.name}" has ingested nothing into {home.root}. Check -c and home.')
    if not found[0].owns(found[1]):
        raise UsageError(
            f"The tables of {home.root} were made in another home, and their files are there. Erase there."
        )
    return found[0]


@contextmanager
def _alone(tables: Tables) -> Iterator[None]:
    home = tables.home
    with ExitStack() as leases:
        for stage in STAGES:
            leases.enter_context(home.lease(stage.name, "an erasure", wait=False))
        for run in Run.newest_first(home)[:20]:
            idle = time.time() - max(file.modified for file in run.folder.walk())
            if idle < _SECONDS_BETWEEN_TASKS and run.result().status == "unfinished":
                raise LakemillError(
                    f"Run {run.spec.run_id} is between two stages. Try again when it ends, "
                    f"or in {_SECONDS_BETWEEN_TASKS - idle:.0f} s if it was abandoned."
                )
        leases.enter_context(ledgers.writers_lease(tables))  # `stream` waits
        yield


def _nothing(home: Home, selector: Selector) -> Erased:
    if selector.kind == "doc" and not any(row.goes_by(selector.value) for e in read_erasures(home) for row in e.rows):
        raise UsageError(
            f'{home.config.name} has no document with the id or key "{selector.value}". '
            "`lakemill data dump raw` lists them."
        )
    return Erased(erased=False, documents=0, rejects=0, affected_models=[], rows=[])


def _describe(tables: Tables, selection: Selection, affected: list[int]) -> Erased:
    home, notes, size = tables.home, [], 0
    texts: list[str] = []
    for text in _texts(tables, selection.doc_ids):
        if (size := size + len(text)) > _COMPARED_CHARACTERS and texts:
            notes.append(f"Near-duplicates were sought only for the first {len(texts):,} documents.")
            break
        texts.append(text)
    is_chosen = among("doc_id", selection.doc_ids)

    def is_near(rows: pa.Table) -> pa.Array:
        return pc.and_not(pa.array(near_duplicates_of(texts, rows["text"])), is_chosen(rows))

    near = search(tables, current_files(tables, "raw") if texts else [], [*NAMING, "text"], is_near, omit=["text"])
    if others := [each.name for each in (home.root / "pipelines").children() if each.name != home.config.name]:
        notes.append(f"This home also holds {', '.join(others)}. Each pipeline needs an erasure of its own.")
    return Erased(
        erased=False,
        documents=len(selection.doc_ids),
        rejects=len(selection.rejects),
        affected_models=affected,
        rows=selection.documents + selection.rejects,
        near_duplicates=near,
        notes=notes,
    )


def _texts(tables: Tables, doc_ids: set[str]) -> Iterator[str]:
    """Each text once, for as many of the documents as `raw` still holds."""
    missing, test = set(doc_ids), among("doc_id", doc_ids)
    for uri in stored_files(tables, "raw"):
        if missing and search(tables, [uri], ["doc_id"], test):
            for rows in read_part(tables.home.locate(uri), ["doc_id", "text"]):
                for row in rows.filter(test(rows)).to_pylist():
                    if row["doc_id"] in missing:
                        missing.remove(row["doc_id"])
                        yield row["text"]


def _erase_old_objects(registry: Registry) -> Iterator[str]:
    """What a versioned bucket and this machine's cache of it keep. Yields notes on what is left."""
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
