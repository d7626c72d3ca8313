"""No row or class is dropped silently, and the option that each error suggests keeps them all."""

import numpy as np
import pytest

from sage_svm import read_data
from sage_svm.cli import main


def read_text(directory, text, **options):
    path = directory / "data.txt"
    path.write_text(text.replace(" / ", "\n") + "\n")
    return read_data(path, **options)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("tag,x,label / #a,1,0 / #a,2,0 / b,3,1 / b,4,1 / #a,5,1", {}),
        ("#a,1,0 / #a,2,0 / b,3,1 / b,4,1 / #a,5,1", {"label": 2, "keep": [1]}),
        ("tag,x,label / #a,1,0 / #a,2,0 / #b,3,1 / #b,4,1 / #a,5,1", {}),
        ("tag,x,label / # a,1,0 / # a,2,0 / b,3,1 / b,4,1 / # a,5,1", {}),
        ("tag,x,label / #a,u,no / #a,v,no / b,u,yes / b,v,yes / #a,u,yes", {}),
        ("# a remark / #tag,x,label / #a,1,0 / #a,2,0 / b,3,1 / b,4,1 / #a,5,1", {}),
    ],
)
def test_rows_that_start_with_hash_are_kept(text, options, tmp_path):
    data = read_text(tmp_path, text, **options)
    assert len(data) == 5 and np.asarray(data.X)[:, 0].tolist() == [1, 1, 0, 0, 1]


def test_commented_row_of_numbers_is_skipped(tmp_path):
    assert len(read_text(tmp_path, "x,z,label / # 9,9,1 / 1,5,0 / 2,3,0 / 3,1,1")) == 3


@pytest.mark.parametrize("pair", [("250.1", "250.10"), ("01", "1"), ("1e1", "10")])
def test_labels_equal_as_numbers_require_spellings(pair, tmp_path):
    text = "x,label / " + " / ".join(f"{k}.5,{[*pair, '7'][k % 3]}" for k in range(9))
    with pytest.raises(ValueError, match=r"equal as floats.*spellings='keep'"):
        read_text(tmp_path, text)
    assert read_text(tmp_path, text, spellings="keep").y.tolist() == [*pair, "7"] * 3
    assert read_text(tmp_path, text, spellings="merge").y.tolist()[:2] == [float(pair[0])] * 2
    assert read_text(tmp_path, text, task="regression").y.tolist()[:2] == [float(pair[0])] * 2


def test_label_file_with_equal_numbers_requires_spellings(tmp_path):
    (labels := tmp_path / "y.txt").write_text("01\n1\n2\n01\n")
    with pytest.raises(ValueError, match="equal as floats"):
        read_text(tmp_path, "1.5,2 / 3,4 / 5,6 / 7,8", label=labels)
    data = read_text(tmp_path, "1.5,2 / 3,4 / 5,6 / 7,8", label=labels, spellings="keep")
    assert data.y.tolist() == ["01", "1", "2", "01"]


def test_sign_and_zero_fraction_do_not_split_classes(tmp_path):
    data = read_text(tmp_path, "x,label / 1,+1 / 2,1 / 3,1.0 / 4,-1")
    assert data.y.tolist() == [1, 1, 1, -1]


def test_command_line_keeps_labels_that_are_equal_as_numbers(tmp_path, capsys):
    path = tmp_path / "data.csv"
    path.write_text("x,label\n" + "".join(f"{k % 2 * 9}.{k},{'0' * (k % 2)}1\n" for k in range(20)))
    arguments = [str(path), "--test", str(path), "-C", "1", "--no-plot"]
    assert main([*arguments, "--spellings", "keep"]) == 0
    assert "Test accuracy 100.0%" in capsys.readouterr().out


def join_rows(delimiter, sizes):
    rows = [("x", "size", "label"), *((f"{k}.5", s, "ab"[k % 2]) for k, s in enumerate(sizes))]
    return " / ".join(map(delimiter.join, rows))


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize(("last", "fault"), [('5"', "continues to line 6"), ("m", "never closed")])
def test_unmatched_quote_is_reported(delimiter, last, fault, tmp_path):
    with pytest.raises(ValueError, match=f'line 4 has a cell that starts with " .*{fault}'):
        read_text(tmp_path, join_rows(delimiter, ["s", "m", '"big', "s", last, "m", "s", "m"]))
    for corrected, category in (("big", "size=big"), ('"""big"', 'size="big')):
        sizes = ["s", "m", corrected, "s", last, "m", "s", "m"]
        data = read_text(tmp_path, join_rows(delimiter, sizes))
        assert len(data) == 8 and category in data.feature_names


def test_quoted_line_break_is_one_cell(tmp_path):
    text = 'label,note / a,x / b,y / a,"Hi\nBob, again" / b,x / a,y / b,x / a,x'
    assert len(read_text(tmp_path, text)) == 7


def test_first_row_that_starts_with_hash_may_have_missing_cell(tmp_path):
    text = "tag,x,label / #c,?,0 / b,2,0 / b,3,1 / b,4,1 / b,5,1 / b,6,0"
    assert len(read_text(tmp_path, text, missing="impute")) == 6


def test_class_named_like_missing_cell_can_be_kept(tmp_path):
    text = "x,region / " + " / ".join(f"{k}.5,{['NA', 'EU', 'AS'][k % 3]}" for k in range(12))
    with pytest.raises(ValueError, match=r"categories=\['region'\] and label='region'"):
        read_text(tmp_path, text)
    data = read_text(tmp_path, text, categories=["region"], label="region")
    assert data.y.tolist() == ["NA", "EU", "AS"] * 4
