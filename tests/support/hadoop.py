"""Hadoop and Coherence from their Maven artifacts. Start the servers only with no route out."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from data_servers import maven_jars
from servers import ROOT, eventually, free_ports, listening, running

from anabranch.engines.mapreduce.installation import java
from anabranch.engines.remote.engine import environment

HADOOP = [f"org.apache.hadoop:hadoop-{part}:3.4.2" for part in ("minicluster", "streaming")]
FOR_THE_MINI_CLUSTER = ["org.mockito:mockito-core:4.11.0", "junit:junit:4.13.2"]
COHERENCE = [
    f"com.oracle.coherence.ce:coherence{part}:25.03.2" for part in ("", "-grpc-proxy", "-json")
]


def fetch():
    return maven_jars(*HADOOP), maven_jars(*FOR_THE_MINI_CLUSTER), maven_jars(*COHERENCE)


@contextlib.contextmanager
def installed():
    """A HADOOP_HOME whose command gives the artifacts as its class path."""
    with tempfile.TemporaryDirectory() as home:
        (command := Path(home, "bin/hadoop")).parent.mkdir()
        command.write_text(f"#!/bin/sh\necho '{maven_jars(*HADOOP)}/*'\n")
        command.chmod(0o700)
        with environment(HADOOP_HOME=home):
            yield


def _require_no_route():
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1, "this has a route out"


@contextlib.contextmanager
def mini_cluster(folder):
    _require_no_route()
    folder.mkdir()
    jars = [str(jar) for source in fetch()[:2] for jar in sorted(source.iterdir())]
    options = ["--add-opens=java.base/java.lang=ALL-UNNAMED", "-cp", ":".join(jars)]
    command = [java("java"), *options, ROOT / "tests/support/java/MiniCluster.java", folder]
    env = os.environ | {"JAVA_HOME": str(Path(java("java")).resolve().parents[1])}
    with installed(), running(command, folder / "log", cwd=folder, env=env) as process:
        eventually(lambda: process.poll() is not None or (folder / "core-site.xml").exists(), 120)
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        with environment(HADOOP_CONF_DIR=str(folder)):
            yield


@contextlib.contextmanager
def coherence(folder):
    """Give its address, and a function that gives a cache as Java sees it."""
    _require_no_route()
    (port,) = free_ports(1)
    settings = {"wka": "127.0.0.1", "localhost": "127.0.0.1", "ttl": 0, "log.level": 2}
    settings |= {"grpc.server.address": "127.0.0.1", "grpc.server.port": port}
    options = [f"-Dcoherence.{name}={value}" for name, value in settings.items()]
    options += ["-Dfile.encoding=UTF-8", "-cp", f"{fetch()[2]}/*"]
    command = [java("java"), *options, ROOT / "tests/support/java/CacheClient.java"]
    with running(command, log := folder / "coherence.log", stdin=subprocess.PIPE) as process:

        def shown():
            return [line[6:] for line in log.read_text().splitlines() if line.startswith("cache ")]

        def in_java(cache):
            before = len(shown())
            process.stdin.write(f"{cache}\n".encode())
            process.stdin.flush()
            return eventually(lambda: shown()[before:], 90)[0]

        in_java("none")
        eventually(lambda: listening(port), 30)
        yield f"127.0.0.1:{port}", in_java
