"""`retrain.schedule` in other schedulers' dialects. Each fires exactly when Airflow would, or is refused."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from croniter import croniter

from lakemill.config.operations import ON_NEW_DATA
from lakemill.errors import UsageError

_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")


@dataclass(frozen=True)
class _Fields:
    """The fields of a cron expression, each ["*"] or a sorted list. Sunday is 0, and "l" is a month's last day."""

    minutes: Sequence[Any]
    hours: Sequence[Any]
    days: Sequence[Any]
    months: Sequence[Any]
    weekdays: Sequence[Any]
    nth: list[tuple[int, Any]]  # a weekday, and which one of the month


def eventbridge_cron(schedule: str) -> str:
    """Translate a schedule for EventBridge: six fields, with "?" in one of the two for days, and Sunday as 1."""
    target = "EventBridge"
    fields = _parse(schedule, target)
    if fields.days != ["*"] and fields.weekdays != ["*"]:
        raise _refusal(schedule, target, "it sets both the day of the month and the weekday. Set one of them to *")
    if len(fields.nth) > 1 or ("l" in fields.days and len(fields.days) > 1):
        raise _refusal(schedule, target, "it lists L or # among other days. Keep one day")
    days, weekdays = "?", ",".join(_WEEKDAYS[day] for day in fields.weekdays if day != "*")
    if fields.nth:
        weekday, which = fields.nth[0]
        weekdays = f"{weekday + 1}L" if which == "l" else f"{weekday + 1}#{which}"
    elif not weekdays:
        days, weekdays = "L" if "l" in fields.days else _runs(fields.days), "?"
    expression = f"cron({_runs(fields.minutes)} {_runs(fields.hours)} {days} {_runs(fields.months)} {weekdays} *)"
    if len(expression) > 256:
        raise _refusal(schedule, target, "it would be longer than 256 characters. List fewer times")
    return expression


def kubernetes_cron(schedule: str) -> str:
    fields = _parse(schedule, "A CronJob")
    if fields.nth or "l" in fields.days:
        raise _refusal(schedule, "A CronJob", "it uses L or #. Name days or weekdays")
    return " ".join(map(_runs, (fields.minutes, fields.hours, fields.days, fields.months, fields.weekdays)))


def _parse(schedule: str, target: str) -> _Fields:
    if schedule == ON_NEW_DATA:
        advice = "that follows an Airflow asset. Use a frequent cron expression with retrain.min_new_documents"
        raise _refusal(schedule, target, advice)
    # croniter's expansion would hide these: it draws R at random, and drops the W.
    if re.search(r"(^|[\s,])(r|h|w\d+|(\d+|l)w)\b", schedule, re.I):
        raise _refusal(schedule, target, "it uses R, H or W. Name times and days")
    (minutes, hours, days, months, weekdays), nth = croniter.expand(schedule)
    return _Fields(minutes, hours, days, months, weekdays, [(day, which) for day in nth for which in nth[day]])


def _runs(values: Sequence[Any]) -> str:
    """Write numbers as ranges: 1, 2, 3, 7 as "1-3,7"."""
    if list(values) == ["*"]:
        return "*"
    runs = [[value for _, value in run] for _, run in groupby(enumerate(values), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _refusal(schedule: str, target: str, why: str) -> UsageError:
    return UsageError(f'{target} cannot follow retrain.schedule "{schedule}": {why}.')


def schedule_problems(schedule: str | None, convert: Callable[[str], str]) -> list[str]:
    """Say why a target cannot express the schedule, if it cannot."""
    try:
        if schedule:
            convert(schedule)
    except UsageError as error:
        return [str(error)]
    return []
