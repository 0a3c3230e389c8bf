"""A page that shows a store as it runs. It only reads, and needs none of the user's code."""

import contextlib
import hmac
import importlib.resources
import json
import math
import os
import secrets
import time
from email.message import Message
from functools import partial
from typing import Any

from anabranch.base.errors import Error
from anabranch.flows.status.report import read_jobs
from anabranch.monitoring.pages import Page, Pages
from anabranch.vats.cluster import Cluster
from anabranch.vats.status import read_status
from anabranch.vats.store.place import StorePlace, place_of
from anabranch.vats.store.tables import Store

_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}


def dashboard(store: Cluster | str | os.PathLike[str], *, port: int = 0) -> Pages:
    """Serve it on loopback, in the background. Its `url` has a key, which lasts until `close`."""
    place = store.place if isinstance(store, Cluster) else place_of(store)
    place.open().close()
    key = secrets.token_hex(20)
    pages = Pages(partial(_page, place, key), "127.0.0.1", port)
    pages.url += f"#{key}"
    return pages


def _page(place: StorePlace, key: str, path: str, headers: Message) -> Page:
    if path in _FILES:
        name, kind = _FILES[path]
        return 200, kind, importlib.resources.files(__name__).joinpath(name).read_text("utf-8")
    if path != "/state":
        return 404, "text/plain", "There is no such page."
    given = str(headers.get("Authorization", "")).encode(errors="replace")
    if not hmac.compare_digest(given, f"Bearer {key}".encode()):
        return 401, "text/plain", "This needs the whole address, with the key after its #."
    try:
        return 200, "application/json", json.dumps(_finite(_state(place)))
    except Error as error:
        return 503, "text/plain", str(error)


def _state(place: StorePlace) -> dict[str, Any]:
    with contextlib.closing(place.open()) as database:
        store = Store(database)
        status = read_status(store, place.home, place.owner_info())
        jobs = [job.to_dict() for job in read_jobs(store)]
    return status.to_dict() | {"jobs": jobs, "time": time.time()}


def _finite(value: Any) -> Any:
    """JSON has no infinity, which is a finished node's watermark."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
