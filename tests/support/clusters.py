"""Starts a real cluster apart from its client, then runs clients against it.

    python clusters.py SYSTEM FOLDER

Run it only where there is no route out: `ray start` calls out. The cluster's processes see neither
anabranch's source nor FOLDER/client, which holds the client's script, module, data and TMPDIR.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle
import msgspec
import psutil
import xxhash
from servers import ROOT, eventually, hiding, listening, running, s3_server

BIN = Path(sys.executable).parent


def ray_commands(folder):
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(folder),
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_AUTH_TOKEN=os.urandom(16).hex(),
    )
    node = [BIN / "ray", "start", "--block", "--num-cpus=1", "--num-gpus=0"]
    node += ["--node-ip-address=127.0.0.1", "--object-store-memory=200000000"]
    head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={folder}"]
    return "127.0.0.1:6379", 6379, [[*node, *head], [*node, "--address=127.0.0.1:6379"]]


def spark_commands(folder):
    import pyspark

    home = Path(pyspark.__file__).parent
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", SPARK_HOME=str(home), SPARK_SCALA_VERSION="2.13")
    url, start = "spark://127.0.0.1:7077", home / "bin" / "spark-class"
    master = [start, "org.apache.spark.deploy.master.Master", "--host", "127.0.0.1"]
    worker = [start, "org.apache.spark.deploy.worker.Worker", "-c", 1, "-m", "1G", url, "-d"]
    return url, 7077, [master, [*worker, folder / "a"], [*worker, folder / "b"]]


def dask_commands(folder):
    url, local = "tcp://127.0.0.1:8786", ["--host", "127.0.0.1", "--no-dashboard"]
    worker = [BIN / "dask", "worker", url, "--nworkers=2", "--nthreads=1", *local]
    return url, 8786, [[BIN / "dask", "scheduler", *local], worker]


def main(system, folder):
    client = folder / "client"
    (client / "tmp").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("cluster_client.py"), client / "job.py")
    (client / "helpers.py").write_text(
        "class Tag(str): pass\ndef shout(word): return word.upper()\n"
    )
    (client / "late.py").write_text("SUFFIX = '!'\n")
    hidden = [client, ROOT / "src", Path(xxhash.__file__).parent, Path(msgspec.__file__).parent]
    hidden += [] if system == "dask" else [Path(cloudpickle.__file__).parent]
    with contextlib.ExitStack() as stack:
        short = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))  # for sockets
        stack.callback(kill_descendants)
        os.environ.update(stack.enter_context(s3_server(folder / "s3")), TMPDIR=str(short))
        address, port, commands = globals()[f"{system}_commands"](short)
        for command in commands:
            stack.enter_context(running([*hiding(*hidden), *command], folder / "cluster.log"))
            eventually(lambda: listening(port), 90)
        environment = {**os.environ, "TMPDIR": str(client / "tmp"), "ANABRANCH_HOME": str(client)}
        for phase in ("first", "second"):
            command = [sys.executable, "job.py", system, address, phase, short]
            subprocess.run(command, cwd=client, env=environment, check=True, timeout=240)
            assert listening(port), "the client has stopped a cluster that is not its own"


def kill_descendants():
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
