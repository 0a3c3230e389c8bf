"""Feed a pipeline, interrupt it, and check its outputs. Scripts include what they use of this.

Everything is in the working folder. An input is a folder with a file for each partition, and an
output is a JSON Lines file or folder. One whose name ends in a table format is such a table, with
each record as text.
"""

import json
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import anabranch as ab
from anabranch import engines, sinks
from anabranch.testing import Collected, Simulator
from pipelines.functions import key, number, show


class WrongOutputError(AssertionError):
    pass


class NoProgressError(AssertionError):
    pass


class PausedError(AssertionError):
    pass


def feed(name, partitions):
    Path(name).mkdir(exist_ok=True)
    for index, records in enumerate(partitions):
        with open(f"{name}/{index}.jsonl", "a") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
        if name.endswith(("delta", "iceberg")):
            add_to_table(name, records)


def iceberg_catalog():
    return {
        "uri": f"sqlite:///{os.path.abspath('catalog.db')}",
        "warehouse": os.path.abspath("lake"),
    }


def add_to_table(name, records):
    import pyarrow as pa

    rows = pa.table({"text": pa.array(map(json.dumps, records), pa.string())})
    if name.endswith("delta"):
        import deltalake

        deltalake.write_deltalake(f"{name}.table", rows, mode="append")
        return
    from pyiceberg.catalog import load_catalog

    (catalog := load_catalog("default", **iceberg_catalog())).create_namespace_if_not_exists("all")
    catalog.create_table_if_not_exists(f"all.{name}", rows.schema).append(rows)


def texts_in_table(name):
    """Read it with the format's own library."""
    if name.endswith("parquet"):
        import pyarrow.parquet as pq

        tables = (pq.ParquetFile(file).read() for file in Path(name).rglob("part-*.parquet"))
        return [text for table in tables if len(table) for text in table["text"].to_pylist()]
    if name.endswith("delta"):
        import deltalake

        if not deltalake.DeltaTable.is_deltatable(name):
            return []
        return deltalake.DeltaTable(name).scan(["text"]).read_all()["text"].to_pylist()
    from pyiceberg.catalog import load_catalog

    catalog = load_catalog("default", **iceberg_catalog())
    if not catalog.table_exists(f"all.{name}"):
        return []
    return catalog.load_table(f"all.{name}").scan().to_arrow()["text"].to_pylist()


def row_schema():
    import pyarrow as pa

    return pa.schema({"text": pa.string(), "part": pa.string()})


def as_row(record):
    return {"text": show(record), "part": part_of(record)}


def part_of(record):
    return ["a/b", "..", None][len(show(record)) % 3]


def of_row(row):
    return tuple(json.loads(row["text"] if isinstance(row, dict) else row.text))


class TextRow(NamedTuple):
    text: str


def lines(path):
    """Give the whole lines of a file or a folder, which may be growing or absent."""
    path = Path(path)
    files = sorted(path.rglob("[!._]*.jsonl")) if path.is_dir() else [path] * path.exists()
    return [json.loads(line) for file in files for line in file.read_bytes().split(b"\n")[:-1]]


def items(name):
    return [tuple(record) for record in lines(name)]


def appender(path):
    path = os.path.abspath(path)

    def append(record):
        with open(path, "a") as file:
            file.write(show(record) + "\n")

    return append


class Polled(ab.PolledSource):
    def __init__(self, name, follow):
        self.folder = os.path.abspath(name)
        self.endless = None if follow else False

    def partitions(self):
        return sorted(os.listdir(self.folder))

    def poll(self, partition, position):
        records = items(f"{self.folder}/{partition}")[position or 0 :][:5]
        return records, (position or 0) + len(records)


def refuse(records, divisor):
    for record in records:
        if number(record) % divisor == 0:
            raise ab.BadRecordError(show(record))


class PickyWriter(ab.Writer):
    def __init__(self, inner):
        self.inner = inner

    def write(self, records):
        refuse(records, 3)
        self.inner.write(records)

    def close(self):
        return self.inner.close()

    def abandon(self):
        self.inner.abandon()


class PickyAppender(ab.Appender):
    """It refuses half of the bad records in their turn, and the others as a server would."""

    def __init__(self, inner):
        self.inner, self.single, self.destination = inner, inner.single, inner.destination

    def start(self, first):
        self.inner.start(first)

    def encode(self, records, memo):
        refuse(records, 6)
        return self.inner.encode(records, memo)

    def split(self, piece):
        return [(line, json.loads(line)) for line in piece.splitlines(keepends=True)]

    def append(self, writer, number, pieces, position):
        refuse(map(json.loads, b"".join(pieces).splitlines()), 3)
        return self.inner.append(writer, number, pieces, position)


class PickySink(sinks.jsonl):
    def writer(self, ticket):
        return PickyWriter(super().writer(ticket))

    def appender(self):
        return PickyAppender(super().appender())


def written(name):
    if name.endswith(("parquet", "delta", "iceberg")):
        return list(map(json.loads, texts_in_table(name)))
    records = lines(name)
    if name.startswith("diverted"):
        return [json.loads(entry["message"]) for entry in records]
    return records


def missing(wanted, found):
    return sorted((Counter(map(show, wanted)) - Counter(map(show, found))).elements())


