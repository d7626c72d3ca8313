"""
Encoders that convert a problem's objects to rows, and its object kernel to a kernel on rows.

If every part of the kernel has explicit features, a row holds those features. If a part is a
:class:`~sage_svm.kernels.objects.FunctionKernel`, a row holds the object's kernel values with the
training objects, as for a precomputed kernel.
"""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Self

import numpy as np

from sage_svm import limits
from sage_svm.io.arrays import RealArray, validate_matrix
from sage_svm.io.containers import is_sparse
from sage_svm.io.features import (
    FeatureVocabulary,
    ObjectFeatures,
    concatenate_columns,
    is_object_sequence,
    map_objects,
    validate_objects,
)
from sage_svm.io.scalars import (
    find_irrationals,
    to_exact,
    to_exact_array,
    to_float,
    to_object_array,
)
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.compiled_forms import DOT, MANHATTAN
from sage_svm.kernels.composite import (
    Composite,
    NormalisedKernel,
    OnColumns,
    SumKernel,
    Valuation,
    apply_scale,
    compute_rounded_scale,
    require_positive_diagonal,
)
from sage_svm.kernels.objects import (
    ExplicitKernel,
    FunctionKernel,
    lift_to_objects,
    list_object_kernels,
)
from sage_svm.kernels.standard import LinearKernel, PrecomputedKernel
from sage_svm.utils.typing import Array

_UNSEEN_WIDTH = 4
"""Columns for features absent from the training objects. See :func:`_compress_unseen_features`."""

_SYMMETRY_CHECK_OBJECTS = 30  # objects on which a kernel function is checked for symmetry


class ObjectEncoder:
    """Base class of the encoders of the user's ``kernel`` and the training ``objects``."""

    kernel: Kernel
    objects: Sequence[object] | None

    def encode_objects(self, X: Sequence[object]) -> RealArray:
        """Encode a sequence of objects as rows."""
        raise NotImplementedError

    def encode_input(self, X: object) -> RealArray:
        """Encode one object or a list of objects. Rows that are already encoded pass through."""
        if isinstance(X, RealArray):
            return X
        return self.encode_objects(validate_objects(X) if is_object_sequence(X) else [X])

    def attach_objects(self, X: object) -> Self:
        """
        Return the encoder with the training objects ``X``, for a model saved without them.

        Raise ``ValueError`` if the rows of ``X`` would not reproduce their pairwise kernel values.
        """
        raise NotImplementedError

    def get_input_kernel(self, fitted: Kernel) -> Kernel:
        """Return the user's kernel, with the gamma of the ``fitted`` row kernel."""
        kernel = self.kernel
        if isinstance(kernel, ExplicitKernel) and kernel.kernel.needs_data():
            return kernel.replace_vector_kernel(fitted)
        return kernel

    def replace_vector_kernel(self, kernel: Kernel) -> Kernel:
        """Return the object kernel that ``with_options(kernel=kernel)`` denotes."""
        if kernel.takes_objects:
            return kernel
        parts = list_object_kernels(self.kernel)
        if len(parts) > 1 or not isinstance(parts[0], ExplicitKernel):
            raise ValueError(
                f"kernel={kernel!r} takes vectors, but the rows are objects and "
                f"{self.kernel!r} has no single feature map"
            )
        return parts[0].replace_vector_kernel(kernel)

    def restrict_to_support(self, support: Array) -> Self:
        """Return the encoder reduced to what prediction from the rows ``support`` needs."""
        raise NotImplementedError

    @property
    def fits_gamma(self) -> bool:
        """Return whether the encoder, rather than the row kernel, computes ``gamma='scale'``."""
        return False

    def refit_kernel(self, rows: RealArray, weights: Array) -> Kernel:
        """Return the row kernel with gamma computed from only these ``rows`` and ``weights``."""
        raise NotImplementedError

    def describe_kernel(self) -> str:
        """Return the kernel's description for printed summaries."""
        return repr(self.kernel)


