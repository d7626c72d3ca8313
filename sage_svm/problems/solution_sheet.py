"""A worked solution, as a LaTeX document with two figures. Its rows are numbered from 1."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

import sage.all as sage
from matplotlib.ticker import MaxNLocator
from sage.plot.graphics import Graphics

from sage_svm import limits
from sage_svm.kernels.symbolic_ring import make_coordinate_symbols, to_symbolic
from sage_svm.models.base import Model
from sage_svm.models.reports import MarginStatus
from sage_svm.models.single import SingleModel
from sage_svm.models.tasks import BinaryModel
from sage_svm.problems.derivation import SymbolicProblem
from sage_svm.symbolic.expressions import SQUARED_SUFFIX
from sage_svm.symbolic.printing import format_formula
from sage_svm.utils import display
from sage_svm.utils.display import Section
from sage_svm.utils.files import PathLike, resolve_output_path, write_atomically
from sage_svm.utils.formatting import (
    MAX_DISPLAYED_ROWS,
    Formula,
    Prose,
    format_data_value,
    format_value,
)


def write_solution_sheet(
    problem: SymbolicProblem,
    solve: Callable[..., Model],
    plot_data: Callable[..., Graphics],
    path: PathLike,
    title: str,
) -> None:
    """See :meth:`sage_svm.problems.base.Problem.solution_sheet`."""
    spec, output_path = problem._spec, resolve_output_path(path)
    limits.SHEET_ROWS.check(len(spec))
    if spec.kernel.has_coordinates and not spec.object_encoder:
        limits.SHEET_ROWS.check(spec.feature_count)
    if output_path.suffix != ".tex":
        raise ValueError(f"a solution sheet is LaTeX, so its name must end in .tex, unlike {path}")
    if not isinstance(title, str):
        raise TypeError(f"title must be text, not {title!r}")
    # Escape the characters that LaTeX does not accept in a file name.
    stem = re.sub("[^A-Za-z0-9_-]", lambda match: f"_{ord(match[0]):x}", output_path.stem)
    question_figure, solution_figure = (f"{stem}-{part}.pdf" for part in ("question", "solution"))
    model = solve(exact=True)
    assert isinstance(model, SingleModel)
    parts = [
        display.format_heading("Question"),
        *_render_sections(_build_question(problem, model)),
        display.format_picture(question_figure),
        r"\newpage",
        display.format_heading("Derivation"),
        *_render_sections(_build_derivation(problem)),
        display.format_heading("Solution"),
        *_render_sections(_build_solution(model)),
        display.format_picture(solution_figure),
        display.format_heading("The KKT check"),
        *_render_sections(_build_kkt_check(model)),
    ]
    plot_options: dict[str, object] = {"figsize": (5.6, 4)}
    if spec.feature_count > 1:
        plot_options["ticks"] = [MaxNLocator(4), MaxNLocator(4)]
    if len(spec) <= 2 * MAX_DISPLAYED_ROWS:
        plot_options["labels"] = [*map(str, range(1, len(spec) + 1))]
    features = [0, 1] if spec.feature_count == 3 and spec.kernel.has_coordinates else None
    files = {
        output_path.with_name(question_figure): _render_pdf(plot_data(features, **plot_options)),
        output_path.with_name(solution_figure): _render_pdf(model.plot(features, **plot_options)),
        output_path: display.format_document(title, parts).encode(),
    }
    for file in files:
        resolve_output_path(file)
    for file, content in files.items():
        with write_atomically(file) as stream:
            stream.write(content)


def _render_sections(sections: list[Section]) -> list[str]:
    return [part for section in sections for part in display.format_section(section)]


def _render_pdf(graphics: Graphics) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        graphics.save(file := f"{directory}/picture.pdf")
        return Path(file).read_bytes()


def _describe_kernel(model: SingleModel) -> str:
    """Return a sentence with the kernel's formula, or "" if there is no short one."""
    kernel, feature_count = model.kernel(), model._metadata.feature_count
    if kernel.is_linear or kernel.takes_objects or not kernel.has_coordinates or feature_count > 3:
        return ""
    kernel = model._function.exact.kernel if model._function.exact else kernel
    u, v = (make_coordinate_symbols(feature_count, name) for name in "uv")
    value = sage.SR(kernel(u, v))
    equation = Formula(f"K(u, v) = {value}", f"K(u, v) = {sage.latex(value)}")
    return Prose("The kernel is ", equation, ".") if len(equation.text) < 90 else ""


def _build_question(problem: SymbolicProblem, model: SingleModel) -> list[Section]:
    spec = problem._spec
    sentences = [f"{spec.metadata.description()}.", _describe_kernel(model)]
    if _has_named_classes(model):
        negative, positive = (str(label) for label in next(iter(model.pairs())))
        signs = [Formula(f"y = {sign}", f"y = {sign}") for sign in (-1, 1)]
        sentences.append(
            Prose(f"Class {negative} has ", signs[0], f", and class {positive} has ", signs[1], ".")
        )
    sentences.append("Derive the dual, solve it, and check the KKT conditions.")
    header, *table_rows = _build_row_table(model, ("row", "x", "y"))
    rows = model.training_rows().tolist()  # without those of a class of weight 0
    if not (spec.kernel.has_coordinates or spec.object_encoder):
        header.append(Formula("K(x_i, x_j)", "K(x_i, x_1), K(x_i, x_2), \\ldots"))
        for table_row, row in zip(table_rows, problem.gram_matrix()[rows, :], strict=True):
            table_row.append(format_value(tuple(map(format_data_value, row)), len(row)))
    if ((weights := spec.build_exact_sample().weights[rows]) != 1).any():
        header.append(Prose("weight ", Formula("s", "s")))
        for table_row, weight in zip(table_rows, weights, strict=True):
            table_row.append(format_formula(to_symbolic(weight)))
    prose = Prose.join_parts(" ", sentences)
    return [Section(prose=prose, rows=[header, *table_rows], header=True)]


