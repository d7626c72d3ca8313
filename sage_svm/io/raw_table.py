"""A table before its columns have roles, and its parsers for delimited text, ARFF and arrays."""

from __future__ import annotations

import functools
import io
import itertools
import numbers
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import to_cell_array
from sage_svm.io.scalars import UNDERFLOW_MESSAGE, is_underflow, join_truncated
from sage_svm.io.schema import MISSING_TOKENS, CategoricalColumn, ReadOptions
from sage_svm.io.text_layout import (
    WHITESPACE,
    LocaleNumberFormat,
    TextLayout,
    check_quotes,
    has_tiny_exponent,
    infer_layout,
    is_number,
)
from sage_svm.utils.typing import Array

_MAX_ROUND_TRIP_LENGTH = 15  # every decimal of this length survives conversion to float64
_BOOLEAN_DIGITS = {"true": "1", "false": "0"}
_SAMPLE_LINES = 120
_QUOTED = r'(?<![^,;|\s])(?:"[^"]*")+(?![^,;|\s])'  # a cell, which may contain a line break
_LINE = re.compile(rf"(?:{_QUOTED}|[^\r\n])*(?:\r\n|\r|\n)|[^\r\n]+")
_ATTRIBUTE = re.compile(r"""(?im)^[ \t]*@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)\s*(\S)""")
_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|summe|gesamt)\W*")
_MEAN = re.compile(r"(?i)(mean|average)\W*")  # in a complete row, these may be categories


