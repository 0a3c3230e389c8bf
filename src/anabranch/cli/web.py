"""The commands that serve a store, and that call a web-key."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

import anabranch as ab
from anabranch.base.text import printable
from anabranch.cli.loading import load


def serve(
    store: Annotated[str, Argument(help="The store, which is made if it is not there.")],
    root: Annotated[
        str | None,
        Option(metavar="MODULE:CLASS", help="What to serve. By default, a pub/sub Admin."),
    ] = None,
    files: Annotated[
        Path | None, Option(help="The folder of the archives. By default, one in the store's.")
    ] = None,
    key_file: Annotated[
        Path | None, Option(help="Write the web-key here, instead of printing it.")
    ] = None,
    hosts: int | None = None,
    on: Annotated[str | None, Option(help="ray, for hosts on Ray.")] = None,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: int = 0,
    url: Annotated[str | None, Option(help="Where clients reach it, if that differs.")] = None,
    tls: Annotated[bool, Option("--tls", help="Use TLS on loopback too.")] = False,
    certificate: Path | None = None,
    private_key: Path | None = None,
    allow: Annotated[
        list[str] | None, Option(help="An address to which callers' web-keys may lead.")
    ] = None,
    rate: Annotated[float, Option(help="Requests a second for each key.")] = 1000,
) -> None:
    """Run a store and serve it, until SIGTERM or Ctrl-C. Gives the web-key of its root object."""
    from anabranch.pubsub import Admin

    cls = load(root) if root else None
    if "://" in store and not (root or files):
        raise ab.UsageError("A store in PostgreSQL has no folder for the archives. Give --files.")
    with ab.Cluster(store, hosts=hosts, on=on) as cluster:
        if cls:
            ref = cluster.spawn(cls, name="root")
        else:
            ref = cluster.spawn(Admin, cluster.maker, files or Path(store, "files"), name="admin")
        options: dict[str, Any] = {"certificate": certificate, "private_key": private_key}
        options |= {"url": url, "tls": tls, "allow": allow or (), "rate": rate}
        with ab.serve(cluster, host=host, port=port, **options) as server:
            _hand_over(server.webkey(ref, name="root"), key_file)
            cluster.run()


def _hand_over(webkey: str, file: Path | None) -> None:
    if file is None:
        return print(webkey, flush=True)
    try:
        with open(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as opened:
            if file.is_file():  # it may have been there, for all to read
                file.chmod(0o600)
            print(webkey, file=opened)
    except OSError as error:
        raise ab.WriteError(f"{file} cannot be written: {error.strerror}.") from None
    return None


def call(
    url: Annotated[str, Argument(help="A web-key, or @FILE for one in a file.")],
    method: str,
    args: Annotated[list[str] | None, Argument(help="Each is JSON, or else text.")] = None,
    kw: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A keyword argument.")
    ] = None,
    once: Annotated[str | None, Option(help="A key that makes it safe to repeat.")] = None,
) -> None:
    """Call a method through a web-key, and print its result as JSON."""
    from anabranch.web.protocol import transport, wire
    from anabranch.web.server.app import ANSWER_SECONDS

    if wrong := [pair for pair in kw or () if "=" not in pair]:
        raise ab.UsageError(f"--kw takes NAME=VALUE, not {wrong[0]!r}.")
    if once is not None and not (once.isascii() and once.isprintable()):
        raise ab.UsageError("--once takes printable ASCII.")
    try:
        url = Path(url[1:]).read_text("utf-8-sig", "replace") if url.startswith("@") else url
    except OSError as error:
        raise ab.UsageError(f"{url[1:]} cannot be read: {error.strerror}.") from None
    kwargs = {name: _value(text) for name, _, text in (pair.partition("=") for pair in kw or ())}
    body = wire.dump({"args": list(map(_value, args or ())), "kwargs": kwargs})
    headers = {} if once is None else {"Idempotency-Key": once}
    try:
        path = f"call/{quote(wire.check_method(method))}"
        answer = transport.post(url, path, body, ANSWER_SECONDS + 10, headers)
    except wire.Refusal as refusal:
        sys.exit(printable(f"error: {refusal.error['type']}: {refusal.error['message']}"))
    print(json.dumps(json.loads(answer)["result"]))


def _value(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
