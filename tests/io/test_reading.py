"""File formats, encodings and text layouts that read_data supports."""

import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest
from sage.all import QQ
from scipy import sparse
from scipy.io import savemat

from sage_svm import ClassificationProblem, RegressionProblem, SizeLimitError, read_data
from sage_svm.cli import main
from sage_svm.io.containers import to_dense

X = np.array([[0.1, -2.5], [1.25, 3.0], [-0.75, 1e-3], [4.0, 12.5], [2.5, 0.3], [0.7, 8.0]])
Y = ["né", "b", "né", "b", "b", "né"]
CODES = np.array([1, 0, 1, 0, 0, 1])
CLEAN = "größe,x2,kind\n" + "".join(f"{a},{b},{c}\n" for (a, b), c in zip(X, Y, strict=True))
BODY = CLEAN.partition("\n")[2]

VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "   ").replace("\n", "\n  "),
    "bars": CLEAN.replace(",", " | "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted commas": "".join(
        '"' + '","'.join(c.replace(".", ",") for c in r.split(",")) + '"\n' for r in CLEAN.split()
    ),
    "stray spaces": CLEAN.replace(",", " , ").replace("\n", " \n"),
    "windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "titles": "Survey 2026\n\nCounted by hand, twice\n" + CLEAN,
    "padded titles": "Survey,,\nYear,2026,\n,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("b\n", "b\n\n,,\n \n"),
    "trailing commas": CLEAN.replace("\n", ",\n"),
    "minus signs": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "two-word title but no header": "A survey\n" + BODY.replace(",", " "),
    "commented header": "# " + CLEAN,
    "no header": BODY,
    "title but no header": "Survey\n" + BODY,
    "no last line end": CLEAN.rstrip(),
}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("variant", VARIANTS)
def test_text_layout_variants_give_same_dataset(write_file, variant):
    data = read_data(write_file(VARIANTS[variant]))
    assert np.array_equal(data.X, X) and data.y.tolist() == Y
    assert data.feature_names == (None if "no header" in variant else ("größe", "x2"))
    assert ("titles" in " ".join(data.notes)) == ("title" in variant)
    assert ClassificationProblem(*data).gram_matrix()[0, 0] == QQ(626) / 100


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_file_is_read(write_file, suffix, module):
    file = write_file(module.compress(CLEAN.encode()), f"d.csv.{suffix}")
    assert np.array_equal(read_data(file).X, X)


def test_only_file_of_zip_archive_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.zip", "w") as archive:
        archive.mkdir("directory")
        archive.writestr("directory/d.csv", CLEAN)
        archive.writestr("__MACOSX/directory/._d.csv", "")
    assert np.array_equal(read_data(tmp_path / "d.zip").X, X)


def test_truncated_archive_is_rejected(write_file):
    with pytest.raises(ValueError, match="cannot be decompressed"):
        read_data(write_file(gzip.compress(CLEAN.encode())[:-9], "cut.csv.gz"))


def test_workbook_with_offset_table_is_read(tmp_path):
    frame, file = pd.DataFrame(X, columns=["a", "b"]).assign(kind=Y), tmp_path / "d.xlsx"
    frame.to_excel(file, index=False, startrow=2, startcol=1)
    data = read_data(file)
    assert np.array_equal(data.X, X) and data.y.tolist() == Y and data.feature_names == ("a", "b")


def test_workbook_with_two_tables_requires_sheet_name(tmp_path):
    frame, file = pd.DataFrame(X, columns=["a", "b"]).assign(kind=Y), tmp_path / "d.xlsx"
    with pd.ExcelWriter(file) as book:
        frame.to_excel(book, sheet_name="train", index=False)
        frame.replace(3.0, None).to_excel(book, sheet_name="test", index=False)
    with pytest.raises(ValueError, match=r"'train', 'test'"):
        read_data(file)
    with pytest.raises(ValueError, match="3, column 'b' is empty"):
        read_data(file, table="test")


