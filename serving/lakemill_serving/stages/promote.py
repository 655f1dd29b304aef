"""The `promote` stage: put the run's version before the gate, and move the aliases as it says."""

import numpy as np

from lakemill import retraining
from lakemill.artifacts import Curated
from lakemill.erasures import ERASED
from lakemill.hashing import digest
from lakemill.model_records import read_model_record
from lakemill.stage import Outcome, StageContext
from lakemill.tracking.history import History
from lakemill.tracking.registry import CHALLENGER, Registry, Version
from lakemill_serving.gate import Verdict, judge
from lakemill_serving.model_card import model_card

_BASIS_TAG = "lakemill.gate_basis"  # what a refusal rested on: the same basis would give the same verdict


def run(context: StageContext) -> Outcome:
    registry = Registry(context.home)
    while True:
        version = registry.resolve(str(context.upstream["register"].outputs["version"]))
        history = History(registry)
        basis = _basis(context, history.champion)
        champion = registry.resolve(str(history.champion)) if history.champion else None
        if settled := _settled(version, history, basis, _cleanses(version, champion)):
            return _outcome(Verdict(promoted=False, reason=settled), history.champion, idle=True)
        verdict = _verdict(context, registry, version, champion, history)
        # Scoring is slow, so it happens outside the lease: a rollback must never wait for it.
        with History.locked(registry) as current:
            if current.champion != history.champion or current.rolled_back() != history.rolled_back():
                continue
            _publish(context, registry, version, verdict)
            if verdict.promoted:
                current.promote(version.number, f"Gate of run {context.run_id}. {verdict.reason}")
            else:
                registry.set_alias(CHALLENGER, version.number)
                registry.annotate(version.number, {_BASIS_TAG: basis})
            return _outcome(verdict, current.champion, idle=False)


def _basis(context: StageContext, champion: int | None) -> str:
    held_out = context.upstream["curate"].read(Curated).held_out_id
    return digest([champion, held_out, context.config.evaluate.max_megabytes_per_source, context.config.gate.plain()])


def _cleanses(version: Version, champion: Version | None) -> bool:
    return champion is not None and ERASED in champion.tags and ERASED not in version.tags


def _settled(version: Version, history: History, basis: str, cleanses: bool) -> str | None:
    """Why there is nothing to judge, if there is not."""
    number = version.number
    by_hand = f"so only `lakemill models promote {number}` promotes it again."
    if number == history.champion:
        return f"Version {number} is already the champion."
    if number in history.rolled_back():
        return f"Version {number} was rolled back, {by_hand}"
    if cleanses:
        return None
    if history.champion is not None and number in history.succession():
        return f"Version {number} was champion and has been replaced, {by_hand}"
    if version.tags.get(_BASIS_TAG) == basis:
        return version.tags.get("gate.reason", "Refused before.")
    return None


def _verdict(
    context: StageContext, registry: Registry, version: Version, champion: Version | None, history: History
) -> Verdict:
    record = read_model_record(context.home, version.model_id)
    while record is not None:
        if record.parent_version in history.rolled_back():
            return Verdict(
                promoted=False, reason=f"It descends from version {record.parent_version}, which was rolled back."
            )
        record = read_model_record(context.home, record.parent_model_id)
    if champion is None:
        return Verdict(promoted=True, reason="There was no champion to beat.")
    if _cleanses(champion, version):
        return Verdict(promoted=False, reason=f"It has read erased documents, and version {champion.number} has not.")
    verdict = _compare(context, registry, version, champion)
    if _cleanses(version, champion) and not verdict.promoted:
        reason = f"Version {champion.number} has read erased documents, and this one has not. {verdict.reason}"
        return verdict.model_copy(update={"promoted": True, "reason": reason})
    return verdict


def _compare(context: StageContext, registry: Registry, challenger: Version, champion: Version) -> Verdict:
    from lakemill_serving.held_out import held_out_documents
    from lakemill_serving.loading import best_device, load_version
    from lakemill_serving.scoring import Scores, score, source_masks

    documents = held_out_documents(context)
    groups = {f"source {name}": mask for name, mask in source_masks(documents).items()}
    record = read_model_record(context.home, champion.model_id)
    if record is not None:
        ids = np.frombuffer(bytes.fromhex("".join(document.doc_id for document in documents)), retraining.DOC_ID)
        old = np.isin(ids, retraining.doc_ids(context.home, record.tokenized.shards))
        # Documents of `indexed` sources have no sidecar to tell their age by.
        indexed = {source.name for source in context.config.sources if source.indexed}
        curated = np.array([document.source not in indexed for document in documents])
        groups |= {"old data": old, "new data": curated & ~old}

    def scores(version: Version, window: int | None) -> Scores:
        return score(load_version(registry, version, device=best_device()), documents, window)

    # Each model reads with the context that it was trained on.
    ours = scores(challenger, context.config.train.seq_len)
    theirs = scores(champion, record.recipe["train"]["seq_len"] if record else None)
    return judge(ours, theirs, groups, context.config.gate, champion.number)


def _publish(context: StageContext, registry: Registry, version: Version, verdict: Verdict) -> None:
    tags = {"gate.verdict": "promoted" if verdict.promoted else "refused", "gate.reason": verdict.reason}
    if verdict.overall:
        tags |= {
            "gate.against_version": str(verdict.against),
            "gate.bits_per_byte": f"{verdict.overall.challenger:.6f}",
            "gate.champion_bits_per_byte": f"{verdict.overall.champion:.6f}",
            "gate.least_improvement": f"{verdict.least_improvement:.6f}",
        }
    record = read_model_record(context.home, version.model_id)
    card = model_card(context.home, record, verdict) if record else None
    registry.annotate(version.number, tags, card)
    if card and version.mlflow_run_id:
        with registry.connection.client() as client:
            client.log_text(version.mlflow_run_id, card, "model_card.md")
            client.log_dict(version.mlflow_run_id, verdict.model_dump(), "gate.json")


def _outcome(verdict: Verdict, champion: int | None, *, idle: bool) -> Outcome:
    outputs = verdict.model_dump(exclude_none=True) | {"champion": champion}
    word = "" if idle else "Promoted. " if verdict.promoted else "Refused. "
    return Outcome(outputs=outputs, idle=idle, summary=word + verdict.reason)
