"""Avro with a real schema registry, headers, and starting at a time."""

import datetime
import io
import json
import pickle
import uuid
from dataclasses import dataclass
from decimal import Decimal

import avro.io
import avro.schema
import pytest
from live_jobs import written
from registry import Registry
from servers import ROOT, free_ports, patiently

import anabranch as ab
from anabranch import engines, sinks, sources

pytestmark = pytest.mark.usefixtures("inline")
NOON = datetime.datetime(2026, 1, 2, 12, tzinfo=datetime.UTC)
ITEM = {"type": "record", "name": "Item", "fields": [{"name": "id", "type": "int"}]}


@pytest.fixture(scope="module")
def registry():
    with Registry() as server:
        yield server


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_field(schema, **field):
    return schema | {"fields": [*schema["fields"], field]}


def register(registry, subject, schema, **more):
    return registry.ask(f"subjects/{subject}/versions", {"schema": json.dumps(schema), **more})[
        "id"
    ]


def framed(id, schema, record):
    """By Apache's own library, which anabranch does not use."""
    writer = avro.io.DatumWriter(avro.schema.parse(json.dumps(schema)))
    writer.write(record, avro.io.BinaryEncoder(data := io.BytesIO()))
    return b"\0" + id.to_bytes(4) + data.getvalue()


def unframed(registry, data):
    schema = avro.schema.parse(registry.ask(f"schemas/ids/{int.from_bytes(data[1:5])}")["schema"])
    return avro.io.DatumReader(schema).read(avro.io.BinaryDecoder(io.BytesIO(data[5:])))


def live():
    return engines.Live("state", hosts=0)


@dataclass
class Line:
    count: int


@dataclass
class Order:
    id: int
    price: Decimal
    at: datetime.datetime
    token: uuid.UUID
    lines: list[Line]
    note: str | None = None


@pytest.mark.parametrize("how", ["batch", "live"])
def test_a_class_gives_the_schema_and_others_can_read_it(kafka, registry, how):
    topic, order = kafka.topic(), Order(1, Decimal("19.99"), NOON, uuid.UUID(int=1), [Line(2)])
    common = {
        "brokers": kafka.brokers,
        "registry": registry.url,
        "format": "avro",
        "key_format": "avro",
    }
    stream = ab.stream([order]).with_engine(live() if how == "live" else "inline")
    stream.write(sinks.kafka(topic, key=lambda order: order.id, key_schema="long", **common))
    (message,) = kafka.messages(topic)
    value = unframed(registry, message.value())
    assert (value["price"], value["at"], value["lines"]) == (order.price, NOON, [{"count": 2}])
    assert unframed(registry, message.key()) == 1
    assert {f"{topic}-key", f"{topic}-value"} <= set(registry.ask("subjects"))
    (found,) = ab.read_kafka(topic, messages=True, into=Order, **common).with_engine("local")
    assert (found.key, found.value) == (1, order)


def test_each_message_is_read_with_its_own_schema_and_bad_ones_are_diverted(kafka, registry):
    topic, wider = kafka.topic(), with_field(ITEM, name="more", type="string", default="")
    first, second = (register(registry, f"{topic}-value", schema) for schema in (ITEM, wider))
    box = {"type": "record", "name": "Box", "fields": [{"name": "item", "type": "Item"}]}
    references = [{"name": "Item", "subject": f"{topic}-value", "version": 1}]
    third = register(registry, f"{topic}-box", box, references=references)
    whole_box = box | {"fields": [{"name": "item", "type": ITEM}]}
    good = framed(first, ITEM, {"id": 1})
    bad = [b"{}", b"\0\0\1\0\0\2", good[:5], good + b"\2"]
    later = [
        framed(second, wider, {"id": 2, "more": "x"}),
        framed(third, whole_box, {"item": {"id": 3}}),
    ]
    kafka.put(topic, [good, *bad, *later])
    options = {"brokers": kafka.brokers, "registry": registry.url, "format": "avro"}
    stream = ab.read_kafka(topic, on_error=ab.divert(sinks.jsonl("bad.jsonl")), **options)
    assert stream.to_list() == [{"id": 1}, {"id": 2, "more": "x"}, {"item": {"id": 3}}]
    assert [entry["line"] for entry in written("bad.jsonl")] == [1, 2, 3, 4]


def test_a_record_or_a_schema_that_does_not_fit_is_refused(kafka, registry):
    topic = kafka.topic()
    options = {"brokers": kafka.brokers, "registry": registry.url, "format": "avro"}
    bad = {
        "Item.id": {"id": "a"},
        "Item.id cannot be 2147483648": {"id": 2**31},
        "extra": {"id": 1, "extra": 2},
    }
    for message, record in bad.items():
        with pytest.raises(ab.BadRecordError, match=message):
            ab.stream([record]).write(sinks.kafka(topic, schema=ITEM, **options))
    with pytest.raises(ab.BadRecordError, match="pass schema="):
        ab.stream([{"id": 1}]).write(sinks.kafka(topic, **options))
    with pytest.raises(ab.UsageError, match="not a valid Avro schema"):
        sinks.kafka(topic, schema={"type": "nonsense"}, **options)
    registry.ask(f"config/{topic}-value", {"compatibility": "BACKWARD"}, "PUT")
    broken = with_field(ITEM, name="needed", type="int")
    with pytest.raises(ab.WriteError, match="cannot be used"):
        ab.stream([]).with_engine(live()).start(sinks.kafka(topic, schema=broken, **options))
    assert kafka.messages(topic) == []


