"""Layout detection for delimited text: delimiter, number format, header, titles and quoting."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sage_svm.io.schema import MISSING_TOKENS, ReadOptions

if TYPE_CHECKING:
    import pandas as pd

WHITESPACE = r"\s+"
_DELIMITERS = ("\t", ";", ",", "|", WHITESPACE)
_COMMENT = re.compile(r"^#+(\s|$)|^#(?=[a-z])")  # but not a spreadsheet's #DIV/0!
_CURRENCY = "[$\u20ac\u00a3\u00a5\u20b9]"
_SPACING = "[ \u00a0\u202f'\u2019]"  # these can only be thousands separators
_AFFIXES = rf"^([+-]?){_CURRENCY}\s*|\s*{_CURRENCY}$"
_NUMBER = re.compile(
    rf"[+\-\u2212]?({_CURRENCY}\s*-?)?(\d+([.,]\d*|{_SPACING}\d{{3}})*|[.,]\d+)"
    rf"([eE][+\-\u2212]?\d+|\s*%|\s*{_CURRENCY})?|(?i:true|false)"
)
_OTHER_SEPARATOR = {",": ".", ".": ","}
_QUOTE_SAMPLE_ROWS = 2_000


def is_number(cell: str) -> bool:
    """Return whether ``cell`` is a number in any supported format, or a boolean."""
    return _NUMBER.fullmatch(cell) is not None


def has_tiny_exponent(text: str, start: int = 0) -> bool:
    """Return whether ``text`` may contain a number such as 1e-400, which underflows to 0."""
    offsets = {letter: text.find(letter, start) for letter in "eE"}  # far faster than a regex
    return any(
        re.compile(letter + r"[-\u2212]\d{3}").search(text, offset)
        for letter, offset in offsets.items()
        if offset >= 0
    )


def _make_thousands_pattern(separator: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}(?:{separator}\d{{3}})+"


def _infer_decimal_separator(cell: str) -> str | None:
    """Return the decimal separator that a number implies, or ``None`` if it is ambiguous."""
    digits = re.sub(r"[^\d.,eE]", "", cell)
    separators = re.findall("[.,]", digits)
    if not separators:
        return None
    if not re.fullmatch(_make_thousands_pattern(f"[{separators[0]}]"), digits):
        return str(separators[-1])
    return _OTHER_SEPARATOR[separators[0]] if len(separators) > 1 else None


@dataclass(frozen=True)
class LocaleNumberFormat:
    """
    With ``has_thousands``, the separator in 1,234 or 1.234 groups digits unless it is ``decimal``.

    ``observed_decimal`` is the decimal separator, or ``None`` if all numbers are integers.
    """

    observed_decimal: str | None = None
    has_thousands: bool = False

    @property
    def decimal(self) -> str:
        """The decimal separator to parse with."""
        return self.observed_decimal or "."

    @classmethod
    def from_rows(
        cls, rows: Mapping[int, Sequence[str]], delimiter: str, options: ReadOptions
    ) -> LocaleNumberFormat:
        """Infer the format of ``rows``, keyed by line index. The training file's breaks ties."""
        if options.decimal:
            return cls(options.decimal, True)
        cells = [(k, c) for k, row in rows.items() for c in row if "," in c or "." in c]
        comma_cells = [(k, cell) for k, cell in cells if "," in cell and is_number(cell)]
        separators = {_infer_decimal_separator(cell) for _, cell in comma_cells} - {None}
        if not separators:
            cells = [(k, cell) for k, cell in cells if is_number(cell)]
            separators = {_infer_decimal_separator(cell) for _, cell in cells} - {None}
        if separators and comma_cells:
            return cls("." if separators == {"."} else ",", True)
        if separators or not cells:
            return cls("." if separators else None)
        # Every number with a separator is like 1,234 or 1.234. Semicolons suggest decimal commas.
        training_decimal = options.training_schema and options.training_schema.decimal
        suggests_comma = bool(comma_cells) and delimiter == ";"
        if training_decimal == "," and delimiter == ";":
            return cls(",", True)
        if training_decimal is None and suggests_comma:
            return cls(",")
        if training_decimal == "." and not suggests_comma:
            return cls(".", True)
        if training_decimal is None and not comma_cells and delimiter != ";":
            return cls(".")
        line, cell = (comma_cells or cells)[0]
        raise ValueError(
            f"line {line + 1} has {cell!r}, whose {'comma' if comma_cells else 'point'} could mark "
            "decimals or thousands; pass decimal=',' or decimal='.'"
        )

    def normalize_numbers(self, column: pd.Series) -> pd.Series:
        """Rewrite the numbers in a column of strings in the syntax of Python's ``float``."""
        column = column.str.strip().str.replace("\N{MINUS SIGN}", "-")
        column = column.str.replace(_AFFIXES, r"\1", regex=True)
        column = column.str.replace(r"(?<=[\d.,])\s*%$", "e-2", regex=True)
        fraction = rf"[{self.decimal}]\d*"
        for separator in (_SPACING, f"[{_OTHER_SEPARATOR[self.decimal]}]"):
            quantifier = "?" if self.has_thousands or separator == _SPACING else ""
            pattern = rf"{_make_thousands_pattern(separator)}(?:{fraction}){quantifier}(?:e-2)?"
            is_grouped = column.str.fullmatch(pattern).fillna(False).astype(bool)
            ungrouped = column[is_grouped].str.replace(separator, "", regex=True)
            column = column.mask(is_grouped, ungrouped)
        if self.decimal == ",":  # invalidate any point, so that a cell such as 2.5 is rejected
            column = column.str.replace(".", "?").str.replace(",", ".")
        return column