def check_so_far(name, found, order, expected):
    """Nothing may be wrong, repeated or out of order, though some may have yet to come."""
    if extra := missing(found, expected):
        absent = missing(expected, found)
        raise WrongOutputError(f"{name} has wrong or repeated records: {extra}\nNot seen: {absent}")
    group = {"all": lambda record: "", "key": key}.get(order)
    for which in set(map(group, found)) if group else ():
        got, wanted = ([show(r) for r in side if group(r) == which] for side in (found, expected))
        if got != wanted[: len(got)]:
            raise WrongOutputError(f"{name} is out of order, or has a gap: {got}\nWanted: {wanted}")


def check_all(expected, **results):
    for name, (order, records) in expected.items():
        found = results[name] if name in results else written(name)
        check_so_far(name, found, order, records)
        if absent := missing(records, found):
            raise WrongOutputError(f"{name} lacks records at the end: {absent}")


class LiveRun:
    """One job through all its starts. `expected` has each output's order and final records."""

    def __init__(self, expected, hosts, readers, memory):
        self.expected, self.hosts, self.readers, self.memory = expected, hosts, readers, memory
        self.collected, self.job = Collected(), None

    def start(self, pipeline, follow):
        self.job = pipeline(self, follow)

    def try_start(self, pipeline):
        """An edit may be refused. If it is taken, the results must stay right."""
        try:
            self.start(pipeline, follow=True)
        except ab.UsageError:
            return
        self.advance(0.5)
        self.stop()

    def stop(self):
        self.job.stop(self.patience)

    def rescale(self, seed):
        """Mostly without waiting for the end, so that what comes next meets a move."""
        luck, nodes = random.Random(seed), self.job.status().nodes
        names = [name for name, node in nodes.items() if node.workers]
        self.advance(luck.choice((0, 0.01, 0.1)))
        for name in luck.sample(names, len(names)):
            try:
                seconds = luck.choice((0.005, 0.03, 0.2, 5))
                self.job.rescale(name, workers=luck.randint(1, 4), timeout=seconds)
            except ab.UsageError as error:
                if "runs under" in str(error) or "one file" in str(error):
                    continue
                raise
            except ab.TimedOutError as error:
                if type(error) is ab.StuckError:
                    raise
            return

    def expect(self, due):
        """Wait for these records while the input stays open. No others may come yet."""
        for waited in range(int(self.patience / self.pause)):
            self.check()
            for name in self.expected:
                if early := missing(self.output(name), due.get(name, [])):
                    raise WrongOutputError(f"{name} has records that are not due yet: {early}")
            absent = {name: missing(records, self.output(name)) for name, records in due.items()}
            if not any(absent.values()):
                return
            if waited % 8 == 7:
                self.grow_impatient(waited * self.pause)
            self.advance(self.pause)
        raise NoProgressError(f"These are due, and have not come: {absent}\n{self.job.status()}")

    def grow_impatient(self, waited):
        if (status := self.job.status()).state == "paused":
            raise PausedError(f"The job has paused: {status.error}")

    def finish(self):
        self.job.wait(self.patience)

    def check(self):
        for name, (order, records) in self.expected.items():
            check_so_far(name, self.output(name), order, records)

    def check_all(self):
        check_all(self.expected, **{name: self.output(name) for name in self.expected})

    def output(self, name):
        return self.collected.records if name == "collected" else written(name)

    def __enter__(self):
        return self


class Simulated(LiveRun):
    patience, patience_with_faults, pause = 60, 600, 0.25

    def __init__(self, expected, hosts, readers, memory, seed, faults, shares=False):
        """With `shares`, results have parts in common, which a later step's state then shares."""
        super().__init__(expected, hosts, readers, memory)
        slow_checks = seed % 10 == 9 and not shares
        self.cluster = Simulator(
            seed, hosts=hosts, faults=faults, check_aliases=slow_checks, memory=memory
        )
        self.faults = faults

    def engine(self):
        return engines.Live(cluster=self.cluster, readers=self.readers)

    def advance(self, seconds):
        self.cluster.faults = self.faults
        self.cluster.advance(seconds)

    def expect(self, due):
        faults = self.faults
        super().expect(due)
        self.faults = faults

    def grow_impatient(self, waited):
        """Faults may hold a job up for any length of time, so they do not last."""
        super().grow_impatient(waited)
        self.faults = self.faults and waited < 3

    def stop(self):
        self.advance(0)
        self.job.stop(self.patience_with_faults)

    def finish(self):
        self.advance(1)
        self.cluster.faults = False
        super().finish()

    def crash(self):
        self.cluster.crash()

    def scale(self, hosts):
        self.cluster.scale(hosts)

    def restart(self, hosts):
        self.cluster.restart(hosts)

    def __exit__(self, *error):
        self.cluster.close()


class OnProcesses(LiveRun):
    patience, pause = 60, 0.05

    def engine(self):
        return engines.Live("store", hosts=self.hosts, readers=self.readers, memory=self.memory)

    def advance(self, seconds):
        time.sleep(seconds)

    def crash(self):
        hosts = self.job.cluster.hosts()
        if pid := hosts[len(lines("in0")) % len(hosts)].pid:
            os.kill(pid, signal.SIGKILL)

    def scale(self, hosts):
        self.hosts = hosts
        self.job.cluster.scale(hosts)

    def restart(self, hosts):
        self.crash()
        self.job.stop(self.patience)
        self.hosts = hosts

    def __exit__(self, *error):
        if self.job is not None:
            self.job.__exit__(*error)
