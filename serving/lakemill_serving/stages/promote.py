"""The `promote` stage: put the run's version before the gate, and move the aliases as it says."""

from typing import Any

from lakemill.errors import LakemillError
from lakemill.pipeline.stage import Stage, StageContext
from lakemill.registry.connection import RegistryUnreachable
from lakemill.registry.history import ChampionHistory
from lakemill.registry.model_records import read_model_record
from lakemill.registry.registry import CHALLENGER, Registry, Version
from lakemill.storage.artifacts import Curated, Registered
from lakemill.storage.hashing import digest
from lakemill.storage.home import COMPARISON_PAGE
from lakemill.storage.outcome import Outcome
from lakemill_serving.release.model_card import model_card
from lakemill_serving.release.verdict import Verdict
from lakemill_serving.stages.evaluate import held_out_files

_BASIS_TAG = "lakemill.gate_basis"  # what a refusal rested on: the same basis would give the same verdict


class Promote(Stage[None]):
    needs_champion = True
    needs_suites = True

    def run(self, context: StageContext[None]) -> Outcome:
        if context.variant:
            reason = "A variant does not come before the gate."
            return Outcome(outputs={"promoted": False, "reason": reason}, idle=True, summary=reason)
        registry = Registry(context.home)
        while True:
            version = registry.resolve(str(context.result(Registered).version))
            history = ChampionHistory(registry)
            basis = _basis(context, version, history.champion)
            champion = registry.resolve(str(history.champion)) if history.champion else None
            if settled := _settled(version, history, basis, _sheds_erased(version, champion)):
                return _outcome(Verdict(promoted=False, reason=settled), history.champion, idle=True)
            verdict = _verdict(context, registry, version, champion, history)
            # Scoring is slow, so it happens outside the lease: a rollback must never wait for it.
            with ChampionHistory.locked(registry) as current:
                if current.champion != history.champion or current.rolled_back() != history.rolled_back():
                    continue
                _publish(context, registry, version, verdict)
                if verdict.promoted:
                    why = f"Gate of run {context.run_id}. {verdict.reason}"
                    current.promote(version.number, why, allow_erased=context.config.retrain.allow_erased_parent)
                else:
                    registry.set_alias(CHALLENGER, version.number)
                    registry.set_standing(version.number, "Refused by the gate")
                    registry.annotate(version.number, {_BASIS_TAG: basis if verdict.is_final else ""})
                return _outcome(verdict, current.champion, idle=False)

    def outputs_when_skipped(self, context: StageContext[None]) -> dict[str, Any]:
        return {"promoted": False, "champion": context.champion.version if context.champion else None}


def _basis(context: StageContext[None], version: Version, champion: int | None) -> str:
    """Hash all that a verdict depends on, beside the version itself."""
    held_out = context.result(Curated).held_out_id
    basis = [champion, held_out, context.config.evaluate.max_megabytes_per_source, context.config.gate.hashed()]
    basis += [suites] if (suites := context.suites().identity()) else []
    return digest([*basis, "erased", context.config.retrain.allow_erased_parent] if version.erased else basis)


def _sheds_erased(version: Version, champion: Version | None) -> bool:
    """Whether the champion has read erased documents, and the version has not."""
    return champion is not None and champion.erased and not version.erased


def _settled(version: Version, history: ChampionHistory, basis: str, sheds_erased: bool) -> str | None:
    """Say why there is nothing to judge, if there is not."""
    number = version.number
    by_hand = f"so only `lakemill models promote {number}` promotes it again."
    if number == history.champion:
        return f"Version {number} is already the champion."
    if number in history.rolled_back():
        return f"Version {number} was rolled back, {by_hand}"
    if sheds_erased:
        return None
    if history.champion is not None and number in history.succession():
        return f"Version {number} was champion and has been replaced, {by_hand}"
    if version.tags.get(_BASIS_TAG) == basis:
        return version.tags.get("gate.reason", "Refused before.")
    return None


