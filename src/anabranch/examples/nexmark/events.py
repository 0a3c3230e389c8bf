"""Invent Nexmark's events: persons, auctions and bids, in the proportion 1 : 3 : 46."""

import random
from collections.abc import Iterator
from typing import Any

Event = dict[str, Any]
DISORDER = 4
"""An event comes at most this many seconds after a later one."""
_START = 1_700_000_000
_OPEN_AUCTIONS, _ACTIVE_PEOPLE = 100, 1000
_STATES = ("AZ", "CA", "ID", "OR", "WA", "WY")


def generate(count: int, per_second: int = 200) -> Iterator[Event]:
    luck, people, auctions = random.Random(1), 0, 0

    def recent(newest: int, among: int, hot_share: float) -> int:
        """Pick one of the newest ids. The hot one changes with each 20."""
        if luck.random() < hot_share:
            return newest - newest % 20
        return luck.randint(max(0, newest - among + 1), newest)

    for number in range(count):
        delay = luck.random() * DISORDER * 0.99 if luck.random() < 0.1 else 0
        time = round(_START + number / per_second - delay, 6)
        if number % 50 == 0:
            state = luck.choice(_STATES)
            yield {"kind": "person", "id": people, "name": f"p{people}", "state": state, "t": time}
            people += 1
        elif number % 50 <= 3:
            open_for = luck.uniform(0.1, 2) * _OPEN_AUCTIONS * 50 / 3 / per_second
            yield {
                "kind": "auction",
                "id": auctions,
                "seller": recent(people - 1, _ACTIVE_PEOPLE, 3 / 4),
                "category": luck.randint(10, 14),
                "t": time,
                # The microseconds keep two auctions from ending at the same moment.
                "expires": round(round(time + open_for, 3) + auctions % 1000 / 1e6, 6),
            }
            auctions += 1
        else:
            yield {
                "kind": "bid",
                "auction": recent(auctions - 1, _OPEN_AUCTIONS, 1 / 2),
                "bidder": recent(people - 1, _ACTIVE_PEOPLE, 3 / 4),
                "price": round(10 ** (luck.random() * 6) * 100),
                "t": time,
            }
