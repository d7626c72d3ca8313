"""
One model for each formulation and kernel, through documented names only.

``python tests/release_cases.py FILE.zip``, run on a release, stores their model files, pickles,
decision values and proved bounds. Later versions must load the files and reproduce the results.
"""

import json
import pickle
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import sage.all as sage
from scipy.sparse import csr_matrix

import sage_svm as svm
from sage_svm import estimators, symbolic

rng = np.random.default_rng(0)
ROWS = rng.normal(size=(20, 2)).round(2) + 1
ROWS, NEW_ROWS = ROWS[:16], ROWS[16:]
TARGETS = (2 * ROWS[:, 0] - ROWS[:, 1] + rng.normal(size=16)).round(2)
LABELS, THREE_LABELS = np.median(TARGETS) < TARGETS, np.argsort(np.argsort(TARGETS)) // 6
WORDS = ["".join(rng.choice(list("ab" if label else "bc"), 5)) for label in LABELS]


def build_penalised_bias(X, **options):
    w, b = sage.SR.var("w b")
    i, xi, dot = symbolic.i, symbolic.family("xi")(symbolic.i), symbolic.dot
    f, objective = dot(w, symbolic.phi(i)) + b, (dot(w, w) + b**2) / 2 + 2 * symbolic.Sum(xi)
    primal = symbolic.Primal(objective, [symbolic.y(i) * f >= 1 - xi, xi >= 0], [b, xi], [w])
    return primal.problem(X, LABELS, decision=f, **options)


def bind_problem(problem_class, *targets, **fixed_options):
    return lambda X, **options: problem_class(X, *targets, **fixed_options, **options)


CLASSIFICATION, REGRESSION = svm.ClassificationProblem, svm.RegressionProblem
FORMULATIONS = {
    "hinge": bind_problem(CLASSIFICATION, LABELS, C=2, class_weight={True: 3}),
    "squared_hinge": bind_problem(CLASSIFICATION, LABELS, loss="squared_hinge", fit_bias=False),
    "least_squares": bind_problem(CLASSIFICATION, LABELS, loss="least_squares"),
    "nu": bind_problem(CLASSIFICATION, LABELS, nu=0.8),
    "pairs": bind_problem(CLASSIFICATION, THREE_LABELS, class_weight="balanced"),
    "rest": bind_problem(CLASSIFICATION, THREE_LABELS, multiclass="ovr", C=3),
    "epsilon": bind_problem(REGRESSION, TARGETS, sample_weight=np.arange(16) % 3 + 1),
    "nu_regression": bind_problem(REGRESSION, TARGETS, nu=0.45),
    "squared": bind_problem(REGRESSION, TARGETS, loss="squared"),
    "huber": bind_problem(REGRESSION, TARGETS, loss="huber", epsilon=0),
    "one_class": bind_problem(svm.NoveltyProblem, nu=0.45),
    "ball": bind_problem(svm.EnclosingBallProblem, nu=0.45),
    "stated": build_penalised_bias,
}
MAIN_KERNELS = {
    "linear": svm.LinearKernel(),
    "polynomial": svm.PolynomialKernel(2, 0.5),
    "gaussian": svm.GaussianKernel(),
}


def get_letter_counts(word):
    return {letter: word.count(letter) for letter in word}


def build_graph(word):
    graph = sage.graphs.PathGraph(len(word))
    graph.set_vertices(dict(enumerate(word)))
    return graph


def generate_inputs():
    """Yield a name, the training rows, the new rows and the options of a classification."""
    kernels = {
        "laplacian": svm.LaplacianKernel(0.5),
        "matern": svm.MaternKernel(),
        "sigmoid": svm.SigmoidKernel(0.05),
        "symbolic": svm.SymbolicKernel(lambda x, y: (x * y + 2) ** 2, 2),
        "combined": (svm.GaussianKernel() + 2 * svm.LinearKernel()).normalised() ** 2,
    }
    for name, kernel in kernels.items():
        yield name, ROWS, NEW_ROWS, {"kernel": kernel}
    gram_matrices = (ROWS @ ROWS.T + np.eye(16)).round(4), NEW_ROWS @ ROWS.T
    yield "precomputed", *gram_matrices, {"kernel": svm.PrecomputedKernel()}
    yield "scaled", ROWS, NEW_ROWS, {"scale": "standard", "kernel": svm.GaussianKernel()}
    yield "sparse", csr_matrix(ROWS), csr_matrix(NEW_ROWS), {"kernel": svm.GaussianKernel()}
    yield "extended", ROWS + 1e5, NEW_ROWS + 1e5, {"kernel": svm.PolynomialKernel(3)}
    yield "extended_linear", ROWS + 1e13, NEW_ROWS + 1e13, {}
    yield "hard_margin", ROWS, NEW_ROWS, {"C": sage.oo, "kernel": svm.GaussianKernel(2)}
    frame = pd.DataFrame({"size": ROWS[:, 0], "colour": [word[0] for word in WORDS]})
    frame.loc[3, "size"] = np.nan
    yield "table", svm.Dataset(frame, missing="impute").X, frame[:4], {"scale": "range"}
    words = [*WORDS[:3], "abcab"]
    yield "spectrum", WORDS, words, {"kernel": svm.GaussianKernel().on(svm.SpectrumKernel(2))}
    yield "features", WORDS, words, {"kernel": svm.FeatureKernel(get_letter_counts)}
    graphs = [*map(build_graph, WORDS)], [*map(build_graph, words)]
    yield "graphs", *graphs, {"kernel": svm.WeisfeilerLehmanKernel(1)}
    rankings = [[[*map(float, row), 1.0] for row in rows] for rows in (ROWS, NEW_ROWS)]
    yield "kendall", *rankings, {"kernel": svm.KendallKernel()}
    numbers = (ROWS[:, 0] + 3).round(2).tolist()
    yield "function", numbers, [2.5, 4.5], {"kernel": svm.FunctionKernel(min)}


