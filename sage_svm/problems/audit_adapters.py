"""
Conversion of LIBSVM files, estimators and Sage models to one record, :class:`AuditedModel`.

Kernel estimators and LIBSVM files have multipliers. Linear estimators and saved Sage models may
have only w, so their problem is solved again to obtain a dual point. scikit-learn is imported only
when an estimator is audited.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sage_svm.formulations.base import select_formulation
from sage_svm.formulations.nu_classification import NuClassification
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.targets import DATA_MISMATCH_MESSAGE, DecisionRule, VotingRule
from sage_svm.io.arrays import RealArray, validate_matrix, validate_sample_weight
from sage_svm.io.containers import (
    append_constant_column,
    is_one_row,
    is_sparse,
    to_canonical_csr,
    to_dense,
)
from sage_svm.io.scalars import to_exact, to_exact_array, to_object_array
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.models.base import Model
from sage_svm.models.functions import FittedSubproblem, SubproblemOptimum, build_primal_point
from sage_svm.models.libsvm_format import LIBSVM_LOSSES, LibsvmModel
from sage_svm.problems import create_problem
from sage_svm.utils.typing import Array, Column, Matrix, NewRows, Rows, Scalar
from sage_svm.verification.arithmetic import ArbArithmetic, Arithmetic
from sage_svm.verification.exact_subproblem import get_exact_subproblems
from sage_svm.verification.prediction_bounds import CertifiedModel
from sage_svm.verification.primal_dual import PrimalDualPoint, PrimalPoint

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_BOUND_TOLERANCE = 1e-14  # relative distance within which a multiplier is snapped to its bound
_PENALISED_BIAS_NOTE = (
    "scikit-learn penalises the bias, as the weight of a constant feature, and so does this proof."
)


class AuditedFunction(NamedTuple):
    """
    A ``point`` to verify for one subproblem, and the model's ``decision_values`` at its rows.

    ``decision_values`` is ``None`` for an exact model. ``point`` is ``None`` if the function is a
    ball enclosure of the recomputed optimum.
    """

    spec: ProblemSpec
    subproblem_index: int
    point: PrimalDualPoint | None
    decision_values: Array | None = None


@dataclass(frozen=True, eq=False)
class AuditedModel:
    """
    The input of ``certify_model``. ``get_function`` builds the function with a given index.

    ``optima`` are the recomputed solutions that supply the dual points, if the model has none.
    ``is_rounded`` means that the model is in floating point.
    """

    model: CertifiedModel
    function_count: int
    get_function: Callable[[int], AuditedFunction]
    notes: Sequence[str] = ()
    optima: Sequence[SubproblemOptimum] | None = None
    is_rounded: bool = True


# Models with multipliers


def _adapt_expansions(
    original_spec: ProblemSpec,
    expansions: Sequence[DecisionFunction],
    functions: Sequence[DecisionFunction],
    decision_values: Array,
    model: CertifiedModel,
    notes: Sequence[str] = (),
) -> AuditedModel:
    """
    Adapt a model whose ``expansions`` have its multipliers, and which predicts with ``functions``.

    ``decision_values`` has a column for each function.
    """
    pairs = zip(expansions, functions, strict=True)
    spec, row_map = _append_rounded_vectors(original_spec, [f for e, f in pairs if f is e])

    def get_function(index: int) -> AuditedFunction:
        expansion, function = expansions[index], functions[index]
        if function is expansion:
            function = replace(function, indices=row_map[function.indices])
        point, scale = _build_point(spec, index, expansion, function)
        rows = spec.float_subproblems[index].rows
        values = decision_values[rows[rows < len(original_spec)], index] * float(scale)
        return AuditedFunction(spec, index, point, values)

    return AuditedModel(model, len(functions), get_function, notes)


def _append_rounded_vectors(
    spec: ProblemSpec, functions: Sequence[DecisionFunction]
) -> tuple[ProblemSpec, Array]:
    """
    Return the problem with a row of weight 0 for each support vector that the model rounded.

    Such rows do not change the optimum, but can have coefficients. The second value maps each
    original row to the row that has its coefficient.
    """
    from scipy.sparse import csr_matrix, vstack

    points, row_map, copies = spec.rows, np.arange(len(spec)), []
    original_rows: list[int] = []
    for function in functions if spec.kernel.has_formula else ():
        rows, vectors = function.indices, function.support_vectors
        assert rows is not None and vectors is not None
        errors = np.asarray(abs(points.values[rows] - vectors).sum(axis=1)).ravel()
        new = np.flatnonzero((errors > 0) & (row_map[rows] == rows))
        row_map[rows[new]] = len(spec) + len(original_rows) + np.arange(len(new))
        original_rows += rows[new].tolist()
        copies.append(vectors[new])
    if not original_rows:
        return spec, row_map

    def append_rows(table: RealArray, rows: Matrix) -> RealArray:
        if is_sparse(table.values):
            values = vstack([table.values, csr_matrix(rows)], "csr")
        else:
            values = np.concatenate([table.values, to_dense(rows)])
        if table.source is None:
            return RealArray(values)
        exact_rows = to_exact_array(to_dense(rows))
        return RealArray(values, np.concatenate([table.to_exact_array(), exact_rows]))

    points = append_rows(points, vstack([*map(csr_matrix, copies)]))
    weights = append_rows(spec.sample_weight, np.zeros(len(original_rows)))
    enlarged = spec.select_rows(np.append(np.arange(len(spec)), original_rows))
    return replace(enlarged, points=points, sample_weight=weights), row_map


def _build_point(
    spec: ProblemSpec, index: int, expansion: DecisionFunction, function: DecisionFunction
) -> tuple[PrimalDualPoint, Scalar]:
    """Return the primal-dual point of a positive multiple of ``function``, and that multiple."""
    subproblem = spec.float_subproblems[index]
    is_normalised = isinstance(spec.formulation, NuClassification)
    primal = build_primal_point(function, spec, subproblem.rows)
    coefficients = expansion.scatter_coefficients(len(spec))[subproblem.rows]
    z, scale = subproblem.convert_coefficients(coefficients), 1
    if is_normalised and coefficients.dot(subproblem.sample.target) > 0:
        # LIBSVM divides a nu classifier by its margin. Restore the sum of the multipliers, which
        # the dual's equality constraints fix.
        exact_subproblem = get_exact_subproblems(spec)[index]
        field = exact_subproblem.field
        z = field.lift_decimals(z)
        scale = np.abs(exact_subproblem.qp.totals).sum() / z.dot(subproblem.sample.target)
        z, primal = z * field.create_array([scale]), _rescale_by_margin(primal, field, scale)
    # Any dual point gives valid bounds, so variables within rounding of a bound are snapped to it.
    float_z = z.astype(float)
    at_low, at_high = (
        np.abs(float_z - bound) <= _BOUND_TOLERANCE * np.abs(float_z)
        for bound in (subproblem.qp.low, subproblem.qp.high)
    )
    return PrimalDualPoint(z, at_low, at_high, primal), scale


def _rescale_by_margin(primal: PrimalPoint, field: Arithmetic, rho: Scalar) -> PrimalPoint:
    """Undo the division by ``rho``. The equality multipliers are b - rho and b + rho."""
    weights, coefficients = (
        None if vector is None else field.lift_decimals(vector) * field.create_array([rho])
        for vector in (primal.weights, primal.coefficients)
    )
    bias = field.lift(primal.bias) * rho
    return PrimalPoint(weights, coefficients, equality_multipliers=[bias - rho, bias + rho])


# LIBSVM files


def adapt_libsvm_model(
    model: LibsvmModel,
    X: Rows,
    y: Column | None,
    sample_weight: Column | None,
    parameters: dict[str, object],
) -> AuditedModel:
    """Adapt a LIBSVM model, given the training ``parameters`` that its file does not record."""
    unknown = parameters.keys() - {"C", "nu", "epsilon", "class_weight"}
    if unknown:
        raise TypeError(f"{min(unknown)} is not a parameter of a LIBSVM model")
    required = {"c_svc": None, "epsilon_svr": "epsilon"}.get(model.svm_type, "nu")
    if required and required not in parameters:
        raise ValueError(
            f"a LIBSVM file does not record {required}; pass the value it was trained with"
        )
    options = dict(parameters)
    weighting = {"class_weight": options.pop("class_weight")} if "class_weight" in options else {}
    formulation = select_formulation(model.family, LIBSVM_LOSSES[model.family], options)
    points, vectors = model.align_columns(X)
    spec = ProblemSpec.from_arrays(
        formulation, points, y, model.kernel, sample_weight, None, **weighting
    )
    layout, labels, rule = model.layout, model.labels, spec.rule
    classes, totals = np.zeros(len(layout.support), int), layout.coefficients[0]
    if labels is not None:
        codes = rule.encode_targets(labels, len(labels))
        if sorted(codes) != list(range(rule.one_vs_one_class_count)):
            raise ValueError(f"the model's labels are {labels.tolist()}, which are not those of y")
        classes, totals = np.repeat(codes, layout.counts), np.abs(layout.coefficients).sum(axis=0)

    if model.kernel.has_coordinates:
        support = _match_support_vectors(spec, vectors, classes, totals)
    else:
        support, vectors = to_dense(vectors)[:, 0], None
    functions = layout.list_functions(support, vectors)
    columns = [0]
    if isinstance(rule, VotingRule):
        function_by_pair: dict[tuple[int | None, int], DecisionFunction] = {
            (min(a, b), max(a, b)): f
            if a < b
            else replace(f, coefficients=-f.coefficients, bias=-f.bias)
            for (a, b), f in zip(itertools.combinations(codes, 2), functions, strict=True)
        }
        functions = [function_by_pair[pair] for pair in rule.pairs]
        columns = [sorted(function_by_pair).index(pair) for pair in rule.pairs]
    if "C" not in parameters and "C" in formulation.options():
        spec = spec.replace_options(C=_infer_C(spec, np.abs(layout.coefficients), support))
    predictor, rows = model.build_predictor(X)
    predict = partial(_predict_libsvm_outcomes, model, spec.rule)
    certified = CertifiedModel(spec.rule, len(spec), spec.metadata.prepare_input, predict)
    values = predictor.compute_values(rows)[:, columns]
    return _adapt_expansions(spec, functions, functions, values, certified)


def _compute_row_keys(
    X: Matrix, to_key: Callable[[float], Hashable] = float
) -> list[tuple[Hashable, ...]]:
    """Return a hashable key for each row of ``X``, the same for dense and sparse storage."""
    matrix = to_canonical_csr(X).tolil()
    rows = zip(matrix.rows, matrix.data, strict=True)
    return [(*columns, *map(to_key, values)) for columns, values in rows]


def _match_support_vectors(
    spec: ProblemSpec, vectors: Matrix, classes: Array, coefficients: Array
) -> Array:
    """
    Return a distinct data row for each of ``vectors``: of its class, and equal to eight digits.

    Among duplicate rows, a larger coefficient is matched with a larger target in a regression and
    with a larger sample weight otherwise, as at the optimum.
    """
    to_key = "{:.8g}".format  # as svm-train prints its vectors
    sample, strata = spec.sample, spec.targets.get_strata()
    weights, is_regression = spec.sample_weight.values, sample.target.dtype.kind == "f"
    codes = np.zeros(len(spec), int) if strata is None else strata
    row_keys = _compute_row_keys(spec.rows.values, to_key)
    unmatched: dict[Hashable, collections.deque[int]] = collections.defaultdict(collections.deque)
    for row in np.argsort(sample.target if is_regression else weights, kind="stable"):
        if weights[row]:
            unmatched[codes[row], row_keys[row]].append(row)
    vector_keys, rows = _compute_row_keys(vectors, to_key), np.zeros(len(classes), int)
    for k in np.argsort(-np.abs(coefficients), kind="stable"):
        candidates = unmatched[classes[k], vector_keys[k]]
        if not candidates:
            raise ValueError(DATA_MISMATCH_MESSAGE)
        takes_smallest = is_regression and coefficients[k] < 0
        rows[k] = candidates.popleft() if takes_smallest else candidates.pop()
    return rows


def _infer_C(spec: ProblemSpec, multipliers: Array, rows: Array) -> float:
    """Return the least C at which ``multipliers`` satisfy their box and, with nu, their sum."""
    weights = spec.sample.weights
    min_C = (multipliers / weights[rows]).max(initial=0)
    if nu := spec.formulation.options().get("nu"):
        min_C = max(min_C, multipliers.sum() / (float(nu) * weights.sum()))
    return float(min_C) or 1.0


def _predict_libsvm_outcomes(model: LibsvmModel, rule: DecisionRule, X: NewRows) -> Array:
    predictor, rows = model.build_predictor(X)
    return rule.encode_targets(predictor.predict(rows), rows.shape[0])


# Estimators


def _build_certified_pipeline(
    pipeline: BaseEstimator, spec: ProblemSpec, prepare_rows: Callable[[Rows], RealArray]
) -> CertifiedModel:
    """Return the interface of ``pipeline``. ``prepare_rows`` takes its final step's input."""
    from sage_svm.estimators.conversion import unwrap_final_step

    def unwrap_pipeline(X: NewRows) -> tuple[BaseEstimator, Rows, bool]:
        is_single_row = spec.kernel.has_coordinates and is_one_row(X)
        return unwrap_final_step(pipeline, [X] if is_single_row else X)

    def predict_outcomes(X: NewRows) -> Array:
        estimator, rows, _ = unwrap_pipeline(X)
        labels = estimator.predict(rows)
        return spec.rule.encode_targets(labels, len(labels))

    return CertifiedModel(
        spec.rule, len(spec), lambda X: prepare_rows(unwrap_pipeline(X)[1]), predict_outcomes
    )


