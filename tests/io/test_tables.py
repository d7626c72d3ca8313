"""Column roles, categories and missing cells, from the training file to predictions."""

import csv
import io
import pickle
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sage.all import QQ

from sage_svm import (
    ClassificationProblem,
    Dataset,
    GaussianKernel,
    NewCategoryWarning,
    RegressionProblem,
    audit,
    load_model,
    read_data,
)
from sage_svm.cli import main

PETS = (
    "name,coat,mass,kind / Abe,long,4.5,cat / Bo,short,?,dog / Cy,long,3.5,cat / Di,,20.5,dog / "
    "Ed,short,31.5,dog / Flo,wiry,9.5,dog / Gus,long,5.5,cat / Hal,short,2.5,cat"
)


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_file(text, name="data.csv"):
        (tmp_path / name).write_text(text.replace(" / ", "\n") + "\n")
        return name

    return write_file


@pytest.fixture
def run_cli(capsys):
    def run_cli(command, status=0):
        assert main(shlex.split(command)) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run_cli


def parse_predictions(text):
    return [row["prediction"] for row in csv.DictReader(io.StringIO(text))]


SORTED = "1,0.3,a / 2,0.9,a / 3,0.5,a / 4,0.4,b / 5,0.8,b / 6,0.6,b"
HOUSES = "rooms,area,price / " + " / ".join(f"{2 + k % 3},{40.5 + k},{99.5 + k}" for k in range(12))


@pytest.mark.parametrize(
    ("text", "task", "message", "options"),
    [
        (
            "sex,age,bought / f,21,0 / m,25,0 / f,30,0 / m,47,1 / f,52,1 / m,58,1",
            None,
            "candidates are 'sex', 'bought'",
            {"label": "bought"},
        ),
        (HOUSES, "regression", "candidates are 'rooms', 'area', 'price'", {"label": "price"}),
        (HOUSES, None, "candidates are 'rooms', 'price'", {"label": "price"}),
        (SORTED, None, r"may be a row identifier. Pass ignore=\[0\]", {"ignore": [0]}),
        (SORTED, None, r"keep=\[0\]", {"keep": [0]}),
        (
            "x,class / 1,benign / 2,Benign / 3,benign. / 4,bad / 5,benign",
            None,
            "'benign' and 'Benign' and 'benign.'.*spellings='merge'",
            {"spellings": "merge"},
        ),
        (
            "a,b,class / 1,2,0 / 2,?,0 / 3,1,1 / 4,2,1",
            None,
            "1 of the 4 rows: 1 in 'b'",
            {"missing": "drop"},
        ),
        ("a,b,class / mm,kg, / 1,2,0 / 3,1,1", None, "line 2.*units=True", {"units": True}),
        (
            "doors,class / 2,a / 4,b / 5more,a / 2,b",
            None,
            r"'5more'.*categories=\['doors'\]",
            {"categories": ["doors"]},
        ),
        (
            "a,m,class / 1,1.5 kg,a / 2,2 kg,b / 3,7 kg,a",
            None,
            "a number with a unit",
            {"ignore": ["m"]},
        ),
        (
            "a,class / 1.5,1.25 / 2,3.5 / 4,7.5",
            "classification",
            "task='regression'",
            {"task": "regression"},
        ),
    ],
)
def test_suggested_option_resolves_ambiguity(write_file, text, task, message, options):
    with pytest.raises(ValueError, match=message):
        read_data(write_file(text), task=task)
    assert len(read_data(write_file(text), **{"task": task} | options)) >= 2


@pytest.mark.parametrize(
    "name", ["id", "ID", "", "patient_id", "PassengerId", "Unnamed: 0", "No.", "Sample"]
)
def test_identifier_column_is_excluded(write_file, name):
    data = read_data(write_file(f"{name},x,class / {SORTED}"))
    assert data.feature_names == ("x",) and "identifies the rows" in repr(data)


@pytest.mark.parametrize("name", ["year", "n", "acid", "time"])
def test_increasing_column_with_other_name_is_feature(write_file, name):
    assert read_data(write_file(f"{name},x,class / {SORTED}")).feature_names == (name, "x")


def test_keep_option_retains_identifier(write_file):
    assert read_data(write_file(f"id,x,class / {SORTED}"), keep="id").feature_names == ("id", "x")


def test_date_column_is_excluded(write_file):
    text = "day,x,class / " + " / ".join(f"2026-01-0{k % 2 + 1},{k}.5,{k % 2}" for k in range(8))
    assert "it has dates" in repr(read_data(write_file(text)))


