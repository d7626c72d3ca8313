"""Saving and loading models in the native, Sage and LIBSVM formats."""

import io
import json
import os
import pickle
import re
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from forgery import alter_field, iter_leaves
from sage.all import QQ, SR, ZZ, load, oo, pi, save, sqrt, vector
from sage.all import TestSuite as SageTestSuite
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    LinearKernel,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SymbolicKernel,
    audit,
    blobs,
    checker,
    limits,
    load_model,
    read_data,
)

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
X, Y = blobs(24, 3)
BINARY_LABELS = ["no" if label else "sí" for label in Y]
CAUCHY = SymbolicKernel(lambda u, v: 1 / (1 + (u - v) * (u - v)), 2)
MODELS = {
    "float": lambda: ClassificationProblem(
        pd.DataFrame(X, columns=["a", "b"]), BINARY_LABELS, scale="standard"
    ).solve(),
    "exact": lambda: ClassificationProblem(
        X, [ZZ(v) / 2 for v in Y], QQ(1) / 3, class_weight="balanced"
    ).solve(True),
    "pair": lambda: ClassificationProblem(X, Y, multiclass="ovr").solve(True).pairs()[None, 1],
    "balls": lambda: ClassificationProblem(X, Y > 0, kernel=GaussianKernel()).solve(
        True, precision=100
    ),
    "roots": lambda: ClassificationProblem([[0, 0], [sqrt(ZZ(2)), 1]], [0, 1], oo).solve(True),
    "pi": lambda: ClassificationProblem([[0, 0], [pi, 1]], [0.5, 1.5]).solve(),
    "symbolic": lambda: RegressionProblem(X[:8], X[:8, 0], nu=0.5, kernel=CAUCHY).solve(True),
    "sparse": lambda: NoveltyProblem(sparse.csr_array(X), sample_weight=Y).solve(),
    "no bias": lambda: ClassificationProblem(X, BINARY_LABELS, nu=0.9, fit_bias=False).solve(True),
    "precomputed": lambda: ClassificationProblem(
        [[2, 1], [1, 2]], [0, 1], kernel=PrecomputedKernel()
    ).solve(),
}


@pytest.mark.parametrize("name", MODELS)
def test_model_round_trip_with_training_data(name, tmp_path):
    model = MODELS[name]()
    model.save(tmp_path / "m", data=True)
    save(model, str(tmp_path / "s.sobj"))
    for loaded in (
        load_model(tmp_path / "m"),
        load(str(tmp_path / "s.sobj")),
        pickle.loads(pickle.dumps(model)),
    ):
        assert loaded == model and repr(loaded) == repr(model)
        assert str(loaded.decision_function(X)) == str(model.decision_function(X))
        assert str(loaded.predict(X)) == str(model.predict(X))
        if model.solver() == "exact":
            assert loaded.verify().is_optimal()
    SageTestSuite(model).run(raise_on_failure=True)


@pytest.mark.parametrize("suffix", ["svm", "sobj"])
@pytest.mark.parametrize("name", MODELS)
def test_model_round_trip_without_training_data(name, suffix, tmp_path):
    model, file = MODELS[name](), tmp_path / f"m.{suffix}"
    model.save(file)
    loaded = load(str(file)) if suffix == "sobj" else load_model(file)
    assert loaded == model and "without its training rows" in repr(loaded)
    assert str(loaded.decision_function(X)) == str(model.decision_function(X))
    assert str(loaded.predict(X)) == str(model.predict(X))
    assert pickle.loads(pickle.dumps(loaded)) == loaded
    binary_models = [
        candidate.pairs().values() if hasattr(candidate, "pairs") else [candidate]
        for candidate in (loaded, model)
    ]
    for loaded_binary, original_binary in zip(*binary_models, strict=True):
        for method in ("bias", "bias_interval", "objective", "margin"):
            assert str(getattr(loaded_binary, method)()) == str(getattr(original_binary, method)())
    for call in (loaded.verify, loaded.plot, loaded.support, lambda: loaded.save(file, data=True)):
        with pytest.raises(ValueError, match="needs the training rows"):
            call()


