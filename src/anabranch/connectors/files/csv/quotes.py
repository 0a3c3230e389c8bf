"""Tell whether a line of a CSV file starts inside a quoted field.

This follows Python's csv module: a quote opens a field only at the field's start, and is an
ordinary character elsewhere. So counting quotes is not enough.
"""

import re

from anabranch.base.sizes import KB
from anabranch.connectors.files.textfile import TextFile

FIRST_REACH = 64 * KB


class Quotes:
    def __init__(self, delimiter: str, skip_spaces: bool, quote: str | None) -> None:
        self._quote = quote or ""
        q = re.escape(quote or '"')
        stops = rf"{re.escape(delimiter)}\r\n"
        spaces = " *+" if skip_spaces else ""
        quoted_rest = rf"(?:[^{q}]++|{q}{q})*+{q}[^{stops}]*+"
        field = rf"{spaces}(?:{q}{quoted_rest}|(?!{q})[^{stops}]*+)"
        more = rf"(?:[{stops}]{field})*+"
        self._closed = {False: re.compile(field + more), True: re.compile(quoted_rest + more)}

    def may_be_in(self, data: bytes) -> bool:
        return bool(self._quote) and self._quote.encode() in data

    def inside_after(self, lines: str, inside: bool) -> bool:
        """Are we inside quotes after these whole lines, given whether we were before them?"""
        if not self._quote or self._quote not in lines:
            return inside
        return not self._closed[inside].fullmatch(lines)

    def inside_at(self, file: TextFile, offset: int, first_row: int) -> bool:
        """Are we inside quotes at the line that starts at `offset`?

        Reads a stretch before it under both assumptions. Almost any quoted field makes them
        agree; so does a stretch longer than a row may be. Failing that, it looks further back.
        """
        if not self._quote:
            return False
        reach = FIRST_REACH
        while offset - reach > first_row:
            start = file.first_line_in(offset - reach, offset)
            if start is not None:
                outcomes = self._follow(file, start, offset, {False, True})
                if len(outcomes) < 2:
                    return outcomes == {True}
            reach = min(reach * 16, max(reach * 2, file.max_line + 128 * KB))
        return self._follow(file, first_row, offset, {False}) == {True}

    def _follow(self, file: TextFile, start: int, stop: int, states: set[bool]) -> set[bool]:
        # For each state still possible: for how many bytes one field has certainly been open.
        open_for = dict.fromkeys(states, 0)
        for data in file.raw_lines(start, stop):
            text = data.decode(file.opening.encoding, "replace") if self.may_be_in(data) else ""
            closes = self._quote in text.replace(2 * self._quote, "")
            following: dict[bool, int] = {}
            for state, length in open_for.items():
                after = self.inside_after(text, state)
                length = length + len(data) if state and not closes else 0
                if length <= file.max_line:  # beyond it, that field's own range refuses the file
                    following[after] = min(length, following.get(after, length))
            open_for = following
        return set(open_for)