@pytest.mark.parametrize(
    ("text", "X"),
    [
        ('"a" "class" / "1" 0.5 "u" / "2" 1.5 "v"', [0.5, 1.5]),
        ('a,class / "32,913.44",u / "1,200",v', [32913.44, 1200]),
        ("a;class / 32.913,44;u / 1.200;v", [32913.44, 1200]),
        ("a;class / 32 913,44 \u20ac;u / -5 \u20ac;v", [32913.44, -5]),
        ("a,class / 12.5%,u / 100%,v", [0.125, 1]),
        ("a,class / TRUE,u / false,v", [1, 0]),
        ("Na,class / 1.5,u / 2.5,v", [1.5, 2.5]),
    ],
)
def test_number_formats_are_parsed(write_file, text, X):
    data = read_data(write_file(text))
    assert data.X.ravel().tolist() == X and data.y.tolist() == ["u", "v"] and data.feature_names


def test_footers_and_constant_text_are_excluded_with_notes(write_file):
    rows = 'Site,x,note,y / "two\nlines",1.5,ok,2 / ' + "b,2.5,ok,3 / " * 4
    data = read_data(write_file(rows + "Total,11.5,,14 / Source: a survey,,,"), "Y", ignore="site")
    assert data.feature_names == ("x",) and data.y.tolist() == [2, 3, 3, 3, 3]
    assert "remarks: line 7, 8" in repr(data) and "one word in every row" in repr(data)


@pytest.mark.usefixtures("write_file")
def test_only_data_sheet_is_selected():
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame({"Read me": ["made in", 2026]}).to_excel(book, sheet_name="about", index=False)
        pd.DataFrame({"x": [0.5, 2], "y": [0, 1]}).to_excel(book, sheet_name="rows", index=False)
    assert "Read sheet 'rows'" in repr(read_data("book.xlsx"))


def test_label_file_written_by_r_is_read(write_file):
    labels = write_file('"","x" / "1",1 / "2",2', "y.csv")
    assert read_data(write_file("0.5,1 / 1.5,2"), labels).y.tolist() == [1, 2]


def test_arff_nominal_attributes_are_categories(write_file):
    head = "% note / @relation r / @attribute 'a b' numeric / @attribute c {1,2} / "
    text = head + "@attribute class {né,'b c'} / @data / 0.5,1,né / ?,2,'b c' / 1.5,2,né"
    data = read_data(write_file(text, "d.arff"), missing="drop")
    assert data.feature_names == ("a b", "c=1", "c=2") and data.y.tolist() == ["né", "né"]


@pytest.mark.parametrize("header", ["", "cap;smell;class / "])
def test_all_text_table_is_one_hot_encoded(write_file, header):
    data = read_data(write_file(header + "x;foul;+ / b;none;- / x;none;- / b;foul;+"), 2)
    assert data.X.tolist() == [[0, 1, 1, 0], [1, 0, 0, 1], [0, 1, 0, 1], [1, 0, 1, 0]]
    assert data.y.tolist() == list("+--+")


