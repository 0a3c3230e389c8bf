"""Give one set of S3 options to both fsspec and a table's library, and name their errors."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from anabranch.base.errors import Error, UnavailableError
from anabranch.base.system.locations import Location
from anabranch.base.text import without


class _Option(NamedTuple):
    fsspec: str
    delta: str
    iceberg: str


_OPTIONS = [
    _Option("key", "aws_access_key_id", "s3.access-key-id"),
    _Option("secret", "aws_secret_access_key", "s3.secret-access-key"),
    _Option("token", "aws_session_token", "s3.session-token"),
    _Option("endpoint_url", "aws_endpoint_url", "s3.endpoint"),
    _Option("region_name", "aws_region", "s3.region"),
    _Option("anon", "aws_skip_signature", "s3.anonymous"),
]
_SECRET = re.compile(r"secret|password|token|credential|account.?key", re.IGNORECASE)
_UNREACHABLE = re.compile(
    r"ConnectionError|ConnectionClosed|Connect(ion)?Timeout|ReadTimeout|ServiceUnavailable"
    r"|error sending request|NETWORK_CONNECTION|Connection refused|database is locked"
    r"|CommitStateUnknown"
)
"""In the name or the text of what botocore, requests, deltalake, pyarrow and the catalogs raise."""


def s3_options(given: Mapping[str, Any]) -> dict[_Option, Any]:
    """Find the options for S3, in whichever library's spelling they are."""
    flat = {name.lower(): value for name, value in given.items()} | given.get("client_kwargs", {})
    found = {}
    for option in _OPTIONS:
        for name in (*option, option.delta.removeprefix("aws_"), option.delta.removesuffix("_url")):
            if flat.get(name) is not None:
                found[option] = flat[name]
    return found


def location_of(path: str, given: Mapping[str, Any]) -> Location:
    if not path.startswith(("s3://", "s3a://")):
        return Location.of(re.sub(r"^file:(//)?", "", path))
    options = {option.fsspec: value for option, value in s3_options(given).items()}
    if "anon" in options:
        options["anon"] = str(options["anon"]).lower() == "true"
    if "region_name" in options:
        options["client_kwargs"] = {"region_name": options.pop("region_name")}
    return Location(path, options)


def secrets_in(options: Mapping[str, Any]) -> list[str]:
    texts = {name: value for name, value in options.items() if isinstance(value, str)}
    in_urls = (
        found for text in texts.values() for found in re.findall(r"://[^/:]*:([^@]+)@", text)
    )
    return [*in_urls, *(text for name, text in texts.items() if _SECRET.search(name))]


@contextlib.contextmanager
def naming_errors(kind: type[Error], what: str, secrets: Iterable[str]) -> Iterator[None]:
    """The libraries raise errors of many types, and deltalake's may be a plain `Exception`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = without(re.split(r"\n +0: ", str(error))[0], secrets)  # without Rust's backtrace
        reason = f"{type(error).__name__}: {reason.strip()}"
        cause = error if without(str(error), secrets) == str(error) else None
        if isinstance(error, ConnectionError) or _UNREACHABLE.search(reason):
            raise UnavailableError(f"{what} now: {' '.join(reason.split())}") from cause
        raise kind(f"{what}: {reason}") from cause
