"""Random functions of a record, and columns of the values that Arrow and Python disagree on."""

import dataclasses
import math
import re
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

import pyarrow as pa

BERLIN = ZoneInfo("Europe/Berlin")
# For each sort of value: the Arrow type, ordinary values, and awkward ones.
SORTS = {
    "int": (
        pa.int64(),
        [1, 2, 3, 7, 10, -4, -7, 1000],
        [0, -1, 2**31, 2**53, 2**53 + 1, -(2**53) - 1, 2**61 - 1, 2**62, 2**63 - 1, -(2**63)],
    ),
    "float": (
        pa.float64(),
        [0.1, 0.5, 1.5, 2.5, -2.5, 2.675, 1.005, 3.0, -0.004, 1234.5678],
        [
            0.0,
            -0.0,
            math.nan,
            math.inf,
            -math.inf,
            1e308,
            5e-324,
            2.0**53,
            2.0**63,
            0.49999999999999994,
        ],
    ),
    "decimal": (
        pa.decimal128(18, 2),
        [Decimal(text) for text in ["0.05", "0.07", "1.00", "-2.50", "104.99"]],
        [Decimal(text) for text in ["0.00", "9999999999999999.99", "-0.01", "90071992547409.93"]],
    ),
    "text": (
        pa.string(),
        ["a", "b c", "Ab", "a,b", " pad ", "it's 4u", "x@y.z"],
        [
            "",
            "ß",
            "İ",
            "ǆ",
            "ΑΣ",
            "\x1cx\x85",
            "\u00a0é\u3000",
            "😀a",
            "\uffff",
            "a\0",
            "²",
            ",",
            "\tq\x1f",
        ],
    ),
    "numeral": (
        pa.string(),
        ["1", "-20", "007", "300"],
        [
            "0x1f",
            "1_0",
            "+5",
            " 5",
            "",
            "1.5",
            "-0",
            "-0.00",
            "2.50",
            "1e3",
            "nan",
            "nan(1)",
            "inf",
            "٣",
            ".5",
            "5.",
            "9" * 19,
            "+-1",
            "1e400",
        ],
    ),
    "stamp": (
        pa.string(),
        ["2024-02-29", "1999-12-31"],
        [
            "0000-01-01",
            "2023-02-29",
            "20240229",
            "2024-01-01T10:00",
            "2024-01-01 23:59:59.5",
            "2024-01-01T10:00:00Z",
            "2024-01-01T24:00:00",
            "2024-01-01T10:00:60",
            "2024-01-01T10:00:00.",
        ],
    ),
    "bool": (pa.bool_(), [True, False], []),
    "date": (
        pa.date32(),
        [date(2024, 2, 29), date(1995, 3, 15)],
        [date.min, date.max, date(1969, 12, 31)],
    ),
    "datetime": (
        pa.timestamp("us"),
        [datetime(2024, 2, 29, 12, 30), datetime(1995, 3, 15)],
        [datetime.min, datetime.max, datetime(1969, 12, 31, 23, 59, 59, 999_999)],
    ),
    "utc": (
        pa.timestamp("ms", "UTC"),
        [datetime(2024, 2, 29, 23, 30, tzinfo=UTC), datetime(1960, 1, 1, 5, tzinfo=UTC)],
        [],
    ),
    "zoned": (
        pa.timestamp("us", "Europe/Berlin"),
        [datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN, fold=fold) for fold in (0, 1)],
        [],
    ),
    "list": (pa.list_(pa.int64()), [[1], [2, 3]], [[], [None]]),
}
NUMBERS, TIMES = ["int", "float", "decimal"], ["date", "datetime", "utc", "zoned"]


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object = 0


class Point(NamedTuple):
    x: object
    y: object


def clamp(value, low, high=None):
    if value < low:
        return low
    if high is not None and value > high:
        value = high
    return value


def checked(value):
    if not value:
        raise ValueError(f"{value!r} is not allowed")
    return value


NAMES = {
    **{
        thing.__name__: thing
        for thing in [Decimal, date, datetime, timedelta, Pair, Point, clamp, checked, math, re]
    },
    **{"UTC": UTC, "nan": math.nan, "inf": math.inf, "RATES": {"a": 2, "Ab": 0.5, 1: 7}},
}

