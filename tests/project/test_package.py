"""The package as others get it: installed, typed, light to import, and open to their engines."""

import re
import subprocess
import sys
import textwrap

import pytest
from servers import ROOT

import anabranch as ab
from anabranch import collectors as c


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_on_its_own(tmp_path, source):
    def run(*command, **options):
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+file://localhost{ROOT}"
    else:
        pytest.skip("this copy is not a git repository")
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    run(*install, "--target", tmp_path / "site", package)
    assert (tmp_path / "site/anabranch/monitoring/dashboard/page.js").exists()
    assert (tmp_path / "site/anabranch/py.typed").exists()
    (tmp_path / "in.txt").write_text("b a b")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}}
    where = "import anabranch as ab; print(ab.stream([0]).map(lambda _: ab.__file__).first())"
    assert run(sys.executable, "-c", where, **options).startswith(str(tmp_path))
    out = run(tmp_path / "site/bin/anabranch", "example", "wordcount", "in.txt", **options)
    assert out.split() == ["2", "b", "1", "a"]
    demo = ["example", "demo", ROOT / "README.md", "--seconds", "1"]
    run(tmp_path / "site/bin/anabranch", *demo, **options)  # it fails if its two counts differ


def test_a_small_job_imports_nothing_heavy(scripts):
    out = scripts.run("""
        import sys
        import anabranch as ab
        from anabranch import collectors, engines, sinks, sources
        ab.read_text(__file__).flat_map(str.split).collect(collectors.frequencies())
        print(*sys.modules)
    """)
    heavy = {"fsspec", "rich", "typer", "numpy", "pyarrow", "pandas", "ray", "pyspark", "dask"}
    assert heavy.isdisjoint(out.split())


def test_a_missing_extra_names_the_install_command(scripts):
    out = scripts.run("""
        import sys
        import anabranch as ab
        sys.modules.update(pyarrow=None, pandas=None, s3fs=None)
        for use in (lambda: ab.read_parquet("x"), ab.stream([]).to_pandas, ab.read_text("s3://x").count):
            try:
                use()
            except ab.MissingExtraError as error:
                print(error)
    """)
    assert re.findall(r"pip install .anabranch\[(\w+)\]", out) == ["parquet", "pandas", "s3"]


def test_an_engine_is_found_through_its_entry_point(scripts):
    (info := scripts.folder / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[anabranch.engines]\ntheirs = theirs:Theirs\n")
    (scripts.folder / "theirs.py").write_text(
        "from anabranch import engines\nclass Theirs(engines.Inline): name = 'theirs'\n"
    )
    source = "import anabranch as ab; print(ab.stream([1]).map(str).explain())"
    assert "on theirs" in scripts.run(source, env={"ANABRANCH_ENGINE": "theirs"})


def test_explain_shows_stages_and_fusion(monkeypatch):
    monkeypatch.delenv("ANABRANCH_COLUMNS", raising=False)
    words = ab.stream(["a b"]).flat_map(str.split).filter(bool).group_by(len, c.count())
    assert words.map(str).with_engine("inline").map(len).explain(c.sum()) == textwrap.dedent("""\
        stage 1 on local
          stream(list) -> flat_map(split) -> filter(bool) -> partial group_by -> shuffle
          rows    all steps, because the source gives Python's objects
        stage 2 on local, from stage 1
          combine group_by -> map(str) -> send to inline
          rows    all steps, because the stage gets Python's objects
        stage 3 on inline, from stage 2
          receive (in the client's memory) -> map(len) -> partial sum -> send to the client
          rows    all steps, because the stage gets Python's objects""")


@pytest.mark.slow
def test_types_flow_through_a_pipeline(tmp_path):
    expected = {
        "words": "Stream[str]",
        "words.map(len).filter(lambda n: n > 1).sorted().to_list()": "list[int]",
        "words.collect(c.frequencies())": "dict[str, int]",
        "words.collect(c.to_dict(lambda w: w, len, max))": "dict[str, int]",
        "words.collect(c.group_by(str.lower, c.count()))": "dict[str, int]",
        "words.collect(c.sample(3))": "list[str]",
        "words.group_by(len, c.to_set())": "Stream[tuple[int, set[str]]]",
        "words.collect_to_stream(c.frequencies())": "Stream[tuple[str, int]]",
        "words.join(ab.stream([1]), len, abs, 'left').first()": "tuple[str, int | None]",
        "words.stateful_map(len, lambda n, w: (n + 1, [w]), initial=int)": "Stream[list[str]]",
        "ab.read_jsonl('x')": "Stream[Any]",
        "ab.read_jsonl('x', into=Order).map(lambda order: order.id)": "Stream[int]",
        "ab.read_csv('x', into=Order).filter(lambda order: order.id > 1)": "Stream[Order]",
        "ab.read_parquet('x', into=Order).group_by(lambda o: o.id, c.count())": (
            "Stream[tuple[int, int]]"
        ),
        "ab.read_delta('x', into=Order).first()": "Order",
        "ab.read_iceberg('a.b')": "Stream[dict[str, Any]]",
        "ab.read_kafka('x', brokers='y', into=Order)": "Stream[Order]",
        "ab.read_kafka('x', messages=True, into=Order)": "Stream[Any]",
        "ab.read_postgres('x', 'y', into=Order)": "Stream[Order]",
        "ab.read_postgres_changes('x', ['y'], into=Order).first().after": "Order | None",
        "ab.read_csv('x').persist().stream()": "Stream[dict[str, Any]]",
    }
    (tmp_path / "typed.py").write_text(
        "import anabranch as ab\nfrom anabranch import collectors as c\n"
        "import dataclasses\n@dataclasses.dataclass\nclass Order: id: int\n"
        "words = ab.read_text('x').flat_map(str.split)\n"
        + "".join(f"reveal_type({expression})\n" for expression in expected)
    )
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "typed.py"]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    revealed = [re.sub(r"(\w+\.)+", "", text) for text in re.findall(r'type is "(.*)"', out)]
    assert revealed == list(expected.values())
    assert "Success" in out
