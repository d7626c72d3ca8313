"""Plots, text output, the floating-point path and step-by-step SMO."""

import numpy as np
import pandas as pd
import pytest
from sage.all import QQ, Graphics, latex, oo, point, vector

from sage_svm import (
    ClassificationProblem,
    ConvergenceError,
    GaussianKernel,
    LinearKernel,
    NoveltyProblem,
    PrecomputedKernel,
    RegressionProblem,
    blobs,
    moons,
)

MARKUP_TEXT = r"_$\oops{x}$ </script><b>&%#"
FOUR_ROWS = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1])


def get_curve_points(graphics, label):
    (line,) = (p for p in graphics if p.options().get("legend_label") == label)
    return np.column_stack([line.xdata, line.ydata])


def can_render(graphics, tmp_path):
    graphics.save(str(tmp_path / "picture.png"))
    return (tmp_path / "picture.png").stat().st_size > 5000


@pytest.mark.parametrize(
    "problem",
    [
        ClassificationProblem([(0, 0), (0, 1), (2, 0), (2, 1)], [0, 0, 1, 1], C=oo),
        ClassificationProblem(*moons(), C=10, kernel=GaussianKernel(1)),
        ClassificationProblem(blobs().X * [1, 500] + 1e4, blobs().y, scale="standard"),
        ClassificationProblem(*blobs(), nu=0.3),
    ],
    ids=["vertical", "curved", "scaled", "nu"],
)
def test_plotted_curves_match_decision_function(problem, tmp_path):
    model = problem.solve()
    picture, rho = model.plot(slack=True), float(model.rho())
    assert (
        np.abs(model.decision_function(get_curve_points(picture, "boundary")).numpy()).max()
        < 0.01 * rho
    )
    assert np.abs(
        model.decision_function(get_curve_points(picture, "margins")).numpy()
    ) == pytest.approx(rho, rel=0.01)
    assert (
        get_curve_points(picture, "support vector").tolist()
        == problem._spec.points.values[model.support()].tolist()
    )
    assert isinstance(picture + point((0, 0)), Graphics) and can_render(
        picture + point((0, 0)), tmp_path
    )


def test_plot_shows_closest_points_of_convex_hulls():
    model = ClassificationProblem(
        [(0, -1), (0, 3), (-1, 0), (2, 0), (3, 1)], [0, 0, 0, 1, 1], oo
    ).solve()
    assert model.plot(hulls=True).aspect_ratio() == 1  # preserves right angles
    assert get_curve_points(model.plot(hulls=True), "closest points") == pytest.approx(
        np.array([[0, 0], [2, 0]])
    )


def test_every_plot_type_renders(tmp_path):
    X, y = blobs(60, 3)
    wide = np.column_stack([X, X**2, X[:, 0] * X[:, 1]])
    gaussian = GaussianKernel()
    for picture in [
        ClassificationProblem(X[:, :1], y > 0).solve().plot(slack=True),
        ClassificationProblem(X[:, :1], y).solve().plot(),
        ClassificationProblem(X, y, kernel=gaussian).solve().plot(multipliers=True),
        ClassificationProblem(X, y).solve(exact=True).pairs()[0, 2].plot(slack=True),
        ClassificationProblem(wide, y, kernel=gaussian).solve().plot(),
        RegressionProblem(X[:, :1], X[:, 1], kernel=gaussian).solve().plot(slack=True),
        RegressionProblem(X, y).solve().plot(),
        RegressionProblem(X, y * 0).solve().plot(),
        NoveltyProblem(X).solve().plot(slack=True),
        ClassificationProblem([[0, 0], [1, 0], [2, 0]], [1, 0, 1]).solve().plot(),
        ClassificationProblem(X, y > 0).compare_plot([0.1, 10]),
        ClassificationProblem(X, y > 0).path().plot(marks=[1]),
        ClassificationProblem(X, y > 0, kernel=gaussian).path(0.1, 10).plot(),
    ]:
        assert can_render(picture, tmp_path)


def test_plot_title_reports_subsampling_and_projection():
    X = np.random.default_rng(0).normal(size=(3000, 6))
    model = ClassificationProblem(X, X[:, 0] + X[:, 5] > 0).solve()
    picture = model.plot()
    assert (
        "1,500 of the 3,000" in picture._extra_kwds["title"]
        and "projected" in picture._extra_kwds["title"]
    )
    boundary_x = get_curve_points(picture, "boundary")[0, 0]
    assert (get_curve_points(picture, "class True")[:, 0] > boundary_x).mean() > 0.98
    assert "other 4 features" in model.plot([0, 5])._extra_kwds["title"]


def test_surface_in_three_features_lies_on_boundary():
    X = np.random.default_rng(0).normal(size=(40, 3))
    model = ClassificationProblem(X, X.sum(axis=1) > 0, kernel=GaussianKernel()).solve()
    surface = next(part for part in model.plot().all if hasattr(part, "triangulate"))
    surface.triangulate()
    assert np.abs(model.decision_function(surface.vertex_list()).numpy()).max() < 0.03


