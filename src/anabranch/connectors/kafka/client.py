"""Make Kafka clients from the user's settings, and keep the secrets among those out of messages."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from anabranch.base.errors import UnavailableError, UsageError
from anabranch.base.extras import import_extra
from anabranch.base.text import without

REQUEST_TIMEOUT = 10.0
"""The seconds that a request may take, before the brokers count as down."""
_SECRET = re.compile(r"password|secret|passphrase|jaas|key\.pem|oauthbearer\.config")
_log = logging.getLogger("anabranch.kafka")


def library() -> Any:
    return import_extra("confluent_kafka", "kafka")


def _admin() -> Any:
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
    """A consumer or a producer, as `handle`, with the last error that it reported."""

    def __init__(
        self, kind: str, settings: KafkaSettings, defaults: dict[str, Any], **ours: Any
    ) -> None:
        self.settings, self._last_errors = settings, list[str]()
        last_errors, kafka = self._last_errors, library()

        def note_error(error: Any) -> None:
            if error.code() != kafka.KafkaError._ALL_BROKERS_DOWN:  # noqa: SLF001
                last_errors[:] = [error.str()]

        config = {
            "error_cb": note_error,
            "logger": _DebugLogger(settings),
            "reconnect.backoff.max.ms": 1000,
        }
        config |= defaults | settings.given | {n.replace("_", "."): v for n, v in ours.items()}
        try:
            self.handle = getattr(_admin() if kind == "AdminClient" else kafka, kind)(config)
        except (kafka.KafkaException, TypeError, ValueError) as error:
            reason = settings.clean(reason_of(error))
            raise UsageError(f"The Kafka client refuses config=: {reason}") from None

    def unavailable(self, error: object) -> UnavailableError:
        reason = self.settings.clean(
            self._last_errors[-1] if self._last_errors else reason_of(error)
        )
        return UnavailableError(f"Kafka at {self.settings.brokers} does not answer: {reason}")


def reason_of(error: Any) -> str:
    detail = error.args[0] if isinstance(error, Exception) and error.args else error
    return str(detail.str() if hasattr(detail, "str") else detail)


class _DebugLogger:
    """The client would print a line for each attempt to connect. The job's status says it once."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings

    def log(self, level: int, text: str, *arguments: object) -> None:
        _log.debug("%s", self._settings.clean(text % arguments))
