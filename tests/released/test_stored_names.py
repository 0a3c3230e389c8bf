"""The code may move and be renamed, but what stores call it, and what it holds, may not.

conftest.py also fails any test in which something of ours reaches a store without a stored name.
"""

import contextlib
import importlib
import inspect
import pickle
import pkgutil
import sqlite3
from pathlib import Path

import pytest
import recordings
import stored_listing
from stored_listing import fields_of, uses_of_self
from vat_classes import Account

import anabranch as ab
from anabranch import collectors as c
from anabranch.base import stored
from anabranch.vats.store.database import seal
from anabranch.vats.store.schema import FORMAT

HERE = Path(__file__).parent
RELEASED = [
    entry
    for path in sorted(HERE.glob("format-*/stored.txt"))
    for entry in stored_listing.read(path)
]


PASSED_BUT_NEVER_STORED = {
    "Coordinator._add",
    "List._read",
    "OutgoingChannels._reference",
    "OutgoingChannels._webkey",
    "VatMaker._class_of",
}


def test_the_listing_is_up_to_date():
    assert stored_listing.FILE.read_text() == stored_listing.text(), (
        "make sure that released stores still open, then run tests/support/stored_listing.py"
    )


@pytest.mark.slow
def test_every_method_that_may_be_a_callback_has_a_stored_name():
    unnamed = set()
    for cls in filter(inspect.isclass, map(stored.find, stored.names)):
        for node in () if issubclass(cls, tuple) else uses_of_self(cls):
            method = inspect.getattr_static(cls, node.attr, None)
            is_passed = inspect.isfunction(method) and not node.is_called
            if is_passed and stored.name_of_method(cls, node.attr) == "_" + node.attr[1:]:
                unnamed.add(method.__qualname__)
    assert unnamed <= PASSED_BUT_NEVER_STORED


def find_released(name):
    """Give a released class or function, or (class, name) for a method, as a store finds it."""
    if ":" not in name:
        name = stored.PREFIX + name
        return (stored.find(name), None) if name in stored.names else pytest.fail(f"{name} is gone")
    path, _, qualified = name.partition(":")
    top, _, method = qualified.partition(".")
    return pickle.loads(f"c{path}\n{top}\n.".encode()), method or None


@pytest.mark.slow
def test_what_a_release_stored_is_found_with_all_its_fields_and_methods():
    by_old_path = {row.format_1: name for name, row in stored.names.items()}
    for entry in RELEASED:
        thing, callback = find_released(entry.name)
        for method in [callback] if callback else entry.methods:
            assert callable(getattr(thing, stored.method_named(thing, method), None)), entry.name
        if callback:
            continue
        if entry.name in by_old_path:  # and not something else that now has its path
            assert thing is stored.find(by_old_path[entry.name])
        if entry.positions:
            added = thing._fields[len(entry.positions) :]
            assert len(thing._fields) >= len(entry.positions), entry.name
            assert thing._field_defaults.keys() >= set(added), entry.name
        elif entry.fields:
            old = thing.__new__(thing)
            if isinstance(old, stored.HasOldFields):
                stored.HasOldFields.__setstate__(old, dict.fromkeys(entry.fields))
            loaded = set(vars(old) if isinstance(old, stored.HasOldFields) else entry.fields)
            assert loaded <= fields_of(thing), f"{entry.name} has lost a field"
            missing = {field for field in fields_of(thing) - loaded if not hasattr(thing, field)}
            assert not missing, f"{entry.name} needs defaults in its class"


def test_a_class_that_has_moved_is_stored_as_before():
    data = stored.dumps(ab.Window(1, 2))
    assert stored.names_in(data) == {"anabranch:Window"}
    assert stored.paths_in(data) == {"anabranch.base.stored:find"}
    assert pickle.loads(data) == ab.Window(1, 2)


def test_a_private_callback_cannot_be_called_by_its_stored_name(tmp_path):
    with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
        file = cluster.spawn(ab.FarFile, tmp_path / "file")
        for name in ("anabranch:FarFile.rested", "FarFile.rested", "rested"):
            with pytest.raises(ab.UnknownMethodError):
                ab.wait(getattr(file, name)())


# What users may have pickled themselves, or kept in a vat or a collection


each_format = pytest.mark.parametrize("folder", sorted(HERE.glob("format-*")), ids=lambda x: x.name)


@each_format
def test_values_that_a_release_pickled_still_load_and_work(folder, tmp_path, inline, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "numbers.txt").write_text("3\n1\n2\n3\n4\n")
    values = pickle.loads(bytes.fromhex((folder / "values.hex").read_text()))
    assert values["window"] == ab.Window(0, 10)
    assert values["containers"] == [{"a": 1}, [1], {1}]
    assert "sums" in str(values["job status"])
    assert str(values["status"]).startswith("/store: running, in process 1")
    assert ab.stream([3, 1, 2]).collect(values["collector"]) == {
        "n": 3,
        "top": [3],
        "by": {"3": 3, "1": 1, "2": 2},
    }
    assert values["stream"].to_list() == [(ab.Window(0, 2), 1), (ab.Window(2, 4), 2)]
    assert all("/data" in str(end) for end in values["ends"])


