"""Find a CSV file's header among its first rows, and name the columns.

The first row is the header, unless it cannot be and a later one clearly is. Lines that could be
rows of a table are never skipped: where two rows could be the header, the error names both.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from anabranch.base.errors import ReadError

DELIMITERS = ",;\t|"
"""Those that a reader finds by itself."""
DELIMITER_HINT = re.compile(r'"?sep=([\W_])"?[,;]*\s*', re.IGNORECASE)
"""Excel takes such a first line for the name of the delimiter."""

_MOST_TITLE_ROWS = 20
_WORDS = re.compile(r"[\w ,()%-]+")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[\d.,:/T -]*([eE][-+]?\d+)?")


class SampledRow(NamedTuple):
    cells: list[str]
    """Without the spaces around them."""
    text: str
    first_line: int
    next_line: int
    after_blank: bool


def header_line(names: Iterable[str], delimiter: str) -> str:
    """Write a header, with quotes around each name that could mislead a reader's guesses."""
    misleading = re.compile(rf'[{re.escape(DELIMITERS + delimiter)}"\r\n]|^[\s\ufeff]|\s$|^$')
    quoted = (
        '"' + name.replace('"', '""') + '"' if misleading.search(name) else name for name in names
    )
    return delimiter.join(quoted)


def header_index(rows: list[SampledRow], file: str, may_be_one_column: bool) -> int:
    """Give the header's place among the rows, none of which is blank."""
    first = rows[0]
    first_fits = _names_every_column(first, rows[1:])
    full = [
        index
        for index, row in enumerate(rows[1:_MOST_TITLE_ROWS], 1)
        if _names_every_column(row, rows[index + 1 :])
    ]
    for index in full:
        above, row, below = rows[:index], rows[index], rows[index + 1 :]
        if not below or _has_number(row):
            continue
        typed = _heads_numbers(row, below)
        if first_fits:
            dated_title = index == 1 and _has_number(first) and ", " in first.text
            is_header, in_doubt = False, typed and (row.after_blank or dated_title)
        elif all(map(_is_title, above)):
            set_apart = row.after_blank and (not may_be_one_column or _is_prose(first, row, below))
            is_header, in_doubt = typed or set_apart or are_comments(above), True
        else:
            labelled = _has_number(first) or first.cells[0].endswith(":")
            wide = [rows[other] for other in full if other < index]
            has_table = _is_table(above) or len(wide) > 1 or any(r.after_blank for r in wide)
            is_header = row.after_blank and (typed or labelled) and not has_table
            in_doubt = row.after_blank or (typed and index == 1)
        if is_header:
            return index
        if in_doubt:
            raise _two_headers(first, row, file)
    # A spreadsheet pads a title with empty cells, so it can pass for a header with blank names.
    if full and not first_fits:
        row = rows[full[0]]
        like_a_title = row.after_blank or _is_title(first) or _has_number(first)
        if like_a_title and len(row.cells) == len(first.cells):
            raise _two_headers(first, row, file)
    for row in rows[1:_MOST_TITLE_ROWS]:
        if row.after_blank and used_width(first) < used_width(row) <= len(first.cells):
            raise _two_headers(first, row, file)
    if all(map(_NUMBER.fullmatch, first.cells)) and len(set(first.cells)) < len(first.cells):
        raise ReadError(
            "This line holds only numbers, some of them twice, so it does not look like a header.\n"
            "Pass columns=[...] if the file has none, or skip_rows=0 if this is it.",
            file=file,
            line=first.first_line + 1,
        )
    return 0


def could_be_data(above: list[SampledRow]) -> bool:
    """Is there more above the header than one title, or comments?"""
    return bool(above) and not (are_comments(above) or (len(above) == 1 and _is_title(above[0])))


def are_comments(rows: list[SampledRow]) -> bool:
    return all(row.cells[0].startswith("# ") for row in rows)


def has_column_of_numbers(rows: list[SampledRow]) -> bool:
    width = max((len(row.cells) for row in rows), default=0)
    return any(_all_numbers(rows, column) for column in range(width))


def distinct_names(names: list[str]) -> list[str]:
    """Give a name's second use the ending _2, and so on. A blank name is one like any other."""
    taken, distinct = set(names), dict[str, None]()
    for name in names:
        free, number = name, 1
        while free in distinct or (number > 1 and free in taken):
            number += 1
            free = f"{name}_{number}"
        distinct[free] = None
    return list(distinct)


def used_width(row: SampledRow) -> int:
    """Count the cells up to the last that is not empty."""
    return max((index + 1 for index, cell in enumerate(row.cells) if cell), default=0)


def _two_headers(first: SampledRow, other: SampledRow, file: str) -> ReadError:
    return ReadError(
        f"Either this line or line {first.first_line + 1} could be the header.\n"
        f"Pass skip_rows={other.first_line} if it is this one, or skip_rows=0 if not.",
        file=file,
        line=other.first_line + 1,
    )


def _names_every_column(row: SampledRow, below: list[SampledRow]) -> bool:
    """Does it have a name for the last column in use? Others, such as an index, may go without."""
    used = Counter(map(used_width, below))
    return used_width(row) >= max(used, key=lambda count: (used[count], -count), default=0)


def _is_title(row: SampledRow) -> bool:
    return sum(map(bool, row.cells)) == 1


def _is_prose(title: SampledRow, header: SampledRow, below: list[SampledRow]) -> bool:
    """Is it a title of several words, over plain names that are not among the values?"""
    values = {cell for row in below for cell in row.cells}
    names = list(filter(None, header.cells))
    return " " in title.cells[0] and values.isdisjoint(names) and all(map(_WORDS.fullmatch, names))


def _is_table(rows: list[SampledRow]) -> bool:
    """As opposed to details about the file, such as `Account,123`."""
    widths = set(map(used_width, rows))
    if len(rows) < 2 or len(widths) > 1:
        return False
    return widths != {2} or (not _has_number(rows[0]) and _heads_numbers(rows[0], rows[1:]))


def _has_number(row: SampledRow) -> bool:
    return any(map(_NUMBER.fullmatch, row.cells))


def _heads_numbers(row: SampledRow, below: list[SampledRow]) -> bool:
    return any(name and _all_numbers(below, column) for column, name in enumerate(row.cells))


def _all_numbers(rows: list[SampledRow], column: int) -> bool:
    values = [row.cells[column] for row in rows if any(row.cells[column : column + 1])]
    return bool(values) and all(map(_NUMBER.fullmatch, values))
