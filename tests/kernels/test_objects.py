"""Kernels on objects, against brute force and published values."""

import itertools
import json
import lzma
import math
import pickle
import random

import numpy as np
import pandas as pd
import pytest
from sage.all import (
    QQ,
    RDF,
    RR,
    ZZ,
    DiGraph,
    EllipticCurve,
    Graph,
    Permutations,
    SymmetricGroup,
    Word,
    gcd,
    graphs,
    oo,
    polytopes,
    var,
)
from scipy.stats import kendalltau
from sklearn import svm
from sklearn.model_selection import StratifiedKFold

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    FeatureKernel,
    FunctionKernel,
    GaussianKernel,
    IndefiniteKernelError,
    KendallKernel,
    LaplacianKernel,
    NoveltyProblem,
    PolynomialKernel,
    RegressionProblem,
    SpectrumKernel,
    WeisfeilerLehmanKernel,
    audit,
    checker,
    load_model,
    tune,
)


def load_molecules(path):
    molecules, labels = [], []
    for line in map(json.loads, lzma.decompress(path.read_bytes()).splitlines()):
        graph = Graph(
            [range(len(line["vertex_labels"])), line["edges"]], format="vertices_and_edges"
        )
        graph.set_vertices(dict(enumerate(line["vertex_labels"])))
        molecules.append(graph)
        labels.append(line["class"])
    return molecules, labels


@pytest.mark.parametrize(
    ("name", "values", "total", "accuracy"),
    [
        ("mutag", [780, 430, 732], 10_152_522, 0.824),
        ("nci1", [342, 267, 578], 10_508_907_614, 0.846),
    ],
)
def test_weisfeiler_lehman_on_molecules(shared, name, values, total, accuracy):
    (X, y), K = load_molecules(shared / "data" / f"{name}.jsonl.xz"), WeisfeilerLehmanKernel(5)
    assert [K(X[0], X[0]), K(X[0], X[1]), K(X[1], X[1])] == values
    problem = ClassificationProblem(X, y, kernel=K.normalised())
    assert (np.asarray(problem._spec.points.values.sum(axis=0)) ** 2).sum() == total
    folds = StratifiedKFold(10, shuffle=True, random_state=0)
    assert tune(problem, C=[10], cv=folds).scores().mean() == pytest.approx(accuracy, abs=1e-3)


def test_mutag_is_solved_exactly_and_checked(shared, tmp_path):
    X, y = load_molecules(shared / "data" / "mutag.jsonl.xz")
    model = ClassificationProblem(X, y, kernel=WeisfeilerLehmanKernel(3)).solve(exact=True)
    model.verify().save(tmp_path / "proof.json")
    ((lower, upper),) = checker.check_file(tmp_path / "proof.json")
    assert QQ(lower) == QQ(upper) == model.objective()


def make_reference_spectrum(k):
    def count_matches(a, b):
        starts = itertools.product(range(len(a) - k + 1), range(len(b) - k + 1))
        return sum(a[i : i + k] == b[j : j + k] for i, j in starts)

    return count_matches


def test_promoters_are_cross_validated(shared):
    table, folds = pd.read_csv(shared / "data" / "promoters.csv"), StratifiedKFold(5)
    X, y = table["sequence"], table["class"].to_numpy(str)
    K = np.array(
        [
            [make_reference_spectrum(4)(a, b) for b in X[: i + 1]] + [0] * (105 - i)
            for i, a in enumerate(X)
        ]
    )
    K = K + np.tril(K, -1).T
    expected = [
        svm.SVC(kernel="precomputed").fit(K[a][:, a], y[a]).score(K[b][:, a], y[b])
        for a, b in folds.split(X, y)
    ]
    result = tune(ClassificationProblem(X, y, kernel=SpectrumKernel(4)), C=[1], cv=folds)
    assert result.scores().ravel() == pytest.approx(expected) and np.mean(expected) > 0.9


def list_reference_colours(graph, iteration_count):
    """Return the Weisfeiler-Lehman colours, each represented by its full subtree as text."""
    colour_by_vertex = {v: repr(graph.get_vertex(v)) for v in graph}
    colours = list(colour_by_vertex.values())
    for _ in range(iteration_count):
        neighbour_colours = {v: [] for v in graph}
        for u, v in graph.edges(labels=False, sort=False):
            neighbour_colours[u].append(colour_by_vertex[v])
            if not graph.is_directed() and u != v:
                neighbour_colours[v].append(colour_by_vertex[u])
        colour_by_vertex = {
            v: f"{colour_by_vertex[v]}{sorted(neighbour_colours[v])}" for v in graph
        }
        colours += colour_by_vertex.values()
    return colours


