"""The batch solver for small class pairs, compared with the exact solution of each pair."""

import numpy as np
import pytest

from sage_svm import ClassificationProblem, GaussianKernel, LinearKernel, PolynomialKernel, blobs
from sage_svm.formulations import training


@pytest.fixture
def unbatched_indices(monkeypatch):
    """Return a list that records the index of each subproblem solved outside the batch."""
    indices, solve = [], training.solve_subproblem
    monkeypatch.setattr(
        training, "solve_subproblem", lambda *args: indices.append(args[1]) or solve(*args)
    )
    return indices


@pytest.mark.parametrize("C", [0.001, 1, 100])
@pytest.mark.parametrize(
    "kernel", [LinearKernel(), PolynomialKernel(2, 0.1), GaussianKernel(0.3)], ids=repr
)
def test_batched_pairs_match_exact_solutions(kernel, C, unbatched_indices):
    rng = np.random.default_rng(0)
    y = rng.permutation(np.arange(960) % 24)
    X = (rng.normal(size=(960, 5)) + rng.normal(size=(24, 5))[y]).round(2) + 3
    X[880:], y[880:] = X[:80], y[:80]
    weights = np.where(y == 4, 0, rng.choice([0, 0.3, 1, 1, 1], 960))
    options = {"C": C, "kernel": kernel}
    model = ClassificationProblem(X, y, sample_weight=weights, **options).solve(tol=1e-3)
    assert len(unbatched_indices) < (150 if C > 1 else 50) and len(model.pairs()) == 253
    for negative, positive in ((0, 1), (3, 5), (10, 11)):
        in_pair, pair = np.isin(y, (negative, positive)), model.pairs()[negative, positive]
        exact = ClassificationProblem(
            X[in_pair], y[in_pair], sample_weight=weights[in_pair], **options
        ).solve(True)
        expected = np.array(exact.decision_function(X[:60]), float)
        assert pair.decision_function(X[:60]).numpy() == pytest.approx(
            expected, abs=2e-3 * np.abs(expected).max()
        )
        assert pair.verify().relative_gap() < 1e-3
        assert len(pair.bounded_support()) == len(exact.bounded_support())
    assert model.training_score() == pytest.approx(float(model.score(X, y)))


def test_pair_with_an_outlier_falls_back_to_the_general_solvers(unbatched_indices):
    X, y = blobs(800, 8)
    X = np.array(X)
    X[np.flatnonzero(y == 7)[0], 0] = 1e9
    model = ClassificationProblem(X, y, 0.1).solve()
    outlier_pairs = {index for index, pair in enumerate(model.pairs()) if 7 in pair}
    assert outlier_pairs <= set(unbatched_indices) and len(unbatched_indices) < 20
