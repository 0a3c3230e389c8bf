"""A page that shows a store as it runs. It only reads, and needs none of the user's code."""

import hmac
import importlib.resources
import json
import math
import os
import secrets
import urllib.parse
from email.message import Message
from functools import partial
from typing import Any

from anabranch.base.errors import Error, UsageError
from anabranch.base.text import without_web_keys
from anabranch.monitoring.dashboard.views import Views
from anabranch.monitoring.pages import Page, Pages
from anabranch.vats.cluster import Cluster
from anabranch.vats.store.place import place_of

_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{
        f"/{name}.js": (f"{name}.js", "text/javascript")
        for name in ("page", "dom", "graph", "lists")
    },
}


def dashboard(store: Cluster | str | os.PathLike[str], *, port: int = 0) -> Pages:
    """Serve it on loopback, in the background. Its `url` has a key, which lasts until `close`."""
    place = store.place if isinstance(store, Cluster) else place_of(store)
    place.open().close()
    key = secrets.token_hex(20)
    pages = Pages(partial(_page, Views(place), key), "127.0.0.1", port)
    pages.url += f"#{key}"
    return pages


def _page(views: Views, key: str, address: str, headers: Message) -> Page:
    path, _, query = address.partition("?")
    if path in _FILES:
        name, kind = _FILES[path]
        return 200, kind, importlib.resources.files(__name__).joinpath(name).read_text("utf-8")
    if path not in ("/state", "/list", "/vat"):
        return 404, "text/plain", "There is no such page."
    given = str(headers.get("Authorization", "")).encode(errors="replace")
    if not hmac.compare_digest(given, f"Bearer {key}".encode()):
        return 401, "text/plain", "This needs the whole address, with the key after its #."
    try:
        data = views.read(path.removeprefix("/"), dict(urllib.parse.parse_qsl(query)))
    except Error as error:
        return 404 if isinstance(error, UsageError) else 503, "text/plain", str(error)
    return 200, "application/json", without_web_keys(json.dumps(_finite(data)))


def _finite(value: Any) -> Any:
    """JSON has no infinity, which is a finished node's watermark."""
    if isinstance(value, dict):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
