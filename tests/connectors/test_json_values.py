"""The fast JSON parser gives what the standard library's does, errors included."""

import json
import random
import struct

import pytest

import anabranch as ab
from anabranch import engines
from anabranch.connectors.files.jsonl import from_json

GOOD = [
    *(str(sign * 2**bits + near) for sign in (1, -1) for bits in (63, 64, 200) for near in (-1, 1)),
    *("NaN", "Infinity", "-Infinity", "1e400", "1e-400", "-0", "-0.0", "1E5", "5e-324"),
    *("0.1000000000000000055511151231257827", "123456789012345678901234567890.5"),
    *(r'"\ud800"', r'"\ud83d\ude00"', r'"\ude00\ud83d"', r'"\u0000\/"', '"\x7f\u2028é"'),
    *('{"a": 1, "b": 2, "a": 3}', " \t[1, {}] ", "[" * 300 + "]" * 300),
]
BAD = ["01", "1.", "+1", "[1,]", "1 2", "nan", '"a\x01"', "\x0c1", "1" * 5000, "[" * 200_000]


@pytest.fixture(params=["inline", "live"])
def engine(request):
    return engines.Live(hosts=0) if request.param == "live" else "inline"


def test_values_are_those_of_json_loads(engine, tmp_path):
    for number, line in enumerate(GOOD):  # alone, so that no other line forces the slow path
        (tmp_path / f"{number:02}.jsonl").write_text(line + "\n")
    found = ab.read_jsonl(tmp_path).with_engine(engine).map(ascii).to_list()
    assert found == [ascii(json.loads(line)) for line in GOOD]


@pytest.mark.parametrize("line", BAD, ids=lambda line: ascii(line[:8]))
def test_what_json_loads_refuses_is_refused_with_its_line(line, engine, tmp_path):
    (path := tmp_path / "in.jsonl").write_text(f"1\n\n{line}\n2\n")
    with pytest.raises(ab.ReadError, match="line 3.*JSON"):
        ab.read_jsonl(path).with_engine(engine).count()


def test_floats_are_rounded_alike():
    luck = random.Random(1)
    for _ in range(5000):
        (number,) = struct.unpack("d", luck.randbytes(8))
        digits = f"{luck.getrandbits(90)}e{luck.randint(-340, 280)}"
        for text in (json.dumps(number), digits):
            assert repr(from_json(text)) == repr(json.loads(text))