@dataclass(frozen=True, eq=False)
class FeatureBlock:
    """
    The columns of one feature map: ``width`` for training features, then ``unseen_width``.

    Those last columns preserve the norm of the unseen features: the 1-norm if ``is_manhattan``, and
    otherwise the 2-norm.
    """

    features: ExplicitKernel
    vocabulary: FeatureVocabulary
    width: int
    unseen_width: int
    is_manhattan: bool

    def align_columns(self, extracted: ObjectFeatures) -> list[RealArray]:
        """Return the training columns of ``extracted``, then any columns for unseen features."""
        rows, width = extracted.rows, extracted.rows.values.shape[1]
        if not extracted.is_keyed and width != self.width:
            raise ValueError(
                f"{self.features!r} gives {width} features here, but gave {self.width} in "
                "training. Several objects must be given in a list"
            )
        rows = rows.pad_columns(0, self.width)
        known = rows.select_columns(np.arange(self.width)) if width > self.width else rows
        if not self.unseen_width:
            return [known]
        unseen = rows.select_columns(np.arange(self.width, width))
        return [known, _compress_unseen_features(unseen, self.is_manhattan)]


def _compress_unseen_features(unseen: RealArray, is_manhattan: bool) -> RealArray:
    """
    Return four columns in which each row has the norm of its ``unseen`` features.

    These features are zero in all training rows, so a kernel depends only on their norm. By
    Lagrange's theorem a rational is the sum of four squares of rationals, so the rows stay exact.
    """
    from sage_svm.kernels.symbolic_ring import compress_to_four_entries

    compressed, X = np.zeros((len(unseen), _UNSEEN_WIDTH), object), unseen.values
    for row in np.unique(X.nonzero()[0]):
        if is_sparse(X):
            values = to_exact_array(X.data[X.indptr[row] : X.indptr[row + 1]])
        else:
            values = unseen.select_rows([row]).to_exact_array()[0]
        compressed[row] = compress_to_four_entries(values, is_manhattan)
    return validate_matrix(compressed)


@dataclass(frozen=True, eq=False)
class ExplicitFeatureEncoder(ObjectEncoder):
    """Encodes an object as the concatenation of its feature blocks."""

    kernel: Kernel
    objects: Sequence[object] | None
    blocks: Sequence[FeatureBlock]

    @classmethod
    def fit(
        cls, kernel: Kernel, X: Sequence[object], weights: Array, needs_norms: bool
    ) -> tuple[Self, RealArray, Kernel]:
        """
        Return the encoder, the rows of ``X`` and the row kernel.

        ``needs_norms`` means that the decision function has a term in K(x, x).
        """
        parts = _list_explicit_kernels(kernel)
        needs_norms = needs_norms or _uses_norms(kernel, parts)
        blocks: list[FeatureBlock] = []
        tables: list[list[RealArray]] = []
        for part in parts:
            if _find_block(part, blocks) is not None:
                continue
            vocabulary = FeatureVocabulary()
            extracted = part.features(X, vocabulary)
            if extracted.is_keyed:
                _check_keyed_features(part, len(vocabulary))
                keys = vocabulary.list_keys()
                names = tuple(map(_format_key, keys)) if part.has_named_features else None
                extracted = replace(extracted, rows=replace(extracted.rows, names=names))
            width = extracted.rows.values.shape[1]
            unseen_width = _UNSEEN_WIDTH * (extracted.is_keyed and needs_norms)
            feature_map = part.strip_vector_kernel()
            block = FeatureBlock(feature_map, vocabulary, width, unseen_width, _is_manhattan(part))
            blocks.append(block)
            tables.append(block.align_columns(extracted))
        row_kernel = _build_row_kernel(kernel, blocks, [table[0] for table in tables], weights)
        rows = concatenate_columns([*itertools.chain(*tables)])
        rows = replace(rows, names=_collect_feature_names(tables))
        return cls(kernel, X, blocks), rows, row_kernel

    @property
    def fits_gamma(self) -> bool:
        parts = _list_explicit_kernels(self.kernel)
        has_own_columns = len(self.blocks) > 1 or len(self.blocks[0].vocabulary) > 0
        return has_own_columns and any(part.kernel.needs_data() for part in parts)

    def refit_kernel(self, rows: RealArray, weights: Array) -> Kernel:
        tables, start = [], 0
        for block in self.blocks:
            table = rows.as_doubles().select_columns(np.arange(start, start + block.width))
            used = np.unique(table.values.nonzero()[1])  # these rows have no other keys
            if len(block.vocabulary) and len(used):
                table = table.select_columns(used)
            tables.append(table)
            start += block.width + block.unseen_width
        kernel = _build_row_kernel(self.kernel, self.blocks, tables, weights)
        return kernel.fitted(tables[0].values, weights)

    def encode_objects(self, X: Sequence[object]) -> RealArray:
        extracted = (
            block.align_columns(block.features.features(X, block.vocabulary.copy()))
            for block in self.blocks
        )
        return concatenate_columns([*itertools.chain(*extracted)])

    def attach_objects(self, X: object) -> Self:
        training_objects = validate_objects(X)
        for block in self.blocks:
            vocabulary = block.vocabulary.copy()
            block.features.features(training_objects, vocabulary)
            if len(vocabulary) > len(block.vocabulary):
                raise ValueError(
                    "X has features that no training object had: this is not the model's data"
                )
        return replace(self, objects=training_objects)

    def restrict_to_support(self, support: Array) -> Self:
        return replace(self, objects=None)