def test_matlab_and_numpy_files_are_read(tmp_path, write_file):
    savemat(tmp_path / "a.mat", {"A": X, "labels": CODES, "C": 1})
    savemat(tmp_path / "b.mat", {"X": sparse.csc_array(X), "y": CODES[:, None]})
    np.savez(tmp_path / "c.npz", features=X, target=CODES)
    np.save(tmp_path / "d.npy", np.column_stack([X, CODES]))
    np.save(tmp_path / "x.npy", X.astype(np.float32))
    np.save(tmp_path / "y.npy", CODES)
    np.savetxt(tmp_path / "x.txt", X, fmt="%g")
    write_file("class\n" + "\n".join(map(str, CODES)), "y.txt")
    for names in (
        ["a.mat"],
        ["b.mat"],
        ["c.npz"],
        ["d.npy"],
        ["x.npy", "y.npy"],
        ["x.txt", "y.txt"],
    ):
        data = read_data(*(str(tmp_path / name) for name in names))
        assert np.allclose(to_dense(data.X), X) and data.y.tolist() == CODES.tolist()
        assert ClassificationProblem(*data).gram_matrix()[0, 0] == QQ(626) / 100


def test_label_array_is_named_after_dropping_rows(tmp_path):
    np.savez(tmp_path / "d.npz", X=np.where(X == 3, np.nan, X), kind=CODES)
    data = read_data(tmp_path / "d.npz", missing="drop")
    assert data.label_name == "kind" and data.y.tolist() == [1, 1, 0, 0, 1]


def test_sparse_matrix_takes_label_file_of_one_line(tmp_path, write_file):
    savemat(tmp_path / "x.mat", {"X": sparse.csc_array(X)})
    assert read_data(tmp_path / "x.mat", write_file("1,0,1,0,0,1")).y.tolist() == CODES.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"first_index": 1}, "uses feature index 0, but first_index is 1"),
        ({"first_index": 2}, "first_index must be one of 0, 1"),
        ({"width": 2}, "has 3 features, more than width=2"),
        ({"ignore": 0}, "no columns to name"),
    ],
)
def test_invalid_svmlight_option_is_rejected(write_file, options, message):
    with pytest.raises(ValueError, match=message):
        read_data(write_file("1 0:0.5 2:2\n-1 1:1\n"), **options)


def test_label_file_needs_one_label_per_row(tmp_path, write_file):
    np.savetxt(tmp_path / "x.txt", X, fmt="%g")
    assert read_data(tmp_path / "x.txt", write_file("kind\n" + "\n".join(Y))).y.tolist() == Y
    with pytest.raises(ValueError, match="2 labels for 6 rows"):
        read_data(tmp_path / "x.txt", write_file("0\n1\n"))


def test_pickled_array_is_rejected(tmp_path):
    np.save(tmp_path / "pickled.npy", np.array([[print]]), allow_pickle=True)
    with pytest.raises(ValueError, match="plain arrays"):
        read_data(tmp_path / "pickled.npy")


def test_svmlight_index_base_is_inferred_and_aligned(write_file):
    one = read_data(write_file("# note\n+1 3:2 1:0.5 # unsorted\r\n\n-1 qid:4 2:1\n-1\n", "one"))
    zero = read_data(write_file("1 0:0.5 2:2\n-1 1:1\n-1\n", "zero"))
    for data in (one, zero):
        assert to_dense(data.X).tolist() == [[0.5, 0, 2], [0, 1, 0], [0, 0, 0]]
        assert data.y.tolist() == [1, -1, -1]
    for train, narrow in ((one, "1 2:7\n"), (zero, "1 1:7\n")):
        model = ClassificationProblem(*train).solve()
        assert model.decision_function(read_data(write_file(narrow)).X) == model.decision_function(
            [[0, 7, 0]]
        )
    with pytest.raises(ValueError, match="first_index=0"):
        ClassificationProblem(*one).solve().predict(zero.X)
    with pytest.raises(ValueError, match="width=4"):
        ClassificationProblem(*one).solve().predict(read_data(write_file("1 4:1\n")).X)


@pytest.mark.parametrize("index", [10**9, 10**30])
def test_svmlight_feature_index_is_limited(write_file, index):
    with pytest.raises(SizeLimitError, match="Renumber"):
        read_data(write_file(f"1 {index}:1\n"))


DIGITS, EXACT_VALUE = "0.12345678901234567890123", QQ(12345678901234567890123) / 10**23


@pytest.mark.parametrize(
    "text",
    [
        f"x,y\n1,0\n{DIGITS},1\n",
        f"x;y\n1;0\n{DIGITS.replace('.', ',')};1\n",
        f"0 1:1\n1 1:{DIGITS}\n",
    ],
)
def test_feature_keeps_all_digits(write_file, text):
    assert ClassificationProblem(*read_data(write_file(text))).gram_matrix()[0, 1] == EXACT_VALUE