# For each sort, expressions that give it. <sort> stands for another expression.
_NUMBER = [
    "(<N> + <N>)",
    "(<N> - <N>)",
    "(<N> * <N>)",
    "(-<N>)",
    "abs(<N>)",
    "min(<N>, <N>)",
    "max(<N>, <N>)",
    "clamp(<N>, <N>, high=<N>)",
    "(<N> // <N>)",
    "(<N> % <N>)",
]
FORMS = {
    "int": [
        *(form.replace("N", "int") for form in _NUMBER),
        *(
            "len(<text>)",
            "int(<number>)",
            "int(<numeral>)",
            "round(<number>)",
            "math.floor(<float>)",
            "math.ceil(<float>)",
            "(<bool> + <bool>)",
            "(<int> * <bool>)",
        ),
        *(
            "<time>.year",
            "<time>.month",
            "<time>.day",
            "<datetime>.hour",
            "<utc>.minute",
            "<datetime>.second",
            "<time>.weekday()",
            "(<date> - <date>).days",
        ),
        *(
            "len(<text>.split(','))",
            "len(<list>)",
            "<list>[0]",
            "RATES.get(<text>, 0)",
            "<text>.find('a')",
            "(<int> & 6)",
        ),
    ],
    "float": [
        *(form.replace("N", "float") for form in _NUMBER),
        *(
            "(<int> / <int>)",
            "(<float> / <number>)",
            "(<int> * <float>)",
            "(<float> - <int>)",
            "float(<number>)",
            "float(<bool>)",
            "float(<numeral>)",
        ),
        *(
            "round(<float>, 2)",
            "round(<float>, 0)",
            "round(<float>, 15)",
            "round(<float>, -1)",
            "math.sqrt(<number>)",
            "(<float> ** 2)",
        ),
    ],
    "decimal": [
        *(form.replace("N", "decimal") for form in _NUMBER),
        *(
            "(1 - <decimal>)",
            "(<decimal> * <int>)",
            "(<int> + <decimal>)",
            "(<decimal> / <int>)",
            "Decimal(<numeral>)",
            "Decimal(<int>)",
            "round(<decimal>, 1)",
        ),
    ],
    "text": [
        *(
            f"<text>.{name}()"
            for name in [
                "lower",
                "upper",
                "title",
                "capitalize",
                "strip",
                "lstrip",
                "rstrip",
                "casefold",
            ]
        ),
        *(
            "<text>.strip('a é')",
            "<text>.replace('a', 'é')",
            "<text>.replace('', '-')",
            "<text>[1:]",
            "<text>[:2]",
            "<text>[1:3]",
            "<text>[-2:]",
            "<text>[2:1]",
            "<text>[0]",
        ),
        *(
            "(<text> + <text>)",
            "str(<any>)",
            "<text>.split(',')[0]",
            "<text>.split(' ')[-1]",
            "<text>.split('a')[1]",
            "max(<text>, <text>)",
            "<time>.isoformat()",
        ),
        *(
            '''f"{r['int0']}-{r['text0']}{r['date0']}"''',
            '''f"{r['float0']:.1f} {r['text1']!r} {r['bool0']}"''',
            "re.sub('[aeiou]', '', <text>)",
        ),
    ],
    "numeral": ["<numeral>.strip()", "str(<number>)"],
    "stamp": ["<stamp>[:10]", "str(<date>)"],
    "bool": [
        *(
            f"(<{sort}> {test} <{sort}>)"
            for sort in ["number", "text", "date"]
            for test in ["<", "<=", ">", ">=", "==", "!="]
        ),
        *(
            "(<datetime> < <datetime>)",
            "(<utc> >= <utc>)",
            "(<utc> == <zoned>)",
            "(<any> == <any>)",
            "(<any> != <any>)",
            "(<bool> < <bool>)",
            "(<number> <= <number> < <number>)",
        ),
        *(
            "(<any> is None)",
            "(<any> is not None)",
            "(not <any>)",
            "bool(<any>)",
            "(<bool> is True)",
            "isinstance(<any>, (int, str))",
            "math.isnan(<number>)",
            "math.isfinite(<float>)",
        ),
        *(
            "(<text> in ('a', 'ß', None))",
            "(<any> in {1, 2, 7})",
            "(<int> not in [1.0, 3])",
            "('a' in <text>)",
            "(<text> in <text>)",
            "(<text> in RATES)",
            "('int0' in r)",
            "('other' in r)",
        ),
        *(
            "<text>.startswith('a')",
            "<text>.endswith(('a', 'z'))",
            "<text>.endswith('')",
            "<numeral>.isdigit()",
            "<text>.isalpha()",
            "<text>.isalnum()",
        ),
    ],
    "date": [
        "date.fromisoformat(<stamp>)",
        "<datetime>.date()",
        "<utc>.date()",
        "<zoned>.date()",
        "(<date> + timedelta(days=1))",
        "min(<date>, <date>)",
    ],
    "datetime": ["datetime.fromisoformat(<stamp>)", "(<datetime> - timedelta(hours=1))"],
    "utc": ["max(<utc>, <utc>)"],
    "zoned": ["<utc>"],
    "list": ["[<int>, <int>]", "<text>.split(',')", "(<list> + [1])"],
}
FOR_ANY_SORT = [
    *(
        "(<S> if <bool> else <S>)",
        "(<S> if <any> else None)",
        "(<S> or <S>)",
        "(<S> and <S>)",
        "(<S> if <bool> else <any>)",
    ),
    *(
        "checked(<S>)",
        "r.get('other', <S>)",
        "(<S>, <any>)[0]",
        "{'k': <S>}['k']",
        "Pair(<S>).left",
        "Point(<any>, y=<S>)[1]",
    ),
]
RESULTS = [
    *["<any>"] * 6,
    *(
        "(<any>, <any>)",
        "[<any>]",
        "{'a': <any>, 'b': {'c': <any>}}",
        "{**r, 'int0': <any>, 'new': <any>}",
        "(r | {'new': <any>})",
        "dict(r, new=<any>)",
    ),
    *(
        "Pair(<any>, right=<any>)",
        "Point(<any>, <any>)",
        "({'a': <any>} if <bool> else None)",
        "({'a': <any>} if <bool> else {'b': <any>})",
        "r[<text>]",
    ),
]
BODIES = [
    """x = <S>
    if <bool>:
        x = <S>
    elif x is None:
        return <any>
    return x, <any>""",
    """total = <number>
    total += <int>
    if total > 5 and <bool>:
        total *= 2
    return total""",
    "first, second = <text>.split(',')\n    return second, first",
    """a, b = <any>, <any>
    a, b = b, a
    if not a or b is None:
        return None
    return [a, b]""",
    "assert <bool>, 'no'\n    return <any>",
]


