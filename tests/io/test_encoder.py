"""``TableEncoder``, and the dependencies that importing the io package loads."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from sage_svm.errors import NewCategoryWarning
from sage_svm.io.arrays import validate_table
from sage_svm.io.preprocessing import TableEncoder


def fit_encoder(weights=(1, 1, 3), missing=None):
    frame = pd.DataFrame({"coat": ["long", "long", "short"], "mass": [1, 3, 7]})
    return TableEncoder.fit(validate_table(frame, missing), np.array(weights, float))


def test_training_rows_add_new_categories_in_sorted_order():
    frame = pd.DataFrame({"mass": [2.5, 4.0], "coat": ["curly", "short"]})
    points = fit_encoder().encode_training_rows(frame)
    assert points.names == ("coat=curly", "coat=long", "coat=short", "mass")
    assert points.values.tolist() == [[1, 0, 0, 2.5], [0, 0, 1, 4]]


def test_training_rows_keep_missing_cells():
    points = fit_encoder(missing="impute").encode_training_rows([["long", None]])
    assert points.get_missing_mask().tolist() == [[False, True]]


def test_transform_imputes_weighted_mode_and_mean():
    assert fit_encoder(missing="impute").transform([[None, None]]).values.tolist() == [[0, 1, 5]]


def test_transform_encodes_category_of_zero_weight_as_zeros():
    with pytest.warns(NewCategoryWarning, match="'short' in 1 row"):
        assert fit_encoder((1, 1, 0)).transform([["short", 2]]).values.tolist() == [[0, 0, 2]]


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"coat": ["long"], "mass": [1, 2]}, "different lengths"),
        ([["long", 1, 2, 3]], "X has 4 columns, but the model was fitted on 2"),
    ],
)
def test_transform_rejects_wrong_shape(X, message):
    with pytest.raises(ValueError, match=message):
        fit_encoder().transform(X)


def test_transform_encodes_category_absent_from_fit_as_zeros():
    encoder = fit_encoder()
    with pytest.warns(NewCategoryWarning, match="'wiry' in 1 row"):
        assert encoder.transform({"mass": 3, "coat": "wiry"}).values.tolist() == [[0, 0, 3]]


def test_importing_reader_and_cli_loads_neither_pandas_nor_sage():
    script = (
        "import sys, sage_svm.io.reader, sage_svm.io.features, sage_svm.cli; print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert {"pandas", "sage"}.isdisjoint(output.split())
