"""An async function is awaited or refused, wherever it is given."""

import asyncio
import functools

import pytest

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, operations, sinks, sources

pytestmark = [pytest.mark.usefixtures("inline"), pytest.mark.filterwarnings("error")]


async def double(n=0, *_):
    return 2 * n


async def generate(n=0, *_):
    yield n


class Client:
    async def __call__(self, *_):
        pass

    async def post(self, *_):
        pass


FORMS = {
    "function": double,
    "generator": generate,
    "object": Client(),
    "method": Client().post,
    "partial": functools.partial(double),
    "partial of an object": functools.partial(Client()),
}
NUMBERS = ab.stream([1, 2, 3], partitions=1)
IN_THE_LOOP = {
    "map": NUMBERS.map,
    "map, then another": lambda f: ab.stream([1]).map(f).map(str),
    "map, cut short": lambda f: ab.stream([1]).map(f).map(str).first(),
    "filter": NUMBERS.filter,
    "filter, after a filter": NUMBERS.filter(lambda n: n > 2).filter,
    "flat_map": NUMBERS.flat_map,
    "map_batches": NUMBERS.map_batches,
    "peek": NUMBERS.peek,
    "for_each": NUMBERS.for_each,
    "any": NUMBERS.any,
    "all": NUMBERS.all,
    "reduce": NUMBERS.reduce,
    "group_by": NUMBERS.group_by,
    "stateful_map": lambda f: NUMBERS.stateful_map(abs, f, initial=int),
    "initial": lambda f: NUMBERS.stateful_map(abs, lambda s, n: (s, n), initial=f),
    "accumulator": lambda f: NUMBERS.collect(ab.Collector(list, f, list.__add__)),
    "sum": lambda f: NUMBERS.collect(c.sum(f)),
    "to_dict": lambda f: NUMBERS.collect(c.to_dict(abs, f)),
    "fold": lambda f: NUMBERS.collect(c.fold(0, f, max)),
}
ELSEWHERE = {
    "distinct": NUMBERS.distinct,
    "sorted": NUMBERS.sorted,
    "join": lambda f: NUMBERS.join(NUMBERS, abs, f),
    "lookup": lambda f: NUMBERS.lookup(NUMBERS, f, abs),
    "time": lambda f: NUMBERS.window(ab.tumbling(1), time=f),
    "combiner": lambda f: ab.Collector(list, list.append, f),
    "finisher": lambda f: ab.Collector(list, list.append, list.__add__, f),
    "supplier": lambda f: c.fold(f, max, max),
    "types": lambda f: ab.read_csv(__file__, types={"n": f}),
    "Kafka's key": lambda f: sinks.kafka("t", brokers="127.0.0.1:1", key=f),
    "Kafka's value": lambda f: sinks.kafka("t", brokers="127.0.0.1:1", value=f),
    "Map": operations.Map,
    "KeyedReduce": lambda f: operations.KeyedReduce(abs, f, int),
    "Join": lambda f: operations.Join(predicate=f),
}


def run(made):
    return made.count() if isinstance(made, ab.Stream) else made


@pytest.mark.parametrize("use", IN_THE_LOOP | ELSEWHERE)
def test_an_async_function_is_refused(use):
    for function in FORMS.values():
        with pytest.raises(ab.UsageError, match=r"(?s)async.*asyncio\.run"):
            run((IN_THE_LOOP | ELSEWHERE)[use](function))


@pytest.mark.parametrize("use", IN_THE_LOOP)
@pytest.mark.parametrize("called", [double, generate])
def test_a_plain_function_that_calls_one_is_refused(use, called):
    with pytest.raises(ab.UsageError, match=f"{called.__name__} is async"):
        run(IN_THE_LOOP[use](lambda *given: called(*given[:1])))


@pytest.mark.parametrize("step", ["map", "filter", "flat_map", "map_batches", "peek"])
def test_the_refusal_is_not_diverted(step):
    stream = getattr(NUMBERS, step)(lambda n: double(n), on_error=ab.divert(sinks.function(id)))  # noqa: PLW0108
    with pytest.raises(ab.UsageError, match="double is async"):
        stream.count()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", "live"])
def test_it_is_refused_on_workers(engine):
    with engines.Local() if engine == "local" else engines.Live(hosts=0) as on:
        with pytest.raises(ab.UsageError, match="double is async"):
            NUMBERS.with_engine(on).for_each(lambda n: double(n + 1))
        assert NUMBERS.with_engine(on).map(double).map(asyncio.run).to_list() == [2, 4, 6]


def test_a_later_step_may_run_what_map_gives():
    async def gather(calls):
        return await asyncio.gather(*calls)

    batched = NUMBERS.map(double).map_batches(lambda calls: asyncio.run(gather(calls)))
    assert batched.to_list() == NUMBERS.map(double).map(asyncio.run).to_list() == [2, 4, 6]


def test_a_plain_wrapper_of_an_async_function_is_plain():
    wrapper = functools.wraps(double)(lambda n: asyncio.run(double(n)))
    assert NUMBERS.filter(wrapper).map(wrapper).to_list() == [2, 4, 6]


def test_the_function_sink_awaits():
    seen = []

    async def keep(n):
        seen.append(n)

    NUMBERS.write(sinks.function(keep))
    NUMBERS.write(sinks.function(lambda n: keep(-n)))
    assert seen == [1, 2, 3, -1, -2, -3]
    with pytest.raises(ab.UsageError, match="async generator"):
        sinks.function(generate)


def test_an_async_source_is_refused():
    with pytest.raises(ab.UsageError, match="It is async"):
        ab.stream(generate())


@pytest.mark.parametrize(
    ("interface", "method"),
    [
        (ab.Source, "read"),
        (ab.Sink, "commit"),
        (ab.Writer, "write"),
        (ab.Appender, "append"),
        (ab.Strategy, "deliver"),
        (ab.Collector, "finish"),
    ],
)
def test_an_async_method_of_a_plug_in_is_refused(interface, method):
    type("Mine", (interface,), {"helper": double})
    with pytest.raises(ab.UsageError, match=f"Mine.{method} is async"):
        type("Mine", (interface,), {method: double})


class Counting(ab.Operation):
    strategy = operations.KeyedReduce.strategy
    key, initial = abs, double

    def react(self, state, record, ctx):
        return state


@pytest.mark.parametrize(
    "operation",
    [
        operations.Map(lambda n: double(n + 1)),
        operations.Filter(lambda n: double(n + 1)),
        Counting(),
    ],
)
def test_it_is_refused_in_a_workflow(tmp_path, operation):
    with ab.Cluster(tmp_path, hosts=0) as cluster, pytest.raises(ab.Error, match="is async"):
        flow = ab.Workflow("refused")
        flow.source(sources.items([1])) >> flow.node(operation) >> flow.sink(sinks.function(id))
        flow.deploy(cluster).wait(20)
