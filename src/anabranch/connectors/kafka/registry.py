"""Ask a schema registry, by the HTTP interface of Confluent's, which others offer too."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote

from anabranch.base.errors import Error, UnavailableError, UsageError
from anabranch.connectors.kafka.client import REQUEST_TIMEOUT

RegistrySpec = str | Mapping[str, Any]
_OPTIONS = {
    "ssl.ca.location": "ca_certs",
    "ssl.certificate.location": "cert_file",
    "ssl.key.location": "key_file",
}
"""Confluent's names for urllib3's."""
_SETTINGS = ("url", "basic.auth.user.info", "bearer.auth.token", "auto.register.schemas", *_OPTIONS)


class RegistryRefusal(Error):
    """The registry has no such schema, or will not take it."""


class Registry:
    def __init__(self, given: RegistrySpec | None) -> None:
        import urllib3

        settings = dict(given) if isinstance(given, Mapping) else {"url": given}
        for name in sorted(settings.keys() - set(_SETTINGS)):
            raise UsageError(f"registry= has no setting {name!r}. It has {list(_SETTINGS)}.")
        try:
            url = urllib3.util.parse_url(settings.get("url") or "")
        except (ValueError, TypeError, AttributeError):
            url = urllib3.util.Url()
        if url.scheme not in ("http", "https") or not url.host:
            raise UsageError('Avro needs its schema registry: registry="http://host:8081".')
        self.url = url._replace(auth=None).url.rstrip("/")
        self._registers = settings.get("auto.register.schemas", True) not in (False, "false")
        self._pool_options = {own: settings[n] for n, own in _OPTIONS.items() if n in settings}
        user = settings.get("basic.auth.user.info") or (url.auth and unquote(url.auth))
        self._headers = urllib3.make_headers(basic_auth=user)
        self._headers["Content-Type"] = "application/vnd.schemaregistry.v1+json"
        if token := settings.get("bearer.auth.token"):
            self._headers["authorization"] = f"Bearer {token}"

    def __repr__(self) -> str:
        return f"<Registry at {self.url}>"

    def schemas(self, id: int) -> list[Any]:
        """Give the schema, after those that it refers to."""
        return self._with_references(self._ask("GET", f"schemas/ids/{id}"), set())

    def _with_references(self, entry: dict[str, Any], seen: set[str]) -> list[Any]:
        if (kind := entry.get("schemaType") or "AVRO") != "AVRO":
            raise RegistryRefusal(f"its schema is {kind}, not Avro")
        schemas = []
        for reference in entry.get("references") or ():
            if reference["name"] not in seen:
                seen.add(reference["name"])
                subject, version = quote(reference["subject"], safe=""), int(reference["version"])
                found = self._ask("GET", f"subjects/{subject}/versions/{version}")
                schemas += self._with_references(found, seen)
        return [*schemas, json.loads(entry["schema"])]

    def id_of(self, subject: str, schema: str) -> int:
        """Register the schema, or with `auto.register.schemas` off, only look it up."""
        path = f"subjects/{quote(subject, safe='')}{'/versions' * self._registers}"
        return int(self._ask("POST", path, json.dumps({"schema": schema}))["id"])

    def _ask(self, method: str, path: str, body: str | None = None) -> dict[str, Any]:
        import urllib3

        what = f"The schema registry at {self.url}"
        try:
            with urllib3.PoolManager(1, self._headers, **self._pool_options) as pool:
                answer = pool.request(
                    method, f"{self.url}/{path}", body=body, timeout=REQUEST_TIMEOUT, retries=False
                )
        except urllib3.exceptions.HTTPError as error:
            raise UnavailableError(f"{what} does not answer: {error}") from None
        try:
            content = dict(answer.json())
        except (ValueError, TypeError):
            content = {}
        if answer.status == 200 and ("id" in content or "schema" in content):
            return content
        # A plain 404 may come from a wrong address, and must not have every message diverted.
        if answer.status in (404, 409, 422) and content.get("error_code", 404) != 404:
            raise RegistryRefusal(f"{what} says: {content.get('message')}")
        raise UnavailableError(f"{what} refuses: {answer.status} {content.get('message', '')}")
