"""What users' code logs in hosts and workers reaches the program's own handlers."""

import logging

import pytest
from failing_shop import Order
from servers import eventually

import anabranch as ab
from anabranch import engines

pytestmark = pytest.mark.slow


def noisy(record):
    logging.getLogger("shop").info("saw %s", record, extra={"record_id": record})
    logging.getLogger("shop").debug("too quiet")
    return record


def lines(caplog):
    return [(x.getMessage(), x.threadName) for x in caplog.records if x.name == "shop"]


@pytest.mark.parametrize("hosts", [0, 1])
def test_turns_and_effects_log_with_their_vat(tmp_path, caplog, hosts):
    with ab.Cluster(tmp_path, hosts=hosts) as cluster:
        caplog.set_level(logging.INFO, "shop")
        ab.wait(cluster.spawn(Order, 3, name="third").pay())
        eventually(lambda: len(lines(caplog)) == 2)
    assert lines(caplog) == [
        ("paying 3", "vat 'third' (Order)"),
        ("charging 3", "effect charge of vat 'third' (Order)"),
    ]


@pytest.mark.parametrize("engine", [engines.Inline, engines.Local, engines.Live])
def test_steps_log_at_the_programs_level(caplog, engine):
    caplog.set_level(logging.INFO, "shop")
    assert ab.stream([7]).with_engine(engine()).map(abs).map(noisy).map(str).to_list() == ["7"]
    [(message, source)] = lines(caplog)
    assert message == "saw 7" and source.partition(" of job ")[0] == "step map(noisy)"
    assert (" of job " in source) == (engine is engines.Live)
    assert [x.record_id for x in caplog.records if x.name == "shop"] == [7]


async def noisy_later(record):
    return noisy(record)


def test_map_async_and_sinks_log_with_their_names(caplog, tmp_path):
    caplog.set_level(logging.INFO, "shop")
    numbers = ab.stream([7]).with_engine(engines.Live(tmp_path, hosts=0, name="j"))
    with numbers.map_async(noisy).map_async(noisy_later).start(ab.sinks.function(noisy)) as job:
        job.wait()
    assert [source for _, source in lines(caplog)] == [
        "step map_async(noisy)",
        "step map_async(noisy_later)",
        "sink 'sink' of job 'j'",
    ]
