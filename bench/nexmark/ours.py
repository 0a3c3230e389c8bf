"""The example's queries, unchanged, as live jobs on two hosts."""

import contextlib
from operator import itemgetter

import anabranch as ab
from anabranch import engines, sinks
from anabranch.connectors.files.jsonl import JsonlSource
from anabranch.examples.nexmark.queries import QUERIES
from bench.nexmark.expected import bid_row
from bench.workflows import timed, warm_cluster

auction_details = itemgetter("seller", "category", "t", "expires")


def count_row(result):
    (window, auction), count = result
    return window.start, auction, count


AS_ROWS = {
    "q0": lambda bids: map(bid_row, bids),
    "q3": list,
    "q4": lambda updates: dict(updates).items(),
    "q5": lambda counts: map(count_row, counts),
    "q7": lambda bids: map(bid_row, bids),
    "q8": list,
    "q9": lambda sales: map(itemgetter("id", "seller", "category", "price", "bidder"), sales),
    "q20": lambda pairs: (bid_row(bid) + auction_details(auction) for bid, auction in pairs),
}


class Anabranch:
    def __init__(self, cluster):
        self.engine = engines.Live(cluster=cluster, readers=2)

    def results(self, query, folder):
        source = JsonlSource(folder)
        # A join of bounded input keeps only one side, which would be less work than the peers do.
        source.endless = True
        return QUERIES[query](ab.read(source).with_engine(self.engine))

    def rows(self, query, folder):
        return list(AS_ROWS[query](iter(self.results(query, folder))))

    def seconds(self, query, folder):
        def finish():
            (job := self.results(query, folder).start(sinks.discard())).wait()
            return job

        job, seconds = timed(finish)
        job.delete()
        return seconds


@contextlib.contextmanager
def anabranch():
    with warm_cluster() as (cluster, _):
        yield Anabranch(cluster)
