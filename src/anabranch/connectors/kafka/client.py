"""Make Kafka clients from the user's settings, and keep the secrets among those out of messages."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from anabranch.base.errors import UnavailableError, UsageError
from anabranch.base.extras import import_extra
from anabranch.base.text import without

REQUEST_TIMEOUT = 10.0
"""The seconds that a request may take, before the brokers count as down."""
_SECRET = re.compile(r"password|secret|passphrase|jaas|key\.pem|oauthbearer\.config")
_ONLY_FOR = {
    "on_commit": "Consumer",
    "on_delivery": "Producer",
    "delivery.report.only.error": "Producer",
}
"""Settings that the other kinds of client refuse."""
log = logging.getLogger("anabranch.kafka")


def library() -> Any:
    return import_extra("confluent_kafka", "kafka")


def admin_library() -> Any:
    return import_extra("confluent_kafka.admin", "kafka")


def check_topic(topic: str) -> str:
    if not isinstance(topic, str) or not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
        raise UsageError(
            f"A topic's name is up to 249 letters, digits, dots, dashes and underscores, not "
            f"{topic!r:.60}."
        )
    return topic


class KafkaSettings:
    def __init__(
        self, brokers: str | list[str] | None, config: Mapping[str, Any] | None, ours: set[str]
    ) -> None:
        """`ours` are the settings that the guarantee rests on, which the user may not give."""
        self.given = dict(config or {})
        if brokers is not None:
            self.given["bootstrap.servers"] = (
                brokers if isinstance(brokers, str) else ",".join(brokers)
            )
        self.brokers = self.given.get("bootstrap.servers")
        if not self.brokers or not isinstance(self.brokers, str) or "@" in self.brokers:
            raise UsageError(
                'Pass brokers="host:9092". A user and a password go into config=, as '
                '"sasl.username" and "sasl.password".'
            )
        for name in sorted(ours & self.given.keys()):
            raise UsageError(f"config= cannot set {name!r}, which anabranch sets itself.")
        library()

    def __repr__(self) -> str:
        return f"<Kafka at {self.brokers}>"

    def clean(self, text: object) -> str:
        return without(str(text), (v for n, v in self.given.items() if _SECRET.search(n)))


class KafkaClient:
    """A "Consumer", "Producer" or "AdminClient", as `handle`. It must be closed.

    A client runs its callbacks only while it is polled, and with `oauth_cb` it cannot log in or
    renew its token until then. The owner of a consumer polls it, as that gives the messages.
    Any other client that has `oauth_cb` is polled by a thread.
    """

    def __init__(
        self, kind: str, settings: KafkaSettings, defaults: dict[str, Any], **ours: Any
    ) -> None:
        self.settings, self.reports = settings, ClientReports()
        self._kind, self._closed = kind, threading.Event()
        self._poller: threading.Thread | None = None
        config = self._config(defaults, {n.replace("_", "."): v for n, v in ours.items()})
        try:
            module = admin_library() if kind == "AdminClient" else library()
            self.handle = getattr(module, kind)(config)
        except (library().KafkaException, TypeError, ValueError) as error:
            if self.reports.token_error:  # newer clients wait for their first token here
                raise self.unavailable(error) from None
            reason = settings.clean(reason_of(error))
            raise UsageError(f"The Kafka client refuses config=: {reason}") from None
        if "oauth_cb" in config:
            self.run_callbacks()
            if kind != "Consumer":
                self._poller = threading.Thread(target=self._keep_polling, daemon=True)
                self._poller.start()

    def run_callbacks(self) -> None:
        """Not for a consumer that has partitions, which would lose a message."""
        with contextlib.suppress(UnavailableError, library().KafkaException):
            self.handle.poll(0)  # `reports` has either error

    def unavailable(self, error: object) -> UnavailableError:
        reason = self.reports.token_error or self.reports.error or reason_of(error)
        return UnavailableError(
            f"Kafka at {self.settings.brokers} does not answer: {self.settings.clean(reason)}"
        )

    def close(self) -> None:
        self._closed.set()
        if self._poller is not None:
            self._poller.join(REQUEST_TIMEOUT)
        if self._kind == "Consumer":
            self.handle.close()

    def _config(self, defaults: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
        given, reports, kind = self.settings.given, self.reports, self._kind
        config = {"logger": _DebugLogger(self.settings), "reconnect.backoff.max.ms": 1000}
        config |= defaults | given | ours
        callbacks: dict[str, Callable[..., None]] = {
            "error_cb": reports.note_error,
            "throttle_cb": reports.note_throttle,
            "on_delivery": reports.note_delivery,
        }
        for name, callback in callbacks.items():
            config[name] = _both(callback, given[name]) if given.get(name) else callback
        if callable(token := given.get("oauth_cb")):
            config["oauth_cb"] = _noting_failure(token, reports, self.settings)
        return {n: v for n, v in config.items() if _ONLY_FOR.get(n, kind) == kind}

    def _keep_polling(self) -> None:
        while not self._closed.wait(0.2):
            self.run_callbacks()


class ClientReports:
    """What a client has told its callbacks."""

    def __init__(self) -> None:
        self.error: str | None = None
        self.token_error: str | None = None
        self.throttled_until = 0.0
        """When the brokers will read requests again, which they stop doing to enforce a quota."""
        self.undelivered: list[tuple[Any, int]] = []
        """The error and the value's size, for each message that has failed."""

    def note_error(self, error: Any) -> None:
        if error.code() != error._ALL_BROKERS_DOWN:  # noqa: SLF001
            self.error = error.str()

    def note_throttle(self, event: Any) -> None:
        if event.throttle_time:
            self.throttled_until = max(self.throttled_until, time.monotonic() + event.throttle_time)

    def note_delivery(self, error: Any, message: Any) -> None:
        if error is not None:
            self.undelivered.append((error, len(message)))


def _both(ours: Callable[..., None], theirs: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: object) -> None:
        ours(*arguments)
        theirs(*arguments)

    return call


def _noting_failure(
    get_token: Callable[[Any], Any], reports: ClientReports, settings: KafkaSettings
) -> Callable[[Any], Any]:
    """A token server that is down makes a live job wait, as brokers do."""

    def call(config: Any) -> Any:
        try:
            token = get_token(config)
        except Exception as error:
            reports.token_error = settings.clean(f"oauth_cb raised {error!r}")
            message = f"Kafka at {settings.brokers} needs a token, but {reports.token_error}"
            raise UnavailableError(message) from error
        reports.token_error = None
        return token

    return call


def reason_of(error: Any) -> str:
    detail = error.args[0] if isinstance(error, Exception) and error.args else error
    return str(detail.str() if hasattr(detail, "str") else detail)


class _DebugLogger:
    """The client would print a line for each attempt to connect. The job's status says it once."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings

    def log(self, level: int, text: str, *arguments: object) -> None:
        log.debug("%s", self._settings.clean(text % arguments))