def test_target_keeps_all_digits(write_file):
    train, _ = read_data(write_file(f"x,y\n0,{DIGITS}\n0,{DIGITS}\n0,5\n")).split(
        0.6, shuffle=False
    )
    assert RegressionProblem(*train, epsilon=0).solve(exact=True).bias() == EXACT_VALUE


def test_assignment_replaces_digits_of_file(write_file):
    data = read_data(write_file(f"x,y\n1,0\n{DIGITS},1\n"))
    data.X[1, 0] = 2
    assert ClassificationProblem(*data).gram_matrix()[0, 1] == 2


def test_floats_are_read_to_the_last_bit(write_file):
    values = (
        np.random.default_rng(0).normal(size=(500, 2)) * 10.0 ** np.arange(-25, 25, 0.1)[:, None]
    )
    text = "".join(f"{a!r},{b!r}\n" for a, b in values.tolist())
    assert np.array_equal(read_data(write_file(text), label=False).X, values)


def test_label_is_selected_by_name_or_index(write_file):
    file = write_file("a,b,c\n0,1,0.5\n1,1,1.5\n0,0,2.5\n")
    with pytest.raises(ValueError, match="candidates are 'a', 'b'"):
        read_data(file)
    assert read_data(file, "b").y.tolist() == read_data(file, 1).y.tolist() == [1, 1, 0]
    assert read_data(file, -1, ignore=["a"]).feature_names == ("b",)


def test_column_y_is_label_unless_it_is_coordinate(write_file):
    assert read_data(write_file("x,y,colour\n0.5,1,r\n1.5,0,g\n2.5,1,r\n")).label_name == "colour"
    assert read_data(write_file("y,x1,x2\n0,1,0\n1,0,1\n")).label_name == "y"


def test_named_columns_are_matched_between_files(write_file):
    model = ClassificationProblem(*read_data(write_file(CLEAN))).solve()
    swapped = read_data(write_file("x2,größe\n" + "".join(f"{b},{a}\n" for a, b in X)), label=False)
    assert model.decision_function(swapped.X[:4]) == model.decision_function(X[:4])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("a,b,y\n", "no rows"),
        (CLEAN.replace("3.0", ""), "line 3, column 'x2' is empty"),
        (CLEAN.replace("3.0", "NaN"), "line 3, column 'x2' is 'NaN'"),
        (CLEAN.replace("0.1", "#DIV/0!"), "line 2, column 'größe' is '#DIV/0!'"),
        (BODY.replace("0.1", "#N/A"), "line 1, column 0"),
        ("a y\n7 0.5 0\n2 1.5 1\n3 2.5 0\n", "2 names, but the rows have 3"),
        (CLEAN.replace("\n", ",\n").replace("kind,", "kind,x3"), r"is empty.*ignore=\['x3'\]"),
        (CLEAN.replace("3.0", "inf"), "line 3, column 'x2' is 'inf'"),
        (CLEAN.replace("3.0", "1+1"), r"line 3, column 'x2' is '1\+1'"),
        ("Title\n\n" + CLEAN.replace("12.5,b", "12.5,?"), r"line 7, column 'kind' is '\?'"),
        (CLEAN.replace("12.5,b", "12.5"), "line 5, column 'kind' is empty"),
        (CLEAN.replace("12.5,b", "12.5,b,7"), "line 5 has 4 cells"),
        (BODY.replace("-2.5,", ""), "line 1 has 2 cells"),
        (BODY.replace("-2.5", "?"), r"line 1, column 1 \(from 0\) is '\?'"),
        (BODY.replace("0.1,-2.5", "?,?"), "line 1, column"),
        (BODY.replace("-2.5", "oops"), "header=True"),
        (CLEAN.replace("größe", "x2"), "two columns are named 'x2'"),
        (",a,y\n0.5,1.5,0\n2.5,0.5,1\n", r"ignore=\[0\]"),
        ("a\ty\n1,234\t0\n5,678\t1\n", "decimals or thousands"),
        ("a;y\n1,5;0\n2.5;1\n", "line 3, column 'a' is '2.5'"),
        ("1 1:2\n1 1:x\n", "line 2: feature 1 is 'x'"),
        ("1 1:2\n1 1:nan\n", "line 2: feature 1 is 'nan'"),
        ("1 1:2\n1 2:1 2:3\n", "line 2: feature 2 is given twice"),
        (bytes(range(256)), "not text"),
    ],
)
def test_malformed_file_error_names_location(write_file, text, message):
    with pytest.raises(ValueError, match=rf"data\.csv: .*{message}"):
        read_data(write_file(text))