def source_of_function(luck):
    """Give the text of a function `f` of one record."""
    if luck.random() < 0.15:
        body = luck.choice(BODIES).replace("<S>", f"<{luck.choice(list(SORTS))}>")
        return f"def f(r):\n    {filled(luck, body, 1)}"
    return f"f = lambda r: {filled(luck, luck.choice(RESULTS), luck.choice([1, 1, 2, 2, 3]))}"


def filled(luck, form, depth):
    return re.sub(r"<([a-z]+)>", lambda found: _expression(luck, found[1], depth), form)


def _expression(luck, sort, depth):
    choices = {"number": NUMBERS, "time": TIMES, "any": [*SORTS, *NUMBERS, *["bool", "text"] * 3]}
    sort = luck.choice(choices.get("any" if luck.random() < 0.01 else sort, [sort]))
    if depth and luck.random() < 0.9:
        forms = FOR_ANY_SORT if luck.random() < 0.2 else FORMS[sort]
        return filled(luck, luck.choice(forms).replace("<S>", f"<{sort}>"), depth - 1)
    if sort == "zoned" or luck.random() < 0.75:
        return f"r['{sort}{luck.randrange(2)}']"
    _, ordinary, awkward = SORTS[sort]
    text = repr(luck.choice(ordinary + awkward))
    return f"({text.replace('datetime.timezone.utc', 'UTC').replace('datetime.date', 'date')})"


def function_of(source):
    names = dict(NAMES)
    exec(compile(source, "<random>", "exec"), names)
    return names["f"]


def column(luck, sort, rows):
    """Most columns have only one or two awkward values, or else few batches would get through."""
    kind, ordinary, awkward = SORTS[sort]
    values = luck.sample(ordinary, luck.randint(1, len(ordinary)))
    values += luck.sample(awkward, min(len(awkward), luck.choice([0, 1, 1, 2, 4])))
    values += [None] * (luck.random() < 0.15)
    array = pa.array(luck.choices(values, k=rows + 1), kind)[1:]
    return array.dictionary_encode() if kind == pa.string() and luck.random() < 0.3 else array


def exactly(value):
    """Give something that is equal for two values only if nobody could tell them apart."""
    if isinstance(value, list | tuple):
        return type(value).__name__, list(map(exactly, value))
    if isinstance(value, dict):
        return "dict", list(map(exactly, value.items()))
    if isinstance(value, set):
        return "set", sorted(map(repr, value))
    return repr(value)
