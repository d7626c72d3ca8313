"""Transformations fitted to the training rows: column alignment, imputation and scaling."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from sage_svm.errors import NewCategoryWarning
from sage_svm.io.arrays import (
    AnnotatedArray,
    RealArray,
    encode_fields,
    get_origin,
    has_common_header,
    reject_missing_cells,
    validate_matrix,
    validate_numeric_fields,
)
from sage_svm.io.containers import (
    compute_moments,
    get_column_names,
    is_frame,
    is_one_row,
    is_series,
    is_sparse,
    to_cell_array,
    to_dense,
)
from sage_svm.io.scalars import join_truncated, to_object_array
from sage_svm.io.schema import EXCLUDED, FEATURE, CategoricalColumn, Schema
from sage_svm.utils.typing import Array, Matrix, NewRows

SCALING_METHODS = (None, "standard", "range")


@dataclass(frozen=True, eq=False)
class TableEncoder:
    """
    Converts rows in any container to the ``width`` encoded columns of a training matrix.

    ``names`` are the encoded column names, and ``first_index`` is the index base of an svmlight
    training file. ``schema`` is ``None`` for a plain matrix. ``fill_values`` has the imputed value
    of each encoded column, and ``unseen_columns`` are the one-hot columns of no training row.
    """

    width: int
    names: tuple[str, ...] | None = None
    first_index: int | None = None
    schema: Schema | None = None
    fill_values: Array | None = None
    unseen_columns: Array = field(default_factory=lambda: np.arange(0))

    @classmethod
    def fit(cls, points: RealArray, weights: Array) -> TableEncoder:
        """Record the columns, each numeric field's weighted mean, and each other field's mode."""
        X, schema = points.values, points.schema
        encoder = cls(X.shape[1], points.names, points.first_index, schema)
        if not (schema and (schema.imputes or schema.has_categories)):
            return encoder
        is_observed = ~np.isnan(X)
        totals = weights @ is_observed
        means = weights @ np.where(is_observed, X, 0) / np.where(totals > 0, totals, 1)
        # Clip to the observed range, so that the rounded mean of a constant column equals it.
        observed = np.where(weights[:, None] > 0, X, np.nan)
        means = np.fmin(np.fmax(means, np.fmin.reduce(observed)), np.fmax.reduce(observed))
        unseen = np.flatnonzero(np.repeat(schema.is_text, np.diff(schema.starts)) & (means == 0))
        for field_index, _ in schema.list_categorical_fields():
            block = means[schema.get_encoded_slice(field_index)]
            block[:] = (np.arange(len(block)) == block.argmax()) & (block > 0)
        return replace(
            encoder, fill_values=means if schema.imputes else None, unseen_columns=unseen
        )

    def get_schema(self) -> Schema:
        """Return ``schema``, or else that of a table of numbers."""
        return self.schema or Schema.from_numeric_columns(self.width, self.names)

    def transform(self, X: NewRows | RealArray) -> RealArray:
        """Validate ``X``, order its columns by name, encode them, pad svmlight rows and impute."""
        X, columns = self._split_fields(X)
        imputes = bool(self.schema and self.schema.imputes)
        if columns is None:
            points = self._select_named_columns(X, imputes)
        else:
            points = _encode_columns(columns, self.get_schema())
        points = self._pad_to_width(points)
        if imputes and is_sparse(points.values):
            points = validate_matrix(to_dense(points.values))
        may_have_nan = columns is not None or (
            isinstance(X, RealArray) and X.schema and X.schema.imputes
        )
        if may_have_nan and not imputes:
            reject_missing_cells(points, "Leave those rows out, or train with missing='impute'")
        self._warn_unseen_categories(points)
        return self.impute_cells(points)

    def impute_cells(self, points: RealArray) -> RealArray:
        """Impute aligned rows, and encode an unseen category as zeros, like a new one."""
        if self.fill_values is None and not len(self.unseen_columns):
            return points
        is_missing = np.isnan(points.values)

        def impute_matrix(X: Array) -> Array:
            if self.fill_values is None or not is_missing.any():
                X = X.copy()
            else:  # promoted to float64, a float32 would no longer denote its shortest decimal
                cells = X if X.dtype == float else to_object_array(X.flat).reshape(X.shape)
                X = np.where(is_missing, self.fill_values, cells)
            X[:, self.unseen_columns] = 0
            return X

        return points.replace_values(impute_matrix(points.values), impute_matrix)

    def encode_training_rows(self, X: NewRows) -> RealArray:
        """Encode the rows of another fit: add their new categories, and keep missing cells NaN."""
        schema, columns = self.get_schema(), self._split_fields(X)[1]
        schema = schema.add_categories(
            _read_categorical(columns[k], schema, k).categories if columns else ()
            for k, _ in schema.list_categorical_fields()
        )
        encoder = TableEncoder(int(schema.starts[-1]), schema.get_encoded_names(), schema=schema)
        return replace(encoder.transform(X), schema=schema)

    def _split_fields(
        self, X: NewRows | RealArray
    ) -> tuple[NewRows | RealArray, list[Array] | None]:
        """Return ``X`` as a table, and the cells of each field unless it is already encoded."""
        schema, names = self.schema, self.names
        X = _to_row_sequence(_apply_header(X, names, schema), schema.names if schema else names)
        origin = get_origin(X)
        if origin is None:
            return X, _extract_fields(X, schema) if schema else None
        is_comparable = origin.schema and (schema or names)
        return origin, _decode_fields(origin, self.get_schema()) if is_comparable else None

    def _select_named_columns(self, X: NewRows | RealArray, allow_missing: bool) -> RealArray:
        """Validate an already encoded ``X``, and order its columns as ``names``."""
        names = self.names
        if names and is_frame(X) and set(names) <= set(X.columns):
            X = X[list(names)]
        points = validate_matrix(X, allow_missing=allow_missing)
        if names and points.names and points.names != names:
            index_by_name = {name: j for j, name in enumerate(points.names)}
            return points.select_columns(_select_by_name(index_by_name, names))
        return points

    def _pad_to_width(self, points: RealArray) -> RealArray:
        """Add the zero columns that an svmlight file omits, and check the column count."""
        is_svmlight = points.first_index is not None
        if points.first_index is not None:
            shift = 0 if self.first_index is None else points.first_index - self.first_index
            if shift < 0:
                raise ValueError(
                    "X uses feature index 0, but the training file was read as starting from 1; "
                    "read both with first_index=0"
                )
            points = points.pad_columns(shift, self.width)
        width = points.values.shape[1]
        if width != self.width:
            hint = f"; read the training file with width={width}" if is_svmlight else ""
            raise ValueError(
                f"X has {width} columns, but the model was fitted on {self.width}{hint}"
            )
        return points

    def _warn_unseen_categories(self, points: RealArray) -> None:
        if self.schema is None or not len(self.unseen_columns):
            return
        counts = np.zeros(self.width, int)
        counts[self.unseen_columns] = [
            (points.values[:, j] == 1).sum() for j in self.unseen_columns
        ]
        for k, categories in self.schema.list_categorical_fields():
            pairs = zip(categories, counts[self.schema.get_encoded_slice(k)], strict=True)
            _warn_new_categories(self.schema.format_field(k), {name: n for name, n in pairs if n})


def _select_by_name[T](entries: Mapping[str, T], names: tuple[str, ...] | None) -> list[T]:
    """Return the values of ``entries`` in the order of the model's column ``names``."""
    if not names:
        raise ValueError("the model's columns have no names, so pass the rows of X as lists")
    for name in names:
        if name not in entries:
            raise ValueError(f"X has no column {name!r}; it has {', '.join(map(str, entries))}")
    return [entries[name] for name in names]


