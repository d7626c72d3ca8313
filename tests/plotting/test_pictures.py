"""The content of plots: markers, labels, panels, the 3D camera and option validation."""

import numpy as np
import pandas as pd
import pytest
from sage.all import QQ, oo, point3d, var
from scipy.spatial.transform import Rotation

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    NoveltyProblem,
    PrecomputedKernel,
    RegressionProblem,
    SpectrumKernel,
    blobs,
    moons,
)

THREE_ROW_PROBLEM = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)


def get_label_positions(graphics):
    groups = (zip(p.texts, p.xdata, p.ydata, strict=True) for p in graphics if hasattr(p, "texts"))
    return {text: (x, y) for group in groups for text, x, y in group}


def find_primitive(graphics, label):
    return next(p for p in graphics if str(p.options().get("legend_label")).startswith(label))


def test_data_plot_has_one_marker_set_per_class():
    assert find_primitive(THREE_ROW_PROBLEM.plot(), "class -1").xdata == [1, 2]
    assert len(THREE_ROW_PROBLEM.plot()) == 2


X, Y = blobs(30, 3)
PROBLEM_BUILDERS = {
    "one feature": lambda: ClassificationProblem(X[:, :1], Y),
    "projection": lambda: ClassificationProblem(np.column_stack([X, X**2]), Y, scale="standard"),
    "inseparable": lambda: ClassificationProblem([[0], [1], [2]], [0, 1, 0], oo),
    "precomputed": lambda: ClassificationProblem(X @ X.T, Y, kernel=PrecomputedKernel()),
    "strings": lambda: ClassificationProblem(
        ["abc", "bcd", "cab", "ddd"], [0, 1] * 2, 1, SpectrumKernel(2).normalised()
    ),
    "regression, one feature": lambda: RegressionProblem(X[:, :1], Y),
    "regression": lambda: RegressionProblem(X, Y),
    "novelty": lambda: NoveltyProblem(X),
}


@pytest.mark.parametrize("name", PROBLEM_BUILDERS)
def test_data_plot_renders_with_row_labels(name, tmp_path):
    graphics = PROBLEM_BUILDERS[name]().plot(labels=True)
    graphics.save(str(tmp_path / "a.png"))
    assert "0" in ", ".join(get_label_positions(graphics)).split(", ")


def test_row_labels_lie_at_their_rows():
    model = THREE_ROW_PROBLEM.solve()
    assert get_label_positions(model.plot(labels=True)) == {"0": (1, 1), "1": (2, 0), "2": (2, 3)}


def test_row_labels_are_escaped():
    model = THREE_ROW_PROBLEM.solve()
    assert get_label_positions(model.plot(labels={2: "$P$"})) == {r"\$P\$": (2, 3)}


COINCIDENT_PROBLEM = ClassificationProblem([(0, 0), (1, 1), (1, 1), (2, 2)], [0, 0, 1, 1])


def test_coincident_rows_are_counted():
    assert get_label_positions(COINCIDENT_PROBLEM.solve().plot()) == {"2 rows": (1, 1)}


def test_coincident_rows_remain_visible():
    graphics = COINCIDENT_PROBLEM.solve().plot()
    lower_area = find_primitive(graphics, "class 0").areas[1]
    assert lower_area > 3 * find_primitive(graphics, "class 1").areas[0]
    assert find_primitive(graphics, "support vector").areas.max() > lower_area


def test_coincident_rows_share_a_label():
    assert get_label_positions(COINCIDENT_PROBLEM.plot(labels=list("ABCD")))["B, C"] == (1, 1)


def test_closest_points_are_drawn_below_the_rows():
    graphics = THREE_ROW_PROBLEM.solve().plot(hulls=True)
    assert find_primitive(graphics, "closest").options()["zorder"] < 4


def test_ring_area_grows_with_the_multiplier():
    model = ClassificationProblem(*blobs(70), C=0.1).solve()
    sizes = model.multiplier_sizes()[model.support()]
    areas = find_primitive(model.plot(multipliers=True), "support vector").areas
    assert areas[sizes.argmax()] > 4 * areas[sizes.argmin()]


def test_weight_labels_lie_on_their_curves():
    frame = pd.DataFrame(blobs(20).X, columns=["age", "dose"])
    path = ClassificationProblem(frame, blobs(20).y).path()
    labels = get_label_positions(path.plot())
    assert labels.keys() == {"age", "dose", "$b$"}
    assert labels["$b$"][1] == pytest.approx(float(path(labels["$b$"][0]).bias()), abs=0.2)


def test_coincident_multiplier_curves_share_a_label():
    path = ClassificationProblem([[0], [1], [2], [4], [5]], [-1, 1, -1, 1, 1]).path()
    C, height = get_label_positions(path.plot("multipliers"))["row 0, row 3"]
    assert height == pytest.approx(float(path(C).multipliers()[0] / C))


def test_path_plot_accepts_marks_at_the_ends_of_the_range():
    ends = [QQ(1) / 3, QQ(11) / 10]  # both round to floats outside the range
    assert THREE_ROW_PROBLEM.path(*ends).plot(marks=ends)


@pytest.fixture(scope="module")
def parametric_solution():
    h = var("h")
    problem = ClassificationProblem([(0, 0), (2, 2), (h, 1), (0, 3)], [0, 0, 1, 1], oo)
    return problem.solve_for(h, 0)


def test_parametric_plot_draws_the_margin(parametric_solution):
    curve = parametric_solution.plot()[0]
    assert curve.ydata == pytest.approx((1 - np.array(curve.xdata)) * 2**0.5 / 4)


