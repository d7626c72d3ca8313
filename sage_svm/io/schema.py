"""
The description of a table's columns: their options, their schema and their categories.

A *field* is a column of the user's table. One-hot encoding turns a categorical field into several
*encoded columns*, and a numeric field into one.
"""

from __future__ import annotations

import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, SupportsIndex

import numpy as np

from sage_svm.io.containers import get_column_names
from sage_svm.io.scalars import join_truncated, to_object_array
from sage_svm.utils.typing import Array, Label

if TYPE_CHECKING:
    from pandas import DataFrame

type ColumnKey = str | SupportsIndex  # a name, or an index from 0
type LabelColumn = ColumnKey | Literal[False] | None  # False for no label, None to infer it

FEATURE, LABEL, IGNORED, EXCLUDED = "feature", "label", "ignored", "left out"
"""The roles of a file's columns, as model files store them. Users ignore; the reader excludes."""

_SPREADSHEET_ERRORS = ("#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
MISSING_TOKENS = frozenset(["", "?", "na", "n/a", "nan", "null", "-", ".", *_SPREADSHEET_ERRORS])
MAX_CATEGORIES = 500
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\w{1,3}[-/.]\d{2,4})([ T].*)?")


@dataclass(frozen=True)
class ReadOptions:
    """
    The validated options of :func:`~sage_svm.io.reader.read_data`.

    A test or prediction file has a ``training_schema``, and any ``training_classes``: its columns,
    its header and its decimal separator are matched with those of the training file.
    """

    ignore: Sequence[ColumnKey] = ()
    keep: Sequence[ColumnKey] = ()
    categories: Sequence[ColumnKey] = ()
    missing: str | None = None
    spellings: str | None = None
    units: bool = False
    task: str | None = None
    table: str | None = None
    header: bool | None = None
    decimal: str | None = None
    encoding: str | None = None
    first_index: int | None = None
    width: int | None = None
    training_schema: Schema | None = None
    training_classes: Sequence[Label] = ()

    @property
    def has_column_keys(self) -> bool:
        """Whether any option refers to a column."""
        return bool(self.ignore or self.keep or self.categories)


@dataclass(frozen=True)
class SchemaField:
    """A column of the user's table. It is numeric if ``categories`` is ``None``."""

    name: str | None
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Schema:
    """
    The ``fields`` that a numeric matrix encodes.

    ``missing`` and ``spellings`` are the options that it was read with. ``file`` has the name and
    the role of each column of the source file, and ``decimal`` is that file's decimal separator.
    """

    fields: tuple[SchemaField, ...]
    missing: str | None = None
    spellings: str | None = None
    file: tuple[tuple[str | None, str], ...] = ()
    decimal: str | None = None

    @classmethod
    def from_numeric_columns(cls, width: int, names: tuple[str, ...] | None) -> Schema:
        """Return the schema of ``width`` numeric fields."""
        return cls(tuple(map(SchemaField, names or [None] * width)))

    @property
    def imputes(self) -> bool:
        """Whether missing cells are kept as NaN, for an encoder fitted on the training rows."""
        return self.missing == "impute"

    @cached_property
    def has_categories(self) -> bool:
        """Whether any field is categorical."""
        return any(field.categories is not None for field in self.fields)

    @cached_property
    def names(self) -> tuple[str, ...] | None:
        """The field names, or ``None`` if the fields are unnamed."""
        is_named = self.fields[0].name is not None
        return tuple(str(field.name) for field in self.fields) if is_named else None

    @cached_property
    def starts(self) -> Array:
        """The first encoded column of each field, followed by the number of encoded columns."""
        widths = (1 if f.categories is None else len(f.categories) for f in self.fields)
        return np.cumsum([0, *widths])

    @cached_property
    def is_text(self) -> Array:
        """The mask of the categorical fields."""
        return np.array([field.categories is not None for field in self.fields])

    def get_encoded_names(self) -> tuple[str, ...] | None:
        """Return the names of the encoded columns, or ``None`` if the fields are unnamed."""
        if self.names is None:
            return None
        names: list[str] = []
        for name, field in zip(self.names, self.fields, strict=True):
            names += (
                [name] if field.categories is None else [f"{name}={c}" for c in field.categories]
            )
        return tuple(names)

    def get_encoded_slice(self, field_index: int) -> slice:
        """Return the encoded columns of a field."""
        return slice(self.starts[field_index], self.starts[field_index + 1])

    def list_categorical_fields(self) -> list[tuple[int, tuple[str, ...]]]:
        """Return the index and the categories of each categorical field."""
        return [(k, f.categories) for k, f in enumerate(self.fields) if f.categories is not None]

    def find_file_columns(self, *roles: str) -> list[int]:
        """Return the indices of the source file's columns that have one of ``roles``."""
        return [index for index, (_, role) in enumerate(self.file) if role in roles]

    def format_field(self, field_index: int) -> str:
        """Return the name or the column index of a field, for a message."""
        if self.names:
            return repr(self.names[field_index])
        column = self.find_file_columns(FEATURE)[field_index] if self.file else field_index
        return f"{column} (from 0)"

    def add_categories(self, additions: Iterable[Iterable[str]]) -> Schema:
        """Return a copy with the sorted union of each categorical field and its ``additions``."""
        fields = list(self.fields)
        for (k, categories), added in zip(self.list_categorical_fields(), additions, strict=True):
            fields[k] = replace(fields[k], categories=tuple(sorted({*categories, *added})))
        return replace(self, fields=tuple(fields))

    def is_compatible_with(self, expected: Schema) -> bool:
        """Return whether rows encoded with this schema need no re-encoding for ``expected``."""
        if self.has_categories or expected.has_categories:
            return self.fields == expected.fields
        if self.names and expected.names:
            return set(expected.names) <= set(self.names)
        return len(self.fields) == len(expected.fields)


