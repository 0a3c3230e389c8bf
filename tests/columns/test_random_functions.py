"""A translated function gives what Python gives, or declines. `FUNCTIONS=100000` runs more."""

import operator
import os
import random
import re
import warnings
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
import pytest
from random_functions import SORTS, column, exactly, function_of, source_of_function

from anabranch.columns.evaluating import evaluate
from anabranch.columns.functions.expressions import Untranslatable
from anabranch.columns.functions.fields import field_names, use_of_record
from anabranch.columns.functions.translating import translate
from anabranch.columns.kernels import comparing, numbers, operands, parsing, text
from anabranch.columns.library import Declined
from anabranch.columns.making import from_values
from anabranch.columns.records import Columns
from anabranch.columns.values import Column, Kind, dict_of
from anabranch.connectors.arrow import to_records
from anabranch.connectors.arrow.columns import fields_of

SEEDS = int(os.environ.get("FUNCTIONS", "1500"))


def inputs(luck, source):
    """Give the same records in columns, and as Python's. Some have a column of mixed types."""
    rows = luck.choice([1, 3, 8, 20, 20, 300])
    names = sorted({"int0", "text1", *re.findall(rf"'((?:{'|'.join(SORTS)})\d)'", source)})
    batch = pa.record_batch({name: column(luck, name[:-1], rows) for name in names})
    fields, records = fields_of(batch), to_records(batch)
    if luck.random() < 0.2:
        name, other = luck.choice(names), luck.choice(names)
        for record in records:
            record[name] = record[luck.choice([name, other])]
        fields[name] = from_values([record[name] for record in records])
    return fields, records


def check(seed):
    """Say what became of the seed's function."""
    luck = random.Random(seed)
    source = source_of_function(luck)
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        function = function_of(source)
    fields, records = inputs(luck, source)
    try:
        expression = translate(function)
    except Untranslatable:
        return "untranslatable"
    try:
        expected = [function(record) for record in records]
    except Exception as error:
        expected = error
    used = field_names(use_of_record(expression))
    fields = {name: value for name, value in fields.items() if used is None or name in used}
    try:
        result = evaluate(expression, Columns(dict_of(fields), len(records)))
    except Declined:
        return "raises" if isinstance(expected, Exception) else "declined"
    found = Columns(result, len(records)).to_list()
    assert not isinstance(expected, Exception), f"seed {seed}: {source} hides {expected!r}"
    for record, one, other in zip(records, found, expected, strict=True):
        assert exactly(one) == exactly(other), f"seed {seed}: {source} of {record}"
    return "same"


@pytest.mark.slow
@pytest.mark.timeout(0 if "FUNCTIONS" in os.environ else 120)
def test_values_types_order_and_exceptions_are_pythons():
    outcomes = Counter(map(check, range(SEEDS)))
    assert outcomes["same"] > 0.55 * SEEDS, outcomes
    assert outcomes["declined"] + outcomes["untranslatable"] < 0.03 * SEEDS, outcomes


def truncating_division(arguments):
    one, other = map(operands.exact, arguments)
    if one and other and not (one.is_decimal or other.is_decimal):
        return Column(Kind.INT, pc.divide_checked(one.units, other.units))
    return None


def arrows_upper(arguments):
    (given,) = arguments
    return given.with_array(pc.utf8_upper(given.array)) if given.kind is Kind.TEXT else None


PLANTED = {
    "// rounds towards zero": (numbers.KERNELS, operator.floordiv, truncating_division),
    "integers wrap round": (vars(operands), "LARGEST", 2**200),
    "any integer fits a float": (vars(operands), "LARGEST_IN_FLOAT", 2**64),
    "upper follows Arrow's rules": (text.KERNELS, text.e.Method("upper"), arrows_upper),
    "strip knows only the usual spaces": (vars(text), "SPACES", " \t\r\n"),
    "round trusts its product": (vars(numbers), "_NEAR_A_HALF", 1.0),
    "None is less than anything": (vars(comparing), "TAKING_NONE", {operator.lt, operator.gt}),
    "int reads hexadecimal": (vars(parsing), "all_bytes", lambda strings: b""),
}


@pytest.mark.slow
@pytest.mark.parametrize("difference", PLANTED)
def test_a_planted_difference_is_found(difference, monkeypatch):
    monkeypatch.setitem(*PLANTED[difference])
    with pytest.raises(AssertionError, match=r"seed \d+"):
        for seed in range(20_000):
            check(seed)