@each_format
def test_a_collection_that_a_release_wrote_is_read(folder):
    engine = ab.engines.Inline(storage=folder / "collections")
    (window, counts, point), *_ = records = list(engine.collection("kept"))
    assert len(records) == 1
    assert (window, counts) == (ab.Window(0, 10), {"a": 1})
    assert (point.x, point.doubled()) == (2, ab.Window(2, 4))
    assert engine.collection("kept").stream().collect(c.count()) == 1


# Unknown names


def dump(store):
    with contextlib.closing(sqlite3.connect(store / "store.sqlite")) as database:
        return [*database.iterdump(), database.execute("PRAGMA user_version").fetchone()]


def edit(store, statement, *values):
    with contextlib.closing(sqlite3.connect(store / "store.sqlite")) as database, database:
        database.execute(statement, values)


class Future:
    """Stands for a class that a later anabranch has added."""


@contextlib.contextmanager
def later_release():
    row = stored.StoredName("anabranch:Future", f"{__name__}:Future", None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(stored.names, row.name, row)
        patch.setitem(stored._by_path, row.path, row.name)
        patch.setitem(stored._found, row.name, Future)
        patch.setattr(stored, "_modules", {*stored._modules, __name__})
        patch.setattr(stored, "_reductions", {})
        yield


class Box:
    def __init__(self, *things):
        self.things = ab.List(things)

    def count(self):
        return len(self.things)


@pytest.mark.parametrize("cls, arguments", [(Box, [Future()]), (Future, [])], ids=["held", "vat"])
def test_a_store_with_an_unknown_name_is_refused_and_unchanged(cls, arguments, new_store, tmp_path):
    with later_release(), ab.Cluster(new_store, hosts=0) as cluster:
        ab.wait(cluster.revocable(cluster.spawn(cls, *arguments)))
    ab.backup(new_store, tmp_path / "before")
    with pytest.raises(ab.StoreVersionError, match="holds anabranch:Future, which"):
        ab.Cluster(new_store, hosts=0)
    ab.backup(new_store, tmp_path / "after")
    assert dump(tmp_path / "after") == dump(tmp_path / "before")
    with later_release():
        ab.Cluster(new_store, hosts=0).close()


def test_a_name_that_was_only_known_or_is_only_text_does_not_count(new_store):
    with later_release(), ab.Cluster(new_store, hosts=0) as cluster:
        ab.wait(cluster.spawn(Box, "anabranch:Other", "anabranch.nothing", name="box").count())
    with ab.Cluster(new_store, hosts=0) as cluster:
        assert ab.wait(cluster.find("box").count()) == 2


@pytest.fixture
def format_1(tmp_path):
    recordings.restore(HERE / "format-1/mixed/halfway.sql", tmp_path / "old", tmp_path / "files")
    return tmp_path / "old"


@pytest.mark.parametrize("module", ["anabranch.flows.gone", "anabranch.flows.worker"])
@pytest.mark.parametrize("place", ["class", "timer"])
def test_a_store_of_format_1_with_an_unknown_name_is_refused_and_unchanged(format_1, module, place):
    if place == "class":
        edit(format_1, "UPDATE vats SET class = ? WHERE name = 'desk'", f"{module}:Gone")
    else:
        inner = b"\x80\x05\x8c%c%s\x94\x8c\x04Gone\x94\x93\x94." % (len(module), module.encode())
        edit(format_1, "UPDATE timers SET data = ?", seal(pickle.dumps((0, inner))))
    before = dump(format_1)
    with pytest.raises(ab.StoreVersionError, match=f"holds {module}:Gone, which"):
        ab.Cluster(format_1, hosts=0)
    assert dump(format_1) == before


def test_only_an_owner_upgrades_a_store(format_1, tmp_path, scripts):
    before = dump(format_1)
    ab.backup(format_1, tmp_path / "copy")
    status = scripts.run("from anabranch.cli.app import main; main()", "status", format_1)
    assert "sums: finished" in status
    assert dump(format_1) == before
    assert dump(tmp_path / "copy")[-1] == (1,)
    with ab.Cluster(tmp_path / "copy", hosts=0) as cluster:
        cluster.spawn(Account, "new", 1)
    assert dump(tmp_path / "copy")[-1] == (FORMAT,)


def test_every_old_path_leads_somewhere():
    from anabranch import stored_names

    for old, new in stored_names._OLD_PATHS.items():
        assert pkgutil.resolve_name(f"anabranch.{old}") is pkgutil.resolve_name(f"anabranch.{new}")
    for old, new in stored_names._OLD_MODULES.items():
        former, today = (importlib.import_module(f"anabranch.{name}") for name in (old, new))
        for name, value in list(vars(today).items()):
            if not name.startswith("__") and not inspect.ismodule(value):
                assert getattr(former, name) is value