def extract_file_numbers(file):
    """Return the absolute values of all numbers in the arrays and header of ``file``."""
    arrays = dict(np.load(file))
    texts = re.findall(r"\d+(?:\.\d+|/\d+)?", arrays.pop("header").tobytes().decode())
    stored_numbers = {float(Fraction(text)) for text in texts}
    return stored_numbers.union(*(np.abs(array.astype(float)).flat for array in arrays.values()))


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize("has_outlier", [False, True])
@pytest.mark.parametrize("kernel", [LinearKernel(), PolynomialKernel(2)], ids=repr)
def test_model_file_omits_rows_not_needed_for_prediction(
    kernel, has_outlier, container, exact, tmp_path
):
    rows, labels = blobs(60, 3)
    rows = np.round(np.array(rows) + np.random.default_rng(0).random((60, 2)), 9)
    rows[5, 0] += 1e9 * has_outlier
    model = ClassificationProblem(container(rows), labels, kernel=kernel).solve(exact)
    model.save(tmp_path / "m")
    stored_numbers = extract_file_numbers(tmp_path / "m")
    leaked_indices = {k for k, row in enumerate(rows) if stored_numbers & set(np.abs(row))}
    if kernel.is_linear:
        assert not leaked_indices
    elif not has_outlier:
        assert leaked_indices == set(model.support())
    assert len(leaked_indices) < 45
    certificate = audit(tmp_path / "m", container(rows), labels)
    assert certificate.is_optimal() if exact else certificate.gap() < 1e-4 * certificate.bounds()[0]
    model.save(tmp_path / "m", data=True)
    assert extract_file_numbers(tmp_path / "m") >= set(np.abs(rows).flat)


@pytest.fixture(scope="module")
def ball_model_file(tmp_path_factory):
    file = tmp_path_factory.mktemp("ball_model") / "m"
    ClassificationProblem([[0], [3]], [-1, 1], oo, GaussianKernel(1)).solve(True).save(file)
    return file


def test_ball_model_file_is_optimal_only_for_training_data(ball_model_file):
    assert audit(ball_model_file, [[0], [3]], [-1, 1]).is_optimal()
    assert not audit(ball_model_file, [[0], [3], [2]], [-1, 1, -1]).is_optimal()


def test_loaded_ball_model_predicts_only_with_sufficient_precision(ball_model_file):
    assert load_model(ball_model_file).predict([[1], [2]]) == [-1, 1]
    with pytest.raises(ValueError, match="needs more bits"):
        load_model(ball_model_file).predict([[20]])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("kernel", [LinearKernel(), PolynomialKernel(2, "scale")], ids=repr)
def test_audit_does_not_certify_file_with_altered_decision_values(kernel, exact, tmp_path):
    rows, file, changed_count = np.round(np.array(X), 1), tmp_path / "m", 0
    model = ClassificationProblem(rows, BINARY_LABELS, kernel=kernel).solve(exact)
    model.save(file)
    arrays = dict(np.load(file))
    header = json.loads(arrays["header"].tobytes())
    altered_headers = [
        alter_field(header, path, value)
        for path, value in iter_leaves(header)
        if not isinstance(value, float)
    ]
    alterations = [
        {"header": np.frombuffer(json.dumps(altered).encode(), np.uint8)}
        for altered in altered_headers
    ]
    alterations += [{name: array * 2} for name, array in arrays.items() if array.dtype == float]
    for alteration in alterations:
        with file.open("wb") as stream:
            np.savez(stream, **arrays | alteration)
        try:
            values = load_model(file).decision_function(rows)
            differs = (values - model.decision_function(rows)).norm(oo) > 1e-9
            certificate = audit(file, rows, BINARY_LABELS) if differs else None
        except ValueError:
            continue
        changed_count += differs
        assert not differs or (not certificate.is_optimal() and certificate.gap() > 1e-6)
    assert changed_count >= 2


def test_audit_of_weighted_model_file_requires_sample_weight(tmp_path):
    ClassificationProblem(X, BINARY_LABELS, sample_weight=Y + 1).solve(True).save(tmp_path / "m")
    assert audit(tmp_path / "m", X, BINARY_LABELS, sample_weight=Y + 1).is_optimal()
    with pytest.raises(ValueError, match="sample_weight"):
        audit(tmp_path / "m", X, BINARY_LABELS)


def test_highly_compressible_model_file_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.UNPACKED, "most", 0)
    model = ClassificationProblem(
        np.repeat([[0.0] * 300, [1.0] * 300], 2000, 0), [0] * 2000 + [1] * 2000
    ).solve()
    model.save(tmp_path / "m", data=True)
    assert load_model(tmp_path / "m") == model


def test_problem_pickle_round_trip():
    for problem in (
        ClassificationProblem(X, Y, SR.var("C")),
        RegressionProblem(X, Y),
        NoveltyProblem(X),
    ):
        assert pickle.loads(pickle.dumps(problem)) == problem != problem.with_options(scale="range")
        SageTestSuite(problem).run(raise_on_failure=True)


def test_version_1_exact_model_loads():
    for model in (
        load_model(STORED_DIRECTORY / "exact-1.svm"),
        load(str(STORED_DIRECTORY / "exact-1.sobj")),
    ):
        assert (model.weights(), model.bias()) == (vector([2, 4]) / 5, -QQ(11) / 5)
        assert model.classes() == ["no", "yes"] and model.verify().is_optimal()


