"""What mypy infers for promises, with our plugin."""

import subprocess
import sys

import pytest

CODE = """
from typing import Any, assert_type
import anabranch as ab

@ab.policy(retries=1)
def count() -> int: return 1
async def fetch() -> str: return ""

class Shop:
    def stock(self, item: str) -> int: return 1
    def later(self) -> ab.Promise[int]: return ab.effect(count)
    def branch(self) -> "ab.Ref[Shop]": return ab.export(self)
    async def order(self, item: str) -> bool: return True

    async def use(self, other: "ab.Ref[Shop]", unknown: ab.Ref[Any]) -> None:
        assert_type(await ab.effect(count), int)
        assert_type(await ab.effect(fetch, retries=2), str)
        assert_type(await ab.gather([ab.effect(count), ab.effect(count)]), list[int])
        assert_type(await ab.gather(self.order(item) for item in "ab"), list[bool])
        assert_type(await ab.first([ab.effect(fetch)]), str)
        assert_type(await ab.timeout(self.order("tea"), 5), bool)
        assert_type(await ab.step("label", ab.start(self.order("tea"))), bool)
        assert_type(await ab.after(1, self.order, "tea"), bool)
        assert_type(await ab.send(other, Shop.order, "tea"), bool)
        assert_type(await other.stock("tea"), int)
        assert_type(await other.order("tea"), bool)
        assert_type(await other.branch().later(), int)
        await unknown.anything(1)
        await ab.gather([ab.effect(count), "plain"])
        async with ab.Lock():
            other.stock(5)  # type: ignore[arg-type]
            other.stok("tea")  # type: ignore[misc]
"""


@pytest.mark.slow
def test_mypy_infers_the_results_of_effects_joins_and_calls(tmp_path):
    (tmp_path / "mypy.ini").write_text("[mypy]\nplugins = anabranch.mypy_plugin\n")
    (tmp_path / "shop.py").write_text(CODE)
    command = [sys.executable, "-m", "mypy", "--strict", "shop.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