def adapt_estimator(
    pipeline: BaseEstimator, X: Rows, y: Column | None, sample_weight: Column | None
) -> AuditedModel:
    """Adapt an estimator of scikit-learn's or of ours, alone or in a pipeline or a search."""
    from sklearn.utils.validation import check_is_fitted

    from sage_svm.estimators import conversion

    estimator, rows, is_transformed = conversion.unwrap_final_step(pipeline, X)
    check_is_fitted(estimator)
    if conversion.is_linear_estimator(estimator):
        return _adapt_linear_estimator(pipeline, estimator, rows, y, sample_weight)
    weighted, notes = conversion.resolve_class_weights(estimator)
    spec, expansions, functions = conversion.read_fitted_estimator(
        weighted, rows, y, sample_weight, is_transformed
    )

    def prepare_rows(rows: Rows) -> RealArray:
        if conversion.has_objects(estimator):
            rows = estimator._validate_rows(rows, reset=False)
        return spec.metadata.prepare_input(rows).as_doubles()

    values = conversion.query_decision_values(estimator, rows, spec)
    model = _build_certified_pipeline(pipeline, spec, prepare_rows)
    return _adapt_expansions(spec, expansions, functions, values, model, notes)


def _adapt_linear_estimator(
    pipeline: BaseEstimator,
    estimator: BaseEstimator,
    X: Rows,
    y: Column | None,
    sample_weight: Column | None,
) -> AuditedModel:
    """Adapt the final ``estimator`` on its input ``X``. scikit-learn penalises the bias."""
    from sage_svm.estimators.base import ValidatingEstimator, broadcast_sample_weight
    from sage_svm.estimators.conversion import build_linear_specs

    is_ours = isinstance(estimator, ValidatingEstimator)
    is_penalised = estimator.fit_intercept and not is_ours
    constant_feature = float(estimator.intercept_scaling) if is_penalised else 0.0

    def prepare_rows(rows: Rows) -> RealArray:
        values = validate_matrix(rows).values  # an estimator converts any input to float64
        if values.shape[1] != estimator.n_features_in_:
            raise ValueError(
                f"X has {values.shape[1]} columns, but the model was fitted on "
                f"{estimator.n_features_in_}"
            )
        if constant_feature:
            values = append_constant_column(values, constant_feature)
        return RealArray(values)

    rows = prepare_rows(X)
    weights = broadcast_sample_weight(sample_weight, len(rows))
    spec, parts = build_linear_specs(estimator, rows, y, weights, False if is_penalised else None)
    if isinstance(spec.rule, VotingRule):
        codes = spec.rule.encode_targets(estimator.classes_, len(estimator.classes_))
        if codes.tolist() != spec.metadata.present_classes:
            raise ValueError(DATA_MISMATCH_MESSAGE)
    values = estimator.decision_function(X) if spec.rule.has_labels else estimator.predict(X)
    values = np.reshape(values, (len(rows), -1))
    models = [create_problem(part.as_doubles()).solve(tol=1e-9) for part in parts]
    optima = [optimum for model in models for optimum in model._get_optima()]
    coefficients = np.atleast_2d(to_dense(estimator.coef_)).astype(float)
    biases = np.zeros(len(optima)) + estimator.intercept_
    extended = estimator._build_predictor().expansion.extended if is_ours else {}

    def get_function(index: int) -> AuditedFunction:
        optimum, w, bias = optima[index], coefficients[index], biases[index]
        if constant_feature:
            primal = PrimalPoint(np.append(w, bias / constant_feature))
        else:
            function = extended.get(index) or DecisionFunction(None, w, bias)
            primal = build_primal_point(function, spec, optimum.solution.rows)
        point = optimum.build_primal_dual_point(primal)
        return AuditedFunction(optimum.spec, optimum.index, point, values[:, index])

    model = _build_certified_pipeline(pipeline, spec, prepare_rows)
    notes = [_PENALISED_BIAS_NOTE] if is_penalised else []
    return AuditedModel(model, len(coefficients), get_function, notes, optima)


