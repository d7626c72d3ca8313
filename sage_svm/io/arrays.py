"""
Validated input: real arrays with their exact source, encoded tables, labels and weights.

A :class:`RealArray` is the internal form, and an :class:`AnnotatedArray` is the one that users see.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from sage_svm import limits
from sage_svm.errors import SymbolInDataError
from sage_svm.io.containers import (
    check_length,
    flatten_column,
    flatten_labels,
    get_column_names,
    is_frame,
    is_sparse,
    to_canonical_csr,
    to_cell_array,
    to_dense,
)
from sage_svm.io.scalars import (
    UNDERFLOW_MESSAGE,
    is_symbolic,
    is_underflow,
    to_exact,
    to_exact_array,
    to_float_or_nan,
    to_object_array,
    validate_choice,
)
from sage_svm.io.schema import CategoricalColumn, Schema, describe_missing_cells, infer_schema
from sage_svm.utils.typing import Array, Column, Label, Matrix, Number, Rows, Selection

if TYPE_CHECKING:
    from sage_svm.utils.typing import RingElement

_FULL_SLICE = slice(None)


@dataclass(frozen=True, eq=False)
class RealArray:
    """
    A vector or a matrix of finite real numbers, whose float64 approximations are ``values``.

    ``lazy_source`` holds the original cells if the floats lose digits. It may be a function, such
    as one that parses a file again, only if each float is correctly rounded; that is false for a
    float32, which denotes its shortest decimal. A symbolic cell has the placeholder float 0.

    ``first_index`` is set for rows from an svmlight file, a format that records neither trailing
    zero columns nor its index base. ``schema`` describes the fields that the columns encode, and
    may allow NaN for missing cells. ``unused_columns`` has a file's other columns, by index.
    """

    values: Matrix
    lazy_source: Array | Callable[[], Array | None] | None = None
    names: tuple[str, ...] | None = None
    first_index: int | None = None
    schema: Schema | None = None
    unused_columns: Mapping[int, Array] | None = None

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @cached_property
    def source(self) -> Array | None:
        """The original cells, or ``None`` if ``values`` represents them."""
        return self.lazy_source() if callable(self.lazy_source) else self.lazy_source

    def __reduce__(self) -> tuple[type[RealArray], tuple[object, ...]]:
        return RealArray, (self.values, self.source, self.names, self.first_index, self.schema)

    def get_schema(self) -> Schema:
        """Return ``schema``, or else that of a table of numbers."""
        return self.schema or Schema.from_numeric_columns(self.values.shape[1], self.names)

    def get_missing_mask(self) -> Array:
        """Return the mask of the missing cells, with one column per field."""
        return np.isnan(self.values[:, self.schema.starts[:-1]] if self.schema else self.values)

    def to_exact_array(self) -> Array:
        """Return the exact values as a dense object array."""
        limits.EXACT_ENTRIES.check(math.prod(self.values.shape))
        return to_exact_array(to_dense(self.values if self.source is None else self.source))

    def has_nearest_floats(self) -> bool:
        """Return whether each float is known to be the double nearest to its exact value."""
        lazy_source = self.lazy_source
        if lazy_source is None or callable(lazy_source) or lazy_source.dtype.kind in "biuUT":
            return True
        return lazy_source.dtype == object and all(
            issubclass(cell_type, (float, str, int, np.integer, np.bool_))
            for cell_type in set(map(type, lazy_source.flat))
        )

    def as_doubles(self) -> RealArray:
        """Drop the original cells, as a library that converts its input to float64 does."""
        return replace(self, lazy_source=None)

    def find_symbolic_cells(self) -> list[RingElement]:
        """Return the cells that contain a symbolic variable."""
        if not (isinstance(self.lazy_source, np.ndarray) and self.lazy_source.dtype == object):
            return []
        return [cell for cell in self.lazy_source[self.values == 0] if is_symbolic(cell)]

    def is_same(self, other: RealArray) -> bool:
        """Return whether both are equal: exactly, or as floats above ``limits.EXACT_ENTRIES``."""
        a, b = self.values, other.values
        if a.shape != b.shape:
            return False
        if is_sparse(a) or is_sparse(b):
            if (to_canonical_csr(a) != to_canonical_csr(b)).nnz:
                return False
        elif (a != b).any():
            return False
        if math.prod(a.shape) > limits.EXACT_ENTRIES.most or self.source is other.source:
            return True
        return bool((self.to_exact_array() == other.to_exact_array()).all())

    def replace_values(self, values: Matrix, transform: Callable[[Array], Array]) -> RealArray:
        """Return a copy with ``values`` and with ``transform`` of the source, which stays lazy."""

        def transform_source() -> Array | None:
            return None if self.source is None else transform(self.source)

        lazy_source = transform_source if callable(self.lazy_source) else transform_source()
        return replace(self, values=values, lazy_source=lazy_source)

    def select_rows(self, rows: Selection) -> RealArray:
        """Return the selected ``rows``."""
        subset = self.replace_values(self.values[rows], lambda source: source[rows])
        if not self.unused_columns:
            return subset
        unused_columns = {index: cells[rows] for index, cells in self.unused_columns.items()}
        return replace(subset, unused_columns=unused_columns)

    def select_columns(self, indices: Sequence[int] | Array) -> RealArray:
        """Return the columns at ``indices``, without the schema."""
        X, names = self.values, self.names and tuple(self.names[j] for j in indices)
        values = X[:, indices] if is_sparse(X) else X.take(indices, axis=1)
        lazy_source = self.replace_values(values, lambda source: source[:, indices]).lazy_source
        return RealArray(values, lazy_source, names)

    def pad_columns(self, leading_count: int, width: int) -> RealArray:
        """Prepend ``leading_count`` zero columns, and append zero columns up to ``width``."""
        trailing_count = max(0, width - leading_count - self.values.shape[1])

        def pad_matrix(X: Matrix) -> Matrix:
            if not is_sparse(X):
                return np.pad(X, ((0, 0), (leading_count, trailing_count)))
            shape = len(self), leading_count + X.shape[1] + trailing_count
            return type(X)((X.data, X.indices + leading_count, X.indptr), shape)

        return self.replace_values(pad_matrix(self.values), pad_matrix)

    def to_annotated_array(self) -> Matrix:
        """Return the floats for users, annotated so that :func:`get_origin` recovers ``self``."""
        if (
            self.lazy_source is None
            and not (self.names or self.schema)
            and self.first_index is None
        ):
            return self.values
        array: Any = self.values.copy()
        if not is_sparse(array):
            array = array.view(AnnotatedArray)
            if array.ndim == 2:
                array.header, array.has_header_columns = self.select_rows(slice(0)), True
        array.origin = self
        return array

    def has_values_of(self, X: object) -> bool:
        """Return whether ``X``, a result of :meth:`to_annotated_array`, is unmodified."""
        if is_sparse(X):
            return bool(self.values.shape == X.shape and (self.values != X).nnz == 0)
        equal_nan = bool(self.schema and self.schema.imputes)
        is_double = isinstance(X, np.ndarray) and X.dtype == float
        return is_double and np.array_equal(self.values, np.asarray(X), equal_nan)


class AnnotatedArray(np.ndarray):
    """
    The array ``Dataset.X``, whose ``origin`` has its column names, schema and exact values.

    A row selection and a copy keep an ``origin``. Any other derived array has only a ``header``,
    the origin with zero rows. ``has_header_columns`` is true if the last axis is known to index
    the header's columns; otherwise they may have been permuted.
    """

    origin: RealArray | None = None
    header: RealArray | None = None
    has_header_columns = False

    def __array_finalize__(self, source: object) -> None:
        self.header = getattr(source, "header", None)

    def __getitem__(self, key: Any) -> Any:
        result = super().__getitem__(key)
        if not isinstance(result, AnnotatedArray):
            return result
        if self.ndim == 1:
            if self.origin and result.ndim == 1 and not isinstance(key, tuple | None):
                result.origin = self.origin.select_rows(key)
            indices = key if isinstance(key, tuple) else (key,)
            is_row = result.shape[-1:] == self.shape and all(map(_is_full_axis, indices))
            result.has_header_columns = self.has_header_columns and is_row
            return result
        rows, *columns = key if isinstance(key, tuple) and key else (key,)
        if not self.has_header_columns or self.ndim != 2 or columns[1:] or rows is None:
            return result
        is_selection = _is_full_axis(rows) or isinstance(rows, slice) or np.ndim(rows) < 2
        if not is_selection or (columns and columns[0] is None):
            return result
        if not columns or _is_full_axis(columns[0]):
            result.has_header_columns = True
            if self.origin and result.ndim == 2:
                result.origin = self.origin.select_rows(_FULL_SLICE if rows is ... else rows)
        elif result.ndim == 2 and self.header is not None:
            selected = np.arange(self.shape[1])[columns[0]]
            if selected.ndim == 1:
                result.header = self.header.select_columns(selected)
                result.has_header_columns = True
        return result

    def _copy_annotations(self, result: Any) -> Any:
        """Copy the annotations to ``result``, which has the same entries in the same order."""
        if isinstance(result, AnnotatedArray) and result.shape[-1:] == self.shape[-1:]:
            result.has_header_columns = self.has_header_columns
            result.origin = self.origin if result.shape == self.shape else None
        return result

    def copy(self, *arguments: Any, **options: Any) -> Any:
        return self._copy_annotations(super().copy(*arguments, **options))

    def astype(self, *arguments: Any, **options: Any) -> Any:
        return self._copy_annotations(super().astype(*arguments, **options))

    def reshape(self, *arguments: Any, **options: Any) -> Any:
        return self._copy_annotations(super().reshape(*arguments, **options))

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy()

    __copy__ = copy

    def __array_function__(
        self,
        function: Callable[..., Any],
        types: Iterable[type],
        arguments: Iterable[Any],
        keywords: Mapping[str, Any],
    ) -> Any:
        """Propagate the header to a float result of the same width, which may have its columns."""
        result = super().__array_function__(function, types, arguments, keywords)
        is_float = isinstance(result, np.ndarray) and result.dtype.kind == "f"
        if not (is_float and self.header is not None and result.shape[1:] == self.shape[-1:]):
            return result
        first = next(iter(arguments), None)
        result = result.view(AnnotatedArray)
        result.header = self.header
        if function in (np.concatenate, np.vstack):
            result.has_header_columns = isinstance(first, Sequence) and has_common_header(first)
        elif function in (np.copy, np.delete) and first is self:  # same width: no column removed
            result.has_header_columns = self.has_header_columns
        return result

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def __array_wrap__(
        self, array: Array, context: object = None, return_scalar: bool = False
    ) -> Any:
        return array[()] if array.ndim == 0 else array.view(np.ndarray)

    def __reduce__(self) -> str | tuple[object, ...]:
        if self.origin and self.origin.has_values_of(self):
            return self.origin.to_annotated_array, ()
        if self.header is None:
            return np.array(self).__reduce__()
        return _restore_annotated_array, (np.array(self), self.header, self.has_header_columns)


def _restore_annotated_array(
    values: Array, header: RealArray, has_header_columns: bool
) -> AnnotatedArray:
    array = values.view(AnnotatedArray)
    array.header, array.has_header_columns = header, has_header_columns
    return array


def _is_full_axis(index: object) -> bool:
    return index is None or index is ... or (isinstance(index, slice) and index == _FULL_SLICE)


def has_common_header(arrays: Sequence[object]) -> bool:
    """Return whether all ``arrays`` are known to have the same columns."""
    headers = [
        array.header if isinstance(array, AnnotatedArray) and array.has_header_columns else None
        for array in arrays
    ]
    first = headers[0] if headers else None
    return first is not None and all(
        header is not None and (header.names, header.schema) == (first.names, first.schema)
        for header in headers
    )


def get_origin(X: object) -> RealArray | None:
    """Return a ``RealArray`` itself, the origin of an unmodified annotated array, or ``None``."""
    if isinstance(X, RealArray):
        return X
    origin = getattr(X, "origin", None)
    return origin if isinstance(origin, RealArray) and origin.has_values_of(X) else None


def validate_matrix(X: Rows | RealArray, name: str = "X", allow_missing: bool = False) -> RealArray:
    """Validate and copy a matrix with one row per observation. ``allow_missing`` permits NaN."""
    origin = get_origin(X)
    if origin is not None and origin.values.ndim == 2:
        return origin
    if isinstance(X, AnnotatedArray) and X.origin and X.origin.values.shape == X.shape:
        points = validate_matrix(X.view(np.ndarray), name, allow_missing)
        return replace(points, names=X.origin.names)
    if is_sparse(X):
        if X.dtype.kind == "c":
            raise ValueError(f"{name} must hold real numbers, not complex ones")
        matrix = to_canonical_csr(X)
        if not np.isfinite(matrix.data).all():
            entry = np.argmin(np.isfinite(matrix.data))
            row = np.searchsorted(matrix.indptr, entry, side="right") - 1
            raise _make_cell_error(name, (row, matrix.indices[entry]), matrix.data[entry], None)
        is_lossless = _is_lossless_as_float64(X.dtype, matrix.data)
        points = RealArray(matrix, None if is_lossless else to_canonical_csr(X, X.dtype))
    else:
        names = get_column_names(X)
        cells = to_cell_array(X, name)
        if cells.ndim != 2 and len(cells):
            raise ValueError(
                f"{name} must be a table with one row per observation, but it has {cells.ndim} "
                "dimension(s); for a single feature write [[x1], [x2], ...]"
            )
        points = replace(validate_cells(cells, name, names, allow_missing), names=names)
    if not len(points):
        raise ValueError(f"{name} has no rows")
    if not points.values.shape[1]:
        raise ValueError(f"{name} has no columns")
    return points


def validate_column(values: Column | RealArray, name: str, row_count: int) -> RealArray:
    """Validate and copy a vector with one number per row."""
    if not isinstance(values, RealArray):
        is_annotated = isinstance(values, AnnotatedArray) and values.ndim == 1
        origin = get_origin(values) if is_annotated else None
        values = origin or validate_cells(flatten_column(values, name), name)
    check_length(name, len(values), row_count)
    return values


def validate_cells(
    cells: Array,
    name: str,
    column_names: Sequence[str | int] | None = None,
    allow_missing: bool = False,
) -> RealArray:
    """Validate and copy an array of cells. ``name`` and ``column_names`` are for error messages."""
    if cells.dtype.kind in "biuf":
        values = np.array(cells, dtype=float, order="C")
        is_lossless = _is_lossless_as_float64(cells.dtype, values)
    elif cells.dtype.kind in "OUT":
        values = np.fromiter(map(to_float_or_nan, cells.flat), float).reshape(cells.shape)
        is_lossless = set(map(type, cells.flat)) == {float}
    else:
        raise ValueError(f"{name} must hold real numbers, not {cells.dtype}")
    if cells.dtype.kind not in "biu" and not np.isfinite(values).all():
        is_invalid = ~np.isfinite(values)
        if allow_missing:
            import pandas as pd

            is_invalid &= ~pd.isna(cells)
        if is_invalid.any():
            index = tuple(np.argwhere(is_invalid)[0])
            raise _make_cell_error(name, index, cells[index], column_names)
    if not is_lossless and (cells.dtype.kind in "OUT" or cells.itemsize > 8):
        zeros = np.flatnonzero(values == 0)
        underflows = np.flatnonzero(list(map(is_underflow, cells.ravel()[zeros])))
        if len(underflows):
            index = np.unravel_index(zeros[underflows[0]], cells.shape)
            raise _make_cell_error(name, index, cells[index], column_names, UNDERFLOW_MESSAGE)
    return RealArray(values, None if is_lossless else cells.copy())


def _is_lossless_as_float64(dtype: np.dtype[np.generic], values: Array) -> bool:
    """Return whether the float64 ``values`` denote the same numbers as their ``dtype`` source."""
    if dtype.kind == "f":
        return dtype.itemsize == 8
    return dtype.itemsize < 8 or bool(np.abs(values).max(initial=0) < 2**53)


def _make_cell_error(
    name: str,
    index: tuple[int | np.integer, ...],
    cell: object,
    column_names: Sequence[str | int] | None,
    reason: str = "not a finite real number",
) -> ValueError:
    location = f"row {index[0]}"
    if len(index) == 2:
        location += f", column {repr(column_names[int(index[1])]) if column_names else index[1]}"
    text = repr(str(cell)) if isinstance(cell, str) else str(cell).replace("nan", "NaN")
    error_type = SymbolInDataError if is_symbolic(cell) else ValueError
    return error_type(f"{location} of {name} is {text}, which is {reason}")


def validate_table(
    X: Rows | RealArray, missing: str | None = None, spellings: str | None = None
) -> RealArray:
    """
    Validate and copy training rows, and one-hot encode a data frame's text and category columns.

    Missing cells are an error if ``missing`` is ``None``, and NaN otherwise.
    """
    validate_choice("missing", missing, (None, "drop", "impute"))
    validate_choice("spellings", spellings, (None, "merge", "keep"))
    if is_sparse(X) or not (missing or is_frame(X)):
        return validate_matrix(X)
    if is_frame(X) and len(X) and any(dtype.kind == "O" for dtype in X.dtypes):
        schema, categorical = infer_schema(X, spellings)
        columns = [column.to_numpy() for _, column in X.items()]
        points = encode_fields(schema, validate_numeric_fields(schema, columns), categorical)
    else:
        points = validate_matrix(X, allow_missing=True)
    if missing:
        return replace(points, schema=replace(points.get_schema(), missing=missing))
    reject_missing_cells(points, "Use Dataset(X, y, missing='impute') or missing='drop'")
    has_categories = points.schema and points.schema.has_categories
    return points if has_categories else replace(points, schema=None)


def validate_numeric_fields(schema: Schema, columns: Sequence[Array]) -> RealArray:
    """Validate the numeric fields among ``columns``, with NaN for every missing-value token."""
    indices = [k for k, field in enumerate(schema.fields) if field.categories is None]
    are_floats = all(columns[k].dtype == float for k in indices)
    cells = np.empty((len(columns[0]), len(indices)), float if are_floats else object)
    for j, column in enumerate(columns[k] for k in indices):
        cells[:, j] = column if are_floats else to_object_array(column)
        if column.dtype.kind in "OUT":
            cells[CategoricalColumn.from_cells(column).missing_mask, j] = np.nan
    names = [schema.names[k] for k in indices] if schema.names else None
    return validate_cells(cells, "X", names or indices, allow_missing=True)


def encode_fields(
    schema: Schema, numeric: RealArray, categorical: Sequence[CategoricalColumn]
) -> RealArray:
    """Return the encoded matrix of the ``numeric`` and ``categorical`` fields, in schema order."""
    if not schema.has_categories:
        return replace(numeric, names=schema.names, schema=schema)
    shape = len(numeric), int(schema.starts[-1])
    limits.CODED_ENTRIES.check(shape[0] * shape[1])
    values, numeric_columns = np.zeros(shape), schema.starts[:-1][~schema.is_text]
    values[:, numeric_columns] = numeric.values
    for (k, categories), column in zip(schema.list_categorical_fields(), categorical, strict=True):
        column.encode_one_hot(categories, values[:, schema.get_encoded_slice(k)])

    def build_source() -> Array | None:
        if numeric.source is None:
            return None
        source, cells = values.astype(object), to_object_array(numeric.source.flat)
        source[:, numeric_columns] = cells.reshape(numeric.source.shape)
        return source

    names = schema.get_encoded_names()
    if names and len(set(names)) < len(names):
        raise ValueError(f"two columns would be named {max(names, key=names.count)!r}")
    is_lazy = numeric.lazy_source is not None and numeric.has_nearest_floats()
    return RealArray(values, build_source if is_lazy else build_source(), names, schema=schema)


def reject_missing_cells(points: RealArray, advice: str) -> None:
    """Raise ``ValueError``, with ``advice``, if ``points`` has a missing cell."""
    is_missing = points.get_missing_mask()
    if is_missing.any():
        names = [*map(points.get_schema().format_field, range(is_missing.shape[1]))]
        row, k = np.argwhere(is_missing)[0]
        summary = describe_missing_cells(is_missing, names)
        raise ValueError(f"row {row}, column {names[k]} of X is NaN. {summary}. {advice}")


@dataclass(frozen=True, eq=False)
class EncodedLabels:
    """The sorted distinct ``classes``, and ``codes``: each row's index into them."""

    classes: Array
    codes: Array

    def to_array(self) -> Array:
        """Return the label of each row."""
        return self.classes[self.codes]

    def is_same(self, other: EncodedLabels) -> bool:
        """Return whether each row has the same label in both."""
        indices = self.find_class_indices(other.classes)
        has_same_classes = indices.tolist() == list(range(len(self.classes)))
        return has_same_classes and np.array_equal(self.codes, other.codes)

    def find_class_indices(self, labels: Iterable[Label]) -> Array:
        """Return the index of each label in ``classes``, or -1 if it is absent."""
        code_by_key = {_get_key(label): code for code, label in enumerate(self.classes)}
        # A model returns and saves a float32 label as the float64 with the same binary value.
        code_by_key = {
            _get_float64_key(label): code for code, label in enumerate(self.classes)
        } | code_by_key
        codes = [
            code_by_key.get(_get_key(label), code_by_key.get(_get_float64_key(label), -1))
            for label in labels
        ]
        return np.array(codes, dtype=np.intp)


