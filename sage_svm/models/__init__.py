"""Fitted models and piecewise solutions, and the functions that construct a model."""

from __future__ import annotations

from collections.abc import Sequence

from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import Solution
from sage_svm.formulations.targets import ClassificationTargets, RegressionTargets, Targets
from sage_svm.models import serialization
from sage_svm.models.archive import load_record, translate_load_errors
from sage_svm.models.base import Model
from sage_svm.models.encoder_serialization import SuppliedObjects
from sage_svm.models.functions import FittedSubproblem, SubproblemOptimum
from sage_svm.models.tasks import BinaryModel, MulticlassModel, NoveltyModel, RegressionModel
from sage_svm.utils.typing import Json

_MODEL_CLASSES: dict[type[Targets], type[Model]] = {
    ClassificationTargets: BinaryModel,
    RegressionTargets: RegressionModel,
    Targets: NoveltyModel,
}


def _get_model_class(functions: Sequence[FittedSubproblem]) -> type[Model]:
    if len(functions) > 1:
        return MulticlassModel
    return _MODEL_CLASSES[type(functions[0].metadata.targets)]


def build_model(spec: ProblemSpec, solutions: Sequence[Solution]) -> Model:
    """Return the model of ``spec`` from the solution of each of its subproblems."""
    optima = [SubproblemOptimum.from_solution(spec, s, k) for k, s in enumerate(solutions)]
    return _get_model_class(optima)(optima)


def restore(
    stored: bytes | Json, name: str = "the data", supplied: SuppliedObjects | None = None
) -> Model:
    """
    Return the model in ``stored``, which is the content of a model file or of a pickle.

    Released pickles refer to this function by its module and name, so neither may change.
    """
    functions: Sequence[FittedSubproblem]
    with translate_load_errors(name):
        record = load_record(stored, name, supplied)
        if "problem" in record:
            functions = serialization.deserialize_optima(record)
            expansion = None
            support_count = None
        else:
            functions, expansion = serialization.deserialize_predictor(record)
            support_count = record["support"]
        calibration = serialization.deserialize_calibration(record, len(functions))
    return _get_model_class(functions)(functions, expansion, support_count, calibration)
