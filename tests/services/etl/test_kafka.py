"""Kafka ingestion against a broker that speaks the wire protocol."""

import json
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

from lakemill.errors import LakemillError, UsageError
from lakemill_etl.maintenance import health
from lakemill_etl.maintenance.expiry import expire
from lakemill_etl.streaming import upkeep
from lakemill_etl.tables.store import Tables
from support.curation import prose, spam, write_texts
from support.etl import KEEP_ALL, Pipeline
from support.kafka import Topic
from support.kafka_gateway import describing_gateway, secure_gateway
from support.processes import DOOMED, LAKEMILL, free_port, kill_tree, wait_for


@pytest.fixture
def topic():
    with Topic() as topic:
        yield topic


@pytest.fixture
def pipeline(tmp_path, topic):
    return reading(tmp_path, topic)


def reading(folder, topic):
    sources = [{"name": "feed", "kafka": topic.settings}]
    return Pipeline(folder, sources=sources, ingest={"commit_seconds": 0.1}, curate=KEEP_ALL)


def value(text, **more):
    return json.dumps({"text": text, **more}).encode()


def numbered(start, stop):
    return [(n % 2, None, value(f"message {n}")) for n in range(start, stop)]


def ingest(pipeline, **fields):
    outputs = pipeline.stage("ingest_stream", **fields).outputs
    return outputs["read"], outputs["accepted"], outputs["rejected"]


@contextmanager
def streaming(pipeline, dies_at=None):
    program = [sys.executable, "-c", DOOMED, str(dies_at)] if dies_at else [LAKEMILL]
    with open(pipeline.folder / "stream.log", "ab") as log:
        process = subprocess.Popen([*program, "stream", "-c", pipeline.folder / "lakemill.yaml"], stderr=log)
    try:
        yield process
    finally:
        kill_tree(process) if process.poll() is None else None


def logged(pipeline):
    return (pipeline.folder / "stream.log").read_text()


def test_the_stage_reads_to_the_pinned_offsets_and_mirrors_them(pipeline, topic):
    for index, codec in enumerate(("gzip", "snappy", "lz4", "zstd")):
        topic.send(numbered(50 * index, 50 * index + 50), compression=codec)
    pinned = pipeline.context("ingest_stream").pinned
    topic.send(numbered(200, 210))
    assert ingest(pipeline, pinned=pinned) == (200, 200, 0)
    assert health.lag(pipeline.home) == {"feed": 10}
    assert topic.group_offsets("lakemill.test.feed") == [100, 100]
    assert pipeline.rows("raw")[101]["origin"] == f"{topic.name}/1@1"

    assert ingest(pipeline) == (10, 10, 0)
    content_id = pipeline.outcomes["ingest_stream"].content_id
    assert ingest(pipeline, pinned=pinned) == (0, 0, 0)
    assert pipeline.outcomes["ingest_stream"].idle and pipeline.outcomes["ingest_stream"].content_id == content_id


def test_updates_tombstones_bad_values_gaps_and_a_new_partition(pipeline, topic):
    topic.send([(0, b"a", value("old a")), (0, b"b", value("b")), (1, b"c", value("old c")), (1, None, value("free"))])
    assert pipeline.run("curate").outputs["kept"] == 4

    topic.add_partition()
    topic.send([(0, b"a", value("new a")), (0, b"b", None), (1, b"d", b"not JSON"), (1, None, b"\xff")])
    topic.send([(2, b"c", value("new c"))])
    topic.send_in_transaction(1, value("between markers"))
    topic.send_in_transaction(1, value("before the last marker"))
    pipeline.run("ingest_lake")
    assert ingest(pipeline) == (7, 5, 2)
    assert health.lag(pipeline.home) == {"feed": 0}
    assert pipeline.column("rejects", "reason") == ["malformed", "undecodable"]

    landed = pipeline.outcomes["ingest_stream"]
    topic.send([(0, b"a", value("after this run's ingestion"))])
    ingest(pipeline)
    pipeline.outcomes["ingest_stream"] = landed
    curated = pipeline.stage("curate").outputs
    assert set(pipeline.column("curated", "text")) == {
        "new a",
        "new c",
        "free",
        "between markers",
        "before the last marker",
    }
    assert curated["dropped"] == {"deleted": 1, "replaced": 2, "tombstone": 1}
    assert curated["kafka_offsets"] == {"feed": {"0": 4, "1": 8, "2": 1}}


