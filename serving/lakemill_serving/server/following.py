"""Keeping the served models in step with the registry's aliases. On any failure, what is being served stays."""

import logging
import threading
import time
from collections.abc import Sequence
from functools import partial

from lakemill.config.evaluation import Precision
from lakemill.registry.registry import Registry, Version
from lakemill_serving.loading import load_version
from lakemill_serving.server.metrics import Metrics
from lakemill_serving.server.served import ServedModel, ServedModels, loading_lock

log = logging.getLogger(__name__)

_POLLS_BETWEEN_RETRIES = 15  # loading is costly, so a version that fails is not tried at every poll


class Follower:
    """Polls the registry, and loads the version that each alias has moved to."""

    def __init__(
        self,
        registry: Registry,
        aliases: Sequence[str],
        models: ServedModels,
        metrics: Metrics,
        device: str,
        precision: Precision = "auto",
    ) -> None:
        self._registry, self._aliases = registry, aliases
        self._models, self._metrics = models, metrics
        self._load_version = partial(load_version, registry, device=device, precision=precision)
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._polls = 0
        self._failed_at: dict[int, int] = {}  # by version, the poll at which it last failed to load
        self.problems: dict[str, str] = {}  # what is wrong at present, by subject

    def start(self, seconds: float) -> None:
        self._thread = threading.Thread(target=self._run, args=(seconds,), name="follower", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join(5)  # a registry that hangs must not hold up the exit

    def _run(self, seconds: float) -> None:
        self.poll()
        while not self._stopping.wait(seconds):
            self.poll()

    def poll(self) -> None:
        self._polls += 1
        try:
            versions = {alias: self._registry.by_alias(alias) for alias in self._aliases}
        except Exception as error:
            self._metrics.registry_errors.inc()
            self._warn_once("registry", f"Cannot read the registry, so the served models stay as they are. {error}")
            return
        if self.problems.pop("registry", None):
            log.info("The registry answers again.")
        for alias, version in versions.items():
            if version:
                self._note_mark(version)
            self._follow(alias, version)

    def _note_mark(self, version: Version) -> None:
        """Keep up with a version's erased mark, which can come while the version is being served."""
        marked = self._models.erased
        if version.erased and version.number not in marked:
            log.warning("%s", version.erased_warning)
        self._models.erased = marked | {version.number} if version.erased else marked - {version.number}

    def _follow(self, alias: str, version: Version | None) -> None:
        current = self._models.by_name.get(alias)
        if version is None and alias != self._models.default:
            self._models.put(alias, None)
        elif version is None:
            state = f"{current.label} keeps serving" if current else "The server becomes ready when there is one"
            self._warn_once(alias, f"{self._registry.name} has no {alias}. {state}.")
        elif current and current.version == version.number:
            self.problems.pop(alias, None)
        else:
            began = time.monotonic()
            label = f"{self._registry.name}:{version.number}"
            if served := self._models.find(label) or self._load(alias, version, label):
                self._models.put(alias, served)
                self.problems.pop(alias, None)
                log.info("Serving %s as %s (%.1f s to load).", label, alias, time.monotonic() - began)

    def _load(self, alias: str, version: Version, label: str) -> ServedModel | None:
        if self._polls < self._failed_at.get(version.number, -_POLLS_BETWEEN_RETRIES) + _POLLS_BETWEEN_RETRIES:
            return None
        try:
            with loading_lock:
                served = ServedModel.of(self._load_version(version), label)
        except Exception as error:
            self._failed_at[version.number] = self._polls
            self._metrics.loads.labels("failed").inc()
            current = self._models.by_name.get(alias)
            state = f"{current.label} stays the {alias} here" if current else f"there is no {alias} here"
            cause = str(error).strip().partition("\n")[0]
            self._warn_once(alias, f"{label} does not load, so {state}. {cause}")
            return None
        self._metrics.loads.labels("loaded").inc()
        return served

    def _warn_once(self, subject: str, text: str) -> None:
        if self.problems.get(subject) != text:
            self.problems[subject] = text
            log.warning("%s", text)
