"""Printed formulas, and solution sheets that pdflatex compiles without overfull boxes."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from conftest import skip_missing_dependency
from sage.all import QQ, SR, latex, oo, sqrt

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    GaussianKernel,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SizeLimitError,
    SpectrumKernel,
    blobs,
)
from sage_svm.symbolic.printing import format_formula

XOR = ClassificationProblem(
    [(-1, -1), (-1, 1), (1, -1), (1, 1)], [-1, 1, 1, -1], oo, PolynomialKernel(2)
)
EIGHT = (
    [(1, 1), (2, 0.5), (0, 2), (3, 3), (4, 2), (2, 4), (1, 2.5), (3, 1)],
    [0, 0, 0, 1, 1, 1, 1, 0],
)
TEN = ClassificationProblem(*blobs(10), C=2)
WIDE = ClassificationProblem(np.random.default_rng(0).integers(9, size=(6, 14)), [0, 1] * 3)
TEXT = r"$\input{x}$ & 5%_#^~ [a] <é> β犬"


def compile_latex(file):
    """Compile a document, and return its log."""
    if not shutil.which("pdflatex"):
        skip_missing_dependency("pdflatex is not installed")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", file.name]
    result = subprocess.run(command, cwd=file.parent, capture_output=True, errors="replace")
    assert result.returncode == 0, result.stdout[-2000:]
    return result.stdout


def test_output_is_not_truncated_up_to_ten_rows():
    smo = TEN.smo()
    reports = [XOR.derivation(True), TEN.derivation(True), TEN.solve(), TEN.verify([3] * 10)]
    for report in [
        *reports,
        TEN.verify([1] * 10),
        TEN.path(),
        smo.step(),
        smo,
        WIDE.solve(),
        WIDE.path(),
    ]:
        for text in (repr(report), latex(report), report._repr_html_()):
            assert not re.search(r"more\)|more terms|\.\.\.|dots", text)


def test_dual_of_ten_rows_prints_every_term_within_line_width():
    dual = repr(TEN.dual(True))
    assert dual.count("*alpha") - dual.count("^2") == 2 * 45
    assert max(map(len, dual.splitlines())) < 101


def test_truncated_output_mentions_whole():
    derivation = ClassificationProblem(*blobs(11)).derivation(True)
    assert repr(derivation).count("whole()") == 1 and "more terms" in repr(derivation.dual())
    assert "more" not in repr(derivation.whole()) and "whole()" in latex(derivation.dual())


@pytest.mark.parametrize(
    "problem",
    [
        ClassificationProblem(*EIGHT, C=SR.var("C"), sample_weight=[1, 2] * 4),
        ClassificationProblem([(sqrt(2), 0), (QQ("1/3"), SR.var("h")), (-2, 1)], [0, 1, 0], nu=0.5),
        RegressionProblem([[0.1], [1], [-2]], [0, 1.5, 3], loss="huber"),
        EnclosingBallProblem([(0, 0.5), (1, 2), (-3, 1)], nu=0.5),
    ],
    ids=["hinge", "nu", "huber", "ball"],
)
def test_printed_text_parses_to_same_expression(problem):
    for step in problem.derivation(True):
        for expression in step:
            text = format_formula(expression, step._style).text.replace("R^2", "R_squared")
            sides = [*map(SR, re.split(" [<>]?= ", text))]
            if len(sides) == 1:
                assert (sides[0] - expression).expand().is_trivial_zero()
                continue
            printed, expected = (
                (sides[0] - sides[1]).expand(),
                (expression.lhs() - expression.rhs()).expand(),
            )
            assert (printed - expected).is_trivial_zero() or (
                " = " in text and (printed + expected).is_trivial_zero()
            )


def test_terms_are_sorted_and_collected():
    text = " ".join(repr(XOR.derivation(True)).split())
    assert "alpha1 - alpha2 - alpha3 + alpha4 = 0" in text
    assert (
        "alpha4 - 9/2*alpha1^2 + alpha1*alpha2 + alpha1*alpha3 - alpha1*alpha4 - 9/2*alpha2^2"
        in text
    )
    assert text.count("<phi1, phi2>") == 1 and "<phi2, phi1>" not in text


def test_linear_kernel_prints_one_dual():
    assert repr(XOR.derivation(True)).count("maximise ") == 2
    assert repr(TEN.derivation(True)).count("maximise ") == 1
    assert repr(TEN.derivation()).count("maximise ") == 1


def test_latex_separates_adjacent_numbers():
    cube_root = ClassificationProblem([[2 ** QQ("1/3")], [2]], [0, 1], oo)
    assert r"2 \cdot 2^{\frac{1}{3}}" in latex(cube_root.dual(True))


def test_star_suffix_is_typeset():
    regression = RegressionProblem([[0], [1]], [0, 1])
    for derivation in (regression.derivation(), regression.derivation(True)):
        assert "star" not in latex(derivation) + derivation._repr_html_()


def test_latex_has_no_overfull_box(tmp_path):
    problem = ClassificationProblem(*EIGHT, C=2)
    regression = RegressionProblem(*blobs(5), kernel=PolynomialKernel(2))
    reports = [*XOR.derivation(True), *TEN.derivation(True), *regression.derivation(True)]
    reports += [regression.derivation(), TEN.solve(), problem.solve(exact=True), problem.path()]
    reports += [problem.verify([1] * 8), problem.verify(weights=(1, 1), bias=-4), TEN.smo()]
    X = np.random.default_rng(0).normal(size=(10, 3))
    floats = ClassificationProblem(X, [0, 1] * 5)
    reports += [TEN.path(), floats.solve(), floats.path(), RegressionProblem(X, X[:, 0]).solve()]
    reports += [TEN.with_options(kernel=GaussianKernel(1)).solve(exact=True), WIDE.solve()]
    reports += [ClassificationProblem(X[:3], [0, 1, 1], kernel=PolynomialKernel(3)).dual(True)]
    body = "\n".join(rf"\[ {latex(report)} \]" for report in reports)
    start = r"\documentclass{article}\usepackage{amsmath}\begin{document}"
    (tmp_path / "a.tex").write_text(start + body + r"\end{document}")
    assert r"Overfull \hbox" not in compile_latex(tmp_path / "a.tex")


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize(
    ("problem", "expected_text"),
    [
        (XOR, r"\(1\) & \(-1\) & \(\frac{1}{8}\) & \(-1\) & \(0\) & support vector, on the margin"),
        (
            ClassificationProblem(*EIGHT, C=2),
            r"\(7\) & \(1\) & \(2\) & \(\frac{1}{4}\) & \(\frac{3}{4}\)",
        ),
        (
            ClassificationProblem(EIGHT[0], [TEXT * k for k in (1, 2)] * 4, 2, GaussianKernel(1)),
            r"\textbackslash{}input",
        ),
        (RegressionProblem(*blobs(45), sample_weight=[1, 2, 3] * 15), "for all"),
        (
            ClassificationProblem(["ab", "a_b", "ba", "b%a"], [0, 0, 1, 1], 1, SpectrumKernel(2)),
            r"b\%a",
        ),
        (
            EnclosingBallProblem([(0, 0), (4, 0), (1, 3)]),
            "centre}]\n\\mbox{\\(\\displaystyle \\left(2, 1",
        ),
        (
            ClassificationProblem([[2, 1], [1, 3]], [0, 1], 1, PrecomputedKernel()),
            r"\left(1, 3\right)",
        ),
    ],
    ids=["XOR", "eight points", "text", "regression", "words", "ball", "matrix"],
)
def test_sheet_compiles_without_overfull_box(problem, expected_text, tmp_path):
    problem.solution_sheet(tmp_path / "week 1.tex", title=TEXT)
    source = (tmp_path / "week 1.tex").read_text()
    assert expected_text in source
    assert "Proved optimal" in source and "more terms" not in source and "\n\\(0\\) &" not in source
    log = compile_latex(tmp_path / "week 1.tex")
    assert "Overfull" not in log and "question.pdf" in log.replace("\n", "")


@pytest.mark.parametrize(
    ("problem", "name", "error"),
    [
        (XOR, "a.pdf", ValueError),
        (ClassificationProblem([[0], [1], [2]], [0, 1, 0], oo), "a.tex", ValueError),
        (ClassificationProblem([[0], [1], [2]], [0, 1, 2]), "a.tex", ValueError),
        (ClassificationProblem(*blobs(101)), "a.tex", SizeLimitError),
    ],
    ids=["suffix", "not separable", "three classes", "too many rows"],
)
def test_failed_sheet_creates_no_file(problem, name, error, tmp_path):
    with pytest.raises(error):
        problem.solution_sheet(tmp_path / name)
    assert not [*tmp_path.iterdir()]