# Sage models


def adapt_sage_model(
    model: Model,
    X: Rows,
    y: Column | None,
    sample_weight: Column | None,
    columns: dict[str, object],
) -> AuditedModel | None:
    """Adapt a :class:`Model`, or return ``None`` if it holds this data and can verify itself."""
    functions, metadata = model._functions, model._metadata
    if metadata.object_encoder:
        object_encoder = metadata.object_encoder.attach_objects(X)
        metadata, X = replace(metadata, object_encoder=object_encoder), object_encoder.objects
    first = functions[0]
    spec = _rebuild_problem(model, metadata.prepare_input(X), y, sample_weight, columns)
    if isinstance(first, SubproblemOptimum) and spec is first.spec:
        return None
    precision = 2 * (first.arithmetic.precision or 53)
    reference = create_problem(spec).solve(
        model._is_exact, tol=1e-9, precision=precision, allow_indefinite=first.is_stationary
    )
    optima = [reference._get_optima()[function.index] for function in functions]
    return AuditedModel(
        model._build_certified_model(len(spec), metadata),
        len(functions),
        lambda index: _adapt_sage_function(functions[index], optima[index]),
        optima=optima,
        is_rounded=not model._is_exact,
    )


def _rebuild_problem(
    model: Model,
    rows: RealArray,
    y: Column | None,
    sample_weight: Column | None,
    raw_columns: dict[str, object],
) -> ProblemSpec:
    """Return the problem on ``rows`` with the model's scaling and gamma; its own if identical."""
    metadata, first = model._metadata, model._functions[0]
    unknown = raw_columns.keys() - metadata.formulation.columns
    if unknown:
        raise TypeError(f"the model records its own parameters; omit {', '.join(sorted(unknown))}")
    targets = metadata.targets.from_same_classes(y, len(rows))
    weights = validate_sample_weight(sample_weight, len(rows))
    columns = {
        name: targets.validate_column(cells, name, len(rows)) for name, cells in raw_columns.items()
    }
    if isinstance(first, SubproblemOptimum):
        original = first.spec
        if (
            rows.is_same(original.rows)
            and targets.is_same(original.targets)
            and all(column.is_same(original.columns[name]) for name, column in columns.items())
            and (sample_weight is None or weights.is_same(original.sample_weight))
        ):
            return original
    elif metadata.has_sample_weights and sample_weight is None:
        raise ValueError(
            "the model was fitted with sample_weight, which its file does not hold; pass it"
        )
    missing = set(metadata.formulation.columns) - columns.keys()
    if missing:
        raise ValueError(f"the model was fitted with a column {min(missing)}; pass it by that name")
    spec = ProblemSpec(metadata.formulation, rows, targets, first.kernel, weights, None, columns)
    spec.validate_consistency()
    if spec.metadata.present_classes != metadata.present_classes:
        raise ValueError(DATA_MISMATCH_MESSAGE)
    return spec


