"""
Conversion of models and problems to records, and back.

A *record* is nested dictionaries of arrays, numbers, labels and kernels. A pickle holds a record as
it is, and a model file holds it as a ZIP archive. Every record key is part of the file format;
``RECORD_KEYS`` maps keys to attributes, so that an attribute can be renamed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sage.all  # noqa: F401  (it must precede any other module of Sage)
from sage.rings.qqbar import AlgebraicReal
from sage.rings.rational_field import QQ
from sage.rings.real_arb import RealBall

from sage_svm.formulations.base import FORMULATIONS, Formulation
from sage_svm.formulations.calibration import Calibration
from sage_svm.formulations.object_encoders import ObjectEncoder
from sage_svm.formulations.prediction import KernelExpansion
from sage_svm.formulations.problem_spec import ModelMetadata, ProblemSpec
from sage_svm.formulations.subproblem import Solution, Subproblem
from sage_svm.formulations.targets import ClassificationTargets, RegressionTargets, Targets
from sage_svm.io.arrays import EncodedLabels, RealArray
from sage_svm.io.containers import is_sparse, to_canonical_csr
from sage_svm.io.preprocessing import Scaling, TableEncoder
from sage_svm.io.scalars import to_exact, to_float, to_object_array
from sage_svm.io.schema import Schema, SchemaField
from sage_svm.kernels import Kernel
from sage_svm.kernels.extended import ExtendedFunction
from sage_svm.models.encoder_serialization import deserialize_encoder, serialize_encoder
from sage_svm.models.functions import FittedSubproblem, SubproblemOptimum
from sage_svm.utils.typing import Json
from sage_svm.verification.arithmetic import Arithmetic, detect_arb_arithmetic, restore_arithmetic
from sage_svm.verification.exact_encoding import encode_exact_number
from sage_svm.verification.exact_function import ExactFunction, round_exact_functions
from sage_svm.verification.exact_subproblem import get_exact_subproblems

FORMAT_VERSION = 2


def _map_keys(keys: str, **renamed: str) -> dict[str, str]:
    """Map each of the space-separated ``keys`` to an attribute: itself, unless ``renamed``."""
    return {key: renamed.get(key, key) for key in keys.split()}


RECORD_KEYS: dict[type, dict[str, str]] = {
    Solution: _map_keys(
        "z intervals solvers iterations converged is_stationary weights constant values "
        "squared_norm objective extended"
    ),
    Targets: {},
    RegressionTargets: _map_keys("values"),
    ClassificationTargets: _map_keys("labels class_weight multiclass"),
    Scaling: _map_keys("method shift unit"),
    Calibration: _map_keys("slopes intercepts"),
}
"""For each stored class, the attribute that each record key holds."""

_AGGREGATE_KEYS = _map_keys(
    "number intervals margin squared_norm objective total solvers is_stationary rows support",
    number="index",
    total="coefficient_sum",
    rows="row_count",
    support="support_count",
)
_EXACT_FUNCTION_KEYS = _map_keys("centres coefficients bias on_boundary", centres="support_vectors")
_EXPANSION_KEYS = _map_keys(
    "centres coefficients biases weights native typical extended",
    centres="support_vectors",
    native="is_compiled",
    typical="stored_magnitudes",
)


def _serialize_fields(instance: object, keys: dict[str, str] | None = None) -> Json:
    keys = keys or RECORD_KEYS[type(instance)]
    return {key: getattr(instance, name) for key, name in keys.items()}


def _to_attributes(record: Json, keys: dict[str, str]) -> Json:
    return {keys[key]: value for key, value in record.items()}


def _deserialize_fields[T](cls: type[T], record: Json, *arguments: object) -> T:
    return cls(*arguments, **_to_attributes(record, RECORD_KEYS[cls]))


def _serialize_table(table: object) -> object:
    if isinstance(table, EncodedLabels):
        return {"classes": table.classes.tolist(), "codes": table.codes}
    if isinstance(table, RealArray):
        names = table.names and list(table.names)
        return {
            "values": table.values,
            "source": table.source,
            "names": names,
            "first_index": table.first_index,
        }
    return table


def _deserialize_reals(record: Json) -> RealArray:
    names = record["names"] and tuple(record["names"])
    return RealArray(record["values"], record["source"], names, record["first_index"])


def _serialize_common(item: ProblemSpec | ModelMetadata) -> Json:
    """Return the entries that a specification and its metadata share."""
    return {
        "formulation": item.formulation.to_record(),
        "kernel": item.kernel,
        "targets": {
            name: _serialize_table(value) for name, value in _serialize_fields(item.targets).items()
        },
        "scaling": item.scaling and _serialize_fields(item.scaling),
        "coding": item.object_encoder and serialize_encoder(item.object_encoder),
        **_serialize_table_encoder(item.table_encoder),
    }


def _serialize_table_encoder(encoder: TableEncoder) -> Json:
    """Return ``table``, which only reading a data file needs, and ``filling``, for prediction."""
    schema = encoder.schema
    if schema is None:
        return {"filling": None, "table": None}
    table = {name: getattr(schema, name) for name in ("missing", "spellings", "file", "decimal")}
    if not (schema.imputes or schema.has_categories):
        return {"filling": None, "table": table}
    columns = [[field.name, field.categories] for field in schema.fields]
    filling = {"fields": columns, "values": encoder.fill_values, "unseen": encoder.unseen_columns}
    return {"filling": filling, "table": table}


def _deserialize_table_encoder(record: Json, width: int, header: Json) -> TableEncoder:
    """Invert :func:`_serialize_table_encoder`. ``header`` has ``names`` and ``first_index``."""
    names = header["names"] if record["kernel"].has_coordinates else None
    encoder = TableEncoder(width, names and tuple(names), header["first_index"])
    table, filling = record.get("table"), record.get("filling")
    if not table:
        return encoder
    options = table | {"file": tuple(map(tuple, table["file"]))}
    if not filling:
        return replace(encoder, schema=replace(encoder.get_schema(), **options))
    columns = (SchemaField(name, values and tuple(values)) for name, values in filling["fields"])
    schema, fill_values = Schema(tuple(columns), **options), filling["values"]
    if schema.starts[-1] != width or (schema.imputes and fill_values.shape != (width,)):
        raise ValueError(f"the categories and imputed values do not cover {width} columns")
    unseen = np.arange(width)[filling["unseen"]]
    return replace(encoder, schema=schema, fill_values=fill_values, unseen_columns=unseen)


def _deserialize_common(record: Json) -> tuple[Formulation, Targets, Scaling | None]:
    formulation = FORMULATIONS[record["formulation"]["name"]].from_record(record["formulation"])
    targets = dict(record["targets"])
    for name, value in targets.items():
        if isinstance(value, dict) and "codes" in value:
            targets[name] = EncodedLabels(to_object_array(value["classes"]), value["codes"])
        elif isinstance(value, dict):
            targets[name] = _deserialize_reals(value)
    return (
        formulation,
        _deserialize_fields(formulation.targets, targets),
        record["scaling"] and _deserialize_fields(Scaling, record["scaling"]),
    )


def _read_encoder(record: Json) -> ObjectEncoder | None:
    return deserialize_encoder(record["coding"]) if record.get("coding") else None


def serialize_problem(spec: ProblemSpec) -> Json:
    """Return the record of a problem."""
    return _serialize_common(spec) | {
        "points": _serialize_table(spec.points),
        "sample_weight": _serialize_table(spec.sample_weight),
        "columns": [[name, _serialize_table(column)] for name, column in spec.columns.items()],
    }


def deserialize_problem(record: Json) -> ProblemSpec:
    """Invert :func:`serialize_problem`."""
    formulation, targets, scaling = _deserialize_common(record)
    points = _deserialize_reals(record["points"])
    weights = _deserialize_reals(record["sample_weight"])
    columns = {name: _deserialize_reals(column) for name, column in record["columns"]}
    encoder = _deserialize_table_encoder(record, points.values.shape[1], record["points"])
    points = replace(points, schema=encoder.schema)
    method = scaling.method if scaling else None
    arguments = weights, method, columns, _read_encoder(record)
    spec = ProblemSpec(formulation, points, targets, record["kernel"], *arguments)
    vars(spec).update(scaling=scaling, table_encoder=encoder)  # as they were fitted
    return spec.validate_consistency()


def _deserialize_solutions(
    spec: ProblemSpec, records: Sequence[Json], first: int
) -> list[Solution]:
    is_exact = records[0]["z"].dtype == object
    all_subproblems: Sequence[Subproblem] = (
        get_exact_subproblems(spec) if is_exact else spec.build_subproblems()
    )
    subproblems = all_subproblems[first : first + 1] if len(records) == 1 else all_subproblems
    sizes, expected = [len(r["z"]) for r in records], [len(s.qp) for s in subproblems]
    if sizes != expected:
        raise ValueError(f"the solutions have {sizes} variables; expected {expected}")
    solutions = []
    for subproblem, record in zip(subproblems, records, strict=True):
        z, intervals = record["z"], [tuple(pair) for pair in record["intervals"]]
        if is_exact and not detect_arb_arithmetic(z):
            lift = get_exact_subproblems(spec)[0].field.lift
            z, intervals = lift(z), [tuple(map(lift, pair)) for pair in intervals]
            numbers = ("constant", "squared_norm", "objective")
            record |= {k: lift(record[k]) for k in numbers if record.get(k) is not None}
        decoded = {"z": z, "intervals": intervals, "solvers": tuple(record["solvers"])}
        if record.get("extended"):
            decoded["extended"] = ExtendedFunction.from_record(record["extended"])
        solutions.append(_deserialize_fields(Solution, record | decoded, subproblem))
    return solutions


def serialize_predictor(
    metadata: ModelMetadata, expansion: KernelExpansion, exact: Sequence[ExactFunction]
) -> Json:
    """Return the record of what prediction needs; for an exact model, only exact numbers."""
    outline = {
        "present": metadata.present_classes,
        "rows": metadata.row_count,
        "features": metadata.feature_count,
        "names": metadata.names,
        "first_index": metadata.table_encoder.first_index,
        "has_sample_weights": metadata.has_sample_weights,
    }
    record: Json = {"outline": _serialize_common(metadata) | outline}
    if exact:
        record["exact"] = [_serialize_fields(f, _EXACT_FUNCTION_KEYS) for f in exact]
        record["arithmetic"] = [[f.arithmetic.name, f.arithmetic.precision] for f in exact]
    else:
        record["floats"] = _serialize_fields(expansion.drop_training_rows(), _EXPANSION_KEYS) | {
            "typical": expansion.typical_magnitudes,
            "extended": [[k, f.__getstate__()] for k, f in expansion.extended.items()],
        }
    kernel = (exact[0] if exact else expansion).kernel
    return record | {"gamma": kernel.gamma if metadata.kernel.needs_data() else None}


def _deserialize_metadata(record: Json) -> ModelMetadata:
    formulation, targets, scaling = _deserialize_common(record)
    return ModelMetadata(
        formulation,
        record["kernel"],
        targets,
        record["present"],
        record["rows"],
        _deserialize_table_encoder(record, record["features"], record),
        scaling,
        record["has_sample_weights"],
        _read_encoder(record),
    )


def _deserialize_exact_function(
    record: Json, formulation: Formulation, kernel: Kernel, arithmetic: Arithmetic
) -> ExactFunction:
    lifted = ("coefficients", "bias", "centres") if kernel.is_linear else ("coefficients", "bias")
    record = record | {key: arithmetic.lift(record[key]) for key in lifted}
    diagonal = formulation.convert_options(arithmetic.lift).diagonal
    terms = _to_attributes(record, _EXACT_FUNCTION_KEYS)
    return ExactFunction(kernel=kernel, arithmetic=arithmetic, diagonal=diagonal, **terms)


def _deserialize_expansion(
    record: Json, formulation: Formulation, kernel: Kernel
) -> KernelExpansion:
    extended = {k: ExtendedFunction.from_record(function) for k, function in record["extended"]}
    terms = _to_attributes(record | {"extended": extended}, _EXPANSION_KEYS)
    diagonal = float(formulation.convert_options(to_float).diagonal)
    return KernelExpansion(kernel, diagonal=diagonal, **terms)


def _check_shapes(metadata: ModelMetadata, expansion: KernelExpansion) -> None:
    """Validate the array shapes, which the compiled loops do not check."""
    function_count = len(expansion.biases)
    shapes: dict[str, tuple[int, ...]]
    if expansion.weights is not None:
        shapes = {"weights": (metadata.feature_count, function_count)}
    else:
        count = expansion.support_vectors.shape[0]
        is_vector = expansion.coefficients.ndim == 1 and function_count == 1
        shapes = {
            "support_vectors": (
                count,
                metadata.feature_count if metadata.kernel.has_coordinates else 1,
            ),
            "coefficients": (count,) if is_vector else (count, function_count),
        }
    for name, expected in shapes.items():
        if (shape := getattr(expansion, name).shape) != expected:
            raise ValueError(f"{name} has shape {shape}; expected {expected}")


def serialize_optima(optima: Sequence[SubproblemOptimum]) -> Json:
    """Return the record of a model with its training data, except for its calibration."""
    solutions = [
        _serialize_fields(solution)
        | {"extended": solution.extended and solution.extended.__getstate__()}
        for solution in (optimum.solution for optimum in optima)
    ]
    first = optima[0]
    return {
        "problem": serialize_problem(first.spec),
        "solutions": solutions,
        "first": first.index,
    }


def serialize_aggregates(functions: Sequence[FittedSubproblem], support_count: int) -> Json:
    """Return what a model without its training data stores besides its predictor."""
    summaries = [_serialize_fields(function, _AGGREGATE_KEYS) for function in functions]
    return {"summaries": summaries, "support": support_count}


def serialize_calibration(calibration: Calibration | None) -> Json:
    """Return the entry of a model's record for its ``calibration``."""
    return {"calibration": calibration and _serialize_fields(calibration)}