@dataclass(frozen=True, eq=False)
class RawTable:
    """
    The cells of a file. ``frame`` is indexed by line or row number, as ``index_name`` says, and its
    column keys are the column indices in the file.

    For a text file, ``read_strings`` and ``read_string_column`` parse it again without converting
    numbers, and ``normalize_numbers`` rewrites such strings in Python's syntax. ``units_line`` is
    the number of a line of units, ``nominal_columns`` are declared categorical by the file, and
    ``decimal`` is the decimal separator, if any number has one.
    """

    frame: pd.DataFrame
    names: list[str] | None = None
    index_name: str = "row"
    normalize_numbers: Callable[[pd.Series], pd.Series] = lambda column: column
    read_strings: Callable[[], pd.DataFrame] | None = None
    read_string_column: Callable[[int], pd.Series] | None = None
    notes: list[str] = field(default_factory=list)
    may_underflow: bool = False
    units_line: int | None = None
    nominal_columns: Sequence[int] = ()
    decimal: str | None = None
    _float_cache: dict[int, Array] = field(default_factory=dict, init=False)
    _categorical_cache: dict[int, CategoricalColumn] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.frame)

    @cached_property
    def columns(self) -> list[int]:
        """The indices of the columns that have a name or any cell."""
        return list(self.frame.columns)

    @cached_property
    def parsed_columns(self) -> set[int]:
        """The columns that pandas parsed as numbers and empty cells only."""
        return {j for j, dtype in self.frame.dtypes.items() if dtype.kind in "biuf"}

    def select_rows(self, mask: Array) -> RawTable:
        """Return the rows where ``mask`` is true."""
        return replace(self, frame=self.frame[mask])

    def get_name(self, column: int) -> str | None:
        """Return the name of ``column``, or ``None`` if the table has no header."""
        return self.names[column] if self.names else None

    def get_key(self, column: int) -> str | int:
        """Return the option value that selects ``column``: its name if unique, else its index."""
        name = self.get_name(column)
        is_unique = name and self.names and self.names.count(name) == 1
        return name if name and is_unique else self.columns.index(column)

    def find_column(self, key: object) -> int:
        """Return the column with the name or the index ``key``, which may be negative."""
        columns = self.columns
        if isinstance(key, numbers.Integral) and not isinstance(key, bool):
            if not -len(columns) <= int(key) < len(columns):
                raise ValueError(
                    f"there is no column {key}: they are numbered 0 to {len(columns) - 1}"
                )
            return int(columns[int(key)])
        if not self.names:
            raise ValueError(
                f"{key!r} is not a file, and the columns have no names; pass a column index"
            )
        if isinstance(key, str) and key not in self.names:
            matches = [name for name in self.names if name.casefold() == key.casefold()]
            key = matches[0] if len(matches) == 1 else key
        if not isinstance(key, str) or key not in self.names:
            available = self.format_columns(columns)
            raise ValueError(f"there is no column or file {key!r}; the columns are {available}")
        if self.names.count(key) > 1:
            raise ValueError(f"two columns are named {key!r}")
        return self.names.index(key)

    def format_column(self, column: int) -> str:
        """Return the name or the index of ``column``, for a message."""
        name = self.get_name(column)
        return repr(name) if name else f"{self.columns.index(column)} (from 0)"

    def format_columns(self, columns: Sequence[int]) -> str:
        """Return the names or the indices of the first 20 ``columns``, for a message."""
        if self.names:
            return join_truncated([*map(self.format_column, columns[:21])])
        return f"{join_truncated([*map(self.get_key, columns[:21])])} (from 0)"

    def _format_location(self, column: int, row: int | np.integer) -> str:
        return f"{self.index_name} {self.frame.index[row]}, column {self.format_column(column)}"

    def describe_first_cell(self, column: int, mask: Array) -> str:
        """Return the location and the content of the first cell where ``mask`` is true."""
        row = np.argmax(mask)
        cell = self.frame[column].iloc[row]
        content = "empty" if pd.isna(cell) or not str(cell).strip() else repr(str(cell).strip())
        return f"{self._format_location(column, row)} is {content}"

    def get_floats(self, column: int) -> Array:
        """Return ``column`` as floats, with NaN for each cell that is not a number."""
        if column in self.parsed_columns:
            return self.frame[column].to_numpy(float)
        if column not in self._float_cache:
            codes, distinct = pd.factorize(self.frame[column].to_numpy(object))
            text = self.normalize_numbers(pd.Series(distinct, dtype=object).astype(str))
            if {*map(str.lower, self.get_categorical(column).categories)} <= _BOOLEAN_DIGITS.keys():
                text = text.str.lower().replace(_BOOLEAN_DIGITS)
            is_numeric = pd.to_numeric(text, errors="coerce").notna()
            values = text.where(is_numeric, "nan").to_numpy(object).astype(float)
            self._float_cache[column] = np.append(values, np.nan)[codes]
        return self._float_cache[column]

    def get_raw_cells(self, column: int) -> Array:
        """Return the cells of ``column`` as they appear in the file."""
        if column in self.parsed_columns and self.read_strings:
            return self.read_strings()[column].loc[self.frame.index].to_numpy(object)
        return self.frame[column].to_numpy(object)

    def get_categorical(self, column: int, known: Collection[str] = ()) -> CategoricalColumn:
        """Return ``column`` as categories. A ``known`` category is never a missing-value token."""
        if known:
            return CategoricalColumn.from_cells(self.get_raw_cells(column), known)
        cache = self._categorical_cache
        if column not in cache:
            cache[column] = CategoricalColumn.from_cells(self.get_raw_cells(column))
        return cache[column]

    def find_missing_cells(self, column: int) -> Array:
        """Return the mask of the missing cells of ``column``."""
        if column in self.parsed_columns:
            return np.isnan(self.get_floats(column))
        return self.get_categorical(column).missing_mask

    def find_non_numeric_cells(self, column: int) -> Array:
        """Return the mask of the cells that are neither finite numbers nor missing."""
        return ~np.isfinite(self.get_floats(column)) & ~self.find_missing_cells(column)

    def is_text(self, column: int) -> bool:
        """Return whether ``column`` holds text, rather than numbers with a few invalid cells."""
        if column in self.parsed_columns:
            return False
        values, count = self.get_floats(column), np.count_nonzero(~self.find_missing_cells(column))
        finite = values[np.isfinite(values)]
        return bool(2 * len(finite) <= count and 10 * np.count_nonzero(finite % 1) < count)

    def to_real_array(self, columns: list[int]) -> RealArray:
        """Return ``columns`` as a matrix, with NaN for each cell that is not a number."""
        if self.parsed_columns.issuperset(columns):
            values = np.ascontiguousarray(self.frame[columns].to_numpy(float))
        else:
            values = np.column_stack([self.get_floats(column) for column in columns])
        if self.may_underflow:
            for j in np.flatnonzero((values == 0).any(axis=0)):
                cells = self.get_raw_cells(columns[j])
                underflows = (values[:, j] == 0) & [*map(is_underflow, cells)]
                if underflows.any():
                    row = np.argmax(underflows)
                    location, cell = self._format_location(columns[j], row), cells[row].strip()
                    raise ValueError(f"{location} is {cell!r}, which is {UNDERFLOW_MESSAGE}")
        if self.read_strings is None:
            return RealArray(values, self._get_array_source(columns, values))
        return RealArray(values, functools.partial(self._read_text_source, columns, values))

    def _get_array_source(self, columns: list[int], values: Array) -> Array | None:
        """Return the cells of an array in their own dtypes, or ``None`` if all are float64."""
        frame = self.frame[columns]
        if all(dtype == np.float64 for dtype in frame.dtypes):
            return None
        cells = to_cell_array(frame, "the array")
        return cells if cells.dtype != object else np.where(np.isnan(values), values, cells)

    def _read_text_source(self, columns: list[int], values: Array) -> Array | None:
        """Return ``values`` with the text of each cell that lost digits, or ``None``."""
        assert self.read_strings
        source, has_lost_digits = values.astype(object), False
        for j, column in enumerate(columns):
            text = self.read_strings()[column].loc[self.frame.index]
            rows = np.flatnonzero(text.str.len() > _MAX_ROUND_TRIP_LENGTH)
            long_cells = self.normalize_numbers(text.iloc[rows]) if len(rows) else ()
            for row, cell in zip(rows, long_cells, strict=True):
                if cell != repr(source[row, j]) and np.isfinite(values[row, j]):
                    source[row, j], has_lost_digits = cell, True
        return source if has_lost_digits else None

    def find_equal_numbers(self, column: int) -> list[list[str]]:
        """
        Return the groups of distinct strings in ``column`` that parse to one float, as 01 and 1.

        A leading plus sign is ignored, and so is a trailing .0 in a column of integers.
        """
        cells = self.frame[column]
        if column in self.parsed_columns:
            if self.read_string_column is None:
                return []
            cells = self.read_string_column(column).loc[self.frame.index]
        values, groups = self.get_floats(column), defaultdict[float, dict[str, str]](dict)
        is_finite = np.isfinite(values)
        ignored = r"^\+" if (values[is_finite] % 1).any() else r"^\+|[.,]0+$"
        for row in np.flatnonzero(is_finite & ~cells.duplicated().to_numpy()):
            text = str(cells.iloc[row]).strip()
            groups[values[row]].setdefault(re.sub(ignored, "", text).lower(), text)
        return [list(texts.values()) for texts in groups.values() if len(texts) > 1]

    def read_labels(self, column: int) -> Array | RealArray:
        """Return ``column`` as integers, real numbers or strings. No cell may be missing."""
        if (is_missing := self.find_missing_cells(column)).any():
            raise ValueError(f"{self.describe_first_cell(column, is_missing)}, not a label")
        if self.is_text(column):
            return self.get_categorical(column).to_array()
        if (is_invalid := self.find_non_numeric_cells(column)).any():
            cell = self.describe_first_cell(column, is_invalid)
            raise ValueError(f"{cell}, not a number like the other labels")
        matrix, values = self.to_real_array([column]), self.get_floats(column)
        if (values == np.round(values)).all() and np.abs(values).max() < 2**53:
            return values.astype(np.int64)
        return matrix.replace_values(values, lambda source: source[:, 0])