def test_version_1_float_model_loads():
    model = load_model(STORED_DIRECTORY / "float-1.svm")
    assert model.predict(pd.DataFrame({"b": [0, 30, 0], "a": [0, 0, 5]})) == [0, 2, 1]
    assert model.verify().gap() < 1e-9


def test_version_1_certificate_is_accepted():
    assert checker.check_file(STORED_DIRECTORY / "certificate-1.json") == [(Fraction(2, 5),) * 2]


def test_version_1_estimator_unpickles():
    estimator = pickle.loads((STORED_DIRECTORY / "estimator-1.pickle").read_bytes())
    assert estimator.decision_function([[1.0], [4.0]]) == pytest.approx([-0.5, 1])


def test_version_1_novelty_model_preserves_predictions():
    model, (rows, _) = load_model(STORED_DIRECTORY / "novelty-1.svm"), blobs(60)
    stored = json.loads((STORED_DIRECTORY / "novelty-1.json").read_text())
    assert model.predict(rows) == stored["labels"]
    assert list(model.decision_function(rows)) == pytest.approx(stored["values"], abs=1e-6)
    assert pickle.loads(pickle.dumps(model)).decision_function(rows) == model.decision_function(
        rows
    )


def test_version_1_problems_unpickle():
    symbolic, regression, novelty = pickle.loads(
        (STORED_DIRECTORY / "problems-1.pickle").read_bytes()
    )
    assert symbolic == ClassificationProblem(
        [[0], [2]], ["a", "b"], SR.var("C"), loss="squared_hinge"
    )
    assert regression == RegressionProblem(
        [[0], [1], [3]], [0, 2, 1], 5, PolynomialKernel(2), nu=0.5
    )
    assert novelty == NoveltyProblem([[0], [1], [3]], 0.75, scale="range")


def test_version_1_certificates_of_all_formulations_are_accepted():
    bounds = checker.check_file(STORED_DIRECTORY / "formulations-1.json")
    stored = json.loads((STORED_DIRECTORY / "formulations-1.json").read_text())["parts"]
    assert len(bounds) == 10
    assert bounds == [(Fraction(part["lower"]), Fraction(part["upper"])) for part in stored]


def test_version_2_models_load():
    rows = [[0], [1], [2], [3], [10**9]]
    for name in ("extended-2.svm", "with-data-2.svm"):
        model = load_model(STORED_DIRECTORY / name)
        assert model.solver().endswith("pivoting") and model.predict(rows) == [0, 0, 1, 1, 0]
    assert model.verify().gap() < 1e-9


def test_version_2_problem_and_model_unpickle():
    problem, model = pickle.loads((STORED_DIRECTORY / "stated-2.pickle").read_bytes())
    assert problem.solve(True) == model and model.unknowns() == {"b": -QQ(3) / 5}


def test_version_2_certificate_is_accepted():
    assert checker.check_file(STORED_DIRECTORY / "certificate-2.json") == [(Fraction(1, 2),) * 2]


def test_corrupted_file_never_loads_as_different_model(tmp_path):
    model, file = MODELS["float"](), tmp_path / "m"
    model.save(file)
    contents, rejected_count = file.read_bytes(), 0
    flipped = [
        contents[:index] + bytes([contents[index] ^ 0x10]) + contents[index + 1 :]
        for index in range(0, len(contents), 7)
    ]
    for corrupted in [b"", pickle.dumps(print), contents[:-30], *flipped]:
        file.write_bytes(corrupted)
        try:
            assert load_model(file) == model  # the flipped byte is padding or a timestamp
        except ValueError as error:
            # A corrupted size field exceeds limits.UNPACKED.
            assert "damaged" in str(error) or "unpack to more" in str(error)
            rejected_count += 1
    assert rejected_count > 0.7 * len(flipped)