def deserialize_calibration(record: Json, function_count: int) -> Calibration | None:
    """Invert :func:`serialize_calibration`."""
    stored = record.get("calibration")
    if stored and any(array.shape != (function_count,) for array in stored.values()):
        raise ValueError(f"the calibration should have {function_count} slopes and intercepts")
    return _deserialize_fields(Calibration, stored) if stored else None


def deserialize_optima(record: Json) -> list[SubproblemOptimum]:
    """Invert :func:`serialize_optima`."""
    spec, first = deserialize_problem(record["problem"]), record["first"]
    solutions = _deserialize_solutions(spec, record["solutions"], first)
    return [SubproblemOptimum.from_solution(spec, s, k) for k, s in enumerate(solutions, first)]


def deserialize_predictor(record: Json) -> tuple[list[FittedSubproblem], KernelExpansion]:
    """Invert :func:`serialize_predictor` and :func:`serialize_aggregates`."""
    metadata = _deserialize_metadata(record["outline"])
    formulation, kernel = metadata.formulation, metadata.kernel
    if record["gamma"] is not None:
        kernel = kernel.with_gamma(record["gamma"])
    pairs = zip(record.get("exact", ()), record.get("arithmetic", ()), strict=True)
    exact = [
        _deserialize_exact_function(function, formulation, kernel, restore_arithmetic(*arithmetic))
        for function, arithmetic in pairs
    ]
    if exact:
        expansion = round_exact_functions(exact)
    else:
        expansion = _deserialize_expansion(record["floats"], formulation, kernel)
    _check_shapes(metadata, expansion)
    indices, rule = [summary["number"] for summary in record["summaries"]], metadata.rule
    rule.select_function_rule(max(indices))  # raises if there is no such function, or no such class
    is_complete = len(indices) == 1 or indices == list(range(rule.function_count))
    if not is_complete or len(indices) != len(expansion.biases):
        raise ValueError(f"the function indices {indices} do not match the classes")
    functions = []
    for k, summary in enumerate(record["summaries"]):
        aggregates = {name: summary[key] for key, name in _AGGREGATE_KEYS.items()}
        function = exact[k] if exact else None
        functions.append(FittedSubproblem(metadata, expansion, k, function, **aggregates))
    return functions, expansion