def _get_key(label: Label) -> Any:
    """Return the exact value of a numeric label, so that 0.1 and 1/10 are one class."""
    return to_exact(label) if isinstance(label, numbers.Real) else label


def _get_float64_key(label: Label) -> Any:
    return _get_key(float(label) if isinstance(label, np.floating) else label)


def _is_missing_label(label: Label) -> bool:
    if isinstance(label, str):
        return False
    return str(label).lower().lstrip("+-") in ("none", "nan", "<na>", "nat", "inf", "infinity")


def encode_labels(y: Column | EncodedLabels, row_count: int) -> EncodedLabels:
    """Validate one label per row, and map the labels to class indices."""
    if isinstance(y, EncodedLabels):
        return y
    cells = flatten_labels(y, row_count)
    if cells.dtype.kind == "M":  # astype(object) would convert nanosecond datetimes to integers
        cells = to_object_array(cells)
    check_length("y", len(cells), row_count)
    if cells.dtype.kind in "fO":
        is_float = cells.dtype.kind == "f"
        is_invalid = ~np.isfinite(cells) if is_float else list(map(_is_missing_label, cells))
        if np.any(is_invalid):
            row = int(np.argmax(is_invalid))
            raise ValueError(f"row {row} of y is {cells[row]}, which is not a label")
    if cells.dtype != object:
        return EncodedLabels(*np.unique(cells, return_inverse=True))
    keys = [_get_key(label) for label in cells]
    label_by_key = {}
    for row, (key, label) in enumerate(zip(keys, cells, strict=True)):
        try:
            label_by_key[key] = label
        except TypeError:
            raise ValueError(
                f"row {row} of y is {label!r}, which is not hashable; use tuples instead of lists"
            ) from None
    try:
        classes = to_object_array(label_by_key[key] for key in sorted(label_by_key))
    except TypeError as error:
        type_names = sorted({type(label).__name__ for label in cells})
        cause = f"they mix {' and '.join(type_names)}" if len(type_names) > 1 else error
        raise ValueError(f"the labels in y cannot be sorted: {cause}") from None
    if all(type(label) is type(classes[0]) and type(label) in (int, float) for label in classes):
        classes = np.array(classes.tolist())
    return EncodedLabels(classes, EncodedLabels(classes, np.empty(0)).find_class_indices(keys))