def wrap_array(array: Array) -> RawTable:
    """Return the table of a homogeneous or a structured array."""
    names = array.dtype.names and list(array.dtype.names)
    if array.ndim > 2 or array.dtype.kind == "c":
        raise ValueError(
            f"a table of real numbers is needed, not {array.dtype} of shape {array.shape}"
        )
    frame = pd.DataFrame(np.atleast_1d(array))
    return RawTable(frame.set_axis(range(frame.shape[1]), axis=1), names or None)


def parse_arff(text: str) -> RawTable:
    """
    Parse Weka's ARFF format: attribute declarations followed by comma-separated rows.

    SciPy's reader rejects strings, non-ASCII text, and quotes unless the first row has one.
    """
    text = re.sub(r"(?m)^[ \t]*%[^\r\n]*", "", text)
    data = re.search(r"(?im)^[ \t]*@data\s*[\r\n]", text)
    attributes = _ATTRIBUTE.findall(text, 0, data.start() if data else 0)
    if not (data and attributes) or text[data.end() :].lstrip()[:1] in ("", "{"):
        raise ValueError(
            "it must have @attribute lines, and then @data with rows that are not sparse"
        )
    names = [name[1:-1] if name[0] in "'\"" else name for name, _ in attributes]
    first_quote = re.search("['\"]", text[data.end() :])
    start, quote = len(text[: data.end()].splitlines()), first_quote[0] if first_quote else "'"
    layout = TextLayout(",", LocaleNumberFormat(), start, names, [], None, quote)
    table = _parse_body(text, layout, data.end(), None)
    if len(table.columns) != len(names):
        raise ValueError(f"it has {len(names)} attributes, but {len(table.columns)} columns")
    nominal_columns = [j for j, (_, type_prefix) in enumerate(attributes) if type_prefix == "{"]
    return replace(table, nominal_columns=nominal_columns)


