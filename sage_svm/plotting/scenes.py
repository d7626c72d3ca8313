"""What is drawn for each task: along one feature, in a plane and in 3D space."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import sage.all as sage
from sage.plot.graphics import Graphics
from sage.plot.plot3d.base import Graphics3d

from sage_svm.formulations.targets import VotingRule
from sage_svm.plotting.primitives import (
    GREY,
    compute_contours,
    compute_slack_segments,
    draw_curves,
    draw_filled_contours,
    draw_isosurface,
    draw_points,
    draw_row_labels,
    draw_shaded_points,
    draw_slack,
    draw_support_rings,
    escape_label,
    get_colour,
    get_tint,
)
from sage_svm.plotting.view import PlotView, Task
from sage_svm.utils.typing import Array


@dataclass
class PlotScene:
    """
    The rows by class, and one decision function with its boundary and any margins.

    ``row_labels`` has a text for each row that is drawn. ``slack`` and ``multipliers`` are the
    options of ``Model.plot``.
    """

    view: PlotView
    row_labels: Sequence[str] | None
    slack: bool = False
    multipliers: bool = False

    y_label = "$f(x)$"
    _region_colours: ClassVar[Sequence[object]] = (get_tint(0), get_tint(1))

    def __post_init__(self) -> None:
        self.rule, functions = self.view.source.rule, self.view.source.functions
        self.codes, self.class_names = self._get_classes()
        self.margin_levels = functions.margin_levels if functions else ()

    def _get_classes(self) -> tuple[Array, list[str]]:
        """Return the class of each row that is drawn, and the classes' names."""
        y = self.view.data.y
        if y is None or not isinstance(self.rule, VotingRule):
            return np.zeros(len(self.view.points), int), ["row"]
        names = (c if isinstance(c, str) else f"class {c}" for c in self.rule.classes.tolist())
        return self.rule.encode_targets(y, len(y)), [*map(escape_label, names)]

    def draw_rows(self, points: Array) -> Graphics:
        """Draw the rows with their labels, and ring the support vectors."""
        graphics = draw_points(points, self.codes, self.class_names)
        graphics += draw_support_rings(
            points, self.codes, self.view.multiplier_sizes, self.multipliers
        )
        return graphics + draw_row_labels(points, self.row_labels)

    def draw_regions(self, ticks: list[Array], values: Array) -> Graphics:
        """Shade the regions, and draw the boundary and the margins."""
        f = values[..., 0]
        bound = float(np.abs(f).max()) + 1
        graphics = draw_filled_contours(ticks, f, [-bound, 0, bound], self._region_colours)
        graphics += draw_curves(compute_contours(ticks, f, 0), "boundary")
        margins = [c for level in self.margin_levels for c in compute_contours(ticks, f, level)]
        return graphics + draw_curves(margins, "margins", thickness=1, linestyle="--")

    def get_margin_violations(self) -> list[tuple[float, Array]]:
        """Return each margin's level, with a mask of the rows that violate it."""
        if not self.margin_levels:
            raise ValueError(
                "slack=True needs a margin that all rows share, and this formulation has none"
            )
        values, is_support = self.view.evaluate_rows(), self.view.multiplier_sizes > 0
        tolerance = 1e-4 * (self.margin_levels[1] - self.margin_levels[0]) / 2
        return [
            (level, is_support & (self.codes == code) & (side * (level - values) > tolerance))
            for code, (side, level) in enumerate(zip((-1, 1), self.margin_levels, strict=True))
        ]

    def draw_1d(self) -> tuple[Graphics, Array]:
        """Draw one feature on the x-axis. Return the graphics and the range of the y-axis."""
        (x,), values = self.view.evaluate_grid(400)
        is_multiclass = self.view.functions.task == "multiclass"
        y_values = self.codes.astype(float) if is_multiclass else self.view.evaluate_rows()
        points = np.column_stack([self.view.points[:, 0], y_values])
        low = min(y_values.min(), 0, *self.margin_levels)
        high = max(y_values.max(), 0, *self.margin_levels)
        pad = 0.15 * (high - low) or 1.0
        y_range = np.array([low - pad, high + pad])
        graphics = self.draw_rows(points)
        graphics += self.draw_regions([x, y_range], np.stack([values] * 2, axis=1))
        if not is_multiclass:
            curve = np.column_stack([x, values[:, 0]])
            graphics += draw_curves([curve], "decision function", color=get_colour(2))
        if self.slack:
            violations = self.get_margin_violations()
            segments = [[(t, f), (t, level)] for level, rows in violations for t, f in points[rows]]
            graphics += draw_slack(segments)
        return graphics, y_range

    def _evaluate_plane(self) -> tuple[list[Array], Array]:
        view, functions = self.view, self.rule.function_count
        # Votes cannot be interpolated, so multiclass regions need a finer grid.
        size = 150 if functions == 1 else 300
        per_point = functions + (0 if view.is_linear else 8 * view.feature_count)
        return view.evaluate_grid(min(size, max(60, int((4e7 / per_point) ** 0.5))))

    def draw_2d(self) -> Graphics:
        """Draw two features."""
        (ticks, values), points = self._evaluate_plane(), self.view.points
        graphics = self.draw_rows(points) + self.draw_regions(ticks, values)
        if not self.slack:
            return graphics
        segments = []
        for level, rows in self.get_margin_violations():
            contours = compute_contours(ticks, values[..., 0], level)
            segments += compute_slack_segments(points[rows], contours)
        return graphics + draw_slack(segments)

    def draw_surfaces(self, values: Array) -> tuple[list[Graphics3d], str]:
        """Return the level surfaces of the 3D grid ``values``, and their text for the legend."""
        ranges, f = self.view.ranges, values[..., 0]
        margins = [
            draw_isosurface(ranges, f, level, get_colour(code), 0.15)
            for code, level in enumerate(self.margin_levels)
        ]
        description = "grey surface: boundary" + ("; tinted surfaces: margins" if margins else "")
        return [draw_isosurface(ranges, f, 0, GREY, 0.55), *margins], description


