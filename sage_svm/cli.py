"""The command line: train and compare models on a data file, or predict with a saved model."""

from __future__ import annotations

import argparse
import ast
import csv
import io
import math
import re
import shlex
import sys
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sage_svm import __version__
from sage_svm.errors import ConvergenceError, NewCategoryWarning, UnclearTableError, require_sage
from sage_svm.io.arrays import RealArray, validate_matrix
from sage_svm.io.containers import ensure_list
from sage_svm.io.dataset import Dataset, blobs
from sage_svm.io.preprocessing import describe_scale_imbalance
from sage_svm.io.reader import read_file
from sage_svm.io.scalars import (
    format_short_number,
    join_truncated,
    parse_fraction,
    validate_integer,
)
from sage_svm.io.schema import ReadOptions, Schema
from sage_svm.io.text_layout import is_number
from sage_svm.kernels.base import Kernel, create_kernel, list_standard_kernels
from sage_svm.utils.files import check_outputs, write_atomically
from sage_svm.utils.progress import Progress
from sage_svm.utils.typing import Array, Label, Number

# These modules import Sage, so functions import them after the arguments are validated.
if TYPE_CHECKING:
    from sage_svm.models.base import Model
    from sage_svm.models.libsvm_format import LibsvmModel
    from sage_svm.problems.tasks import SupervisedProblem

type _OutputColumn = tuple[str, Iterable[object]]

