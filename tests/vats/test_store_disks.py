"""A store needs a local disk, and syncs it fully."""

import ctypes
import errno
import fcntl
import os
import re
import struct
import subprocess
import sys
import types

import pytest
from servers import NO_ROUTE_OUT, SUPPORT, need_namespaces, unavailable

import anabranch as ab
from anabranch import sinks
from anabranch.base.system import disks
from anabranch.vats.store.sqlite import SQLite

OPEN_STORES = """
import sys, anabranch as ab
for folder in sys.argv[1:]:
    try:
        ab.Cluster(folder, hosts=0).close()
        print("opened")
    except ab.StoreError as error:
        print(repr(error))
"""


@pytest.mark.slow
def test_a_store_on_a_mounted_network_file_system_is_refused(tmp_path):
    need_namespaces()
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        unavailable("this needs /dev/fuse")
    (mounted := tmp_path / "a share").mkdir()
    (tmp_path / "link").symlink_to(mounted)
    folders = [mounted, mounted / "new/state", tmp_path / "link/state", tmp_path / "a share 2"]
    mounting = ["unshare", "--mount", sys.executable, SUPPORT / "empty_mount.py", "sshfs", mounted]
    command = [*NO_ROUTE_OUT, *mounting, sys.executable, "-c", OPEN_STORES, *folders]
    *refused, beside = subprocess.check_output(command, text=True, timeout=60).splitlines()
    advice = r"network file system \(fuse.sshfs\).*local disk, or a postgresql:// URL"
    assert [bool(re.search(advice, line)) for line in refused] == [True] * 3
    assert beside == "opened"


@pytest.fixture
def mounted_on_macos(monkeypatch):
    """Stands in for macOS's statfs. Put the file system's type in the list that it gives."""
    kinds = []

    def statfs(path, result):
        fields = (4096, 4096, *[1] * 5, 0, 0, 501, 2, 0, 0, kinds[-1].encode(), path)
        struct.pack_into("=Ii5Q2i4I16s1024s", result, 0, *fields)
        return 0

    monkeypatch.setattr(disks, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(ctypes, "CDLL", lambda _: types.SimpleNamespace(statfs=statfs))
    return kinds


@pytest.mark.parametrize("kind", ["nfs", "smbfs", "afpfs", "webdav"])
def test_a_store_on_a_share_can_only_be_copied(tmp_path, mounted_on_macos, kind):
    mounted_on_macos.append("apfs")
    with ab.Cluster(tmp_path / "old", hosts=0) as cluster:
        ab.wait(cluster.spawn(Note, name="note").read())
    mounted_on_macos.append(kind)
    with pytest.raises(ab.StoreError, match=rf"(?s)\({kind}\).*anabranch backup"):
        ab.Cluster(tmp_path / "old", hosts=0)
    ab.backup(tmp_path / "old", tmp_path / "new")
    mounted_on_macos.append("apfs")
    with ab.Cluster(tmp_path / "new", hosts=0) as cluster:
        assert ab.wait(cluster.find("note").read()) == "kept"


class Note:
    def __init__(self):
        self.text = "kept"

    def read(self):
        return self.text


def test_sqlite_is_told_to_sync_fully(tmp_path):
    SQLite.create(str(tmp_path))
    database = SQLite(str(tmp_path))
    settings = {"synchronous": 2, "fullfsync": 1, "checkpoint_fullfsync": 1}
    assert {name: database.query(f"PRAGMA {name}")[0][0] for name in settings} == settings
    database.close()


@pytest.mark.parametrize("failure", [None, errno.ENOTSUP, errno.EIO])
def test_files_are_synced_fully_where_the_system_can(tmp_path, monkeypatch, inline, failure):
    calls = set()

    def full_sync(descriptor, command):
        calls.add(command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", full_sync)
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.add("fsync"))
    if failure == errno.EIO:
        with pytest.raises(ab.WriteError):
            ab.stream("a").write(sinks.text(tmp_path / "out.txt"))
    else:
        ab.stream("a").write(sinks.text(tmp_path / "out.txt"))
    assert calls == ({51, "fsync"} if failure == errno.ENOTSUP else {51})