def test_load_model_rejects_newer_format_version(tmp_path):
    arrays = dict(np.load(STORED_DIRECTORY / "exact-1.svm"))
    header = json.loads(arrays["header"].tobytes()) | {"version": 99}
    buffer = io.BytesIO()
    np.savez(buffer, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    (tmp_path / "m").write_bytes(buffer.getvalue())
    with pytest.raises(ValueError, match=r"version 99.*newer"):
        load_model(tmp_path / "m")


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    (tmp_path / "m").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        MODELS["float"]().save(tmp_path / "m")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


LIBSVM_TASKS = {
    "-s 0 -c 2": ({"C": 2}, lambda X, y, kernel: ClassificationProblem(X, y, 2, kernel)),
    "-s 1 -n 0.5": (
        {"nu": 0.5},
        lambda X, y, kernel: ClassificationProblem(X, y, kernel=kernel, nu=0.5),
    ),
    "-s 2 -n 0.3": ({"nu": 0.3}, lambda X, y, kernel: NoveltyProblem(X, 0.3, kernel)),
    "-s 3 -p 0.25": (
        {"epsilon": 0.25},
        lambda X, y, kernel: RegressionProblem(X, y, 1, kernel, epsilon=0.25),
    ),
    "-s 4 -n 0.5": ({"nu": 0.5}, lambda X, y, kernel: RegressionProblem(X, y, 1, kernel, nu=0.5)),
}
LIBSVM_KERNELS = {
    "-t 0": LinearKernel(),
    "-t 1 -d 2 -g 0.125 -r 1": PolynomialKernel(2, 0.125),
    "-t 2 -g 0.5": GaussianKernel(0.5),
}


@pytest.mark.parametrize("kernel", LIBSVM_KERNELS)
@pytest.mark.parametrize("task", LIBSVM_TASKS)
@pytest.mark.parametrize("class_count", [2, 3])
def test_model_files_interoperate_with_libsvm(libsvm, tmp_path, task, kernel, class_count):
    for name, seed in (("train", 0), ("test", 1)):
        rows, labels = blobs(45, class_count, seed)
        dump_svmlight_file(
            rows + 4, np.array([5, -2, 3])[labels], str(tmp_path / name), zero_based=False
        )
    train, test = read_data(tmp_path / "train"), read_data(tmp_path / "test")
    parameters, build_problem = LIBSVM_TASKS[task]

    libsvm(f"svm-train -e 1e-8 {task} {kernel} train reference_model")
    reference_model = load_model(tmp_path / "reference_model")
    expected = libsvm("svm-predict test reference_model out")
    assert reference_model.predict(test.X) == pytest.approx(expected, abs=1e-9)
    lower, upper = audit(tmp_path / "reference_model", *train, **parameters).bounds()
    assert 0 <= upper - lower < 2e-3 * abs(lower)

    model = build_problem(*train, LIBSVM_KERNELS[kernel]).solve()
    model.save(tmp_path / "exported_model", format="libsvm")
    assert libsvm("svm-predict test exported_model out") == pytest.approx(
        np.array(model.predict(test.X), float), abs=1e-9
    )
    if "-s 0" in task:
        assert audit(tmp_path / "reference_model", *train).gap() < 2e-3 * lower
        assert audit(tmp_path / "reference_model", *train, C=50).gap() > 1
        difference = reference_model.decision_function(test.X) - model.decision_function(test.X)
        assert np.abs(difference.numpy()).max() < 1e-2


@pytest.mark.parametrize("kernel", [GaussianKernel(0.5), LinearKernel()], ids=repr)
@pytest.mark.parametrize("exact", [False, True])
def test_svm_predict_labels_one_class_boundary_as_inlier(libsvm, tmp_path, kernel, exact):
    rows, labels = blobs(40)
    dump_svmlight_file(rows, labels, str(tmp_path / "train"), zero_based=False)
    model = NoveltyProblem(rows, 0.3, kernel).solve(exact)
    model.save(tmp_path / "exported_model", format="libsvm")
    assert libsvm("svm-predict train exported_model out").tolist() == model.predict(rows)


def test_precomputed_kernel_files_interoperate_with_libsvm(libsvm, tmp_path):
    gram = np.round(X * 100) @ np.round(X * 100).T / 1024 + np.eye(len(X))
    sample_ids = np.arange(1, len(X) + 1)
    dump_svmlight_file(np.column_stack([sample_ids, gram]), Y, str(tmp_path / "train"))
    libsvm("svm-train -t 4 -e 1e-8 train reference_model")
    reference_model = load_model(tmp_path / "reference_model")
    expected = libsvm("svm-predict train reference_model out").tolist()
    assert (
        reference_model.predict(gram)
        == reference_model.predict(read_data(tmp_path / "train").X)
        == expected
    )
    assert audit(reference_model, gram, Y).gap() < 1e-3
    ClassificationProblem(gram, Y, kernel=PrecomputedKernel()).solve().save(
        tmp_path / "exported_model", "libsvm"
    )
    assert libsvm("svm-predict train exported_model out").tolist() == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("float", "scaling"), ("symbolic", "no symbolic kernel"), ("no bias", "integers")],
)
def test_libsvm_export_rejects_unsupported_model(name, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        MODELS[name]().save(tmp_path / "m", format="libsvm")


def test_load_model_rejects_corrupted_libsvm_file(tmp_path):
    ClassificationProblem(X, Y).solve().save(tmp_path / "m", format="libsvm")
    text = (tmp_path / "m").read_text()
    for corrupted in (
        text[:-3],
        text.rpartition("\n")[0].rpartition("\n")[0] + "\n",
        text.replace("rho", ""),
    ):
        (tmp_path / "m").write_text(corrupted)
        with pytest.raises(ValueError, match="damaged"):
            load_model(tmp_path / "m")
