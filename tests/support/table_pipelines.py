"""Random pipelines of translatable functions over tables, run with columns on and off.

`tests/support/pipelines` compares the steps with plain Python. This compares columns with rows, in
everything that could show: values, types, order, errors with their notes, and diverted records.
"""

import csv
import json
import os
import random
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
from random_functions import NAMES, SORTS, column, exactly, filled

import anabranch as ab
from anabranch import collectors, sinks

_IN_JSON = ["int", "float", "text", "numeral", "stamp", "bool", "list"]
_IN_CSV = {"int": "int", "float": "float", "bool": "bool", "decimal": "Decimal", "date": "date"}
_CSV_TYPES = ", ".join(f"{sort}{n}={kind}" for sort, kind in _IN_CSV.items() for n in (0, 1))
_KEYS = ["<text>", "<int>", "<bool>", "<number>", "<time>", "(<text>, <int>)", "(<bool>, <any>)"]
_SORT_KEYS = ["<text>", "<number>", "<date>", "(<bool>, <number>)", "(<text>, <int>)"]
_COLLECTORS = [
    "c.count()",
    *(
        "c.sum(lambda r: <number>)",
        "c.sum(lambda r: <float>)",
        "c.sum(lambda r: <bool>)",
        "c.mean(lambda r: <number>, default=0)",
    ),
    *(
        "c.min(lambda r: SORT_KEY, default=0)",
        "c.max(lambda r: SORT_KEY, default=0)",
        "c.top(3, lambda r: SORT_KEY)",
        "c.top(0, lambda r: SORT_KEY)",
    ),
    *(
        "c.to_list(lambda r: <any>)",
        "c.to_set(lambda r: KEY)",
        "c.quantile(0.5, lambda r: <int>, default=0)",
    ),
    *("c.all_of(COLLECTOR, COLLECTOR)", "c.all_of(a=COLLECTOR, b=COLLECTOR, n=c.count())"),
]
_STEPS = [
    *[".filter(lambda r: <bool>ON_ERROR)"] * 3,
    *(
        ".filter(lambda r: r['id'] > 70)",
        ".filter(lambda r: 20 <= r['id'] < 45 or r['int0'] == 7)",
        ".filter(lambda r: r.get('part') != 'a')",
    ),
    *(
        ".map(lambda r: {**r, 'int0': <int>, 'text1': <text>}ON_ERROR)",
        ".map(lambda r: (r, <any>)).map(lambda p: p[0])",
    ),
    *(
        ".distinct(lambda r: KEY)",
        ".sorted(lambda r: SORT_KEY)",
        ".sorted(lambda r: SORT_KEY, reverse=True)",
    ),
    *(".limit(60)", ".skip(11)", ".repartition(3)", ".peek(id)", ".concat(SOURCE)"),
    ".join(SOURCE, lambda r: r['id'], lambda r: r['id'] + 3)"
    ".map(lambda p: p[1] if p[0]['id'] % 2 else p[0])",
    ".join(SOURCE.limit(9), lambda r: KEY, lambda r: KEY, how='HOW').map(lambda p: p[0] or p[1])",
    ".join(SOURCE.skip(90), lambda r: r['int0'], lambda r: r['int1'], how='HOW')"
    ".filter(lambda p: p[0] is not None and (p[1] is None or p[1]['id'] > 95))"
    ".map(lambda p: p[0])",
]
_ENDS = [
    *[
        ".collect(c.group_by(lambda r: KEY, COLLECTOR))",
        ".group_by(lambda r: KEY, COLLECTOR).to_list()",
        ".collect(COLLECTOR)",
    ]
    * 3,
    *(
        ".to_list()",
        ".count()",
        ".map(lambda r: (<any>, <any>)).to_list()",
        ".map(lambda r: KEY).collect(c.frequencies())",
    ),
    ".collect(c.to_dict(lambda r: KEY, lambda r: <any>))",
    ".group_by(lambda r: r['int0'], c.count()).sorted(lambda p: p[1]).limit(3).to_list()",
    ".join(ab.stream([(1, 'x'), (2.0, 'y'), (2, 'z')]), lambda r: <int>, lambda p: p[0], how='HOW')"
    ".map(lambda p: (p[0] and p[0]['id'], p[1]))"
    ".to_list()",
    ".map(lambda r: {'a': <any>, 'b': <number>}).write(sinks.parquet(OUT)) or pq.read_table(OUT)",
    ".map(lambda r: (<any>, <decimal>)).to_arrow()",
    ".map(lambda r: {'id': r['id'], 'b': <int>})"
    ".map_batches(lambda t: t.slice(1), format='arrow', size=7)"
    ".filter(lambda r: r['b'])"
    ".to_list()",
]


