"""The ways a stage can end. Each outlet turns a task's records into blocks, files or a summary."""

import os
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from itertools import islice, repeat
from operator import itemgetter
from typing import IO, Any

from anabranch.base.keys import PLAIN, canonical, stable_hashes
from anabranch.base.sizes import MB, weigh
from anabranch.base.system.locations import Location
from anabranch.connectors.diverting import write_good_records
from anabranch.connectors.sink import Sink, Writer, divert_of
from anabranch.connectors.source import BATCH, SourceBatch
from anabranch.streams.collecting.code import Code
from anabranch.streams.collecting.collector import ByKeyCollector, Collector
from anabranch.streams.collecting.reductions import refuse_nan
from anabranch.streams.plan import Function, Label
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.frames import Frame, write_frame
from anabranch.streams.tasks.outlet import EnoughError, Outlet

_SAMPLES = 64


class Buffered(Outlet):
    """Gathers records, and passes them to `flush` once they weigh `capacity`."""

    def __init__(self, context: TaskContext, label: Label, capacity: float | None = None) -> None:
        super().__init__(context, label)
        self.records: list[Any] = []
        self.stride = 1
        self._capacity = capacity or context.share(1 / 8, MB)
        self._weighed = self._weight = 0

    def emit(self, code: Code, record: str) -> None:
        code.add(f"{code.bind(self.records)}.append({record})")

    @abstractmethod
    def flush(self, records: list[Any], weight: int) -> None: ...

    def take_columns(self, batch: SourceBatch) -> None:
        self.drain()
        self.pass_on(batch.records)

    def pass_on(self, columns: Any) -> None:
        self.context.report.rows_out += len(columns)
        self.flush(columns, columns.weight_as_rows())

    def relieve(self) -> None:
        new = self.records[self._weighed :]
        weight = weigh(new, sample=4)
        self._weighed, self._weight = len(self.records), self._weight + weight
        # Look again sooner where records are large.
        fitting = MB * len(new) // weight if weight else 2 * BATCH
        self.stride = max(1, min(4 * self.stride, fitting, 2 * BATCH))
        if self._weight >= self._capacity:
            self._empty()

    def finish(self) -> Any:
        self.drain()

    def drain(self) -> None:
        self.relieve()
        if self.records:
            self._empty()

    def _empty(self) -> None:
        records, weight = self.records[:], self._weight
        self.records.clear()
        self._weighed = self._weight = 0
        self.context.report.rows_out += len(records)
        self.flush(records, weight)


class Keep(Buffered):
    """Keeps the records in order, in the task's one block. It stops after `most`, if given."""

    to_client = False

    def __init__(self, context: TaskContext, label: Label, most: int | None = None) -> None:
        super().__init__(context, label)
        self._left = None if most is None else [most]
        self.may_stop = most is not None

    def emit(self, code: Code, record: str) -> None:
        super().emit(code, record)
        if self._left is not None:
            left = code.carry(self._left)
            code.add(f"{left} -= 1\nif not {left}: raise {code.bind(EnoughError)}")

    def pass_on(self, columns: Any) -> None:
        if self._left is None:
            super().pass_on(columns)
            return
        super().pass_on(columns := columns[: self._left[0]])
        self._left[0] -= len(columns)
        if not self._left[0]:
            raise EnoughError

    def flush(self, records: list[Any], weight: int) -> None:
        self.keep(self.context.frame(self.context.partition, len(records), weight, records))

    def keep(self, frame: Frame) -> None:
        self.context.send(0, frame, to_client=self.to_client)

    def end_partition(self) -> None:
        self.drain()


class Deliver(Keep):
    """Sends the records to the client."""

    to_client = True


class KeepAndSample(Keep):
    """Keeps (sort key, record) pairs. The summary is an even sample of (key, weight)."""

    def __init__(self, context: TaskContext, label: Label, key: Function | None) -> None:
        super().__init__(context, label)
        self._key = key
        self._samples: list[tuple[Any, int]] = []
        self._picked: list[Any] = []
        self._seen, self._step = 0, 1

    def emit(self, code: Code, record: str) -> None:
        key = code.let(code.call(self._key, record))
        refuse_nan(code, key)
        super().emit(code, f"({key}, {record})")

    def flush(self, records: list[Any], weight: int) -> None:
        while self._seen + len(records) > _SAMPLES * self._step:
            self._picked, self._step = self._picked[::2], self._step * 2
        self._picked += map(itemgetter(0), records[-self._seen % self._step :: self._step])
        self._seen += len(records)
        super().flush(records, weight)

    def end_partition(self) -> None:
        super().end_partition()
        self._samples += zip(self._picked, repeat(self._step))
        self._picked, self._seen, self._step = [], 0, 1

    def finish(self) -> list[tuple[Any, int]]:
        super().finish()
        return self._samples


