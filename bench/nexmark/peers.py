"""Start each peer as one long-lived process, in a network namespace with no route out."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))
from servers import NO_ROUTE_OUT, ROOT, fetching, need_java, program, running

FLINK = "apache-flink==2.3.0"
JVM_OPTIONS = "-Xms6g -Xmx6g -XX:+UseParallelGC"


class Peer:
    """The other end of `commands.serve`."""

    def __init__(self, commands, answers, log):
        self.commands, self.answers, self.log = commands, answers, log

    def call(self, *command):
        print(json.dumps(command), file=self.commands, flush=True)
        if answer := self.answers.readline():
            return json.loads(answer)
        raise RuntimeError(f"The peer failed in {command}:\n{self.log.read_text()[-5000:]}")

    def rows(self, query, folder):
        return self.call("rows", query, folder)

    def seconds(self, query, folder):
        return self.call("seconds", query, folder)


@contextlib.contextmanager
def peer(python, module, **environment):
    """Its whole process group is killed at the end, since a JVM outlives its Python."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        answers, their_end = os.pipe()
        with (
            running(
                [*NO_ROUTE_OUT, python, "-m", module, their_end],
                log,
                stdin=subprocess.PIPE,
                pass_fds=[their_end],
                text=True,
                cwd=ROOT,
                env=os.environ | environment | {"TMPDIR": folder},
            ) as process,
            open(answers) as lines,
        ):
            os.close(their_end)
            yield Peer(process.stdin, lines, log)


def temporal_server():
    return program("temporal", "temporalio-cli")


def flink_python():
    """Flink pins an old pyarrow, so it gets a virtual environment of its own in .cache."""
    folder = ROOT / ".cache" / FLINK.replace("==", "-")
    python, installed = folder / "bin" / "python", folder / "installed"
    with fetching("flink"):
        if not installed.exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", FLINK], check=True)
            installed.touch()
    return python


def flink_sql():
    need_java()
    return peer(flink_python(), "bench.nexmark.flink_sql", JVM_ARGS=JVM_OPTIONS)


def bytewax():
    return peer(sys.executable, "bench.nexmark.bytewax_flows")
