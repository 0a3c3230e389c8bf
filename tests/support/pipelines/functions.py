"""The functions that random pipelines give to their steps. Scripts include those that they use.

They take a record of any form, so that any step can follow any other. An input record is an
*event*: (key, time, number).
"""

import asyncio
import json
import zlib
from datetime import UTC, datetime, timedelta


def plain(value):
    """Give the value as JSON would hold it, without the differences that are left to chance."""
    if type(value) in (int, str):
        return value
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set):
        return sorted(map(plain, value), key=json.dumps)
    if isinstance(value, dict):
        if "any_order" in value:
            return sorted(plain(value["any_order"]), key=json.dumps)
        if "any_records" in value:
            return len(value["any_records"])
        return sorted(map(plain, value.items()), key=json.dumps)
    if isinstance(value, datetime):
        return plain(value.timestamp())
    if isinstance(value, bool | float):
        rounded = round(value, 6)
        return int(rounded) if rounded == int(rounded) else rounded
    return value


def show(record):
    return json.dumps(plain(record))


def number(record):
    return zlib.crc32(show(record).encode())


def digit(record):
    return number(record) % 5


def first_event(record):
    """Give the first event inside the record, or if it has none, its first scalar."""
    part = plain(record)
    while isinstance(part, list):
        if len(part) == 3 and type(part[0]) is str and type(part[1]) is type(part[2]) is int:
            break
        part = next((item for item in part if item is not None), "")
    return part


def key(record):
    event = first_event(record)
    return event[0] if isinstance(event, list) else str(event)


def mixed_key(record):
    """One of three keys, each in several types: 1, 1.0 and True are one key."""
    n = number(record)
    return [0, 0.0, False, 1, 1.0, True, (2, None), (2.0, None)][n % 8]


def seconds(record):
    event = first_event(record)
    return (event[1] if isinstance(event, list) else number(record)) % 100


def quarters(record):
    return seconds(record) / 4


def tenths(record):
    return seconds(record) / 10


def hours(record):
    """Berlin's clocks go back in the 26th of these."""
    return datetime(2026, 10, 24, tzinfo=UTC) + timedelta(hours=seconds(record))


def same(record):
    return record


def blank(record):
    return "a", 0, 0


def renumber(record):
    return key(record), seconds(record), number(record)


def as_fields(record):
    return dict(zip(["key", "time", "number"], renumber(record), strict=True))


def text_schema():
    import pyarrow as pa

    return pa.schema({"text": pa.string()})


def table_of(events):
    import pyarrow as pa

    return pa.table(
        {name: [e[n] for e in events] for n, name in enumerate(["key", "time", "number"])}
    )


def renumber_in_place(record):
    """Another branch that shared this record would show the change."""
    if not isinstance(record, list):
        return list(renumber(record))
    record[:] = renumber(record)
    return record


def renumber_all(records):
    return [renumber(record) for record in records]


def most(record):
    return number(record) % 4 != 0


def copies(record):
    return [renumber(record)] * (number(record) % 3)


def picky(function):
    """Give a function that fails on some records. It is given one, or a list of them."""

    def checked(*arguments):
        last = arguments[1] if function in (remind, note) else arguments[-1]
        for record in last if function is renumber_all else [last]:
            if number(record) % 7 == 0:
                raise ValueError(show(record))
        return function(*arguments)

    return checked


def chain(state, record):
    """Its outputs depend on every earlier record, and on their order."""
    state = number([state, record])
    return state, (key(record), seconds(record), state)


def tally(count, record):
    """Its outputs for a key are the same in any order of the records."""
    return count + 1, ("a", 0, count + 1)


def gap(state, record):
    """Its outputs are the same in any order of the records that have one time."""
    count, last = state or (0, 0)
    return (count + 1, seconds(record)), (key(record), seconds(record), 100 * count + last)


def first_only(seen, record):
    return True, [] if seen else [record]


def forget(ctx):
    """The oracle has a mark of its own, since it does not import the library."""
    return getattr(ctx, "drop", None) or __import__("anabranch").DROP


def remind(count, record, ctx):
    """What it does depends only on the times of a key's records. Its timers often tie with them."""
    count, tick = (count or 0) + 1, int(ctx.time)
    ctx.emit((ctx.key, tick % 100, count))
    if count % 7 == 0:
        return forget(ctx)
    if count % 4 == 0:
        ctx.cancel(tick % 3)
    else:
        ctx.at(round(ctx.time + (-1, 0, 2, 5)[tick % 4], 6), tick % 3)
    return count


def ring(count, tag, ctx):
    ctx.emit((ctx.key, int(ctx.time) % 100, -10 * count - tag))
    return forget(ctx) if tag == 2 else count + 1


def ring_again(count, tag, ctx):
    """One of its timers repeats for ever."""
    if tag == 1:
        ctx.at(round(ctx.time + 7, 6), tag)
    return ring(count, tag, ctx)


def note(count, record, ctx):
    """By the clock, so only the end of input fires its timer."""
    ctx.emit(("a", 0, (count or 0) + 1))
    ctx.at(ctx.time + 10**6)
    return (count or 0) + 1


def sum_up(count, tag, ctx):
    ctx.emit((ctx.key, 0, -count))
    return count


def counts_up_to(result):
    """However many updates of a count there were, the distinct outputs are the same."""
    return [(key(result[0]), number(result[0]) % 50, n) for n in range(1, result[1] + 1)]


def latest(pair):
    return key(pair), max(map(seconds, pair)), number(pair)


async def renumber_soon(record):
    await asyncio.sleep(digit(record) / 5000)
    return renumber(record)


def made_once(get_function):
    def call(record):
        return get_function()(record)

    return call


def add(left, right):
    return left + right


def add_one(count, record):
    return count + 1


def add_digit(total, record):
    return total + digit(record)


def append_digit(text, record):
    return text + str(digit(record))


def digit_text(record):
    return str(digit(record))


def add_to_set(numbers, record):
    numbers.add(digit(record))


def add_all_to_set(numbers, records):
    numbers.update(map(digit, records))


def union(left, right):
    return left | right


def later(left, right):
    return right


def greater(left, right):
    return max(left, right, key=show)


def in_order(collector):
    collector.ordered = True
    return collector


class Clerk:
    def renumber(self, record):
        return renumber(record)

    def renumber_parts(self, *parts):
        return renumber(parts)

    def renumber_most(self, record):
        return picky(renumber)(record)
