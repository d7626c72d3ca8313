"""The records that describe what to plot, and their projection on a line, a plane or 3D space."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sage_svm.formulations.prediction import Predictor
from sage_svm.formulations.targets import DecisionRule
from sage_svm.io.arrays import RealArray, validate_matrix
from sage_svm.io.containers import ensure_list, is_sparse, to_dense
from sage_svm.io.dataset import Dataset
from sage_svm.io.preprocessing import Scaling
from sage_svm.io.scalars import validate_integer
from sage_svm.kernels.base import Kernel
from sage_svm.plotting.primitives import escape_label
from sage_svm.utils.typing import Array, Matrix

type Features = Sequence[int | str] | int | str | None
type Task = Literal["binary", "multiclass", "novelty", "regression"]

_MAX_GRID_FEATURES = 5_000  # with more features, a kernel is too slow to evaluate on a grid
_COMPONENT_NAMES = ["first principal component", "second principal component"]


@dataclass(frozen=True)
class HullPlotData:
    """The data for two classes' convex hulls. ``is_reduced`` is true if a multiplier is bounded."""

    row_weights: Array
    is_reduced: bool


@dataclass(frozen=True)
class FunctionPlotData:
    """
    The decision functions to plot.

    ``predictor`` takes scaled rows and ``predict_outcomes`` unscaled ones. ``multiplier_sizes``
    has an entry for each training row. ``has_diagonal_term`` is true if the functions contain
    K(x, x). ``get_hulls`` is ``None`` unless the problem is one of nearest points.
    """

    task: Task
    predictor: Predictor
    predict_outcomes: Callable[[RealArray], Array]
    multiplier_sizes: Array
    has_diagonal_term: bool
    margin_levels: Sequence[float] = ()
    get_hulls: Callable[[], HullPlotData] | None = None


@dataclass(frozen=True)
class PlotData:
    """
    The rows to plot, and any ``functions`` that were fitted to them.

    ``row_indices`` selects among ``row_count`` rows, and ``get_rows`` reads those that are drawn.
    """

    row_indices: Array
    row_count: int
    get_rows: Callable[[Array], Dataset]
    scaling: Scaling | None
    kernel: Kernel
    rule: DecisionRule
    takes_objects: bool
    functions: FunctionPlotData | None = None

    @property
    def is_linear(self) -> bool:
        """Whether the functions, if there are any, are linear in the rows."""
        return self.kernel.is_linear and not (self.functions and self.functions.has_diagonal_term)


