"""A Ray cluster and PostgreSQL on machines that are namespaces, with no route out.

This namespace has Ray's head, PostgreSQL and the drivers. Each machine has one link to the others
and one to the store, so it can be cut off from either. None sees anabranch's source.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from data_servers import Postgres
from servers import NO_ROUTE_OUT, ROOT, eventually, hiding, need_namespaces, running, unavailable

HEAD, STORE = "10.9.0.1", "10.9.1.1"
_RAY = [Path(sys.executable).parent / "ray", "start", "--block", "--num-gpus=0"]
_RAY += ["--object-store-memory=200000000"]
_QUICK = {"health_check_period_ms": 1000, "health_check_timeout_ms": 3000}
_QUICK |= {"health_check_failure_threshold": 3}


def isolated(*command):
    """The command, in namespaces whose processes all end with it."""
    need_namespaces()
    if os.geteuid() or not shutil.which("ip"):
        unavailable("this needs root, to run PostgreSQL as another user in a namespace, and `ip`")
    return [*NO_ROUTE_OUT, "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *command]


def ip(text, inside=None):
    prefix = ["nsenter", "--net", "--target", str(inside)] if inside else []
    subprocess.run([*prefix, "ip", *text.split()], check=True)


def address_of(number):
    return f"10.9.0.{number + 10}"


class Machines(contextlib.ExitStack):
    def __init__(self, count=3, cores=1):
        super().__init__()
        self._count, self._cores, self._processes = count, cores, {}

    def __enter__(self):
        super().__enter__()
        assert subprocess.check_output(["ip", "route"]) == b"", "this namespace has a route"
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.update(
            HOME=str(self.folder),
            ANABRANCH_HOME=str(self.folder),
            RAY_ADDRESS=f"{HEAD}:6379",
            RAY_USAGE_STATS_ENABLED="0",
            RAY_AUTH_TOKEN=os.urandom(16).hex(),
        )
        for bridge, address in (("ray", HEAD), ("store", STORE)):
            # Without an address of its own, a bridge's changes as machines come and go.
            ip(f"link add name {bridge} address 02:00:00:00:ff:0{len(bridge)} type bridge")
            ip(f"address add {address}/24 dev {bridge}")
            ip(f"link set dev {bridge} up")
        self.postgres = self.enter_context(Postgres(STORE))
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self.folder}"]
        head += [
            "--num-cpus=0",
            f"--node-ip-address={HEAD}",
            f"--system-config={json.dumps(_QUICK)}",
        ]
        self.enter_context(running([*_RAY, *head], self.folder / "ray.log"))
        eventually(lambda: b"Ray runtime started" in (self.folder / "ray.log").read_bytes(), 90)
        import ray

        ray.init(logging_level="ERROR", log_to_driver=False)
        self.callback(ray.shutdown)
        for number in range(self._count):
            self.start(number)
        return self

    def alive(self):
        import ray

        return {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]} - {HEAD}

    def start(self, number):
        labels = f"--labels=disk={'ssd' if number else 'tape'}"
        node = [*_RAY, f"--address={HEAD}:6379", f"--node-ip-address={address_of(number)}", labels]
        wired = ["sh", "-c", 'read -r _; exec "$@"', "sh", *hiding(ROOT / "src")]
        command = ["unshare", "--net", *wired, *node, f"--num-cpus={self._cores}"]
        options = {"stdin": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": ""}}
        process = self.enter_context(running(command, self.folder / "ray.log", **options))
        own = os.readlink("/proc/self/ns/net")
        eventually(lambda: os.readlink(f"/proc/{process.pid}/ns/net") != own)
        self._processes[number] = process.pid, os.readlink(f"/proc/{process.pid}/ns/net")
        ip("link set dev lo up", process.pid)
        for network, bridge in enumerate(("ray", "store")):
            link = f"{bridge}{process.pid}"
            ip(f"link add name {link} type veth peer name {bridge} netns {process.pid}")
            ip(f"link set dev {link} master {bridge} up")
            ip(f"link set dev {bridge} address 02:00:00:00:0{network}:{number:02}", process.pid)
            ip(f"address add 10.9.{network}.{number + 10}/24 dev {bridge}", process.pid)
            ip(f"link set dev {bridge} up", process.pid)
        process.stdin.close()
        # One at a time, since they choose the names of their sockets in one folder.
        eventually(lambda: address_of(number) in self.alive(), 90)

    def kill(self, number):
        """As by a power cut: its peers are told nothing."""
        pid, network = self._processes[number]
        for bridge in ("ray", "store"):
            if f"{bridge}{pid}" in psutil.net_if_stats():
                ip(f"link set dev {bridge}{pid} nomaster")
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    process.kill()

    def cut_off(self, number):
        ip(f"link set dev ray{self._processes[number][0]} nomaster")

    def let_back(self, number):
        ip(f"link set dev ray{self._processes[number][0]} master ray")
