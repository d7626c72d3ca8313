"""The plot of a model, of a problem's rows, and of several models in a grid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import sage.all  # noqa: F401  (it must precede any other module of Sage)
from matplotlib.figure import Figure
from sage.plot.graphics import Graphics
from sage.plot.multigraphics import GraphicsArray
from sage.plot.plot3d.base import Graphics3d

from sage_svm.formulations.base import validate_flag
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.containers import check_length, to_dense
from sage_svm.io.scalars import validate_number
from sage_svm.plotting.primitives import (
    add_frame,
    draw_convex_hull,
    draw_curves,
    escape_label,
    get_colour,
)
from sage_svm.plotting.scenes import SCENE_CLASSES, DataScene, PlotScene
from sage_svm.plotting.threejs import plot_scene_3d
from sage_svm.plotting.view import Features, HullPlotData, PlotData, PlotView, create_view

type RowLabels = bool | Mapping[int, object] | Iterable[object]
type Picture = Graphics | Graphics3d

_PANEL_INCHES = 3.1  # three panels fill a notebook's width without being scaled down


def plot_model(
    data: PlotData,
    features: Features = None,
    *,
    slack: bool = False,
    multipliers: bool = False,
    hulls: bool = False,
    labels: RowLabels = False,
    legend: bool = True,
    max_points: int = 1500,
    **options: object,
) -> Picture:
    """Plot the rows and the decision functions in ``data``; ``Model.plot`` lists the options."""
    slack, multipliers = validate_flag("slack", slack), validate_flag("multipliers", multipliers)
    view = create_view(data, features, max_points, max_axes=2 if slack else 3)
    scene_class, hull_graphics = SCENE_CLASSES[view.functions.task], None
    scene = scene_class(view, _get_row_labels(view, labels), slack, multipliers)
    if validate_flag("hulls", hulls):
        is_planar = view.is_linear and view.feature_count == len(view.names) == 2
        if not (is_planar and view.functions.get_hulls):
            raise ValueError(
                "hulls need two classes, two features, a linear kernel, the hinge loss and a bias"
            )
        hull_graphics = _draw_hulls(view, view.functions.get_hulls())
    if slack and len(view.names) == 3:
        raise ValueError(f"slack=True needs at most two axes, but features={features!r}")
    return _render_scene(scene, hull_graphics, legend, options)


def plot_training_data(
    spec: ProblemSpec,
    features: Features = None,
    *,
    labels: RowLabels = False,
    legend: bool = True,
    max_points: int = 1500,
    **options: object,
) -> Picture:
    """Plot the rows of ``spec``; ``Problem.plot`` lists the options."""
    data = PlotData(
        row_indices=np.arange(len(spec)),
        row_count=len(spec),
        get_rows=spec.get_dataset,
        scaling=spec.scaling,
        kernel=spec.fitted_kernel,
        rule=spec.rule,
        takes_objects=spec.object_encoder is not None,
    )
    view = create_view(data, features, max_points, max_axes=3)
    scene = DataScene(view, _get_row_labels(view, labels))
    if len(view.names) == 1 and spec.rule.has_labels:
        options = {"figsize": (6, 1.4), "ticks": [None, []], **options}
    return _render_scene(scene, None, legend, options)


def _get_row_labels(view: PlotView, labels: RowLabels) -> list[str] | None:
    """Return a text for each row that is drawn: its index, or its entry in ``labels``."""
    row_count = view.source.row_count
    if isinstance(labels, bool):
        return [*map(str, view.row_indices)] if labels else None
    if isinstance(labels, Mapping):
        for row in labels:
            if row not in range(row_count):
                raise ValueError(
                    f"labels has the key {row!r}, but the rows are 0 to {row_count - 1}"
                )
        return [escape_label(labels.get(row, "")) for row in view.row_indices.tolist()]
    if isinstance(labels, str) or not np.iterable(labels):
        raise TypeError(
            f"labels must be True, a string for each row, or a dictionary by row, not {labels!r}"
        )
    texts = list(labels)
    check_length("labels", len(texts), row_count)
    return [escape_label(texts[row]) for row in view.row_indices]


def _draw_hulls(view: PlotView, hulls: HullPlotData) -> Graphics:
    """Draw both convex hulls and their nearest points: each class's multiplier-weighted mean."""
    rows = view.source.row_indices
    data, sizes = view.source.get_rows(rows), view.functions.multiplier_sizes[rows]
    assert data.y is not None
    codes = view.source.rule.encode_targets(data.y, len(rows))
    X = np.asarray(to_dense(data.X))[:, view.axes.argmax(axis=1)]
    has_weight, graphics, nearest_points = hulls.row_weights[rows] > 0, Graphics(), []
    for code in (0, 1):
        nearest_points.append(np.average(X[codes == code], axis=0, weights=sizes[codes == code]))
        graphics += draw_convex_hull(X[(codes == code) & has_weight], code)
    label = "closest points of the reduced hulls" if hulls.is_reduced else "closest points"
    style = {"marker": "x", "markersize": 14, "color": get_colour(2), "zorder": 2.5}  # below rows
    return graphics + draw_curves([nearest_points], label, **style)


