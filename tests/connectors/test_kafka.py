"""A real Kafka broker, as a source and as a sink, and with PostgreSQL behind it."""

import enum
import logging
import random
import sys
import time
import traceback

import psutil
import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions
from data_servers import PASSWORD
from live_jobs import holds, written
from manual import blocks
from servers import ROOT, eventually, is_alive, running

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.connectors.kafka import source
from anabranch.examples import cards


def live(kafka, topic, folder, hosts=0, **options):
    records = ab.read_kafka(topic, brokers=kafka.brokers, **options)
    return records.with_engine(engines.Live(folder / "state", hosts=hosts))


def reported(kafka, group, topic):
    consumer = kafka.client("Consumer", group_id=group)
    return consumer.committed([TopicPartition(topic, 0)], 30)[0].offset


def in_transaction(kafka, topic, values, commit):
    producer = kafka.client("Producer", transactional_id=f"test-{topic}")
    producer.init_transactions(60)
    producer.begin_transaction()
    kafka.put(topic, values, producer=producer)
    (producer.commit_transaction if commit else producer.abort_transaction)(30)


def test_a_batch_job_reads_what_is_there_and_writes_it_whole(kafka, monkeypatch):
    monkeypatch.setattr(source, "_RANGE", 7)
    topic, copy = kafka.topic(3), kafka.topic(2)
    kafka.put(topic, range(40), lambda n: n // 20)
    records = ab.read_kafka(topic, brokers=kafka.brokers).with_engine("local")
    assert records.to_list() == list(range(40))
    with pytest.raises(ZeroDivisionError):
        records.map(lambda n: 1 // (39 - n)).write(sinks.kafka(copy, brokers=kafka.brokers))
    records.write(sinks.kafka(copy, brokers=kafka.brokers, key=lambda n: n % 5))
    messages = ab.read_kafka(
        copy, brokers=kafka.brokers, messages=True, key_format="json"
    ).to_list()
    assert sorted((m.value, m.key) for m in messages) == [(n, n % 5) for n in range(40)]
    assert len({(m.key, m.partition) for m in messages}) == 5


def test_a_null_message_stalls_nothing(kafka, tmp_path):
    kafka.put(topic := kafka.topic(), [1, None, 2])
    total = live(kafka, topic, tmp_path, group="nulls").stateful_map(
        bool, lambda n, x: (n + x, None), initial=int, name="sum"
    )
    with total.start() as job:
        eventually(lambda: ab.wait(job.state("sum").get(True)) == 3, 30)
        eventually(lambda: reported(kafka, "nulls", topic) == 3, 30)
    everything = ab.read_kafka(topic, brokers=kafka.brokers, messages=True).with_engine("inline")
    assert [(m.offset, m.value) for m in everything] == [(0, 1), (1, None), (2, 2)]


def test_reading_ends_at_a_transaction_marker(kafka, tmp_path):
    in_transaction(kafka, topic := kafka.topic(), [1, 2], commit=True)
    in_transaction(kafka, topic, [100], commit=False)
    eventually(
        lambda: (
            kafka.client("Consumer", group_id="x").get_watermark_offsets(TopicPartition(topic, 0))
            == (0, 5)
        )
    )
    assert ab.read_kafka(topic, brokers=kafka.brokers).with_engine("inline").collect(c.sum()) == 3
    for _ in range(2):
        live(kafka, topic, tmp_path, follow=False, group="markers").write(
            sinks.jsonl(tmp_path / "out")
        )
    assert written(tmp_path / "out") == [1, 2]
    eventually(lambda: reported(kafka, "markers", topic) == 5)


def test_a_topic_and_its_partitions_may_come_later(kafka, tmp_path):
    with live(kafka, "later", tmp_path, hosts=2, start="latest").start(
        sinks.jsonl(tmp_path / "out")
    ) as job:
        eventually(lambda: "no topic 'later'" in (job.status().error or ""), 30)
        kafka.put(kafka.topic(name="later"), [1])
        admin = kafka.client("AdminClient")
        admin.create_partitions([NewPartitions("later", 3)])["later"].result()
        eventually(lambda: len(admin.list_topics().topics["later"].partitions) == 3)
        kafka.put("later", [2, 3], lambda n: n - 1)
        eventually(lambda: sorted(written(tmp_path / "out")) == [1, 2, 3], 30)
        assert job.status().state == "running"


def test_a_message_that_cannot_be_decoded_pauses_or_is_diverted(kafka, tmp_path):
    kafka.put(topic := kafka.topic(), [1, b"\xff{", 2])
    out, bad = (sinks.jsonl(tmp_path / name) for name in ("out", "bad"))
    with pytest.raises(ab.ReadError, match=f"{topic}, partition 0, offset 1: It cannot be decoded"):
        live(kafka, topic, tmp_path).write(out)
    live(kafka, topic, tmp_path, follow=False, on_error=ab.divert(bad)).write(out)
    assert written(tmp_path / "out") == [1, 2]
    assert [(e["line"], e["record"]) for e in written(tmp_path / "bad")] == [(1, "\\xff{")]


def test_offsets_that_retention_has_deleted_are_not_skipped_in_silence(kafka, tmp_path):
    def run(**options):
        live(kafka, topic, tmp_path, follow=False, **options).write(sinks.jsonl(tmp_path / "out"))

    kafka.put(topic := kafka.topic(), [0])
    run()
    kafka.put(topic, [1, 2])
    admin = kafka.client("AdminClient")
    next(iter(admin.delete_records([TopicPartition(topic, 0, 2)]).values())).result()
    with pytest.raises(ab.ReadError, match="no longer has offset 1"):
        run()
    run(config={"auto.offset.reset": "earliest"})
    assert written(tmp_path / "out") == [0, 2]


def test_what_cannot_be_read_or_written_is_named(kafka):
    letters = ab.stream(["x" * 2_000_000]).with_engine("inline")
    with pytest.raises(ab.ReadError, match="no topic 'absent'"):
        ab.read_kafka("absent", brokers=kafka.brokers).count()
    with pytest.raises(ab.WriteError, match="above message.max.bytes"):
        letters.write(sinks.kafka(kafka.topic(), brokers=kafka.brokers))
    lax = sinks.kafka(kafka.topic(), brokers=kafka.brokers, config={"message.max.bytes": 5_000_000})
    with pytest.raises(ab.WriteError, match="too large"):
        ab.stream("a").concat(letters).concat(ab.stream("b")).write(lax)
    with pytest.raises(ab.WriteError, match="'absent' cannot be written"):
        letters.write(sinks.kafka("absent", brokers=kafka.brokers))
    with pytest.raises(ab.UsageError, match="No such configuration property"):
        ab.read_kafka("a", brokers=kafka.brokers, config={"colour": "red"}).count()


def test_tls_and_sasl_settings_pass_through_and_stay_secret(kafka, tmp_path, caplog, capfd):
    def start(config):
        records = ab.read_kafka(topic, config=config).with_engine(engines.Live(tmp_path, hosts=0))
        return records.start(sinks.kafka(copy, config=config))

    kafka.put(topic := kafka.topic(), [1, 2])
    copy = kafka.topic()
    with caplog.at_level(logging.DEBUG):
        with start(kafka.secure | {"sasl.password": f"not-{PASSWORD}"}) as job:
            said = eventually(lambda: job.status().error, 30)
        with start(kafka.secure):
            eventually(lambda: kafka.values(copy) == [1, 2], 30)
    assert "authentication" in said.lower()
    with pytest.raises(ab.UsageError) as caught:
        ab.read_kafka(topic, brokers=f"tester:{PASSWORD}@{kafka.brokers}")
    shown = said, caplog.text, *capfd.readouterr(), *traceback.format_exception_only(caught.value)
    assert PASSWORD not in "".join(shown)
    assert not holds(tmp_path, PASSWORD)


def test_a_batch_that_was_taken_is_not_written_again_and_an_older_store_is_refused(kafka):
    topic = kafka.topic()
    first, second = (sinks.kafka(topic, brokers=kafka.brokers).appender() for _ in range(2))
    piece, memo = first.encode([1], None)
    first.append(0, 0, [piece], None)
    second.append(0, 0, [piece], None)
    with pytest.raises(ab.UnavailableError):  # it has been fenced
        first.append(0, 1, [first.encode([-1], memo)[0]], None)
    second.append(0, 1, [second.encode([2], memo)[0]], None)
    with pytest.raises(ab.WriteError, match="older copy"):
        first.append(0, 0, [piece], None)
    with pytest.raises(ab.WriteError, match="older copy"):
        first.append(0, 1, [piece], None)
    assert kafka.values(topic) == [1, 2]


def test_a_topic_that_is_made_anew_is_noticed(kafka, tmp_path):
    kafka.put(topic := kafka.topic(), [1])
    live(kafka, topic, tmp_path, follow=False).write(sinks.discard())
    admin = kafka.client("AdminClient")
    admin.delete_topics([topic])[topic].result()
    eventually(lambda: topic not in admin.list_topics().topics)
    kafka.put(kafka.topic(name=topic), [2, 3])
    with pytest.raises(ab.ReadError, match="made anew"):
        live(kafka, topic, tmp_path, follow=False).write(sinks.discard())


COUNTING = """
    import sys
    import anabranch as ab
    from anabranch import engines, sinks

    def step(count, n):
        return count + 1, {"n": n, "count": count + 1}

    topic, copy, brokers, url, table = sys.argv[1:]
    numbers = ab.read_kafka(topic, brokers=brokers).with_engine(engines.Live("state", hosts=2))
    counted = numbers.stateful_map(lambda n: n % 8, step, initial=int)
    job = counted.tee(sinks.postgres(url, table)).start(sinks.kafka(copy, brokers=brokers))
    for line in sys.stdin:
        print(job.status().state, *(host.pid for host in job.cluster.hosts()), flush=True)
"""


def test_nothing_is_lost_or_repeated_across_kills_of_hosts_the_job_and_the_servers(
    kafka, postgres, scripts
):
    topic, copy, table = kafka.topic(4), kafka.topic(2), postgres.table("n int, count int")
    luck, producer, sent = random.Random(1), kafka.client("Producer", enable_idempotence=True), 0

    def feed(times):
        nonlocal sent
        for _ in range(times):
            kafka.put(topic, range(sent, sent := sent + 200), lambda n: n % 4, producer)
            time.sleep(luck.random() * 0.04)

    def ask():
        print(file=process.stdin, flush=True)
        state, *pids = process.stdout.readline().split()
        return state, [psutil.Process(int(pid)) for pid in pids if pid != "None"]

    def rows():
        return postgres.run(f"SELECT n, count FROM {table} ORDER BY n")

    for server in (None, postgres, kafka, None):
        before = len(rows())
        with open(scripts.folder / "log", "a") as log:
            process = scripts.start(
                COUNTING, topic, copy, kafka.brokers, postgres.url, table, stdin=-1, stderr=log
            )
        feed(1)
        eventually(lambda before=before: len(rows()) > before, 60)
        for _ in range(2):
            feed(15)
            luck.choice(ask()[1]).kill()
        feed(15)
        if server is not None:
            with server.down():
                feed(5 * (server is postgres))
                eventually(lambda: ask()[0] == "waiting", 60)
            eventually(lambda: feed(1) or ask()[0] == "running", 90)
        feed(15)
        hosts = ask()[1]
        process.kill()
        eventually(lambda hosts=hosts: not any(map(is_alive, hosts)))

    process = scripts.start(COUNTING, topic, copy, kafka.brokers, postgres.url, table, stdin=-1)
    eventually(lambda: len(rows()) >= sent and len(kafka.values(copy)) >= sent, 120)
    process.terminate()
    assert process.wait(30) == 0
    expected = [(n, n // 8 + 1) for n in range(sent)]
    assert rows() == expected
    assert sorted((row["n"], row["count"]) for row in kafka.values(copy)) == expected
    assert PASSWORD not in (scripts.folder / "log").read_text()
    assert not holds(scripts.folder / "state", PASSWORD)


def test_the_card_rule_from_kafka_to_postgres(kafka, postgres, tmp_path):
    payments = cards.invent(3000)
    ends = [{"id": n, "card": "last", "t": 10_000} for n in range(2)]
    kafka.put(kafka.topic(2, "payments"), payments + ends, lambda payment: payment["id"] % 2)
    postgres.run(cards.TABLE)
    expected = sorted(
        tuple(a.values()) for a in cards.alerts(ab.stream(payments).with_engine("inline"))
    )
    command = [sys.executable, "-m", "anabranch", "example", "cards", "--store", tmp_path / "state"]
    with running(
        [*command, "--brokers", kafka.brokers, "--postgres", postgres.url], tmp_path / "log"
    ):
        eventually(lambda: sorted(postgres.run("SELECT * FROM alerts")) == expected, 60)
    assert expected


def test_the_page_on_connectors(kafka, postgres, scripts):
    kafka.topic(2, "orders")
    postgres.run("CREATE TABLE orders (id int PRIMARY KEY, item text)")
    page, env = (
        ROOT / "docs/kafka.md",
        {"BROKERS": kafka.brokers, "POSTGRES_URL": postgres.url},
    )
    assert scripts.run("\n".join(blocks(page, "python")), env=env) == "".join(blocks(page, "text"))


def test_a_key_that_is_text_is_written_as_that_text():
    currency = enum.Enum("Currency", {"EUR": "eur"}, type=str)
    sink = sinks.kafka("t", brokers="127.0.0.1:1", key=lambda record: currency.EUR)
    assert sink.encoder(None).encode([1]) == [(b"eur", b"1")]
