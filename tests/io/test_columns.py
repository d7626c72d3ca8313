"""Column metadata is preserved through scaling, indexing and data frame dtypes."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sage.all import RR
from sklearn.model_selection import train_test_split
from sklearn.utils import shuffle

from sage_svm import ClassificationProblem, Dataset, GaussianKernel


def generate_frame(row_count=200):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(row_count, 2)), columns=["a", "b"])
    return frame, (frame["a"] > 0).to_numpy()


@pytest.mark.parametrize("scale", ["standard", "range"])
def test_imputed_constant_column_has_unit_one(scale):
    frame, y = generate_frame()
    frame["c"] = np.where(np.arange(len(y)) % 7, 0.1, np.nan)
    data = Dataset(frame, y, missing="impute")
    model = ClassificationProblem(*data, kernel=GaussianKernel(), scale=scale).solve()
    assert model.scaling().unit[2] == 1 and model.score(frame.assign(c=0.101), y) > 0.95


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("scale", ["standard", "range"])
def test_sum_of_proportions_has_unit_one(scale, dtype):
    frame, y = generate_frame()
    parts = np.random.default_rng(1).random((len(y), 12)).astype(dtype)
    frame["total"] = (parts / parts.sum(axis=1, keepdims=True)).sum(axis=1)
    assert frame["total"].nunique() > 1 and "different scales" not in repr(Dataset(frame, y))
    model = ClassificationProblem(frame, y, kernel=GaussianKernel(), scale=scale).solve()
    assert model.scaling().unit[2] == 1 and model.score(frame.assign(total=1.001), y) > 0.95


@pytest.mark.parametrize("column", [[1e-30, 3e-30], [1e9, 1e9 + 2e-3], [1e7, 1e7 + 2]])
def test_column_with_small_true_range_is_scaled(column):
    model = ClassificationProblem(np.c_[column], [0, 1], scale="range").solve()
    assert model.scaling().unit[0] == (column[1] - column[0]) / 2


def shift_one_entry(X):
    X = X.copy()
    X[0, -1] += 1e-9
    return X


SELECTIONS = {
    "row": lambda X: X[0],
    "row and columns": lambda X: X[0, :],
    "reshaped row": lambda X: X[0].reshape(1, -1),
    "row with new axis": lambda X: X[0][None],
    "list of rows": list,
    "slice": lambda X: X[:100, :],
    "mask": lambda X: X[np.arange(len(X)) % 2 == 0, ...],
    "copy": lambda X: X.copy(),
    "deepcopy": copy.deepcopy,
    "astype": lambda X: X.astype(np.float32),
    "changed": shift_one_entry,
    "stacked": lambda X: np.vstack([X[:5], X[9:]]),
    "numpy.copy": np.copy,
    "numpy.delete": lambda X: np.delete(X, [1], 0),
    "pickled": lambda X: pickle.loads(pickle.dumps(X.astype(np.float32))),
    "split": lambda X: train_test_split(X, random_state=0)[1],
    "shuffle": lambda X: shuffle(X, random_state=0),
}


@pytest.mark.parametrize("name", SELECTIONS)
@pytest.mark.parametrize("has_categories", [False, True])
def test_selected_rows_are_matched_by_name(name, has_categories):
    frame, y = generate_frame()
    if has_categories:
        frame.insert(1, "colour", np.where(frame["b"] > 0, "red", "blue"))
        frame.loc[0, "b"] = frame.loc[3, "colour"] = np.nan
    options = {"missing": "impute"} if has_categories else {}
    train = Dataset(frame, y, **options)
    model, select = ClassificationProblem(*train).solve(), SELECTIONS[name]
    reordered = Dataset(frame[frame.columns[::-1]], **options).X
    values = [model.decision_function(select(X)) for X in (reordered, train.X)]
    assert np.array(values[0], float) == pytest.approx(np.array(values[1], float), abs=1e-6)


def test_selected_columns_are_matched_by_name():
    frame, y = generate_frame()
    model = ClassificationProblem(frame, y).solve()
    X = Dataset(frame.assign(c=1.0)[["c", "b", "a"]]).X
    assert model.predict(X[:, 1:]) == model.predict(X[:, [2, 1]]) == model.predict(frame)


def test_possibly_permuted_columns_are_rejected():
    frame, y = generate_frame()
    model, X = ClassificationProblem(frame, y).solve(), Dataset(frame[["b", "a"]]).X
    moved = X.take([1, 0], axis=1)
    with pytest.raises(ValueError, match=r"numpy\.asarray"):
        model.predict(moved)
    assert model.predict(np.asarray(moved)) == model.predict(frame)


def test_categorical_column_of_numbers_is_categories():
    frame = pd.DataFrame({"c": pd.Categorical([1, 2, 3] * 20)})
    y = (frame["c"] == 2).to_numpy()
    model = ClassificationProblem(frame, y).solve()
    assert model.score(frame, y) == model.score(frame.astype(int), y) == 1
    assert model.predict([[1], [2], [3]]) == [False, True, False] and model.predict({"c": 2})


@pytest.mark.parametrize(
    "categories",
    [pd.date_range("2020-01-01", periods=3), np.float32([0.1, 0.2, 0.3]), [0.5, 1.5, 2.5]],
)
def test_categorical_column_matches_its_training_frame(categories):
    frame = pd.DataFrame({"c": pd.Categorical(np.tile(categories, 20))})
    assert ClassificationProblem(frame, [0, 1, 0] * 20).solve().score(frame, [0, 1, 0] * 20) == 1


def test_sage_float_matches_category():
    frame = pd.DataFrame({"c": pd.Categorical([0.5, 1.5, 2.5] * 20)})
    assert ClassificationProblem(frame, [0, 1, 0] * 20).solve().predict({"c": RR(1.5)}) == 1


def test_constant_left_by_cancellation_has_unit_one():
    frame, y = generate_frame()
    frame["c"] = (1000 * frame["b"] + 0.1) - 1000 * frame["b"]
    assert ClassificationProblem(frame, y, scale="standard").solve().scaling().unit[2] == 1