def _verdict(
    context: StageContext[None],
    registry: Registry,
    version: Version,
    champion: Version | None,
    history: ChampionHistory,
) -> Verdict:
    record = read_model_record(context.home, version.model_id)
    while record is not None:
        if record.parent_version in history.rolled_back():
            return Verdict(
                promoted=False, reason=f"It descends from version {record.parent_version}, which was rolled back."
            )
        record = read_model_record(context.home, record.parent_model_id)
    if champion and _sheds_erased(champion, version):
        return Verdict(promoted=False, reason=f"It has read erased documents, and version {champion.number} has not.")
    if version.erased and not context.config.retrain.allow_erased_parent:
        by_hand = f"`lakemill models promote {version.number} --allow-erased`"
        return Verdict(promoted=False, reason=f"It is marked erased, so only {by_hand} makes it the champion.")
    if champion and _sheds_erased(version, champion):
        return _replace_erased(context, registry, version, champion)
    verdict = _compare(context, registry, version, champion)
    if verdict.promoted:
        _check_loads(registry, version)
    if version.erased and verdict.promoted:
        reason = f"{verdict.reason} It is marked erased, which retrain.allow_erased_parent allows."
        return verdict.model_copy(update={"reason": reason})
    return verdict


def _replace_erased(context: StageContext[None], registry: Registry, version: Version, champion: Version) -> Verdict:
    """Promote a clean version over an erased champion, whatever it scores, and even if the champion is damaged."""
    try:
        verdict = _compare(context, registry, version, champion)
    except RegistryUnreachable:
        raise
    except LakemillError as error:
        verdict = Verdict(promoted=False, reason=f"They could not be compared. {error}"[:2000])
    _check_loads(registry, version)
    reason = f"Version {champion.number} has read erased documents, and this one has not. {verdict.reason}"
    return verdict.model_copy(update={"promoted": True, "reason": reason})


def _compare(context: StageContext[None], registry: Registry, version: Version, champion: Version | None) -> Verdict:
    from lakemill_serving.evaluation.contenders import of_base, of_version
    from lakemill_serving.release.gate import compare
    from lakemill_serving.release.page import comparison_page

    home, suites, challenger = context.home, context.suites(), of_version(registry, version)
    rival = of_version(registry, champion) if champion else None
    base = of_base(home, challenger.record) if champion is None or suites.identity() else None
    comparison = compare(home, suites, held_out_files(context), challenger, rival, base)
    page = comparison_page(home, suites, comparison, decides=True)
    return Verdict.of(comparison.judgement, champion.number if champion else None, page)


def _check_loads(registry: Registry, version: Version) -> None:
    """Refuse to ship a version whose files in MLflow are damaged. Its scores came from the cache, and not from them."""
    from lakemill_serving.devices import best_device
    from lakemill_serving.loading import load_version

    load_version(registry, version, device=best_device(), precision=registry.home.config.evaluate.precision)


def _publish(context: StageContext[None], registry: Registry, version: Version, verdict: Verdict) -> None:
    record = read_model_record(context.home, version.model_id)
    card = model_card(context.home, record, context.name_documents, verdict) if record else None
    registry.annotate(version.number, verdict.tags(), card)
    if card and version.mlflow_run_id:
        with registry.connection.client() as client:
            client.log_text(version.mlflow_run_id, card, "model_card.md")
            client.log_dict(version.mlflow_run_id, verdict.model_dump(mode="json"), "gate.json")
            if verdict.page:
                client.log_text(version.mlflow_run_id, verdict.page, COMPARISON_PAGE)


def _outcome(verdict: Verdict, champion: int | None, *, idle: bool) -> Outcome:
    outputs = verdict.outputs() | {"champion": champion}
    word = "" if idle else "Promoted. " if verdict.promoted else "Refused. "
    return Outcome(outputs=outputs, idle=idle, summary=word + verdict.reason)
