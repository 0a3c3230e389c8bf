import pytest


@pytest.fixture(autouse=True)
def columns_for_small_input(monkeypatch):
    monkeypatch.setenv("ANABRANCH_COLUMNS", "always")
    monkeypatch.setenv("ANABRANCH_ENGINE", "inline")
