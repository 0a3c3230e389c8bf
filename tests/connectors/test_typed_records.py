"""into= on readers, and record classes in sinks."""

import datetime
import enum
import json
import uuid
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import attrs
import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
from live_jobs import Feed, on, written

import anabranch as ab
from anabranch import engines, sinks
from anabranch.testing import Simulator

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@dataclass
class AsDataclass:
    id: int
    price: Decimal
    at: datetime.datetime
    weight: float
    note: str | None = None


class AsNamedTuple(NamedTuple):
    id: int
    price: Decimal
    at: datetime.datetime
    weight: float
    note: str | None = None


@attrs.define
class AsAttrs:
    id: int
    price: Decimal
    at: datetime.datetime
    weight: float
    note: str | None = None


class AsPydantic(pydantic.BaseModel):
    id: int
    price: Decimal
    at: datetime.datetime
    weight: float
    note: str | None = None


class AsStruct(msgspec.Struct):
    id: int
    price: Decimal
    at: datetime.datetime
    weight: float
    note: str | None = None


each_kind = pytest.mark.parametrize(
    "cls", [AsDataclass, AsNamedTuple, AsAttrs, AsPydantic, AsStruct]
)
NOON = datetime.datetime(2026, 1, 2, 12, tzinfo=datetime.UTC)
GOOD = {"id": 1, "price": "19.99", "at": "2026-01-02T12:00:00Z", "weight": 2}


def orders(cls):
    return [cls(id=n, price=Decimal("19.99"), at=NOON, weight=2) for n in (1, 2)]


def put(*records):
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@each_kind
@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "delta"])
def test_what_a_sink_writes_is_read_back(cls, format):
    ab.stream(orders(cls)).write(getattr(sinks, format)("out"))
    found = getattr(ab, f"read_{format}")("out", into=cls).to_list()
    assert found == orders(cls) and type(found[0]) is cls and type(found[0].weight) is float


@each_kind
@pytest.mark.parametrize("engine", ["inline", "local", "live"])
def test_a_record_that_does_not_fit_names_its_field_or_is_diverted(cls, engine):
    bad = [GOOD | {"id": "one"}, {"id": 2}, GOOD | {"weight": None}, 7]
    put(GOOD, *bad, GOOD | {"id": 2, "more": 1})
    engine = engines.Live(hosts=0) if engine == "live" else engine
    with pytest.raises(ab.ReadError, match=rf"not fit {cls.__name__}.*\$\.id") as caught:
        ab.read_jsonl("in.jsonl", into=cls).with_engine(engine).to_list()
    assert "in.jsonl, line 2" in "".join(caught.value.__notes__)
    stream = ab.read_jsonl("in.jsonl", into=cls, on_error=ab.divert(sinks.jsonl("bad.jsonl")))
    assert stream.with_engine(engine).to_list() == orders(cls)
    entries = written("bad.jsonl")
    assert [(e["record"], e["line"]) for e in entries] == list(zip(bad, range(2, 6), strict=True))
    assert "price" in entries[1]["message"] and "weight" in entries[2]["message"]


@each_kind
def test_csv_text_is_parsed(cls):
    header = "id;price;at;weight;note\n"
    Path("in.csv").write_text(f"{header}001;19,99;2026-01-02 12:00:00+00:00; 2 ;\n")
    assert ab.read_csv("in.csv", into=cls, decimal=",").to_list() == orders(cls)[:1]
    Path("in.csv").write_text(f"{header}1.5;1;2026-01-02;2;\n")
    with pytest.raises(ab.ReadError, match="'id' holds '1.5', which is no int"):
        ab.read_csv("in.csv", into=cls).to_list()


def test_csv_as_people_save_it_is_read_or_the_cause_is_named():
    Path("in.csv").write_text('id,price,at,weight,Note\n1,"1,250.50",2026-01-02,2,x\n')
    with pytest.raises(ab.ReadError, match="'Note', which the class spells 'note'"):
        ab.read_csv("in.csv", into=AsDataclass).to_list()
    options = {"columns": ["id", "price", "at", "weight", "note"], "skip_rows": 1, "into": AsStruct}
    with pytest.raises(ab.ReadError, match="groups thousands"):
        ab.read_csv("in.csv", **options).to_list()
    types = {"price": lambda text: Decimal(text.replace(",", ""))}
    assert ab.read_csv("in.csv", types=types, **options).first().price == Decimal("1250.50")


def test_json_text_is_not_taken_for_a_number():
    put(GOOD | {"id": "1"})
    with pytest.raises(ab.ReadError, match="Expected `int`, got `str`"):
        ab.read_jsonl("in.jsonl", into=AsDataclass).to_list()


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int = 0


