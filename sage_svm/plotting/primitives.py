"""The style of all plots, and their graphics primitives: contours, curves, markers and labels."""

from __future__ import annotations

import difflib
import itertools
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import sage.all as sage
from contourpy import contour_generator
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator
from sage.plot.contour_plot import ContourPlot
from sage.plot.graphics import Graphics
from sage.plot.plot3d.base import Graphics3d
from sage.plot.point import Point
from sage.plot.primitive import GraphicPrimitive

from sage_svm.io.scalars import validate_number
from sage_svm.utils.typing import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999999")
_MARKERS = ("o", "^", "s", "D", "v", "P", "X", "*")  # with the colours, they distinguish 56 classes
FOREGROUND, GREY = "#222222", "#666666"
MAX_LEGEND_CLASSES = 12
_PLOT_OPTIONS = (
    "features",
    "slack",
    "multipliers",
    "hulls",
    "labels",
    "legend",
    "max_points",
    "marks",
)
_FILE_OPTIONS = ("dpi", "transparent", "fig_tight")
_LABEL_BACKGROUND = {"facecolor": "white", "alpha": 0.6, "linewidth": 0, "pad": 0.6}
_MAX_COUNTED_POINTS = 60  # with more points, coincident ones are not labelled with their count


def get_colour(class_index: int) -> str:
    """Return the colour of a class."""
    return _COLOURS[class_index % len(_COLOURS)]


def get_tint(class_index: int) -> tuple[float, ...]:
    """Return the pale colour of a class's region."""
    return tuple(1 - 0.14 * (1 - channel) for channel in to_rgb(get_colour(class_index)))


def escape_label(text: object) -> str:
    """Escape ``text`` so that Matplotlib neither parses it as mathematics nor omits it."""
    plain = " ".join(str(text).split()).replace("$", r"\$")
    if len(plain) > 60:
        plain = plain[:57] + "..."
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    return " " + plain if plain.startswith("_") else plain


def check_option_names(options: Iterable[str], valid_names: Collection[str]) -> None:
    """Raise ``TypeError`` for an option not in ``valid_names``; Sage would only fail on display."""
    for name in options:
        if name not in valid_names:
            matches = difflib.get_close_matches(name, [*valid_names, *_PLOT_OPTIONS], 1)
            hint = f"; did you mean {matches[0]}?" if matches and matches[0] != name else ""
            raise TypeError(f"this plot has no option {name}{hint}")


def _check_option_values(graphics: Graphics, options: Mapping[str, object]) -> None:
    """Render ``graphics`` once, so that an invalid value in ``options`` fails at the call."""
    settings = graphics.SHOW_OPTIONS | graphics._extra_kwds
    validate_number("dpi", settings["dpi"], 0)
    try:
        graphics.matplotlib(**{k: v for k, v in settings.items() if k not in _FILE_OPTIONS})
    except (TypeError, ValueError, KeyError, AttributeError, IndexError) as error:
        arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
        raise ValueError(f"the plot cannot be drawn with {arguments}: {error}") from None


def add_frame(
    graphics: Graphics,
    names: Iterable[str],
    caption: str,
    legend: bool,
    options: Mapping[str, object],
    ranges: Sequence[Sequence[float]],
    **defaults: object,
) -> Graphics:
    """Add the frame, axis ``names``, any ``ranges``, caption and legend. ``options`` override."""
    check_option_names(options, graphics.SHOW_OPTIONS)
    settings = {
        "frame": True,
        "axes": False,
        "axes_labels": list(names),
        "axes_labels_size": 1.1,
        "axes_pad": 0,
    }
    settings |= zip(("xmin", "xmax", "ymin", "ymax"), itertools.chain(*ranges), strict=False)
    if caption:
        settings["title"] = "\n".join(textwrap.fill(line, 72) for line in caption.splitlines())
    legend = legend and any(primitive.options().get("legend_label") for primitive in graphics)
    graphics._set_extra_kwds({**settings, "show_legend": legend, **defaults, **options})
    graphics.set_legend_options(
        loc=(1.03, 0.0),
        font_size="small",
        font_weight="normal",
        back_color="white",
        handlelength=1.8,
        labelspacing=0.8,
        markerscale=0.9,
        numpoints=1,
        scatterpoints=1,
        shadow=False,
        borderpad=0.5,
    )
    if options:
        _check_option_values(graphics, options)
    return graphics


