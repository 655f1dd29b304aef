"""A tokenizer's files. Every model that was trained with it has a copy."""

from collections.abc import Iterator
from functools import partial

from lakemill.pipeline.results import StoredResults
from lakemill.registry.model_records import all_model_records, records_in_use
from lakemill.registry.registry import WEIGHTS, Registry
from lakemill.registry.version_files import model_folder
from lakemill.storage import Location
from lakemill.storage.artifacts import FittedTokenizer
from lakemill.storage.problems import Depth, Problem, Repairs, Survey, copy_file

_FILES = ("tokenizer.json", "tokenizer_config.json")


def problems(stored: StoredResults, survey: Survey) -> Iterator[Problem]:
    used = {manifest.outcome.read(FittedTokenizer).tokenizer for _, manifest in stored.manifests()}
    used |= {record.tokenized.tokenizer for record in records_in_use(stored.home)}
    for tokenizer in sorted(used):
        for file in (stored.home.locate(tokenizer.rpartition("/")[0]) / name for name in _FILES):
            if flaw := survey.flaw(file.uri):
                outlook = "copies it from a model, or else has the next run make a tokenizer"
                yield Problem(f"{file} is {flaw}.", outlook, partial(_mend, stored, tokenizer, file))


def _mend(stored: StoredResults, tokenizer: str, file: Location, repairs: Repairs) -> None:
    home, survey = repairs.home, Survey(repairs.home, Depth.FULL)
    models = {each.model_id: each for each in all_model_records(home) if each.tokenized.tokenizer == tokenizer}
    folders = [home.locate(record.trained.export) for record in models.values()]
    registered = (model_folder(home, each) for each in Registry(home).versions() if each.model_id in models)
    for spare in (folder / file.name for folder in [*folders, *(each / WEIGHTS for each in registered if each)]):
        if spare.exists() and not survey.flaw(spare.uri):
            copy_file(spare, file)
            return
    for published, manifest in stored.manifests():
        if manifest.outcome.read(FittedTokenizer).tokenizer == tokenizer:
            published.delete()
    repairs.note_lost(f"{file}. The next run makes a tokenizer, which may differ from it.", written_off=file.uri)
    repairs.set_aside(file)
