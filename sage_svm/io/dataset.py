"""Datasets: rows with their labels, train-test splits, and synthetic examples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex

import numpy as np

from sage_svm.io.arrays import (
    AnnotatedArray,
    RealArray,
    encode_labels,
    validate_matrix,
    validate_table,
)
from sage_svm.io.containers import check_length, flatten_labels, is_sparse
from sage_svm.io.preprocessing import describe_scale_imbalance
from sage_svm.io.scalars import validate_integer, validate_number
from sage_svm.io.schema import CategoricalColumn
from sage_svm.utils.typing import Array, Column, Number, Rows


class Dataset:
    """
    A table ``X`` and its labels ``y``. It unpacks as that pair.

    ``X`` is a NumPy array, or a SciPy matrix for sparse data. Until it is modified, it keeps its
    column names, its categories and any digits that floats cannot represent. ``notes`` record what
    the reader excluded or inferred.

    INPUT:

    - ``missing`` -- ``'drop'`` removes the rows with a missing cell. ``'impute'`` removes only the
      rows with no label, and keeps other missing cells as NaN, which each problem imputes from its
      own training rows.
    - ``spellings`` -- ``'merge'`` or ``'keep'``, for categories such as ``'Red'`` and ``'red'``

    EXAMPLES::

        sage: from sage_svm import *
        sage: X, y = Dataset([[0, 1], [2, 3]], ['a', 'b'])
        sage: X.shape, list(y)
        ((2, 2), ['a', 'b'])
        sage: Dataset([[0], [None], [2]], ['a', 'a', 'b'], missing='drop')
        Dataset of 2 rows and 1 feature, with 2 distinct labels
        Left out for a missing cell: 1 of 3 rows.
    """

    def __init__(
        self,
        X: Rows | RealArray,
        y: Column | RealArray | None = None,
        label_name: str | None = None,
        notes: Sequence[str] = (),
        *,
        missing: str | None = None,
        spellings: str | None = None,
    ) -> None:
        points, self.notes = validate_table(X, missing, spellings), tuple(notes)
        if isinstance(y, RealArray):
            y = y.to_annotated_array()
        self.y: Array | None
        if y is None or (isinstance(y, AnnotatedArray) and y.ndim == 1):
            self.y = y
        else:
            self.y = flatten_labels(y, len(points))
        if self.y is not None:
            check_length("y", len(self.y), len(points))
        if missing and not is_sparse(points.values):
            points = self._drop_incomplete_rows(points, missing)
        self.X = points.to_annotated_array()
        self.feature_names, self.label_name = points.names, label_name

    def _drop_incomplete_rows(self, points: RealArray, missing: str) -> RealArray:
        """Drop the rows that the policy ``missing`` excludes, and record their count in a note."""
        is_missing = points.get_missing_mask()
        is_dropped = np.asarray(is_missing.any(axis=1)) & (missing == "drop")
        if self.y is not None and self.y.dtype.kind == "f":
            is_dropped |= np.isnan(self.y)
        elif self.y is not None and self.y.dtype.kind in "OUT":
            is_dropped |= CategoricalColumn.from_cells(self.y).missing_mask
        if is_dropped.all():
            raise ValueError(
                "every row has a missing cell, so none would be left; pass missing='impute'"
            )
        if is_dropped.any():
            reason = "a missing cell" if missing == "drop" else "having no label"
            self.notes += (f"Left out for {reason}: {is_dropped.sum():,} of {len(points):,} rows.",)
            points, is_missing = points.select_rows(~is_dropped), is_missing[~is_dropped]
            self.y = None if self.y is None else self.y[~is_dropped]
        if is_missing.any():
            self.notes += (f"Missing cells, for training rows to fill in: {is_missing.sum():,}.",)
        return points

    def __len__(self) -> int:
        return int(self.X.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return iter((self.X, self.y))

    def summary(self) -> str:
        """
        Return the dimensions and the notes.

        EXAMPLES::

            sage: from sage_svm import *
            sage: blobs(100).summary()
            'Dataset of 100 rows and 2 features, with 2 distinct labels'
        """
        labels = "no labels" if self.y is None else f"{len(set(self.y.tolist())):,} distinct labels"
        width = self.X.shape[1]
        size = f"{len(self):,} rows and {width:,} feature{'s' if width > 1 else ''}"
        return "\n".join([f"Dataset of {size}, with {labels}", *self.notes])

    def __repr__(self) -> str:
        lines = [self.summary(), describe_scale_imbalance(validate_matrix(self.X))]
        return "\n".join(filter(None, lines))

    def split(
        self,
        train_fraction: Number = 0.7,
        *,
        shuffle: bool = True,
        stratify: bool | None = None,
        seed: SupportsIndex = 0,
    ) -> tuple[Dataset, Dataset]:
        """
        Partition the rows into a training set and a test set.

        INPUT:

        - ``train_fraction`` -- the fraction of the rows to train on, rounded to the nearest row
        - ``shuffle`` -- if ``False``, the first rows train and the rest test, in the file's order
        - ``stratify`` -- preserve each label's proportion in both sets; by default, unless there
          are so many distinct labels that they must be a regression target
        - ``seed`` -- the seed of the shuffle

        EXAMPLES::

            sage: from sage_svm import *
            sage: train, test = blobs(100).split(7/10)
            sage: len(train), len(test), int(train.y.sum())
            (70, 30, 35)
        """
        n = len(self)
        train_size = int(float(validate_number("train_fraction", train_fraction, 0, 1)) * n + 0.5)
        if not 0 < train_size < n:
            raise ValueError(
                f"train_fraction={train_fraction} of {n} rows leaves one of the sets empty"
            )
        if stratify and not shuffle:
            raise ValueError("stratify=True requires shuffle=True")
        order = np.arange(n)
        if shuffle:
            np.random.RandomState(validate_integer("seed", seed, 0)).shuffle(order)
        is_train = np.arange(n) < train_size
        if shuffle and stratify is not False and self.y is not None:
            codes = encode_labels(self.y, n).codes[order]
            if stratify or codes.max() < min(train_size, max(n // 4, 2), 1000):
                is_train = _select_stratified(codes, train_size)
        points = validate_matrix(self.X)

        def select_rows(rows: Array) -> Dataset:
            y = None if self.y is None else self.y[rows]
            return Dataset(points.select_rows(rows), y, self.label_name)

        return select_rows(order[is_train]), select_rows(order[~is_train])


def _select_stratified(codes: Array, size: int) -> Array:
    """
    Return a mask of ``size`` rows: the first of each class, in proportion, and at least one each.

    Row k (from 0) of a class of m rows has the sort key (k + 1/2) / m, but row 0 has the key 0.
    """
    counts, by_class = np.bincount(codes), np.argsort(codes, kind="stable")
    rank = np.empty(len(codes))
    rank[by_class] = np.arange(len(codes)) - np.repeat(np.cumsum(counts) - counts, counts)
    sort_keys = np.where(rank == 0, 0, (rank + 0.5) / counts[codes])
    is_selected = np.zeros(len(codes), bool)
    is_selected[np.argsort(sort_keys, kind="stable")[:size]] = True
    return is_selected


def _draw_samples(
    rows: SupportsIndex, seed: SupportsIndex, class_count: int
) -> tuple[Array, Array, Array]:
    """Return labels, Gaussian noise and uniform variates. ``RandomState`` streams are frozen."""
    random = np.random.RandomState(validate_integer("seed", seed, 0))
    rows = validate_integer("rows", rows, class_count)
    return np.arange(rows) % class_count, random.normal(size=(rows, 2)), random.uniform(size=rows)


def blobs(
    rows: SupportsIndex = 100, classes: SupportsIndex = 2, seed: SupportsIndex = 0
) -> Dataset:
    """
    Return slightly overlapping isotropic Gaussian clusters in the plane, to two decimals.

    EXAMPLES::

        sage: from sage_svm import *
        sage: blobs(60, classes=3)
        Dataset of 60 rows and 2 features, with 3 distinct labels
    """
    classes = validate_integer("classes", classes, 2)
    y, noise, _ = _draw_samples(rows, seed, classes)
    angle = 2 * np.pi * (y / classes + 0.6)
    means = np.column_stack([np.cos(angle), np.sin(angle)]) * 1.7 / np.sin(np.pi / classes)
    return Dataset(np.round(means + noise, 2), y)


def moons(rows: SupportsIndex = 100, seed: SupportsIndex = 0) -> Dataset:
    """
    Return two noisy half circles that are not linearly separable, to two decimals.

    EXAMPLES::

        sage: from sage_svm import *
        sage: moons()
        Dataset of 100 rows and 2 features, with 2 distinct labels
    """
    y, noise, uniform = _draw_samples(rows, seed, 2)
    arc = np.column_stack([np.cos(np.pi * uniform) - 0.5, np.sin(np.pi * uniform) - 0.25])
    return Dataset(np.round(arc * (1 - 2 * y)[:, None] + 0.15 * noise, 2), y)
