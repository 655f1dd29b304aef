"""Topics as companies have them: change events, Schema Registry, `where`, compacted markers and other logins."""

import json
import logging
import random
import struct
from datetime import UTC, datetime

import pytest

from lakemill.errors import LakemillError, UsageError
from lakemill.storage.problems import Depth, Repairs
from lakemill_etl.integrity.rereading import recover
from support.etl import KEEP_ALL, Pipeline, health_checks
from support.kafka import Topic
from support.kafka_companions import Registry, serving
from support.kafka_gateway import compacting_gateway, sasl_gateway
from support.sparkless import sparkless

UNCHANGED = "__debezium_unavailable_value"


@pytest.fixture
def topic():
    with Topic(mock=True) as topic, sparkless():
        yield topic


@pytest.fixture
def pipeline(tmp_path, topic):
    return Pipeline(
        tmp_path, sources=[{"name": "feed", "kafka": topic.settings, "text_field": "body"}], curate=KEEP_ALL
    )


@pytest.fixture
def registry(topic):
    registry = Registry("reader:pass/word-1")
    with serving(registry) as address:
        topic.settings["schema_registry"] = f"http://reader:pass%2Fword-1@{address}"
        yield registry


def ingest(pipeline):
    outputs = pipeline.stage("ingest_stream").outputs
    return outputs["read"], outputs["accepted"], outputs["rejected"], outputs["not_matching"]


def curated(pipeline):
    pipeline.run("curate")
    return {row["key"]: row["text"] for row in pipeline.rows("curated")}


def plain(value):
    return json.dumps(value).encode()


def wrapped(value):
    return plain({"schema": {"type": "struct"}, "payload": value})


def change(operation, number, **columns):
    row = {"id": number, **columns}
    return {"before": row if operation == "d" else None, "after": None if operation == "d" else row, "op": operation}


POSTS = [
    (1, change("c", 1, body="The library lends ladders as well as books.")),
    (2, change("c", 2, body="A post that is deleted, with a tombstone.")),
    (3, change("r", 3, body="A post that is deleted without one.")),
    (4, change("c", 4, body="A long article on hedge laying.")),
    (2, change("d", 2)),
    (2, None),
    (3, change("d", 3)),
    (4, change("u", 4, body=UNCHANGED)),
]
LIVE_POSTS = {"1": "The library lends ladders as well as books.", "4": "A long article on hedge laying."}


def send(topic, events, key=plain, value=plain):
    topic.send([(number % 2, key({"id": number}), event and value(event)) for number, event in events])


def record(name, **fields):
    fields = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": fields}


@pytest.mark.parametrize(("key", "value"), [(wrapped, wrapped), (plain, plain), (lambda _: None, plain)])
def test_change_events_leave_the_rows_that_the_table_has(pipeline, topic, key, value):
    topic.settings["envelope"] = "debezium"
    pipeline.settings["ingest"] = {"max_rejected_share": 0}
    events = [each for each in POSTS if each[1] or key({})]  # a table without a primary key has no tombstones
    send(topic, events, key, value)
    assert ingest(pipeline) == (len(events), len(events), 0, 0)
    assert curated(pipeline) == LIVE_POSTS


def test_change_events_read_without_the_envelope_get_a_message_that_suggests_it(pipeline, topic):
    send(topic, POSTS, value=wrapped)
    with pytest.raises(UsageError, match=r"set kafka\.envelope to debezium"):
        ingest(pipeline)
    pipeline.source["text_field"] = "payload.after.body"
    assert "set kafka.envelope to debezium" in pipeline.stage("ingest_stream").outputs["warnings"][0]
    assert UNCHANGED not in pipeline.column("raw", "text")
    pipeline.source["text_field"], topic.settings["envelope"] = "body", "debezium"
    assert curated(pipeline) == LIVE_POSTS and not pipeline.outcomes["ingest_stream"].outputs["warnings"]


