"""A small server of pages to read, which needs no extra."""

import http.server
import socket
import threading
from collections.abc import Callable
from email.message import Message
from typing import Any, Self

from anabranch.base.errors import UsageError

Page = tuple[int, str, str]
"""The status, the content's type, and the text."""
_POLICY = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'"


class Pages:
    """`page(path, headers)` runs in a thread for each request, until `close`."""

    def __init__(self, page: Callable[[str, Message], Page], host: str, port: int) -> None:
        class Handler(http.server.BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                status, kind, text = page(self.path, self.headers)
                self.send_response(status)
                self.send_header("Content-Type", f"{kind}; charset=utf-8")
                self.send_header("Content-Security-Policy", _POLICY)
                self.send_header("Cache-Control", "no-store")
                self.end_headers()
                self.wfile.write(text.encode(errors="replace"))

            def log_message(self, *details: Any) -> None:
                return None

        class PageServer(http.server.ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

            def server_bind(self) -> None:  # without the look-up of its own name
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                self.socket.bind(self.server_address)

        try:
            self._server = PageServer((host, port), Handler)
        except (OSError, OverflowError, TypeError) as error:
            raise UsageError(f"Cannot listen on port {port!r} of {host}: {error}.") from None
        self.port: int = self._server.socket.getsockname()[1]
        host_in_url = f"[{host}]" if ":" in host else host
        self.url = f"http://{host_in_url}:{self.port}/"
        serve = self._server.serve_forever
        threading.Thread(target=serve, args=(0.1,), name="anabranch-pages", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
