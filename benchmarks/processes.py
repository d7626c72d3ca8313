"""Measurements that need a new process (peak memory and cold starts), and file reading."""

from __future__ import annotations

import io
import lzma
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import (
    DATA_DIRECTORY,
    GAUSSIAN_WORKLOADS,
    TableRow,
    load_public_data,
    make_overlapping_blobs,
    print_table,
    time_call,
)
from scipy.io import loadmat
from sklearn.datasets import load_svmlight_file

from sage_svm import read_data

_PEAK_MEMORY_SCRIPT = """
import pickle, re, sys
def get_peak_mb():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
{imports}
import_mb = get_peak_mb()
X, y = pickle.load(open(sys.argv[1], "rb"))
{statement}
print(import_mb, get_peak_mb())
"""
_ESTIMATOR_IMPORTS = (
    "from sage_svm.estimators import *; "
    "import sage_svm.kernels.compiled_loops, sage_svm.solvers.compiled_smo"
)


def _run_script(script: str, *arguments: str | Path) -> list[float]:
    """Run ``script`` in a new process, and return the numbers that it prints."""
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    return [float(token) for token in output.split()]


def measure_peak_memory(imports: str, statement: str, data: object = (None, None)) -> list[float]:
    """
    Run ``statement`` in a new process, with ``X, y = data``. Linux only.

    Return any numbers that it prints, then the peak resident MB after ``imports`` and at the end.
    The statement may call ``get_peak_mb()``, and may overwrite the file ``sys.argv[1]``.
    """
    with tempfile.TemporaryDirectory() as directory:
        data_file = Path(directory, "data")
        data_file.write_bytes(pickle.dumps(data, protocol=5))
        script = _PEAK_MEMORY_SCRIPT.format(imports=imports, statement=statement)
        return _run_script(script, data_file)


def _measure_memory_row(
    title: str, data: tuple[np.ndarray, np.ndarray], imports: str, statement: str, cache_mb: int
) -> TableRow:
    import_mb, peak_mb = measure_peak_memory(imports, statement, data)
    data_mb = data[0].nbytes / 2**20
    budget_mb = import_mb + 3 * data_mb + cache_mb
    return [title, *map(round, (peak_mb, import_mb, data_mb, cache_mb, budget_mb))]


def _iter_memory_rows() -> Iterator[TableRow]:
    for data_name, estimator_name, options in GAUSSIAN_WORKLOADS:
        data, statement = load_public_data(data_name), f"{estimator_name}(**{options}).fit(X, y)"
        yield _measure_memory_row(data_name, data, _ESTIMATOR_IMPORTS, statement, cache_mb=200)
    data = make_overlapping_blobs(1_000_000, 20)
    for solver in ("auto", "cvxopt"):
        title = f"linear, n 1,000,000, d 20, solver {solver}"
        statement = f"ClassificationProblem(X, y).solve(solver={solver!r})"
        yield _measure_memory_row(title, data, "from sage_svm import *", statement, cache_mb=1024)


def report_memory() -> None:
    """Measure the peak resident memory of a fit, with the default cache size."""
    header = ["workload", "peak", "imports", "data", "cache limit", "imports + 3 x data + cache"]
    print_table("Peak memory (MB)", header, _iter_memory_rows())


# Each title maps to the smaller value of n, and a statement in n.
_SCALING_WORKLOADS = {
    "gram_matrix(), rows": (200, "Problem(*blobs(n)).gram_matrix()"),
    "dual().matrices(), rows": (200, "Problem(*blobs(n)).dual().matrices()"),
    "written-out derivation, rows": (10, "repr(Problem(*blobs(n)).derivation(True))"),
    "cvxopt with a full-rank kernel, rows": (
        500,
        "Problem(*blobs(n), 1, GaussianKernel(9)).solve(solver='cvxopt')",
    ),
    "exact linear solve and proof, rows": (10_000, "Problem(*blobs(n)).solve(True).verify()"),
    "fit and proof, Gaussian, rows": (
        5000,
        "Problem(*blobs(n), 1, GaussianKernel()).solve().verify()",
    ),
    "exact path, rows": (100, "Problem(*blobs(n)).path(exact=True)"),
    "floating-point path, Gaussian, rows": (
        300,
        "Problem(*blobs(n), 1, GaussianKernel()).path(0, 100)",
    ),
    "svmlight fit, largest index": (
        2_000_000,
        "open(sys.argv[1], 'w').write(f'0 1:1\\n1 {n}:1\\n'); "
        "Problem(*read_data(sys.argv[1])).solve()",
    ),
}


