"""A batch job's write to a server, as one transaction that the client holds."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from anabranch.base.system.locations import Reach
from anabranch.connectors.sink import Sink, Writer

T_contra = TypeVar("T_contra", contravariant=True)


class Transaction(Protocol):
    def write(self, records: Sequence[Any]) -> None: ...
    def commit(self) -> None: ...
    def close(self) -> None:
        """Roll back what was not committed."""


class TransactionalSink(Sink[T_contra]):
    """A transaction cannot span processes, so workers send their records to the client."""

    @abstractmethod
    def begin(self) -> Transaction: ...

    @property
    def scope(self) -> Reach:
        return "process"

    def writer(self, ticket: Transaction) -> Writer[T_contra]:
        return _TransactionWriter(ticket)

    def commit(self, ticket: Transaction, receipts: list[Any]) -> None:
        ticket.commit()

    def end(self, ticket: Transaction) -> None:
        ticket.close()


class _TransactionWriter(Writer[Any]):
    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction

    def write(self, records: Sequence[Any]) -> None:
        self._transaction.write(records)

    def close(self) -> None:
        """There is no receipt: `commit` gets the transaction as its ticket."""