def _format_category(cell: object) -> str:
    """Format ``cell`` as a file would, so that 3 and 3.0 are both the category '3'."""
    if isinstance(cell, np.datetime64):
        import pandas as pd

        return str(pd.Timestamp(cell))
    if isinstance(cell, numbers.Real) and not isinstance(cell, numbers.Integral):
        if float(cell) % 1 == 0:
            return str(int(float(cell)))
        if not isinstance(cell, (numbers.Rational, np.floating)):  # Sage pads its floats with zeros
            return repr(float(cell))
    return unicodedata.normalize("NFC", str(cell).strip())


def _normalize_spelling(category: str) -> str:
    """Remove differences of case, character width, spacing and trailing full stops."""
    category = unicodedata.normalize("NFKC", category)
    return " ".join(category.casefold().replace("_", " ").rstrip(".").split())


@dataclass(frozen=True, eq=False)
class CategoricalColumn:
    """The sorted ``categories``, and ``codes``: each row's index into them, or -1 if missing."""

    categories: Sequence[str]
    codes: Array

    @classmethod
    def from_cells(cls, cells: Array, known: Collection[str] = ()) -> CategoricalColumn:
        """Factorize ``cells`` as strings. A ``known`` category is never a missing-value token."""
        import pandas as pd

        codes, distinct = pd.factorize(cells if cells.dtype == object else to_object_array(cells))
        column = cls([*map(_format_category, distinct)], codes)
        known = {*known, "-"} if "+" in column.categories else known
        return column._rename_categories(
            lambda name: None if name.lower() in MISSING_TOKENS and name not in known else name
        )

    def _rename_categories(self, rename: Callable[[str], str | None]) -> CategoricalColumn:
        """Apply ``rename`` to each category. The rows of one mapped to ``None`` become missing."""
        renamed = [rename(name) for name in self.categories]
        categories = sorted({name for name in renamed if name is not None})
        code_by_name: dict[str | None, int] = {name: k for k, name in enumerate(categories)}
        codes = np.array([*(code_by_name.get(name, -1) for name in renamed), -1])
        return CategoricalColumn(categories, codes[self.codes])

    @property
    def missing_mask(self) -> Array:
        """The mask of the rows whose cell is missing."""
        return self.codes < 0

    def to_array(self) -> Array:
        """Return the category of each row, or ``None`` where it is missing."""
        return to_object_array([*self.categories, None])[self.codes]

    def count_rows(self) -> Array:
        """Return the number of rows in each category."""
        return np.bincount(self.codes[~self.missing_mask], minlength=len(self.categories))

    def _group_spellings(self) -> list[list[str]]:
        """Return the groups of categories with one normalized spelling, most frequent first."""
        groups: dict[str, list[str]] = {}
        for k in np.argsort(-self.count_rows(), kind="stable"):
            name = self.categories[k]
            groups.setdefault(_normalize_spelling(name), []).append(name)
        return [group for group in groups.values() if len(group) > 1]

    def merge_spellings(self, known: Sequence[str] = ()) -> CategoricalColumn:
        """Replace each spelling variant by the ``known`` one, or else by the most frequent."""
        preferred = {_normalize_spelling(group[0]): group[0] for group in self._group_spellings()}
        preferred |= {_normalize_spelling(name): name for name in known}
        return self._rename_categories(
            lambda name: name if name in known else preferred.get(_normalize_spelling(name), name)
        )

    def describe_spelling_variants(self, column_name: str) -> str | None:
        """Return a message that lists the spelling variants, or ``None`` if there are none."""
        groups = [" and ".join(map(repr, group)) for group in self._group_spellings()]
        if not groups:
            return None
        return (
            f"column {column_name} has {join_truncated(groups, 5)}, which may be spellings of one "
            "word. Pass spellings='merge' if they are, and otherwise spellings='keep'"
        )

    def restore_leading_zeros(self, known: Sequence[str]) -> CategoricalColumn:
        """Map each integer to the one ``known`` category that parses to it, as 7 to '007'."""
        numerals = [name for name in known if name.isascii() and name.isdecimal()]
        counts = Counter(name.lstrip("0") for name in numerals)
        padded = {n.lstrip("0") or "0": n for n in numerals if counts[n.lstrip("0")] == 1}
        return self._rename_categories(lambda name: padded.get(name, name))

    def describe_non_categorical(self) -> str | None:
        """Describe the cells if they are identifiers, free text or dates; else return ``None``."""
        count, row_count = len(self.categories), np.count_nonzero(~self.missing_mask)
        if count and all(map(_DATE.fullmatch, self.categories[:100])):
            return "dates"
        is_prose = sum(name.count(" ") for name in self.categories) >= 2 * count
        rarely_repeats = 2 * count > row_count and (is_prose or count > 12)
        if count > MAX_CATEGORIES or (row_count >= 5 and (count == row_count or rarely_repeats)):
            return f"{count:,} different texts in {row_count:,} rows"
        return None

    def encode_one_hot(self, categories: Sequence[str], out: Array) -> None:
        """Write into the zero matrix ``out``: NaN for a missing cell, zeros for a new category."""
        column_by_name = {name: j for j, name in enumerate(categories)}
        column_by_code = np.array([*(column_by_name.get(name, -1) for name in self.categories), -1])
        columns = column_by_code[self.codes]
        rows = np.flatnonzero(columns >= 0)
        out[rows, columns[rows]] = 1
        out[self.missing_mask] = np.nan