_FOLD_COUNT = 5
_PLOT_SUFFIXES = (".png", ".pdf", ".svg", ".eps", ".ps")
_TRAINING_OPTIONS = (
    *("test", "C", "kernel", "gamma", "scale", "epsilon", "class_weight"),
    *("tune", "exact", "save", "save_data", "keep", "categories"),
)
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_KEYWORD_NAMES = (
    "categories|decimal|first_index|header|ignore|keep|missing|scale|spellings|task|units|width"
)
_STRING = r"'(?:[^'\\]|\\.)*'" + r'|"(?:[^"\\]|\\.)*"'
_KEYWORD = re.compile(rf"\b({_KEYWORD_NAMES})=(True|False|\d+|{_STRING}|\[(?:\d+|{_STRING})\])")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. Invalid input prints an error and returns 1."""
    argv = list(sys.argv[1:] if argv is None else argv)
    arguments, printed = _build_parser().parse_args(argv), set()

    def print_warning_once(message: Warning | str, *details: object) -> None:
        if str(message) not in printed:
            printed.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    try:
        with warnings.catch_warnings(action="always", category=NewCategoryWarning):
            warnings.showwarning = print_warning_once  # type: ignore[assignment]
            if arguments.model:
                _run_prediction(arguments)
            else:
                _run_training(arguments)
    except (ValueError, OSError, ImportError, ConvergenceError) as error:
        print(f"error: {_translate_keywords(str(error))}", file=sys.stderr)
        if isinstance(error, UnclearTableError) and error.options:
            print(_format_suggested_command(argv, error.options), file=sys.stderr)
        return 1
    return 0


def _format_flag(name: str, value: object) -> str:
    if name == "task":
        return "--regression"
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    values = value if isinstance(value, list) else ["NAME" if value is ... else value]
    return shlex.join([f"--{flag}", *map(str, values)])


def _translate_keywords(message: str) -> str:
    """Replace each Python keyword argument in ``message`` by its command-line flag."""
    message = message.replace(", or label=False for none", "")
    message = re.sub(r"\b(as|pass) (label|table|encoding|ignore)\b(?!=)", r"\1 --\2", message)
    return _KEYWORD.sub(lambda match: _format_flag(match[1], ast.literal_eval(match[2])), message)


def _format_suggested_command(argv: Sequence[str], options: Mapping[str, object]) -> str:
    """Return the command ``argv`` with the flags for ``options`` appended."""
    flags = " ".join(_format_flag(name, value) for name, value in options.items())
    lead = "With the label's name or number for NAME" if ... in options.values() else "For example"
    return f"{lead}:\n  python -m sage_svm {shlex.join(argv)} {flags}"


def _parse_number(text: str) -> Fraction | float:
    try:
        return math.inf if text in ("oo", "inf") else Fraction(parse_fraction(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parse_plot_path(text: str) -> str:
    suffix = Path(text).suffix
    if suffix and suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(f"the name must end in one of {', '.join(_PLOT_SUFFIXES)}")
    return text if suffix or Path(text).is_dir() else f"{text}.png"


def _parse_column_key(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d+", text) else text


def _parse_class_weight(text: str) -> tuple[str, Fraction | float | None]:
    if text == "balanced":
        return text, None
    if "=" not in text:
        raise argparse.ArgumentTypeError(f"expected balanced or LABEL=WEIGHT, not {text!r}")
    label, _, weight = text.rpartition("=")
    return label, _parse_number(weight)


def _add_data_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    formats = "a table, or a Weka, MATLAB, NumPy or svmlight file"
    add("file", nargs="?", help=f"{formats} (default: built-in data)")
    add("labels", nargs="?", type=Path, help="a second file, with the labels")
    add(
        "--label",
        type=_parse_column_key,
        help="the label's column, by name or number from 0, or its array",
    )
    add("--missing", choices=["drop", "impute"], help="drop incomplete rows, or impute cells")
    for flag, text in (
        ("--ignore", "columns to leave out"),
        ("--keep", "features that look like identifiers or free text"),
        ("--categories", "columns of categories that are written as numbers"),
    ):
        add(
            flag,
            type=_parse_column_key,
            nargs="+",
            action="extend",
            default=[],
            metavar="COLUMN",
            help=text,
        )
    add("--spellings", choices=["merge", "keep"], help="for categories such as Benign and benign")
    add("--units", action="store_true", help="leave out a line of units under the header")
    add("--table", help="the sheet, or the features' array")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row holds names")
    add("--decimal", choices=[".", ","], help="the decimal mark")
    add("--encoding", help="for text that is not UTF-8, UTF-16 or Windows-1252")
    add("--first-index", type=int, choices=[0, 1], help="of an svmlight file")
    add("--width", type=int, help="the number of features of an svmlight file")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m sage_svm",
        description="Split the data, compare several C, report and draw; or predict with a model.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    _add_data_arguments(parser)
    add = parser.add_argument_group("split").add_argument
    add("--test", metavar="FILE", help="test on this file, instead of splitting")
    add("--train-fraction", type=_parse_number, default=0.7, metavar="F", help="default: 0.7")
    add("--keep-order", action="store_true", help="train on the first rows, without shuffling")
    add("--seed", type=int, default=0, help="of the shuffle")
    add = parser.add_argument_group("model").add_argument
    target_std = "the targets' standard deviation"
    add(
        "-C",
        "--C",
        type=_parse_number,
        nargs="+",
        help=f"default: 0.1 10 100, or 0.1 1 10 times {target_std}",
    )
    add(
        "--kernel",
        choices=list_standard_kernels(),
        action="append",
        help="default: linear; repeat it for --tune, whose default is linear and gaussian",
    )
    add("--gamma", type=_parse_number, help="default: from the data's variance")
    add("--degree", type=int, default=3, help="of the polynomial kernel")
    add("--scale", choices=["standard", "range"], help="scale the features; --tune does by default")
    add("--regression", action="store_true", help="take the label as a number to predict")
    add(
        "--epsilon",
        type=_parse_number,
        help=f"the half-width of the regression tube (default: 0.1 times {target_std})",
    )
    add(
        "--class-weight",
        type=_parse_class_weight,
        nargs="+",
        action="extend",
        metavar="LABEL=WEIGHT",
        help="or the word balanced",
    )
    add("--tune", action="store_true", help="choose by cross-validation on the training rows")
    add("--exact", action="store_true", help="solve exactly, and prove the KKT conditions")
    add = parser.add_argument_group("output").add_argument
    add("--plot", type=_parse_plot_path, default="svm.png", metavar="FILE", help="default: svm.png")
    add("--no-plot", dest="plot", action="store_const", const=None)
    add("--save", metavar="FILE", help="save the tuned model, or the C that cross-validates best")
    add("--save-data", action="store_true", help="keep the training rows in that file too")
    add("--probabilities", action="store_true", help="calibrate the model that is saved")
    add = parser.add_argument_group("predicting").add_argument
    add("--model", metavar="FILE", help="predict the rows with this saved model, and write CSV")
    add("--output", metavar="FILE", help="for that CSV (default: the standard output)")
    return parser


def _check_output_paths(arguments: argparse.Namespace, *outputs: str | None) -> None:
    """Reject an output path that would overwrite an input or another output."""
    inputs = (arguments.file, arguments.labels, arguments.test, arguments.label, arguments.model)
    check_outputs(
        [path for path in outputs if path],
        [path for path in inputs if isinstance(path, (str, Path))],
    )


def _build_read_options(
    arguments: argparse.Namespace, schema: Schema | None = None, classes: Sequence[Label] = ()
) -> ReadOptions:
    """Return the options for a training file, or for a file with the training ``schema``."""
    if arguments.width is not None:
        validate_integer("width", arguments.width, 1)
    flags = {f.name: getattr(arguments, f.name) for f in fields(ReadOptions) if f.name in arguments}
    task = "regression" if arguments.regression else "classification"
    return ReadOptions(**flags, task=task, training_schema=schema, training_classes=classes)


def _run_training(arguments: argparse.Namespace) -> None:
    """Split the data, compare or tune, report, save and plot."""
    _check_training_options(arguments)
    _check_output_paths(arguments, arguments.plot, arguments.save)
    require_sage()
    train, test = _load_train_test(arguments)
    print(f"{len(train):,} rows to train on, and {len(test):,} to test.\n", flush=True)

    from sage_svm.models.comparison import build_comparison_table

    problem = _build_problem(arguments, train)
    if arguments.tune:
        problems = [_tune_problem(arguments, problem)]
    else:
        problems = [problem.with_options(C=C) for C in _list_penalties(arguments, train)]
    models = [problem.solve(arguments.exact) for problem in problems]
    for model in models:
        print(model.report(*test))
        proof = f"\n{model.verify()}" if arguments.exact else _summarize_verification(model, test)
        print(proof, end="\n\n")
    print(build_comparison_table(models, *test))
    if arguments.save:
        _save_best_model(arguments, problems, models)
    if arguments.plot:
        _save_plot(models, test, arguments.plot)
        print(f"\nWrote the picture to {arguments.plot}")


def _check_training_options(a: argparse.Namespace) -> None:
    for is_invalid, message in (
        (a.output, "--output is for the predictions of --model; use --save for a model"),
        (len(a.kernel or ()) > 1 and not a.tune, "only --tune takes several kernels"),
        (a.epsilon is not None and not a.regression, "--epsilon needs --regression"),
        (a.regression and a.class_weight, "--class-weight cannot be used with --regression"),
        (a.regression and a.probabilities, "--probabilities cannot be used with --regression"),
        (a.probabilities and not a.save, "--probabilities needs --save"),
    ):
        if is_invalid:
            raise ValueError(message)


def _load_train_test(arguments: argparse.Namespace) -> tuple[Dataset, Dataset]:
    from sage_svm.io.column_roles import describe_excess_classes

    if arguments.file:
        with Progress("reading"):
            label = arguments.labels or arguments.label
            data = read_file(arguments.file, label, _build_read_options(arguments))
    else:
        data = blobs()
    if data.y is None:
        raise ValueError(f"{Path(arguments.file).name} has no labels; name them with --label")
    print(_translate_keywords(data.summary()))
    is_scaled = arguments.scale or arguments.tune
    if not is_scaled and (note := describe_scale_imbalance(validate_matrix(data.X))):
        print(_translate_keywords(note))
    if not arguments.regression and (excess := describe_excess_classes(data.y)):
        raise UnclearTableError(f"{excess}; use --regression", {"task": "regression"})
    if not arguments.regression and data.y.dtype.kind in "if" and len(_list_classes(data)) > 10:
        print("The labels are taken as classes. To predict a number instead, use --regression.")
    if arguments.test:
        return data, _read_test_file(arguments, data)
    return data.split(
        arguments.train_fraction, shuffle=not arguments.keep_order, seed=arguments.seed
    )


def _read_test_file(arguments: argparse.Namespace, train: Dataset) -> Dataset:
    """Read ``--test`` with the schema of ``train``, and drop the rows that cannot be scored."""
    schema, name = validate_matrix(train.X).get_schema(), Path(arguments.test).name
    classes = () if arguments.regression else _list_classes(train)
    options = _build_read_options(arguments, schema, classes)
    if schema.file:  # the column roles are known, and the indices may differ in this file
        options = replace(options, ignore=())
    label = None if schema.file and not schema.names else arguments.label
    data = read_file(arguments.test, label, options)
    if data.y is None:
        raise ValueError(f"{name} has no labels to test with; use --model to predict its rows")
    rows, is_kept = validate_matrix(data.X), np.array([value is not None for value in data.y])
    if rows.schema and not schema.imputes:
        is_kept &= ~rows.get_missing_mask().any(axis=1)
    if not is_kept.all():
        print(f"Left out of {name} for a missing cell: {np.sum(~is_kept):,} of {len(data):,} rows.")
    return Dataset(rows.select_rows(is_kept), data.y[is_kept])


def _list_classes(data: Dataset) -> list[Label]:
    assert data.y is not None
    return sorted(set(data.y.tolist()))


def _compute_target_std(train: Dataset) -> Fraction:
    """Return the standard deviation of the regression targets to two digits, or 1 if it is 0."""
    return Fraction(f"{np.asarray(train.y, float).std() or 1:.2g}")


def _list_penalties(arguments: argparse.Namespace, train: Dataset) -> Sequence[Number]:
    if arguments.C or not arguments.regression:
        return arguments.C or [Fraction(1, 10), 10, 100]
    return [_compute_target_std(train) * factor for factor in (Fraction(1, 10), 1, 10)]


def _build_kernels(arguments: argparse.Namespace) -> list[Kernel]:
    names = arguments.kernel or (["linear", "gaussian"] if arguments.tune else ["linear"])
    gamma = "scale" if arguments.gamma is None else arguments.gamma
    return [create_kernel(name, gamma=gamma, degree=arguments.degree) for name in names]


def _resolve_class_weight(
    arguments: argparse.Namespace, train: Dataset
) -> dict[Label, Number] | str | None:
    weights = dict(arguments.class_weight or ())
    if not weights or weights == {"balanced": None}:
        return "balanced" if weights else None
    classes = {str(label): label for label in _list_classes(train)}
    classes |= {f"+{label}": label for label in classes.values() if not isinstance(label, str)}
    for label, weight in weights.items():
        if label not in classes or weight is None:
            choices = join_truncated([*map(repr, _list_classes(train))])
            raise ValueError(f"--class-weight names {label!r}, but the labels are {choices}")
    return {classes[label]: weight for label, weight in weights.items()}


def _build_problem(arguments: argparse.Namespace, train: Dataset) -> SupervisedProblem:
    from sage_svm import ClassificationProblem, RegressionProblem

    options = {"kernel": _build_kernels(arguments)[0], "scale": arguments.scale}
    if not arguments.regression:
        options["class_weight"] = _resolve_class_weight(arguments, train)
    else:
        epsilon = arguments.epsilon
        options["epsilon"] = _compute_target_std(train) / 10 if epsilon is None else epsilon
    problem_class = RegressionProblem if arguments.regression else ClassificationProblem
    problem: SupervisedProblem = problem_class(*train, **options)
    return problem


def _tune_problem(arguments: argparse.Namespace, problem: SupervisedProblem) -> SupervisedProblem:
    from sage_svm.model_selection.folds import choose_fold_count
    from sage_svm.model_selection.tuning import tune

    grid = {"C": arguments.C} if arguments.C else {}
    folds = choose_fold_count(problem._spec, _FOLD_COUNT)
    result = tune(problem, cv=folds, kernel=_build_kernels(arguments), **grid)
    print(result, end="\n\n", flush=True)
    return problem.with_options(**result.best(), scale=result.problem().options()["scale"])


def _summarize_verification(model: Model, test: Dataset) -> str:
    """Return one line with the verdict on a floating-point model, and its proved test labels."""
    certificate = model.verify()
    if not model.predictor().rule.has_labels:
        return f"{certificate.verdict()}."
    count = int(np.sum(certificate.label_is_proved(test.X)))
    labels = f"{count:,} of {len(test):,} test labels are proved to be the optimum's"
    return f"{certificate.verdict()}; {labels}."


def _select_best_problem(problems: Sequence[SupervisedProblem]) -> tuple[int, str]:
    """Return the index of the problem with the best cross-validation score, and an explanation."""
    from sage_svm.model_selection.folds import choose_fold_count

    spec, scores, failure = problems[0]._spec, {}, ""
    for index, problem in enumerate(problems):
        try:
            validation = problem.cross_validate(choose_fold_count(spec, _FOLD_COUNT))
            scores[index] = validation._score_with_class_weights()
        except (ValueError, ConvergenceError) as error:
            failure = str(error)
    if not scores:
        return 0, f"the first, as none could be cross-validated ({failure})"
    rule = spec.rule
    listing = ", ".join(
        f"{score:{rule.score_style}} at C = {format_short_number(problems[index].options()['C'])}"
        for index, score in scores.items()
    )
    reason = f"which cross-validates best on the training rows ({spec.score_name} {listing})"
    return max(scores, key=scores.__getitem__), reason


def _save_best_model(
    arguments: argparse.Namespace, problems: Sequence[SupervisedProblem], models: Sequence[Model]
) -> None:
    index, reason = _select_best_problem(problems) if len(problems) > 1 else (0, "")
    model = models[index].calibrated() if arguments.probabilities else models[index]
    model.save(arguments.save, data=arguments.save_data)
    description = f"model of C = {format_short_number(model.formulation().options()['C'])}"
    if arguments.tune:
        description = f"tuned {description} and {model.kernel()!r}"
    print(f"\nWrote to {arguments.save} the {description}{', ' if reason else ''}{reason}.")


def _save_plot(models: list[Model], test: Dataset, path: str) -> None:
    from sage_svm.models.comparison import plot_comparison

    is_curve = models[0].predictor().rule.has_labels or test.X.shape[1] == 1
    with Progress("drawing"), tempfile.TemporaryDirectory() as directory:
        temporary_path = Path(directory, "picture" + Path(path).suffix.lower())
        plot_comparison(models, {}, None if is_curve else test).save(str(temporary_path), dpi=130)
        with write_atomically(path) as file:
            file.write(temporary_path.read_bytes())


def _run_prediction(arguments: argparse.Namespace) -> None:
    """Predict a file with ``--model``. Without ``--output``, only the CSV goes to stdout."""
    for name in _TRAINING_OPTIONS:
        if getattr(arguments, name):
            raise ValueError(f"--{name.replace('_', '-')} cannot be used with --model")
    if not arguments.file:
        raise ValueError("--model needs a file of rows to predict")
    _check_output_paths(arguments, arguments.output)
    require_sage()

    from sage_svm.models.base import Model
    from sage_svm.models.loading import load_model

    model = load_model(arguments.model)
    is_calibrated = isinstance(model, Model) and model.is_calibrated()
    if arguments.probabilities and not is_calibrated:
        raise ValueError("the model has no probabilities; save it with --probabilities")
    data, imputes = _read_prediction_file(arguments, model)
    points, is_complete = validate_matrix(data.X), np.ones(len(data), bool)
    if points.schema and not imputes:
        is_complete &= ~points.get_missing_mask().any(axis=1)
    if not is_complete.any():
        raise ValueError("every row has a missing cell; train with missing='impute' to fill those")
    rows = points.select_rows(is_complete)

    columns = _list_input_columns(data, points)
    columns.append(("prediction", _scatter_values(ensure_list(model.predict(rows)), is_complete)))
    if is_calibrated:
        by_class = zip(model.classes(), model.probabilities(rows).numpy().T, strict=True)
        columns += [(f"P({c})", _scatter_values(p.tolist(), is_complete)) for c, p in by_class]
    _write_csv(columns, arguments.output)

    notes = [*data.notes, f"Predicted {len(rows):,} of {len(data):,} rows."]
    if not is_complete.all():
        notes.append("The others have a missing cell.")
    if data.y is not None:
        notes += _describe_scores(model, rows, data.y[is_complete])
    notes += [f"Wrote them to {arguments.output}"] if arguments.output else []
    print("\n".join(notes), file=sys.stdout if arguments.output else sys.stderr)


def _read_prediction_file(
    arguments: argparse.Namespace, model: Model | LibsvmModel
) -> tuple[Dataset, bool]:
    """Return the rows to predict, and whether their missing cells are to be imputed."""
    from sage_svm.models.base import Model

    classes: list[Label] = []
    if not isinstance(model, Model):
        schema = Schema.from_numeric_columns(model.vectors.shape[1], None)
    elif model.kernel().takes_objects:
        raise ValueError(f"the model takes objects for {model.kernel()!r}, not a file's rows")
    else:
        schema, rule = model._metadata.table_encoder.get_schema(), model.predictor().rule
        classes = rule.classes.tolist() if rule.has_labels else []
    with Progress("reading"):
        label = arguments.labels or arguments.label
        data = read_file(arguments.file, label, _build_read_options(arguments, schema, classes))
    return data, schema.imputes and arguments.missing != "drop"


def _list_input_columns(data: Dataset, points: RealArray) -> list[_OutputColumn]:
    """Return the output columns that identify a row: its number, unused columns and label."""
    columns: list[_OutputColumn] = [("row", range(1, len(data) + 1))]
    if points.schema and points.unused_columns:
        file = points.schema.file
        columns += [(str(file[index][0]), cells) for index, cells in points.unused_columns.items()]
    if data.y is not None:
        columns.append((data.label_name or "label", data.y.tolist()))
    return columns


def _scatter_values(values: Iterable[object], mask: Array) -> list[object]:
    """Return ``values`` at the true entries of ``mask``, and ``None`` at the others."""
    iterator = iter(values)
    return [next(iterator) if is_selected else None for is_selected in mask]


def _format_csv_cell(value: object) -> str:
    """Format ``value``. A leading apostrophe stops a spreadsheet from evaluating a string."""
    if value is None or value != value:
        return ""
    if not isinstance(value, str):
        text = str(value)
        return text if "/" not in text and is_number(text) else repr(float(value))  # type: ignore[arg-type]
    text = re.sub(r"\r\n?", "\n", value)  # csv.writer quotes only its own line terminator
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES) and len(text.strip()) > 1
    is_negative = text.startswith("-") and is_number(text)
    return f"'{text}" if is_formula and not is_negative else text


def _write_csv(columns: Sequence[_OutputColumn], path: str | None) -> None:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_MINIMAL)
    writer.writerow(_format_csv_cell(name) for name, _ in columns)
    writer.writerows(zip(*(map(_format_csv_cell, cells) for _, cells in columns), strict=True))
    if path is None:
        sys.stdout.write(buffer.getvalue())
    else:
        with write_atomically(path) as file:
            file.write(buffer.getvalue().encode("utf-8-sig"))  # Excel detects UTF-8 by the BOM


def _describe_scores(model: Model | LibsvmModel, rows: RealArray, y: Array) -> list[str]:
    """Return the scores on the labelled ``rows``, as notes."""
    from sage_svm.models.base import Model

    is_labelled = np.array([label is not None for label in y])
    if not is_labelled.any():
        return []
    X, y = rows.select_rows(is_labelled), y[is_labelled]
    try:
        if isinstance(model, Model):
            return [model._build_metrics_section("Against the file's labels:", X, y).to_text()]
        return [f"Score {float(model.score(X, y)):.4f}"]
    except ValueError as error:
        return [f"Not scored: {error}"]
