"""Properties of exact solutions on random degenerate problems of every formulation."""

import operator

import numpy as np
import pytest
from lattice import FORMULATIONS, Case
from sage.all import QQ, MixedIntegerLinearProgram, matrix, vector

from sage_svm import GaussianKernel, LaplacianKernel, NotSeparableError, UndecidedTieError
from sage_svm.checker import check_file
from sage_svm.formulations.base import ZeroMarginError
from sage_svm.models import build_model
from sage_svm.verification.exact_solver import solve_exactly
from sage_svm.verification.exact_subproblem import get_exact_subproblems


def to_floats(values):
    return np.array(list(values), float)


def assert_overlap(case, error):
    """The combination is convex in each class, and K maps the difference to zero."""
    weights, y = error.combination, vector(case.y.tolist())
    assert min(weights) >= 0 and not to_floats(weights)[case.weights == 0].any()
    assert (case.build_problem().gram_matrix() * weights.pairwise_product(y)).is_zero()
    assert (sum(weights), weights * y) == (2, 0) or not case.options["fit_bias"]


def assert_no_margin(problem):
    """Some feasible multipliers give w = 0: an exact linear programme finds them."""
    P, _, G, h, A, b = problem.dual().matrices()
    programme = MixedIntegerLinearProgram(solver="PPL")
    alpha = programme.new_variable(real=True)
    for rows, sides, relation in (
        (G, h, operator.le),
        (A.stack(P), [*b, *[0] * P.nrows()], operator.eq),
    ):
        for row, side in zip(rows.rows(), sides, strict=True):
            if row:
                programme.add_constraint(
                    relation(sum(c * alpha[k] for k, c in enumerate(row)), side)
                )
    programme.solve()  # it raises if there are none


def assert_close(model, exact, X):
    assert float(model.objective()) == pytest.approx(float(exact.objective()), 1e-6, 1e-6)
    actual, expected = (to_floats(m.decision_function(X)) - float(m.bias()) for m in (model, exact))
    assert actual == pytest.approx(expected, abs=1e-4)
    least, greatest = map(float, exact.bias_interval())
    assert least - 1e-4 <= model.bias() <= greatest + 1e-4


@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_exact_and_float_solutions(formulation, request, tmp_path):
    for seed in range(250 if request.config.getoption("long") else 90):
        print(seed)
        case = Case(formulation, seed)
        problem = case.build_problem()
        try:
            exact = problem.solve(exact=True)
        except NotSeparableError as error:
            assert_overlap(case, error)
            with pytest.raises(NotSeparableError):
                problem.solve()
            continue
        except ZeroMarginError:
            assert_no_margin(problem)
            with pytest.raises(ZeroMarginError):
                problem.solve()
            continue
        exact.verify().save(tmp_path / "proof.json")
        ((lower, upper),) = check_file(tmp_path / "proof.json")
        assert QQ(lower) == QQ(upper) == exact.objective()
        assert problem.verify(exact.multipliers(), exact.bias()).is_optimal()

        model = problem.solve(solver="cvxopt")
        assert_close(model, exact, case.X)
        assert float(model.bias()) == pytest.approx(float(exact.bias()), abs=1e-6)
        if exact.has_unique_multipliers():
            assert to_floats(model.multipliers()) == pytest.approx(
                to_floats(exact.multipliers()), abs=1e-6
            )
            assert model.support() == exact.support()

        for other in (case.build_shuffled_problem(), case.build_repeated_problem()):
            equivalent_model = other.solve(exact=True)
            assert equivalent_model.objective() == exact.objective()
            assert equivalent_model.decision_function(case.X) == exact.decision_function(case.X)
            assert equivalent_model.bias_interval() == exact.bias_interval()


@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_iterative_solvers_have_valid_bounds(formulation, tmp_path):
    for seed in range(1000, 1050):
        print(seed)
        case = Case(formulation, seed)
        try:
            exact = case.build_problem().solve(exact=True)
        except (NotSeparableError, ZeroMarginError):
            continue
        for solver in ("decomposition", "newton"):
            model = case.build_problem().solve(solver=solver, tol=1e-8)
            assert_close(model, exact, case.X)
            assert_close(
                case.build_repeated_problem().solve(solver=solver, tol=1e-8), exact, case.X
            )
            certificate = model.verify()
            lower, upper = certificate.bounds()
            assert lower <= exact.objective() <= upper
            assert upper - lower < 1e-4 * (1 + abs(lower))
            certificate.save(tmp_path / "proof.json")
            assert [tuple(map(QQ, b)) for b in check_file(tmp_path / "proof.json")] == [
                (lower, upper)
            ]