@pytest.mark.parametrize(
    ("schema", "kept", "rounded"),
    [
        ({"type": "long", "logicalType": "timestamp-millis"}, NOON, NOON.replace(microsecond=1)),
        ({"type": "long", "logicalType": "timestamp-micros"}, 5, NOON.replace(tzinfo=None)),
        (
            {"type": "long", "logicalType": "local-timestamp-micros"},
            NOON.replace(tzinfo=None),
            NOON,
        ),
        ({"type": "int", "logicalType": "date"}, NOON.date(), NOON),
        ({"type": "array", "items": "double"}, [2], [2**53 + 1]),
    ],
)
def test_a_value_that_avro_would_change_is_refused(kafka, registry, schema, kept, rounded):
    options = {
        "brokers": kafka.brokers,
        "registry": registry.url,
        "format": "avro",
        "schema": schema,
    }
    ab.stream([kept]).write(sink := sinks.kafka(kafka.topic(), **options))
    with pytest.raises(ab.BadRecordError, match="would change"):
        ab.stream([rounded]).write(sink)


@pytest.mark.parametrize("wrong", ["port", "path"])
def test_a_job_waits_for_the_registry_and_diverts_nothing(kafka, registry, wrong):
    topic, copy = kafka.topic(), kafka.topic()
    kafka.put(topic, [framed(register(registry, f"{topic}-value", ITEM), ITEM, {"id": 1})])
    down = f"127.0.0.1:{free_ports(1)[0]}" if wrong == "port" else f"127.0.0.1:{registry.port}/x"

    def start(reading, writing):
        options = {
            "brokers": kafka.brokers,
            "format": "avro",
            "on_error": ab.divert(sinks.jsonl("bad")),
        }
        stream = ab.read_kafka(topic, registry=reading, **options).with_engine(live())
        return stream.start(sinks.kafka(copy, registry=writing, schema=ITEM, **options))

    for urls in ([f"http://me:hunter2@{down}", registry.url], [registry.url, f"http://{down}"]):
        with start(*urls) as job:
            patiently(lambda: "schema registry" in (job.status().error or ""))
            assert job.status().state == "waiting" and "hunter2" not in str(job.status())
    with start(registry.url, registry.url):
        (message,) = patiently(lambda: kafka.messages(copy))
    assert unframed(registry, message.value()) == {"id": 1} and written("bad") == []


@pytest.mark.parametrize("how", ["batch", "live"])
def test_headers_go_out_and_come_in(kafka, how):
    topic = kafka.topic()
    given = [{"a": "é", "b": b"\xff", "c": None}, [("a", "1"), ("a", "2")], None, {"a": 1}]
    stream = ab.stream(range(4)).with_engine(live() if how == "live" else "inline")
    on_error = ab.divert(sinks.jsonl("bad"))
    stream.write(
        sinks.kafka(topic, brokers=kafka.brokers, headers=given.__getitem__, on_error=on_error)
    )
    assert [m.headers for m in ab.read_kafka(topic, brokers=kafka.brokers, messages=True)] == [
        [("a", "é".encode()), ("b", b"\xff"), ("c", None)],
        [("a", b"1"), ("a", b"2")],
        [],
    ]
    assert [entry["record"] for entry in written("bad")] == [3]


def test_starting_at_a_time(kafka):
    topic, producer = kafka.topic(2, retention_ms=-1), kafka.client("Producer")
    for partition, second in [(0, -1), (0, 0), (0, 1), (1, -2)]:
        at = int(NOON.timestamp() + second) * 1000
        producer.produce(topic, json.dumps(second), partition=partition, timestamp=at)
    producer.flush(10)

    def read(start, **options):
        return ab.read_kafka(topic, brokers=kafka.brokers, start=start, **options)

    assert read(NOON).to_list() == [0, 1] and read(NOON.timestamp() + 0.5).to_list() == [1]
    read(NOON, follow=False).with_engine(live()).write(sinks.jsonl("out.jsonl"))
    kafka.put(topic, [7], partition=1)
    read(0, follow=False).with_engine(live()).write(sinks.jsonl("out.jsonl"))
    assert written("out.jsonl") == [0, 1, 7]  # a job that has offsets keeps them
    for wrong in (NOON.replace(tzinfo=None), "yesterday", NOON.timestamp() * 1000):
        with pytest.raises(ab.UsageError, match="start must be"):
            read(wrong)


def test_a_sink_and_a_source_that_format_1_pickled_still_work(kafka):
    pickled = (ROOT / "tests/released/format-1/kafka.hex").read_text()
    sink, source = pickle.loads(bytes.fromhex(pickled))
    sink.topic, sink.settings = (
        (topic := kafka.topic()),
        sinks.kafka("a", brokers=kafka.brokers).settings,
    )
    source.topics, source.settings = [topic], sources.kafka("a", brokers=kafka.brokers).settings
    ab.stream([1, 2]).write(sink)
    assert sorted(ab.read(source).to_list()) == [1, 2]