def test_a_random_history_of_a_table_is_followed_in_any_batches_and_after_a_repair(pipeline, topic):
    chance, table = random.Random(1), {}
    topic.settings["envelope"] = "debezium"
    pipeline.source.update(text_field=["title", "body"], metadata=["views"], where="license = 'mit'")

    def next_event(step):
        number = chance.randrange(12)
        row = {"title": chance.choice([None, f"Títle\n\n{step}"]), "body": f"Bödy\n\n{step}", "views": step}
        row["license"] = chance.choice(["mit", "mit", "mit", "gpl"])
        if number in table and chance.random() < 0.15:
            del table[number]
            return number, change("d", number)
        keeps_body = number in table and table[number]["license"] == "mit" and chance.random() < 0.7
        table[number] = row | ({"body": table[number]["body"]} if keeps_body else {})
        return number, change("u", number, **row | ({"body": UNCHANGED} if keeps_body else {}))

    for first in (0, 40, 80):
        send(topic, [next_event(step) for step in range(first, first + 40)])
        read, accepted, rejected, not_matching = ingest(pipeline)
        assert (read, accepted + not_matching, rejected) == (40, 40, 0) and not_matching
        wanted = {str(number): row for number, row in table.items() if row["license"] == "mit"}
        assert curated(pipeline) == {n: "\n\n".join(filter(None, [r["title"], r["body"]])) for n, r in wanted.items()}
        latest = {row["key"]: row["metadata"] for row in pipeline.rows("raw")}
        assert {key: latest[key] for key in wanted} == {key: {"views": row["views"]} for key, row in wanted.items()}

    at_once = Pipeline(pipeline.folder / "at once", sources=[pipeline.source])
    ingest(at_once)
    assert at_once.column("raw", "text") == pipeline.column("raw", "text")
    rows = at_once.rows("raw")
    for file in at_once.folder.rglob("feed.parquet"):
        file.unlink()
    recover("feed", Depth.FULL, Repairs(at_once.home))
    assert at_once.rows("raw") == rows


def test_events_that_cannot_be_applied_are_rejected_and_a_blanked_text_goes(pipeline, topic):
    topic.settings["envelope"] = "debezium"
    send(topic, [(n, change("c", n, body=f"Post {n}")) for n in range(3)])
    send(topic, [(0, change("u", 0, body=None)), (7, change("u", 7, body=UNCHANGED)), (8, {"body": "flattened"})])
    topic.send([(1, None, plain({"op": "t", "source": {"table": "posts"}}))])
    outcome = pipeline.stage("ingest_stream")
    assert outcome.outputs["reasons"] == {"unavailable": 1, "malformed": 1, "not_applied": 1}
    assert "TRUNCATE" in outcome.summary
    assert curated(pipeline) == {"1": "Post 1", "2": "Post 2"}


def test_an_update_that_no_longer_matches_removes_the_earlier_row(pipeline, topic):
    def post(key, body, license):
        return 0, key, plain({"body": body, "license": license})

    pipeline.source.update(where="licence = 'mit'", metadata=["license", "author"])
    topic.send([post(b"a", "A", "mit"), post(b"b", "B", "mit"), post(b"c", "C", "mit"), post(None, "D", "gpl")])
    with pytest.raises(UsageError, match=r'"licence" \(found: body, license\)'):
        ingest(pipeline)
    pipeline.source["where"] = "license = 'mit'"
    assert ingest(pipeline) == (4, 3, 0, 1)
    assert 'a column "author"' in pipeline.outcomes["ingest_stream"].summary
    assert pipeline.column("raw", "metadata")[0] == {"license": "mit", "author": None}
    topic.send([post(b"a", "A", "gpl"), (0, b"e", plain({"body": "E"}))])
    assert ingest(pipeline) == (2, 0, 0, 2)
    assert curated(pipeline) == {"b": "B", "c": "C"}
    del pipeline.source["where"]
    assert set(curated(pipeline).values()) == set("ABCDE")