@dataclass(frozen=True)
class TextLayout:
    """``start`` is the first data line, from 0. ``title_lines`` and ``units_line`` are from 1."""

    delimiter: str
    number_format: LocaleNumberFormat
    start: int
    names: list[str] | None
    title_lines: list[int]
    units_line: int | None
    quote: str = '"'


def infer_layout(lines: list[str], options: ReadOptions) -> TextLayout:
    """Infer the layout from the first ``lines`` of a file, and from any training schema."""
    header, training_schema = options.header, options.training_schema
    nonblank_lines = [line for line in lines if line.strip(' \t,;|"')]
    if not nonblank_lines:
        raise ValueError("the file has no rows")
    sample = _LineSample(lines, _infer_delimiter(nonblank_lines))
    rows, start, header_index = sample.rows, sample.find_first_data_line(), sample.find_header()
    if header is None and training_schema and training_schema.names:
        expected = {name.casefold() for name in training_schema.names}
        matches = (k for k, row in rows.items() if expected <= {*map(str.casefold, row)})
        header_index = next(matches, header_index)
    if header is False and header_index is not None:
        start, header_index = header_index, None
    elif header_index is None and header:
        header_index = start
    elif header_index is None and header is None and len(rows[start]) == sample.width:
        below = [row for k, row in rows.items() if k > start]
        if sample.number_count:
            _reject_ambiguous_header(rows[start], below, start)
        elif sample.width > 1 and (not below or _is_text_header(rows[start], below, start)):
            header_index = start
    units_index = None
    if header_index is not None:
        later = [k for k in rows if k > header_index and k not in sample.comments]
        start, following, *_ = *later, len(lines), len(lines)
        if start in sample.preamble and _is_units_row(rows[start], rows[sample.first_typical]):
            units_index, start = start, following
    body = {k: row for k, row in rows.items() if k >= start}
    if not body:
        raise ValueError("the file has no rows below its header")
    if len(rows[start]) != sample.width:
        cause = '; it has an unmatched "' if lines[start].count('"') % 2 else ""
        raise ValueError(
            f"line {start + 1} has {len(rows[start])} cells, but most rows have "
            f"{sample.width}{cause}"
        )
    names = None
    if header_index is not None:
        names = _complete_header(rows[header_index], list(body.values()), sample.width)
    title_lines = [k + 1 for k in rows if k < start and k not in (header_index, units_index)]
    number_format = LocaleNumberFormat.from_rows(body, sample.delimiter, options)
    units_line = units_index and units_index + 1
    return TextLayout(sample.delimiter, number_format, start, names, title_lines, units_line)