def _to_row_sequence(X: NewRows | RealArray, names: tuple[str, ...] | None) -> NewRows | RealArray:
    """Convert a single row, a dictionary of columns or a list of dictionaries to a table."""
    if isinstance(X, Mapping) and not is_one_row(X):
        columns = _select_by_name(X, names)
        if len({len(column) if np.ndim(column) else None for column in columns}) > 1:
            raise ValueError("the columns of X have different lengths")
        return list(zip(*columns, strict=True))
    if isinstance(X, Mapping):
        return [_select_by_name(X, names)]
    if isinstance(X, (list, tuple)) and X and isinstance(X[0], Mapping):
        return [_select_by_name(row, names) if isinstance(row, Mapping) else row for row in X]
    if is_one_row(X):
        return X.to_frame().T if is_series(X) else [X]
    return X


def _apply_header(
    X: NewRows | RealArray, names: tuple[str, ...] | None, schema: Schema | None
) -> NewRows | RealArray:
    """Attach the header of an annotated array or list of rows, if it differs from the model's."""
    arrays = X if isinstance(X, (list, tuple)) and X and isinstance(X[0], AnnotatedArray) else [X]
    header = arrays[0].header if isinstance(arrays[0], AnnotatedArray) else None
    if header is None or get_origin(X) is not None:
        return X
    if header.names and names:
        is_aligned = header.names == names
    else:
        is_aligned = not (schema and header.schema) or header.schema.is_compatible_with(schema)
    if is_aligned:
        return X
    if not has_common_header(arrays):
        raise ValueError(
            "X comes from a table whose columns are not in the model's order, through an "
            "operation that may have moved them. Select its rows by indexing, or pass "
            "numpy.asarray(X) if it has the model's columns now"
        )
    allow_missing = bool(header.schema and header.schema.imputes)
    points = validate_matrix(np.atleast_2d(np.asarray(X)), allow_missing=allow_missing)
    return replace(points, names=header.names, schema=header.schema)