def parse_delimited_text(text: str, options: ReadOptions, file: Path | None = None) -> RawTable:
    """Parse delimited ``text``. ``file``, if given, is an uncompressed ASCII file of that text."""
    lines = [line[0] for line in itertools.islice(_LINE.finditer(text), _SAMPLE_LINES)]
    layout = infer_layout([line.rstrip("\r\n") for line in lines], options)
    preamble = "".join(lines[: layout.start])
    use_file = len(text) > 2**20 and preamble.count('"') % 2 == 0
    return _parse_body(text, layout, len(preamble), file if use_file else None)


def _parse_body(text: str, layout: TextLayout, offset: int, file: Path | None) -> RawTable:
    """Parse ``text[offset:]``, and drop blank rows, blank unnamed columns and footers."""
    read_frame = functools.partial(_read_csv, text, layout, offset)
    frame = read_frame(file)
    is_blank, has_line_break = frame.isna(), False
    for column in (j for j, dtype in frame.dtypes.items() if dtype.kind not in "biuf"):
        distinct = frame[column].dropna().unique()
        has_line_break |= any("\n" in str(cell) or "\r" in str(cell) for cell in distinct)
        is_blank[column] |= frame[column].isin([cell for cell in distinct if not str(cell).strip()])
    if has_line_break and layout.quote == '"':
        check_quotes(text, layout.delimiter, layout.start)
    names = layout.names and (layout.names + [""] * frame.shape[1])[: frame.shape[1]]
    notes = []
    if layout.title_lines:
        notes.append(f"Left out as titles: line {', '.join(map(str, layout.title_lines))}.")
    if is_blank.to_numpy().any():
        kept = [j for j, is_empty in is_blank.all().items() if not is_empty or (names and names[j])]
        frame = frame.loc[~is_blank.all(axis=1), kept]
    footer_lines: list[str] = []
    while len(frame) and _has_footer(frame):
        footer_lines, frame = [str(frame.index[-1]), *footer_lines], frame.iloc[:-1]
    if footer_lines:
        notes.append(f"Left out as totals or remarks: line {', '.join(footer_lines)}.")
    return RawTable(
        frame,
        names or None,
        index_name="line",
        normalize_numbers=layout.number_format.normalize_numbers,
        read_strings=functools.cache(lambda: read_frame(None, str)),
        read_string_column=lambda j: read_frame(None, str, [j])[j],
        notes=notes,
        may_underflow=has_tiny_exponent(text, offset),
        units_line=layout.units_line,
        decimal=layout.number_format.observed_decimal,
    )


