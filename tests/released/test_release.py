"""What was released stays: its names and signatures, and its stores.

Add to released/api.txt when there is more, and never change or remove a line of it.
"""

import contextlib
import inspect
import json
import sqlite3

import public_api
import pytest
import released_store
import typer.main
from servers import eventually
from vat_classes import Account, check_books

import anabranch as ab
from anabranch.cli.app import app
from anabranch.vats.store.schema import FORMAT
from anabranch.web.protocol import transport


def commands(command, path="anabranch"):
    yield from (
        f"{path} {flag}" for option in command.params for flag in option.opts if flag[0] == "-"
    )
    for name, inner in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from commands(inner, f"{path} {name}")


def offered():
    """Give a line for each name, and for each way to pass an argument or leave it out."""
    for title, entries in public_api.sections():
        for name, thing in entries:
            yield (whole := f"{title}: {name}")
            signature = public_api.parameters(name, thing) or inspect.Signature()
            own = list(signature.parameters.values())
            for place, p in enumerate(own):
                if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                    yield f"{whole} takes {p.kind.description}"
                    continue
                if p.kind != p.KEYWORD_ONLY:
                    yield f"{whole} takes {p.name} at {place}"
                if p.kind != p.POSITIONAL_ONLY:
                    yield f"{whole} takes {p.name}=" + repr(p.default) * (p.default is not p.empty)
            needed = [p.name for p in own if p.default is p.empty and "VAR" not in p.kind.name]
            if needed:
                yield f"{whole} needs {' '.join(needed)}"
    yield from commands(typer.main.get_command(app))


def test_nothing_that_was_offered_has_gone():
    released = set((released_store.FOLDER / "api.txt").read_text().splitlines())
    now = set(offered())
    assert sorted(released - now) == []
    assert sorted(now - released) == [], (
        "add these to released/api.txt, if no call of old needs them"
    )


def test_the_reference_is_up_to_date():
    assert public_api.PAGE.read_text() == public_api.page(), "run tests/support/public_api.py"


@pytest.mark.parametrize("format", range(1, FORMAT + 1))
def test_a_released_store_opens_whole(format, new_store, tmp_path, monkeypatch):
    script = (released_store.FOLDER / f"store-{format}.sql").read_text()
    (tmp_path / "old").mkdir()
    with contextlib.closing(sqlite3.connect(tmp_path / "old/store.sqlite")) as database:
        database.executescript(script)
        for table in ("batches", "held", "timers", "effects", "promises", "once", "changes"):
            assert database.execute(f"SELECT * FROM {table}").fetchall(), table
    ab.backup(tmp_path / "old", new_store)
    monkeypatch.setenv("ANABRANCH_SECRET", released_store.SECRET)
    monkeypatch.setenv("RELEASED_STORE_IS_OPEN", "effect")
    with ab.Cluster(new_store, hosts=3) as cluster, ab.serve(cluster) as server:
        ab.wait(ab.destroy(cluster.find("teller")))
        sums, counts, words = released_store.deploy(cluster, 60)
        assert ab.wait(sums.state("sums").get(1)) == sum(range(1, 60, 3))
        assert counts.status().nodes["counts"].records_in == 60
        assert ab.wait(words.look()) == (dict.fromkeys("abc", 20), 60)

        eventually(lambda: ab.wait(cluster.find("desk").answer()) == 4, 40)
        notes = ["effect", "kept", "promise", "timer"]
        answer = transport.post(f"{server.url}#{script.split()[1]}", "call/all", "", 30)
        far = "<Ref to a web-key of http://127.0.0.1:1/>"
        assert json.loads(answer)["result"] == [notes, 2, ["a", "b"], far]
        made = ab.once("first", cluster.maker).spawn(Account, "made", 5, name="made")
        assert ab.wait(made) == ab.wait(cluster.maker.find("made"))

        eventually(lambda: not cluster.status().messages)
        accounts = [cluster.find(str(n)) for n in range(3)]
        check_books(accounts, ab.wait(ab.gather(account.books() for account in accounts)), 300)
