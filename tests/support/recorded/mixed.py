"""A little of everything, backed up from two busy host processes. It exists only in format 1.

Its classes are in `released_store` and `vat_classes`.
"""

import os
from unittest import mock

import released_store
from vat_classes import Account, check_books

import anabranch as ab
from recorded import post, wait, wait_until

KEY = "6da0f020e2f9b495f00d30c2d78558d69ef0124f"


def surroundings():
    return mock.patch.dict(os.environ, RELEASED_STORE_IS_OPEN="effect")


def finish(cluster):
    wait(ab.destroy(cluster.find("teller")))
    sums, counts, words = released_store.deploy(cluster, 60)
    assert wait(sums.state("sums").get(1)) == sum(range(1, 60, 3))
    assert counts.status().nodes["counts"].records_in == 60
    assert wait(words.look()) == (dict.fromkeys("abc", 20), 60)

    wait_until(cluster, lambda: wait(cluster.find("desk").answer()) == 4)
    notes = ["effect", "kept", "promise", "timer"]
    far = "<Ref to a web-key of http://127.0.0.1:1/>"
    with ab.serve(cluster) as server:
        assert post(f"{server.url}#{KEY}", "all") == [notes, 2, ["a", "b"], far]
    made = ab.once("first", cluster.maker).spawn(Account, "made", 5, name="made")
    assert wait(made) == wait(cluster.maker.find("made"))

    wait_until(cluster, lambda: not cluster.status().messages)
    accounts = [cluster.find(str(n)) for n in range(3)]
    check_books(accounts, wait(ab.gather(account.books() for account in accounts)), 300)