def _read_csv(
    text: str,
    layout: TextLayout,
    offset: int,
    file: Path | None,
    dtype: type[str] | None = None,
    columns: list[int] | None = None,
) -> pd.DataFrame:
    """Return the data rows, indexed by line number. pandas is faster on ``file`` than on text."""
    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            frame = pd.read_csv(
                file or io.BytesIO(text[offset:].encode()),
                skiprows=layout.start if file else 0,
                low_memory=bool(file),
                compression=None,
                sep=layout.delimiter,
                quotechar=layout.quote,
                escapechar="\\" if layout.quote == "'" else None,
                header=None,
                dtype=dtype,
                usecols=columns,
                decimal=layout.number_format.decimal,
                skipinitialspace=layout.delimiter not in (WHITESPACE, "\t"),
                skip_blank_lines=False,
                keep_default_na=False,
                na_values=[""],
            )
    except pd.errors.ParserError as error:
        if layout.quote == '"':
            check_quotes(text, layout.delimiter, layout.start)
        counts = re.search(r"Expected (\d+) fields in line (\d+), saw (\d+)", str(error))
        if not counts:
            raise ValueError(f"the table cannot be parsed: {error}") from None
        line = int(counts[2]) + (0 if file else layout.start)
        raise ValueError(
            f"line {line} has {counts[3]} cells, but the rows above have {counts[1]}"
        ) from None
    is_mixed = (infer_dtype(frame[j]) != "string" for j, t in frame.dtypes.items() if t.kind == "O")
    if file and any(is_mixed):  # a column was numeric in one chunk and text in another
        return _read_csv(text, layout, offset, None)
    return frame.set_axis(frame.index + layout.start + 1)


def _has_footer(frame: pd.DataFrame) -> bool:
    """Return whether the last row is a row of totals, or a comment in a single cell."""
    last = frame.iloc[-1].dropna()
    texts = [(j, cell.strip()) for j, cell in last.items() if isinstance(cell, str)]
    if not texts or len(frame) < 3 or (frame[texts[0][0]] == last[texts[0][0]]).sum() > 1:
        return False
    column, text = texts[0]
    if len(last) < frame.shape[1] and (_TOTAL.fullmatch(text) or _MEAN.fullmatch(text)):
        return True
    if _TOTAL.fullmatch(text):
        return _has_totals_row(frame, [other for _, other in texts[1:]])
    is_single_cell = len(last) == 1 and column == frame.columns[0] and frame.shape[1] > 2
    return is_single_cell and not is_number(text) and (" " in text or not text[:1].isalnum())


def _has_totals_row(frame: pd.DataFrame, other_texts: list[str]) -> bool:
    """Return whether a complete last row with a cell such as "Total" is not a data row."""
    values = frame.select_dtypes("number").to_numpy(float)
    if np.isclose(np.nansum(values[:-1], axis=0), values[-1], rtol=1e-3).any():
        return True
    if any(not is_number(text) and text.lower() not in MISSING_TOKENS for text in other_texts):
        return False
    if other_texts or not values.size:
        return True
    raise ValueError(
        f"line {frame.index[-1]} is named like a row of totals, but has none of the columns' sums. "
        "Delete it if it is not data, and otherwise rename it or move it up"
    )