@pytest.mark.parametrize("exact", [False, True])
def test_every_row_container_gives_same_decision_values(write_file, exact):
    data = read_data(write_file(PETS), "kind", missing="impute")
    assert data.feature_names == ("coat=long", "coat=short", "coat=wiry", "mass")
    model = ClassificationProblem(*data).solve(exact)
    encoded_rows = [
        [1, 0, 0, 4.5],
        [0, 1, 0, 77.5 / 7],
        [1, 0, 0, 3.5],
        [1, 0, 0, 20.5],
        *data.X[4:].tolist(),
    ]
    plain = ClassificationProblem(encoded_rows, data.y).solve()
    expected = np.array(plain.decision_function([[0, 0, 1, 7], [0, 1, 0, 77.5 / 7]]))
    frame = pd.DataFrame({"mass": [7, None], "coat": ["wiry", "short"], "more": ["x", "y"]})
    model.save("model")
    model.save("whole", data=True)
    for restored in (
        model,
        load_model("model"),
        load_model("whole"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert restored == model
        for X in (
            frame,
            frame.to_dict("records"),
            [["wiry", 7], ["short", None]],
            np.array([[0, 0, 1, 7], [0, 1, 0, np.nan]]),
            read_data(write_file("mass,coat / 7,wiry / NA,short"), False, missing="impute").X,
        ):
            assert np.array(restored.decision_function(X), float) == pytest.approx(
                expected, abs=1e-6
            )
    assert float(audit(load_model("model"), *data).relative_gap()) < 1e-6
    assert len(model.plot()) > 2


def test_new_category_warns_and_encodes_as_zeros(write_file):
    data = read_data(write_file(PETS), "kind", missing="drop")
    X, y = data.X[np.array([0, 1, 2, 4, 5])], data.y[[0, 1, 2, 4, 5]]  # all but the wiry one
    model = ClassificationProblem(X, y, kernel=GaussianKernel(0.1)).solve()
    expected = model.decision_function([0, 0, 0, 9.5])
    rows = " / ".join(f"{coat},9.5" for coat in ("curly", "long", "short", "bald", "wiry"))
    for X, expected_text in (
        ([["curly", 9.5]], "'curly' in 1 row"),
        (data.X[3:4], "'wiry' in 1 row"),
        (read_data(write_file(f"coat,mass / {rows}"), False).X, "'bald', 'curly' in 2 rows"),
    ):
        with pytest.warns(NewCategoryWarning) as caught:
            assert model.decision_function(X)[0] == pytest.approx(expected)
        assert f"column 'coat' has {expected_text}" in str(caught[0].message)
    with pytest.raises(ValueError, match="1 in 'mass'"):
        model.predict({"coat": "long", "mass": None})


def test_frame_with_missing_and_categorical_cells_is_encoded():
    frame = pd.DataFrame(
        {"a": ["0.1", "?", "3"], "b": pd.Categorical(["u", "NA", "u"]), "c": [QQ(1) / 3] * 3}
    )
    with pytest.raises(ValueError, match=r"1 in 'a'.*Dataset\(X, y, missing="):
        ClassificationProblem(frame, [0, 1, 1])
    data = Dataset(frame, [0, 1, 1], missing="drop")
    assert data.feature_names == ("a", "b=NA", "b=u", "c") and data.y.tolist() == [0, 1]
    assert ClassificationProblem(*data).gram_matrix()[0, 1] == QQ(3) / 10 + 1 + QQ(1) / 9


@pytest.mark.parametrize(
    ("column", "message"), [(list("abcde"), "5 different texts"), (["a", "A"] * 2, "spellings")]
)
def test_frame_with_free_text_or_spelling_variants_is_rejected(column, message):
    with pytest.raises(ValueError, match=message):
        RegressionProblem(pd.DataFrame({"w": column}), range(len(column)))


@pytest.mark.parametrize(
    ("name", "label", "min_score"),
    [
        ("penguins.csv", "species", 0.97),
        ("Heart.csv", "AHD", 0.8),
        ("Auto.csv", "mpg --regression", 0.75),
        ("wdbc.data", None, 0.93),
        ("abalone.csv", "8 --regression", 0.45),
        ("iris.arff", None, 0.93),
        ("mixture.txt", None, 0.65),
    ],
)
def test_published_tables_take_two_commands(
    shared, write_file, capsys, run_cli, name, label, min_score
):
    file = shared / "data" / "tables" / name
    if main([str(file), "--no-plot", "--save", "model"]):
        command = capsys.readouterr().err.splitlines()[-1].removeprefix("  python -m sage_svm ")
        run_cli(command.replace("NAME", label or ""))
    capsys.readouterr()
    predictions = parse_predictions(run_cli(f"{file} --model model").out)
    model = load_model("model")
    task = "classification" if hasattr(model, "classes") else "regression"
    key = label and label.split()[0]
    options = {"ignore": [0] if name == "wdbc.data" else [], "missing": "impute", "task": task}
    data = read_data(file, 8 if key == "8" else key, **options)
    assert predictions == [*map(str, model.predict(data.X))]
    problem_class = ClassificationProblem if task == "classification" else RegressionProblem
    assert problem_class(*data, scale="standard").cross_validate().score() >= min_score


def test_prediction_csv_preserves_rows_and_escapes_formulas(write_file, run_cli):
    text = PETS.replace("dog", "=1+1").replace("Abe", "@cmd")
    run_cli(
        f"{write_file(text)} --label kind --missing drop --save m --no-plot "
        "--probabilities -C 10 --test data.csv"
    )
    result = run_cli("data.csv --model m")
    rows = list(csv.reader(io.StringIO(result.out)))
    assert rows[0] == ["row", "name", "kind", "prediction", "P(=1+1)", "P(cat)"]
    assert rows[1][:4] == ["1", "'@cmd", "cat", "cat"] and rows[2][2:] == ["'=1+1", "", "", ""]
    assert rows[5][3] == "'=1+1" and "Predicted 6 of 8 rows" in result.err
    assert (
        "'odd' in 1 row" in run_cli(f"{write_file('mass,coat / 30,odd', 'new.csv')} --model m").err
    )
    assert "lacks 'coat'" in run_cli(f"{write_file('mass,x / 30,1', 'new.csv')} --model m", 1).err
    assert "not be overwritten" in run_cli("data.csv --model m --output m", 1).err


def test_headerless_file_is_predicted_with_or_without_label(write_file, run_cli):
    rows = [(k + 1, "ab"[k % 2], k % 2 * 5 + k / 10, "uv"[k % 3 > 0]) for k in range(12)]

    def write_columns(*columns):
        return write_file(" / ".join(",".join(str(row[j]) for j in columns) for row in rows))

    run_cli(f"{write_columns(0, 1, 2, 3)} --ignore 0 --label 1 --save m --no-plot")
    for columns in ((0, 1, 2, 3), (0, 2, 3), (1, 2, 3), (2, 3)):
        assert parse_predictions(run_cli(f"{write_columns(*columns)} --model m").out) == list(
            "ab" * 6
        )


def test_cli_saves_model_with_best_cross_validation_score(write_file, run_cli):
    random = np.random.default_rng(0)
    X = random.normal(size=(120, 2)) * [0.01, 10]
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(c=1, d=2, label=X[:, 0] > 0.005)
    frame.to_csv(write_file(""), index=False)
    output = run_cli("data.csv --ignore c --ignore d -C 0.1 1e4 --save m --no-plot").out
    assert "C = 10000, which cross-validates best" in output and "very different scales" in output
    assert (
        load_model("m").formulation().options()["C"] == 1e4 and len(load_model("m").weights()) == 2
    )
    assert (
        "the tuned model"
        in run_cli("data.csv --tune --class-weight 1=3 --save m --save-data --no-plot").out
    )
    assert set(load_model("m").row_weights()) == {1, 3} and load_model("m").scaling()
    frame.assign(label=X[:, 1] * 1e5 + 1e7).to_csv("data.csv", index=False)
    run_cli("data.csv --regression --scale standard --test data.csv --save m")
    assert load_model("m").score(frame, X[:, 1] * 1e5 + 1e7) > 0.98


def test_prediction_file_uses_training_decimal_separator(write_file, run_cli):
    rows = " / 900;1,5;small / 1.100;1,2;small / 2.800;1,5;big / 3.000;1,2;big" * 5
    run_cli(f"{write_file('p;h;class' + rows)} -C 1 --scale standard --save m --no-plot")
    assert parse_predictions(run_cli(f"{write_file('p;h / 2.900;1 / 950;1')} --model m").out) == [
        "big",
        "small",
    ]
    assert "--decimal" in run_cli(f"{write_file('p,h / 2.900,1 / 950,1')} --model m", 1).err
    assert parse_predictions(run_cli(f"{write_file('p,h / 2900.5,1 / 950,1')} --model m").out) == [
        "big",
        "small",
    ]


def test_ambiguous_point_is_rejected(write_file):
    with pytest.raises(ValueError, match="could mark decimals or thousands"):
        read_data(write_file("p;class / 2.900;a / 950;b"))


def test_prediction_file_uses_numeric_training_names(write_file, run_cli):
    rows = " / 0.5,2.5,a / 2.5,0.5,b" * 5
    run_cli(f"{write_file('2019,2020,class' + rows)} --header -C 1 --save m --no-plot")
    assert parse_predictions(
        run_cli(f"{write_file('2020,2019 / 0.1,2.9 / 2.9,0.6')} --model m").out
    ) == ["b", "a"]


@pytest.mark.parametrize("name", ["class", "y"])
def test_suggested_command_keeps_mixed_column_as_label(write_file, run_cli, name):
    rows = [f"{k / 7},{'mf'[k % 2]},{('1', '2', '3+')[k % 3]}" for k in range(30)]
    message = run_cli(
        f"{write_file(' / '.join([f'a,sex,{name}', *rows]))} --save m --no-plot", 1
    ).err
    run_cli(message.rpartition("python -m sage_svm ")[2])
    assert load_model("m").classes() == ["1", "2", "3+"]


def test_prediction_file_with_irregular_cells_is_read(write_file, run_cli):
    rows = " / ".join(f"{k / 4},{'uv'[k % 2]},{k + 9 * (k % 2)}.5" for k in range(20))
    run_cli(
        f"{write_file('a,c,price / ' + rows)} --label price --regression -C 100 --save m --no-plot"
    )
    new = write_file('name,a,c,price / "x\r=2+2",1,u,TBD / +441,1,U,TBD / Total,7,v,TBD')
    message = run_cli(f"{new} --model m --spellings merge", 1).err
    result = run_cli(message.rpartition("python -m sage_svm ")[2])
    rows = list(csv.DictReader(io.StringIO(result.out)))
    assert [row["name"] for row in rows] == ["x\n=2+2", "'+441", "Total"]
    assert rows[0]["prediction"] == rows[1]["prediction"] and "no training row" not in result.err


def test_totals_row_is_excluded_only_if_sums_match(write_file):
    assert len(read_data(write_file("name,a,b / p,1,1.5 / q,2,2.5 / Total,3,4"), False)) == 2
    with pytest.raises(ValueError, match="none of the columns' sums"):
        read_data(write_file("name,a,b / p,1,1.5 / q,2,2.5 / Total,7,9"), False)


def test_codes_with_leading_zeros_match_their_numbers(write_file):
    file = write_file("zip,class / " + " / ".join(["01,a", "02,b", "10,a"] * 3))
    data = read_data(file, categories="zip")
    model = ClassificationProblem(*data, C=10).solve()
    assert model.predict(read_data(file).X) == model.predict(pd.read_csv(file)) == list("aba" * 3)


def test_unseen_category_does_not_affect_model():
    frame, y = pd.DataFrame({"x": np.arange(6.0), "c": list("aabbaz")}), np.arange(6) ** 2
    problem = RegressionProblem(frame, y, 100, GaussianKernel())
    model = RegressionProblem(frame[:5], y[:5], 100, GaussianKernel()).solve()
    with pytest.warns(NewCategoryWarning):
        (expected,) = model.predict(frame[5:])
    assert problem.leave_one_out().predictions()[5] == pytest.approx(expected, rel=1e-5)
    part = RegressionProblem(Dataset(frame, y).X[:5], y[:5], 100, GaussianKernel())
    assert part.kernel() == model.kernel() and part.solve().verify().relative_gap() < 1e-6
    assert float(part.solve(exact=True).bias()) == pytest.approx(model.bias(), rel=1e-5)


def test_refitted_estimator_learns_new_categories():
    frame, y = pd.DataFrame({"x": np.arange(6.0), "c": list("aabbaz")}), np.arange(6) ** 2
    model = RegressionProblem(frame[:5], y[:5], 100, GaussianKernel()).solve()
    other = frame.assign(c=list("pqpqpq"))
    refitted = model.estimator().fit(other, y % 2).predict(other)
    fresh = RegressionProblem(other, y % 2, 100, GaussianKernel()).solve().predict(other)
    assert refitted == pytest.approx(list(fresh), abs=1e-5)


def test_full_width_letters_are_spelling_variants(write_file):
    with pytest.raises(ValueError, match="spellings of one word"):
        read_data(write_file("x,class / 1.5,a / 2.5,\uff41 / 3.5,b / 4.5,b"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model m", "--model needs a file"),
        ("data.csv --model m --tune", "--tune cannot be used with --model"),
        ("--regression --class-weight balanced", "--class-weight cannot be used with --regression"),
        ("--class-weight 7=2", "--class-weight names '7', but the labels are 0, 1"),
    ],
)
def test_cli_rejects_invalid_options(run_cli, arguments, message):
    assert message in run_cli(f"{arguments} --no-plot", 1).err


def test_model_fitted_to_array_finds_label_column_of_headerless_file(write_file, run_cli):
    ClassificationProblem([[0.5], [4.5]], ["a", "b"]).solve().save("m")
    run_cli(f"{write_file('a,0.25 / b,4.75 / a,1.5')} --model m --output out.csv")
    assert parse_predictions(Path("out.csv").read_text("utf-8-sig")) == ["a", "b", "a"]


def test_rows_without_label_are_dropped_with_note(write_file):
    data = read_data(write_file("x,class / 0.5,a / 1.5, / 2.5,b / 3.5,b"), missing="impute")
    assert data.y.tolist() == ["a", "b", "b"] and "having no label: 1 of 4" in repr(data)


def test_unnamed_categories_are_reencoded_by_position():
    train = pd.DataFrame([["u", 0.5], ["v", 1.5], ["w", 4.5], ["u", 0.25]])
    model = ClassificationProblem(train, [0, 1, 1, 0]).solve()
    assert model.decision_function(Dataset(train[1:3]).X) == model.decision_function(train[1:3])