class Save(Keep):
    """Writes frames to a new file in `folder`. The summary says where each partition lies.

    Each attempt has its own file, so the output of one that failed is never read.
    """

    def __init__(self, context: TaskContext, label: Label, folder: Location) -> None:
        super().__init__(context, label)
        self._name = f"{os.urandom(8).hex()}.frames"
        self._location = folder / self._name
        self._file: IO[bytes] | None = None
        self._written = 0
        self._spans: list[list[Any]] = []
        """For each partition: its identity, the file, two offsets, and its number of records."""

    def keep(self, frame: Frame) -> None:
        if self.context.memory is None:
            from anabranch.shipping.codec import Codec

            frame = frame._replace(payload=Codec().dumps(frame.payload))
        self._file = self._file or self._location.open("wb")
        start, length = self._written, write_frame(self._file, frame)
        self._written += length
        self.context.report.bytes_out += length
        if not self._spans or self._spans[-1][0] != frame.tag:
            self._spans.append([frame.tag, self._name, start, start, 0])
        self._spans[-1][3:] = self._written, self._spans[-1][4] + frame.rows

    def finish(self) -> list[list[Any]]:
        super().finish()
        self.abandon()
        return self._spans

    def abandon(self) -> None:
        if self._file:
            self._file.close()


class Write(Buffered):
    """Gives the records to a sink. The summary holds the receipt, if there were any."""

    def __init__(self, context: TaskContext, label: Label, sink: Sink[Any], ticket: Any) -> None:
        super().__init__(context, label)
        self._sink, self._ticket = sink, ticket
        self._writer: Writer[Any] | None = None

    def flush(self, records: list[Any], weight: int) -> None:
        if self._writer is None:
            self._writer = self._sink.writer(self._ticket)
        if (on_error := divert_of(self._sink)) is None:
            self._writer.write(records)
            return

        def reject(record: Any, error: Exception) -> None:
            self.context.divert(on_error, self.label, error, record, None)

        write_good_records(self._writer.write, records, reject)

    def finish(self) -> list[Any]:
        super().finish()
        return [] if self._writer is None else [self._writer.close()]

    def abandon(self) -> None:
        if self._writer is not None:
            self._writer.abandon()