def generate_problems():
    """Yield a name, a problem, new rows, and the options of ``solve``."""
    for name, build_problem in FORMULATIONS.items():
        for kernel_name, kernel in MAIN_KERNELS.items():
            problem = build_problem(ROWS, kernel=kernel)
            yield f"{name}-{kernel_name}", problem, NEW_ROWS, {}
            yield f"{name}-{kernel_name}-exact", problem, NEW_ROWS, {"exact": True}
    for name, X, new_rows, options in generate_inputs():
        solve_options = {"allow_indefinite": name == "sigmoid"}
        yield name, CLASSIFICATION(X, LABELS, **options), new_rows, solve_options
    irrational = [[sage.sqrt(2) * k, k % 3] for k in range(6)]
    yield "algebraic", CLASSIFICATION(irrational, [0, 0, 1, 0, 1, 1]), NEW_ROWS, {"exact": True}


def generate_estimators():
    """Yield a name, a fitted estimator, and new rows."""
    for name in ("SVC", "NuSVC", "LinearSVC", "SVR", "NuSVR", "LinearSVR", "OneClassSVM"):
        y = THREE_LABELS if name.endswith("C") else TARGETS
        options = {"tol": 1e-9} | ({"nu": 0.7} if name == "NuSVC" else {})
        yield name, getattr(estimators, name)(**options).fit(ROWS, y), NEW_ROWS
    yield "SVC-kernel", estimators.SVC(kernel=svm.MaternKernel()).fit(ROWS, LABELS), NEW_ROWS
    yield "SVC-extended", estimators.SVC(kernel="poly").fit(ROWS + 1e5, LABELS), NEW_ROWS + 1e5
    yield "LinearSVC-extended", estimators.LinearSVC().fit(ROWS + 1e13, LABELS), NEW_ROWS + 1e13
    for name in ("pairs", "epsilon", "one_class"):
        yield f"model-{name}", FORMULATIONS[name](ROWS).solve().estimator(), NEW_ROWS


def get_model_values(model, X):
    return [float(value) for value in model.decision_function(X).list()]


def get_estimator_values(estimator, X):
    return np.ravel(getattr(estimator, "decision_function", estimator.predict)(X)).tolist()


def write_archive(archive, directory):
    results = {}
    for name, problem, X, options in generate_problems():
        model = problem.solve(**options)
        certificate = model.verify()
        results[name] = {
            "values": get_model_values(model, X),
            "bounds": [*map(float, certificate.bounds())],
            "verdict": certificate.verdict().split(" gap of")[0],
        }
        if name == "pairs-gaussian":
            model = model.calibrated()
            results[name]["probabilities"] = [*map(float, model.probabilities(X).list())]
        for suffix, with_data in ((".svm", False), ("-data.svm", True), (".sobj", False)):
            model.save(directory / f"{name}{suffix}", data=with_data)
            archive.write(directory / f"{name}{suffix}", f"{name}{suffix}")
        archive.writestr(f"{name}.pickle", pickle.dumps((problem, model)))
    for name, estimator, X in generate_estimators():
        results[name] = {"values": get_estimator_values(estimator, X)}
        archive.writestr(f"{name}.pickle", pickle.dumps(estimator))
    archive.writestr("results.json", json.dumps(results))


if __name__ == "__main__":
    import release_cases  # so that pickles name this module, and not __main__

    with (
        zipfile.ZipFile(sys.argv[1], "w", zipfile.ZIP_LZMA) as file,
        tempfile.TemporaryDirectory() as directory,
    ):
        release_cases.write_archive(file, Path(directory))