@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_pivoting_terminates_from_cold_and_random_starts(formulation):
    for seed in range(2000, 2060):
        print(seed)
        case = Case(formulation, seed)
        spec = case.build_problem()._spec
        try:
            expected = case.build_problem().solve(exact=True)
        except (NotSeparableError, ZeroMarginError):
            continue
        random_start = case.build_problem().solve(solver="cvxopt")._functions[0].solution
        random_start.z[:] = case.random.normal(size=len(random_start.z))
        for warm_start in (None, random_start):
            (subproblem,) = get_exact_subproblems(spec)
            model = build_model(spec, [solve_exactly(subproblem, warm_start, 53)])
            assert model.verify().is_optimal() and model.objective() == expected.objective()
            assert (
                model.multipliers() == expected.multipliers()
                or not expected.has_unique_multipliers()
            )


@pytest.mark.parametrize("formulation", ["hinge", "no bias", "nu", "one class"])
def test_uniqueness_agrees_with_the_dimension_of_the_optimal_polytope(formulation):
    from sage.all import Polyhedron

    uniqueness_values = set()
    for seed in range(40):
        problem = Case(formulation, seed).build_problem()
        try:
            model = problem.solve(exact=True)
        except ZeroMarginError:
            continue
        (P, q, G, h, A, b), alpha = problem.dual().matrices(), model.multipliers()
        fixed = P.stack(A).stack(matrix([q]))
        optima = Polyhedron(
            eqns=[[-(row * alpha), *row] for row in fixed.rows()],
            ieqs=[[bound, *-row] for row, bound in zip(G.rows(), h, strict=True)],
        )
        assert A * alpha == b and model.has_unique_multipliers() == (optima.dim() == 0)
        uniqueness_values.add(optima.dim() == 0)
    assert uniqueness_values == {True, False}


@pytest.mark.parametrize("formulation", FORMULATIONS)
def test_ball_solution_matches_the_float_solution(formulation):
    proved_count = 0
    for seed in range(25):
        print(seed)
        case = Case(formulation, seed, [GaussianKernel(), LaplacianKernel(QQ(1) / 2)])
        try:
            balls = case.build_problem().solve(exact=True, precision=80)
        except UndecidedTieError as tie:
            assert tie.witness and set(tie.witness) <= set(range(len(case.X)))
            continue
        except ZeroMarginError:
            assert len({*map(tuple, case.X)}) < len({*zip(map(tuple, case.X), case.y, strict=True)})
            continue
        except NotSeparableError as error:
            support = np.flatnonzero(to_floats(error.combination))
            assert len(support) == 2 and (case.X[support[0]] == case.X[support[1]]).all()
            continue
        proved_count += 1
        assert balls.verify().is_optimal()
        assert min(alpha.accuracy() for alpha in balls.multipliers()) >= 78
        model = case.build_problem().solve()
        assert_close(model, balls, case.X)
        lower, upper = model.verify().bounds()
        assert not balls.objective() < lower and not balls.objective() > upper
    assert proved_count >= 8


@pytest.mark.parametrize("formulation", ["hinge", "no bias", "class weights"])
def test_the_path_equals_the_exact_solution(formulation):
    for seed in range(80):
        print(seed)
        case = Case(formulation, seed)
        problem = case.build_problem()
        path, float_path = problem.path(), problem.path(exact=False)
        assert path.verify().is_optimal()
        random = [
            QQ(case.random.integers(1, 400)) / 10 ** case.draw_option([1, 2, 3]) for _ in range(3)
        ]
        for C in random + path.breakpoints():
            on_path, direct = path(C), problem.with_options(C=C).solve(exact=True)
            assert on_path.verify().is_optimal()
            assert on_path.decision_function(case.X) == direct.decision_function(case.X)
            assert (
                on_path.multipliers() == direct.multipliers() or not direct.has_unique_multipliers()
            )
            for piece in (p for p in path.pieces() if p.interval()[0] <= C <= p.interval()[1]):
                assert QQ(piece.bias().subs(C=C)) == direct.bias()
                assert piece.multipliers().subs(C=C).change_ring(QQ) == on_path.multipliers()
            assert_close(float_path(C), direct, case.X)
        low, high = min(random), max(random) + 1
        middle = (low + high) / 2
        assert problem.path(low, high)(middle).objective() == path(middle).objective()
