"""A user's script with classes of every kind. tests/shipping/test_classes.py runs it as __main__.

Each case is a function that uses its classes, and gives (instances, what it observed). The script
prints, for each case, how a place's outcome differs from that of a plain call.
"""

import abc
import collections
import dataclasses
import datetime
import decimal
import enum
import json
import sys
import typing
from dataclasses import InitVar, dataclass, field
from typing import ClassVar, Generic, NamedTuple, NotRequired, Optional, TypedDict, TypeVar

import attrs
import msgspec
import pydantic

import anabranch as ab
from anabranch import engines

T = TypeVar("T")
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def outcome(function, *arguments, **keywords):
    try:
        return repr(function(*arguments, **keywords))
    except Exception as error:
        return type(error).__name__


# Enums


class Planet(enum.Enum):
    EARTH = (6.0, 2.0)
    HOME = EARTH
    MARS = (1.0, 1.0)

    def __init__(self, mass, radius):
        self.gravity = mass / radius**2

    @property
    def moons(self):
        return MOONS[self]


MOONS = {Planet.EARTH: 1, Planet.MARS: 2}
Planet.EARTH.next, Planet.MARS.next = Planet.MARS, Planet.EARTH


@case
def enum_with_init_and_alias():
    seen = [(p.gravity, p.moons, p.next) for p in Planet], list(Planet.__members__)
    return [Planet.HOME], (seen, Planet((1.0, 1.0)), outcome(setattr, Planet, "MARS", 0))


class Labelled(enum.Enum):
    def __new__(cls, code, label):
        member = object.__new__(cls)
        member._value_, member.label = code, label
        return member

    @classmethod
    def _missing_(cls, value):
        return next((member for member in cls if member.label == value), None)


class Status(Labelled):
    OK = 200, "fine"
    GONE = 410, "gone"


class Opcode(bytes, enum.Enum):
    def __new__(cls, number):
        member = bytes.__new__(cls, [number])
        member._value_ = number
        return member

    def __repr__(self):
        return self.name

    HALT = 7


@case
def enum_with_new():
    seen = (
        Status(410).label,
        Status("fine"),
        outcome(Status, 1),
        bytes(Opcode(7)),
        Opcode.HALT.value,
    )
    return [Status.GONE, Opcode.HALT], seen


class Access(enum.IntFlag):
    NONE = 0
    READ = 1
    WRITE = 2
    BOTH = 3
    ADMIN = 12


class Style(enum.Flag, boundary=enum.CONFORM):
    BOLD = enum.auto()
    ITALIC = enum.auto()
    UNDERLINE = enum.auto()


HEADING = Style.BOLD | Style.UNDERLINE


@case
def flags():
    seen = list(Access), Access(3), ~Access.READ, Access(64), Access.ADMIN + 1, ~HEADING, Style(9)
    return [Access.BOTH, Access.NONE, Access(13), HEADING, Style(0)], seen


class Colour(enum.StrEnum):
    RED = enum.auto()


class Level(enum.IntEnum):
    LOW = 1


class Column(enum.Enum):
    name = "n"
    value = "v"
    several = [1, 2]  # noqa: RUF012


class Holiday(datetime.date, enum.Enum):
    NEW_YEAR = 2030, 1, 1


class Rate(decimal.Decimal, enum.Enum):
    VAT = "0.2"


class Size(NamedTuple):
    width: int
    height: int


class Paper(Size, enum.Enum):
    A4 = 210, 297


@dataclass(frozen=True)
class Legs:
    legs: int


class Animal(Legs, enum.Enum):
    DOG = 4


Suit = enum.Enum("Suit", "HEARTS SPADES")


@case
def enums_of_other_types():
    members = [Colour.RED, Level.LOW, Column.value, Holiday.NEW_YEAR, Rate.VAT, Paper.A4, Suit(2)]
    seen = f"{Colour.RED} {Level.LOW}", json.dumps(members[:2]), Holiday.NEW_YEAR.year, Rate.VAT * 5
    return members, (seen, Paper.A4.height, Animal.DOG.legs, Column([1, 2]), Column.name.name)


# Dataclasses and the standard library's other classes


@dataclass(slots=True)
class Slotted:
    n: int
    tags: list = field(default_factory=list)


@dataclass(frozen=True, slots=True, order=True)
class Point:
    x: int = 0
    origin: ClassVar["Point"]

    def place(self):
        return PLACES.get(self)


Point.origin = Point()
PLACES = {Point(1): "near"}


