"""Progress bars, interruption, and avoidance of redundant work in long-running calls."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    NoveltyProblem,
    RegressionProblem,
    SizeLimitError,
    SymbolicKernel,
    audit,
    blobs,
    limits,
    load_model,
    moons,
    tune,
)
from sage_svm.estimators import SVC
from sage_svm.formulations.prediction import KernelExpansion
from sage_svm.models import solving
from sage_svm.utils import progress
from sage_svm.verification.exact_gram import ExactTable

X, Y = moons(150)
PROBLEM = ClassificationProblem(X, Y, kernel=GaussianKernel(1))
CALLS = {
    "fitting": lambda: PROBLEM.solve(),
    "solving exactly": lambda: PROBLEM.solve(exact=True),
    "verifying": lambda: PROBLEM.solve(progress=False).verify(),
    "auditing": lambda: audit(SVC().fit(X, Y), X, Y),
    "following the path": lambda: PROBLEM.path(),
    "tuning": lambda: tune(PROBLEM, C=[1], gamma=[1]),
}


@pytest.fixture
def enable_progress_bar(monkeypatch, capsys):
    """Remove the display delay, and return a function that makes ``sys.stderr`` report a TTY."""
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0.001)
    return lambda: monkeypatch.setattr(sys.stderr, "isatty", lambda: True)


@pytest.mark.parametrize("title", CALLS)
def test_call_shows_progress_bar_without_leaking_threads(title, enable_progress_bar, capsys):
    enable_progress_bar()
    thread_count = threading.active_count()
    CALLS[title]()
    assert title in capsys.readouterr().err and threading.active_count() == thread_count


def test_progress_false_disables_bar(enable_progress_bar, capsys):
    enable_progress_bar()
    PROBLEM.solve(progress=False)
    PROBLEM.solve(exact=True, progress=False)
    assert not capsys.readouterr().err


def test_progress_bar_refreshes_during_blocking_call(enable_progress_bar, capsys):
    enable_progress_bar()
    elapsed_times, deadline = set(), time.monotonic() + 60
    with progress.Progress("outer"), progress.Progress("inner"):
        progress.report_step(0.5)
        while len(elapsed_times) < 3 and time.monotonic() < deadline:
            time.sleep(0.05)
            elapsed_times |= set(
                re.findall(r"outer: inner.*?1 steps, ([\d.]+) s", capsys.readouterr().err)
            )
    assert len(elapsed_times) >= 3


INTERRUPT_SCRIPT = """
import sage.all, threading, time, numpy as np
from sage_svm import *
from sage_svm.utils.progress import Progress
def report_started(self):
    time.sleep(2)
    for _ in range(100):  # under load, preprocessing can take more than 2 s
        time.sleep(0 if self._step_count else 0.2)
    print("running" if self._step_count else "no steps", flush=True)
X = np.random.default_rng(0).normal(size=(200000, 30))
P = ClassificationProblem(X, np.arange(len(X)) % {class_count}, 100, GaussianKernel())
ClassificationProblem(*moons(2000), kernel=GaussianKernel(1)).solve()  # loads the compiled loops
Progress._render_bar = report_started
try:
    {call}
except KeyboardInterrupt:
    Progress._render_bar = lambda self: None
    time.sleep(0.5)
    start_cpu_time = time.process_time()
    time.sleep(0.5)
    threads_stopped = time.process_time() - start_cpu_time < 0.2
    print("stopped", threads_stopped, ClassificationProblem(*blobs(600)).solve().solver())
"""


@pytest.mark.parametrize(
    ("call", "class_count"),
    [
        ("P.solve()", 2),
        ("P.solve()", 3),
        ("tune(P, C=[100, 1000], gamma=[0.1, 1], n_jobs=2)", 2),
        ("P.verify(np.ones(len(X)))", 2),
        ("ClassificationProblem(*moons(900)).path(exact=True).verify()", 2),
    ],
)
def test_sigint_stops_all_threads_and_leaves_sage_usable(call, class_count):
    command = [sys.executable, "-c", INTERRUPT_SCRIPT.format(call=call, class_count=class_count)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "running\n"
            os.kill(process.pid, signal.SIGINT)
            assert process.communicate(timeout=60)[0].startswith("stopped True ")
        finally:
            process.kill()


@pytest.fixture
def forbid_exact_conversion(monkeypatch):
    monkeypatch.setattr(
        ExactTable, "get_rows", lambda *args: pytest.fail("ExactTable.get_rows was called")
    )


@pytest.mark.usefixtures("forbid_exact_conversion")
@pytest.mark.parametrize("limit_name", ["EXACT_FREE", "EXACT_KERNEL", "EXACT_ENTRIES"])
def test_exact_solve_checks_limit_before_converting_rows(limit_name, monkeypatch):
    problem = ClassificationProblem(*blobs(90, 3), kernel=GaussianKernel())
    limit = getattr(limits, limit_name)
    monkeypatch.setattr(limit, "most", 2)
    with pytest.raises(SizeLimitError, match=limit.counted[:9]):
        problem.solve(exact=True)


@pytest.mark.usefixtures("forbid_exact_conversion")
def test_dual_matrices_check_limit_before_converting_rows(monkeypatch):
    dual = RegressionProblem([[0], [1]], [0, 1]).dual()
    monkeypatch.setattr(limits.DENSE_MATRIX, "most", 2)
    with pytest.raises(SizeLimitError, match=limits.DENSE_MATRIX.counted[:9]):
        dual.matrices()


@pytest.mark.usefixtures("forbid_exact_conversion")
def test_exact_solve_checks_convexity_limit_before_fitting(monkeypatch):
    cauchy = SymbolicKernel(lambda u, v: 1 / (1 + (u - v) * (u - v)), 2)
    monkeypatch.setattr(solving, "fit", lambda *args: pytest.fail("solving.fit was called"))
    with pytest.raises(SizeLimitError, match="semidefinite"):
        ClassificationProblem(*moons(900), kernel=cauchy).solve(exact=True)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", ["binary", "ovo", "ovr", "regression", "one class"])
def test_model_display_does_not_recompute_training_predictions(
    kind, weighted, monkeypatch, tmp_path
):
    rows, labels = blobs(2000, 2 if kind == "binary" else 4)
    options = {
        "kernel": GaussianKernel(),
        "sample_weight": np.arange(2000) % 50 if weighted else None,
    }
    if kind == "one class":
        problem, labels = NoveltyProblem(rows, **options), None
    elif kind == "regression":
        problem = RegressionProblem(rows, labels, **options)
    else:
        problem = ClassificationProblem(
            rows, labels, multiclass=kind.replace("binary", "ovo"), **options
        )
    model = problem.solve()
    model.save(tmp_path / "m", data=True)
    expected_score = model.score(rows, labels)
    row_counts, evaluate_with_ties = [], KernelExpansion._evaluate_with_ties
    monkeypatch.setattr(
        KernelExpansion,
        "_evaluate_with_ties",
        lambda self, X, pool: row_counts.append(len(X)) or evaluate_with_ties(self, X, pool),
    )
    for displayed_model in (model, load_model(tmp_path / "m")):
        row_counts.clear()
        assert repr(displayed_model) and displayed_model._repr_html_() and displayed_model._latex_()
        assert sum(row_counts) < 400
        assert displayed_model.training_score() == pytest.approx(expected_score, abs=1e-9)
