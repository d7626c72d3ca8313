"""
Labels and predictions from every method, against the exact solution and against scikit-learn.

With ``--long`` these take about an hour, and print the counts of docs/performance.md.
"""

import pytest
from differential import ESTIMATOR_NAMES, OutcomeCounter, RandomCase

SHARDS = [0, 1]  # so that two processes can share the work


def assert_outcomes(counter, capsys, is_long):
    if is_long:
        with capsys.disabled():
            print(f"\n{counter}")
    assert not counter.mismatch_reports
    error_count, correct_count = map(counter.count_outcomes, ("error", "correct"))
    assert error_count < correct_count / 100, counter.error_reports


@pytest.mark.parametrize("shard", SHARDS)
def test_all_methods_match_exact_solution(shard, request, tmp_path, capsys):
    is_long, counter = request.config.getoption("long"), OutcomeCounter()
    case_count = 10_500 if is_long else 200
    for seed in range(shard * case_count, (shard + 1) * case_count):
        counter.compare_with_exact(RandomCase(seed), tmp_path)
    assert_outcomes(counter, capsys, is_long)
    assert counter.counts["problems"] > 0.95 * case_count


@pytest.mark.parametrize(
    "seed", [1349, 1671, 4107, 4904, 5278, 5377, 9707, 3379, 3569, 4059, 6411, 7911, 17938, 20195]
)
def test_stopping_rule_safeguards_give_correct_predictions(seed, tmp_path):
    """The cases include a misestimated scale, slow convergence, tied weights and outliers."""
    counter = OutcomeCounter()
    counter.compare_with_exact(RandomCase(seed), tmp_path)
    assert counter.count_outcomes("correct") >= 6 and not counter.count_outcomes("wrong", "error")


@pytest.mark.parametrize("seed", [1000203, 1000633, 1001497])
def test_regression_is_correct_with_outlier_and_row_at_origin(seed, tmp_path):
    counter, formulations = OutcomeCounter(), ["epsilon regression", "nu regression", "one class"]
    counter.compare_with_exact(
        RandomCase(seed, outlier_values=(1e6, 1e9), formulations=formulations), tmp_path
    )
    assert counter.count_outcomes("correct") == 8


@pytest.mark.parametrize("shard", SHARDS)
def test_all_methods_match_scikit_learn(shard, request, tmp_path, capsys):
    is_long, counter = request.config.getoption("long"), OutcomeCounter()
    case_count = 60 if is_long else 6
    formulations = [name for name in ESTIMATOR_NAMES if name != "hard"]
    for seed in range(shard * case_count, (shard + 1) * case_count):
        case = RandomCase(seed, (600, 5000 if is_long else 1500), (999,), (-4, 2), formulations)
        counter.compare_with_scikit_learn(case, tmp_path)
    assert_outcomes(counter, capsys, is_long)
    assert counter.counts["problems"] >= case_count / 2
