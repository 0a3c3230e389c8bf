"""Find a CSV file's delimiter, columns and padding from its first lines.

A guess is made only on good evidence. Without it the first row is the header, and rows that do
not fit it are errors that name the option to set.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.connectors.files.csv.header import (
    DELIMITER_HINT,
    DELIMITERS,
    SampledRow,
    are_comments,
    could_be_data,
    distinct_names,
    has_column_of_numbers,
    header_index,
    header_line,
    used_width,
)

_LIST_SEPARATORS = ";|"
"""Delimiters that people also put between the items of one value."""


@dataclass(frozen=True)
class Options:
    delimiter: str | None
    columns: list[str] | None
    skip_rows: int | None
    skip_spaces: bool | None
    quote: str | None = '"'


@dataclass(frozen=True)
class CsvLayout:
    delimiter: str
    skip_spaces: bool
    names: list[str]
    width: int
    """The fields in a row, counting empty ones at its end that have no name."""
    lines_above: int
    """The lines before the first row of data."""
    quote: str | None = '"'
    spare_names: tuple[str, ...] = ()
    """For the header's blank names after `names`, in case a later row has a value there."""
    skipped_details: int = 0
    """The lines above the header, if they were skipped on a guess that is worth a warning."""


def quoting(quote: str | None) -> dict[str, Any]:
    """Give the csv module's arguments for this quote character, or for none."""
    return {"quotechar": quote} if quote else {"quoting": csv.QUOTE_NONE}


def find_layout(lines: list[str], options: Options, file: str) -> CsvLayout:
    """`lines` are the file's first lines after `skip_rows`, with their line ends."""
    skipped, given, quote = options.skip_rows or 0, options.delimiter, options.quote
    if lines and (hint := DELIMITER_HINT.fullmatch(lines[0])) and hint[1] not in f"{quote}\r\n":
        given, lines, skipped = given or hint[1], lines[1:], skipped + 1
    delimiter = given or _choose_delimiter(lines, options, file)
    rows = _rows(lines, delimiter, quote, skipped)
    if options.columns or not rows:
        names, body = options.columns or [], [row for row in rows if any(row.cells)]
        width = _width(body, len(names), len(names))
        spaces = _skips_spaces(body, delimiter, options)
        return CsvLayout(delimiter, spaces, names, width, skipped, quote)
    start, ours = 0, _is_as_our_sink_writes(rows, delimiter)
    one_column = not given and delimiter in _LIST_SEPARATORS and len(rows[0].cells) == 1
    if not ours:
        rows = _without_empty_rows(rows)
        if options.skip_rows is None:
            start = header_index(rows, file, one_column)
    header, body = rows[start], rows[start + 1 :]
    names = distinct_names(header.cells)
    fitting = [row for row in rows[start:] if len(row.cells) == len(names)]
    in_use = len(names) if ours else max(map(used_width, fitting))
    unsure = could_be_data(rows[:start]) or (one_column and not has_column_of_numbers(body))
    return CsvLayout(
        delimiter,
        _skips_spaces(rows[start:], delimiter, options),
        names[:in_use],
        _width(body or [header], in_use, len(names)),
        header.next_line,
        quote,
        tuple(names[in_use:]),
        header.first_line if start and unsure else 0,
    )


def _rows(lines: list[str], delimiter: str, quote: str | None, skipped: int) -> list[SampledRow]:
    """Leave out the lines that hold only delimiters and spaces."""
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=delimiter != " ", **quoting(quote)
    )
    rows, line, blank = [], 0, False
    for raw in reader:
        text = "".join(lines[line : reader.line_num]).rstrip("\r\n")
        after_blank, blank = blank, not text.replace(delimiter, "").strip()
        if not blank:
            cells = [cell.strip() for cell in raw]
            span = skipped + line, skipped + reader.line_num
            rows.append(SampledRow(cells, text, *span, after_blank))
        line = reader.line_num
    return rows