@pytest.mark.parametrize("seed", range(12))
def test_spectrum_kernel_matches_brute_force(seed):
    generator = random.Random(seed)
    a, b = ("".join(generator.choices("abc", k=generator.randint(0, 12))) for _ in range(2))
    for k in (1, 2, 3):
        K = SpectrumKernel(k)
        assert (
            K(a, b)
            == K(Word(a), b)
            == K([*map(ord, a)], Word([*map(ord, b)]))
            == make_reference_spectrum(k)(a, b)
        )


@pytest.mark.parametrize("seed", range(12))
def test_kendall_kernel_matches_scipy(seed):
    generator = random.Random(seed)
    s, t = (generator.sample(range(1, 7), 6) for _ in range(2))
    tau = KendallKernel()(Permutations(6)(s), SymmetricGroup(6)(t))
    assert float(tau) == pytest.approx(kendalltau(s, t).statistic)


@pytest.mark.parametrize("seed", range(12))
def test_weisfeiler_lehman_kernel_matches_brute_force(seed):
    generator = random.Random(seed)
    pair = []
    for _ in range(2):
        graph = (DiGraph if seed % 2 else Graph)(loops=True, multiedges=True)
        graph.add_vertices(["a", 1, (2, 3), 4][: generator.randint(1, 4)])
        graph.add_edges(
            [generator.choices(list(graph), k=2) for _ in range(generator.randint(0, 4))]
        )
        graph.set_vertex("a", generator.choice([None, "N"]))
        pair.append(graph)
    expected = sum(
        c == d for c, d in itertools.product(*(list_reference_colours(g, 2) for g in pair))
    )
    assert WeisfeilerLehmanKernel(2)(*pair) == expected


def make_words(count, letters, seed):
    generator = random.Random(seed)
    return ["".join(generator.choices(letters, k=generator.randint(3, 9))) for _ in range(count)]


def compute_frequencies(word):
    return {letter: QQ((word.count(letter), len(word))) for letter in sorted(set(word))}


def get_min_length(a, b):
    return min(len(a), len(b))


S, WORDS, NEW_WORDS = SpectrumKernel(2), make_words(24, "abc", 0), make_words(8, "abcde", 1)
LABELS = [word.count("a") > word.count("b") for word in WORDS]
KERNELS = {
    "linear": S,
    "normalised": S.normalised(),
    "gaussian": GaussianKernel(0.1).on(S),
    "laplacian": LaplacianKernel(0.1).on(S) + GaussianKernel(0.2).on(S),
    "two maps": S + SpectrumKernel(1),
    "product": 2 * S * PolynomialKernel(2).on(SpectrumKernel(1)),
    "fractions": GaussianKernel(2).on(FeatureKernel(compute_frequencies)),
    "function": FunctionKernel(get_min_length) + S / 3,
    "rounded": (FunctionKernel(get_min_length) + GaussianKernel(0.1).on(S)).normalised(),
}
for_each_kernel = pytest.mark.parametrize("name", KERNELS)


@for_each_kernel
def test_prediction_handles_unseen_features(name):
    K = KERNELS[name]
    gram, cross = (
        np.array([[float(K(a, b)) for b in WORDS] for a in A]) for A in (WORDS, NEW_WORDS)
    )
    expected = (
        svm.SVC(kernel="precomputed", C=3, tol=1e-10).fit(gram, LABELS).decision_function(cross)
    )
    problem = ClassificationProblem(WORDS, LABELS, C=3, kernel=K)
    assert problem.kernel() == problem.options()["kernel"] == K
    for model in (problem.solve(), problem.solve(exact=True)):
        assert [*map(float, model.decision_function(NEW_WORDS))] == pytest.approx(
            expected, abs=1e-4
        )
        assert model.predict(NEW_WORDS[0]) == model.predict(NEW_WORDS)[0] == (expected[0] > 0)
        lower, upper = model.verify().decision_bounds(NEW_WORDS)
        assert lower == pytest.approx(expected, abs=0.01) and upper == pytest.approx(
            expected, abs=0.01
        )
    assert model.verify().is_optimal() and len(model.plot()) > 3
    assert (model.base_ring() is QQ) == (K.is_rational or name == "rounded")