def to_native_labels(labels: Array) -> Array:
    """Convert ``labels`` to a native NumPy dtype if all are strings or integers."""
    items = labels.tolist()
    is_native = all(isinstance(label, (str, numbers.Integral)) for label in items)
    return np.array(items) if is_native else labels


def validate_sample_weight(sample_weight: Column | RealArray | None, row_count: int) -> RealArray:
    """Return the validated sample weights, or ones if ``sample_weight`` is ``None``."""
    if sample_weight is None:
        return RealArray(np.ones(row_count))
    weights = validate_column(sample_weight, "sample_weight", row_count)
    if (weights.values < 0).any():
        row = np.argmax(weights.values < 0)
        raise ValueError(f"row {row} of sample_weight is negative: {weights.values[row]:g}")
    if not weights.values.any():
        raise ValueError("every sample_weight is zero; at least one must be positive")
    return weights


def validate_class_weight(
    class_weight: Mapping[Label, Number] | str | None, labels: EncodedLabels
) -> RealArray | None:
    """Return one weight per class for a dictionary, and ``None`` for ``None`` or 'balanced'."""
    if class_weight is None or (isinstance(class_weight, str) and class_weight == "balanced"):
        return None
    if not isinstance(class_weight, dict):
        raise ValueError(f"class_weight must be a dictionary or 'balanced', not {class_weight!r}")
    weights: list[Number] = [1] * len(labels.classes)
    codes = labels.find_class_indices(class_weight)
    for (label, weight), code in zip(class_weight.items(), codes, strict=True):
        if code >= 0:
            weights[code] = weight
        elif (codes >= 0).sum() < len(weights):
            # A fold may lack a class, so reject an unknown label only if a class has no weight.
            raise ValueError(f"class_weight names {label!r}, which is not a label in y")
    validated = validate_column(weights, "class_weight", len(weights))
    if (validated.values < 0).any():
        raise ValueError(f"class_weight must not be negative, but is {class_weight!r}")
    return validated


def compute_balanced_weights(labels: EncodedLabels, sample_weight: Array) -> Array:
    """Return the class weights that give every class the same total weight."""
    totals = [sample_weight[labels.codes == code].sum() for code in range(len(labels.classes))]
    class_count = sum(total > 0 for total in totals)
    weights = [sum(totals) / (class_count * total) if total > 0 else total for total in totals]
    return np.fromiter(weights, dtype=sample_weight.dtype)


class PickledRealArray(RealArray):
    """A ``Dataset.X`` in a pickle of release 0.2.0, which unpickling converts by this method."""

    def public(self) -> Matrix:
        """Return the array with its column names, categories and exact values."""
        array = RealArray(self.values, self.lazy_source, self.names, self.first_index, self.schema)
        return array.to_annotated_array()