def test_a_topic_that_is_read_again_for_its_metadata_keeps_the_copy_that_it_saw_first(pipeline, topic):
    topic.settings["client"]["max_poll_records"] = 1
    pipeline.settings["ingest"] = {"commit_megabytes": 0.0001}
    topic.send(
        [(1, b"other", plain({"body": "Other", "by": "Bo"})), (1, b"first", plain({"body": "Same", "by": "Ada"}))]
    )
    before = curated(pipeline)
    topic.send([(0, b"second", plain({"body": "Same", "by": "Cy"})), (1, b"third", plain({"body": "Same"}))])
    ingest(pipeline)
    generations = pipeline.column("raw", "generation")
    pipeline.source["metadata"] = ["by"]
    assert curated(pipeline) == before and pipeline.column("raw", "generation") == generations == [2, 1, 1, 2]


def test_registry_values_in_avro_and_json_are_decoded_with_their_keys(pipeline, topic, registry, caplog):
    caplog.set_level(logging.INFO)
    registry.register(record("Author", name_="string"), subject="Author")
    time = {"type": "long", "logicalType": "timestamp-millis"}
    avro = registry.register(record("Note", body=["null", "string"], by="Author", at=time), references=["Author"])
    avro_key, as_json = registry.register(record("Key", id="long")), registry.register({"type": "object"}, "JSON")
    note = {"body": "In Avro: é", "by": {"name_": "Ada"}, "at": datetime(2024, 5, 1, tzinfo=UTC)}
    topic.send([(0, avro_key({"id": 7}), avro(note | {"body": "Replaced"})), (0, avro_key({"id": 7}), avro(note))])
    topic.send([(1, as_json({"id": "j"}), as_json({"body": "In JSON"})), (1, b"p", plain({"body": "Unframed"}))])
    topic.send([(1, struct.pack(">q", 200), as_json({"body": "Keyed by a binary number"}))])
    topic.send([(1, None, avro(note)[:-3]), (1, None, avro(note) + b"more"), (1, None, b"\0\0\0\0\x63data")])
    pipeline.source["metadata"] = ["by.name_", "at"]
    assert ingest(pipeline) == (8, 5, 3, 0)
    assert sorted(registry.asked) == sorted(set(registry.asked))
    assert "schema 99, which" in pipeline.column("rejects", "detail")[2]
    assert pipeline.column("raw", "metadata")[1] == {"by.name_": "Ada", "at": "2024-05-01T00:00:00+00:00"}
    assert curated(pipeline) == {
        "7": "In Avro: é",
        "j": "In JSON",
        "p": "Unframed",
        "00000000000000c8": "Keyed by a binary number",
    }
    assert "word-1" not in caplog.text + str(pipeline.rows("rejects"))


def test_change_events_in_avro(pipeline, topic, registry):
    topic.settings["envelope"] = "debezium"
    row = record("Value", id="int", body=["null", "string"])
    envelope = record("Envelope", before=["null", row], after=["null", "Value"], op="string")
    send(topic, POSTS, registry.register(record("Key", id="int")), registry.register(envelope))
    assert curated(pipeline) == LIVE_POSTS


def test_a_registry_that_does_not_answer_stops_the_stage_and_rejects_nothing(pipeline, topic, registry):
    note, url = registry.register(record("Note", body="string")), topic.settings["schema_registry"]
    pipeline.settings["ingest"] = {"max_rejected_share": 1}
    topic.send([(0, None, note({"body": "One"}))])
    for is_down, wrong_url, cause in [
        (True, url, 503),
        (False, url + "/x", 404),
        (False, url.replace("-1", "-2"), 401),
    ]:
        registry.is_down, topic.settings["schema_registry"] = is_down, wrong_url
        for attempt in (lambda: ingest(pipeline), health_checks(pipeline.home)["source feed"]):
            with pytest.raises(LakemillError, match=f"Schema Registry at .* {cause}") as error:
                attempt()
            assert "word-" not in str(error.value)
    topic.settings["schema_registry"] = url
    assert ingest(pipeline) == (1, 1, 0, 0)