class _LineSample:
    """
    The first nonblank ``rows`` of a file, keyed by line index, and the shape of a typical data row.

    A typical row has ``width`` cells, ``number_count`` numbers and ``nonempty_count`` nonempty
    cells. ``preamble`` has the rows above the first such row, which is at ``first_typical``.
    """

    def __init__(self, lines: list[str], delimiter: str) -> None:
        self.delimiter = delimiter
        self.comments = {k for k, line in enumerate(lines) if _COMMENT.match(line)}
        self.comments -= _find_rows_among_comments(lines, self.comments, delimiter)
        texts = (_COMMENT.sub("", t) if k in self.comments else t for k, t in enumerate(lines))
        rows = (_split_line(text, delimiter) for text in texts)
        self.rows = {k: row for k, row in enumerate(rows) if any(row)}
        self.width = _infer_width(list(self.rows.values()))
        full_rows = {
            k: r for k, r in self.rows.items() if len(r) == self.width and k not in self.comments
        }
        counts = [count for count in map(_count_numbers, full_rows.values()) if count]
        self.number_count = _find_mode(counts) if _has_numbers(list(self.rows.values())) else 0
        self.nonempty_count = _find_mode(
            _count_nonempty(r) for r in full_rows.values() if _count_numbers(r) == self.number_count
        )
        min_nonempty = 0 if self.number_count else self.nonempty_count - 1
        typical = [
            k
            for k, row in full_rows.items()
            if _count_numbers(row) >= self.number_count and _count_nonempty(row) >= min_nonempty
        ]
        if not typical:
            raise ValueError("the file has no rows of data")
        self.first_typical = typical[0]
        self.preamble = {k: row for k, row in self.rows.items() if k < self.first_typical}

    def find_header(self) -> int | None:
        """Return the index of the fullest preamble line that could name the columns."""
        # A header may lack one name, but only over a column of row numbers or row names.
        first_cells = [row[0] for k, row in self.rows.items() if k not in self.preamble]
        are_unique = len(set(first_cells)) == len(first_cells)
        has_index = are_unique and not any("." in cell for cell in first_cells)
        expected = self.nonempty_count
        min_nonempty = max(expected - 1 if has_index else expected, min(expected, 2))
        candidates = [
            k
            for k, row in self.preamble.items()
            if not _count_numbers(row) and not any(row[self.width :])
            if _count_nonempty(row) >= min_nonempty or (len(row) == self.width > 1 and all(row[1:]))
            if not any(c.lower() in MISSING_TOKENS for c in row if c not in ("", "Na"))  # sodium
        ]
        # A whitespace-separated line may be a title, so the last candidate wins a tie. With any
        # other delimiter, a second such line is an error.
        if self.delimiter == WHITESPACE or self.comments:
            candidates.reverse()
        return max(candidates, key=lambda k: _count_nonempty(self.rows[k]), default=None)

    def find_first_data_line(self) -> int:
        """Return the index of the first data line, even a malformed one, if there is no header."""
        for k, row in self.preamble.items():
            value_count = _count_numbers(row) + sum(c.lower() in MISSING_TOKENS for c in row if c)
            nonempty_count = _count_nonempty(row)
            is_filled = nonempty_count >= self.nonempty_count - 1
            resembles_data = len(row) == self.width or 2 * value_count >= nonempty_count
            if k not in self.comments and value_count and is_filled and resembles_data:
                return k
        return self.first_typical


def _split_line(line: str, delimiter: str) -> list[str]:
    if delimiter == WHITESPACE:
        line, delimiter = " ".join(line.split()), " "
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    return [cell.strip() for cell in cells]


def _count_numbers(row: list[str]) -> int:
    return sum(map(is_number, row))


def _count_nonempty(row: list[str]) -> int:
    return sum(map(bool, row))


def _find_mode(values: Iterable[int]) -> int:
    """Return the most frequent value, the largest on a tie, or 0 if there is none."""
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value), default=0)


def _has_numbers(rows: list[list[str]]) -> bool:
    """Return whether a quarter of ``rows`` have numbers; an all-text table's titles may too."""
    multi_cell_rows = [row for row in rows if len(row) > 1] or rows
    return 4 * sum(_count_numbers(row) > 0 for row in multi_cell_rows) >= len(multi_cell_rows)


