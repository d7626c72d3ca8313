"""Feature extraction from objects such as strings, graphs and permutations."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sage_svm import limits
from sage_svm.io.arrays import RealArray, validate_matrix
from sage_svm.io.containers import is_frame, is_series, to_dense
from sage_svm.io.scalars import to_object_array
from sage_svm.utils import progress
from sage_svm.utils.typing import Array


class FeatureVocabulary:
    """A map from feature keys to column indices, in order of first occurrence."""

    def __init__(self, keys: Iterable[Hashable] = ()) -> None:
        self._column_by_key = {key: column for column, key in enumerate(keys)}

    def __len__(self) -> int:
        return len(self._column_by_key)

    def list_keys(self) -> list[Hashable]:
        """Return the keys in column order."""
        return list(self._column_by_key)

    def copy(self) -> FeatureVocabulary:
        """Return an independent copy."""
        other = FeatureVocabulary()
        other._column_by_key = self._column_by_key.copy()
        return other

    def map_to_columns(self, keys: Iterable[Hashable]) -> Array:
        """Return the column index of each key, and append the keys that are new."""
        mapping = self._column_by_key
        return np.array([mapping.setdefault(key, len(mapping)) for key in keys], np.int64)


@dataclass(frozen=True, eq=False)
class ObjectFeatures:
    """One feature row per object. If ``is_keyed``, other objects can add vocabulary columns."""

    rows: RealArray
    is_keyed: bool


def is_object_sequence(X: object) -> bool:
    """Return whether ``X`` is a sequence of objects, rather than one, possibly iterable, object."""
    if isinstance(X, Iterator):  # a Sage permutation has __next__ too
        return iter(X) is X
    return isinstance(X, (list, tuple, range, np.ndarray, RealArray)) or is_series(X)


def validate_objects(X: object) -> list[object]:
    """Return the objects of a finite, nonempty collection. Those of a data frame are its rows."""
    is_infinite = hasattr(X, "cardinality") and str(X.cardinality()) == "+Infinity"
    if isinstance(X, (str, Mapping, set, frozenset)) or is_infinite or not np.iterable(X):
        raise TypeError(f"X must be a list of objects, not {type(X).__name__}")
    items = [row for _, row in X.iterrows()] if is_frame(X) else list(X)
    if not items:
        raise ValueError("X has no rows")
    return items


def map_objects[T](function: Callable[..., T], X: Sequence[object]) -> list[T]:
    """Apply ``function`` to each object, and add the row index as a note to any exception."""
    results = []
    for row, item in enumerate(X):
        progress.report_step()
        try:
            results.append(function(item))
        except Exception as error:
            error.add_note(f"This was at row {row} of X, which is a {type(item).__name__}.")
            raise
    return results


def extract_features(
    phi: Callable[..., Iterable[object]],
    X: Sequence[object],
    vocabulary: FeatureVocabulary,
    names: Sequence[str] | None = None,
) -> ObjectFeatures:
    """Apply the feature map ``phi``, which returns vectors, dictionaries or single numbers."""

    def evaluate_phi(item: object) -> dict[object, object] | list[object]:
        """Return a copy of ``phi(item)``, since ``phi`` may reuse its result."""
        value = phi(item)
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, (str, set, frozenset)) or value is None:
            raise TypeError(f"phi must return a vector or a dictionary, not {type(value).__name__}")
        return (
            list(value) if np.iterable(value) and not isinstance(value, numbers.Real) else [value]
        )

    values = map_objects(evaluate_phi, X)
    dictionaries = [value for value in values if isinstance(value, dict)]
    if len(dictionaries) == len(values):
        return ObjectFeatures(_encode_dictionaries(dictionaries, vocabulary), True)
    if dictionaries:
        raise TypeError("phi returns a dictionary for some objects, and a vector for others")
    rows = validate_matrix(values, "phi(X)")
    if names and not len(set(names)) == len(names) == rows.values.shape[1]:
        raise ValueError(
            f"phi returns {rows.values.shape[1]} features, so names must have that many distinct "
            f"entries, not {list(names)}"
        )
    return ObjectFeatures(replace(rows, names=tuple(names) if names else None), False)


def _encode_dictionaries(
    dictionaries: Sequence[dict[object, object]], vocabulary: FeatureVocabulary
) -> RealArray:
    """Return one row per dictionary: CSR if float64 represents every value, else dense."""
    from scipy.sparse import csr_matrix

    columns = vocabulary.map_to_columns(key for dictionary in dictionaries for key in dictionary)
    rows = np.arange(len(dictionaries)).repeat([*map(len, dictionaries)])
    cells = to_object_array(cell for dictionary in dictionaries for cell in dictionary.values())
    shape = len(dictionaries), len(vocabulary)
    if all(map(_is_double, cells)):
        return RealArray(csr_matrix((cells.astype(float), (rows, columns)), shape))
    limits.EXACT_ENTRIES.check(shape[0] * shape[1])
    matrix = np.zeros(shape, object)
    matrix[rows, columns] = cells
    return validate_matrix(matrix, "phi(X)")


def _is_double(cell: object) -> bool:
    """Return whether ``cell`` is finite and denotes the same number after conversion to float64."""
    if isinstance(cell, float):
        return abs(cell) < np.inf
    return isinstance(cell, numbers.Integral) and abs(int(cell)) < 2**53


def concatenate_columns(blocks: Sequence[RealArray]) -> RealArray:
    """Stack ``blocks`` horizontally, without their column names."""
    from scipy.sparse import csr_matrix, hstack

    first = blocks[0].values
    is_single = len(blocks) == 1 and blocks[0].lazy_source is None and isinstance(first, np.ndarray)
    if is_single and first.size <= 4 * np.count_nonzero(first):  # the result would be dense
        return RealArray(first)
    X = hstack([csr_matrix(block.values) for block in blocks], format="csr")
    X.eliminate_zeros()
    X.sort_indices()
    if all(block.source is None or all(map(_is_double, block.source.flat)) for block in blocks):
        is_dense = X.shape[0] * X.shape[1] <= max(4 * X.nnz, 2**12)
        return RealArray(to_dense(X) if is_dense else X)
    return RealArray(to_dense(X), np.hstack([block.to_exact_array() for block in blocks]))