def _without_empty_rows(rows: list[SampledRow]) -> list[SampledRow]:
    """A program that quotes every cell writes a blank line as `"",""`."""
    kept = [
        row._replace(after_blank=row.after_blank or (index > 0 and not any(rows[index - 1].cells)))
        for index, row in enumerate(rows)
        if any(row.cells)
    ]
    return kept or rows


def _is_as_our_sink_writes(rows: list[SampledRow], delimiter: str) -> bool:
    """Such a file needs no guess at its header. The last row of the sample may be cut short."""
    names = next(csv.reader([rows[0].text], delimiter=delimiter))
    return (
        rows[0].text == header_line(names, delimiter)
        and len(set(names)) == len(names)
        and all(len(row.cells) == len(names) for row in rows[:-1])
        and len(rows[-1].cells) <= len(names)
        and not any(row.after_blank for row in rows)
    )


def _commonest(widths: Iterable[int]) -> int:
    """In a tie, the one met first."""
    return next((width for width, _ in Counter(widths).most_common(1)), 0)


def _width(body: list[SampledRow], named: int, otherwise: int) -> int:
    """Rows may all end in a delimiter, though the header does not."""
    usual = _commonest(len(row.cells) for row in body)
    return usual if usual >= named and all(used_width(row) <= named for row in body) else otherwise


def _unquoted(text: str, delimiters: str, quote: str | None) -> str:
    """Put one quote in place of each quoted field."""
    if not quote:
        return text
    mark, before = re.escape(quote), rf"(?<![^{re.escape(delimiters)}\r\n])"
    quoted_field = rf"{before}( *+){mark}(?:[^{mark}]++|{mark}{mark})*+{mark}?"
    return re.sub(quoted_field, lambda found: found[1] + quote, text)


def _choose_delimiter(lines: list[str], options: Options, file: str) -> str:
    """Choose the one that gives the most rows the width of the first."""
    bare = re.split(r"[\r\n]+", _unquoted("".join(lines), DELIMITERS, options.quote))
    scores = {}
    for delimiter in DELIMITERS:
        widths = [row.count(delimiter) + 1 for row in bare if row.replace(delimiter, "").strip()]
        first = len(options.columns) if options.columns else next(iter(widths), 0)
        width, count = max(
            ((w, n) for w, n in Counter(widths).items() if w > 1),
            key=lambda pair: (pair[1], pair[0] == first),
            default=(0, 0),
        )
        if count and (first > 1 or (count > 1 and not options.columns)):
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
    return "," if not best or _is_one_column(lines, best[0], options) else best[0]


def _is_one_column(lines: list[str], delimiter: str, options: Options) -> bool:
    """Is the delimiter only a part of some values, under a header of one name?"""
    rows = _without_empty_rows(_rows(lines, delimiter, options.quote, 0))
    start = next((index for index, row in enumerate(rows) if len(row.cells) > 1), None)
    if options.columns or start == 0:
        return False
    if start is None or _commonest(len(row.cells) for row in reversed(rows)) == 1:
        return True
    if delimiter not in _LIST_SEPARATORS:
        return False
    wide = [row for row in rows[start + 1 :] if len(row.cells) > 1]
    is_table = rows[start].after_blank or are_comments(rows[:start]) or has_column_of_numbers(wide)
    return options.skip_rows == 0 or not is_table


def _skips_spaces(rows: list[SampledRow], delimiter: str, options: Options) -> bool:
    """Does every row, the header too, have a space after each delimiter, or at its end?"""
    if options.skip_spaces is not None:
        return options.skip_spaces
    if delimiter == " " or not rows:
        return False
    bare = [_unquoted(row.text, delimiter, options.quote) for row in rows]
    unpadded = re.compile(f"{re.escape(delimiter)}[^ {re.escape(options.quote or '')}]")
    after_delimiters = f"{delimiter} " in bare[0] and not any(map(unpadded.search, bare))
    return after_delimiters or all(row.endswith(" ") for row in bare)
