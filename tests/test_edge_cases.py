"""Edge-case input, size limits on untrusted input, and protection of existing files."""

import bz2
import copy
import datetime
import gzip
import io
import json
import lzma
import os
import pickle
import subprocess
import sys
import zipfile
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from sage.all import SR, Partition, load
from scipy import sparse
from scipy.io import savemat
from sklearn.ensemble import BaggingClassifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from sage_svm import (
    ClassificationProblem,
    Dataset,
    GaussianKernel,
    PolynomialKernel,
    RegressionProblem,
    SizeLimitError,
    SymbolicKernel,
    audit,
    blobs,
    estimators,
    limits,
    load_model,
    moons,
    read_data,
    tune,
)
from sage_svm.cli import main
from sage_svm.estimators import SVC, SVR
from sage_svm.kernels.base import Kernel
from sage_svm.plotting import pictures

CSV_TEXT = "x,class\n" + "".join(f"{k},{'ab'[k > 4]}\n" for k in range(10))


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "h.csv").write_text(CSV_TEXT)
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    [
        ["~/h.csv", "--save=~/h.csv"],
        ["h.csv", "--save=~/h.csv"],
        ["~/h.csv", "--save", "./h.csv"],
        ["h.csv", "--plot", "soft.png"],
        ["h.csv", "--plot", "hard.png"],
        ["h.csv", "--ignore", "class", "--label", "labels.txt", "--save", "labels.txt"],
        ["h.csv", "--save", "o.png", "--plot", "o.png"],
        ["h.csv", "--save", "o.png", "--plot", "~/o"],
        ["h.csv", "--save", "svm.png"],
        ["h.csv", "--save", "nowhere/m"],
    ],
    ids=" ".join,
)
def test_cli_rejects_conflicting_or_invalid_output_path(arguments, home_directory, capsys):
    (home_directory / "soft.png").symlink_to("h.csv")
    os.link(home_directory / "h.csv", home_directory / "hard.png")
    (home_directory / "labels.txt").write_text("a\nb\n" * 5)
    original_contents = {file.name: file.read_bytes() for file in home_directory.iterdir()}
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert not output.out and output.err.startswith("error: ")
    assert {file.name: file.read_bytes() for file in home_directory.iterdir()} == original_contents


def test_cli_writes_plot_atomically(home_directory, monkeypatch, capsys):
    assert main(["h.csv", "-C", "1", "--plot", "pic"]) == 0
    original_image = (home_directory / "pic.png").read_bytes()
    assert original_image.startswith(b"\x89PNG") and "pic.png" in capsys.readouterr().out

    def write_partial_image(self, path, **options):
        with open(path, "wb") as file:
            file.write(b"\x89P")
        raise OSError("No space left on device")

    monkeypatch.setattr(pictures.PanelGrid, "save", write_partial_image)
    assert main(["h.csv", "-C", "1", "--plot", "pic.png"]) == 1
    assert (home_directory / "pic.png").read_bytes() == original_image
    file_names = {file.name for file in home_directory.iterdir() if file.is_file()}
    assert file_names == {"h.csv", "pic.png"}


def test_cli_rejects_sobj_plot_path(home_directory):
    with pytest.raises(SystemExit):
        main(["h.csv", "--plot", "pic.sobj"])


@pytest.fixture(scope="module")
def savable_objects():
    problem = ClassificationProblem([[0], [1]], [0, 1])
    return problem, problem.solve(), problem.solve().verify()


def test_save_does_not_replace_fifo(savable_objects, tmp_path):
    os.mkfifo(tmp_path / "pipe.sobj")
    for savable in savable_objects:
        with pytest.raises(OSError, match="pipe"):
            savable.save(tmp_path / "pipe.sobj")
    assert (tmp_path / "pipe.sobj").is_fifo()


def test_failed_fsync_preserves_existing_sobj_file(savable_objects, tmp_path, monkeypatch):
    (tmp_path / "old.sobj").write_text("old")
    monkeypatch.setattr(os, "fsync", lambda descriptor: os.close(-1))
    for savable in savable_objects:
        with pytest.raises(OSError, match="Bad file"):
            savable.save(tmp_path / "old.sobj")
    assert (tmp_path / "old.sobj").read_text() == "old"


@pytest.mark.parametrize("kernel", ["rbf", "linear", "poly"])
def test_sparse_model_without_support_vectors_predicts_constant(kernel, tmp_path):
    X, y = sparse.csr_matrix([[0.0], [1.0]]), [0.5, 0.6]
    fitted = SVR(kernel=kernel).fit(X, y)
    fitted.to_sage(X, y).save(tmp_path / "m", format="libsvm")
    for model in (fitted, fitted.to_sage(X, y), load_model(tmp_path / "m")):
        assert list(model.predict(X)) == pytest.approx([0.55, 0.55])
    assert audit(fitted, X, y).gap() == audit(tmp_path / "m", X, y, epsilon=0.1).gap() == 0


