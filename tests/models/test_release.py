"""Backward compatibility: files and pickles of release 0.2.0 load, and results are unchanged."""

import dataclasses
import json
import pickle
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path

import pytest
from release_cases import (
    generate_estimators,
    generate_problems,
    get_estimator_values,
    get_letter_counts,
    get_model_values,
)
from sage.all import load

from sage_svm import ClassificationProblem, load_model, read_data
from sage_svm.models.serialization import RECORD_KEYS

ARCHIVE = zipfile.ZipFile(Path(__file__).parents[1] / "stored" / "release-0.2.0.zip")
RESULTS = json.loads(ARCHIVE.read("results.json"))
RESULTS["sigmoid"]["verdict"] = "Not proved"  # its Gram matrix is indefinite
MODEL_NAMES = [name for name, result in RESULTS.items() if "bounds" in result]
ESTIMATOR_NAMES = [name for name in RESULTS if name not in MODEL_NAMES]


@cache
def get_cases(generate_cases):
    return {name: case for name, *case in generate_cases()}


def assert_bounds(certificate, expected):
    lower, upper = map(float, certificate.bounds())
    assert [lower, upper] == pytest.approx(expected["bounds"], rel=1e-7, abs=1e-9)
    assert certificate.verdict().startswith(expected["verdict"])


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_problem_gives_released_results(name):
    problem, X, options = get_cases(generate_problems)[name]
    model = problem.solve(**options)
    assert get_model_values(model, X) == pytest.approx(RESULTS[name]["values"], abs=1e-7)
    assert_bounds(model.verify(), RESULTS[name])


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_released_model_files_load(name, tmp_path):
    problem, X, options = get_cases(generate_problems)[name]
    kernel_function = {"features": get_letter_counts, "function": min}.get(name)
    paths = [ARCHIVE.extract(name + suffix, tmp_path) for suffix in (".svm", "-data.svm", ".sobj")]
    stored_problem, pickled = pickle.loads(ARCHIVE.read(f"{name}.pickle"))
    without_data, with_data = (load_model(path, kernel_function) for path in paths[:2])
    for model in (without_data, with_data, load(paths[2]), pickled):
        assert get_model_values(model, X) == pytest.approx(RESULTS[name]["values"], abs=1e-9)
        if expected := RESULTS[name].get("probabilities"):
            assert model.probabilities(X).list() == pytest.approx(expected)
    assert without_data == with_data and repr(stored_problem) == repr(problem)
    solved = stored_problem.solve(**options)
    assert get_model_values(solved, X) == pytest.approx(RESULTS[name]["values"], abs=1e-7)
    assert_bounds(with_data.verify(), RESULTS[name])


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_released_estimators_load_and_refit(name):
    refitted, X = get_cases(generate_estimators)[name]
    stored, expected = pickle.loads(ARCHIVE.read(f"{name}.pickle")), RESULTS[name]["values"]
    assert get_estimator_values(stored, X) == pytest.approx(expected, abs=1e-9)
    assert get_estimator_values(refitted, X) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("cls", RECORD_KEYS, ids=lambda cls: cls.__name__)
def test_every_field_of_a_stored_class_has_a_record_key(cls):
    expected = {field.name for field in dataclasses.fields(cls)} - {"subproblem"}
    assert set(RECORD_KEYS[cls].values()) == expected


@pytest.mark.parametrize(
    ("index", "text", "options"),
    [
        (
            0,
            "size,colour,label\n0.12345678901234567890123,red,a\n2,blue,b\n3,red,b\n,blue,a\n",
            {"missing": "impute"},
        ),
        (1, "1 1:1 3:2\n-1 2:1\n", {}),
    ],
)
def test_pickled_dataset_gives_the_same_problem_as_its_file(tmp_path, index, text, options):
    (tmp_path / "data").write_text(text)
    expected = read_data(tmp_path / "data", **options)
    stored = Path(__file__).parents[1] / "stored" / "datasets-2.pickle"
    actual = pickle.loads(stored.read_bytes())[index]
    assert actual.feature_names == expected.feature_names
    assert ClassificationProblem(*actual) == ClassificationProblem(*expected)
    assert ClassificationProblem(*actual).solve() == ClassificationProblem(*expected).solve()


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("libsvm", "assert stored.predict([[0, 1], [4, 1], [9, 0]]) == [3, 7, 8]"),
        ("primal", "assert 'alpha_i <= C' in repr(stored.derivation().dual())"),
        ("datasets", "assert stored[1].X.shape == (2, 3)"),
    ],
)
def test_released_pickle_loads_in_a_new_process(name, check):
    path = Path(__file__).parents[1] / "stored" / f"{name}-2.pickle"
    script = f"import pickle, sys; stored = pickle.load(open(sys.argv[1], 'rb')); {check}"
    subprocess.run([sys.executable, "-c", script, path], check=True, timeout=300)