def _adapt_sage_function(function: FittedSubproblem, optimum: SubproblemOptimum) -> AuditedFunction:
    """Pair ``function`` with the multipliers of the recomputed ``optimum``."""
    arithmetic, bias, source = function.arithmetic, function.bias, function.decision_function
    spec, row_count = optimum.spec, optimum.row_count
    if function.metadata.kernel.is_linear:
        primal = PrimalPoint(source.compute_weights(spec.feature_count), bias=to_exact(bias))
    else:
        vector_indices, row_indices = _locate_support_vectors(function, optimum)
        coefficients = _accumulate_coefficients(vector_indices, source.coefficients, row_count)
        if isinstance(arithmetic, ArbArithmetic):
            balls = arithmetic.lift(to_object_array([*coefficients, bias]))
            optimal = _accumulate_coefficients(
                row_indices, optimum.solution.coefficients, row_count
            )
            pairs = zip(balls, [*optimal, optimum.bias], strict=True)
            if all(ball.contains_exact(value) for ball, value in pairs):
                return AuditedFunction(spec, optimum.index, None)
            midpoints = arithmetic.get_sort_keys(balls)
            coefficients, bias = midpoints[:-1], midpoints[-1]
        primal = PrimalPoint(None, coefficients, bias=to_exact(bias))
    values = None
    if not function.exact:
        values = function.expansion.compute_values(spec.rows.values[optimum.solution.rows])[:, 0]
    return AuditedFunction(spec, optimum.index, optimum.build_primal_dual_point(primal), values)


