"""The methods of each model class, and the errors for those that do not apply."""

import pytest
from sage.all import TestSuite as SageTestSuite

from sage_svm import ClassificationProblem, EnclosingBallProblem, GaussianKernel, NoveltyProblem
from sage_svm.models.tasks import BinaryModel, MulticlassModel

ROWS = [[0], [2], [6]]


@pytest.fixture(scope="module")
def multiclass_model():
    return ClassificationProblem(ROWS, list("abc")).solve()


def test_every_binary_only_method_refers_a_multiclass_model_to_pairs(multiclass_model):
    names = {name for name in dir(BinaryModel) if not name.startswith("_")}
    names -= set(dir(multiclass_model))
    assert {"weights", "bias", "margin", "rho"} <= names
    for name in names:
        with pytest.raises(AttributeError, match=rf"has no {name}; .* in pairs\(\)"):
            getattr(multiclass_model, name)


def test_multiclass_model_passes_the_sage_test_suite(multiclass_model):
    assert type(multiclass_model) is MulticlassModel
    SageTestSuite(multiclass_model).run(raise_on_failure=True)


@pytest.mark.parametrize(
    ("name", "problem_name"),
    [("radius", "EnclosingBall"), ("centre", "EnclosingBall"), ("unknowns", "Primal.problem")],
)
def test_method_of_another_formulation_names_its_problem(name, problem_name):
    with pytest.raises(AttributeError, match=f"no attribute '{name}'.*{problem_name}"):
        getattr(NoveltyProblem(ROWS).solve(), name)()


def test_novelty_report_ends_with_the_test_score():
    model = EnclosingBallProblem(ROWS).solve()
    assert repr(model.report([[1], [9]], [1, 1])) == f"{model!r}\nScore 0.5000"


def test_enclosing_ball_in_arb_balls_has_the_float_multipliers():
    problem = EnclosingBallProblem([[0], [1], [3]], 0.5, kernel=GaussianKernel(1))
    expected = list(problem.solve().multipliers())
    assert [*map(float, problem.solve(exact=True).multipliers())] == pytest.approx(expected)


def test_ball_solution_without_free_multipliers_is_unique():
    problem = ClassificationProblem([[0], [1]], [0, 1], C=0.01, kernel=GaussianKernel(1))
    assert problem.solve(exact=True).has_unique_multipliers()
