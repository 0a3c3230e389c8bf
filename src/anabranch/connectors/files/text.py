"""Plain text: one record for each line, without its line end."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from anabranch.base.errors import ReadError
from anabranch.connectors.files.lines import LineSource
from anabranch.connectors.files.output import FileSink
from anabranch.connectors.files.parts import Part, PartWriter, encoded
from anabranch.connectors.files.textfile import ByteRange
from anabranch.connectors.sink import Divert
from anabranch.connectors.source import SourceBatch, TextBatch


class TextSource(LineSource[str]):
    """The lines of text files. Blank lines are records too."""

    reader = "read_text"

    def text_batches(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]:
        for batch in self.batches(partition):
            is_ready = isinstance(batch, ReadError) or self._has_own_batches()
            yield batch if is_ready else TextBatch(*batch)  # type: ignore[misc]


class TextSink(FileSink[object]):
    """Writes `str(record)` and a line feed for each record, in UTF-8.

    Readers drop a byte-order mark, so a file whose text starts with one gets another before it.
    A part's shape says whether it starts so.
    """

    suffix = ".txt"
    writes_fields = False

    def part_writer(self, file: IO[bytes]) -> PartWriter:
        return _TextWriter(file, self.on_error)

    def is_ready(self, part: Part, shape: None) -> bool:
        return not part.shape

    def join(self, parts: Iterable[Part], shape: None, file: IO[bytes]) -> None:
        for index, part in enumerate(parts):
            if index == 0 and part.shape:
                file.write(BOM_UTF8)
            super().join([part], shape, file)

    def encode_more(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        """The memo says whether the file has begun."""
        data = encoded(records, _lines, "text", self.on_error)
        return BOM_UTF8 + data if not memo and data.startswith(BOM_UTF8) else data, True


class _TextWriter(PartWriter):
    def __init__(self, file: IO[bytes], on_error: Divert | None) -> None:
        super().__init__(file)
        self._on_error = on_error
        self._starts_with_mark: bool | None = None

    def write(self, records: Sequence[Any]) -> None:
        data = encoded(records, _lines, "text", self._on_error)
        if self._starts_with_mark is None:
            self._starts_with_mark = data.startswith(BOM_UTF8)
        self.file.write(data)

    def finish(self) -> bool:
        return bool(self._starts_with_mark)


def _lines(records: Sequence[Any]) -> bytes:
    return ("\n".join(map(str, records)) + "\n").encode()
