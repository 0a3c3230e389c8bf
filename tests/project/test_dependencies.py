"""Short uses of the dependencies, which `make floors` also runs on their lowest versions."""

import ast
import importlib
import re
import sys

import floors
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import anabranch as ab
from anabranch import sinks
from anabranch.cli.app import with_examples

pytestmark = pytest.mark.usefixtures("inline")
app = with_examples()


def test_every_dependency_has_tests_of_its_floor():
    for name in floors.dependencies(floors.extras()):
        assert floors.TESTS[name]
        for file, *parts in (test.split("::") for test in floors.TESTS[name]):
            tree = ast.parse((floors.ROOT / "tests" / file).read_text())
            defined = {getattr(node, "name", None) for node in tree.body}
            assert {re.sub(r"\[.*", "", part) for part in parts[:1]} <= defined


def command_lines(command, *words):
    yield words
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_lines(inner, *words, name)


@pytest.mark.slow
def test_every_command_has_help():
    for words in command_lines(get_command(app)):
        result = CliRunner().invoke(app, [*words, "--help"], catch_exceptions=False)
        assert (result.exit_code, "Usage" in result.output) == (0, True), words


@pytest.mark.slow
def test_the_examples_are_listed_but_other_commands_do_not_import_them(scripts):
    source = """
        import atexit, sys
        from anabranch.cli.app import main
        atexit.register(lambda: print("anabranch.examples" in sys.modules))
        main()
    """
    assert scripts.run(source, "ls", "--help").split()[-1] == "False"
    assert "Run a program that ships" in scripts.run(source, "--help")


def test_a_command_takes_arguments_and_options(tmp_path):
    (text := tmp_path / "in.txt").write_text("b a b")
    words = ["example", "wordcount", str(text), "--engine", "inline"]
    assert CliRunner().invoke(app, words, catch_exceptions=False).output.split() == list("2b1a")
    for wrong in (["status"], ["backup", "only-one"], ["status", "store", "--unknown"]):
        assert CliRunner().invoke(app, wrong, catch_exceptions=False).exit_code == 2


def test_zstd_is_written_and_read(tmp_path):
    zstd = importlib.import_module(
        f"{'backports' if sys.version_info < (3, 14) else 'compression'}.zstd"
    )
    ab.stream("abc").write(sinks.text(path := tmp_path / "out.txt.zst"))
    assert zstd.decompress(path.read_bytes()) == b"a\nb\nc\n"
    assert ab.read_text(path).to_list() == list("abc")
