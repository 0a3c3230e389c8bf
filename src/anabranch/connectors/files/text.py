"""Plain text: one record for each line, without its line end."""

from collections.abc import Sequence
from typing import IO, Any

from anabranch.connectors.files.lines import LineSource
from anabranch.connectors.files.output import FileSink
from anabranch.connectors.files.parts import PartWriter


class TextSource(LineSource[str]):
    """The lines of text files. Blank lines are records too."""

    reader = "read_text"


class TextSink(FileSink[object]):
    """Writes `str(record)` and a line feed for each record, in UTF-8."""

    suffix = ".txt"

    def part_writer(self, file: IO[bytes]) -> PartWriter:
        return _TextWriter(file)


class _TextWriter(PartWriter):
    def write(self, records: Sequence[Any]) -> None:
        self.file.write(("\n".join(map(str, records)) + "\n").encode())