def test_parametric_plot_shades_infeasible_values(parametric_solution):
    polygon = find_primitive(parametric_solution.plot(), "no margin")
    assert (min(polygon.xdata), max(polygon.xdata)) == (1, 4)


def test_shading_has_legend_entry_if_first_infeasible_interval_is_not_drawn():
    h = var("h")
    solution = ClassificationProblem([[0], [1 - h**2]], [0, 1], oo).solve_for(h)
    assert min(find_primitive(solution.plot(xmin=0), "no margin").xdata) == 1


@pytest.mark.parametrize("quantity", ["weights", "multipliers", "objective"])
def test_parametric_plot_renders(quantity, parametric_solution, tmp_path):
    parametric_solution.plot(quantity, xmax=9).save(str(tmp_path / "a.png"))


@pytest.mark.parametrize(("count", "shape"), [(3, (1, 3)), (4, (2, 2)), (7, (3, 3))])
def test_panel_grid_has_bounded_width_and_one_legend(count, shape):
    panels = ClassificationProblem(*blobs(20)).compare_plot(range(1, count + 1))
    figure = panels.matplotlib()
    assert (panels.nrows(), panels.ncols()) == shape and figure.get_figwidth() < 10
    assert sum(axes.get_visible() for axes in figure.axes) == count and len(figure.legends) == 1


@pytest.fixture(scope="module", params=[(1, 1, 1), (0, 0, 1), (1, -2, 0), (-1, 0.3, 2)])
def normal_and_3d_plot(request):
    rows = np.random.default_rng(0).uniform(size=(200, 3))
    frame = pd.DataFrame(rows, columns=["first </body>", "second", "third"])
    problem = ClassificationProblem(frame, (rows - 0.5) @ request.param > 0, 100)
    return request.param, problem.solve().plot()


def test_3d_camera_is_almost_tangent_to_the_boundary(normal_and_3d_plot):
    normal, graphics = normal_and_3d_plot
    axis, angle = graphics._extra_kwds["viewpoint"]
    camera = Rotation.from_rotvec(np.multiply(axis, angle), degrees=True).inv().apply([0, 0, 1])
    assert 0.1 < abs(camera @ normal) / np.linalg.norm(normal) < 0.35


def test_3d_page_embeds_the_viewer_and_an_escaped_legend(normal_and_3d_plot, tmp_path):
    (normal_and_3d_plot[1] + point3d((0, 0, 0))).save(str(tmp_path / "a.html"))
    page = (tmp_path / "a.html").read_text()
    assert "<script src" not in page and "WebGLRenderer" in page
    assert "x: first &lt;/body&gt;" in page


THREE_FEATURE_PROBLEM = ClassificationProblem(np.eye(3), [0, 1, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: THREE_ROW_PROBLEM.solve().plot(slak=True), "no option slak; did you mean slack"),
        (
            lambda: THREE_ROW_PROBLEM.solve().plot(figsize="big"),
            "cannot be drawn with figsize='big'",
        ),
        (lambda: THREE_ROW_PROBLEM.solve().plot(slack="no"), "slack must be"),
        (lambda: THREE_ROW_PROBLEM.solve().plot(labels=["a"]), "labels has 1 entries"),
        (lambda: THREE_ROW_PROBLEM.plot(slack=True), "no option slack"),
        (lambda: THREE_ROW_PROBLEM.plot(labels={3: "a"}), "rows are 0 to 2"),
        (lambda: THREE_ROW_PROBLEM.compare_plot([1], colour="red"), "no option colour"),
        (lambda: THREE_ROW_PROBLEM.path().plot(titel="a"), "did you mean title"),
        (lambda: THREE_ROW_PROBLEM.path(1, 2).plot(marks=[3]), "C = 3.0 is outside this path"),
        (lambda: THREE_ROW_PROBLEM.path().pieces()[0].lines("weight"), "what must be"),
        (lambda: THREE_ROW_PROBLEM.plot(labels="abc"), "labels must be True.*not 'abc'"),
        (lambda: THREE_ROW_PROBLEM.plot(2), "features has 2; expected a name or an index below 2"),
        (lambda: THREE_ROW_PROBLEM.plot([0, 0]), r"features=\[0, 0\] must name"),
        (lambda: THREE_ROW_PROBLEM.compare_plot([]), "Cs is empty"),
        (lambda: THREE_FEATURE_PROBLEM.plot(gridlines=True), "no option"),
        (lambda: THREE_FEATURE_PROBLEM.plot(axes_labels=["a"]), "must be three strings"),
        (lambda: THREE_FEATURE_PROBLEM.solve().plot(hulls=True), "hulls need"),
        (lambda: THREE_FEATURE_PROBLEM.solve().plot([0, 1, 2], slack=True), "at most two axes"),
        (lambda: ClassificationProblem(X, Y).solve().plot(slack=True), "needs two classes"),
        (lambda: RegressionProblem(X, Y).solve().plot(slack=True), "needs one feature"),
    ],
)
def test_invalid_option_raises_at_the_call(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_inapplicable_sliders_are_disabled():
    interact = ClassificationProblem(*moons(20), oo, GaussianKernel(1)).explore()
    widgets = {widget._kwarg: widget for widget in interact.kwargs_widgets}

    def get_disabled_names():
        return {name for name, widget in widgets.items() if widget.disabled}

    assert get_disabled_names() == {"C", "degree"}
    widgets["hard_margin"].value, widgets["kernel"].value = False, "linear"
    assert get_disabled_names() == {"gamma", "degree"}
    widgets["kernel"].value = "polynomial"
    assert get_disabled_names() == set()