@case
def dataclasses_with_slots():
    refused = outcome(setattr, Slotted(1), "other", 1), outcome(setattr, Point(), "x", 1)
    seen = refused, hasattr(Point(), "__dict__"), Point.origin < Point(1), Point(1).place()
    return [Slotted(1, [2]), Point(3)], seen


@dataclass
class Account:
    @dataclass
    class Owner:
        name: str

    owner: Owner
    opening: InitVar[int] = 0
    _: dataclasses.KW_ONLY
    balance: int = field(init=False)
    notes: dict = field(default_factory=lambda: {"new": True}, metadata={"private": True})
    currency: ClassVar[str] = "EUR"

    def __post_init__(self, opening):
        self.balance = opening


@case
def dataclass_with_defaults():
    account = Account(Account.Owner("Ann"), 5)
    missing = dataclasses.MISSING
    fields = [(f.name, f.default is missing, dict(f.metadata)) for f in dataclasses.fields(Account)]
    changed = dataclasses.replace(account, opening=7)
    return [account], (
        fields,
        dataclasses.asdict(changed),
        account.currency,
        msgspec.to_builtins(account),
    )


@dataclass
class Box(Generic[T]):
    item: T


class IntBox(Box[int]):
    pass


class Pair(NamedTuple, Generic[T]):
    left: T
    right: int = 0

    def is_empty(self):
        return self == EMPTY_PAIR


EMPTY_PAIR = Pair(None)
Old = collections.namedtuple("Old", "a b", defaults=[2])


@case
def generics_and_named_tuples():
    seen = typing.get_args(IntBox.__orig_bases__[0]), Box.__parameters__, Pair[int](1)._asdict()
    more = Pair(None).is_empty(), Old(1)._replace(b=3), hasattr(Old(1), "__dict__")
    return [Box[int](1), IntBox(2), Pair("a"), Old(1)], (seen, more)


class Film(TypedDict):
    title: str
    year: NotRequired[int]


class Rated(Film, Generic[T], total=False):
    rating: T


Loose = TypedDict("Loose", {"a-b": int})


@case
def typed_dicts():
    keys = sorted(Rated.__required_keys__), sorted(Rated.__optional_keys__), Rated.__total__
    checked = [outcome(msgspec.convert, row, Film) for row in ({"title": "M"}, {"year": 1})]
    return [Rated(title="M"), Loose({"a-b": 1})], (keys, checked, typing.is_typeddict(Loose))


class Event(abc.ABC):
    kinds: ClassVar = {}

    def __init_subclass__(cls, *, kind):
        Event.kinds[kind] = cls

    @abc.abstractmethod
    def cost(self): ...


@dataclass
class Click(Event, kind="click"):
    def cost(self):
        return 1


@typing.runtime_checkable
class Costly(typing.Protocol):
    def cost(self): ...


class Private:
    __slots__ = ("__n",)

    def __init__(self):
        self.__n = 1

    def __eq__(self, other):
        return self.__n == other.__n

    __hash__ = None

    def __repr__(self):
        return f"Private({self.__n})"


@case
def subclass_hooks_and_protocols():
    seen = (
        Click().cost(),
        Event.kinds == {"click": Click},
        outcome(Event),
        isinstance(Click(), Costly),
    )
    return [Click(), Private()], seen


@dataclass
class Parcel:
    size: "Optional[Weight]"  # noqa: UP045
    sent: "datetime.date | None" = None


@dataclass
class Weight:
    grams: int


@case
def annotations_that_are_strings():
    parcel = msgspec.json.decode(b'{"size": {"grams": 1}, "sent": "2030-01-02"}', type=Parcel)
    return [parcel], (typing.get_type_hints(Parcel), pydantic.TypeAdapter(Parcel).dump_json(parcel))


# msgspec


class Message(msgspec.Struct, tag=True, rename="camel", omit_defaults=True, kw_only=True):
    sent_by: str = "nobody"


class Order(Message, forbid_unknown_fields=True):
    order_id: int
    level: Level = Level.LOW
    lines: list["Order"] = []
    notes: dict = msgspec.field(default_factory=lambda: {"new": True}, name="n")
    limit: ClassVar[int] = 100

    def __post_init__(self):
        if self.order_id > self.limit:
            raise ValueError("too large")


class Refund(Order, tag="back"):
    pass


class Cell(msgspec.Struct, Generic[T], frozen=True, order=True, array_like=True):
    content: T


