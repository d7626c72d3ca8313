"""A model rejects an inconsistent call with a message that names the cause."""

import numpy as np
import pytest

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    GaussianKernel,
    NoveltyProblem,
    PrecomputedKernel,
    RegressionProblem,
    audit,
)
from sage_svm.estimators import SVC

X, LABELS = [[0], [1], [4], [5]], [0, 0, 1, 1]


def solve_classifier(**options):
    return ClassificationProblem(X, LABELS, **options).solve()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solve_classifier().report(X), "y is required when X is given"),
        (lambda: solve_classifier().confusion_matrix(X), "y is required when X is given"),
        (lambda: solve_classifier().confusion_matrix(X, [0, 0, 1, 7]), "row 3 of y has a label"),
        (lambda: solve_classifier().calibrated(X, LABELS, cv=2), "either X and y, or cv"),
        (lambda: solve_classifier().has_unique_bias(), r"needs an exact model: use solve\(exact"),
        (lambda: solve_classifier(kernel=GaussianKernel(1)).weights(), "only a linear or a poly"),
        (lambda: RegressionProblem(X, LABELS).solve().rmse(X), "X and y must be given together"),
        (lambda: NoveltyProblem(X).solve().score(X, LABELS), "1 for an inlier and -1 for an"),
        (lambda: ClassificationProblem(X, LABELS, C=2, nu=0.5), "nu replaces C"),
        (
            lambda: ClassificationProblem(
                np.eye(4), LABELS, kernel=PrecomputedKernel(), scale="standard"
            ),
            "no features to scale",
        ),
    ],
)
def test_inconsistent_call_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_audit_rejects_a_parameter_that_the_model_records():
    with pytest.raises(TypeError, match="records its own parameters; omit C"):
        audit(solve_classifier(), X, LABELS, C=2)


@pytest.mark.parametrize(
    ("solve", "options", "message"),
    [
        (solve_classifier, {"format": "onnx"}, "format must be 'sage_svm' or 'libsvm'"),
        (solve_classifier, {"format": "libsvm", "data": True}, "cannot store the training rows"),
        (EnclosingBallProblem(X).solve, {"format": "libsvm"}, r"no term in K\(x, x\)"),
        (
            ClassificationProblem(X, [0, 1, 2, 2], multiclass="ovr").solve,
            {"format": "libsvm"},
            "only complete one-against-one models",
        ),
    ],
)
def test_rejected_save_writes_no_file(tmp_path, solve, options, message):
    with pytest.raises(ValueError, match=message):
        solve().save(tmp_path / "model", **options)
    assert not list(tmp_path.iterdir())


def test_estimator_rejects_nested_tuples_as_labels():
    with pytest.raises(ValueError, match="not tuples; ClassificationProblem takes"):
        SVC().fit(X, [((1, 2), 3)] * 2 + [((4, 5), 6)] * 2)
