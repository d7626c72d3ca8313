"""Parametric solutions: ``solve_for`` on data that contain a symbol."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from common import TableRow, make_overlapping_blobs, print_table, time_call
from sage.all import SR

from sage_svm import ClassificationProblem, LinearKernel, PolynomialKernel


def _iter_parametric_rows() -> Iterator[TableRow]:
    symbol, linear = SR.var("h"), LinearKernel()
    for row_count, feature_count, kernel in (
        (10, 2, linear),
        (30, 2, linear),
        (30, 2, PolynomialKernel(2)),
        (100, 2, linear),
        (100, 5, linear),
    ):
        X, y = make_overlapping_blobs(row_count, feature_count)
        rows = np.rint(4 * X).astype(int).tolist()
        rows[0][0] = symbol
        problem = ClassificationProblem(rows, y, 1, kernel)
        seconds, pieces = time_call(lambda problem=problem: problem.solve_for(symbol).pieces())
        yield [row_count, feature_count, kernel.name, len(pieces), seconds]


def report_parametric_solutions() -> None:
    """Time the exact solution for all real values of the symbol."""
    header = ["rows", "features", "kernel", "pieces", "solve_for"]
    print_table("Parametric solutions", header, _iter_parametric_rows())