class Owner(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")


class Size(msgspec.Struct, rename="camel"):
    in_cm: int


@dataclass
class Nested:
    id: uuid.UUID
    colour: Colour
    corner: Point | None
    owner: Owner
    sizes: list[Size]
    counts: dict[str, int] = field(default_factory=dict)


NESTED = Nested(uuid.UUID(int=5), Colour.RED, Point(1, 2), Owner(fullName="A"), [Size(3)], {"a": 1})


@pytest.mark.parametrize(
    ("format", "options"),
    [("jsonl", {}), ("parquet", {}), ("parquet", {"schema": Nested}), ("delta", {})],
)
def test_classes_of_every_kind_nest(format, options):
    ab.stream([NESTED]).write(getattr(sinks, format)("out", **options))
    assert getattr(ab, f"read_{format}")("out", into=Nested).to_list() == [NESTED]


@dataclass
class Tally:
    words: Counter[str]
    sizes: OrderedDict[str, Size]


@pytest.mark.parametrize(
    ("format", "options"),
    [("jsonl", {}), ("parquet", {}), ("parquet", {"schema": Tally}), ("delta", {})],
)
def test_a_counter_and_an_ordered_dict_come_back_as_they_were(format, options):
    tally = Tally(Counter("abca"), OrderedDict(z=Size(1), a=Size(2)))
    ab.stream([tally]).write(getattr(sinks, format)("out", **options))
    [found] = getattr(ab, f"read_{format}")("out", into=Tally).to_list()
    assert (found, type(found.words), type(found.sizes)) == (tally, Counter, OrderedDict)


def test_a_count_that_is_no_number_is_refused():
    Path("in.jsonl").write_text('{"words": {"a": "many"}, "sizes": {}}')
    with pytest.raises(ab.ReadError, match="does not fit Tally: Expected `int`, got `str`"):
        ab.read_jsonl("in.jsonl", into=Tally).to_list()


class Level(enum.IntEnum):
    LOW = 1


class Counted(pydantic.BaseModel):
    counts: dict[str, int]


class Cat(msgspec.Struct, tag=True):
    lives: int


class Dog(msgspec.Struct, tag=True):
    lives: int


class Home(msgspec.Struct, array_like=True):
    level: Level
    name: str | None
    pet: Cat | Dog


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_tags_arrays_and_folders_come_back(format):
    given = [Home(Level.LOW, "", Dog(1))]
    ab.stream(given).write(getattr(sinks, format)("out", partition_by=["level", "name"]))
    assert getattr(ab, f"read_{format}")("out", into=Home).to_list() == given


def test_pydantic_takes_a_map():
    given = [Counted(counts={"a": 1}), Counted(counts={"b": 2})]
    ab.stream(given).write(sinks.delta("out"))
    assert ab.read_delta("out", into=Counted).to_list() == given


def test_a_nested_fault_names_the_way_to_it():
    put({"id": str(NESTED.id), "colour": "red", "corner": {"x": "a"}})
    with pytest.raises(ab.ReadError, match=r"in the field 'corner': .* at `\$.x`"):
        ab.read_jsonl("in.jsonl", into=Nested).to_list()


@each_kind
@pytest.mark.parametrize("how", ["batch", "live"])
def test_parquet_takes_the_types_that_values_do_not_show(cls, how):
    if how == "batch":
        ab.stream(orders(cls)).write(sinks.parquet("out"))
    else:
        ab.stream(orders(cls)).with_engine(engines.Live("s", hosts=0)).write(sinks.parquet("out"))
    schema = pq.read_table("out").schema
    assert (schema.field("note").type, schema.field("weight").type) == (pa.string(), pa.float64())


@dataclass
class Mistaken:
    value: str | None
    items: list[str]


def test_values_win_over_a_wrong_annotation():
    given = [Mistaken(None, []), Mistaken(7, [8])]
    ab.stream(given, partitions=2).write(sinks.parquet("batch"))
    feed = Feed([])
    with Simulator(0, faults=False) as cluster:
        on(cluster, feed).start(sinks.parquet("live"))
        for record in given:
            feed.lists[0].append(record)
            cluster.advance(1)
    for path in ("batch", "live"):
        assert pq.read_table(path).to_pylist() == list(map(vars, given))


def test_a_class_as_the_schema_fixes_every_type():
    class Payment(pydantic.BaseModel):
        amount: Annotated[Decimal, pydantic.Field(max_digits=9, decimal_places=2)]
        at: datetime.datetime | None
        local: pydantic.NaiveDatetime

    ab.stream([]).write(sinks.parquet("out", schema=Payment))
    kinds = [pa.decimal128(9, 2), pa.timestamp("us", "UTC"), pa.timestamp("us")]
    assert pq.read_table("out").schema.types == kinds

    @dataclass
    class Loose:
        anything: Any

    with pytest.raises(ab.UsageError, match="'anything' of Loose"):
        sinks.parquet("other", schema=Loose)
    with pytest.raises(ab.UsageError, match="into must be a dataclass"):
        ab.read_csv("in.csv", into=dict)


def test_a_live_job_can_gain_into_and_goes_on():
    def run(**options):
        stream = ab.read_jsonl("in.jsonl", **options).with_engine(engines.Live("state", hosts=0))
        stream.map(lambda record: type(record).__name__).write(sinks.jsonl("out.jsonl"))

    put(GOOD)
    run()
    put(GOOD, GOOD)
    run(into=AsStruct)
    assert written("out.jsonl") == ["dict", "AsStruct"]


def test_postgres_and_a_source_of_ones_own(postgres):
    table = postgres.table("id int, price numeric, at timestamptz, weight real, note text")
    for cls in (AsAttrs, AsPydantic, AsStruct):
        postgres.run(f"TRUNCATE {table}")
        ab.stream(orders(cls)).write(sinks.postgres(postgres.url, table))
        assert ab.read_postgres(postgres.url, table, by="id", into=cls).to_list() == orders(cls)
    assert ab.read(Feed([GOOD]), into=AsAttrs).to_list() == orders(AsAttrs)[:1]