@case
def msgspec_structs():
    order = msgspec.json.decode(b'{"orderId": 1, "lines": [{"orderId": 2}]}', type=Order)
    refund = msgspec.convert({"type": "back", "orderId": 3, "sentBy": "Bo"}, Order | Refund)
    refused = outcome(Refund, 101), outcome(Message, "x"), outcome(setattr, Cell(1), "content", 2)
    wrong = [outcome(msgspec.convert, *pair) for pair in ((["a"], Cell[int]), ({"x": 1}, Order))]
    encoded = msgspec.json.encode([order, refund, Cell(1)]), msgspec.json.schema(Order)
    return [order, refund, Cell(1)], (
        refused,
        wrong,
        encoded,
        {Cell(1), Cell(1)},
        Cell(1) < Cell(2),
    )


# pydantic


class Address(pydantic.BaseModel, frozen=True):
    city: str = pydantic.Field(alias="town", min_length=2)


class User(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", validate_assignment=True)
    name: str
    colour: Colour = Colour.RED
    home: Address | None = None
    friends: list["User"] = []
    _visits: int = pydantic.PrivateAttr(default=3)

    @pydantic.field_validator("name")
    @classmethod
    def capitalise(cls, name):
        return name.title()

    @pydantic.computed_field
    @property
    def initial(self) -> str:
        return self.name[0]


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


UserPage = Page[User]
FIRST_PAGE = Page[str](items=[])


@pydantic.dataclasses.dataclass
class Reading:
    degrees: float


@case
def pydantic_models():
    user = User.model_validate_json(
        '{"name": "ann", "home": {"town": "Rome"}, "friends": [{"name": "bo"}]}'
    )
    refused = (
        outcome(User, name="a", age=1),
        outcome(Address, town="x"),
        outcome(setattr, user, "name", 1),
    )
    seen = (
        user.model_dump_json(),
        user._visits,
        User.model_json_schema(),
        len({user.home, user.home}),
    )
    page = Page[User](items=[{"name": "cy"}])
    return [user, page, Page[str](items=["a"]), Reading("1.5")], (
        refused,
        seen,
        page.model_dump(),
        isinstance(page, UserPage),
        Page[int](items=["1"]),
    )


# attrs


@attrs.define
class Item:
    price: int = attrs.field(converter=int, validator=attrs.validators.gt(0))
    tags: list = attrs.Factory(list)
    _code: str = attrs.field()

    @_code.default
    def _default_code(self):
        return f"c{self.price}"


@attrs.frozen(cache_hash=True)
class Key:
    parts: tuple = ()


@case
def attrs_classes():
    item = Item("3")
    refused = outcome(Item, 0), outcome(setattr, item, "price", -1), outcome(setattr, item, "x", 1)
    seen = (
        attrs.asdict(attrs.evolve(item, price=4)),
        attrs.fields(Item).price.default,
        {Key(), Key()},
    )
    return [item, Key((1,))], (refused, seen, outcome(setattr, Key(), "parts", 1))


# The places


def runner(name):
    """Give a function of instances that were made elsewhere. It holds only this case's classes."""
    function = CASES[name]

    def run(given):
        instances, observed = function()
        return instances, repr(observed), repr(given), given == instances

    return run


def keeper(name):
    """Give a vat's class, as a global of the script. Its state is the instances."""
    run = runner(name)

    def keep(self, given):
        self.kept = given

    title = f"Keeper_{name}"
    return globals().setdefault(
        title, type(title, (), {"keep": keep, "run": lambda self: run(self.kept)})
    )


def compare(place, name, get):
    instances = CASES[name]()[0]
    try:
        got = get(instances)
    except Exception as error:
        got = f"{type(error).__name__}: {error}"
    expected = runner(name)(instances)
    same = got == expected and list(map(type, got[0])) == list(map(type, instances))
    print(json.dumps([place, name, None if same else f"{got}\ninstead of\n{expected}"]))


def in_streams(place, engine):
    for name in CASES:

        def through_stream(instances, name=name):
            stream = ab.stream([instances]).with_engine(engine).map(runner(name))
            return stream.group_by(len).to_list()[0][1][0]

        compare(place, name, through_stream)


def in_vats(place, cluster):
    for name in CASES:

        def through_vat(instances, name=name):
            cls = keeper(name)
            if place == "vat":
                ab.wait(cluster.spawn(cls, name=name).keep(instances), timeout=20)
            return ab.wait(cluster.find(name).run(), timeout=20)

        compare(place, name, through_vat)


if __name__ == "__main__":
    for name in CASES:
        keeper(name)
    with ab.Cluster("store", hosts=1) as cluster:
        if sys.argv[1] == "first":
            in_streams("local", engines.Local(workers=2))
            in_streams("warm local", engines.Local(workers=2))
            in_vats("vat", cluster)
        else:
            in_vats("restarted vat", cluster)
            in_streams("live", engines.Live(cluster=cluster))
