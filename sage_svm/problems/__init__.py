"""
The Sage interface: problem classes, marking of answers, SMO by hand and solution sheets.

This module binds a user-defined primal to data. Importing it registers the problem classes.
"""

from __future__ import annotations

import numbers

import numpy as np
import sage.all  # noqa: F401  (it must precede any other module of Sage)
from sage.symbolic.expression import Expression

from sage_svm.formulations.problem_spec import ProblemSpec, validate_rows
from sage_svm.formulations.user_defined import (
    UserDefinedClassifier,
    UserDefinedFormulation,
    UserDefinedOneClass,
    UserDefinedRegressor,
)
from sage_svm.io.arrays import validate_sample_weight
from sage_svm.io.containers import flatten_labels
from sage_svm.io.scalars import validate_choice
from sage_svm.kernels import Kernel, custom
from sage_svm.problems import tasks
from sage_svm.problems.base import Problem, create_problem, restore
from sage_svm.symbolic.engine import ConvexProgram
from sage_svm.symbolic.expressions import has_operator, serialize_expression
from sage_svm.symbolic.reduction import PrimalReduction
from sage_svm.utils.typing import Column, Json, Rows

__all__ = ["create_problem", "create_problem_from_primal", "restore", "tasks"]


def _infer_formulation_class(
    reduction: PrimalReduction, y: Column | None, row_count: int, task: str | None
) -> type[UserDefinedFormulation]:
    """
    Infer the task, unless ``task`` gives it.

    It is classification if ``y`` is not numeric, or if ``y`` multiplies the decision function and
    is integral or has at most two values.
    """
    if y is None:
        return UserDefinedOneClass
    if task is not None:
        task = validate_choice("task", task, ("classification", "regression"))
        return UserDefinedClassifier if task == "classification" else UserDefinedRegressor
    labels = flatten_labels(y, row_count)
    is_real = (isinstance(label, (numbers.Real, Expression)) for label in labels)
    if labels.dtype.kind not in "iuf" and not all(is_real):
        return UserDefinedClassifier
    is_discrete = len(np.unique(labels.astype(float))) <= 2 or not (labels.astype(float) % 1).any()
    has_classes = is_discrete and reduction.has_target_factor()
    return UserDefinedClassifier if has_classes else UserDefinedRegressor


def _find_parameter_names(source: Json, decision: Expression) -> tuple[list[str], list[str]]:
    """Return the names of the scalar symbols and indexed families that are not unknowns."""
    constraints = [tree for _, tree in source["constraints"]]
    trees = [source["objective"], *constraints, serialize_expression(decision)]
    nodes = [node for tree in trees for node in custom.iter_nodes(tree)]
    excluded = {"n", "x", "phi", "K", *(tree[1] for tree in source["scalars"] + source["vectors"])}
    symbols = {node[1] for node in nodes if node[0] == "symbol"}
    families = {node[1] for node in nodes if node[0] == "member"}
    return sorted(symbols - excluded), sorted(families - excluded)


def create_problem_from_primal(
    primal: ConvexProgram,
    X: Rows,
    y: Column | None,
    decision: Expression,
    kernel: Kernel,
    scale: str | None,
    task: str | None,
    values: dict[str, object],
) -> Problem:
    """See :meth:`sage_svm.symbolic.Primal.problem`."""
    reduction, source = PrimalReduction(primal, decision), primal.arguments.to_record()
    points = validate_rows(kernel, X)
    symbols, families = _find_parameter_names(source, decision)
    if "y" in families and y is None:
        raise ValueError("y is required, because the primal contains y(i)")
    if "y" not in families and y is not None:
        raise ValueError("y must be None, because the primal does not contain y(i)")
    families = [name for name in families if name != "y"]
    if names := values.keys() - {*symbols, *families}:
        raise ValueError(f"{min(names)} is not in the primal")
    if names := {*symbols, *families} - values.keys():
        raise ValueError(f"{min(names)} needs a value: give it as a keyword")
    formulation_class = _infer_formulation_class(reduction, y, len(points), task)
    record = reduction.to_record(formulation_class is UserDefinedClassifier)
    parameters = {name: values[name] for name in symbols}
    formulation = formulation_class(source, record, parameters, tuple(families)).validate_options()
    targets = formulation_class.targets.from_column(y, len(points))
    columns = {name: targets.validate_column(values[name], name, len(points)) for name in families}
    weights = validate_sample_weight(None, len(points))
    spec = ProblemSpec.from_validated(formulation, points, targets, kernel, weights, scale, columns)
    if has_operator(reduction.decision, "x") and not spec.kernel.is_linear:
        raise ValueError("x(i) is the row itself; write phi(i) for its image under a kernel")
    return create_problem(spec)
