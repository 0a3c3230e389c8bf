"""S3, against a real server."""

import gzip
import os
import signal

import psutil
import pyarrow.parquet
import pytest
import s3fs
from servers import eventually

import anabranch as ab
from anabranch import engines, sinks

pytestmark = pytest.mark.servers


class Bucket:
    def __init__(self):
        self.system = s3fs.S3FileSystem(use_listings_cache=False)
        self.root = f"data/{os.urandom(4).hex()}"
        self.url = f"s3://{self.root}"

    def keys(self):
        found = self.system.find(self.root, detail=True).items()
        return [key.removeprefix(f"{self.root}/") for key, facts in found if facts["size"]]


@pytest.fixture
def bucket(s3):
    return Bucket()


class Far(engines.Local):
    """Declares that it cannot see the client's disk."""

    name = "far"

    def shares_disk(self):
        return False


def test_files_globs_and_folders_are_read_in_blocks(bucket):
    rows = [{"n": str(n), "t": "x\ny"} for n in range(300)]
    text = "n,t\n" + "".join(f'{n},"x\ny"\n' for n in range(300))
    bucket.system.pipe(f"{bucket.root}/in/a.csv", text.encode("utf-8-sig"))
    bucket.system.pipe(f"{bucket.root}/in/deep/b.csv.gz", gzip.compress(text.encode()))
    bucket.system.pipe(f"{bucket.root}/in/_SUCCESS", b"")
    assert ab.read_csv(f"{bucket.url}/in/a.csv", block_size=500).to_list() == rows
    assert ab.read_csv(f"{bucket.url}/in/*.csv").to_list() == rows
    assert ab.read_csv(f"{bucket.url}/in/").to_list() == rows * 2
    for missing in ("in/*.txt", "nothing"):
        with pytest.raises(ab.ReadError, match="s3://data/"):
            ab.read_csv(f"{bucket.url}/{missing}").count()


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("name", ["out", "out.data"])
def test_outputs_are_whole_and_replaced_only_when_asked(bucket, kind, name):
    sink, read, url = getattr(sinks, kind), getattr(ab, f"read_{kind}"), f"{bucket.url}/{name}"
    rows = [{"a": str(n)} for n in range(9)]
    ab.stream(rows).write(sink(url))
    with pytest.raises(ab.OutputExistsError):
        ab.stream(rows).write(sink(url))
    with pytest.raises(ab.WriteError):
        ab.stream([*rows, object()]).write(sink(url, overwrite=True))
    assert read(url).to_list() == rows
    ab.stream(rows[:1]).write(sink(url, overwrite=True))
    assert read(url).to_list() == rows[:1]
    assert bucket.keys() == [name if "." in name else f"out/part-00000.{kind}"]


def test_brackets_and_hidden_names_mean_what_they_do_on_a_disk(bucket):
    files = {"out1/part-00000.txt": b"other\n", "out1/_temporary/0/part-0.txt": b"draft\n"}
    bucket.system.pipe({f"{bucket.root}/{name}": data for name, data in files.items()})
    ab.stream("abc").write(sinks.text(f"{bucket.url}/out[1]/"))
    ab.stream("d").write(sinks.text(f"{bucket.url}/out[1]/", overwrite=True))
    for path in ("out[1]", "out[1]/part-00000.txt", "out[1]/*.txt"):
        assert ab.read_text(f"{bucket.url}/{path}").to_list() == ["d"]
    assert ab.read_text(f"{bucket.url}/out1/**/*.txt").to_list() == ["other"]
    assert sorted(bucket.keys()) == sorted([*files, "out[1]/part-00000.txt"])


def test_a_half_moved_folder_is_refused(bucket):
    bucket.system.pipe({f"{bucket.root}/out/{n}": b"1\n" for n in ("_INCOMPLETE", "part-0.txt")})
    for path in ("out", "out/*", "out/part-*"):
        with pytest.raises(ab.ReadError, match="not finished"):
            ab.read_text(f"{bucket.url}/{path}").count()


def test_wrong_credentials_are_a_clear_error_that_keeps_them_secret(bucket):
    options = {"key": "test", "secret": "hunter2"}
    with pytest.raises(ab.ReadError) as reading:
        ab.read_text(f"{bucket.url}/in", storage_options=options).count()
    with pytest.raises(ab.WriteError) as writing:
        ab.stream("a").write(sinks.text(f"{bucket.url}/out", storage_options=options))
    assert "hunter2" not in f"{reading.value} {writing.value}"


@pytest.mark.parametrize("route", ["pull", "push", "staging", "through the client"])
def test_engines_that_share_no_disk_negotiate(bucket, monkeypatch, route):
    sender = Far(storage=bucket.url if route == "pull" else None)
    receiver = Far(storage=bucket.url if route == "push" else None)
    if route == "staging":
        monkeypatch.setenv("ANABRANCH_STAGING", bucket.url)
    stream = ab.stream(range(20)).with_engine(sender).map(abs).with_engine(receiver)
    root = bucket.root
    seen = stream.map(lambda n: (n, bool(s3fs.S3FileSystem(use_listings_cache=False).du(root))))
    assert f"receive ({route}" in seen.explain()
    assert seen.to_list() == [(n, route != "through the client") for n in range(20)]
    assert bucket.keys() == []
    with pytest.raises(ZeroDivisionError):
        stream.map(lambda n: 1 / n).count()
    assert bucket.keys() == []


def test_collections_live_in_the_engines_storage(bucket):
    ab.stream("abc").with_engine(Far(storage=bucket.url)).persist("letters")
    found = engines.Inline(storage=bucket.url).collection("letters")
    assert ab.stream([0]).with_engine(Far()).map(lambda _: list(found)).first() == ["a", "b", "c"]
    found.drop()
    assert bucket.keys() == []


@pytest.mark.parametrize("how", ["Ctrl-C", "kill the client", "kill everything"])
def test_staged_data_does_not_outlive_its_job(bucket, scripts, how):
    client = scripts.start(
        """
        import pathlib, sys, time
        import anabranch as ab

        def wait(_):
            pathlib.Path("started").touch()
            time.sleep(600)

        sender = ab.engines.Local(storage=sys.argv[1])
        ab.stream(range(9)).with_engine(sender).map(abs).with_engine("local").for_each(wait)
        """,
        bucket.url,
    )
    eventually((scripts.folder / "started").exists, 60)
    assert bucket.keys()
    if how == "kill everything":
        for process in psutil.Process(client.pid).children(recursive=True)[::-1]:
            process.suspend()
            client.send_signal(signal.SIGSTOP)
            process.kill()
    client.send_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)
    client.wait(20)
    if how == "kill everything":
        assert bucket.url in scripts.run("from anabranch.cli.app import main; main()", "clean")
    eventually(lambda: not bucket.keys(), 20)


def test_a_live_parquet_folder_keeps_one_schema(bucket, tmp_path):
    records, url = [{"v": 1}, {"v": 1.5, "late": "x"}], f"{bucket.url}/out/"
    for count in (0, 1, 2):
        live = engines.Live(tmp_path, hosts=0)
        ab.stream(records[:count]).with_engine(live).write(sinks.parquet(url))
        assert ab.read_parquet(url).with_engine("inline").count() == count
    table = pyarrow.parquet.read_table(f"{bucket.root}/out", filesystem=bucket.system)
    assert table.to_pylist() == [{"v": 1, "late": None}, records[1]]
    assert all(key.startswith("out/") for key in bucket.keys())  # noqa: SIM118