@for_each_kernel
@pytest.mark.parametrize("data", [False, True])
def test_model_round_trips_through_file_and_pickle(name, data, tmp_path):
    K, path = KERNELS[name], tmp_path / "model"
    problem = ClassificationProblem(WORDS, LABELS, kernel=K)
    model, is_code = problem.solve(), name in ("fractions", "function", "rounded")
    model.save(path, data=data)
    if is_code:
        with pytest.raises(ValueError, match="give it again"):
            load_model(path)
        function = compute_frequencies if name == "fractions" else get_min_length
        assert load_model(path, kernel=function) == model
    for loaded in (load_model(path, K if is_code else None), pickle.loads(pickle.dumps(model))):
        assert loaded == model and loaded.decision_function(NEW_WORDS) == model.decision_function(
            NEW_WORDS
        )
        certificate = audit(loaded, WORDS, LABELS)
        assert (
            certificate.relative_gap() < 1e-6
            and certificate.label_is_proved(NEW_WORDS).mean() > 0.8
        )
    assert pickle.loads(pickle.dumps(problem)) == problem


def test_unserialisable_objects_must_be_supplied_on_load(tmp_path):
    X, path = [graphs.PathGraph(n) for n in range(1, 7)], tmp_path / "model"
    K = FunctionKernel(lambda G, H: min(G.order(), H.order()))
    model = ClassificationProblem(X, [0, 0, 1, 1, 0, 0], C=oo, kernel=K).solve(exact=True)
    model.save(path)
    assert load_model(path, K, X).predict(X) == [0, 0, 1, 1, 0, 0]
    with pytest.raises(ValueError, match="objects=X"):
        load_model(path, K)
    with pytest.raises(ValueError, match="does not give the model's values"):
        load_model(path, K, X[::-1])
    with pytest.raises(ValueError, match="not SpectrumKernel"):
        load_model(path, S)


def test_unserialisable_feature_keys_are_rejected(tmp_path):
    X, path = [graphs.PathGraph(n) for n in range(1, 7)], tmp_path / "model"
    keyed = FeatureKernel(lambda G: {G.copy(immutable=True): 1})
    with pytest.raises(ValueError, match="use their str"):
        ClassificationProblem(X, [0, 1] * 3, kernel=keyed).solve().save(path)


def test_tuning_reuses_kernel_function_values():
    calls = []
    K = FunctionKernel(lambda a, b: calls.append(1) or gcd(a, b))
    problem = ClassificationProblem(range(1, 101), [n % 6 == 0 for n in range(1, 101)], kernel=K)
    call_count = len(calls)
    model = tune(problem, C=[1, 10]).model()
    assert len(calls) == call_count < 0.55 * 100**2
    assert model.predict(ZZ(600)) and len(calls) == call_count + len(model.support())


def test_regression_on_elliptic_curves():
    curves = [EllipticCurve([a, 1]) for a in range(1, 9)]
    K = FeatureKernel(lambda E: [E.ap(p) for p in (5, 7, 11)], names=["a5", "a7", "a11"])
    points = [E.Np(7) for E in curves]
    model = RegressionProblem(curves, points, C=oo, epsilon=0, kernel=K).solve(exact=True)
    assert model.expression() == 8 - var("a7")


def test_novelty_detection_on_polytopes():
    solids = [polytopes.cube(), polytopes.simplex(3), polytopes.octahedron()]
    K = FeatureKernel(lambda P: P.f_vector())
    assert (
        NoveltyProblem(solids, kernel=GaussianKernel().on(K))
        .solve()
        .predict(polytopes.cuboctahedron())
        == -1
    )


def test_enclosing_ball_on_strings():
    ball = EnclosingBallProblem(["aa", "ab"], kernel=SpectrumKernel(1)).solve(exact=True)
    assert ball.predict(["ab", "abz"]) == [1, -1]