def _has_named_classes(model: SingleModel) -> TypeGuard[BinaryModel]:
    return isinstance(model, BinaryModel) and model.classes() != [-1, 1]


def _build_row_table(model: SingleModel, columns: Sequence[str]) -> list[list[object]]:
    metadata = model._metadata
    section = model.table(start=1).build_section(
        columns, metadata.row_count, metadata.feature_count
    )
    header, *table_rows = map(list, section.rows)
    if _has_named_classes(model):
        header = ["class" if name == Formula("y", "y") else name for name in header]
    return [header, *table_rows]


def _build_derivation(problem: SymbolicProblem) -> list[Section]:
    """Return the derivation, with the data substituted unless there are many rows or features."""
    spec = problem._spec
    is_wide = spec.kernel.is_linear and spec.feature_count > MAX_DISPLAYED_ROWS
    if len(spec) > MAX_DISPLAYED_ROWS or is_wide:
        return problem.derivation()._build_sections()
    general = replace(problem.primal()._build_sections()[0], heading="Primal")
    primal, *others = problem.derivation(written_out=True)._build_sections()
    return [general, replace(primal, heading="", prose="With the data put in:"), *others]


def _build_solution(model: SingleModel) -> list[Section]:
    """Return the optimum, in terms of the unknowns of the derivation."""
    metadata, formulation = model._metadata, model._metadata.formulation
    kernel = metadata.kernel
    rows = [row for row in model._get_full_report_rows() if row[0] != "duality gap"]
    if not formulation.is_selectable:
        for name, value in model.unknowns().items():
            rows.append([format_formula(sage.SR.var(name.replace("^2", SQUARED_SUFFIX))), value])
    elif formulation.family == "ball":
        rows = [row for row in rows if not re.match(r"[wb]\b", str(row[0]))]
        rows += [["centre", model.centre()]] if kernel.is_linear else []
    elif formulation.family == "novelty":
        rows.append([Formula("rho = -b", r"\rho = -b"), -model.bias()])
    if not kernel.is_linear and kernel.dimension(metadata.feature_count) <= 3 * MAX_DISPLAYED_ROWS:
        rows.append([Formula("f(x)", "f(x)"), model.expression()])
    symbols: dict[object, Formula] = {name: Formula(name, name) for name in "wb"}
    rows = [[symbols.get(name, name), *cells] for name, *cells in rows]
    table = _build_row_table(model, ("row", "y", "alpha", "value", "slack", "role"))
    return [Section(rows=rows), Section(rows=table, header=True)]


def _tabulate_complementary_slackness(model: SingleModel) -> Section:
    """Tabulate the product of each multiplier and its constraint's value, including slack."""
    optimum = model._get_optimum("a solution sheet")
    arithmetic = optimum.arithmetic
    qp = optimum.solution.subproblem.qp
    margin_status = MarginStatus(optimum)
    is_equality = margin_status.is_equality.ravel()
    upper_bounds = qp.get_upper_bounds() * (1 if qp.unit is None else qp.unit)
    has_upper_bounds = qp.ridge is None and not arithmetic.is_infinite_bound(upper_bounds).all()
    alpha, xi, c = (Formula(name, name) for name in (r"\alpha", r"\xi", "c"))
    header = ["row", alpha, c, Formula("", r"\alpha c")]
    header += [xi, Formula("", r"(u - \alpha) \xi")] if has_upper_bounds else []
    table_rows: list[Sequence[object]] = [header]
    multipliers = qp.to_multipliers(optimum.solution.z)
    for k, residual in enumerate(margin_status.constraint_values.ravel()):
        slack = -residual if residual < 0 or is_equality[k] else arithmetic.lift(0)
        cells = [multipliers[k], residual + slack, multipliers[k] * (residual + slack)]
        if has_upper_bounds:
            distance = 1 if slack == 0 else arithmetic.lift(upper_bounds[k]) - multipliers[k]
            cells += [slack, distance * slack]  # without slack, the bound may be infinite
        table_rows.append([int(qp.row[k]) + 1, *map(arithmetic.to_sage, cells)])
    prose = Prose("Each constraint, with any slack, holds by ", c, ".")
    if has_upper_bounds:
        bound = Formula("u", "u")
        prose = Prose(prose, " Its slack is ", xi, ", and its multiplier is at most ", bound, ".")
    if len(qp) > optimum.row_count:
        prose = Prose(prose, " The rows come once for each of their constraints.")
    return Section(prose=prose, rows=table_rows, header=True)


def _build_kkt_check(model: SingleModel) -> list[Section]:
    certificate = model.verify()
    conditions, *_ = certificate._build_sections()
    return [
        _tabulate_complementary_slackness(model),
        replace(conditions, heading="", prose=f"{certificate.verdict()}."),
    ]