def _decode_fields(points: RealArray, schema: Schema) -> list[Array] | None:
    """
    Return the cells of each field of ``schema``, or ``None`` if ``points`` needs no re-encoding.

    The schema of ``points`` may have other categories, or may have excluded some of the fields.
    """
    actual, unused = points.schema, points.unused_columns or {}
    if actual is None or actual.is_compatible_with(schema):
        return None
    indices = actual.find_file_columns(FEATURE) or range(len(actual.fields))
    cells = {index: _decode_field(points, actual, k) for k, index in enumerate(indices)}
    if schema.names and actual.names:
        by_name = {str(actual.file[index][0]): column for index, column in unused.items()}
        by_name |= dict(zip(actual.names, cells.values(), strict=True))
        return _select_by_name(by_name, schema.names)
    if len(cells) < len(schema.fields):
        cells |= {j: unused[j] for j in actual.find_file_columns(EXCLUDED) if j in unused}
    return _check_field_count([cells[index] for index in sorted(cells)], schema)


def _decode_field(points: RealArray, schema: Schema, field_index: int) -> Array:
    """Invert :func:`encode_fields` for one field."""
    categories = schema.fields[field_index].categories
    if categories is None:
        column = points.select_columns([schema.starts[field_index]])
        return (column.values if column.source is None else column.source)[:, 0]
    block = points.values[:, schema.get_encoded_slice(field_index)]
    codes = np.where(block.sum(axis=1) == 1, block.argmax(axis=1), -1)
    return to_object_array([*categories, None])[codes]


def _extract_fields(X: NewRows, schema: Schema) -> list[Array] | None:
    """Return the cells of each field of ``schema``, or ``None`` if ``X`` is already encoded."""
    if is_sparse(X) or not (schema.has_categories or schema.imputes):
        return None
    names, encoded_names = get_column_names(X), schema.get_encoded_names()
    if is_frame(X) and names and schema.names and encoded_names:
        if set(encoded_names) <= set(names) and schema.has_categories:
            return None
        return _select_by_name({name: X[name].to_numpy() for name in names}, schema.names)
    cells = to_cell_array(X, "X")
    if cells.ndim != 2 or not len(cells):
        return None
    has_text = any(isinstance(cell, str) for cell in cells[0])
    is_encoded = cells.shape[1] == schema.starts[-1] and not has_text and schema.has_categories
    return None if is_encoded else _check_field_count(list(cells.T), schema)


def _check_field_count(columns: list[Array], schema: Schema) -> list[Array]:
    if len(columns) != len(schema.fields):
        raise ValueError(
            f"X has {len(columns)} columns, but the model was fitted on {len(schema.fields)}"
        )
    return columns


def _encode_columns(columns: Sequence[Array], schema: Schema) -> RealArray:
    """Encode one array of cells per field, and warn about categories that ``schema`` lacks."""
    categorical = []
    for k, categories in schema.list_categorical_fields():
        column = _read_categorical(columns[k], schema, k)
        counts = zip(column.categories, column.count_rows(), strict=True)
        new_counts = {name: count for name, count in counts if name not in categories}
        _warn_new_categories(schema.format_field(k), new_counts)
        categorical.append(column)
    return encode_fields(schema, validate_numeric_fields(schema, columns), categorical)


