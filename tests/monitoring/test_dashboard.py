"""The dashboard, in a real browser. The checks are in `support/dashboard_checks.py`."""

import os
import shutil
import subprocess
import sys

import pytest
from servers import NO_ROUTE_OUT, ROOT, SUPPORT, fetching, need_namespaces, unavailable

pytestmark = pytest.mark.servers


def need_chromium():
    with fetching("chromium"):
        if not shutil.which("chromium") and os.environ.get("CI") == "true":
            for words in (["update"], ["install", "--yes", "--no-install-recommends", "chromium"]):
                subprocess.run(["apt-get", "-qq", *words], check=False)
    if not shutil.which("chromium"):
        unavailable("this needs `chromium`")


@pytest.mark.timeout(600)
def test_it_tells_the_truth(tmp_path):
    """The browser would call out, so the checks run in a namespace with no route."""
    need_chromium()
    need_namespaces()
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{SUPPORT}"}
    checks = [sys.executable, "-m", "pytest", "-q", "--tb=short", SUPPORT / "dashboard_checks.py"]
    command = [*NO_ROUTE_OUT, *checks]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-6000:]