def _list_explicit_kernels(kernel: Kernel) -> list[ExplicitKernel]:
    return [part for part in list_object_kernels(kernel) if isinstance(part, ExplicitKernel)]


def _collect_metrics(part: ExplicitKernel) -> set[int | None]:
    """Return the metrics of the non-composite kernels in the vector kernel of ``part``."""
    return {k.metric for k in part.kernel.pieces() if not isinstance(k, Composite)}


def _uses_norms(kernel: Kernel, parts: Sequence[ExplicitKernel]) -> bool:
    """Return whether a value can depend on features that only one of the two objects has."""
    roots = [kernel, *(part.kernel for part in parts)]
    if any(isinstance(k, NormalisedKernel) for root in roots for k in root.pieces()):
        return True
    return any(_collect_metrics(part) != {DOT} for part in parts)


def _is_manhattan(part: ExplicitKernel) -> bool:
    return MANHATTAN in _collect_metrics(part)


def _check_keyed_features(part: ExplicitKernel, key_count: int) -> None:
    """Raise ``ValueError`` unless the vector kernel of ``part`` supports dictionary features."""
    metrics = _collect_metrics(part)
    if not key_count:
        raise ValueError(f"{part.strip_vector_kernel()!r} finds no features in any of the objects")
    if None in metrics:
        raise ValueError(f"{part.kernel!r} needs features in a vector, not in a dictionary")
    if MANHATTAN in metrics and len(metrics) > 1:
        raise ValueError(
            f"{part.kernel!r} mixes the Manhattan metric with another on dictionary features; "
            "apply each part with on(), and then combine them"
        )


def _find_block(part: ExplicitKernel, blocks: Sequence[FeatureBlock]) -> int | None:
    key = part.strip_vector_kernel(), _is_manhattan(part)
    keys = [(block.features, block.is_manhattan) for block in blocks]
    return keys.index(key) if key in keys else None