def _read_categorical(cells: Array, schema: Schema, field_index: int) -> CategoricalColumn:
    """Factorize the ``cells`` of a field, with the spellings of its categories in ``schema``."""
    categories = schema.fields[field_index].categories or ()
    column = CategoricalColumn.from_cells(to_object_array(cells), categories)
    column = column.restore_leading_zeros(categories)
    return column.merge_spellings(categories) if schema.spellings == "merge" else column


def _warn_new_categories(field_name: str, row_counts: Mapping[str, int]) -> None:
    if row_counts:
        total = sum(row_counts.values())
        warnings.warn(
            f"column {field_name} has {join_truncated([*map(repr, row_counts)], 5)} in {total:,} "
            f"row{'s' if total > 1 else ''}, which no training row had; a new category is encoded "
            "as all zeros",
            NewCategoryWarning,
            stacklevel=2,
        )


@dataclass(frozen=True, eq=False)
class Scaling:
    """The map ``x -> (x - shift) / unit``, in floating point."""

    method: str
    shift: Array
    unit: Array

    @classmethod
    def fit(cls, method: str, X: Matrix, weights: Array) -> Scaling:
        """Fit mean 0 and variance 1, or the range [-1, 1]. A sparse ``X`` is never shifted."""
        if not weights.all():
            X, weights = X[weights > 0], weights[weights > 0]
        low, high = (to_dense(extreme).ravel() for extreme in (X.min(axis=0), X.max(axis=0)))
        if method == "range":
            shift, unit = (high + low) / 2, (high - low) / 2
            if is_sparse(X):
                unit = np.maximum(high, -low)
        else:
            shift, variance = compute_moments(X, weights)
            unit = np.sqrt(variance)
        if is_sparse(X):
            shift = np.zeros_like(shift)
        return cls(method, shift, np.where(_is_constant(low, high), 1.0, unit))

    def __call__(self, points: RealArray) -> RealArray:
        X = points.values
        if is_sparse(X) and not self.shift.any():
            X = X.copy()
            X.data /= self.unit[X.indices]
            return RealArray(X, None, points.names)
        return RealArray((to_dense(X) - self.shift) / self.unit, None, points.names)


def _is_constant(low: Array, high: Array) -> Array:
    """Return a mask of the columns whose range is within float64 or float32 rounding error."""
    bounds = np.array([low, high])
    with np.errstate(over="ignore"):
        fits_float32 = (bounds.astype(np.float32) == bounds).all(axis=0)
        is_float32 = fits_float32 & (bounds % 1 != 0).any(axis=0)
    tolerance = np.where(is_float32, 8 * np.finfo(np.float32).eps, 32 * np.finfo(float).eps)
    magnitude = np.abs(bounds).max(axis=0)
    # The rounding error of a difference of larger numbers.
    is_cancellation = high - low <= np.minimum(1e-11 * magnitude, 1e-6)
    return (high - low <= tolerance * magnitude) | is_cancellation


def describe_scale_imbalance(points: RealArray) -> str | None:
    """Return a note if the standard deviations of two dense features differ by a factor of 100."""
    X = points.values
    if is_sparse(X):
        return None
    sample = X[:: 1 + len(X) // 2000]
    with np.errstate(all="ignore"):
        std = np.ma.masked_invalid(sample).std(axis=0).filled(0)
    is_constant = _is_constant(np.fmin.reduce(sample), np.fmax.reduce(sample))
    varying = np.flatnonzero((std > 0) & ~is_constant)
    if not len(varying):
        return None
    largest, smallest = varying[std[varying].argmax()], varying[std[varying].argmin()]
    has_common_unit = std[largest] < 3 * np.median(std[varying]) and len(varying) > 50  # as pixels
    if std[largest] < 100 * std[smallest] or has_common_unit:
        return None
    a, b = (repr(points.names[j]) if points.names else f"x{j + 1}" for j in (largest, smallest))
    return (
        f"The features have very different scales: the standard deviation of {a} is "
        f"{std[largest]:.3g}, and that of {b} is {std[smallest]:.3g}. To let each count alike, "
        "train with scale='standard'."
    )
