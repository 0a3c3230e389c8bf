"""What each query must give, in plain loops. These tuples are the rows of every contender."""

from collections import Counter, defaultdict
from math import isclose
from statistics import fmean


def only(kind, events):
    return [event for event in events if event["kind"] == kind]


def bid_row(bid):
    return bid["auction"], bid["bidder"], bid["price"], bid["t"]


def window_start(event, seconds):
    return int(event["t"] // seconds * seconds)


def q0(events):
    return [bid_row(bid) for bid in only("bid", events)]


def q3(events):
    people = {person["id"]: person for person in only("person", events)}
    rows = []
    for auction in only("auction", events):
        seller = people[auction["seller"]]
        if auction["category"] == 10 and seller["state"] in ("OR", "ID", "CA"):
            rows.append((seller["name"], seller["state"], auction["id"]))
    return rows


def q4(events):
    prices = defaultdict(dict)
    for auction, _, category, price, _ in q9(events):
        prices[category][auction] = price
    return [(category, fmean(by_auction.values())) for category, by_auction in prices.items()]


def q5(events):
    windows = defaultdict(Counter)
    for bid in only("bid", events):
        for back in range(0, 10, 2):
            windows[window_start(bid, 2) - back][bid["auction"]] += 1
    rows = []
    for start, counts in windows.items():
        most = max(counts.values())
        rows += [(start, auction, count) for auction, count in counts.items() if count == most]
    return rows


def q7(events):
    bids, highest = only("bid", events), defaultdict(int)
    for bid in bids:
        start = window_start(bid, 10)
        highest[start] = max(highest[start], bid["price"])
    return [bid_row(bid) for bid in bids if bid["price"] == highest[window_start(bid, 10)]]


def q8(events):
    sellers = {(a["seller"], window_start(a, 10)) for a in only("auction", events)}
    rows = [(p["id"], p["name"], window_start(p, 10)) for p in only("person", events)]
    return [(person, name, start) for person, name, start in rows if (person, start) in sellers]


def q9(events):
    """Where the highest bids of an auction are equal, this gives them all."""
    bids, rows = defaultdict(list), []
    for bid in only("bid", events):
        bids[bid["auction"]].append(bid)
    for auction in only("auction", events):
        valid = [
            bid for bid in bids[auction["id"]] if auction["t"] <= bid["t"] <= auction["expires"]
        ]
        highest = max((bid["price"] for bid in valid), default=None)
        sale = auction["id"], auction["seller"], auction["category"], highest
        rows += [(*sale, bid["bidder"]) for bid in valid if bid["price"] == highest]
    return rows


def q20(events):
    auctions = {auction["id"]: auction for auction in only("auction", events)}
    rows = []
    for bid in only("bid", events):
        auction = auctions[bid["auction"]]
        if auction["category"] == 10:
            rows.append((*bid_row(bid), auction["seller"], 10, auction["t"], auction["expires"]))
    return rows


QUERIES = {query.__name__: query for query in (q0, q3, q4, q5, q7, q8, q9, q20)}


def is_right(query, rows, events):
    rows, wanted = sorted(map(tuple, rows)), sorted(QUERIES[query](events))
    if query == "q9":
        has_each_auction_once = [row[0] for row in rows] == sorted({row[0] for row in wanted})
        return has_each_auction_once and set(rows) <= set(wanted)
    if query == "q4":
        return len(rows) == len(wanted) and all(
            row[0] == category and isclose(row[1], mean)
            for row, (category, mean) in zip(rows, wanted, strict=True)
        )
    return rows == wanted