def _write_input(luck, folder):
    """Give the code of a source, and the sorts that it has."""
    form = luck.choice(["parquet", "parquet", "parquet", "table", "csv", "jsonl"])
    sorts = _IN_JSON if form == "jsonl" else SORTS
    named = {f"{sort}{n}": sort for sort in sorts for n in (0, 1)}
    tables = []
    for first in (0, 50):
        calm = random.Random(luck.random())
        arrays = {name: _column(calm, sort) for name, sort in named.items()}
        tables.append(pa.table({"id": range(first, first + 50), **arrays}))
    if form == "table":
        return "ab.stream(TABLE, partitions=2)", pa.concat_tables(map(_decoded, tables))
    for table, part in zip(tables, "ab", strict=True):
        (path := Path(folder, "in", f"part={part}", f"0.{form}")).parent.mkdir(parents=True)
        if form == "parquet":
            pq.write_table(table, path, row_group_size=luck.choice([10, 50]))
            continue
        with path.open("w", newline="") as file:
            if form == "csv":
                csv.writer(file).writerows(
                    [table.column_names, *map(dict.values, table.to_pylist())]
                )
                continue
            for record in table.to_pylist():
                print(json.dumps({k: v for k, v in record.items() if v is not None}), file=file)
    options = f", types=dict({_CSV_TYPES})" if form == "csv" else ""
    return f"ab.read_{form}(FOLDER + '/in', block_size='1MB'{options})", None


def _column(luck, sort):
    """Few are awkward, since one bad record in any of them may end the job."""
    kind, ordinary, _ = SORTS[sort]
    return (
        column(luck, sort, 50)
        if luck.random() < 0.4
        else pa.array(luck.choices(ordinary, k=50), kind)
    )


def _decoded(table):
    arrays = (c.cast(pa.string()) if pa.types.is_dictionary(c.type) else c for c in table.columns)
    return pa.table(list(arrays), table.column_names)


def _code(luck, source):
    code = (
        "SOURCE"
        + "".join(luck.choices(_STEPS, k=luck.choice([0, 1, 1, 2, 3])))
        + luck.choice(_ENDS)
    )
    options = {
        "COLLECTOR": _COLLECTORS,
        "SORT_KEY": _SORT_KEYS,
        "KEY": _KEYS,
        "HOW": ["inner", "left", "right", "outer"],
        "ON_ERROR": ["", ", on_error=DIVERT"],
        "SOURCE": [f"{source}.with_engine(ENGINE)"],
    }
    for word, choices in options.items():
        while word in code:
            code = code.replace(word, luck.choice(choices), 1)
    return filled(luck, code, luck.choice([0, 0, 1]))


def _outcome(code, names, setting):
    folder = Path(names["FOLDER"])
    diverted, out = folder / "diverted.jsonl", folder / "out.parquet"
    names = names | {"DIVERT": ab.divert(sinks.jsonl(diverted)), "OUT": out}
    with mock.patch.dict(os.environ, ANABRANCH_COLUMNS=setting):
        try:
            result = eval(code, names)
        except Exception as error:
            return "error", type(error).__name__, str(error), getattr(error, "__notes__", [])[:1]
    if isinstance(result, pa.Table):
        result = str(result.schema), result.to_pylist()
    lines = diverted.read_text() if diverted.exists() else None
    for path in (diverted, out):
        path.unlink(missing_ok=True)
    return "result", exactly(result), lines


def check(engine, seed):
    """Give whether the job ended well, and whether columns took part."""
    luck = random.Random(seed)
    with tempfile.TemporaryDirectory() as folder:
        source, table = _write_input(luck, folder)
        text = _code(luck, source)
        if "jsonl" in source:
            for sort in SORTS.keys() - _IN_JSON:
                text = text.replace(f"r['{sort}", "r['int")
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            code = compile(text, "<pipeline>", "eval")
        names = NAMES | {"ab": ab, "c": collectors, "sinks": sinks, "pq": pq}
        names |= {"FOLDER": folder, "TABLE": table, "ENGINE": engine}
        as_rows, in_columns = (_outcome(code, names, setting) for setting in ("0", "always"))
    assert in_columns == as_rows, f"seed {seed}: {text}"
    return as_rows[0] == "result", any(stage.rows_in_columns for stage in ab.last_report().stages)