def _build_row_kernel(
    kernel: Kernel, blocks: Sequence[FeatureBlock], tables: Sequence[RealArray], weights: Array
) -> Kernel:
    """Return the row kernel, with each part's vector kernel restricted to its block's columns."""
    boundaries = np.cumsum([0, *(block.width + block.unseen_width for block in blocks)]).tolist()

    def restrict_to_block(part: Kernel) -> Kernel:
        assert isinstance(part, ExplicitKernel)
        index = _find_block(part, blocks) or 0
        vector_kernel = part.get_vector_kernel(blocks[index].width)
        if vector_kernel.needs_data() and boundaries[-1] > blocks[index].width:
            scale = compute_rounded_scale(tables[index].values, weights)  # from this block only
            vector_kernel = apply_scale(vector_kernel, scale)
        if len(blocks) == 1:
            return vector_kernel
        return OnColumns(vector_kernel, boundaries[index], boundaries[index + 1])

    row_kernel = lift_to_objects(kernel).mapped(restrict_to_block)
    terms = [k for k in row_kernel.pieces() if not isinstance(k, (SumKernel, OnColumns))]
    return LinearKernel() if terms == [LinearKernel()] * len(blocks) else row_kernel


def _format_key(key: object) -> str:
    return " ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def _collect_feature_names(tables: Sequence[Sequence[RealArray]]) -> tuple[str, ...] | None:
    """Return the feature names if all exist and are distinct, else ``None``."""
    names: list[str] = []
    for known, *unseen in tables:
        if not known.names:
            return None
        names += known.names
        if unseen:
            names += [f"unseen_{len(names) + index + 1}" for index in range(_UNSEEN_WIDTH)]
    return tuple(names) if len(set(names)) == len(names) else None


def fit_object_encoder(
    kernel: Kernel, X: Sequence[object], weights: Array, needs_norms: bool
) -> tuple[ObjectEncoder, RealArray, Kernel]:
    """Return the encoder of the training objects ``X``, their rows and the row kernel."""
    if not any(isinstance(part, FunctionKernel) for part in kernel.pieces()):
        return ExplicitFeatureEncoder.fit(kernel, X, weights, needs_norms)
    if needs_norms:
        raise ValueError(
            "the decision function needs K(x, x) at each row to predict, which a table of a "
            "FunctionKernel's values does not give; use a FeatureKernel"
        )
    limits.FUNCTION_ROWS.check(len(X))
    for part in _list_explicit_kernels(kernel):
        if part.kernel.needs_data():
            raise ValueError(
                f"gamma must be a number in {part!r}: 'scale' is unavailable with a FunctionKernel"
            )
    encoder = KernelMatrixEncoder(kernel, X, np.arange(len(X)), len(X))
    return encoder, encoder.encode_objects(X), PrecomputedKernel()


@dataclass(frozen=True, eq=False)
class KernelMatrixEncoder(ObjectEncoder):
    """
    Encodes an object as its kernel values with the ``size`` training objects.

    Only the ``objects`` at ``indices`` are kept. The other columns are 0.
    """

    kernel: Kernel
    objects: Sequence[object]
    indices: Array
    size: int

    def encode_objects(self, X: Sequence[object]) -> RealArray:
        if not len(self.objects):
            return RealArray(np.zeros((len(X), self.size)))
        if isinstance(self.kernel, FunctionKernel):  # its values need no further arithmetic
            values = _tabulate_function(self.kernel, X, self.objects)
        else:
            valuation = _create_object_valuation(self.kernel.is_rational)
            with np.errstate(all="ignore"):
                kernel = lift_to_objects(self.kernel)
                values = np.asarray(valuation.compute_values(kernel, X, self.objects))
        if len(self.indices) < self.size:
            values, kept_values = np.zeros((len(X), self.size), values.dtype), values
            values[:, self.indices] = kept_values
        return validate_matrix(_cast_integers_to_doubles(values), "the kernel's values")

    def attach_objects(self, X: object) -> Self:
        objects = validate_objects(X)
        if len(objects) == self.size:
            encoder = replace(self, objects=objects, indices=np.arange(self.size))
            expected = self.encode_objects(objects).select_columns(self.indices)
            if expected.is_same(encoder.encode_objects(objects).select_columns(self.indices)):
                return encoder
        raise ValueError("X must be the model's training objects, in their original order")

    def restrict_to_support(self, support: Array) -> Self:
        kept = np.flatnonzero(np.isin(self.indices, support))
        objects = [self.objects[k] for k in kept.tolist()]
        return replace(self, objects=objects, indices=self.indices[kept])

    def describe_kernel(self) -> str:
        return repr(self.kernel) + ("" if self.kernel.is_rational else ", rounded to doubles,")