class PlotView:
    """
    A coordinate system, in which coordinates t denote the scaled row ``origin + t @ axes``.

    ``row_indices`` selects the rows that are drawn, ``points`` has their coordinates, and
    ``caption`` states what the plot omits. Without ``features``, rows that have more than
    ``max_axes`` features are projected on a plane.
    """

    def __init__(
        self, source: PlotData, features: Features, max_points: int, max_axes: int
    ) -> None:
        self.source, self.scaling, self.is_linear = source, source.scaling, source.is_linear
        self.row_indices = rows = source.row_indices
        max_points = validate_integer("max_points", max_points, 2)
        if len(rows) > max_points:
            sample = np.random.RandomState(0).choice(rows, max_points, replace=False)
            self.row_indices = np.sort(sample)
        self.data = source.get_rows(self.row_indices)
        self.unscaled = validate_matrix(self.data.X)
        self.scaled = (self.scaling(self.unscaled) if self.scaling else self.unscaled).values
        self.feature_count = self.scaled.shape[1]
        notes = [self._set_coordinates(features, max_axes)]
        if len(rows) > max_points:
            suffix = "; all were used" if source.functions else ""
            notes.append(f"A random {max_points:,} of the {len(rows):,} rows are drawn{suffix}.")
        self.caption = "\n".join(filter(None, notes))
        sizes = source.functions.multiplier_sizes if source.functions else None
        self.multiplier_sizes = (
            np.zeros(len(self.points)) if sizes is None else sizes[self.row_indices]
        )
        low, high = self.points.min(axis=0), self.points.max(axis=0)
        pad = np.where(high > low, 0.12 * (high - low), np.maximum(1, 1e-6 * np.abs(high)))
        self.ranges = [(float(a), float(b)) for a, b in zip(low - pad, high + pad, strict=True)]

    @property
    def functions(self) -> FunctionPlotData:
        """The decision functions, which must exist."""
        assert self.source.functions is not None
        return self.source.functions

    def _set_coordinates(self, features: Features, max_axes: int) -> str:
        """Set the axis ``names`` and the ``points``. Return a note on what they omit."""
        self.origin = np.asarray(self.scaled.mean(axis=0)).ravel()
        if features is None and self.feature_count > max_axes:
            return self._set_projection(self.scaled)
        requested = range(self.feature_count) if features is None else ensure_list(features)
        columns = [*map(self._find_column, requested)]
        if not 1 <= len(set(columns)) == len(columns) <= 3:
            raise ValueError(f"features={features!r} must name one, two or three different columns")
        return self._set_slice(columns)

    def _find_column(self, feature: int | str) -> int:
        names = self.unscaled.names or ()
        if isinstance(feature, numbers.Integral) and 0 <= int(feature) < self.feature_count:
            return int(feature)
        if isinstance(feature, str) and feature in names:
            return names.index(feature)
        raise ValueError(
            f"features has {feature!r}; expected a name or an index below {self.feature_count}"
        )

    def _set_slice(self, columns: list[int]) -> str:
        """Take ``columns`` as the axes, in the user's units, and hold the others at their means."""
        scaling, names = self.scaling, self.unscaled.names
        self.axes = np.zeros((len(columns), self.feature_count))
        self.axes[range(len(columns)), columns] = 1 / scaling.unit[columns] if scaling else 1
        self.origin[columns] = -(scaling.shift / scaling.unit)[columns] if scaling else 0
        self.points = to_dense(self.unscaled.values[:, columns])
        self.names = [escape_label(names[j]) if names else f"$x_{{{j + 1}}}$" for j in columns]
        omitted_count = self.feature_count - len(columns)
        if not omitted_count:
            return ""
        others = "feature is" if omitted_count == 1 else f"{omitted_count} features are"
        if self.source.functions is None:
            return f"The other {others} left out."
        means = "its mean" if omitted_count == 1 else "their means"
        return f"A slice: the other {others} held at {means}."

    def _set_projection(self, sample: Matrix) -> str:
        """Project on the plane of most variance; for one linear function, it contains w."""
        from scipy.sparse.linalg import LinearOperator, svds

        self.names = _COMPONENT_NAMES
        fixed_axes = np.zeros((0, len(self.origin)))
        if self.source.functions and self.is_linear and self.source.rule.function_count == 1:
            w = to_dense(self.functions.predictor.expansion.compute_linear_weights())[:, 0]
            if w.any():
                fixed_axes = w[None] / np.linalg.norm(w)
                self.names = ["along w", "widest direction across w"]

        def project_out(v: Array) -> Array:
            return v - fixed_axes.T @ (fixed_axes @ v)

        if is_sparse(sample) or min(sample.shape) > 50:
            centred = LinearOperator(
                sample.shape,
                lambda v: sample @ project_out(v.ravel()) - self.origin @ project_out(v.ravel()),
                lambda u: project_out(sample.T @ u.ravel() - self.origin * u.sum()),
                dtype=float,
            )
            directions = svds(centred, min(2, min(sample.shape) - 1), random_state=0)[2][::-1]
        else:
            centred = project_out((sample - self.origin).T).T
            directions = np.linalg.svd(centred, full_matrices=False)[2]
        self.axes = np.vstack([fixed_axes, directions, directions])[:2]
        self.points = sample @ self.axes.T - self.origin @ self.axes.T
        subject = f"Rows of {len(self.origin):,} features are"
        return self._describe_projection(subject, len(fixed_axes) > 0)

    def _describe_projection(self, subject: str, keeps_values: bool) -> str:
        if keeps_values:
            return f"{subject} projected on a plane, which keeps each row's decision value."
        model = ", and the model is shown on that plane" if self.source.functions else ""
        return f"{subject} projected on a plane{model}."

    def pad_to_equal_scale(self, max_ratio: float) -> bool:
        """If the axis lengths are within ``max_ratio``, pad the shorter one and return ``True``."""
        lengths = [high - low for low, high in self.ranges]
        if max(lengths) > max_ratio * min(lengths):
            return False
        pads = [max(0.8 * max(lengths) - length, 0) / 2 for length in lengths]
        self.ranges = [(a - pad, b + pad) for (a, b), pad in zip(self.ranges, pads, strict=True)]
        return True

    def evaluate_functions(self, coordinates: Array) -> Array:
        """Return the decision values at ``coordinates``."""
        predictor = self.functions.predictor
        if self.is_linear:  # an affine function is determined by its values on a simplex
            low, high = np.array(self.ranges).T
            corners = np.vstack([low, low + np.diag(high - low)])
            first, *others = predictor.compute_values(self.origin + corners @ self.axes)
            return first + (coordinates - low) / (high - low) @ (others - first)
        batch_size = max(1024, 2**22 // len(self.origin))
        rows = (
            self.origin + coordinates[start : start + batch_size] @ self.axes
            for start in range(0, len(coordinates), batch_size)
        )
        return np.concatenate([predictor.compute_values(batch) for batch in rows])

    def evaluate_grid(self, size: int) -> tuple[list[Array], Array]:
        """Return ``size`` ticks on each axis, and the decision values on their grid."""
        ticks = [np.linspace(*ends, size) for ends in self.ranges]
        mesh = np.stack(np.meshgrid(*ticks, indexing="ij"), axis=-1)
        values = self.evaluate_functions(mesh.reshape(-1, len(ticks)))
        return ticks, values.reshape(*mesh.shape[:-1], -1)

    def evaluate_rows(self) -> Array:
        """Return the first decision function at the rows themselves, not at their projections."""
        return self.functions.predictor.compute_values(self.scaled)[:, 0]


class FeatureSpaceView(PlotView):
    """
    A plane of kernel principal components, on which every decision function is linear.

    With one function, its value is the first coordinate, so that no row changes sides.

    REFERENCES:

    - B. Schölkopf, A. Smola and K.-R. Müller, Nonlinear component analysis as a kernel eigenvalue
      problem, *Neural Computation* 10 (1998).
    """

    def _set_coordinates(self, features: Features, max_axes: int) -> str:
        if features is not None:
            raise ValueError(f"this model is drawn in feature space; omit features={features!r}")
        kernel, rows, self.feature_count = self.source.kernel, self.scaled, 0
        K = kernel.block(rows, rows if kernel.has_coordinates else self.row_indices[:, None])
        constant = np.ones((len(K), 1))
        self.names = _COMPONENT_NAMES
        f = self.functions.predictor.compute_values(rows) if self.source.functions else None
        if f is not None and f.shape[1] == 1:
            self.names = ["decision value", "widest direction unrelated to it"]
            self.points = np.hstack([f, _compute_components(K, np.hstack([constant, f]), 1)])
            self._slopes = np.array([[0.0], [1.0], [0.0]])
            return self._describe_projection("Feature space is", True)
        self.points = _compute_components(K, constant, 2)
        if f is not None:  # the components are orthogonal, so least squares gives the slopes
            self._slopes = np.linalg.lstsq(np.hstack([constant, self.points]), f, rcond=None)[0]
        return self._describe_projection("Feature space is", False)

    def evaluate_functions(self, coordinates: Array) -> Array:
        return self._slopes[0] + coordinates @ self._slopes[1:]


def _compute_components(K: Array, fixed_columns: Array, count: int) -> Array:
    """Return the ``count`` principal components of ``K`` orthogonal to ``fixed_columns``."""
    from scipy.linalg import eigh, orth

    Q = orth(fixed_columns)
    K = K - Q @ (Q.T @ K)
    K = K - (K @ Q) @ Q.T
    eigenvalues, vectors = eigh(K, subset_by_index=[max(len(K) - count, 0), len(K) - 1])
    return (vectors * np.sqrt(eigenvalues.clip(0)))[:, ::-1]


def create_view(source: PlotData, features: Features, max_points: int, max_axes: int) -> PlotView:
    """Return a view of input space if that is feasible and meaningful, else of feature space."""
    feature_count = source.get_rows(np.arange(1)).X.shape[1]
    is_abstract = source.takes_objects and feature_count > 3 and features is None
    needs_kernel = not source.is_linear and (is_abstract or feature_count > _MAX_GRID_FEATURES)
    if needs_kernel or not source.kernel.has_coordinates:
        return FeatureSpaceView(source, features, max_points, max_axes)
    return PlotView(source, features, max_points, max_axes)
