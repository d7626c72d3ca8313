"""A validated problem specification, its subproblems, and the metadata that a model keeps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from sage_svm.formulations.base import Formulation
from sage_svm.formulations.object_encoders import ObjectEncoder, fit_object_encoder
from sage_svm.formulations.subproblem import Subproblem
from sage_svm.formulations.targets import DecisionRule, Targets
from sage_svm.io.arrays import RealArray, validate_sample_weight, validate_table
from sage_svm.io.containers import is_one_row
from sage_svm.io.dataset import Dataset
from sage_svm.io.features import is_object_sequence, validate_objects
from sage_svm.io.preprocessing import SCALING_METHODS, Scaling, TableEncoder
from sage_svm.io.scalars import (
    find_irrationals,
    to_exact,
    to_exact_array,
    to_float,
    validate_choice,
)
from sage_svm.kernels.base import Kernel, Operand
from sage_svm.kernels.composite import Composite
from sage_svm.solvers.dual_qp import WeightedSample
from sage_svm.solvers.preprocessing import PreprocessingOptions
from sage_svm.utils.progress import Progress
from sage_svm.utils.typing import Array, Column, NewRows, Rows, Scalar

if TYPE_CHECKING:
    from sage_svm.utils.typing import RingElement


@dataclass(frozen=True, eq=False)
class ModelMetadata:
    """
    The part of a problem specification that does not hold training rows. Every model has one.

    ``kernel`` is the unfitted kernel. ``targets`` has the classes and their options, but no rows.
    ``present_classes`` lists the classes of nonzero weight, and ``row_count`` is the number of
    training rows. With a ``object_encoder``, the kernel and the features are those of the encoded
    objects.
    """

    formulation: Formulation
    kernel: Kernel
    targets: Targets
    present_classes: list[int]
    row_count: int
    table_encoder: TableEncoder
    scaling: Scaling | None
    has_sample_weights: bool
    object_encoder: ObjectEncoder | None = None

    @cached_property
    def rule(self) -> DecisionRule:
        """Return the decision rule."""
        return self.targets.build_rule(self.present_classes)

    @property
    def feature_count(self) -> int:
        """Return the number of columns that the kernel receives."""
        return self.table_encoder.width

    @property
    def names(self) -> tuple[str, ...] | None:
        """Return the names of those columns, if they have any."""
        return self.table_encoder.names

    def prepare_input(self, X: NewRows) -> RealArray:
        """Validate the input of a prediction, align its columns and preprocess it."""
        if self.object_encoder:
            return self._scale_rows(self.object_encoder.encode_input(X))
        return self._scale_rows(self.table_encoder.transform(X))

    def preprocess_rows(self, points: RealArray) -> RealArray:
        """Impute and scale rows that have the training data's columns."""
        return self._scale_rows(self.table_encoder.impute_cells(points))

    def _scale_rows(self, points: RealArray) -> RealArray:
        points = self.scaling(points) if self.scaling else points
        self.kernel.check_rows(points.values)
        return points

    def is_single_row(self, X: NewRows) -> bool:
        """Return whether ``X`` is a single row or object."""
        return not is_object_sequence(X) if self.object_encoder else is_one_row(X)

    def get_input_kernel(self, fitted: Kernel) -> Kernel:
        """Return the kernel on the user's input that corresponds to a ``fitted`` kernel on rows."""
        return self.object_encoder.get_input_kernel(fitted) if self.object_encoder else fitted

    def description(self, without: Sequence[str] = ()) -> str:
        """Describe the formulation, its parameters, its kernel and the size of its data."""
        kernel = self.object_encoder.describe_kernel() if self.object_encoder else repr(self.kernel)
        text = f"{self.formulation.description(without)} with {kernel}"
        text += " on 1 row" if self.row_count == 1 else f" on {self.row_count:,} rows"
        if self.kernel.has_coordinates:
            text += (
                " of 1 feature"
                if self.feature_count == 1
                else f" of {self.feature_count:,} features"
            )
        return f"{text}, {self.scaling.method} scaling" if self.scaling else text


type Lift = Callable[..., Operand]
"""Converts an exact number, or an array of them, to another arithmetic."""


def validate_rows(kernel: Kernel, X: Rows | RealArray) -> RealArray | list[object]:
    """Validate ``X``: as a list of objects if ``kernel`` takes those, and otherwise as a table."""
    return validate_objects(X) if getattr(kernel, "takes_objects", False) else validate_table(X)