@pytest.fixture(params=[(count, index) for count in (3, 4) for index in range(count)], ids=str)
def zero_weight_case(request):
    """Return ``X``, ``y``, a class, and sample weights that are 0 for that class."""
    class_count, excluded_class = request.param
    X, y = blobs(48, class_count)
    return X, y, excluded_class, y != excluded_class


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_zero_weight_class_is_equivalent_to_removing_its_rows(kernel, zero_weight_case, tmp_path):
    X, y, excluded_class, weights = zero_weight_case
    options, is_retained = {"kernel": kernel, "gamma": 0.5, "tol": 1e-9}, y != excluded_class
    expected = SVC(**options).fit(X[is_retained], y[is_retained]).predict(X).tolist()
    fitted = SVC(**options).fit(X, y, weights)
    assert fitted.classes_.tolist() == list(range(max(y) + 1))
    assert excluded_class not in fitted.decision_function(X).argmax(axis=1)
    model = fitted.to_sage(X, y, weights)
    model.save(tmp_path / "m", format="libsvm")
    for predictor in (fitted, model, copy.deepcopy(model), load_model(tmp_path / "m")):
        assert list(predictor.predict(X)) == expected
    assert audit(fitted, X, y, sample_weight=weights).gap() < 1e-6
    assert "Training accuracy" in repr(model) and model.plot()


@pytest.mark.parametrize("options", [{"multiclass": "ovr"}, {"nu": 0.5}], ids=str)
def test_exact_model_never_predicts_zero_weight_class(options, zero_weight_case):
    X, y, excluded_class, weights = zero_weight_case
    model = ClassificationProblem(X, y, sample_weight=weights, **options).solve(exact=True)
    assert excluded_class not in model.predict(X)


def test_bagging_accepts_single_sample_class():
    X, y = [[0], [1], [2], [5], [6], [7], [12]], [0, 0, 0, 1, 1, 1, 2]
    assert BaggingClassifier(SVC(), random_state=0).fit(X, y).predict([[1], [6]]).tolist() == [0, 1]


def test_cli_rejects_excessive_exponent(capsys):
    with pytest.raises(SystemExit):
        main(["-C", "1e999999999"])
    assert "the limit is 5,000" in capsys.readouterr().err


def test_kernel_parameter_rejects_excessive_exponent():
    with pytest.raises(SizeLimitError, match="exponent"):
        PolynomialKernel(2, coef0=Decimal("1e-999999999"))


def test_exact_solve_rejects_excessive_precision():
    with pytest.raises(SizeLimitError, match="bits of precision"):
        ClassificationProblem(*blobs(), kernel=GaussianKernel()).solve(True, precision=10**9)


def test_symbolic_kernel_rejects_excessive_depth():
    def evaluate_nested_formula(x, y):
        value = x * y
        for _ in range(300):
            value = 1 / (1 + value)
        return value

    with pytest.raises(SizeLimitError, match="nesting"):
        SymbolicKernel(evaluate_nested_formula, 1)


def test_symbolic_kernel_rejects_excessive_degree():
    with pytest.raises(SizeLimitError, match="powers"):
        SymbolicKernel(lambda x, y: (1 + x * y) ** 999999999, 1)


def build_nested_tree(depth):
    tree = ["x", 0]
    for _ in range(depth):
        tree = ["abs", tree]
    return tree


def write_model_with_header(file, alter_header):
    """Save a small model whose header is the text that ``alter_header(header)`` returns."""
    ClassificationProblem([[0], [1]], [0, 1]).solve().save(file)
    arrays = dict(np.load(file))
    text = alter_header(json.loads(arrays["header"].tobytes()))
    with file.open("wb") as stream:
        np.savez(stream, **arrays | {"header": np.frombuffer(text.encode(), np.uint8)})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"$number": "1e999999999"}, "exponent"),
        ({"$number": {"middle": "1", "radius": "0", "bits": 10**10}}, "precision"),
        (
            {"$kernel": {"kind": "symbolic", "tree": build_nested_tree(300), "features": 1}},
            "nesting",
        ),
    ],
)
def test_load_model_rejects_header_value_exceeding_limit(value, message, tmp_path):
    def replace_support(header):
        return json.dumps(header | {"model": header["model"] | {"support": value}})

    write_model_with_header(tmp_path / "m", replace_support)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path / "m")


def test_load_model_rejects_deeply_nested_header(tmp_path):
    write_model_with_header(tmp_path / "m", lambda header: "[" * 100_000)
    with pytest.raises(ValueError, match="damaged"):
        load_model(tmp_path / "m")


def test_read_data_rejects_excessive_decompressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.UNPACKED, "most", 1000)
    text, archive = b"0,0\n" * 10**6, io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zip_file:
        zip_file.writestr("t.csv", text)
    for suffix, module in ((".gz", gzip), (".bz2", bz2), (".xz", lzma)):
        (tmp_path / f"t.csv{suffix}").write_bytes(module.compress(text))
    for suffix in (".zip", ".xlsx"):
        (tmp_path / f"t{suffix}").write_bytes(archive.getvalue())
    np.savez_compressed(tmp_path / "t.npz", X=np.zeros((10**6, 2)))
    savemat(tmp_path / "t.mat", {"X": np.zeros((10**6, 2))}, do_compression=True)
    for file in tmp_path.iterdir():
        with pytest.raises(SizeLimitError, match="unpack to more than"):
            read_data(file)


