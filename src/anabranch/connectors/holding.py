"""The contract of an appender that collects several batches before readers may see them."""

from abc import abstractmethod
from typing import Any, NamedTuple

from anabranch.connectors.sink import Appender


class Held(NamedTuple):
    """The position of a writer whose appender holds batches."""

    seconds: float | None
    """How long after it was appended the oldest batch is due. None if no batch is held."""
    details: Any


class HoldingAppender(Appender[Any]):
    """Its `append` keeps a batch durably but out of sight, and gives a `Held`."""

    shape: str
    """What its pieces and positions mean. It can change only while a writer has none pending."""

    @abstractmethod
    def publish(self, writer: int, position: Held) -> Held:
        """Show all that the writer holds. It is called when that is due, and when the job ends or
        stops. After a crash it is called again, and must not show a record twice."""


def shape_of(appender: Appender[Any]) -> str | None:
    return appender.shape if isinstance(appender, HoldingAppender) else None