class _FilledContours(ContourPlot):
    """Sage's contour plot, without the lines that it draws between the bands."""

    def _render_on_subplot(self, subplot: Axes) -> None:
        options = self.options()
        palette = {"cmap" if isinstance(options["cmap"], str) else "colors": options["cmap"]}
        extent = (*self.xrange, *self.yrange)
        bands = subplot.contourf(
            self.xy_data_array, options["contours"], extent=extent, zorder=0, **palette
        )
        if options["colorbar"]:
            layout = {"location": "bottom", "shrink": 0.7, "pad": 0.2, "ticks": MaxNLocator(3)}
            subplot.figure.colorbar(bands, ax=subplot, label=options["colorbar"], **layout)


def draw_filled_contours(
    ticks: list[Array],
    values: Array,
    levels: ArrayLike,
    colours: str | Sequence[object],
    colorbar: str = "",
) -> Graphics:
    """Fill the bands between the ``levels`` of the grid ``values``; ``colorbar`` labels a scale."""
    ranges = [(float(axis[0]), float(axis[-1])) for axis in ticks]
    options = {"fill": True, "labels": False, "zorder": 0}
    settings = {**options, "contours": levels, "cmap": colours, "colorbar": colorbar or False}
    return _to_graphics(_FilledContours(values.T, *ranges, settings))


def compute_contours(ticks: list[Array], values: Array, level: float) -> list[Array]:
    """Return the contour lines of the grid ``values`` at ``level``."""
    return list(contour_generator(*ticks, values.T, line_type="Separate").lines(level))


def draw_curves(paths: Iterable[ArrayLike], label: str | None, **style: object) -> Graphics:
    """Draw ``paths`` with one legend entry."""
    style = {"color": FOREGROUND, "thickness": 1.6, "zorder": 2, **style}
    graphics = Graphics()
    for k, path in enumerate(paths):
        graphics += sage.line(np.asarray(path).tolist(), legend_label=None if k else label, **style)
    return graphics


def compute_slack_segments(points: Array, contours: list[Array]) -> list[Array]:
    """Return the segment from each of ``points`` to the nearest point of ``contours``."""
    if not contours or not len(points):
        return []
    starts = np.concatenate([curve[:-1] for curve in contours])
    steps = np.concatenate([np.diff(curve, axis=0) for curve in contours])
    lengths = np.maximum((steps**2).sum(axis=1), 1e-300)
    segments = []
    for point in points:
        fractions = np.clip(((point - starts) * steps).sum(axis=1) / lengths, 0, 1)
        projections = starts + steps * fractions[:, None]
        nearest = projections[((projections - point) ** 2).sum(axis=1).argmin()]
        segments.append(np.array([point, nearest]))
    return segments


def draw_slack(segments: Iterable[ArrayLike]) -> Graphics:
    """Draw slack segments."""
    return draw_curves(segments, "slack", color=GREY, thickness=1.3)


def draw_convex_hull(points: Array, class_index: int) -> Graphics:
    """Draw the convex hull of one class."""
    from scipy.spatial import ConvexHull

    corners = points[ConvexHull(points, qhull_options="QJ").vertices] if len(points) > 3 else points
    style = {"color": get_colour(class_index), "zorder": 1}
    outline = sage.line([*corners.tolist(), corners[0].tolist()], thickness=1, **style)
    return outline + sage.polygon2d(corners.tolist(), alpha=0.15, aspect_ratio="automatic", **style)


def draw_isosurface(
    ranges: list[tuple[float, float]], values: Array, level: float, colour: str, opacity: float
) -> Graphics3d:
    """Draw the surface on which the cubic grid ``values`` equals ``level``."""
    if not values.min() < level < values.max():
        return Graphics3d()

    last = len(values) - 1

    def get_grid_value(x: float, y: float, z: float) -> float:
        fractions = ((t - a) / (b - a) for t, (a, b) in zip((x, y, z), ranges, strict=True))
        return float(values[tuple(min(max(round(f * last), 0), last) for f in fractions)] - level)

    style = {"smooth": False, "color": colour, "opacity": opacity}
    return sage.implicit_plot3d(get_grid_value, *ranges, plot_points=len(values), **style)


