"""Kafka when things go wrong: kills, lost answers, open transactions, bad records and quotas."""

import base64
import contextlib
import json
import logging
import random
import shutil
import signal
import threading
import time

import pytest
from confluent_kafka.admin import NewPartitions
from live_jobs import written
from servers import eventually

import anabranch as ab
from anabranch import engines, sinks
from anabranch.connectors.kafka import batch, consumer, producer, sink, source
from anabranch.connectors.kafka.encoding import stored_size
from anabranch.connectors.kafka.producer import TransactionalProducer
from anabranch.connectors.kafka.topics import TopicAdmin


def inline(records):
    return ab.stream(records).with_engine("inline")


def live(records, folder, hosts=0):
    return records.with_engine(engines.Live(folder / "state", hosts=hosts))


def read(kafka, topic, **options):
    return ab.read_kafka(topic, brokers=kafka.brokers, **options).with_engine("inline")


def before_first_commit(monkeypatch, action):
    commit = TransactionalProducer.commit

    def act_and_commit(self, patience):
        monkeypatch.setattr(TransactionalProducer, "commit", commit)
        action()
        commit(self, patience)

    monkeypatch.setattr(TransactionalProducer, "commit", act_and_commit)


def without_limits(monkeypatch):
    """As for a user who may not describe the topic's settings."""
    monkeypatch.setattr(TopicAdmin, "limits", lambda *arguments: None)


# Batch jobs

KILLED = """
    import os, sys
    import anabranch as ab
    from anabranch import sinks
    from anabranch.connectors.kafka import batch, producer

    def die(*arguments):
        os.kill(os.getpid(), 9)

    topic, brokers, when = sys.argv[1:]
    if when == "sending":
        batch._SHORTEST, producer.TransactionalProducer.commit = 4, die
    numbers = ab.stream(range(-30_000, 0)).with_engine("inline")
    numbers = numbers.map(lambda n: die() if n == -1 and when == "working" else n)
    numbers.write(sinks.kafka(topic, brokers=brokers))
"""


@pytest.mark.parametrize("when", ["working", "sending"])
def test_the_rerun_of_a_killed_batch_job_is_visible(kafka, scripts, when):
    topic = kafka.topic()
    assert scripts.start(KILLED, topic, kafka.brokers, when).wait(60) == -signal.SIGKILL
    sent = read(kafka, topic, config={"isolation.level": "read_uncommitted"}).count()
    assert sent == (30_000 if when == "sending" else 0)
    inline(range(100)).write(sinks.kafka(topic, brokers=kafka.brokers))
    assert read(kafka, topic).to_list() == list(range(100))


def test_two_batch_jobs_may_write_to_a_topic_at_once(kafka, monkeypatch):
    to = sinks.kafka(topic := kafka.topic(), brokers=kafka.brokers)
    before_first_commit(monkeypatch, lambda: inline([3, 4]).write(to))
    inline([1, 2]).write(to)
    everything = read(kafka, topic, config={"isolation.level": "read_uncommitted"})
    assert read(kafka, topic).to_list() == everything.to_list() == [1, 2, 3, 4]


def test_a_commit_that_times_out_is_asked_about_again(kafka, monkeypatch):
    def pause():
        monkeypatch.setattr(producer, "REQUEST_TIMEOUT", 0.3)
        kafka.freeze()
        threading.Timer(1.5, kafka.process.send_signal, [signal.SIGCONT]).start()

    topic = kafka.topic()
    before_first_commit(monkeypatch, pause)
    inline([1, 2]).write(sinks.kafka(topic, brokers=kafka.brokers))
    assert read(kafka, topic).to_list() == [1, 2]


def test_a_commit_that_gets_no_answer_is_reported_as_unknown(kafka, monkeypatch):
    topic = kafka.topic()
    monkeypatch.setattr(batch, "_PATIENCE", 1)
    before_first_commit(monkeypatch, kafka.freeze)
    try:
        with pytest.raises(ab.WriteError, match="outcome is unknown"):
            inline([1, 2]).write(sinks.kafka(topic, brokers=kafka.brokers))
    finally:
        kafka.process.send_signal(signal.SIGCONT)
    assert read(kafka, topic).to_list() in ([], [1, 2])


def test_a_transaction_that_the_broker_has_aborted_is_sent_again(kafka, monkeypatch):
    topic = kafka.topic()
    monkeypatch.setattr(batch, "_SHORTEST", 2)
    before_first_commit(monkeypatch, read(kafka, topic).count)  # which waits for the abort
    inline([1, 2]).write(sinks.kafka(topic, brokers=kafka.brokers))
    assert read(kafka, topic).to_list() == [1, 2]


