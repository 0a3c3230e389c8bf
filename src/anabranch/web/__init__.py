"""Web-keys: references as secret URLs, for curl, for Python and for other clusters.

protocol    what both ends share: the form of a web-key, JSON, channels and HTTP requests
client      `ab.connect`, and its calls from outside vats
channels    the gateway vat: a cluster's keys, and the durable ends of its channels
server      `ab.serve` and the ASGI app
"""

from typing import TYPE_CHECKING

from anabranch.base.lazy import lazy_names

if TYPE_CHECKING:
    from anabranch.web.server.app import App

__all__ = ["App"]

if not TYPE_CHECKING:
    __getattr__ = lazy_names(__name__, {"App": "web.server.app:App"})
