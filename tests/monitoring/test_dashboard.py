"""The dashboard, in a real browser."""

import html
import os
import re
import shutil
import subprocess
import sys

import pytest
from servers import NO_ROUTE_OUT, ROOT, SUPPORT, fetching, need_namespaces, unavailable

pytestmark = pytest.mark.servers

PROGRAM = """
import subprocess, sys, time
import anabranch as ab
from anabranch import operations as ops, sinks, sources, strategies as s
from servers import SUPPORT, eventually
from vat_classes import Fragile

MARKUP = "<img src=x onerror=alert(1)>"

class Endless(ab.Source):
    def partitions(self): return [0]
    def read(self, partition):
        for n in range(10**9):
            time.sleep(0.0002)
            yield MARKUP if n % 3 else str(n)

def shown(url):
    options = "--headless --no-sandbox --disable-gpu --user-data-dir=profile --dump-dom".split()
    command = ["chromium", *options, "--virtual-time-budget=20000", url]
    print(subprocess.run(command, capture_output=True, text=True, timeout=90).stdout, "\\f")

flow = ab.Workflow("clicks")
count = flow.node(ops.KeyedReduce(str, lambda n, x: n + 1, int), name=MARKUP, strategy=s.Keyed(4))
flow.source(Endless(), name="events") >> count >> flow.sink(sinks.discard(), name="out")
with ab.Cluster("state", hosts=2) as cluster, ab.dashboard(cluster) as page:
    job = flow.deploy(cluster)
    cluster.spawn(Fragile, name=MARKUP).add_if("never", 1)
    eventually(lambda: job.status().nodes[MARKUP].records_in > 2000, 60)
    shown(page.url)
    shown(page.url[:-1])
command = [sys.executable, "-m", "anabranch", "dashboard", "state"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as outside:
    shown(outside.stdout.readline().strip())
    outside.kill()
"""


def need_chromium():
    with fetching("chromium"):
        if not shutil.which("chromium") and os.environ.get("CI") == "true":
            for words in (["update"], ["install", "--yes", "--no-install-recommends", "chromium"]):
                subprocess.run(["apt-get", "-qq", *words], check=False)
    if not shutil.which("chromium"):
        unavailable("this needs `chromium`")


@pytest.mark.timeout(600)
def test_it_shows_jobs_hosts_and_what_is_stuck_as_text(tmp_path):
    need_chromium()
    need_namespaces()
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{SUPPORT}"}
    command = [*NO_ROUTE_OUT, sys.executable, "-c", PROGRAM]
    output = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
    running, wrong_key, stopped, _ = output.split("\f")
    markup = html.escape("<img src=x onerror=alert(1)>")
    for part in ("Running", "host-1", "paused, with 1 message kept", f'<b class="">{markup}</b>'):
        assert part in running
    assert "<img" not in running and running.count("<path") == 2
    assert running.count('class="hot"') == 1 and re.search(r"\d\w? a second", running)
    assert "needs the whole address" in wrong_key and "clicks" not in wrong_key
    assert "Stopped" in stopped and "clicks" in stopped