def scatter(
    context: TaskContext, buckets: Iterable[int], keys: list[Any], values: list[Any], weight: int
) -> list[Frame]:
    """Give a frame of (keys, values) for each bucket in use. `buckets` has one for each key."""
    members: dict[int, list[int]] = {}
    for index, bucket in enumerate(buckets):
        if bucket in members:
            members[bucket].append(index)
        else:
            members[bucket] = [index]
    frames = []
    for bucket, indexes in members.items():
        payload = [keys[index] for index in indexes], [values[index] for index in indexes]
        frames.append(
            context.frame(bucket, len(indexes), weight * len(indexes) // len(keys), payload)
        )
    return frames


class Fanout:
    """How a shuffle's buckets map to a task's outputs: each output takes a run of them."""

    def __init__(self, buckets: int, outputs: int) -> None:
        self.buckets, self.outputs = buckets, outputs

    def by_hash(self, keys: list[Any]) -> list[int]:
        count = self.buckets
        return [0] * len(keys) if count == 1 else [h % count for h in stable_hashes(keys)]

    def send(self, context: TaskContext, frames: Iterable[Frame]) -> None:
        for frame in frames:
            context.send(frame.tag * self.outputs // self.buckets, frame)


class ScatterByKey(Buffered):
    """Sends each record, with its key, to the bucket of that key."""

    def __init__(self, context: TaskContext, label: Label, key: Function, fanout: Fanout) -> None:
        super().__init__(context, label, context.share(1 / 4, 32 * MB))
        self._key, self._fanout, self._keys = key, fanout, list[Any]()

    def emit(self, code: Code, record: str) -> None:
        key = code.let(code.call(self._key, record))
        settled = f"{key} if type({key}) in {code.bind(PLAIN)} else {code.bind(canonical)}({key})"
        code.add(f"{code.bind(self._keys)}.append({settled})")
        super().emit(code, record)

    def flush(self, records: list[Any], weight: int) -> None:
        keys, fanout = self._keys[:], self._fanout
        self._keys.clear()
        weight += weigh(keys)
        fanout.send(
            self.context, scatter(self.context, fanout.by_hash(keys), keys, records, weight)
        )


class ScatterByRange(Buffered):
    """Sends each (sort key, record) pair to the bucket between two of the ascending `bounds`."""

    def __init__(
        self, context: TaskContext, label: Label, reverse: bool, bounds: list[Any], fanout: Fanout
    ) -> None:
        super().__init__(context, label, context.share(1 / 4, 32 * MB))
        self._reverse, self._bounds, self._fanout = reverse, bounds, fanout

    def flush(self, records: list[Any], weight: int) -> None:
        keys, values = list(map(itemgetter(0), records)), list(map(itemgetter(1), records))
        buckets = list(map(bisect_right, repeat(self._bounds), keys))
        if self._reverse:
            buckets = [len(self._bounds) - bucket for bucket in buckets]
        self._fanout.send(self.context, scatter(self.context, buckets, keys, values, weight))


class ScatterByPosition(Buffered):
    """Cuts the stream of `total` records into even runs. This task's start at `position`."""

    def __init__(
        self, context: TaskContext, label: Label, position: int, total: int, fanout: Fanout
    ) -> None:
        super().__init__(context, label)
        self._position, self._total, self._fanout = position, total, fanout

    def flush(self, records: list[Any], weight: int) -> None:
        buckets, done = self._fanout.buckets, 0
        while done < len(records):
            bucket = (self._position + done) * buckets // self._total
            end = -(-(bucket + 1) * self._total // buckets) - self._position
            run = records[done:end]
            frame = self.context.frame(bucket, len(run), weight * len(run) // len(records), run)
            self._fanout.send(self.context, [frame])
            done += len(run)
        self._position += done


class Accumulate(Outlet):
    """Fills one state of a collector, and sends it on at the end."""

    def __init__(
        self, context: TaskContext, label: Label, collector: Collector[Any, Any], to_client: bool
    ) -> None:
        super().__init__(context, label)
        self._collector, self._to_client = collector, to_client
        self._state = [collector.start()]

    def emit(self, code: Code, record: str) -> None:
        state = code.carry(self._state)
        if self._collector.batch:  # the planner has gathered the records into lists
            code.add(code.call(self._collector.batch, state, record))
        else:
            self._collector.emit(code, state, record)

    def finish(self) -> None:
        self.context.report.rows_out = 1
        self.context.send(0, self.context.frame(0, 1, 0, self._state), to_client=self._to_client)


class AccumulateByKey(Outlet):
    """Merges records by key before the shuffle, and sends the table on whenever it is full.

    Without a fanout, the tables go to the client.
    """

    def __init__(
        self,
        context: TaskContext,
        label: Label,
        collector: ByKeyCollector[Any, Any, Any],
        fanout: Fanout | None = None,
    ) -> None:
        super().__init__(context, label)
        self._collector, self._fanout = collector, fanout
        self._table: dict[Any, Any] = {}
        self._capacity = context.share(1 / 3)
        self._strides, self._next_look, self._keys_at_look = 0, 1, 0
        self.stride = 16

    def emit(self, code: Code, record: str) -> None:
        self._collector.emit(code, code.bind(self._table), record)

    def emit_all(self, code: Code, records: str) -> str | None:
        add_all = self._collector.add_all
        return None if add_all is None else code.call(add_all, code.bind(self._table), records)

    def relieve(self) -> None:
        """Weighing walks the table, so it is done less often while the table is far from full."""
        self._strides += 1
        if self._strides < self._next_look and len(self._table) <= 1.5 * self._keys_at_look:
            return
        weight = self._weigh()
        if weight >= self._capacity:
            self.stride = max(1, self.stride // 2) if self._strides == 1 else self.stride
            report, before = self.context.report, self.context.report.bytes_out
            self._flush(weight)
            report.bytes_spilled += report.bytes_out - before
            return
        if self.stride < Outlet.stride and weight < self._capacity / 8:
            self.stride *= 2
            self._strides = 0
        headroom = min(1.0, (self._capacity - weight) / (2 * weight + 1))
        self._next_look = self._strides + max(1, int(self._strides * headroom))
        self._keys_at_look = len(self._table)

    def finish(self) -> None:
        if self._table:
            self._flush(self._weigh())

    def _weigh(self) -> int:
        table = self._table
        # Walking the keys would fetch each from memory. Unlike states they do not grow, so the
        # oldest and the newest stand for all.
        ends = [*islice(table, 8), *islice(reversed(table), 8)]
        keys = weigh(ends) * len(table) // max(1, len(ends))
        return keys + weigh(table.values(), 16) + table.__sizeof__()

    def _flush(self, weight: int) -> None:
        context, table = self.context, self._table
        if self._collector.add_all:
            table = self._collector.settled(table)
        keys, states = list(table), list(table.values())
        self._table.clear()
        self._strides, self._next_look, self._keys_at_look = 0, 1, 0
        context.report.rows_out += len(keys)
        if self._fanout is None:
            context.send(0, context.frame(0, len(keys), weight, (keys, states)), to_client=True)
        else:
            buckets = self._fanout.by_hash(keys)
            self._fanout.send(context, scatter(context, buckets, keys, states, weight))
