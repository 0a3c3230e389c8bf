"""The start of every connection. Nothing is unpickled until both sides have proved who they are.

The owner proves that it knows the secret that it has put in the store. The client gives a secret
whose digest it has put there, so being able to read the store is not enough to attach.
"""

import hashlib
import hmac
import json
import os
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.base.errors import Error, StoreVersionError

SECONDS = 5.0
"""The time limit for each step of the greeting."""
_MAGIC, _NONCE_BYTES, _LONGEST_GREETING = b"anabranch\n", 16, 4096
_LENGTH = struct.Struct("<I")


class Contact(NamedTuple):
    """What the owner puts in the store, for clients to find it by."""

    epoch: int
    secret: str
    version: str
    machine: str
    path: str
    """The path of the owner's Unix socket."""
    address: tuple[str, int] | None
    """Where it takes TLS connections, if it does."""
    certificate: str | None
    """The SHA-256 of its certificate."""


class Refused(Error):
    """One side does not know the other."""


def version() -> str:
    python = ".".join(map(str, sys.version_info[:2]))
    return f"anabranch {sys.modules['anabranch'].__version__} on Python {python}"


def other_version(owners: str, clients: str) -> StoreVersionError:
    return StoreVersionError(
        f"The store's owner runs {owners}, and this process runs {clients}.\n"
        "All processes of a store need the same version. To change it, stop them all first."
    )


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def send(connection: socket.socket, data: bytes) -> None:
    connection.sendall(_LENGTH.pack(len(data)) + data)


def receive(
    connection: socket.socket, longest: int, on_silence: Callable[[], None] | None = None
) -> bytes:
    """Read one message and nothing beyond it, so that the socket can be handed on."""
    (size,) = _LENGTH.unpack(_exactly(connection, _LENGTH.size, on_silence))
    if size > longest:
        raise ConnectionError("a message is too long")
    return _exactly(connection, size, on_silence)


def _exactly(connection: socket.socket, size: int, on_silence: Callable[[], None] | None) -> bytes:
    data = bytearray()
    while len(data) < size:
        try:
            part = connection.recv(min(size - len(data), 1 << 20))
        except TimeoutError:
            if on_silence is None:
                raise
            on_silence()
            continue
        if not part:
            raise ConnectionResetError("the other side has gone")
        data += part
    return bytes(data)


def say(connection: socket.socket, **fields: object) -> None:
    send(connection, json.dumps(fields).encode())


def hear(connection: socket.socket) -> dict[str, Any]:
    try:
        return dict(json.loads(receive(connection, _LONGEST_GREETING)))
    except (ValueError, TypeError, RecursionError):
        raise ConnectionError("the other side is not anabranch") from None


def _proof(secret: str, nonce: bytes) -> str:
    return hmac.new(secret.encode(), nonce, "sha256").hexdigest()


def probe(connection: socket.socket) -> None:
    """Return once the owner has answered at all."""
    connection.sendall(_MAGIC + bytes(_NONCE_BYTES))
    hear(connection)


def greet(
    connection: socket.socket, contact: Contact, client: int, secret: str, **fields: object
) -> dict[str, Any]:
    """As a client. Give the owner's answer."""
    connection.sendall(_MAGIC + (nonce := os.urandom(_NONCE_BYTES)))
    proof = str(hear(connection).get("proof")).encode(errors="replace")
    if not hmac.compare_digest(proof, _proof(contact.secret, nonce).encode()):
        raise ConnectionError("what listens there is not the store's owner")
    say(connection, client=client, secret=secret, version=version(), **fields)
    answer = hear(connection)
    if "version" in answer:
        raise other_version(answer["version"], version())
    if "refused" in answer:
        raise Refused(answer["refused"])
    return answer


def admit(
    connection: socket.socket, contact: Contact, digest_for: Callable[[int], str | None]
) -> dict[str, Any]:
    """As the owner. Give what the client said. The caller must then `say` its answer."""
    start = _exactly(connection, len(_MAGIC) + _NONCE_BYTES, None)
    if not start.startswith(_MAGIC):
        raise ConnectionError("the other side is not anabranch")
    say(connection, proof=_proof(contact.secret, start.removeprefix(_MAGIC)))
    said = hear(connection)
    client = said.get("client")
    known = digest_for(client) if type(client) is int and -(1 << 62) < client < 0 else None
    if known is None or not hmac.compare_digest(known, digest_of(str(said.get("secret")))):
        say(connection, refused="the owner does not know this process")
        raise ConnectionError("a wrong secret")
    if said.get("version") != contact.version:
        say(connection, version=contact.version)
        raise ConnectionError("another version")
    return said