def _get_marker_area(point_count: int) -> float:
    """Return the marker area for a plot of ``point_count`` points."""
    return float(np.interp(point_count, [40, 200, 600, 1500], [30, 14, 9, 6]))


class _MarkerSet(Point):
    """
    Points with individual ``areas``. The legend's marker has ``legend_area``.

    Points that are coloured by the values in the style ``c`` get a colour bar.
    """

    def __init__(
        self, points: Array, areas: Array, legend_area: float, label: str | None, **style: object
    ) -> None:
        super().__init__(*points.T.tolist(), {"legend_label": label})
        self.areas, self._legend_area, self._style = areas, legend_area, style

    def _render_on_subplot(self, subplot: Axes) -> None:
        markers = subplot.scatter(self.xdata, self.ydata, self.areas, **self._style)
        if "c" in self._style:
            subplot.figure.colorbar(markers, ax=subplot, label="$y$", shrink=0.8)
        if label := self.options()["legend_label"]:
            subplot.scatter([], [], self._legend_area, label=label, **self._style)


class _LabelSet(Point):
    """Texts at a fixed distance from their points, in typographic points."""

    def __init__(
        self, points: Array, texts: Sequence[str], offset: tuple[float, float], **style: object
    ) -> None:
        super().__init__(*points.T.tolist(), {})
        self.texts, self._offset, self._style = texts, offset, style

    def _render_on_subplot(self, subplot: Axes) -> None:
        style = {"fontsize": 9, "zorder": 3.5, "annotation_clip": False, **self._style}
        for text, *point in zip(self.texts, self.xdata, self.ydata, strict=True):
            subplot.annotate(text, point, self._offset, textcoords="offset points", **style)


def _to_graphics(*primitives: GraphicPrimitive) -> Graphics:
    graphics = Graphics()
    for primitive in primitives:
        graphics.add_primitive(primitive)
    return graphics


def _group_coincident_points(points: Array) -> Array:
    """Return a group index for each point; points in one cell of a 400-step grid share it."""
    cells = np.round((points - points.min(axis=0)) / (np.ptp(points, axis=0) + 1e-300) * 400)
    return np.unique(cells, axis=0, return_inverse=True)[1].ravel()


def _compute_marker_areas(points: Array, codes: Array) -> Array:
    """Return marker areas, enlarged by the number of other classes drawn over each point."""
    groups, classes = _group_coincident_points(points).tolist(), defaultdict(set)
    for group, code in zip(groups, codes.tolist(), strict=True):
        classes[group].add(code)
    above = [sum(k > code for k in classes[p]) for p, code in zip(groups, codes, strict=True)]
    return _get_marker_area(len(points)) * (1 + 0.8 * np.array(above)) ** 2


def draw_points(points: Array, codes: Array, names: Sequence[str | None]) -> Graphics:
    """Draw ``points`` with the colour and marker of their class ``codes``."""
    areas, marker_sets = _compute_marker_areas(points, codes), []
    for code, name in enumerate(names):
        if (mask := codes == code).any():
            label = name if len(names) <= MAX_LEGEND_CLASSES else None
            marker = _MARKERS[code % len(_MARKERS)]
            style = {"color": get_colour(code), "marker": marker, "linewidths": 0, "zorder": 4}
            marker_sets.append(
                _MarkerSet(points[mask], areas[mask], _get_marker_area(0), label, **style)
            )
    return _to_graphics(*marker_sets)


def draw_shaded_points(points: Array, values: Array) -> Graphics:
    """Draw ``points`` coloured by their target ``values``."""
    areas = np.array([1.5 * _get_marker_area(len(points))])
    return _to_graphics(_MarkerSet(points, areas, 0, None, c=values, linewidths=0))