def _infer_width(rows: list[list[str]]) -> int:
    """Return the most frequent cell count, among the rows with numbers if the table has numbers."""
    return _find_mode(map(len, filter(_count_numbers, rows) if _has_numbers(rows) else rows))


def _infer_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits ``lines`` into the most numeric cells."""

    def score_numbers(delimiter: str) -> float:
        rows = [_split_line(line, delimiter) for line in lines[-25:]]
        width = _infer_width(rows)
        count = sum(_count_numbers(row) for row in rows if len(row) == width > 1)
        return count / 2 if delimiter == WHITESPACE else count  # labels may contain spaces

    def score_regularity(delimiter: str) -> int:
        widths = [len(_split_line(line, delimiter)) for line in lines[-25:]]
        return widths.count(_find_mode(widths)) if _find_mode(widths) > 1 else 0

    best, regular = max(_DELIMITERS, key=score_numbers), max(_DELIMITERS[:-1], key=score_regularity)
    if best == WHITESPACE and score_regularity(regular) > score_regularity(best):
        return regular  # the numbers are inside text cells
    if score_numbers(best):
        return best
    return regular if score_regularity(regular) else max(",", WHITESPACE, key=score_regularity)


def _reject_ambiguous_header(first: list[str], below: list[list[str]], line_index: int) -> None:
    """Raise ``ValueError`` if the row ``first`` contains numbers but may still be a header."""
    for j, cell in enumerate(first):
        column = [row[j] for row in below if j < len(row)]
        if is_number(cell) or cell.lower() in MISSING_TOKENS or cell in column or not column:
            continue
        if all(map(is_number, column)) or (len(column) > 10 and len(set(column)) * 5 < len(column)):
            raise ValueError(
                f"line {line_index + 1}, column {j} (from 0) has {cell!r}, unlike the rows below. "
                "If the line holds the columns' names, pass header=True; otherwise header=False"
            )
    is_range = len(first) > 2 and first[:-1] == [str(j) for j in range(len(first) - 1)]
    has_decimals = any("." in cell or "," in cell for row in below for cell in row[:-1])
    if is_range and len(below) > 10 and has_decimals:
        raise ValueError(
            f"line {line_index + 1} may be column numbers or data; pass header=True or header=False"
        )


def _is_text_header(first: list[str], below: list[list[str]], line_index: int) -> bool:
    """Return whether ``first`` heads an all-text table: categories recur in a column, names not."""
    columns = [[row[j] for row in below if j < len(row)] for j in range(len(first))]
    recurs = [cell in column for cell, column in zip(first, columns, strict=True) if cell]
    repeating_count = sum(len(set(column)) < len(column) for column in columns)
    if any(recurs) and 2 * sum(recurs) >= repeating_count:
        return False
    if repeating_count and not any(recurs):
        return True
    raise ValueError(
        f"line {line_index + 1} may be names or data; pass header=True or header=False"
    )


def _is_units_row(row: list[str], data_row: list[str]) -> bool:
    """Return whether ``row`` has no numbers, and has text where ``data_row`` has a number."""
    cells = [cell for cell, below in zip(row, data_row, strict=False) if is_number(below)]
    return not _count_numbers(row) and any(cell.lower() not in MISSING_TOKENS for cell in cells)


def _find_rows_among_comments(lines: list[str], comments: set[int], delimiter: str) -> set[int]:
    """Return the ``comments`` that have the shape of a data row, e.g. with a hashtag first."""
    rows = {k: row for k, line in enumerate(lines) if any(row := _split_line(line, delimiter))}
    width = _infer_width(list(rows.values()))
    full_rows = {k: row for k, row in rows.items() if len(row) == width > 1}
    others = {k: row for k, row in full_rows.items() if k not in comments}
    typical = [row for row in others.values() if _count_numbers(row)] or list(full_rows.values())
    number_count = _find_mode(map(_count_numbers, typical))
    first_cells = Counter(row[0] for row in full_rows.values())

    def is_row(k: int) -> bool:
        row = full_rows[k]
        if row[0] == "#" or is_number(_COMMENT.sub("", row[0])):  # a comment, or a disabled row
            return False
        if first_cells[row[0]] > 1:
            return True
        if number_count:
            return _count_numbers(row) >= max(number_count - 1, 1)  # one cell may be missing
        # In an all-text table, a row follows another or shares a cell with one; a header does not.
        return any(j < k or any(map(str.__eq__, row, other)) for j, other in others.items())

    return set(filter(is_row, comments & full_rows.keys()))


def _complete_header(header: list[str], body: list[list[str]], width: int) -> list[str]:
    """Return the column names, adding the empty name that R omits over row names or numbers."""
    if not any(any(row[len(header) : width]) for row in body):
        return header
    index = [row[0] for row in body]
    has_row_names = len(set(index)) == len(index) and not any(map(is_number, index))
    has_row_numbers = all(map(str.isdecimal, index)) and sorted({*index}, key=int) == index
    if len(header) == width - 1 and (has_row_names or has_row_numbers):
        return ["", *header]
    raise ValueError(f"the header has {len(header)} names, but the rows have {width} cells")


def check_quotes(text: str, delimiter: str, start: int) -> None:
    """
    Raise ``ValueError`` for a quoted cell that is unclosed, or whose lines each parse as a row.

    ``start`` is the index of the first data line. An intended line break in a cell is accepted.
    """
    lines = re.split(r"\r\n|\r|\n", text)
    if delimiter == WHITESPACE:
        lines, delimiter = [" ".join(line.split()) for line in lines], " "
    spans = list(_find_quoted_spans(lines, delimiter, start))
    spanned = {index for span in spans for index in span}
    others = (line for index, line in enumerate(lines) if index >= start and index not in spanned)
    sample = itertools.islice(filter(None, others), _QUOTE_SAMPLE_ROWS)
    rows = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
    columns = [_ColumnProfile(cells) for cells in itertools.zip_longest(*rows, fillvalue="")]
    for span in spans:
        is_closed = span[-1] < len(lines)
        joined = [line.split(delimiter) for line in lines[span[0] : span.stop] if line]
        if not is_closed or _are_rows(joined, columns, delimiter):
            end = f"continues to line {span.stop}" if is_closed else "is never closed"
            raise ValueError(
                f'line {span[0] + 1} has a cell that starts with " and {end}, which would join '
                'several rows. Remove that ", or put the cell in quotes and write it as ""'
            )


def _find_quoted_spans(lines: Sequence[str], delimiter: str, start: int) -> Iterator[range]:
    """Yield the line indices of each multiline record. An unclosed one includes ``len(lines)``."""
    first = start
    while first < len(lines):
        last = first
        if _has_open_quote(lines[first], delimiter):
            closing = (k for k in range(first + 1, len(lines)) if lines[k].count('"') % 2)
            last = next(closing, len(lines))
            yield range(first, last + 1)
        first = last + 1


def _has_open_quote(line: str, delimiter: str) -> bool:
    if '"' not in line:
        return False
    try:
        cells = next(csv.reader([line + "\n"], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return False
    return cells[-1].endswith("\n")


class _ColumnProfile:
    """The values and the type of one column, in the single-line records."""

    def __init__(self, cells: Sequence[str]) -> None:
        self._distinct = set(map(str.strip, cells))
        self._is_numeric = all(map(is_number, filter(None, self._distinct)))
        self.is_free_text = not self._is_numeric and 2 * len(self._distinct) > len(cells) + 4

    def is_plausible(self, cell: str) -> bool:
        return cell in self._distinct or (self._is_numeric and is_number(cell))


def _are_rows(
    lines: Sequence[Sequence[str]], columns: Sequence[_ColumnProfile], delimiter: str
) -> bool:
    """Return whether ``lines`` have the table's width, and most cells match their ``columns``."""
    if any(len(cells) != len(columns) for cells in lines):
        return False
    matches = [
        column.is_plausible(cell.strip())
        for cells in lines
        for cell, column in zip(cells, columns, strict=True)
        if '"' not in cell and not column.is_free_text
    ]
    return delimiter == "\t" or 2 * sum(matches) > len(matches)  # prose has commas, but no tabs
