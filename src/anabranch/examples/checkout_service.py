"""A payment and shipping service for the checkout example. It is as unreliable as real ones are.

It does each request once for its `Idempotency-Key`, and then sometimes loses the answer.
"""

import contextlib
import http.server
import json
import random
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

DECLINED_CARD, SOLD_OUT_ITEM = "4000", "unicorn"
_LOST_ANSWERS = 0.05


class Service(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, path: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self._lock = f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self._ledger = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._ledger.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; "
            "CREATE TABLE IF NOT EXISTS ledger (key PRIMARY KEY, action, number)"
        )

    def record(self, key: str, action: str, number: int) -> None:
        with self._lock:
            self._ledger.execute(
                "INSERT OR IGNORE INTO ledger VALUES (?, ?, ?)", (key, action, number)
            )

    def totals(self) -> dict[str, int]:
        with self._lock:
            return dict(self._ledger.execute("SELECT action, COUNT(*) FROM ledger GROUP BY 1"))

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that was killed is no error of the service."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Service

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("card") == DECLINED_CARD or body.get("item") == SOLD_OUT_ITEM:
            status = 409
        else:
            self.server.record(self.headers["Idempotency-Key"], self.path[1:], body["order"])
            status = 503 if random.random() < _LOST_ANSWERS else 204
        self.send_response(status)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        """It prints nothing."""


@contextlib.contextmanager
def serving(ledger: Path) -> Iterator[Service]:
    with Service(ledger) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        try:
            yield service
        finally:
            service.shutdown()