def test_multiclass_classification_of_permutations():
    X = Permutations(4)
    model = ClassificationProblem(
        X, [min(p.length(), 5) // 2 for p in X], C=oo, kernel=KendallKernel()
    )
    assert model.solve(exact=True).training_score() == 1 and len(model.solve().plot()) > 3


def test_vector_kernel_in_object_sum_acts_on_entries():
    K = SpectrumKernel(1) + PolynomialKernel(2)
    assert K([1, 2], [2, 3]) == 1 + (2 + 6 + 1) ** 2


def test_with_options_replaces_vector_kernel():
    problem = ClassificationProblem(WORDS, LABELS, kernel=S)
    assert problem.with_options(kernel=GaussianKernel(1)).kernel() == GaussianKernel(1).on(S)
    assert problem.with_options(kernel=SpectrumKernel(1), C=oo).solve().training_score() == 1
    result = tune(problem.with_options(kernel=GaussianKernel()), C=[9], gamma=[0.01, 0.1], cv=3)
    assert result.model().kernel() == GaussianKernel(result.best()["gamma"]).on(S)


@pytest.mark.parametrize(
    ("X", "kernel", "error", "message"),
    [
        ([1, 2], FunctionKernel(lambda a, b: a), ValueError, "must be symmetric"),
        ([1, 2], FunctionKernel(max), IndefiniteKernelError, "not positive semidefinite"),
        ([1, 2], FunctionKernel(lambda a, b: None), ValueError, "not a finite real number"),
        ([1, 2], FeatureKernel(range), ValueError, "row 1 of phi.X. has 2 entries"),
        ([1, 0], FeatureKernel(lambda n: [1 // n]), ZeroDivisionError, "row 1 of X"),
        ([1, 2], FeatureKernel(lambda n: {"a": "b"}), ValueError, "not a finite real number"),
        (["a", "b"], S, ValueError, "finds no features"),
        (["ab", "b"], S.normalised(), ValueError, "cannot be normalised"),
        ("ab", S, TypeError, "list of objects"),
        ([1, 2], S, TypeError, "string or a finite word"),
        (["a", "b"], WeisfeilerLehmanKernel(), TypeError, "Sage's graphs"),
        (["ab", "ba"], KendallKernel(), TypeError, "takes permutations"),
        (["ab", "b"], (LaplacianKernel(1) + GaussianKernel(1)).on(S), ValueError, "Manhattan"),
        (["ab", "b"], FunctionKernel(max) + GaussianKernel().on(S), ValueError, "gamma must be"),
        ([[1, 2], [1, 3, 2]], KendallKernel(), ValueError, "same length"),
    ],
)
def test_invalid_object_kernel_input_is_rejected(X, kernel, error, message):
    with pytest.raises(error, match=message):
        ClassificationProblem(X, [0, 1], C=oo, kernel=kernel).solve()


def test_audit_rejects_objects_with_unseen_features():
    model = ClassificationProblem(["a", "b"], [1, 0], oo, SpectrumKernel(1)).solve(exact=True)
    assert audit(model, ["b", "a"], [0, 1]).is_optimal()
    with pytest.raises(ValueError, match="no training object had"):
        audit(model, ["acccc", "bdddd"], [1, 0])


def test_audit_rejects_reordered_objects_of_function_kernel():
    kernel = FunctionKernel(lambda a, b: int(a == b))
    model = ClassificationProblem(["a", "b"], [1, 0], oo, kernel).solve(exact=True)
    assert audit(model, ["a", "b"], [1, 0]).is_optimal()
    with pytest.raises(ValueError, match="original order"):
        audit(model, ["b", "a"], [1, 0])


def test_single_permutation_is_treated_as_one_object():
    X = list(Permutations(3))
    model = ClassificationProblem(X, [0, 0, 0, 1, 1, 1], oo, KendallKernel()).solve()
    assert model.predict(X[-1]) == 1 and model.predict(iter(X[:2])) == [0, 0]


def test_load_rejects_function_that_agrees_only_on_first_object(tmp_path):
    ClassificationProblem([1, 2, 3, 4], [0, 1, 0, 1], oo, FunctionKernel(min)).solve().save(
        tmp_path / "m"
    )
    assert load_model(tmp_path / "m", kernel=min).predict([5, 7]) == [1, 1]
    with pytest.raises(ValueError, match="does not give the model's values"):
        load_model(tmp_path / "m", kernel=math.gcd)


def test_real_keys_are_saved(tmp_path):
    def compute_features(t):
        return {RR(1.5): t, RDF(0.1): t * t}

    model = ClassificationProblem(
        [1, 2, 3], [0, 1, 1], kernel=FeatureKernel(compute_features)
    ).solve()
    model.save(tmp_path / "m")
    assert load_model(tmp_path / "m", compute_features).decision_function(
        [4]
    ) == model.decision_function([4])


def test_feature_symbols_are_distinct():
    kernel = FeatureKernel(lambda t: [t] * 5, names=["x2", "\u03b1", "x1", "a+b", "a-b"])
    symbols = ClassificationProblem([0, 1], [0, 1], kernel=kernel).solve().variables()
    assert [*map(str, symbols)] == ["x2", "alpha", "x1", "a_b_4", "a_b_5"]