def _locate_support_vectors(
    function: FittedSubproblem, optimum: SubproblemOptimum
) -> tuple[Array, Array]:
    """Return the first equal row of ``optimum``, for each support vector and for each row."""
    rows, vectors = optimum.solution.rows, function.decision_function.support_vectors
    assert vectors is not None
    row_keys: list[tuple[Hashable, ...]]
    vector_keys: list[tuple[Hashable, ...]]
    if not function.metadata.kernel.has_coordinates:
        row_keys, vector_keys = [(row,) for row in rows.tolist()], [*map(tuple, vectors.tolist())]
    elif function.exact:
        gram = optimum.exact_subproblem.gram
        row_keys = [*map(tuple, gram.X)]
        vector_keys = [*map(tuple, gram.table.field.lift(vectors))]
    else:
        row_keys = _compute_row_keys(optimum.spec.rows.values[rows])
        vector_keys = _compute_row_keys(vectors)
    first_index = {key: index for index, key in reversed(list(enumerate(row_keys)))}
    if not first_index.keys() >= set(vector_keys):
        raise ValueError(DATA_MISMATCH_MESSAGE)
    vector_indices = np.array([first_index[key] for key in vector_keys], int)
    return vector_indices, np.array([first_index[key] for key in row_keys])


def _accumulate_coefficients(indices: Array, coefficients: Array, row_count: int) -> Array:
    """Sum ``coefficients`` by row index; floats become exact if ``indices`` has duplicates."""
    if coefficients.dtype != object and len(np.unique(indices)) < len(indices):
        coefficients = to_exact_array(coefficients)
    totals = np.zeros(row_count, coefficients.dtype)
    np.add.at(totals, indices, coefficients)
    return totals