def are_records_equal(a: object, b: object) -> bool:
    """Compare two records or their parts. Equal balls have the same midpoint and radius."""
    if isinstance(a, dict) and isinstance(b, dict):
        keys = a.keys() - {"table"}  # a data file's layout does not affect results
        return a.keys() == b.keys() and all(are_records_equal(a[key], b[key]) for key in keys)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(are_records_equal, a, b))
    if is_sparse(a) and is_sparse(b):
        return a.shape == b.shape and not (to_canonical_csr(a) != to_canonical_csr(b)).nnz
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        if a.dtype.kind in "OTU" or b.dtype.kind in "OTU":
            left, right = map(_normalize_number, a.flat), map(_normalize_number, b.flat)
            return a.shape == b.shape and all(map(are_records_equal, left, right))
        return np.array_equal(a, b, equal_nan=True)
    if isinstance(a, RealBall) and isinstance(b, RealBall):
        return encode_exact_number(a) == encode_exact_number(b)
    if any(isinstance(part, np.ndarray) or is_sparse(part) for part in (a, b)):
        return False
    return bool(a == b)


def _normalize_number(entry: object) -> object:
    """Convert a rational algebraic number, which equals no ``mpq``, to one; NaN to ``None``."""
    if isinstance(entry, AlgebraicReal) and entry in QQ:
        entry = QQ(entry)
    if isinstance(entry, float) and math.isnan(entry):  # a missing cell
        return None
    return entry if isinstance(entry, RealBall) else to_exact(entry)
