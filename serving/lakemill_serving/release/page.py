"""The comparison page: one HTML file that runs no script and loads nothing. Every value in it is escaped."""

from lakemill.storage.home import Home
from lakemill.storage.suites import Suites
from lakemill_serving.evaluation.scores import TaskScores
from lakemill_serving.release import changes
from lakemill_serving.release.gate import Comparison
from lakemill_serving.release.trends import trends
from lakemill_serving.templating import page_environment


def comparison_page(home: Home, suites: Suites, comparison: Comparison, *, decides: bool) -> str:
    material, a, b = comparison.material, comparison.rival, comparison.challenger
    passages, questions = [], []
    if a and a.held_out and b.held_out:
        passages.append(changes.in_text("Held-out text", material.held_out.documents, a.held_out, b.held_out))
    if a and a.reference and b.reference:
        passages.append(changes.in_text("Reference text", material.reference, a.reference, b.reference))
    for suite in material.tasks:
        before, after = a and a.tasks[suite.name], b.tasks[suite.name]
        if isinstance(before, TaskScores) and isinstance(after, TaskScores):
            questions.append(changes.in_task(suite, before, after))
    template = page_environment(__package__).get_template("comparison.html")
    return template.render(
        pipeline=home.config.name,
        confidence=home.config.gate.confidence,
        judgement=comparison.judgement,
        a=a.contender.name if a else None,
        b=b.contender.name,
        trends=trends(home, suites, comparison, decides=decides),
        passages=passages,
        questions=questions,
        prompts=material.prompts,
        writers=[each for each in (comparison.base, a, b) if each],
    )