def draw_support_rings(
    points: Array, codes: Array, multipliers: Array, scale_by_multiplier: bool
) -> Graphics:
    """Draw a ring around each support vector; its area optionally grows with the multiplier."""
    support = np.flatnonzero(multipliers)
    if not len(support):
        return Graphics()
    groups, largest = _group_coincident_points(points), np.zeros(len(points))
    np.maximum.at(largest, groups, _compute_marker_areas(points, codes))
    areas = largest[groups[support]] + 2.6 * _get_marker_area(len(points))
    legend_area = 3.6 * _get_marker_area(len(points))
    line_width = float(np.interp(len(support), [20, 100, 500], [0.9, 0.45, 0.3]))
    style = {"facecolors": "none", "edgecolors": FOREGROUND, "linewidths": line_width, "zorder": 3}
    points, multipliers = points[support], multipliers[support]
    format_label = r"support vector, $\alpha$ = {:.3g}".format
    if not scale_by_multiplier or np.ptp(multipliers) <= 1e-6 * multipliers.max():
        label = format_label(multipliers[0]) if scale_by_multiplier else "support vector"
        return _to_graphics(_MarkerSet(points, areas, legend_area, label, **style))
    growth = (1 + 1.3 * (multipliers - multipliers.min()) / np.ptp(multipliers)) ** 2
    min_label, max_label = format_label(multipliers.min()), format_label(multipliers.max())
    return _to_graphics(
        _MarkerSet(points, areas * growth, legend_area, min_label, **style),
        _MarkerSet(points[:1], np.zeros(1), legend_area * growth.max(), max_label, **style),
    )


def draw_row_labels(points: Array, texts: Sequence[str] | None) -> Graphics:
    """Label ``points`` with ``texts``, or if that is ``None``, coincident ones with their count."""
    groups = defaultdict(list)
    for index, group in enumerate(_group_coincident_points(points).tolist()):
        groups[group].append(index)
    labels = {}
    for indices in groups.values():
        if texts is None and len(indices) > 1 and len(points) <= _MAX_COUNTED_POINTS:
            labels[indices[0]] = f"{len(indices)} rows"
        elif texts and (text := ", ".join(texts[k] for k in indices if texts[k])):
            labels[indices[0]] = text
    if not labels:
        return Graphics()
    style = {"color": FOREGROUND, "bbox": _LABEL_BACKGROUND}
    return _to_graphics(_LabelSet(points[[*labels]], [*labels.values()], (6, 5), **style))


def draw_curve_labels(
    xs: Array, curves: Array, texts: Sequence[str], colours: Sequence[str]
) -> Graphics:
    """Label each column of ``curves`` where it is farthest from other curves and earlier labels."""
    is_finite = np.isfinite(curves)
    heights = curves / (np.ptp(curves[is_finite]) or 1)
    positions, labels = np.linspace(0, 1, len(xs)), []
    label_positions: list[tuple[float, float]] = []
    for j, colour in enumerate(colours):
        gaps = np.nan_to_num(np.abs(heights - heights[:, j, None]), nan=1)
        coincident = np.flatnonzero(((gaps < 1e-9) | ~is_finite[:, j, None]).all(axis=0))
        if len(coincident) == 0 or coincident[0] < j or not is_finite[:, j].any():
            continue
        separation = np.delete(gaps, coincident, axis=1).min(axis=1, initial=0.15)
        slopes = np.nan_to_num(np.gradient(heights[:, j], positions), nan=99)
        separation = separation / (1 + np.abs(slopes))
        for x, y in label_positions:
            separation = np.minimum(separation, np.hypot((positions - x) / 4, heights[:, j] - y))
        is_inside = is_finite[:, j] & (np.abs(positions - 0.5) < 0.36)
        k = int(np.argmax(np.where(is_inside, separation - 0.01 * np.abs(positions - 0.7), -1)))
        label_positions.append((positions[k], heights[k, j]))
        text = ", ".join(texts[other] for other in coincident.tolist())
        alignment = "center" if abs(slopes[k]) < 0.1 else "right" if slopes[k] > 0 else "left"
        point = np.array([[xs[k], curves[k, j]]])
        labels.append(_LabelSet(point, [text], (0, 3), color=colour, ha=alignment, zorder=6))
    return _to_graphics(*labels)


def draw_end_labels(
    x: float, ends: Array, texts: Sequence[str], colours: Sequence[str], min_gap: float
) -> Graphics:
    """Label curves to the right of their ``ends``, at least ``min_gap`` apart."""
    from sklearn.isotonic import isotonic_regression

    order, steps = np.argsort(ends), min_gap * np.arange(len(ends))
    heights = isotonic_regression(ends[order] - steps) + steps
    labels = (
        _LabelSet(np.array([[x, height]]), [texts[j]], (5, 0), color=colours[j], va="center")
        for j, height in zip(order, heights, strict=True)
    )
    return _to_graphics(*labels)
