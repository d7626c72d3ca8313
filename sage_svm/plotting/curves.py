"""Plots of the regularisation path, of piecewise solutions, of grid scores and of predictions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import sage.all as sage
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator
from sage.plot.graphics import Graphics
from sage.symbolic.expression import Expression

from sage_svm.formulations.targets import RegressionRule
from sage_svm.io.arrays import encode_labels
from sage_svm.io.dataset import Dataset
from sage_svm.io.scalars import validate_number
from sage_svm.plotting.primitives import (
    FOREGROUND,
    GREY,
    add_frame,
    draw_curve_labels,
    draw_curves,
    draw_end_labels,
    draw_points,
    escape_label,
    get_colour,
)
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.parametric_fields import is_finite_endpoint

_MAX_CURVES = 300
_MAX_LABELS = 16
_MAX_POINTS = 1500
_SAMPLE_COUNT = 600
_LINE_STYLES = ("-", "--", "-.", ":")


def get_weight_labels(feature_names: Sequence[str] | None, feature_count: int) -> list[str]:
    """Return a label for each weight, followed by the label of the bias."""
    if feature_names:
        return [*map(escape_label, feature_names), "$b$"]
    return [*(f"$w_{{{j + 1}}}$" for j in range(feature_count)), "$b$"]


def plot_path(
    endpoints: Array,
    line_getters: Sequence[Callable[[str], tuple[Array, Array]]],
    data: Dataset,
    quantity: str,
    marks: Sequence[float],
    options: dict[str, object],
) -> Graphics:
    """
    Plot the weights and the bias, or the multipliers divided by C, against C.

    Between ``endpoints`` k and k + 1, ``line_getters[k]`` gives a quantity's intercepts and slopes.
    """
    start, breakpoints, end = endpoints[0], endpoints[1:-1], endpoints[-1]
    finite_Cs = [*breakpoints, *marks] or [1.0]
    low = start or min(*finite_Cs, end) / 5
    high = end if np.isfinite(end) else max(*finite_Cs, low) * 5
    uniform_Cs, ticks = np.geomspace(low, high, 300), breakpoints[:: 1 + len(line_getters) // 400]
    Cs = np.unique(np.concatenate([uniform_Cs, ticks, marks]))
    piece_indices = np.searchsorted(breakpoints, Cs)
    quantities = ("weights", "bias") if quantity == "weights" else (quantity,)
    lines = {
        k: np.hstack([np.array(line_getters[k](name), float) for name in quantities])
        for k in set(piece_indices)
    }
    intercepts, slopes = np.stack([lines[k] for k in piece_indices], axis=1)
    values = intercepts + Cs[:, None] * slopes
    if quantity == "multipliers":
        values = values / Cs[:, None]

    graphics, drawn = _draw_path_curves(data, quantity, Cs, values, np.searchsorted(Cs, uniform_Cs))
    caption = "The ticks at the bottom are breakpoints."
    if len(drawn) < values.shape[1]:
        caption += f" {len(drawn)} of the {values.shape[1]:,} curves are drawn."
    pad = 0.08 * np.ptp(values) or 1.0
    bottom, top = values.min() - pad, values.max() + pad
    graphics += _draw_vertical_lines(ticks, bottom, bottom + pad / 2, color=GREY, thickness=0.6)
    for C in marks:
        graphics += _draw_vertical_lines([C], bottom, top, color=GREY, thickness=0.7, linestyle=":")
        points = [(C, value) for value in values[np.searchsorted(Cs, C), drawn]]
        graphics += sage.point2d(points, color=FOREGROUND, size=22, zorder=5)
    names = ["$C$", "value" if quantity == "weights" else r"$\alpha_i / C$"]
    ranges = (Cs[0], Cs[-1]), (bottom, top)
    return add_frame(graphics, names, caption, True, options, ranges, scale="semilogx")


def _draw_vertical_lines(
    xs: Iterable[float], bottom: float, top: float, label: str | None = None, **style: object
) -> Graphics:
    return draw_curves([[(x, bottom), (x, top)] for x in xs], label, **style)


def _draw_path_curves(
    data: Dataset, quantity: str, Cs: Array, values: Array, uniform_indices: Array
) -> tuple[Graphics, Array]:
    """Draw and label the columns of ``values``; of many weights, label the largest and b."""
    count = values.shape[1]
    curve_indices = np.unique(np.linspace(0, count - 1, min(count, _MAX_CURVES)).astype(int))
    labelled, legend_labels = curve_indices, dict.fromkeys(range(count))
    if quantity == "weights":
        names = get_weight_labels(data.feature_names, count - 1)
        colours = [*map(get_colour, range(count - 1)), FOREGROUND]
        styles = [_LINE_STYLES[j // 7 % 4] for j in range(count - 1)] + ["-"]
        largest = np.argsort(-np.abs(values[:, curve_indices[:-1]]).max(axis=0), kind="stable")
        labelled = np.sort([*curve_indices[largest[: _MAX_LABELS - 1]], count - 1])
    else:
        codes, is_few = encode_labels(data.y, len(data)).codes, count <= _MAX_LABELS
        names = [f"row {j}" for j in range(count)]
        colours = [*map(get_colour, range(count) if is_few else codes)]
        styles = [_LINE_STYLES[code] for code in codes]
        labelled = curve_indices if is_few else curve_indices[:0]
        for code in () if is_few else (0, 1):
            first = next((j for j in curve_indices if codes[j] == code), 0)
            legend_labels[first] = escape_label(np.asarray(data.y)[first])
    graphics, thickness = sage.Graphics(), 1.6 if count <= _MAX_LABELS else 0.8
    for j in curve_indices:
        style = {"color": colours[j], "linestyle": styles[j], "thickness": thickness}
        graphics += draw_curves([np.column_stack([Cs, values[:, j]])], legend_labels[j], **style)
    texts, label_colours = [names[j] for j in labelled], [colours[j] for j in labelled]
    if quantity == "weights":
        gap = 0.05 * np.ptp(values) or 0.1
        graphics += draw_end_labels(Cs[-1], values[-1, labelled], texts, label_colours, gap)
    elif len(labelled):  # multiplier curves coincide at their ends
        samples = values[np.ix_(uniform_indices, labelled)]
        graphics += draw_curve_labels(Cs[uniform_indices], samples, texts, label_colours)
    return graphics, curve_indices


def plot_piecewise_functions(
    functions: dict[str, Expression],
    symbol: Expression,
    endpoints: Sequence[Scalar],
    no_margin: sage.RealSet,
    quantity: str,
    options: dict[str, object],
) -> Graphics:
    """Plot labelled ``functions`` whose pieces have ``endpoints``, and shade ``no_margin``."""
    low, high = _get_x_range(endpoints, options)
    ts = np.linspace(low, high, _SAMPLE_COUNT)
    samples = [_sample_function(function, symbol, ts) for function in functions.values()]
    values = np.column_stack([column for column, _ in samples])
    finite_values = np.append(values[np.isfinite(values)], 0)
    bottom, top = np.quantile(finite_values, [0.12, 0.88])  # a pole must not flatten the rest
    extension = 1.5 * (top - bottom) or 1.0
    bottom = max(finite_values.min(), bottom - extension)
    top = min(finite_values.max(), top + extension)
    bottom, top = bottom - 0.06 * (top - bottom or 1), top + 0.1 * (top - bottom or 1)
    graphics, colours = Graphics(), [*map(get_colour, range(len(functions)))]
    clip_distance = 100 * (top - bottom)
    for (_, paths), colour in zip(samples, colours, strict=True):
        clipped = [
            p.clip([low, bottom - clip_distance], [high, top + clip_distance]) for p in paths
        ]
        graphics += draw_curves(clipped, None, color=colour)
        if isolated := [path[0].tolist() for path in paths if path[0, 0] == path[-1, 0]]:
            graphics += sage.point2d(isolated, color=colour, size=20)
    if len(functions) > 1:
        visible = np.where((values > bottom) & (values < top), values, np.nan)
        graphics += draw_curve_labels(ts, visible, [*functions], colours)
    breakpoints = [t for t in map(float, endpoints[1:-1]) if low <= t <= high]
    graphics += _draw_vertical_lines(
        breakpoints, bottom, top, "breakpoints", thickness=0.6, linestyle=":"
    )
    label: str | None = "no margin"
    for interval in no_margin:
        left, right = max(float(interval.lower()), low), min(float(interval.upper()), high)
        if left <= right:
            corners = [(left, bottom), (right, bottom), (right, top), (left, top)]
            style = {"color": GREY, "alpha": 0.18, "zorder": 0, "legend_color": FOREGROUND}
            graphics += sage.polygon2d(corners, legend_label=label, **style)
            label = None
    names = [f"${sage.latex(symbol)}$", quantity if len(functions) == 1 else "value"]
    ranges = (low, high), (bottom, top)
    return add_frame(graphics, names, "", True, options, ranges, aspect_ratio="automatic")


def _get_x_range(endpoints: Sequence[Scalar], options: dict[str, object]) -> tuple[float, float]:
    """Return the range of the x-axis. An unbounded domain is drawn beyond its last breakpoint."""
    finite_points = [float(t) for t in endpoints if is_finite_endpoint(t)] or [0.0]
    extension = max(1, (finite_points[-1] - finite_points[0]) / 3)
    low = finite_points[0] - (0 if is_finite_endpoint(endpoints[0]) else extension)
    high = finite_points[-1] + (0 if is_finite_endpoint(endpoints[-1]) else extension)
    low = float(validate_number("xmin", options.get("xmin", low)))
    high = float(validate_number("xmax", options.get("xmax", high)))
    if not low < high:
        raise ValueError(f"xmin={low:g} must be less than xmax={high:g}")
    return low, high


def _sample_function(
    function: Expression, symbol: Expression, ts: Array
) -> tuple[Array, list[Array]]:
    """Return the values of ``function`` at ``ts``, NaN where undefined, and a curve per piece."""
    values, paths = np.full(len(ts), np.nan), []
    for (interval,), formula in function.items():
        left, right = max(float(interval.lower()), ts[0]), min(float(interval.upper()), ts[-1])
        if left > right or formula.is_infinity():
            continue
        evaluate = sage.fast_callable(formula, vars=[symbol], domain=sage.RDF)
        inside, inset = (ts > left) & (ts < right), 1e-9 * (right - left)
        samples = np.array([left + inset, *ts[inside], right - inset])
        paths.append(np.column_stack([samples, [float(evaluate(t)) for t in samples]]))
        values[inside] = paths[-1][1:-1, 1]
    return values, paths


def plot_heat_map(
    axes: dict[str, list[str]],
    means: Array,
    is_skipped: Array,
    name: str,
    options: dict[str, object],
) -> Graphics:
    """Plot the scores ``means`` on the first two axes that vary, with the best cell outlined."""
    names = sorted(axes, key=lambda axis: len(axes[axis]) == 1)
    if names[0] == "kernel" and len(names) > 1:  # kernel names are long, so they go on the y-axis
        names[:2] = names[1::-1]

    def reduce_to_two_axes(cells: Array) -> Array:
        cells = cells.transpose([list(axes).index(axis) for axis in names])
        return cells.reshape(*(*cells.shape, 1)[:2], -1).max(axis=2)

    means = reduce_to_two_axes(np.nan_to_num(means, nan=-np.inf))
    is_skipped = reduce_to_two_axes(is_skipped)
    finite = means[np.isfinite(means)]
    graphics = sage.Graphics()
    for (i, j), value in np.ndenumerate(means):
        colour: object = "white"
        text, text_colour = "skipped" if is_skipped[i, j] else "failed", "black"
        if np.isfinite(value):
            brightness = ((value - finite.min()) / (np.ptp(finite) or 1)) ** 2
            colour = tuple(map(float, colormaps["viridis"](brightness)[:3]))
            text, text_colour = f"{value:.4g}", "white" if brightness < 0.6 else "black"
        cell = [(i - 0.5, j - 0.5), (i + 0.5, j - 0.5), (i + 0.5, j + 0.5), (i - 0.5, j + 0.5)]
        graphics += sage.polygon2d(cell, color=colour, zorder=0)
        graphics += sage.text(text, (i, j), color=text_colour, fontsize=9 if len(means) < 9 else 6)
        if (i, j) == np.unravel_index(means.argmax(), means.shape):
            graphics += draw_curves([[*cell, cell[0]]], None, color=get_colour(1), thickness=3)
    tick_labels = [*([*map(escape_label, axes[axis])] for axis in names), [""]][:2]
    others = [axis for axis in names[2:] if len(axes[axis]) > 1]
    caption = escape_label(name) + (f", at the best {' and '.join(others)}" if others else "")
    ticks = [list(range(len(labels))) for labels in tick_labels]
    layout = {"aspect_ratio": "automatic", "ticks": ticks, "tick_formatter": tick_labels}
    return add_frame(graphics, [*names, ""][:2], caption, False, options, (), **layout)


def plot_predicted_against_actual(
    predicted: Array, actual: Array, dataset_name: str, options: dict[str, object]
) -> Graphics:
    """Plot ``predicted`` against ``actual`` targets, on axes of equal scale."""
    score = RegressionRule().score(predicted, actual)
    error = np.sqrt(np.mean(np.square((predicted - actual).astype(float))))
    caption = f"{dataset_name} rows: $R^2$ = {score:.3f}, RMSE = {error:.4g}"
    points = np.column_stack([actual, predicted])
    pad = 0.05 * np.ptp(points) or 1.0
    low, high = points.min() - pad, points.max() + pad
    if len(points) > _MAX_POINTS:
        caption += f"\nA random {_MAX_POINTS:,} of the {len(points):,} are drawn."
        points = np.random.RandomState(0).permutation(points)[:_MAX_POINTS]
    graphics = draw_points(points, np.zeros(len(points), int), [None])
    graphics += draw_curves([[(low, low), (high, high)]], None, thickness=1, zorder=5)
    names, ranges = ["actual", "predicted"], [(low, high)] * 2
    ticks = [MaxNLocator(4), MaxNLocator(4)]
    return add_frame(graphics, names, caption, False, options, ranges, aspect_ratio=1, ticks=ticks)
