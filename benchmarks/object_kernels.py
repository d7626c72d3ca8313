"""Graph kernels compared with GraKeL, and the cost of a sum of kernels."""

from __future__ import annotations

import json
import lzma
from collections.abc import Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

from common import DATA_DIRECTORY, TableRow, make_overlapping_blobs, print_table, time_call
from sage.all import Graph
from sklearn import svm

from sage_svm import ClassificationProblem, GaussianKernel, LinearKernel, WeisfeilerLehmanKernel

if TYPE_CHECKING:
    from sage_svm.kernels.base import Kernel
    from sage_svm.utils.typing import Array


def _measure_graph_kernel(data_name: str) -> TableRow:
    """Time both libraries from a list of graphs to a fitted model."""
    import grakel

    with lzma.open(DATA_DIRECTORY / f"{data_name}.jsonl.xz") as file:
        records = [json.loads(line) for line in file]
    y = [record["class"] for record in records]
    graphs, grakel_graphs = [], []
    for record in records:
        vertex_labels = dict(enumerate(record["vertex_labels"]))
        graph = Graph([list(vertex_labels), record["edges"]], format="vertices_and_edges")
        graph.set_vertices(vertex_labels)
        graphs.append(graph)
        grakel_graphs.append([graph.to_dictionary(), vertex_labels])

    def fit_baseline() -> svm.SVC:
        gram = grakel.WeisfeilerLehman(n_iter=5, normalize=True).fit_transform(grakel_graphs)
        return svm.SVC(kernel="precomputed", C=10).fit(gram, y)

    kernel = WeisfeilerLehmanKernel(5).normalised()
    seconds, model = time_call(lambda: ClassificationProblem(graphs, y, 10, kernel).solve(tol=1e-3))
    baseline_seconds, baseline = time_call(fit_baseline, budget_seconds=12)
    support_counts = len(model.support()), len(baseline.support_)
    return [data_name, seconds, baseline_seconds, baseline_seconds / seconds, *support_counts]


def _time_solve(X: Array, y: Array, kernel: Kernel) -> float:
    return time_call(lambda: ClassificationProblem(X, y, kernel=kernel).solve())[0]


def _iter_kernel_sum_rows() -> Iterator[TableRow]:
    for row_count, feature_count in ((2_000, 100), (20_000, 10)):
        X, y = make_overlapping_blobs(row_count, feature_count)
        gaussian = GaussianKernel(1 / feature_count)
        summands = {"linear": LinearKernel(), "linear / d": LinearKernel() / feature_count}
        for summand_name, summand in summands.items():
            gaussian_seconds = _time_solve(X, y, gaussian)
            sum_seconds = _time_solve(X, y, gaussian + summand)
            title = f"{row_count:,} x {feature_count}, plus {summand_name}"
            yield [title, gaussian_seconds, sum_seconds, sum_seconds / gaussian_seconds]


def report_graph_kernels_and_sums() -> None:
    """Time the Weisfeiler-Lehman kernel if GraKeL is installed, and then sums of kernels."""
    if find_spec("grakel"):
        header = ["workload", "sage_svm", "GraKeL with scikit-learn", "speedup"]
        header += ["support vectors: sage_svm", "baseline"]
        print_table("Graph kernels", header, map(_measure_graph_kernel, ("mutag", "nci1")))
    else:
        print("\nFor the graph kernels, pip install 'grakel>=0.1.11', which needs a C++ compiler.")
    header = ["workload", "Gaussian alone", "sum", "ratio"]
    print_table("Sums of kernels", header, _iter_kernel_sum_rows())