def _render_scene(
    scene: PlotScene, hulls: Graphics | None, legend: bool, options: dict[str, object]
) -> Picture:
    view, names, legend = scene.view, scene.view.names, validate_flag("legend", legend)
    if len(names) == 3:
        return plot_scene_3d(scene, legend, options)
    aspect: object = "automatic"
    if len(names) == 2:
        if view.pad_to_equal_scale(math.inf if hulls else 1 if view.scaling else 4):
            aspect = 1
        graphics, ranges = scene.draw_2d() + (hulls or Graphics()), view.ranges
    else:
        graphics, (bottom, top) = scene.draw_1d()
        names, ranges = [*names, scene.y_label], [*view.ranges, (float(bottom), float(top))]
    return add_frame(graphics, names, view.caption, legend, options, ranges, aspect_ratio=aspect)


def build_panel_grid(
    panels: list[Picture],
    headings: Sequence[str],
    figsize: Sequence[float] | None,
    title: str | None,
    has_test_scores: bool,
) -> GraphicsArray:
    """
    Return a grid of ``panels`` under their ``headings``.

    ``title`` defaults to the first panel's caption. If ``has_test_scores``, the first line of each
    caption holds that panel's scores and is appended to its heading.
    """
    if not all(isinstance(panel, Graphics) for panel in panels):
        raise ValueError("a grid of plots needs one or two features, not three")
    caption = panels[0]._extra_kwds.get("title", "")
    for panel, heading in zip(panels, headings, strict=True):
        if has_test_scores:
            scores = panel._extra_kwds["title"].partition("\n")[0].removeprefix("Test rows: ")
            heading = f"{heading}\n{scores}"
        panel._extra_kwds["title"] = heading
    if has_test_scores:
        caption = " ".join(["The test rows.", *caption.splitlines()[1:]])
    return PanelGrid(panels, figsize, caption if title is None else title)


class PanelGrid(GraphicsArray):
    """A grid of 2D plots with one caption and one legend, which keeps its figure size."""

    def __init__(
        self, panels: list[Graphics], figsize: Sequence[float] | None, caption: str
    ) -> None:
        columns = 2 if len(panels) == 4 else min(len(panels), 3)
        rows = math.ceil(len(panels) / columns)
        padded = panels + [Graphics()] * (rows * columns - len(panels))
        super().__init__([*itertools.batched(padded, columns, strict=True)])
        self._count, self._caption = len(panels), caption
        self._figsize = figsize or (_PANEL_INCHES * columns + 0.3, (_PANEL_INCHES + 0.3) * rows)
        for size in self._figsize if isinstance(self._figsize, Sequence) else [self._figsize]:
            validate_number("figsize", size, 0)

    def matplotlib(
        self,
        figure: Figure | None = None,
        figsize: Sequence[float] | None = None,
        **options: object,
    ) -> Figure:
        figure = super().matplotlib(figure, figsize or self._figsize, **options)
        entries: dict[str, object] = {}
        panels = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
        for axes in panels[self._count :]:
            axes.set_visible(False)
        for k, axes in enumerate(panels[: self._count]):
            axes.yaxis.label.set_visible(k % self.ncols() == 0)
            # Sage sets its font only after the first panel has its labels.
            axes.xaxis.label.set_math_fontfamily("cm")
            axes.yaxis.label.set_math_fontfamily("cm")
            axes.locator_params(nbins=4)
            if legend := axes.get_legend():
                entries |= dict(zip(*axes.get_legend_handles_labels()[::-1], strict=True))
                legend.remove()
        if entries:
            layout = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "frameon": False}
            figure.legend(entries.values(), entries, ncols=min(len(entries), 5), **layout)
        if self._caption:
            figure.suptitle(self._caption, fontsize=10)
        return figure