def test_protobuf_is_refused_by_name(pipeline, topic, registry):
    topic.send([(0, None, registry.register('syntax = "proto3";', "PROTOBUF")("x")[:5] + b"\0\n\x03One")])
    with pytest.raises(UsageError, match="holds Protobuf values"):
        ingest(pipeline)
    assert pipeline.rows("raw") == pipeline.rows("rejects") == []


@pytest.mark.parametrize("value", ["json", "text"])
def test_framed_values_are_never_taken_for_text(pipeline, topic, value):
    topic.settings["value"] = value
    topic.send([(0, None, Registry().register(record("Note", body="string"))({"body": "One"}))])
    with pytest.raises(UsageError, match=r"set kafka\.schema_registry") as error:
        ingest(pipeline)
    assert "kafka.value" not in str(error.value)


def test_control_batches_that_compaction_has_emptied_are_passed(pipeline, topic):
    for body in ("Before", "After", "Last"):
        topic.send_in_transaction(0, plain({"body": body}))
    with compacting_gateway(topic.mock) as topic.settings["bootstrap_servers"]:
        ingest(pipeline)
    assert [(row["position"], row["text"]) for row in pipeline.rows("raw")] == [
        (0, "Before"),
        (2, "After"),
        (4, "Last"),
    ]


def test_oauth_tokens_are_fetched_as_the_config_says(pipeline, topic, tmp_path):
    def provider(path, login, form):
        wanted = ("/token", "mill:right-secret", {"grant_type": ["client_credentials"], "scope": ["kafka"]})
        return (200, {"access_token": "the-token", "expires_in": 600}) if (path, login, form) == wanted else (401, {})

    def accepts(request):
        return request.endswith(b"auth=Bearer the-token\x01logicalCluster=lkc-1\x01\x01")

    topic.send([(0, None, plain({"body": "One"}))])
    with serving(provider) as tokens, sasl_gateway(topic.mock, tmp_path, "OAUTHBEARER", accepts) as (address, pem):
        topic.settings["bootstrap_servers"] = address
        topic.settings["client"].update(ssl_cafile=str(pem), sasl_mechanism="OAUTHBEARER")
        with pytest.raises(UsageError, match=r"give kafka\.oauth a token_url"):
            ingest(pipeline)
        oauth = {"token_url": f"http://{tokens}/token", "client_id": "mill", "client_secret": "wrong-secret"}
        topic.settings["oauth"] = oauth | {"scope": "kafka", "extensions": {"logicalCluster": "lkc-1"}}
        with pytest.raises(LakemillError, match=r"Cannot get a token from .* 401"):
            ingest(pipeline)
        topic.settings["oauth"]["client_secret"] = "right-secret"
        assert ingest(pipeline) == (1, 1, 0, 0)


def test_an_msk_cluster_is_entered_with_a_signature_of_the_aws_credentials(pipeline, topic, tmp_path):
    def accepts(request):
        signed = json.loads(request[request.index(b'{"') :])
        key, _, region, service, _ = signed["x-amz-credential"].split("/")
        return (key, region, service) == ("lakemill-test", "us-east-1", "kafka-cluster")

    topic.send([(0, None, plain({"body": "One"}))])
    with sasl_gateway(topic.mock, tmp_path, "AWS_MSK_IAM", accepts, greeting=b"{}") as (address, pem):
        cluster = "arn:aws:kafka:us-east-1:123456789012:cluster/main/abc-1"
        topic.settings.update(bootstrap_servers=address, msk_cluster=cluster)
        topic.settings["client"]["ssl_cafile"] = str(pem)
        assert ingest(pipeline) == (1, 1, 0, 0)