@dataclass(frozen=True, eq=False)
class ProblemSpec:
    """
    A formulation with its kernel and training data.

    ``columns`` holds any other per-row values that the formulation needs. With a
    ``object_encoder``, ``points`` and ``kernel`` are the encoded objects and the equivalent kernel
    on rows.
    """

    formulation: Formulation
    points: RealArray
    targets: Targets
    kernel: Kernel
    sample_weight: RealArray
    scale: str | None = None
    columns: Mapping[str, RealArray] = field(default_factory=dict)
    object_encoder: ObjectEncoder | None = None

    @classmethod
    def from_arrays(
        cls,
        formulation: Formulation,
        X: Rows | RealArray,
        y: Column | None,
        kernel: Kernel,
        sample_weight: Column | None = None,
        scale: str | None = None,
        **target_options: object,
    ) -> ProblemSpec:
        """Validate the user's data, and return its specification."""
        rows = validate_rows(kernel, X)
        targets = formulation.targets.from_column(y, len(rows), **target_options)
        weights = validate_sample_weight(sample_weight, len(rows))
        return cls.from_validated(formulation, rows, targets, kernel, weights, scale, {})

    @classmethod
    def from_validated(
        cls,
        formulation: Formulation,
        rows: RealArray | Sequence[object],
        targets: Targets,
        kernel: Kernel,
        weights: RealArray,
        scale: str | None,
        columns: Mapping[str, RealArray],
    ) -> ProblemSpec:
        """
        Return the specification for ``rows`` from :func:`validate_rows`, encoding any objects.
        """
        object_encoder = None
        if not isinstance(rows, RealArray):
            with Progress("finding features"):
                object_encoder, rows, kernel = fit_object_encoder(
                    kernel, rows, weights.values, bool(formulation.diagonal)
                )
        return cls(
            formulation, rows, targets, kernel, weights, scale, columns, object_encoder
        ).validate_consistency()

    def replace_options(self, **options: object) -> ProblemSpec:
        """Return a validated copy with other ``options``. An unknown option raises an error."""
        spec_options = {name: options.pop(name) for name in ("kernel", "scale") if name in options}
        target_options = {
            name: options.pop(name) for name in self.targets.options() if name in options
        }
        formulation = self.formulation.with_options(**options) if options else self.formulation
        targets = replace(self.targets, **target_options)
        spec = replace(self, formulation=formulation, targets=targets, **spec_options)  # type: ignore[arg-type]
        kernel, encoder = spec.kernel, self.object_encoder
        if encoder and kernel == encoder.kernel:
            spec = replace(spec, kernel=self.kernel)
        elif encoder and isinstance(kernel, Kernel) and kernel != self.kernel:
            assert encoder.objects is not None
            kernel = encoder.replace_vector_kernel(kernel)
            arguments = targets, kernel, self.sample_weight, spec.scale, self.columns
            return self.from_validated(formulation, encoder.objects, *arguments)
        return spec.validate_consistency()

    def validate_consistency(self) -> ProblemSpec:
        """Return ``self``; raise if the kernel, the data and the options are inconsistent."""
        if not isinstance(self.kernel, Kernel):
            raise TypeError(
                f"kernel must be a kernel such as GaussianKernel(1), not {self.kernel!r}"
            )
        if self.kernel.takes_objects:
            raise ValueError(
                f"{self.kernel!r} takes objects: construct a new problem with a list of them as X"
            )
        validate_choice("scale", self.scale, SCALING_METHODS)
        if self.symbolic_cells and (self.scale or self.kernel.needs_data()):
            raise ValueError("with a symbol in the data, scale must be None and gamma a number")
        if self.symbolic_cells and not self.kernel.has_coordinates:
            raise ValueError("a precomputed Gram matrix cannot contain a symbol")
        self.kernel.check_training_rows(self.imputed_points.values)
        schema = self.points.schema
        if schema and (schema.imputes or schema.has_categories) and not self.kernel.has_coordinates:
            raise ValueError("a precomputed Gram matrix has no categories and no cells to impute")
        if self.scale and not self.kernel.has_coordinates:
            raise ValueError("a precomputed Gram matrix has no features to scale")
        self.check_formulation(self.formulation)
        if isinstance(self.kernel, Composite):  # only these need the scaled rows this early
            self.kernel.check_rows(self.rows.values)
        return self

    def check_formulation(self, formulation: Formulation) -> None:
        """Raise if there are too few classes, or ``formulation`` has no optimum on these data."""
        rule = self.rule

        def iter_samples(exactly: bool) -> Iterator[WeightedSample]:
            sample = self.build_exact_sample() if exactly else self.sample
            return (subsample for _, subsample in rule.split_sample(sample))

        formulation.check_problem(self.kernel, iter_samples)

    @cached_property
    def symbolic_cells(self) -> list[RingElement]:
        """Return the symbolic cells of the rows and the targets."""
        tables = [self.points, *self.targets.get_real_fields().values()]
        return [cell for table in tables for cell in table.find_symbolic_cells()]

    def substitute_symbols(self) -> ProblemSpec:
        """Return a copy with 1 for a symbolic C, for computations that do not depend on C."""
        symbols = self.formulation.get_symbolic_options()
        return self.replace_options(**dict.fromkeys(symbols, 1)) if symbols else self

    def get_dataset(self, rows: Array) -> Dataset:
        """Return the imputed, unscaled ``rows`` with their targets."""
        return Dataset(
            self.imputed_points.select_rows(rows), self.targets.select_rows(rows).to_array()
        )

    @property
    def has_encoded_gamma(self) -> bool:
        """Return whether ``gamma='scale'`` depends on the encoded features of all the objects."""
        return self.object_encoder is not None and self.object_encoder.fits_gamma

    def refit_gamma(self, rows: Array) -> ProblemSpec:
        """Return a copy in which such a gamma is fitted to ``rows`` only."""
        if not (self.object_encoder and self.object_encoder.fits_gamma):
            return self
        points, weights = self.points.select_rows(rows), self.sample_weight.values[rows]
        return replace(self, kernel=self.object_encoder.refit_kernel(points, weights))

    def select_rows(self, rows: Array) -> ProblemSpec:
        """Return the specification restricted to ``rows``, without validating it."""
        return replace(
            self.refit_gamma(rows),
            points=self.select_test_points(rows, rows),
            targets=self.targets.select_rows(rows),
            sample_weight=self.sample_weight.select_rows(rows),
            columns={name: column.select_rows(rows) for name, column in self.columns.items()},
            object_encoder=None,
        )

    def select_test_points(self, rows: Array, training: Array) -> RealArray:
        """Return ``rows`` as the input of a model fitted to the rows ``training``."""
        points = self.points.select_rows(rows)
        return points if self.kernel.has_coordinates else points.select_columns(training)

    def as_doubles(self) -> ProblemSpec:
        """Return a copy with all data rounded to float64."""
        return replace(
            self,
            points=self.points.as_doubles(),
            targets=self.targets.as_doubles(),
            sample_weight=self.sample_weight.as_doubles(),
            columns={name: column.as_doubles() for name, column in self.columns.items()},
        )

    def to_portable(self) -> ProblemSpec:
        """Return a copy in plain floats, which unpickles without Sage."""
        return replace(self.as_doubles(), targets=self.targets.to_portable(), object_encoder=None)

    def __len__(self) -> int:
        return len(self.points)

    @property
    def feature_count(self) -> int:
        """Return the number of columns."""
        return int(self.points.values.shape[1])

    @cached_property
    def table_encoder(self) -> TableEncoder:
        """Return the encoder of new rows, with any values for missing cells."""
        if not self.kernel.has_coordinates:
            return TableEncoder(self.feature_count, None, self.points.first_index)
        return TableEncoder.fit(self.points, self.sample_weight.values)

    @cached_property
    def imputed_points(self) -> RealArray:
        """Return the rows after imputation."""
        return self.table_encoder.impute_cells(self.points) if self.points.schema else self.points

    @cached_property
    def scaling(self) -> Scaling | None:
        """Return the scaling fitted to the rows, or ``None`` if ``scale`` is ``None``."""
        if self.scale is None:
            return None
        return Scaling.fit(self.scale, self.imputed_points.values, self.sample_weight.values)

    @cached_property
    def rows(self) -> RealArray:
        """Return the imputed and scaled rows, which the kernel receives."""
        return self.scaling(self.imputed_points) if self.scaling else self.imputed_points

    @property
    def has_fitted_preprocessing(self) -> bool:
        """Return whether preprocessing or gamma makes K(x_i, x_j) depend on other training rows."""
        encoder = self.table_encoder
        fills = encoder.fill_values is not None or len(encoder.unseen_columns) > 0
        return fills or bool(self.scale) or self.kernel.needs_data()

    @property
    def rows_for_gamma(self) -> RealArray:
        """Return the rows without the indicator columns of categories that do not occur."""
        if not (self.points.schema and len(unseen := self.table_encoder.unseen_columns)):
            return self.rows
        return self.rows.select_columns(np.setdiff1d(np.arange(self.feature_count), unseen))

    @cached_property
    def fitted_kernel(self) -> Kernel:
        """Return the kernel with ``gamma='scale'`` resolved in floating point."""
        return self.kernel.fitted(self.rows_for_gamma.values, self.sample_weight.values)

    def _build_sample(self, read: Callable[[RealArray], Array]) -> WeightedSample:
        target, weights = self.targets.apply_class_weights(read(self.sample_weight), read)
        return WeightedSample(target, weights, {name: read(c) for name, c in self.columns.items()})

    @cached_property
    def sample(self) -> WeightedSample:
        """Return the targets and the weights in floats."""
        return self._build_sample(lambda column: column.values)

    def build_exact_sample(self) -> WeightedSample:
        """Return the targets and the weights as exact numbers."""
        return self._build_sample(RealArray.to_exact_array)

    @cached_property
    def _present_classes(self) -> list[int]:
        return self.targets.find_present_classes(self.sample)

    @cached_property
    def rule(self) -> DecisionRule:
        """Return the decision rule."""
        return self.targets.build_rule(self._present_classes)

    @cached_property
    def metadata(self) -> ModelMetadata:
        """Return the metadata that a model keeps."""
        return ModelMetadata(
            self.formulation,
            self.kernel,
            self.targets.select_rows(np.arange(0)),
            self._present_classes,
            len(self),
            self.table_encoder,
            self.scaling,
            bool((self.sample_weight.values != 1).any()),
            self.object_encoder,
        )

    @property
    def score_name(self) -> str:
        """Return the name of the model-selection score, which includes any class weights."""
        if not self.targets.has_weights:
            return self.rule.score_name
        return "weighted accuracy" if self.targets.has_independent_rows else "balanced accuracy"

    def require_numbers(self) -> None:
        """Raise ``ValueError`` if an option is symbolic."""
        if symbols := self.formulation.get_symbolic_options():
            name, symbol = next(iter(symbols.items()))
            raise ValueError(
                f"{name} is the symbol {symbol}: give a number, or use path() for every C"
            )

    @cached_property
    def float_formulation(self) -> Formulation:
        """Return the formulation with float parameters."""
        self.require_numbers()
        return self.formulation.convert_options(to_float)

    def get_preprocessing_options(self, formulation: Formulation) -> PreprocessingOptions:
        """Return the preprocessing options for fitting ``formulation`` to these rows."""
        return PreprocessingOptions(
            formulation.multipliers_per_row,
            float(formulation.kernel_shift),
            formulation.is_translation_invariant,
            self.rule.one_vs_one_class_count,
        )

    def build_subproblems(self, lift: Lift | None = None) -> list[Subproblem]:
        """Return one subproblem per decision function: in floats, or converted by ``lift``."""
        if lift is None:
            return self._split_subproblems(self.float_formulation, self.sample)
        return self.convert_subproblems(
            lift, lambda column: np.asarray(lift(column.to_exact_array()))
        )

    def convert_subproblems(
        self, lift: Lift, read: Callable[[RealArray], Array]
    ) -> list[Subproblem]:
        """Return the subproblems with parameters converted by ``lift`` and columns by ``read``."""
        formulation = self.formulation.convert_options(lambda value: lift(to_exact(value)))
        return self._split_subproblems(formulation, self._build_sample(read))

    def _split_subproblems(
        self, formulation: Formulation, sample: WeightedSample
    ) -> list[Subproblem]:
        return [
            Subproblem(rows, formulation, part) for rows, part in self.rule.split_sample(sample)
        ]

    @cached_property
    def float_subproblems(self) -> list[Subproblem]:
        """Return the subproblems in floats."""
        return self.build_subproblems()

    def find_irrational_numbers(self) -> list[Scalar]:
        """Return the irrational numbers among the data and the parameters."""
        tables = [
            self.rows,
            self.sample_weight,
            *self.targets.get_real_fields().values(),
            *self.columns.values(),
        ]
        sources = [table.source for table in tables]
        arrays = [to_exact_array(s) for s in sources if s is not None and s.dtype == object]
        parameters = (v for piece in self.kernel.pieces() for v in piece.parameters().values())
        kernel_parameters = [value for value in parameters if hasattr(value, "parent")]
        return find_irrationals(
            *arrays,
            *self.formulation.get_numeric_options().values(),
            *map(to_exact, kernel_parameters),
        )