def _cast_integers_to_doubles(values: Array) -> Array:
    """Convert exact ``values`` to doubles if they are all integers that doubles represent."""
    if values.dtype != object or find_irrationals(values):
        return values
    is_integral = all(v.denominator == 1 and abs(v) < 2**53 for v in values.flat)
    return values.astype(float) if is_integral else values


def _create_object_valuation(is_exact: bool) -> Valuation[Sequence[object]]:
    def compute_pairwise(part: Kernel, A: Sequence[object], B: Sequence[object]) -> Array:
        if isinstance(part, FunctionKernel):
            values = _tabulate_function(part, A, B)
            return to_exact_array(values) if is_exact else validate_matrix(values).values
        return _tabulate_feature_kernel(part, A, B, is_exact)

    def compute_diagonal(part: Kernel, A: Sequence[object]) -> Array:
        return np.array([compute_pairwise(part, *[[item]] * 2)[0, 0] for item in A])

    def compute_norms(diagonal: Array) -> Array:
        require_positive_diagonal(diagonal)
        return np.sqrt(diagonal)

    number, library = to_exact if is_exact else to_float, SimpleNamespace(sqrt=compute_norms)
    return Valuation(compute_pairwise, compute_diagonal, number, library)


def _tabulate_function(kernel: FunctionKernel, A: Sequence[object], B: Sequence[object]) -> Array:
    """
    Return the kernel values as doubles if that is lossless, and otherwise as exact numbers.

    If ``A is B``, each pair is evaluated once, except that the first few are checked for symmetry.
    """
    k, counts = kernel.k, iter(range(1, len(A) + 1))

    def evaluate_row(item: object) -> Array:
        count = max(next(counts), _SYMMETRY_CHECK_OBJECTS) if A is B else len(B)
        return _to_doubles(to_object_array(k(item, other) for other in B[:count]))

    rows = map_objects(evaluate_row, A)
    values = np.zeros((len(A), len(B)), np.result_type(*{row.dtype for row in rows}))
    for index, row in enumerate(rows):
        values[index, : len(row)] = row
        if A is B and index >= _SYMMETRY_CHECK_OBJECTS:
            values[:index, index] = row[:index]
    table = validate_matrix(values, "the kernel's values")
    if A is B:
        sample = slice(_SYMMETRY_CHECK_OBJECTS)
        try:
            PrecomputedKernel().check_training_rows(table.values[sample, sample])
        except ValueError as error:
            raise ValueError(f"{kernel!r} must be symmetric: {error}") from None
    return values if table.lazy_source is None else to_exact_array(values)


def _to_doubles(cells: Array) -> Array:
    """Convert ``cells`` to doubles if all are floats or integers below `2^{53}` in magnitude."""
    if all(issubclass(kind, (float, numbers.Integral)) for kind in set(map(type, cells))):
        with contextlib.suppress(OverflowError):
            doubles = cells.astype(float)
            if not (np.abs(doubles) >= 2**53).any():
                return doubles
    return cells


def _tabulate_feature_kernel(
    part: Kernel, A: Sequence[object], B: Sequence[object], is_exact: bool
) -> Array:
    assert isinstance(part, ExplicitKernel)
    rows = part.features([*A, *B], FeatureVocabulary()).rows.pad_columns(0, 1)
    kernel = part.get_vector_kernel(rows.values.shape[1])
    if not is_exact:
        return kernel.block(rows.values[: len(A)], rows.values[len(A) :])
    X = rows.to_exact_array().T
    values = kernel.formula(X[:, : len(A), None], X[:, None, len(A) :], to_exact, np)
    return to_exact_array(values + np.zeros((len(A), len(B)), object))