def test_a_writer_that_was_slow_and_has_been_replaced_repeats_nothing(kafka, monkeypatch):
    def replace():
        read(kafka, topic).count()  # waits for the abort
        second.append(0, 0, [piece], None)

    topic = kafka.topic()
    monkeypatch.setattr(sink, "_LIVE_TRANSACTION", 2)
    first, second = (sinks.kafka(topic, brokers=kafka.brokers).appender() for _ in range(2))
    piece, _ = first.encode([1], None)
    before_first_commit(monkeypatch, replace)
    first.append(0, 0, [piece], None)
    assert read(kafka, topic).to_list() == [1]


# Reading


def test_an_open_transaction_does_not_shorten_a_bounded_read(kafka, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(source, "_TRANSACTION_NOTICE", 0)
    monkeypatch.setattr(source, "_TRANSACTION_WAIT", 0.5)
    kafka.put(topic := kafka.topic(), [1])
    other = kafka.client("Producer", transactional_id=topic)
    other.init_transactions(60)
    other.begin_transaction()
    kafka.put(topic, [100], producer=other)
    kafka.put(topic, [2])
    with pytest.raises(ab.ReadError, match="from offset 1 on, because a producer's transaction"):
        read(kafka, topic).to_list()
    assert "Waiting up to" in caplog.text
    bounded = live(ab.read_kafka(topic, brokers=kafka.brokers, follow=False), tmp_path)
    with bounded.start(sinks.jsonl(tmp_path / "out")) as job:
        eventually(lambda: "is still open" in (job.status().error or ""), 30)
        other.abort_transaction(30)
        eventually(lambda: job.status().state == "finished", 30)
    assert written(tmp_path / "out") == [1, 2]


@pytest.mark.parametrize("answers", [True, False], ids=["brokers up", "brokers down"])
def test_latest_counts_only_at_the_first_start(kafka, tmp_path, monkeypatch, answers):
    def start(*topics):
        records = ab.read_kafka(topics, brokers=kafka.brokers, start="latest").named("in")
        return records.with_engine(engine).start(sinks.jsonl(tmp_path / "out"))

    def no_answer(*arguments):
        monkeypatch.undo()
        raise ab.UnavailableError

    engine = engines.Live(tmp_path / "state", hosts=0, readers=3)
    kafka.put(topic := kafka.topic(), ["too early"])
    if not answers:
        monkeypatch.setattr(TopicAdmin, "listing", no_answer)
    with start(topic):
        while not answers and not written(tmp_path / "out"):
            kafka.put(topic, ["probe"])
            time.sleep(0.5)
    admin = kafka.client("AdminClient")
    admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    eventually(lambda: len(admin.list_topics().topics[topic].partitions) == 3)
    kafka.put(topic, [0, 1, 2], lambda n: n)
    kafka.put(added := kafka.topic(3), [3, 4, 5], lambda n: n % 3)
    with start(topic, added):
        eventually(lambda: set(written(tmp_path / "out")) >= set(range(6)), 30)
    assert sorted(n for n in written(tmp_path / "out") if n != "probe") == list(range(6))


# Bad records


def key_of(record):
    return 1 / 0 if record["n"] == 2 else record.get("key", "k")


RECORDS = [{"n": n, "value": "good" * 100} for n in range(40)]
del RECORDS[5]["value"]
RECORDS[9]["value"] = {1j}
RECORDS[10]["key"] = "\ud800"
RECORDS[17]["value"] = "x" * 2_000_000
RECORDS[23]["value"] = random.Random(1).randbytes(5000).hex()
RECORDS[24]["value"] = random.Random(2).randbytes(5000).hex()
RECORDS[39]["key"] = None
BAD = [2, 5, 9, 10, 17, 23, 24, 39]


@pytest.mark.parametrize("judge", ["we", "the broker", "the broker, compressed"])
@pytest.mark.parametrize("engine", ["inline", "live"])
def test_every_record_that_cannot_be_written_is_diverted(
    kafka, tmp_path, monkeypatch, engine, judge
):
    if judge == "the broker":
        without_limits(monkeypatch)
    topic = kafka.topic(cleanup_policy="compact", max_message_bytes=3000)
    to = sinks.kafka(
        topic,
        brokers=kafka.brokers,
        key=key_of,
        value=lambda record: [record["n"], record["value"]],
        config={"compression.type": "gzip" if "compressed" in judge else "none"},
        on_error=ab.divert(sinks.jsonl(tmp_path / "bad")),
    )
    (inline(RECORDS) if engine == "inline" else live(ab.stream(RECORDS), tmp_path)).write(to)
    assert [n for n, _ in read(kafka, topic)] == [n for n in range(40) if n not in BAD]
    entries = written(tmp_path / "bad")
    assert len(entries) == len(BAD)
    assert {e["error"] for e in entries} == {"ZeroDivisionError", "KeyError", "BadRecordError"}
    assert sum("too large" in e["message"] for e in entries) == 2


def test_a_large_message_is_written_if_it_compresses_enough(kafka, tmp_path):
    topic, bad = kafka.topic(max_message_bytes=3000), ab.divert(sinks.jsonl(tmp_path / "bad"))
    config = {"compression.type": "gzip"}
    inline(["x" * 9000]).write(
        sinks.kafka(topic, brokers=kafka.brokers, config=config, on_error=bad)
    )
    assert read(kafka, topic).to_list() == ["x" * 9000]


@pytest.mark.parametrize("row", [(None, b"v" * 56), (b"k" * 63, b"v" * 64), (b"", b"v" * 8192)])
def test_a_message_has_the_size_that_the_broker_counts(kafka, row):
    def errors(limit):
        client, found = kafka.client("Producer"), []
        topic = kafka.topic(max_message_bytes=limit)
        client.produce(topic, row[1], row[0], on_delivery=lambda error, _: found.append(error))
        client.flush(30)
        return [error and error.name() for error in found]

    assert errors(stored_size(row)) == [None]
    assert errors(stored_size(row) - 1) == ["MSG_SIZE_TOO_LARGE"]


def test_a_record_that_the_topic_would_refuse_fails_in_its_own_turn(kafka, tmp_path):
    def run(key):
        to = sinks.kafka(topic, brokers=kafka.brokers, key=key)
        live(ab.stream([1, 2]), tmp_path).write(to)

    topic = kafka.topic(cleanup_policy="compact")
    with pytest.raises(ab.WriteError, match="The record 2 .* has no key"):
        run(lambda n: None if n == 2 else n)
    run(str)  # so nothing that the old code encoded is left in the way
    assert kafka.values(topic) == [1, 2]


DIVERTING = """
    import sys
    import anabranch as ab
    from anabranch import engines, sinks
    from anabranch.connectors.kafka.topics import TopicAdmin

    def value(n):
        return [n // (n % 100 != 7), "x" * 5000 * (n % 100 == 50)]

    topic, brokers = sys.argv[1:]
    TopicAdmin.limits = lambda *arguments: None  # so that the broker refuses them
    to = sinks.kafka(
        topic,
        brokers=brokers,
        key=lambda n: None if n % 100 == 80 else n,
        value=value,
        on_error=ab.divert(sinks.jsonl("bad")),
    )
    ab.stream(range(200)).with_engine(engines.Live("state", hosts=0)).write(to)
"""


def test_each_record_is_written_or_diverted_once_across_kills(kafka, scripts):
    def diverted():
        entries = written(scripts.folder / "bad")
        records = [entry["record"] for entry in entries]
        return [r if isinstance(r, int) else json.loads(r["value"])[0] for r in records]

    topic, luck = kafka.topic(2, cleanup_policy="compact", max_message_bytes=3000), random.Random(1)
    for count in (3, 4, 5):
        process = scripts.start(DIVERTING, topic, kafka.brokers)
        eventually(lambda count=count: len(diverted()) >= count, 90)
        time.sleep(luck.random() * 0.5)
        process.kill()
        process.wait()
    assert scripts.start(DIVERTING, topic, kafka.brokers).wait(120) == 0
    bad = [n for n in range(200) if n % 100 in (7, 50, 80)]
    assert sorted(diverted()) == bad
    assert sorted(n for n, _ in read(kafka, topic)) == [n for n in range(200) if n not in bad]


# Tokens and quotas


def unsigned_token(seconds):
    ends = time.time() + seconds
    parts = [json.dumps(part).encode() for part in ({"alg": "none"}, {"sub": "me", "exp": ends})]
    return "".join(
        f"{base64.urlsafe_b64encode(part).decode().rstrip('=')}." for part in parts
    ), ends


def test_every_client_gets_and_renews_its_token(kafka, tmp_path):
    topic, copy, states = kafka.topic(), kafka.topic(), set()
    config = kafka.oauth | {"oauth_cb": lambda _: unsigned_token(10)}  # renewed 2 s early
    inline([0]).write(sinks.kafka(topic, config=config))
    records = ab.read_kafka(topic, config=config)
    assert records.with_engine("inline").to_list() == [0]
    with live(records, tmp_path).start(sinks.kafka(copy, config=config)) as job:
        eventually(lambda: kafka.values(copy) == [0], 30)
        expired = time.time() + 11
        eventually(lambda: states.add(job.status().state) or time.time() > expired, 30)
        kafka.put(topic, [1])
        eventually(lambda: states.add(job.status().state) or kafka.values(copy) == [0, 1], 30)
    assert states == {"running"}


def test_a_live_job_waits_for_a_token_server(kafka, tmp_path):
    def token(_):
        if not (tmp_path / "up").exists():
            raise OSError("no tokens today")
        return unsigned_token(600)

    kafka.put(topic := kafka.topic(), [1])
    records = ab.read_kafka(topic, config=kafka.oauth | {"oauth_cb": token})
    with live(records, tmp_path).start(sinks.jsonl(tmp_path / "out")) as job:
        eventually(lambda: "no tokens today" in (job.status().error or ""), 60)
        assert job.status().state == "waiting"
        (tmp_path / "up").touch()
        eventually(lambda: written(tmp_path / "out") == [1], 60)


def test_a_job_under_a_quota_goes_on_and_repeats_nothing(kafka, tmp_path, monkeypatch):
    """The broker's pauses are longer than our timeouts, and a batch outlasts its first limit."""
    kafka.quota("slow", producer_byte_rate=30_000, consumer_byte_rate=100_000)
    monkeypatch.setattr(sink, "_LIVE_TRANSACTION", 2)
    monkeypatch.setattr(producer, "REQUEST_TIMEOUT", 2)
    monkeypatch.setattr(source, "_DISCOVER_EVERY", 0.1)
    topic, pauses = kafka.topic(), []
    config = {"bootstrap.servers": kafka.brokers, "client.id": "slow", "batch.size": 120_000}
    records = [[n, "x" * 1000] for n in range(300)]
    throttled = config | {"throttle_cb": lambda event: pauses.append(event.throttle_time)}
    appender = sinks.kafka(topic, config=throttled).appender()
    with contextlib.closing(appender):
        appender.append(0, 0, [appender.encode(records, None)[0]], None)
    assert max(pauses) > 2
    copy = live(ab.read_kafka(topic, config=config, follow=False), tmp_path)
    copy.write(sinks.jsonl(tmp_path / "out"))
    assert written(tmp_path / "out") == records

    monkeypatch.setattr(consumer, "_THROTTLE_NOTICE", 1)
    kafka.put(topic, ["x" * 500_000])  # more than the broker will ever send under this quota
    with live(ab.read_kafka(topic, config=config), tmp_path).start(
        sinks.jsonl(tmp_path / "out")
    ) as job:
        eventually(lambda: "consumer_byte_rate" in (job.status().error or ""), 30)


# Brokers that lose data


def test_brokers_that_have_lost_batches_are_noticed(kafka, tmp_path, caplog):
    def append(number):
        piece, _ = appender.encode([number], "loser")
        while True:
            with contextlib.suppress(ab.UnavailableError):
                return appender.append(0, number, [piece], None)

    topic = kafka.topic()
    with contextlib.closing(sinks.kafka(topic, brokers=kafka.brokers).appender()) as appender:
        append(0)
        assert read(kafka, topic).to_list() == [0]
        kafka.freeze()
        shutil.copytree(kafka.folder / "data", tmp_path / "backup")
        kafka.process.send_signal(signal.SIGCONT)
        append(1)
        with kafka.down():
            shutil.rmtree(kafka.folder / "data")
            shutil.move(tmp_path / "backup", kafka.folder / "data")
        with pytest.raises(ab.WriteError, match="lost commits.*\n.*group anabranch-loser"):
            append(2)
        assert read(kafka, topic).to_list() == [0]
        admin = kafka.client("AdminClient")
        admin.delete_consumer_groups(["anabranch-loser"])["anabranch-loser"].result()
        with caplog.at_level(logging.WARNING):
            append(2)
    assert "no record of this writer's 2 earlier batches" in caplog.text
    assert read(kafka, topic).to_list() == [0, 2]