def test_a_replaced_message_neither_hides_its_near_duplicates_nor_is_judged(pipeline, topic):
    pipeline.settings["curate"] = {}
    page = " ".join(f"word{number}" for number in range(200))
    topic.send([(0, b"a", value(page)), (0, b"b", value("!!!")), (0, b"c", value("???")), (0, b"c", None)])
    topic.send([(0, b"a", value(f"{page} edited")), (1, b"d", value(f"{page} copied")), (0, b"b", value("Mended."))])
    dropped = pipeline.run("curate").outputs["dropped"]
    assert dropped == {"deleted": 1, "near_duplicate": 1, "replaced": 2, "tombstone": 1}
    assert set(pipeline.column("curated", "text")) == {f"{page} edited", "Mended."}


def test_keys_that_only_choose_a_partition_replace_nothing(pipeline, topic):
    topic.settings.update(keyed=False, value="text")
    topic.send([(0, b"a", b"first"), (0, b"a", b"second"), (0, b"a", None)])
    assert pipeline.run("curate").outputs["dropped"] == {"tombstone": 1}
    assert set(pipeline.column("curated", "text")) == {"first", "second"}


def test_each_offset_lands_once_through_kills_and_with_two_consumers(pipeline, topic):
    def send(count):
        nonlocal sent
        topic.send([*numbered(sent, sent + count - 2), (0, None, b"bad"), (1, None, b"bad")])
        sent += count

    sent = 0
    pipeline.settings["ingest"]["commit_megabytes"] = 0.01
    pipeline.save()
    for dies_at in (1, 2, 3):  # before the commit to `raw`, between that and the one to `rejects`, and later
        with streaming(pipeline, dies_at) as process:
            while process.poll() is None:
                send(40)
                time.sleep(0.2)
            assert process.returncode == -signal.SIGKILL, logged(pipeline)

    with ExitStack() as stack:
        first, second, third = (stack.enter_context(streaming(pipeline)) for _ in range(3))
        wait_for(lambda: logged(pipeline).count("connected") == 6, "three consumers")
        for turn in range(24):
            send(40)
            time.sleep(0.1)
            if turn == 8:
                third.kill()
            if turn % 8 == 4:
                expire(pipeline.home, set(), dry_run=False)
        wait_for(lambda: health.lag(pipeline.home) == {"feed": 0}, "the consumers to catch up")
        for process in (first, second):
            process.terminate()
            assert process.wait(60) == 0, logged(pipeline)
    assert ingest(pipeline) == (0, 0, 0)
    assert sorted(pipeline.column("raw", "origin") + pipeline.column("rejects", "origin")) == sorted(
        f"{topic.name}/{partition}@{offset}" for partition in (0, 1) for offset in range(sent // 2)
    )

    undisturbed = reading(pipeline.folder / "undisturbed", topic)
    ingest(undisturbed)
    assert undisturbed.rows("raw") == pipeline.rows("raw")
    assert undisturbed.outcomes["ingest_stream"].content_id == pipeline.outcomes["ingest_stream"].content_id


def test_sigterm_commits_what_was_read(pipeline, topic):
    pipeline.settings["ingest"] = {"commit_seconds": 3600}
    pipeline.save()
    topic.send(numbered(0, 10))
    with streaming(pipeline) as process:
        wait_for(lambda: topic.group_offsets("lakemill.test.feed") == [0, 0], "the stream to begin")
        time.sleep(3)
        assert pipeline.rows("raw") == []
        process.terminate()
        assert process.wait(60) == 0
    assert len(pipeline.rows("raw")) == 10
    outcome = pipeline.stage("ingest_stream")
    assert outcome.idle and outcome.outputs["new_data"]


def test_lost_offsets_are_named_and_passed_only_when_told(pipeline, topic):
    topic.send([(0, None, value(f"read {n}")) for n in range(100)])
    ingest(pipeline)
    topic.send([(0, None, value("lost " * 1500)) for _ in range(50)])
    assert topic.expire(0, below=150) == 150
    for _ in range(2):
        with pytest.raises(UsageError, match=r"offsets 100 to 149 of partition 0.*on_data_loss=continue"):
            ingest(pipeline)
    topic.settings["on_data_loss"] = "continue"
    ingest(pipeline)
    topic.settings["on_data_loss"] = "stop"
    assert ingest(pipeline) == (0, 0, 0)
    assert pipeline.column("raw", "position") == [*range(100), *range(150, topic.watermarks(0)[1])]

    topic.settings["value"] = "text"  # what the broker has forgotten cannot be read again, and stays
    ingest(pipeline)
    assert [text[:6] for text in pipeline.column("raw", "text")[99:]] == ["read 9"] + ['{"text'] * (
        topic.watermarks(0)[1] - 150
    )
    assert pipeline.outcomes["ingest_stream"].details["sources"]["feed"]["accepted"] == len(pipeline.rows("raw"))


@pytest.mark.parametrize("count", [4, 10, 20])
def test_a_recreated_topic_is_reported_whether_it_is_shorter_or_longer(pipeline, topic, count):
    topic.send(numbered(0, 10))
    ingest(pipeline)
    topic.recreate()
    topic.send(numbered(100, 100 + count))
    with pytest.raises(UsageError, match="was recreated"):
        ingest(pipeline)
    topic.settings["on_data_loss"] = "continue"
    assert ingest(pipeline) == (count, count, 0)
    assert len(set(pipeline.column("raw", "origin"))) == 10 + count


def test_a_new_text_field_reads_the_topic_again_and_a_wrong_one_changes_nothing(pipeline, topic):
    topic.send([(0, b"k", value("body", title="Title", id=5))])
    ingest(pipeline)
    pipeline.source["text_field"] = "typo"
    with pytest.raises(UsageError, match="found: text, title, id"):
        ingest(pipeline)
    assert [(row["key"], row["text"]) for row in pipeline.rows("raw")] == [("k", "body")]
    pipeline.source.update(text_field="title", id_field="id")
    ingest(pipeline)
    assert [(row["key"], row["text"]) for row in pipeline.rows("raw")] == [("5", "Title")]


def test_many_small_commits_are_compacted(pipeline, topic, monkeypatch):
    monkeypatch.setattr(upkeep, "_SNAPSHOTS_KEPT", 5)
    topic.settings["client"]["max_poll_records"] = 2
    pipeline.settings["ingest"] = {"commit_megabytes": 0.0001, "max_rejected_share": 0.6}
    topic.send([(0, None, value(f"message {n}" if n % 2 == 0 else "")) for n in range(50)])
    assert ingest(pipeline) == (50, 25, 25)
    tables = Tables(pipeline.home)
    for name, first in (("raw", 0), ("rejects", 1)):
        table = tables.load(name)
        assert table.metadata.last_sequence_number >= 25 and len(table.snapshots()) <= 10
        assert len(tables.parts(table)) <= 10
        assert sorted(table.scan().to_arrow()["position"].to_pylist()) == list(range(first, 50, 2))


@pytest.mark.parametrize("client", [{}, {"api_version": "2.3"}])
def test_an_unreachable_broker_is_an_error_within_the_time_limit(tmp_path, client):
    kafka = {"bootstrap_servers": f"127.0.0.1:{free_port()}", "topic": "t", "timeout_seconds": 1, "client": client}
    with pytest.raises(LakemillError, match=r"Kafka at 127\.0\.0\.1:\d+: no answer within 1 seconds"):
        ingest(Pipeline(tmp_path, sources=[{"name": "feed", "kafka": kafka}]))


def test_a_stream_whose_broker_goes_down_keeps_what_it_read_and_fails(tmp_path):
    with Topic(mock=True) as topic:
        topic.settings["timeout_seconds"] = 5
        pipeline = reading(tmp_path, topic)
        pipeline.save()
        topic.send(numbered(0, 4))
        with streaming(pipeline) as process:
            wait_for(lambda: "committed 4" in logged(pipeline) or not health.lag(pipeline.home)["feed"], "the rows")
            topic.mock.go_down()
            assert process.wait(120) == 1
        assert "no answer within" in logged(pipeline) and "Traceback" not in logged(pipeline)
        assert len(pipeline.rows("raw")) == 4


def test_a_wrong_client_option_is_named(pipeline, topic):
    topic.settings["client"]["security.protocol"] = "SSL"
    with pytest.raises(UsageError, match='Did you mean "security_protocol"'):
        ingest(pipeline)


def test_sasl_over_tls(tmp_path):
    with Topic(mock=True) as topic:
        topic.send(numbered(0, 4))
        with secure_gateway(topic.mock, tmp_path, "reader", "right-password") as (address, certificate):
            topic.settings.update(bootstrap_servers=address, timeout_seconds=5)
            topic.settings["client"].update(
                security_protocol="SASL_SSL",
                ssl_cafile=str(certificate),
                sasl_mechanism="PLAIN",
                sasl_plain_username="reader",
                sasl_plain_password="wrong-password",
            )
            pipeline = reading(tmp_path, topic)
            with pytest.raises(LakemillError, match="security options") as refusal:
                ingest(pipeline)
            assert "wrong-password" not in str(refusal.value)
            topic.settings["client"]["sasl_plain_password"] = "right-password"
            assert ingest(pipeline) == (4, 4, 0)


def summary_after(pipeline, topic, hours_ago, key=b"key"):
    """Ingest a message that has waited so long, and return the stage's summary."""
    topic.send([(0, key, value(f"message {time.time_ns()}"))], hours_ago=hours_ago)
    return pipeline.stage("ingest_stream").summary


def test_a_reader_that_lags_past_a_compacted_topics_delete_retention_is_warned(tmp_path, caplog):
    settings = {"cleanup.policy": "compact,delete", "delete.retention.ms": str(2 * 3600 * 1000)}
    with Topic(1, mock=True) as topic, describing_gateway(topic.mock, topic.name, settings) as address:
        topic.settings["bootstrap_servers"] = address
        pipeline = reading(tmp_path, topic)
        assert "missed" not in summary_after(pipeline, topic, 100)  # a first reading has no rows that could be stale
        assert "missed" not in summary_after(pipeline, topic, 1)
        summary = summary_after(pipeline, topic, 3)
        assert "Deletes may have been missed in partition 0" in summary
        assert "is compacted and keeps a delete for 2 hours" in summary and "delete.retention.ms" in summary
        [warning] = pipeline.outcomes["ingest_stream"].outputs["warnings"]
        assert (warning in summary, caplog.text.count(warning)) == (True, 1)
        assert "missed" not in pipeline.stage("ingest_stream").summary
        settings["cleanup.policy"] = "delete"
        assert "missed" not in summary_after(pipeline, topic, 3)


def test_a_broker_that_keeps_its_settings_to_itself_is_taken_to_have_the_default_retention(tmp_path):
    with Topic(1, mock=True) as topic:
        pipeline = reading(tmp_path, topic)
        summary_after(pipeline, topic, 200)
        assert "missed" not in summary_after(pipeline, topic, 23)
        assert "may be compacted" in summary_after(pipeline, topic, 7 * 24)
        assert "missed" not in summary_after(pipeline, topic, 7 * 24, key=None)  # no compacted topic takes this


def test_the_versions_of_one_key_are_no_boilerplate_but_a_footer_on_many_keys_is(pipeline, topic):
    article, footer = "This paragraph is in every version of one article.", "Sent by Example Ltd. All rights reserved."
    versions = [(0, b"article", value(f"{article}\nIt was edited for time number {n}.")) for n in range(15)]
    topic.send(
        versions + [(1, f"note {n}".encode(), value(f"This is the note number {n}.\n{footer}")) for n in range(10)]
    )
    pipeline.settings["curate"] = KEEP_ALL | {"boilerplate": True}
    pipeline.run("curate")
    notes = {f"This is the note number {n}." for n in range(10)}
    assert set(pipeline.column("curated", "text")) == notes | {f"{article}\nIt was edited for time number 14."}

    # A file of nothing but a tombstone has no line, word or score.
    topic.send([(1, b"note 0", None)])
    examples = {"good": write_texts(pipeline.folder / "good.jsonl", map(prose, range(10)))}
    examples["bad"] = write_texts(pipeline.folder / "bad.jsonl", map(spam, range(10)))
    quality = {kind: str(file) for kind, file in examples.items()} | {"min_score": 0}
    lenient = {"min_sentences": None, "max_short_lines": None}
    pipeline.settings["curate"] |= {"quality": quality, "filters": "fineweb", "fineweb": lenient, "dedup": "near"}
    pipeline.settings["curate"] |= {"redact_pii": True, "languages": ["en"]}
    pipeline.run("curate")
    assert sum(text.endswith(footer) for text in pipeline.column("curated", "text")) == 9