class MulticlassScene(PlotScene):
    """The decision regions of more than two classes."""

    y_label = "class number"

    def _iter_region_indicators(self, values: Array) -> Iterator[tuple[int, Array]]:
        """Yield each predicted class, with a smoothed grid that is positive on its region."""
        from scipy.ndimage import gaussian_filter

        outcomes = self.rule.compute_outcomes(values.reshape(-1, values.shape[-1]))
        for code in np.unique(outcomes):
            signs = np.where(outcomes == code, 1.0, -1.0).reshape(values.shape[:-1])
            yield code, gaussian_filter(signs, 1.2, mode="nearest")

    def draw_regions(self, ticks: list[Array], values: Array) -> Graphics:
        graphics, borders = Graphics(), []
        for code, indicator in self._iter_region_indicators(values):
            levels = [0, np.abs(indicator).max() + 1]
            graphics += draw_filled_contours(ticks, indicator, levels, [get_tint(code)])
            borders += compute_contours(ticks, indicator, 0)
        return graphics + draw_curves(borders, "boundary", thickness=1)

    def get_margin_violations(self) -> list[tuple[float, Array]]:
        raise ValueError("slack=True needs two classes; plot one of model.pairs()")

    def draw_surfaces(self, values: Array) -> tuple[list[Graphics3d], str]:
        indicators = self._iter_region_indicators(values)
        surfaces = [draw_isosurface(self.view.ranges, grid, 0, GREY, 0.2) for _, grid in indicators]
        return surfaces, "grey surfaces: boundaries"


class NoveltyScene(PlotScene):
    """The inliers and the novel rows of a one-class model."""

    _region_colours = ("white", get_tint(0))

    def _get_classes(self) -> tuple[Array, list[str]]:
        is_inlier = self.view.functions.predict_outcomes(self.view.unscaled) > 0
        return np.where(is_inlier, 0, 1), ["inside", "novel"]

    def get_margin_violations(self) -> list[tuple[float, Array]]:
        return [(0.0, self.codes == 1)]


class RegressionScene(PlotScene):
    """A regression function, with its tube if it has one."""

    y_label = "$y$"

    def draw_1d(self) -> tuple[Graphics, Array]:
        view, (below, above) = self.view, self.margin_levels or (0, 0)
        (x,), values = view.evaluate_grid(400)
        f, y = values[:, 0], np.asarray(view.data.y, float)
        graphics = self.draw_rows(np.column_stack([view.points[:, 0], y]))
        graphics += draw_curves([np.column_stack([x, f])], "prediction")
        if below < above:
            edges = [np.column_stack([x, f + level]) for level in (below, above)]
            tube = [*edges[0].tolist(), *edges[1][::-1].tolist()]
            graphics += sage.polygon2d(tube, color=get_tint(0), zorder=0)
            graphics += draw_curves(edges, "tube", thickness=1, linestyle="--")
        if self.slack:
            predicted = view.evaluate_functions(view.points)[:, 0]
            nearest = np.clip(y, predicted + below, predicted + above)
            ends, tolerance = zip(view.points[:, 0], y, nearest, strict=True), 1e-5 * np.ptp(y)
            graphics += draw_slack([(t, a), (t, b)] for t, a, b in ends if abs(a - b) > tolerance)
        low, high = graphics.ymin(), graphics.ymax()
        return graphics, np.array([low - 0.06 * (high - low), high + 0.06 * (high - low)])

    def draw_2d(self) -> Graphics:
        if self.slack:
            raise ValueError("for regression, slack=True needs one feature; pass features=[0]")
        ticks, values = self._evaluate_plane()
        bands = draw_filled_contours(ticks, values[..., 0], 12, "YlOrBr", colorbar="prediction")
        return self.draw_rows(self.view.points) + bands

    def draw_surfaces(self, values: Array) -> tuple[list[Graphics3d], str]:
        ranges, levels = self.view.ranges, np.quantile(values, [0.25, 0.5, 0.75])
        surfaces = [draw_isosurface(ranges, values[..., 0], level, GREY, 0.3) for level in levels]
        return surfaces, "surfaces: prediction = " + ", ".join(f"{level:.3g}" for level in levels)


class DataScene(PlotScene):
    """The rows, without a decision function."""

    @property
    def _targets(self) -> Array | None:
        return None if self.rule.has_labels else np.asarray(self.view.data.y, float)

    def draw_1d(self) -> tuple[Graphics, Array]:
        targets = self._targets
        self.y_label = "" if targets is None else "$y$"
        y_values = np.zeros(len(self.codes)) if targets is None else targets
        pad = 0.12 * np.ptp(y_values) or 1.0
        graphics = self.draw_rows(np.column_stack([self.view.points[:, 0], y_values]))
        return graphics, np.array([y_values.min() - pad, y_values.max() + pad])

    def draw_2d(self) -> Graphics:
        points, targets = self.view.points, self._targets
        if targets is None:
            return self.draw_rows(points)
        return draw_shaded_points(points, targets) + draw_row_labels(points, self.row_labels)


SCENE_CLASSES: dict[Task, type[PlotScene]] = {
    "binary": PlotScene,
    "multiclass": MulticlassScene,
    "novelty": NoveltyScene,
    "regression": RegressionScene,
}
