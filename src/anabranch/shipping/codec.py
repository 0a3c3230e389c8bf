"""Turn code and records into bytes for another process of the same job, and back.

A class that cannot be imported keeps its identity (see `class_tokens`), and an error names the
object that cannot be pickled (see `culprit`).
"""

import contextlib
import io
import pickle
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import ShippingError
from anabranch.shipping import arrival, class_tokens, module_settings
from anabranch.shipping.class_tokens import needs_token, process_of, token_of
from anabranch.shipping.culprit import find_culprit, pickling_error
from anabranch.shipping.pickling import CodePickler, ImportingPickler

Parts = Sequence[tuple[str, object]]
"""What an error may blame, each under the name that the user knows it by."""


class Codec:
    """The pickling of one job in one process. Both directions keep the job's classes alive."""

    def __init__(self, *, in_worker: bool = False, classes: Mapping[str, type] = {}) -> None:
        self._in_worker = in_worker
        self._by_token = dict(classes)
        self._by_name: dict[str, type] = {}
        self._packed: dict[type, tuple[str, str, bytes]] = {}

    def pack(self, code: object, parts: Parts, *, whole_job: bool = True) -> bytes:
        """Pickle functions with all that they capture."""
        try:
            try:
                return self._pack(code, CodePickler, whole_job)
            except Exception:
                return self._pack(code, ImportingPickler, whole_job)
        except Exception as error:
            raise _diagnose(parts, error) from error

    def unpack(self, data: bytes) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(data))
        code = unpickler.load()
        for token, cls in unpickler.load():
            class_tokens.adopt(cls, token)
            self._by_token[token] = cls
            self._by_name.setdefault(_name(cls), cls)
        settings = unpickler.load()
        if self._in_worker:
            module_settings.adopt(settings, self.dumps, self.loads)
            with contextlib.suppress(EOFError):  # a collection of format 1 has no more
                arrival.install(**unpickler.load())
        return code

    def dumps(self, records: object) -> bytes:
        """Pickle records. A class that needs a token is pickled once, and those bytes reused."""
        file = io.BytesIO()
        try:
            _RecordPickler(file, self).dump(records)
        except ShippingError:
            raise
        except Exception as error:
            raise _diagnose([("records", records)], error) from error
        return file.getvalue()

    def loads(self, data: bytes) -> Any:
        return stored.ReplacingUnpickler(data, _class_of_job, self.find_class).load()

    def describe_class(self, cls: type) -> tuple[str, str, bytes]:
        """Give the arguments for `find_class`: the token, the name and the pickled class."""
        if cls not in self._packed:
            data = self.pack(cls, [(f"The class {cls.__name__}", cls)], whole_job=False)
            self._packed[cls] = (token_of(cls), _name(cls), data)
        return self._packed[cls]

    def find_class(self, token: str, name: str, data: bytes) -> type:
        """Give the class that a record refers to. `data` is loaded only if we lack the class."""
        if token not in self._by_token:
            # A warm worker may hold the class as an earlier job left it, so it loads it afresh.
            cls = None if self._in_worker else class_tokens.own_class(token)
            self._by_token[token] = (
                cls or self._class_of_same_name(token, name) or self.unpack(data)
            )
        cls = self._by_token[token]
        if self._in_worker and class_tokens.has_token(cls, token):
            self._packed.setdefault(cls, (token, name, data))
        return cls

    def _pack(self, code: object, pickler_class: type[CodePickler], whole_job: bool) -> bytes:
        file = io.BytesIO()
        pickler = pickler_class(file)
        pickler.dump(code)
        code_seen = pickler.code_seen[:]
        extras = arrival.prepare(code_seen)
        pickler.dump([(token_of(cls), cls) for cls in extras["by_value"] if needs_token(cls)])
        settings = module_settings.settings_of(code_seen, self._dump_setting) if whole_job else []
        pickler.dump(settings)
        pickler.dump(extras)
        return file.getvalue()

    def _dump_setting(self, value: object, code_seen: list[Any]) -> bytes:
        pickler = _RecordPickler(file := io.BytesIO(), self)
        pickler.dump(value)
        code_seen += pickler.code_seen
        return file.getvalue()

    def _class_of_same_name(self, token: str, name: str) -> type | None:
        """For a class of `__main__` that an earlier run saved, this run's class of that name."""
        by_name = self._by_name if self._in_worker else _classes_of_main()
        cls = by_name.get(name)
        if cls is None or not name.startswith("__main__:"):
            return None
        is_from_another_run = process_of(token_of(cls)) != process_of(token)
        return cls if is_from_another_run else None


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__name__}"


def _classes_of_main() -> dict[str, type]:
    defined = vars(sys.modules["__main__"]).values()
    return {_name(value): value for value in defined if isinstance(value, type)}


def _class_of_job(token: str, name: str, data: bytes) -> type:
    """Stands in a pickle for `Codec.find_class`."""
    return Codec().find_class(token, name, data)


class _RecordPickler(CodePickler):
    def __init__(self, file: io.BytesIO, codec: Codec) -> None:
        super().__init__(file)
        self._codec = codec

    def reducer_override(self, thing: Any) -> Any:
        if not callable(thing):
            return NotImplemented
        if needs_token(thing):
            return _class_of_job, self._codec.describe_class(thing)
        return super().reducer_override(thing)


def _diagnose(parts: Parts, error: Exception) -> ShippingError:
    failing = ((name, part) for name, part in parts if pickling_error(part, ImportingPickler))
    owner, part = next(failing, ("The job", None))
    culprit = find_culprit(part, ImportingPickler)
    reason = pickling_error(culprit.thing, ImportingPickler) or error
    if owner == "records":
        return ShippingError(
            f"A record cannot be sent to another process: {culprit.describe(reason, owner)}.\n"
            'Turn it into plain data first, or run with .with_engine("inline").'
        )
    return ShippingError(
        f"{owner} cannot be sent to the workers: {culprit.describe(reason)}.\n"
        "Create that object inside the function, capture only the values you need from it, "
        'or run with .with_engine("inline").'
    )
