"""`retrain.schedule` for EventBridge and for a CronJob."""

from datetime import datetime

import pytest
from croniter import croniter
from hypothesis import given
from hypothesis import strategies as st

from lakemill.errors import UsageError
from lakemill.orchestration.schedules import eventbridge_cron, kubernetes_cron


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("0 3 * * 1", "0 3 ? * MON *"),
        ("0 3 * * 0", "0 3 ? * SUN *"),
        ("0 3 * * 7", "0 3 ? * SUN *"),
        ("0 3 * * 5-7", "0 3 ? * SUN,FRI,SAT *"),
        ("*/15 * * * *", "0,15,30,45 * * * ? *"),
        ("30 8-10 1,15 jan-mar *", "30 8-10 1,15 1-3 ? *"),
        ("0 0 L * *", "0 0 L * ? *"),
        ("0 0 * * 1#2", "0 0 ? * 2#2 *"),
        ("0 0 * * L5", "0 0 ? * 6L *"),
        ("0 0 * * 0-6", "0 0 * * ? *"),
        ("@weekly", "0 0 ? * SUN *"),
        ("@monthly", "0 0 1 * ? *"),
    ],
)
def test_eventbridge_has_six_fields_and_counts_sunday_as_one(schedule, expected):
    assert eventbridge_cron(schedule) == f"cron({expected})"


@pytest.mark.parametrize("schedule", ["0 3 1 * 1", "0 0 1,L * *", "0 0 * * 1#1,5#2", "0 0 15W * *", "R 3 * * *"])
def test_what_eventbridge_cannot_express_is_refused(schedule):
    with pytest.raises(UsageError, match=r"EventBridge cannot follow retrain\.schedule"):
        eventbridge_cron(schedule)


def field(low, high):
    number = st.integers(low, high)
    span = st.lists(number, min_size=2, max_size=2, unique=True).map(lambda ends: f"{min(ends)}-{max(ends)}")
    part = st.one_of(
        number.map(str), span, st.tuples(span | st.just("*"), st.integers(2, 5)).map("{0[0]}/{0[1]}".format)
    )
    return st.just("*") | st.lists(part, min_size=1, max_size=2).map(",".join)


def firings(schedule):
    times = croniter(schedule, datetime(2027, 12, 30))
    return [times.get_next() for _ in range(40)]


@given(field(0, 59), st.sampled_from(["0", "23", "*/12"]), field(1, 28), field(1, 12), field(0, 7))
def test_a_converted_schedule_fires_when_airflow_would(minutes, hours, days, months, weekdays):
    both = f"{minutes} {hours} {days} {months} {weekdays}"
    assert firings(kubernetes_cron(both)) == firings(both)
    for schedule in (f"{minutes} {hours} {days} {months} *", f"{minutes} {hours} * {months} {weekdays}"):
        *fields, year = eventbridge_cron(schedule)[5:-1].split()
        assert year == "*" and fields.count("?") == 1
        assert firings(" ".join(fields).replace("?", "*")) == firings(schedule)