def _iter_scaling_rows() -> Iterator[TableRow]:
    imports = (
        "from sage_svm import *; import sklearn.datasets, time; Problem = ClassificationProblem"
    )
    for title, (base_size, statement) in _SCALING_WORKLOADS.items():
        row: TableRow = [title]
        for size in (base_size, 10 * base_size):
            timed_statement = _add_timer(f"n = {size}; {statement}")
            seconds, import_mb, peak_mb = measure_peak_memory(imports, timed_statement)
            row += [f"{size:,}", seconds, round(peak_mb - import_mb)]
        yield row


def _add_timer(statement: str) -> str:
    """Return source code that runs ``statement`` and prints the elapsed seconds."""
    return f"start = time.perf_counter()\n{statement}\nprint(time.perf_counter() - start)"


def report_scaling() -> None:
    """Measure the time and memory of expensive calls, at a typical size and at ten times that."""
    header = ["call", *["size", "seconds", "MB"] * 2]
    print_table("Scaling of expensive calls", header, _iter_scaling_rows())


def _iter_cold_start_rows() -> Iterator[TableRow]:
    sage_imports = "import sage.all; from sage_svm import *"
    for title, setup, statement in [
        ("import, after Sage has started", "import sage.all", "from sage_svm import *"),
        ("first solve(), 100 rows", sage_imports, "ClassificationProblem(*blobs()).solve()"),
        (
            "first solve(), Gaussian, 5,000 rows",
            sage_imports,
            "ClassificationProblem(*blobs(5000), 1, GaussianKernel()).solve()",
        ),
        (
            "first estimator fit, with all imports",
            "",
            "from sage_svm.estimators import SVC; SVC().fit([[0], [1]], [0, 1])",
        ),
    ]:
        script = f"import time\n{setup}\n{_add_timer(statement)}"
        yield [title, min(_run_script(script)[0] for _ in range(3))]
    with tempfile.TemporaryDirectory() as directory:
        for file_name in ("cs229_q1.csv", "magic.svm.xz"):
            command = [sys.executable, "-m", "sage_svm", DATA_DIRECTORY / file_name]
            seconds, _ = time_call(partial(subprocess.check_output, command, cwd=directory))
            yield [f"python -m sage_svm {file_name}", seconds]


def report_cold_starts() -> None:
    """Time the import and the first call in a new process."""
    print_table("Cold starts", ["workload", "seconds"], _iter_cold_start_rows())


def _iter_reading_rows(directory: Path) -> Iterator[TableRow]:
    X, y = make_overlapping_blobs(200_000, 20)
    frame = pd.DataFrame(X.round(5)).add_prefix("x").assign(label=y)
    frame.to_csv(directory / "big.csv", index=False)
    frame[:5000].to_excel(directory / "sheet.xlsx", index=False)
    for title, file, parse_file in [
        ("CSV, 200,000 x 21", directory / "big.csv", pd.read_csv),
        ("xlsx, 5,000 x 21", directory / "sheet.xlsx", pd.read_excel),
        (
            "spamTrain.mat",
            DATA_DIRECTORY / "spamTrain.mat",
            lambda path: np.asarray(loadmat(path)["X"], float),
        ),
        (
            "sector_scale.svm.xz",
            DATA_DIRECTORY / "sector_scale.svm.xz",
            lambda path: load_svmlight_file(io.BytesIO(lzma.decompress(path.read_bytes()))),
        ),
    ]:
        seconds, _ = time_call(partial(read_data, file))
        parser_seconds, _ = time_call(partial(parse_file, file))
        yield [title, seconds, parser_seconds, seconds / parser_seconds]


def report_file_reading() -> None:
    """Compare ``read_data`` with the parser that it calls."""
    header = ["file", "read_data", "parser alone", "ratio"]
    with tempfile.TemporaryDirectory() as directory:
        print_table("Reading files", header, _iter_reading_rows(Path(directory)))
