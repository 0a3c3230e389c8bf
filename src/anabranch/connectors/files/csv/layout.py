"""Find a CSV file's delimiter and header from its first lines.

A guess is made only on good evidence. Without it the first row is the header, and rows that do
not fit it are errors that name the option to set.
"""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from anabranch.base.errors import ReadError

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 20
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,:/T -]*([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Options:
    delimiter: str | None
    columns: list[str] | None
    skip_rows: int | None
    skip_spaces: bool | None


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    skip_spaces: bool
    names: list[str]
    width: int
    """The fields in a row, counting empty ones at its end that have no name."""
    lines_above: int
    """The lines before the first row of data."""


class _SampledRow(NamedTuple):
    cells: list[str]
    first_line: int
    next_line: int
    after_blank: bool


def find_layout(lines: list[str], options: Options, file: str) -> CsvLayout:
    """`lines` are the file's first lines after `skip_rows`, with their line ends."""
    skipped, delimiter = options.skip_rows or 0, options.delimiter
    if lines and (hint := re.fullmatch(r'"?sep=(.)"?[,;]*\s*', lines[0], re.IGNORECASE)):
        delimiter, lines, skipped = delimiter or hint[1], lines[1:], skipped + 1
    delimiter = delimiter or _choose_delimiter(lines, options.columns, file)
    rows = _rows(lines, delimiter, skipped)
    if options.columns or not rows:
        names, above = options.columns or [], skipped
    else:
        if options.skip_rows is None:
            rows = rows[_header_index(rows, file) :]
        names, above = _names(rows[0], file), rows[0].next_line
    spaces = options.skip_spaces
    if spaces is None:
        texts = ["".join(lines[r.first_line - skipped : r.next_line - skipped]) for r in rows]
        spaces = _is_padded(texts, delimiter)
    body = rows if options.columns else rows[1:]
    width = _usual_width(body or rows)
    if width < len(names) or any(any(row.cells[len(names) :]) for row in body):
        width = max(len(names), 0 if options.columns or not rows else len(rows[0].cells))
    return CsvLayout(delimiter, spaces, names, width, above)


def _rows(lines: list[str], delimiter: str, skipped: int = 0) -> list[_SampledRow]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    rows, line, blank = [], 0, False
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        if any(cells):
            rows.append(_SampledRow(cells, skipped + line, skipped + reader.line_num, blank))
        line, blank = reader.line_num, not any(cells)
    return rows


def _usual_width(rows: list[_SampledRow]) -> int:
    """The commonest number of fields; in a tie, the one met first."""
    return Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0


def _choose_delimiter(lines: list[str], columns: list[str] | None, file: str) -> str:
    scores = {}
    for delimiter in _DELIMITERS:
        widths = [len(row.cells) for row in _rows(lines, delimiter)]
        first = len(columns) if columns else next(iter(widths), 0)
        width, count = max(
            ((w, n) for w, n in Counter(widths).items() if w > 1),
            key=lambda pair: (pair[1], pair[0] == first),
            default=(0, 0),
        )
        if count and (first > 1 or (count > 1 and not columns)):
            scores[delimiter] = (width == first and 2 * count >= len(widths), count)
    best = [name for name, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and "|" in best:
        best.remove("|")
    if len(best) > 1:
        raise ReadError(
            f"The fields could be separated by {best[0]!r} or by {best[1]!r}.\n"
            f"Say which, as in delimiter={best[0]!r}.",
            file=file,
            line=1,
        )
    return best[0] if best and _splits_header(lines, best[0], columns) else ","


def _splits_header(lines: list[str], delimiter: str, columns: list[str] | None) -> bool:
    """A table of one column may well have semicolons in a few of its values."""
    rows = _rows(lines, delimiter)
    return bool(columns) or len(rows[0].cells) > 1 or _usual_width(rows[::-1]) > 1


def _header_index(rows: list[_SampledRow], file: str) -> int:
    first_fits = _names_every_column(rows[0], rows[1:])
    for index, row in enumerate(rows[1:_MOST_TITLE_ROWS], 1):
        below = rows[index + 1 :]
        if not below or not _names_every_column(row, below) or _has_number(row):
            continue
        typed = _heads_numbers(row, below)
        if first_fits:
            in_doubt = typed and (row.after_blank or (index == 1 and _has_number(rows[0])))
        else:
            in_doubt = all(sum(map(bool, above.cells)) == 1 for above in rows[:index])
            if row.after_blank or (typed and in_doubt):
                return index
        if in_doubt:
            raise ReadError(
                f"Either this line or line {rows[0].first_line + 1} could be the header.\n"
                f"Pass skip_rows={row.first_line} if it is this one, or skip_rows=0 if not.",
                file=file,
                line=row.first_line + 1,
            )
    return 0


def _names_every_column(row: _SampledRow, below: list[_SampledRow]) -> bool:
    """Does it have a name for the last column in use? The first, an index, may go without."""
    used = Counter(len(_without_empty_end(other.cells)) for other in below)
    width = max(used, key=lambda count: (used[count], -count), default=0)
    return len(_without_empty_end(row.cells)) >= width


def _has_number(row: _SampledRow) -> bool:
    return any(map(_NUMBER.fullmatch, row.cells))


def _heads_numbers(row: _SampledRow, below: list[_SampledRow]) -> bool:
    for column, name in enumerate(row.cells):
        values = [other.cells[column] for other in below if any(other.cells[column : column + 1])]
        if name and values and all(map(_NUMBER.fullmatch, values)):
            return True
    return False


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((index + 1 for index, cell in enumerate(cells) if cell), default=0)]


def _names(header: _SampledRow, file: str) -> list[str]:
    names = _without_empty_end(header.cells)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ReadError(
            f"The header has {repeated[0]!r} twice, so one of those columns would be lost.\n"
            f"Name them yourself: columns=[...], skip_rows={header.next_line}.",
            file=file,
            line=header.first_line + 1,
        )
    return names


def _is_padded(rows: list[str], delimiter: str) -> bool:
    """Does every row, the header too, have a space after each delimiter, or at its end?"""
    bare = [re.sub(r'"[^"]*"', "_", row).rstrip("\r\n") for row in rows]
    if delimiter == " " or not bare:
        return False
    unpadded = re.compile(re.escape(delimiter) + "[^ ]")
    after_delimiters = all(f"{delimiter} " in row and not unpadded.search(row) for row in bare)
    return after_delimiters or all(row.endswith(" ") for row in bare)
