"""The queries as Bytewax dataflows. Each takes the stream of all events, and gives one of rows.

They work on whole batches, with `stateful_batch`. Bytewax's window operators are not used, since q5
ran at 10,000 events a second with them. It has no watermark across keys, so it cannot tell when an
auction or a window has closed: the queries in `UPDATING` give `(key, rows)`, which replaces that
key's earlier rows.
"""

from collections import Counter, defaultdict
from operator import itemgetter

from bytewax import operators as op
from bytewax.operators import StatefulBatchLogic

from bench.nexmark.expected import bid_row, window_start

UPDATING = {"q4", "q5", "q7", "q9"}


class Join(StatefulBatchLogic):
    """Pairs each auction with each other event of its key. `op.join` would repeat earlier pairs."""

    def __init__(self, state):
        self.auctions, self.others = state or ([], [])

    def on_batch(self, events):
        auctions = [event for event in events if event["kind"] == "auction"]
        others = [event for event in events if event["kind"] != "auction"]
        pairs = [(auction, other) for auction in auctions for other in self.others]
        self.auctions += auctions
        self.others += others
        pairs += [(auction, other) for auction in self.auctions for other in others]
        return pairs, self.RETAIN

    def snapshot(self):
        return list(self.auctions), list(self.others)


class Hottest(StatefulBatchLogic):
    """Adds up a window's counts of bids, and gives its auctions that have the most so far."""

    def __init__(self, state):
        self.counts, self.hottest = state or (Counter(), set())

    def on_batch(self, partial_counts):
        for counts in partial_counts:
            self.counts.update(counts)
        candidates = self.hottest.union(*partial_counts)
        most = max(map(self.counts.get, candidates))
        self.hottest = {auction for auction in candidates if self.counts[auction] == most}
        return [[(auction, most) for auction in self.hottest]], self.RETAIN

    def snapshot(self):
        return self.counts.copy(), self.hottest


class Winner(StatefulBatchLogic):
    """Gives an auction's winning bid whenever it changes. Bids wait only until their auction."""

    def __init__(self, state):
        self.auction, self.bids, self.price = state or (None, [], 0)

    def on_batch(self, events):
        for event in events:
            if event["kind"] == "auction":
                self.auction = event
            else:
                self.bids.append(event)
        if (auction := self.auction) is None:
            return [], self.RETAIN
        valid = [bid for bid in self.bids if auction["t"] <= bid["t"] <= auction["expires"]]
        best, self.bids = max(valid, key=itemgetter("price"), default=None), []
        if best is None or best["price"] <= self.price:
            return [], self.RETAIN
        self.price = best["price"]
        row = auction["id"], auction["seller"], auction["category"], self.price, best["bidder"]
        return [[row]], self.RETAIN

    def snapshot(self):
        return self.auction, list(self.bids), self.price


def keyed(events, **fields):
    """Keep the events of the given kinds, each under the key in that kind's field."""

    def with_keys(batch):
        return [(str(e[fields[e["kind"]]]), e) for e in batch if e["kind"] in fields]

    return op.flat_map_batch("keyed", events, with_keys)


def without_other_categories(events):
    def keep(batch):
        return [event for event in batch if event.get("category", 10) == 10]

    return op.flat_map_batch("category", events, keep)


def q0(events):
    return op.flat_map_batch(
        "bids", events, lambda batch: [bid_row(e) for e in batch if e["kind"] == "bid"]
    )


def q3(events):
    def is_wanted(keyed_event):
        _, event = keyed_event
        if event["kind"] == "auction":
            return event["category"] == 10
        return event["state"] in ("OR", "ID", "CA")

    def row(keyed_pair):
        _, (auction, person) = keyed_pair
        return person["name"], person["state"], auction["id"]

    wanted = op.filter("wanted", keyed(events, person="id", auction="seller"), is_wanted)
    return op.map("rows", op.stateful_batch("join", wanted, Join), row)


def q4(events):
    def rise(before, rows):
        ((_, _, category, price, _),) = rows
        return price, (category, price - (before or 0), before is None)

    def mean(totals, change):
        (total, count), (category, more, is_new) = totals or (0, 0), change
        total, count = total + more, count + is_new
        return (total, count), [(category, total / count)]

    rises = op.stateful_map("rises", q9(events), rise)
    by_category = op.map("by_category", rises, lambda pair: (str(pair[1][0]), pair[1]))
    return op.stateful_map("means", by_category, mean)


def q5(events):
    def count(batch):
        slices = defaultdict(list)
        for event in batch:
            if event["kind"] == "bid":
                slices[window_start(event, 2)].append(event["auction"])
        counted = [(start, Counter(auctions)) for start, auctions in slices.items()]
        return [(str(start - back), n) for start, n in counted for back in range(0, 10, 2)]

    def rows(update):
        start, hottest = update
        return start, [(int(start), auction, most) for auction, most in hottest]

    counts = op.flat_map_batch("counts", events, count)
    return op.map("rows", op.stateful_batch("hottest", counts, Hottest), rows)


def q7(events):
    def highest(rows):
        price = max(map(itemgetter(2), rows))
        return [row for row in rows if row[2] == price]

    def highest_in_batch(batch):
        windows = defaultdict(list)
        for event in batch:
            if event["kind"] == "bid":
                windows[window_start(event, 10)].append(bid_row(event))
        return [(str(start), highest(rows)) for start, rows in windows.items()]

    def merge(before, rows):
        rows = highest((before or []) + rows)
        return rows, rows

    return op.stateful_map("highest", op.flat_map_batch("bids", events, highest_in_batch), merge)


def q8(events):
    def by_person_and_window(batch):
        return [
            (f"{event.get('seller', event['id'])} {window_start(event, 10)}", event)
            for event in batch
            if event["kind"] != "bid"
        ]

    def match(state, event):
        person, has_sold = state or (None, False)
        was_given = person and has_sold
        if event["kind"] == "person":
            person = event["id"], event["name"], window_start(event, 10)
        else:
            has_sold = True
        return (person, has_sold), [person] if person and has_sold and not was_given else []

    people = op.flat_map_batch("people", events, by_person_and_window)
    return op.flat_map("rows", op.stateful_map("match", people, match), itemgetter(1))


def q9(events):
    return op.stateful_batch("winners", keyed(events, auction="id", bid="auction"), Winner)


def q20(events):
    def row(keyed_pair):
        _, (auction, bid) = keyed_pair
        return *bid_row(bid), auction["seller"], 10, auction["t"], auction["expires"]

    trade = keyed(without_other_categories(events), auction="id", bid="auction")
    return op.map("rows", op.stateful_batch("join", trade, Join), row)


QUERIES = {query.__name__: query for query in (q0, q3, q4, q5, q7, q8, q9, q20)}
