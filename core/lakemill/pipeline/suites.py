"""Reading the reference text and the tasks that a config names, once, for every stage that needs them."""

from collections.abc import Iterator
from itertools import islice

from pydantic import TypeAdapter

from lakemill import extras
from lakemill.config.evaluation import Task
from lakemill.config.sources import Source
from lakemill.errors import UsageError
from lakemill.lineage.erasures import Blocklist
from lakemill.pipeline.pins import read_pin
from lakemill.pipeline.results import StoredResults
from lakemill.pipeline.runs import Run
from lakemill.pipeline.task_files import read_questions
from lakemill.providers.loading import load_etl, load_serving
from lakemill.storage.artifacts import Trained
from lakemill.storage.hashing import digest
from lakemill.storage.home import Home
from lakemill.storage.suites import ReferenceDocument, Suites, TaskKind, TaskSuite

SUITES_PIN = "suites"  # lies among the stages' pins
_PIN_FORMAT = TypeAdapter(Suites)
_METRICS: dict[TaskKind, tuple[str, ...]] = {
    "choice": ("acc", "acc_norm"),
    "cloze": ("acc",),
    "answer": ("exact_match",),
}
_FEWEST_WORDS = 8  # decontamination looks for nothing shorter


def has_suites(home: Home) -> bool:
    return bool(home.config.evaluate.reference or home.config.evaluate.tasks)


def pinned_suites(run: Run) -> Suites:
    return read_pin(run, SUITES_PIN, _PIN_FORMAT) if has_suites(run.home) else Suites()


def read_suites(home: Home) -> Suites:
    """Read and check everything under `evaluate.reference` and `evaluate.tasks`."""
    settings = home.config.evaluate
    if settings.tasks:
        extras.require("tasks")
    tasks = [_file_task(home, task) if task.path else load_serving().named_task(task) for task in settings.tasks]
    reference, warnings = [], list(_beyond_decontamination(home, tasks))
    for entry in range(len(settings.reference)):
        documents, left_out = _reference(home, entry)
        reference += documents
        warnings += left_out
    reference_id = digest(sorted([each.entry, each.doc_id] for each in reference)) if reference else None
    return Suites(reference=reference, reference_id=reference_id, tasks=tasks, warnings=warnings)


def current_held_out_files(home: Home) -> list[str]:
    """List the files of the documents that are held out now. Those of `indexed` sources come from the last training."""
    files = load_etl().held_out_files(home)
    if any(source.indexed for source in home.config.sources):
        trainings = (record for run, record in StoredResults(home, Trained.stage).records() if not run.spec.variant)
        for record in islice(trainings, 1):
            files += [uri for uri in record.outcome.read(Trained).held_out_files if home.locate(uri).exists()]
    return files


def _reference(home: Home, entry: int) -> tuple[list[ReferenceDocument], list[str]]:
    """Read one entry's distinct documents, and word a warning about the rows that gave none."""
    settings, key = home.config.evaluate.reference[entry], f"evaluate.reference[{entry}]"
    source = Source(name="reference", path=settings.path, text_field=settings.text_field)
    erased, documents, flaws = Blocklist.read(home, source.name).doc_ids, {}, []
    for row in load_etl().read_documents(home, source):
        if "reason" in row:
            flaws.append(f"{row['origin']}: {row.get('detail')}")
        elif row["doc_id"] in erased:
            flaws.append(f"{row['origin']}: it was erased")
        else:
            documents[row["doc_id"]] = ReferenceDocument.model_validate({**row, "entry": entry})
    if not documents:
        cause = f"has no text that can be read ({flaws[0]})" if flaws else "is no file or folder of text"
        raise UsageError(
            f"{key} is {settings.path}, which {cause}. Correct it; another field is named as "
            "{path: PATH, text_field: FIELD}."
        )
    warning = f"{key} leaves out {len(flaws):,} row(s) or file(s), such as {flaws[0]}." if flaws else None
    return list(documents.values()), [warning] if warning else []


def _file_task(home: Home, task: Task) -> TaskSuite:
    assert task.path
    kind, written = read_questions(task.path, load_etl().read_records(home.locate(task.path)))
    metric, examples = task.metric or _METRICS[kind][0], task.num_fewshot or 0
    if metric not in _METRICS[kind]:
        raise UsageError(f'Task "{task.name}" has no metric "{metric}". Use {" or ".join(_METRICS[kind])}.')
    distinct = len({question.model_dump_json() for question in written})
    if examples >= distinct:
        raise UsageError(
            f'Task "{task.name}" has {distinct:,} different question(s), too few to put {examples:,} others before '
            f"each. Set its num_fewshot to {distinct - 1:,} or less."
        )
    texts = {text for each in written for text in (each.prompt, *each.choices, *each.answers)}
    texts |= {f"{each.prompt} {answer}" for each in written for answer in each.answers}
    questions = [each.model_copy(update={"prompt": each.prompt + task.suffix}) for each in written]
    return TaskSuite(
        name=task.name,
        kind=kind,
        content_id=digest([kind, [each.model_dump() for each in questions], examples, task.limit, metric]),
        questions=questions,
        texts=sorted(texts),
        metric=metric,
        num_fewshot=examples,
        limit=task.limit,
    )


def _beyond_decontamination(home: Home, tasks: list[TaskSuite]) -> Iterator[str]:
    """Say what decontamination cannot keep out of training."""
    fewest = min(_FEWEST_WORDS, home.config.curate.decontaminate_words)
    for task in tasks:
        texts = (f"{each.prompt} {each.answers[0]}" for each in task.questions)
        if short := sum(text.isascii() and len(text.split()) < fewest for text in texts):
            yield (
                f'{short:,} of the {len(task.questions):,} questions of task "{task.name}" have under {fewest} words, '
                "too few for decontamination to keep them out of training."
            )
    if indexed := [source.name for source in home.config.sources if source.indexed and has_suites(home)]:
        yield f"Indexed sources are not curated, so {', '.join(indexed)} may hold reference text or questions."