def test_load_model_rejects_excessive_decompressed_size(tmp_path, monkeypatch):
    monkeypatch.setattr(limits.UNPACKED, "most", 1000)
    np.savez_compressed(tmp_path / "t.npz", X=np.zeros((10**6, 2)))
    with pytest.raises(SizeLimitError, match="unpack to more than"):
        load_model(tmp_path / "t.npz")


@pytest.mark.parametrize(
    "labels",
    [
        [(0, 1), (1, 0)],
        [("a",), ("a", "b")],
        [Partition([1]), Partition([2])],
        [Partition([1, 1, 1]), Partition([2, 1])],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        list(np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]")),
    ],
    ids=str,
)
def test_classification_supports_orderable_labels(labels, tmp_path):
    X, y = [[3 * k - 9] for k in range(10)], [labels[k > 4] for k in range(10)]
    problem = ClassificationProblem(*Dataset(X, y), class_weight={labels[0]: 2})
    model = problem.solve()
    assert model.predict([[-9], [19]]) == labels and model.score(X, y) == 1
    assert model.score([[19]], labels[1:]) == 1
    assert problem == problem == copy.deepcopy(problem) != problem.with_options(C=2)
    assert problem != ClassificationProblem(X, [k > 4 for k in range(10)], class_weight={False: 2})
    assert str(labels[0]) in repr(model) and len(Dataset(X, y).split()[0]) == 7
    assert tune(problem, C=[1], cv=2).model().predict([19]) == labels[1]
    with pytest.raises(ValueError, match=r"\.sobj keeps any labels"):
        model.save(tmp_path / "m")
    model.dump(str(tmp_path / "m"))
    assert load(str(tmp_path / "m.sobj")).predict([[-9], [19]]) == labels


def test_predict_matches_dictionary_keys_to_column_names():
    frame = pd.DataFrame({"age": [20, 70], "dose": [5, 1]})
    model = ClassificationProblem(frame, ["no", "yes"]).solve()
    row = {"dose": 2, "age": 65, "name": "unused"}
    assert model.predict(row) == "yes"
    assert model.predict([row, {"age": 9, "dose": 9}]) == ["yes", "no"]
    assert model.decision_function(row) == model.decision_function([65, 2])
    assert model.predict({"dose": [5, 1], "age": [20, 70]}) == ["no", "yes"]
    with pytest.raises(ValueError, match="no column 'dose'"):
        model.predict({"age": 65})


class CauchyKernel(Kernel):
    def formula(self, x, y, number, library):
        return 1 / (1 + sum((a - b) ** 2 for a, b in zip(x, y, strict=True)))

    def block(self, A, B):
        return self.formula(A.T[:, :, None], B.T[:, None, :], float, np)


def test_custom_kernel_problem_supports_copy_and_pickle():
    X, y = moons(30)
    for problem in (
        ClassificationProblem(X, y, SR.var("C"), CauchyKernel()),
        RegressionProblem(X, y, 2, CauchyKernel()),
    ):
        assert copy.deepcopy(problem) == pickle.loads(pickle.dumps(problem)) == problem


def test_custom_kernel_model_supports_copy_but_not_model_file(tmp_path):
    X, y = moons(30)
    model = RegressionProblem(X, y, 2, CauchyKernel()).solve()
    assert copy.deepcopy(model).predict(X) == model.predict(X)
    with pytest.raises(ValueError, match="Python code"):
        model.save(tmp_path / "m")


@pytest.mark.parametrize("name", estimators.__all__)
def test_failed_fit_leaves_estimator_unfitted(name):
    X, y = blobs(20)
    for estimator in (getattr(estimators, name)(), getattr(estimators, name)().fit(X, y)):
        with pytest.raises(ValueError, match="negative"):
            estimator.fit(X, y, -np.ones(20))
        with pytest.raises(NotFittedError):
            estimator.predict(X)


@pytest.mark.parametrize(
    "statement", ["from sage_svm import *", "from sage_svm.cli import main; sys.exit(main([]))"]
)
def test_missing_sage_error_gives_install_command(statement, tmp_path):
    script = f"import sys; sys.modules['sage'] = None; {statement}"
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path
    )
    assert result.returncode == 1 and "make install" in result.stderr.splitlines()[-1]
    assert "During handling" not in result.stderr
    assert ("Traceback" in result.stderr) == ("*" in statement)


@pytest.mark.parametrize("name", ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"])
def test_max_iter_warns_and_returns_fitted_estimator(name):
    X, y = moons()
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        fitted = getattr(estimators, name)(max_iter=2).fit(X, y)
    assert fitted.fit_status_ == 1 and np.all(fitted.n_iter_ == 2)
    assert np.isfinite(fitted.predict(X)).all() and audit(fitted, X, y).gap() > 1e-3
    assert getattr(estimators, name)(max_iter=10**6).fit(X, y).fit_status_ == 0