def test_markup_in_labels_is_escaped(tmp_path):
    frame = pd.DataFrame(np.eye(3), columns=[MARKUP_TEXT, "b", "c"])
    model = ClassificationProblem(frame, [MARKUP_TEXT, "plain", "plain"]).solve()
    assert MARKUP_TEXT in repr(model)
    assert "</script>" not in model._repr_html_() and r"<code>_$\oops" in model._repr_html_()
    assert r"\oops" not in latex(model) and "$" not in str(latex(model)).replace(r"\$", "")
    figure = model.plot([0, 1]).matplotlib(**model.plot([0, 1])._extra_kwds)
    legend_labels = [text.get_text().strip() for text in figure.axes[0].get_legend().get_texts()]
    assert MARKUP_TEXT.replace("$", r"\$") in legend_labels and can_render(
        model.plot([0, 1]), tmp_path
    )
    model.plot().save(str(tmp_path / "space.html"), online=True)
    assert "<b>" not in (tmp_path / "space.html").read_text()


def test_text_output_is_bounded():
    problem = ClassificationProblem(*blobs(100))
    large = ClassificationProblem(*blobs(5000))
    results = [
        large,
        large.solve(),
        large.verify([0.5] * 5000),
        problem.path(),
        problem.derivation(True),
        problem.smo(),
    ]
    for result in results:
        lines = repr(result).splitlines()
        assert len(lines) < 140 and max(map(len, lines)) < 900
        assert (
            latex(result).count("{") == latex(result).count("}")
            and "<table" in result._repr_html_()
        )


def test_float_path_matches_direct_solves():
    problem = ClassificationProblem(*moons(150), kernel=GaussianKernel(2))
    path = problem.path()
    assert path.pieces()[-1].interval()[1] == oo and max(path.breakpoints()) < 1e8
    for C in (1e-3, 0.2, 3, 500, path.breakpoints()[40]):
        direct = problem.with_options(C=C).solve()
        assert (path(C).multipliers() - direct.multipliers()).norm() < 1e-6 * C
        assert path(C).bias() == pytest.approx(direct.bias(), abs=1e-7)
    part = problem.path(1, 2)
    assert part.breakpoints() == pytest.approx([C for C in path.breakpoints() if 1 < C < 2])
    with pytest.raises(ValueError, match="outside this path"):
        part(3)


def test_float_path_ends_at_precision_limit():
    problem = ClassificationProblem(*blobs(80), kernel=GaussianKernel(0.01))
    max_C = problem.path().pieces()[-1].interval()[1]
    assert 1e3 < max_C < oo
    with pytest.raises(ConvergenceError, match="rounding"):
        problem.path(0, 100 * max_C)


def test_corrupted_path_segment_fails_verification():
    path = ClassificationProblem([[0], [1], [2], [4]], [-1, 1, -1, 1]).path()
    object.__setattr__(path._segments[0], "right", path._segments[0].right * 2)
    assert not path.verify().is_optimal()


def test_smo_steps_match_worked_example():
    smo = FOUR_ROWS.smo()
    step = smo.step(0, 1)
    assert (step.errors, step.eta, step.bounds, step.unclipped) == ((1, -1), 1, (0, 1), 2)
    assert step.candidates == (-1, 0) and step.bias == -QQ(1) / 2
    step = smo.step(1, 3)
    assert step.bounds == (0, 1) and step.multipliers == vector([1, 1, 0, 0])


def test_smo_steps_increase_dual_up_to_optimum():
    smo, values = FOUR_ROWS.smo([1, 1, 0, 0]), []
    while not smo.is_optimal():
        values.append(FOUR_ROWS.verify(smo.step().multipliers).bounds()[0])
    assert values == sorted(set(values))
    assert smo.multipliers() == FOUR_ROWS.solve(exact=True).multipliers()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda P: P.smo([1, 0, 0, 0]), "must start from"),
        (lambda P: P.smo().step(1, 1), "i=1 and j=1 must be two different rows"),
        (lambda P: P.smo(P.solve(exact=True).multipliers()).step(), "no pair violates"),
        (lambda P: P.with_options(fit_bias=False).smo(), "needs fit_bias=True"),
        (lambda P: P.with_options(loss="squared_hinge").smo(), "needs the hinge loss"),
        (lambda P: P.path(2, 1), "low=2 must be less than high=1"),
        (lambda P: P.with_options(kernel=GaussianKernel(1)).path(exact=True), "rational kernel"),
    ],
)
def test_smo_and_path_reject_invalid_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(FOUR_ROWS)


@pytest.mark.parametrize("is_precomputed", [False, True])
def test_solution_sheet_omits_a_class_of_weight_zero(tmp_path, is_precomputed):
    X = np.array([[0], [1], [3], [4], [17], [18]])
    rows, kernel = (X @ X.T, PrecomputedKernel()) if is_precomputed else (X, LinearKernel())
    problem = ClassificationProblem(rows, [0, 0, 1, 1, 2, 2], kernel=kernel, class_weight={2: 0})
    problem.solution_sheet(tmp_path / "sheet.tex")
    assert "Proved optimal" in (tmp_path / "sheet.tex").read_text()