@pytest.mark.parametrize(("decimal", "expected"), [(",", 1.234), (".", 1234)])
def test_decimal_option_resolves_ambiguous_separator(write_file, decimal, expected):
    assert read_data(write_file("a\ty\n1,234\t0\n5,678\t1\n"), decimal=decimal).X[0, 0] == expected


def test_header_option_accepts_numeric_names(write_file):
    data = read_data(write_file("400,410,y\n1,2,0\n3,4,1\n"), header=True)
    assert data.feature_names == ("400", "410")


@pytest.mark.parametrize(
    "encoding", ["cp1251", "KOI8_R", "maccyrillic", "UTF8", "utf-8-sig", "utf-32"]
)
def test_encoding_option_decodes_text(write_file, encoding):
    file = write_file("x,y\n1,да\n2,нет\n".encode(encoding))
    assert read_data(file, encoding=encoding).y[0] == "да"


def test_byte_order_mark_takes_precedence_over_encoding_option(write_file):
    data = read_data(write_file(CLEAN.encode("utf-8-sig")), encoding="cp1252")
    assert data.feature_names == ("größe", "x2")


@pytest.mark.parametrize("label", ["é", "€", "µ°", "œ", "“a”"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [("", "utf-8"), ("", "cp1252"), *(("\ufeff", e) for e in ("utf-8", "utf-16le", "utf-16be"))],
)
def test_encoding_of_short_file_is_detected(write_file, label, bom, encoding):
    file = write_file(f"{bom}x,y\n1,{label}\n2,b\n".encode(encoding))
    named = "utf-16" if encoding.startswith("utf-16") else encoding
    for data in (
        read_data(file),
        read_data(file, encoding=encoding),
        read_data(file, encoding=named),
    ):
        assert data.y.tolist() == [label, "b"] and data.feature_names == ("x",)


def test_unsupported_encoding_is_not_guessed(write_file):
    file = write_file("x,y\n1,あ、\n2,い\n".encode("shift_jis"))
    assert read_data(file, encoding="shift_jis").y[0] == "あ、"
    for encoding, message in (
        (None, "pass encoding"),
        ("utf-8", "not text in utf-8"),
        ("shift_gis", "no encoding 'shift_gis'"),
    ):
        with pytest.raises(ValueError, match=message):
            read_data(file, encoding=encoding)


def test_cli_trains_saves_and_plots(write_file, tmp_path, capsys):
    file, plot_path = str(write_file(VARIANTS["decimal commas"])), tmp_path / "p.png"
    options = [
        "--plot",
        str(plot_path),
        "--save",
        str(tmp_path / "m.svm"),
        "--exact",
        "-C",
        "1/2",
        "1e3",
    ]
    assert main([file, "--test", file, *options]) == 0
    output = capsys.readouterr().out
    assert output.count("Proved optimal") == 2 and "Test accuracy" in output
    assert plot_path.read_bytes().startswith(b"\x89PNG") and (tmp_path / "m.svm").exists()


def test_cli_does_not_overwrite_input(write_file):
    file = str(write_file(VARIANTS["decimal commas"]))
    assert main([file, "--save", file]) == 1 and read_data(file).y.tolist() == Y


def test_cli_error_names_label_flag(write_file, capsys):
    assert main([str(write_file("a,b\n0,1\n1,0\n"))]) == 1
    assert "as --label" in capsys.readouterr().err


def test_large_file_has_same_values_and_errors(write_file):
    rows = ["1,25;2;0\n", "3,5;4;1\n"] * 400_000
    head = "Title\na;b;y\n"
    data = read_data(write_file(head + "".join(rows)))
    assert data.X.sum(axis=0).tolist() == [1_900_000, 2_400_000] and data.y.sum() == 400_000
    for last, message in (
        ("x;1;0", "line 800003, column 'a' is 'x'"),
        ("1;1;0;1", "line 800003 has 4"),
    ):
        with pytest.raises(ValueError, match=message):
            read_data(write_file(head + "".join(rows) + last))
