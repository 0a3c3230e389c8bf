"""Each query takes the stream of all events."""

from collections.abc import Callable
from operator import itemgetter
from statistics import fmean
from typing import Any

import anabranch as ab
from anabranch import collectors as c
from anabranch.examples.nexmark.events import DISORDER, Event

Events = ab.Stream[Event]
Results = ab.Stream[Any]
TEN_SECONDS = ab.tumbling(seconds=10)
price = itemgetter("price")


def timed(events: Events) -> Events:
    return events.with_time(itemgetter("t"), lateness=DISORDER)


def only(kind: str, events: Events) -> Events:
    """The time is read first, so that all events move the watermark."""
    return timed(events).filter(lambda event: event["kind"] == kind)


def all_greatest(key: Callable[[Any], Any]) -> ab.Collector[Any, list[Any]]:
    """Like `c.max`, but it gives a list of all the records that tie."""

    def add(greatest: list[Any], record: Any) -> None:
        if not greatest or key(record) > key(greatest[0]):
            greatest[:] = [record]
        elif key(record) == key(greatest[0]):
            greatest.append(record)

    def combine(greatest: list[Any], later: list[Any]) -> None:
        for record in later:
            add(greatest, record)

    return ab.Collector(list, add, combine)


def q0(events: Events) -> Results:
    """Pass each bid on."""
    return only("bid", events)


def q1(events: Events) -> Results:
    """Convert each bid from dollars to euros."""
    return only("bid", events).map(lambda bid: bid | {"price": 0.908 * bid["price"]})


def q2(events: Events) -> Results:
    """Select the bids for some auctions."""
    chosen = only("bid", events).filter(lambda bid: bid["auction"] % 123 == 0)
    return chosen.map(itemgetter("auction", "price"))


def q3(events: Events) -> Results:
    """Who in Oregon, Idaho or California is selling in category 10?"""
    sellers = only("person", events).filter(lambda person: person["state"] in ("OR", "ID", "CA"))
    auctions = only("auction", events).filter(lambda auction: auction["category"] == 10)
    pairs = auctions.join(sellers, itemgetter("seller"), itemgetter("id"))
    return pairs.map(lambda pair: (pair[1]["name"], pair[1]["state"], pair[0]["id"]))


def q4(events: Events) -> Results:
    """The average winning price in each category."""
    return q9(events).running(itemgetter("category"), c.mean(price))


def q5(events: Events) -> Results:
    """Every 2 seconds: the auctions that had the most bids in the last 10."""
    recent = only("bid", events).window(ab.sliding(seconds=10, every=2))
    counts = recent.group_by(itemgetter("auction"), c.count(), name="counts")
    # The results of one window have one time, so they meet in one of these.
    together = counts.window(ab.tumbling(seconds=2))
    hottest = together.collect_to_stream(all_greatest(itemgetter(1)), name="hottest")
    return hottest.flat_map(itemgetter(1))


def q6(events: Events) -> Results:
    """After each sale: the average price of that seller's last 10 sales."""

    def average(prices: list[int], sale: Event) -> tuple[list[int], tuple[int, float]]:
        prices = [*prices[-9:], sale["price"]]
        return prices, (sale["seller"], fmean(prices))

    return q9(events).stateful_map(itemgetter("seller"), average, initial=list)


def q7(events: Events) -> Results:
    """The highest bids of each 10 seconds."""
    highest = only("bid", events).window(TEN_SECONDS).collect_to_stream(all_greatest(price))
    return highest.flat_map(itemgetter(1))


def q8(events: Events) -> Results:
    """The people who joined and opened an auction in the same 10 seconds."""
    people = only("person", events).window(TEN_SECONDS)
    auctions = only("auction", events).window(TEN_SECONDS)
    names = people.group_by(itemgetter("id"), c.to_list(itemgetter("name")), name="people")
    sellers = auctions.group_by(itemgetter("seller"), c.count(), name="sellers")
    pairs = names.join(sellers, itemgetter(0), itemgetter(0), within=0)
    return pairs.map(lambda pair: (pair[0][0][1], pair[0][1][0], pair[0][0][0].start))


def q9(events: Events) -> Results:
    """The winning bid of each auction, when it closes."""

    def on_event(sale: Event | None, event: Event, ctx: ab.ProcessContext) -> Any:
        if event["kind"] == "auction":
            ctx.at(event["expires"])
            return {name: event[name] for name in ("id", "seller", "category")} | {"price": 0}
        if sale is None:  # the auction has not opened, or has closed
            return ab.DROP
        if event["price"] > sale["price"]:
            sale.update(price=event["price"], bidder=event["bidder"])
        return sale

    def on_close(sale: Event, tag: None, ctx: ab.ProcessContext) -> Any:
        if sale["price"]:
            ctx.emit(sale)
        return ab.DROP

    trade = timed(events).filter(lambda event: event["kind"] != "person")
    return trade.process(_auction_of, on_event, on_timer=on_close, name="sales")


def q11(events: Events) -> Results:
    """The number of bids in each session of a bidder."""
    sessions = only("bid", events).window(ab.session(seconds=10))
    return sessions.group_by(itemgetter("bidder"), c.count())


def q12(events: Events) -> Results:
    """The number of bids of each bidder in each 10 seconds of the clock."""
    bids = events.filter(lambda event: event["kind"] == "bid")
    return bids.window(TEN_SECONDS).group_by(itemgetter("bidder"), c.count())


def q18(events: Events) -> Results:
    """Each bidder's last bid for each auction."""
    latest = c.max(itemgetter("t", "price"))
    return only("bid", events).running(itemgetter("bidder", "auction"), latest)


def q19(events: Events) -> Results:
    """The ten highest bids of each auction."""
    highest = c.top(10, itemgetter("price", "t", "bidder"))
    return only("bid", events).running(itemgetter("auction"), highest)


def q20(events: Events) -> Results:
    """Each bid in category 10, with its auction."""
    auctions = only("auction", events).filter(lambda auction: auction["category"] == 10)
    return only("bid", events).join(auctions, itemgetter("auction"), itemgetter("id"))


def _auction_of(event: Event) -> Any:
    return event["id"] if event["kind"] == "auction" else event["auction"]


QUERIES = {
    query.__name__: query
    for query in (q0, q1, q2, q3, q4, q5, q6, q7, q8, q9, q11, q12, q18, q19, q20)
}
