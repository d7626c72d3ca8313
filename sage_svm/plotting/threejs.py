"""The three.js plot of a scene with three features."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sage.all as sage
from matplotlib.ticker import MaxNLocator
from sage.features.threejs import Threejs
from sage.plot.plot3d.base import SHOW_DEFAULTS, Graphics3d, Graphics3dGroup
from sage.repl.rich_output.output_catalog import OutputSceneThreejs
from scipy.spatial.transform import Rotation

from sage_svm.plotting.primitives import (
    FOREGROUND,
    GREY,
    MAX_LEGEND_CLASSES,
    check_option_names,
    get_colour,
)
from sage_svm.plotting.scenes import PlotScene
from sage_svm.utils.typing import Array

_GRID_SIZE = 30
_OPTIONS = (
    *SHOW_DEFAULTS,
    *("title", "online", "viewpoint", "projection", "theme", "page_title"),
    "axes_labels",
)
_LEGEND_STYLE = (
    "position:absolute;top:6px;left:6px;max-width:22%;color:#222;"
    "font:12px/1.4 sans-serif;text-shadow:0 0 3px #fff;pointer-events:none"
)


def _to_plain_text(text: str) -> str:
    """Convert a Matplotlib label to plain text."""
    return re.sub(r"^\$x_{(\d+)}\$$", r"x\1", text).replace(r"\$", "$")


def _escape_for_viewer(text: str) -> str:
    """Replace angle brackets, because the viewer inserts labels into a script unescaped."""
    return (
        _to_plain_text(text)
        .replace("<", "\N{SINGLE LEFT-POINTING ANGLE QUOTATION MARK}")
        .replace(">", "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}")
        .replace("SAGE_", "SAGE\N{ZERO WIDTH SPACE}_")  # the prefix of its template's placeholders
    )


class LegendGraphics3d(Graphics3dGroup):
    """A 3D group whose page has ``legend_html`` in a corner and embeds a copy of three.js."""

    legend_html = ""

    def __add__(self, other: Graphics3d) -> LegendGraphics3d:
        total = LegendGraphics3d([Graphics3dGroup(self.all) + other])
        total.aspect_ratio(self.aspect_ratio())
        total.legend_html, total._extra_kwds = self.legend_html, dict(self._extra_kwds)
        return total

    def _rich_repr_threejs(self, **options: object) -> OutputSceneThreejs:
        return OutputSceneThreejs(self._render_html_(**options))

    def _render_html_(self, **options: object) -> str:
        """Return the page. Sage versions save through either this or ``_rich_repr_threejs``."""
        plain = Graphics3dGroup(self.all)
        plain.aspect_ratio(self.aspect_ratio())
        options = self._extra_kwds | options
        page = plain._rich_repr_threejs(**options | {"online": True}).html.get_str()
        if not options.get("online"):
            script = f"<script>{Path(Threejs().absolute_filename()).read_text()}</script>"
            page = re.sub(r'<script src="[^"]*"></script>', lambda _: script, page, count=1)
        before, end, after = page.rpartition("</body>")
        return str(before + self.legend_html + end + after)


def _choose_camera(values: Array | None) -> Rotation:
    """
    Return the rotation that maps the vertical to the camera direction.

    The direction is almost tangent to the level surfaces of ``values``, so that the rows on both
    sides are visible. Their typical normal is the principal direction of the gradients.
    """
    normal = np.zeros(3)
    if values is not None and np.ptp(values) > 0:
        gradients = np.reshape(np.gradient(values, axis=(0, 1, 2)), (3, -1))
        normal = np.linalg.eigh(gradients @ gradients.T)[1][:, -1]

    def get_rotation(angles: tuple[int, int]) -> Rotation:
        azimuth, elevation = angles
        return Rotation.from_euler("yz", [90 - elevation, azimuth], degrees=True)

    def compute_cost(angles: tuple[int, int]) -> float:
        slant = abs(get_rotation(angles).apply([0, 0, 1]) @ normal)
        return float(abs(slant - 0.22) + abs(angles[0] - 36) / 2000 + abs(angles[1] - 16) / 300)

    azimuths = [a for a in range(-140, 220, 5) if 15 <= a % 90 <= 75]  # or an axis is seen end on
    return get_rotation(min(itertools.product(azimuths, range(12, 40, 4)), key=compute_cost))


def _draw_frame(
    ranges: list[tuple[float, float]], names: Sequence[str], camera: Array
) -> list[Graphics3d]:
    """Draw a frame, with its ticks and names on the edges that face the camera."""
    low, high = np.transpose(ranges)

    def to_point(fractions: Array) -> list[float]:
        return list(low + fractions * (high - low))

    corners = np.array([*itertools.product((0, 1), repeat=3)])
    edges = [(a, b) for a, b in itertools.combinations(corners, 2) if np.abs(a - b).sum() == 1]
    primitives = [sage.line3d([*map(to_point, edge)], color=GREY) for edge in edges]
    sx, sy = np.sign(camera[:2])
    outwards = np.array([(0, sy, -1), (sx, 0, -1), (-sy, sx, 0)])  # from the centre to each edge
    for k, out in enumerate(outwards):
        ticks = MaxNLocator(4).tick_values(low[k], high[k])
        for tick, fraction in zip(ticks, (ticks - low[k]) / (high[k] - low[k]), strict=True):
            if 0.06 < fraction < 0.94:
                position = to_point(np.where(out, 0.5 + 0.55 * out, fraction))
                primitives.append(sage.text3d(f"{tick:.10g}", position, color=GREY, fontsize=16))
        name, position = _escape_for_viewer(names[k]), to_point(0.5 + 0.68 * out)
        primitives.append(sage.text3d(name, position, fontsize=20, color=FOREGROUND))
    return primitives


def _draw_rows(scene: PlotScene) -> list[Graphics3d]:
    """Draw the rows, with the support vectors larger."""
    view, sizes = scene.view, scene.view.multiplier_sizes
    weights = np.round(3 * sizes / sizes.max(initial=1e-300)) if scene.multipliers else 0
    scale = 1 if len(sizes) > 40 else 1.5
    diameters = np.where(sizes > 0, 11 + 4 * weights, 6 if sizes.any() else 9) * scale
    primitives = [
        sage.point3d(view.points[mask].tolist(), size=float(diameter), color=get_colour(code))
        for code in range(len(scene.class_names))
        for diameter in np.unique(diameters)
        if (mask := (scene.codes == code) & (diameters == diameter)).any()
    ]
    label_offset = [0, 0, 0.05 * np.ptp(view.ranges[2])]
    labelled = zip(scene.row_labels or (), view.points + label_offset, strict=False)
    return primitives + [
        sage.text3d(_escape_for_viewer(text), position.tolist(), color=FOREGROUND)
        for text, position in labelled
        if text
    ]


def _build_legend_html(scene: PlotScene, notes: list[str]) -> str:
    lines = [
        f'<span style="color:{get_colour(code)}">&#9679;</span> '
        f"{html.escape(_to_plain_text(label))}"
        for code, label in enumerate(scene.class_names[:MAX_LEGEND_CLASSES])
    ]
    lines += [html.escape(note) for note in notes if note]
    return f'<div id="key" style="{_LEGEND_STYLE}">{"<br>".join(lines)}</div>'


def plot_scene_3d(scene: PlotScene, legend: bool, options: dict[str, object]) -> Graphics3d:
    """Draw the rows and any level surfaces. Long axis names become x, y, z and a legend."""
    check_option_names(options, _OPTIONS)
    view, primitives, values = scene.view, _draw_rows(scene), None
    names, letters = [*map(_to_plain_text, view.names)], ["x", "y", "z"]
    are_short = max(map(len, names)) <= 3
    notes = [] if are_short else [f"{a}: {name}" for a, name in zip(letters, names, strict=True)]
    if view.source.functions:
        values = view.evaluate_grid(_GRID_SIZE)[1]
        surfaces, description = scene.draw_surfaces(values)
        primitives, notes = primitives + surfaces, [*notes, "large: support vectors", description]
    camera = _choose_camera(values)
    if options.pop("frame", True):
        axes_labels = options.pop("axes_labels", names if are_short or not legend else letters)
        if not (isinstance(axes_labels, (list, tuple)) and len(axes_labels) == 3):
            raise ValueError(f"axes_labels must be three strings, not {axes_labels!r}")
        primitives += _draw_frame(view.ranges, [*map(str, axes_labels)], camera.apply([0, 0, 1]))
    graphics = LegendGraphics3d(primitives)
    graphics.aspect_ratio([1 / (high - low) for low, high in view.ranges])
    caption = str(options.get("title", view.caption)).splitlines()
    graphics.legend_html = _build_legend_html(scene, [*notes, *caption]) if legend else ""
    axis = camera.inv().as_rotvec(degrees=True)
    viewpoint = [(axis / np.linalg.norm(axis)).tolist(), float(np.linalg.norm(axis))]
    graphics._extra_kwds = {
        "viewer": "threejs",
        "frame": False,
        "viewpoint": viewpoint,
        "projection": "orthographic",
        **options,
    }
    if options:
        try:
            graphics._render_html_(online=True)
        except (TypeError, ValueError, IndexError) as error:
            raise ValueError(f"the plot cannot be drawn with {options}: {error}") from None
    return graphics
