"""A user's program, run twice by `clusters.py` against a cluster that shares no disk with it."""

import os
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import helpers
import pytest
import s3fs
from helpers import Tag

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks

system, address, phase, common = sys.argv[1:]
if system == "ray":
    engine = engines.Ray(address)
elif system == "spark":
    config = {"spark.driver.host": "127.0.0.1", "spark.log.level": "ERROR"}
    engine = engines.Spark(master=address, config=config, timeout=120)
else:
    engine = engines.Dask(address=address)


def decorate(word):
    import late

    return Tag(helpers.shout(word) + late.SUFFIX)


def kill_once(word):
    """On Spark this kills the whole executor, and with it the blocks of the stage before."""
    import psutil

    try:
        Path(common, "killed").touch(exist_ok=False)
    except FileExistsError:
        return
    if system == "spark":
        next(p for p in psutil.Process().parents() if p.name() == "java").kill()
    os.kill(os.getpid(), signal.SIGKILL)


def staged():
    found = s3fs.S3FileSystem(use_listings_cache=False).find("data/staging", detail=True)
    return [key for key, facts in found.items() if facts["size"]]


Path("in.txt").write_text("a b\nb c b\n" * 500)
words = ab.read_text("in.txt").with_engine(engine).flat_map(str.split).map(decorate)
expected = Counter({"A!": 500, "B!": 1500, "C!": 500})

if phase == "first":
    assert not engine.shares_disk()
    assert "on inline" in words.explain()
    counts = words.collect_to_stream(c.frequencies()).peek(kill_once)
    assert dict(counts.to_list()) == expected
    assert Path(common, "killed").exists()

    handed_on = words.with_engine("local").map(str.lower)
    assert "through the client, since" in handed_on.explain()
    assert handed_on.count() == 2500
    words.limit(2).write(sinks.text("out.txt"))
    assert Path("out.txt").read_text() == "A!\nB!\n"
    with pytest.raises(AttributeError) as caught:
        ab.stream([1]).with_engine(engine).map(helpers.shout).count()
    assert "return word.upper()" in "".join(traceback.format_exception(caught.value))

    os.environ["ANABRANCH_STAGING"] = "s3://data/staging"
    assert "staging:" in handed_on.explain()
    assert handed_on.count() == 2500
    assert staged() == []
    words.write(sinks.text("s3://data/words"))
    words.persist("words")
else:
    os.environ["ANABRANCH_STAGING"] = "s3://data/staging"
    kept = engine.collection("words")
    assert bool(staged()) == (system != "ray")
    assert kept.stream().collect(c.frequencies()) == expected
    assert kept.stream().with_engine("local").map(type).first() is Tag
    assert ab.stream([0]).with_engine(engine).map(lambda _: len(list(kept))).first() == 2500
    kept.drop()
    with pytest.raises(ab.CollectionError):
        engine.collection("words")
    from_s3 = ab.read_text("s3://data/words").with_engine(engine)
    assert "on inline" not in from_s3.explain()
    assert from_s3.collect(c.frequencies()) == expected
    assert staged() == []
print(phase, "passed")