def infer_schema(X: DataFrame, spellings: str | None) -> tuple[Schema, list[CategoricalColumn]]:
    """Return the schema of a data frame, and the cells of its categorical fields."""
    names, fields, categorical = get_column_names(X), [], []
    for j, dtype in enumerate(X.dtypes):
        cells, name = X.iloc[:, j].to_numpy(), names[j] if names else None
        if dtype.name == "category":
            column = CategoricalColumn.from_cells(cells, [*map(str, dtype.categories)])
        elif inferred := _infer_categories(cells, repr(name) if names else str(j), spellings):
            column = inferred
        else:
            fields.append(SchemaField(name))
            continue
        categorical.append(column.merge_spellings() if spellings == "merge" else column)
        fields.append(SchemaField(name, tuple(categorical[-1].categories)))
    return Schema(tuple(fields), spellings=spellings), categorical


def _infer_categories(cells: Array, name: str, spellings: str | None) -> CategoricalColumn | None:
    """Return ``None`` if at least half of ``cells`` are numbers, so that a typo is rejected."""
    import pandas as pd

    if not (cells.dtype == object and any(isinstance(cell, str) for cell in cells)):
        return None
    column = CategoricalColumn.from_cells(cells)
    texts = pd.Series(column.categories, dtype=object).replace({"True": "1", "False": "0"})
    is_number = pd.to_numeric(texts, errors="coerce").notna().to_numpy()
    counts = column.count_rows()
    if 2 * counts[is_number].sum() >= counts.sum():
        return None
    if reason := column.describe_non_categorical():
        raise ValueError(
            f"column {name} of X has {reason}, which are not categories. Leave it out, or "
            "give it the dtype 'category' if they are"
        )
    if spellings is None and (message := column.describe_spelling_variants(name)):
        raise ValueError(f"{message}, to Dataset(X, y)")
    return column


def describe_missing_cells(is_missing: Array, column_names: Sequence[str]) -> str:
    """Return a message with the number of incomplete rows, and of missing cells in each column."""
    totals = zip(is_missing.sum(axis=0), column_names, strict=True)
    counts = join_truncated([f"{count:,} in {name}" for count, name in totals if count])
    row_count = np.count_nonzero(is_missing.any(axis=1))
    return f"Cells are missing in {row_count:,} of the {len(is_missing):,} rows: {counts}"
