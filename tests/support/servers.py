"""Real servers and clusters for the tests, all on loopback.

One that cannot be had skips its tests with the reason. Under CI=true that is a failure.
"""

import contextlib
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent

_LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys; "
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1)); "  # SIOCSIFFLAGS
    "os.execvp(sys.argv[1], sys.argv[1:])"
)
_AS_ROOT = ["--map-root-user"] if os.geteuid() else []
NO_ROUTE_OUT = ["unshare", *_AS_ROOT, "--net", sys.executable, "-c", _LOOPBACK_UP]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@contextlib.contextmanager
def fetching(what):
    """Tests run side by side, and share .cache."""
    (ROOT / ".cache").mkdir(exist_ok=True)
    with open(ROOT / ".cache" / f"{what}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def program(name, package):
    """A program from the PATH, or else from conda-forge into .cache."""
    prefix = ROOT / ".cache" / package.partition("=")[0]
    with fetching("programs"):
        if not shutil.which(name) and not (prefix / "bin" / name).exists():
            installer = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
            if installer is None:
                unavailable(f"this needs `{name}` on the PATH, or micromamba or conda to fetch it")
            options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            subprocess.run([installer, "create", *options, "-p", prefix, package], check=True)
    return Path(shutil.which(name) or prefix / "bin" / name)


def debian_program(name):
    """A program that conda-forge lacks: from the PATH, or else Debian's, unpacked into .cache.

    That needs no root, and installs nothing.
    """
    if found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return Path(found)
    folder = ROOT / ".cache" / "debian" / name
    with fetching("programs"):
        if not (folder / name).exists():
            _unpack_debian_package(name, folder)
            libraries = ":".join(map(str, folder.glob("root/**/lib/*-linux-*")))
            script = f'LD_LIBRARY_PATH="{libraries}" exec "{folder}/root/usr/sbin/{name}" "$@"'
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
    return folder / name


def _unpack_debian_package(name, folder):
    if not shutil.which("apt-get"):
        unavailable(f"this needs `{name}` on the PATH, or apt-get to fetch it")
    for part in ("lists", "archives"):
        (folder / part / "partial").mkdir(parents=True, exist_ok=True)
    settings = [f"Dir::State::Lists={folder}/lists", f"Dir::Cache={folder}"]
    settings += [f"Dir::Cache::Archives={folder}/archives", "Debug::NoLocking=1"]
    apt = ["apt-get", "--yes", *(f"--option={setting}" for setting in settings)]
    for command in (["update"], ["install", "--download-only", "--no-install-recommends", name]):
        done = subprocess.run([*apt, *command], capture_output=True, text=True, check=False)
        if done.returncode:
            unavailable(f"apt-get could not fetch {name}: {done.stderr[-500:]}")
    for package in (folder / "archives").glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder / "root"], check=True)


def need_java():
    if not shutil.which("java") and not os.environ.get("JAVA_HOME"):
        os.environ["JAVA_HOME"] = str(program("java", "openjdk=17").parent.parent)


def need_namespaces():
    command = [*NO_ROUTE_OUT, "unshare", "--mount", "true"]
    if not shutil.which("unshare") or subprocess.run(command, check=False).returncode:
        unavailable("this needs unshare, and leave to make network and mount namespaces")


def other_python(minors=range(10, 15)):
    """An interpreter of another minor version. Its absence only ever skips."""
    names = [f"python3.{minor}" for minor in minors if minor != sys.version_info.minor]
    found = [path for name in names for path in Path.home().glob(f".pyenv/versions/*/bin/{name}")]
    for path in [*filter(None, map(shutil.which, names)), *found]:
        if subprocess.run([path, "-V"], capture_output=True, check=False).returncode == 0:
            return str(path)
    return pytest.skip("there is no second version of Python")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(command, log, **options):
    with open(log, "ab") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True, **options}
        process = subprocess.Popen(list(map(str, command)), **options)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


def hiding(*folders):
    """A prefix for a command, under which these folders are empty, as on another machine."""
    mounts = "".join(f'mount -t tmpfs none "${n}" && ' for n in range(1, len(folders) + 1))
    script = f'{mounts}shift {len(folders)} && cd / && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", *map(str, folders)]


def weed():
    return program("weed", "seaweedfs")


@contextlib.contextmanager
def s3_server(folder):
    """Give the environment under which s3://data is a bucket on a new server."""
    import s3fs

    names = ["master", "volume", "filer", "s3"]
    flags = [f"{name}.port{kind}" for name in names for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    environment = {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
    }
    (folder / "data").mkdir(parents=True)
    command = [weed(), "server", "-s3", f"-dir={folder / 'data'}", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.peers=none", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    with running(command, folder / "log", env={**os.environ, **environment}, cwd=folder):
        eventually(lambda: listening(ports["s3.port"]), 90)
        system = s3fs.S3FileSystem(
            key="test", secret="test-secret", endpoint_url=environment["AWS_ENDPOINT_URL"]
        )
        system.mkdir("data")
        system.pipe("data/ready", b".")
        system.rm("data/ready")
        yield environment


def patiently(condition):
    """For work that takes seconds on a busy machine."""
    return eventually(condition, 60)
