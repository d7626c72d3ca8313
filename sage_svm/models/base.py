"""The base class of fitted models: prediction, verification, plotting, saving and the report."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import sage.all as sage
from sage.matrix.matrix0 import Matrix as SageMatrix
from sage.modules.free_module_element import FreeModuleElement
from sage.structure.parent import Parent

from sage_svm.formulations.base import Formulation
from sage_svm.formulations.calibration import Calibration
from sage_svm.formulations.prediction import KernelExpansion, Predictor
from sage_svm.formulations.problem_spec import ModelMetadata, ProblemSpec
from sage_svm.formulations.subproblem import describe_solvers
from sage_svm.formulations.targets import DecisionRule
from sage_svm.io.arrays import RealArray
from sage_svm.io.dataset import Dataset
from sage_svm.io.preprocessing import Scaling
from sage_svm.kernels import Kernel
from sage_svm.models import archive, serialization
from sage_svm.models.archive import add_format_version
from sage_svm.models.functions import FittedSubproblem, SubproblemOptimum
from sage_svm.models.outcomes import compute_outcomes
from sage_svm.models.reference import add_references
from sage_svm.models.serialization import are_records_equal
from sage_svm.utils.display import Displayable, Section, SectionList
from sage_svm.utils.files import PathLike, resolve_output_path, write_atomically
from sage_svm.utils.progress import Progress, report_step, track_progress
from sage_svm.utils.typing import Array, Column, Json, NewRows, Scalar
from sage_svm.verification.arithmetic import Float64Arithmetic
from sage_svm.verification.certificate import Certificate
from sage_svm.verification.exact_function import ExactFunction
from sage_svm.verification.prediction_bounds import CertifiedModel

if TYPE_CHECKING:
    from sage_svm.plotting.pictures import Picture
    from sage_svm.plotting.view import FunctionPlotData, PlotData, Task
    from sage_svm.problems.as_estimator import ModelEstimator


class Model(Displayable):
    """
    A fitted model: decision functions, and the rule that maps their values to predictions.

    It prints as a report. Its numbers are in ``RDF``, or after ``solve(exact=True)`` in ``QQ``,
    ``AA`` or balls. If it was saved without its training rows, the methods that need them raise
    ``ValueError``.

    EXAMPLES::

        sage: from sage_svm import *
        sage: model = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo).solve()
        sage: model.predict([(0, 0), (3, 3)])
        [-1, 1]
        sage: TestSuite(model).run()
    """

    _task: ClassVar[Task]

    def __init__(
        self,
        functions: Sequence[FittedSubproblem],
        expansion: KernelExpansion | None = None,
        support_count: int | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        self._calibration = calibration
        self._functions, self._metadata = functions, functions[0].metadata
        self._stored_expansion, self._stored_support_count = expansion, support_count

    def _get_optima(self, operation: str = "this") -> list[SubproblemOptimum]:
        """Return the functions with their training data; without it, ``operation`` fails."""
        optima = [f for f in self._functions if isinstance(f, SubproblemOptimum)]
        if not optima:
            raise ValueError(
                f"{operation} needs the training rows, and this model was saved without them. "
                "Save it with data=True; audit(model, X, y) proves it as it is"
            )
        return optima

    def _get_spec(self, operation: str = "this") -> ProblemSpec:
        return self._get_optima(operation)[0].spec

    @property
    def _has_training_data(self) -> bool:
        return isinstance(self._functions[0], SubproblemOptimum)

    @property
    def _is_exact(self) -> bool:
        return not isinstance(self._functions[0].arithmetic, Float64Arithmetic)

    def solver(self) -> str:
        """
        Return the name of the solver, or the names if the subproblems used several.

        EXAMPLES::

            sage: from sage_svm import *
            sage: [ClassificationProblem(*blobs(n)).solve().solver() for n in (100, 5000)]
            ['cvxopt', 'newton']
        """
        return ", ".join(
            sorted({describe_solvers(f.solvers, f.is_stationary) for f in self._functions})
        )

    def base_ring(self) -> Parent:
        """
        Return the ring of the model's numbers.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [sqrt(2)]], [0, 1]).solve(exact=True).base_ring()
            Algebraic Real Field
        """
        return self._functions[0].arithmetic.ring

    def formulation(self) -> Formulation:
        """
        Return the formulation, which has the ``options()`` and a ``description()``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [4], [9]], ['a', 'b', 'b']).solve()
            sage: model.formulation().description()
            'Soft-margin SVM (C = 1)'
        """
        return self._metadata.formulation

    def kernel(self) -> Kernel:
        """
        Return the kernel, with ``gamma='scale'`` resolved to a float.

        EXAMPLES::

            sage: from sage_svm import *
            sage: NoveltyProblem([[0], [4]]).solve().kernel()
            GaussianKernel(gamma=0.25)
        """
        return self._metadata.get_input_kernel(self._predictor.expansion.kernel)

    def scaling(self) -> Scaling | None:
        """
        Return the feature scaling ``x -> (x - shift) / unit``, or ``None``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [4]], [0, 1], scale='range').solve().scaling().unit
            array([2.])
        """
        return self._metadata.scaling

    def is_calibrated(self) -> bool:
        """
        Return whether the model provides ``probabilities``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem(*blobs()).solve()
            sage: model.is_calibrated(), model.calibrated().is_calibrated()
            (False, True)
        """
        return self._calibration is not None

    def predictor(self) -> Predictor:
        """
        Return the model in floating point, for NumPy arrays of rows that are already scaled.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [4], [9]], ['a', 'b', 'b']).solve()
            sage: import numpy
            sage: model.predictor().predict(numpy.array([[1.0], [3.0]])).tolist()
            ['a', 'b']
        """
        return self._predictor

    @cached_property
    def _rule(self) -> DecisionRule:
        rule, functions = self._metadata.rule, self._functions
        return rule.select_function_rule(functions[0].index) if len(functions) == 1 else rule

    @cached_property
    def _predictor(self) -> Predictor:
        if len(self._functions) == 1 or self._stored_expansion:
            return Predictor(self._stored_expansion or self._functions[0].expansion, self._rule)
        spec, solutions = self._get_spec(), [o.float_solution for o in self._get_optima()]
        expansion = KernelExpansion.from_solutions(spec.fitted_kernel, spec.rows.values, solutions)
        return Predictor(expansion, self._rule)

    @cached_property
    def _exact_functions(self) -> list[ExactFunction]:
        """The functions of an exact model; an empty list for a model in floats."""
        return [function.exact for function in self._functions if function.exact]

    @cached_property
    def _prediction_metadata(self) -> ModelMetadata:
        """The metadata, keeping only the training objects that prediction needs."""
        metadata, support = self._metadata, np.arange(0)
        if not metadata.object_encoder:
            return metadata
        if not metadata.kernel.has_coordinates:
            exact = [function.support_vectors for function in self._exact_functions]
            support = np.concatenate(exact or [self._predictor.expansion.support_vectors])[:, 0]
        return replace(
            metadata, object_encoder=metadata.object_encoder.restrict_to_support(support)
        )

    def _prepare_input(self, X: NewRows) -> RealArray:
        return self._prediction_metadata.prepare_input(X)

    def _compute_values(self, rows: RealArray) -> Array:
        if not self._is_exact:
            return self._predictor.compute_values(rows.values)
        with Progress("predicting"):
            return np.column_stack([f.compute_values(rows) for f in self._exact_functions])

    def _compute_outcomes(self, rows: RealArray, values: Array | None = None) -> Array:
        return compute_outcomes(self._functions, self._predictor, rows, values)

    def _predict_outcomes(self, X: NewRows) -> Array:
        return self._compute_outcomes(self._prepare_input(X))

    def _build_certified_model(
        self, row_count: int, metadata: ModelMetadata | None = None
    ) -> CertifiedModel:
        """Return the model's prediction interface for a certificate on ``row_count`` rows."""
        metadata = metadata or self._metadata
        return CertifiedModel(
            self._rule,
            row_count,
            metadata.prepare_input,
            self._predict_outcomes,
            metadata.is_single_row,
        )

    def _compute_accuracy(self, outcomes: Array, truth: Array) -> Scalar:
        return (sage.QQ if self._is_exact else sage.RDF)(self._rule.score(outcomes, truth))

    def decision_function(self, X: NewRows) -> SageMatrix | FreeModuleElement | Scalar:
        """
        Return the decision function on a table of rows, or on a single row.

        With more than two classes there is one column for each of :meth:`pairs`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [4]], [-1, 1]).solve(exact=True)
            sage: model.decision_function([[1], [0.1]]), model.decision_function([3])
            ((-1/2, -19/20), 1/2)
        """
        values = self._compute_values(self._prepare_input(X))
        arithmetic = self._functions[0].arithmetic.extend_to_contain(values)
        if values.shape[1] == 1:
            result = arithmetic.to_sage_vector(values[:, 0])
        else:
            result = arithmetic.to_sage_matrix(values)
        return result[0] if self._metadata.is_single_row(X) else result

    def score(self, X: NewRows, y: Column) -> Scalar:
        """Return the accuracy, or for regression `R^2`."""
        raise NotImplementedError

    def support(self) -> list[int]:
        """
        Return the indices, from 0, of the rows whose multiplier is not exactly zero.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [1000], [3000]], [-1, 1, 1], C=oo).solve().support()
            [0, 1]
        """
        indices = [o.solution.rows[o.solution.support] for o in self._get_optima("support()")]
        return np.unique(np.concatenate(indices)).tolist()

    def training_rows(self) -> Array:
        """
        Return the indices of the training rows: for a pair of classes, only that pair's.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [2], [6]], list('abc')).solve()
            sage: model.pairs()['a', 'c'].training_rows()
            array([0, 2])
        """
        optima = self._get_optima("training_rows()")
        return np.unique(np.concatenate([optimum.solution.rows for optimum in optima]))

    def training_data(self, rows: Array | None = None) -> Dataset:
        """
        Return the training rows, or those in ``rows``, imputed but unscaled, with their targets.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [4], [9]], ['a', 'b', 'b']).solve()
            sage: model.training_data().y.tolist()
            ['a', 'b', 'b']
        """
        spec = self._get_spec("training_data()")
        return spec.get_dataset(np.arange(len(spec)) if rows is None else rows)

    def row_weights(self) -> Array:
        """
        Return, in floats, each row's sample weight times its class weight.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [4]], ['a', 'b'], class_weight={'b': 3})
            sage: P.solve().row_weights()
            array([1., 3.])
        """
        return self._get_spec("row_weights()").sample.weights.copy()

    def multiplier_sizes(self) -> Array:
        """
        Return, in floats, each row's largest absolute dual coefficient over all functions.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [4], [9]], ['a', 'b', 'b']).solve()
            sage: model.multiplier_sizes().round(6r)
            array([0.125, 0.125, 0.   ])
        """
        sizes = np.zeros(self._metadata.row_count)
        for solution in (
            optimum.float_solution for optimum in self._get_optima("multiplier_sizes()")
        ):
            sizes[solution.rows] = np.maximum(sizes[solution.rows], np.abs(solution.coefficients))
        return sizes

    def training_score(self) -> Scalar:
        """
        Return the score on the training rows, reusing the solver's decision values.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [4], [9]], ['a', 'b', 'b']).solve()
            sage: model.training_score()
            1.0
        """
        return self._compute_training_score()

    def _compute_training_score(self) -> Scalar:
        raise NotImplementedError

    @track_progress("verifying")
    def verify(self) -> Certificate:
        """
        Prove bounds on the optimum and on its predictions, and prove or refute each KKT condition.

        A floating-point model is checked in hardware floats, with proved bounds on their rounding.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem(*blobs(), kernel=GaussianKernel(1))
            sage: lower, upper = P.solve().verify().bounds()
            sage: 0 < upper - lower < 1e-9
            True
            sage: P.solve(exact=True).verify().is_optimal()
            True
        """
        optima, results = self._get_optima("verify()"), []
        for k, optimum in enumerate(optima):
            report_step(k / len(optima))
            results.append(optimum.verify_solution())
        if not self._is_exact:  # the solution is its own reference unless its gap is large
            results = add_references([replace(result, reference=result) for result in results])
        return Certificate(
            results, self._build_certified_model(self._metadata.row_count), (), not self._is_exact
        )

    @track_progress("drawing")
    def plot(
        self, features: Sequence[int | str] | int | str | None = None, **options: object
    ) -> Picture:
        """
        Draw the model as Sage graphics.

        INPUT:

        - ``features`` -- the columns to draw, by number or name: one, two or three. The
          others are held at their means. By default up to three columns are drawn as they
          are, and more are projected on a plane.
        - ``slack`` -- draw a segment from each row with slack to its margin
        - ``multipliers`` -- size the support vectors' rings by their multipliers
        - ``hulls`` -- draw both convex hulls and their closest points
        - ``labels`` -- ``True`` for the rows' numbers; or a text for each row, or a dictionary of
          texts by row
        - ``legend`` -- (default: ``True``) add a legend
        - ``max_points`` -- (default: 1500) draw a random sample of at most this many rows
        - anything else goes to ``show``, such as ``title`` or ``figsize``, and is checked at once

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem(*blobs()).solve()
            sage: model.plot(slack=True) + point((0, 0))
            Graphics object consisting of ... graphics primitives
        """
        from sage_svm.plotting.pictures import plot_model

        return plot_model(self._get_plot_data(), features, **options)  # type: ignore[arg-type]

    def _get_plot_data(self) -> PlotData:
        """Return the training rows and the decision functions as a record for plotting."""
        from sage_svm.plotting.view import PlotData

        self._get_optima("a picture")
        return PlotData(
            row_indices=self.training_rows(),
            row_count=self._metadata.row_count,
            get_rows=self.training_data,
            scaling=self.scaling(),
            kernel=self._predictor.expansion.kernel,
            rule=self._predictor.rule,
            takes_objects=self.kernel().takes_objects,
            functions=self._get_function_plot_data(),
        )

    def _get_function_plot_data(self) -> FunctionPlotData:
        from sage_svm.plotting.view import FunctionPlotData

        return FunctionPlotData(
            task=self._task,
            predictor=self._predictor,
            predict_outcomes=self._predict_outcomes,
            multiplier_sizes=self.multiplier_sizes(),
            has_diagonal_term=bool(self.formulation().diagonal),
        )

    def estimator(self) -> ModelEstimator:
        """
        Return the model as a fitted scikit-learn estimator, for its metrics and inspection tools.

        It takes the rows that the model does, and returns arrays. Its ``fit`` solves the same
        problem on other data.

        EXAMPLES::

            sage: from sage_svm import *
            sage: from sklearn.inspection import permutation_importance
            sage: X, y = blobs()
            sage: estimator = ClassificationProblem(X, y).solve().estimator()
            sage: permutation_importance(estimator, X, y).importances_mean.shape
            (2,)
        """
        from sage_svm.problems.as_estimator import create_estimator

        return create_estimator(self)

    @track_progress("saving")
    def save(self, path: PathLike, format: str = "sage_svm", *, data: bool = False) -> None:  # type: ignore[override]
        """
        Write the model to a file, atomically.

        The file has what prediction needs: w for a linear kernel, and otherwise the support
        vectors. With ``data=True`` it also has every training row and label, which proofs and
        pictures need. ``load_model`` reads it. With ``format='libsvm'`` the
        file is for ``svm-predict``. A name that ends in ``.sobj`` gives a Sage object file.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [3]], ['no', 'yes']).solve(exact=True)
            sage: path = tmp_filename(ext='.svm')
            sage: model.save(path)
            sage: load_model(path).weights()
            (2/3)
            sage: model.save(path, data=True)
            sage: load_model(path).verify().is_optimal()
            True
        """
        resolve_output_path(path)
        if format == "libsvm":
            from sage_svm.models.libsvm_format import format_libsvm_model

            if data:
                raise ValueError("format='libsvm' cannot store the training rows; drop data=True")
            solutions = [optimum.float_solution for optimum in self._get_optima("LIBSVM's format")]
            content = format_libsvm_model(self._get_spec(), solutions, self._calibration).encode()
        elif format != "sage_svm":
            raise ValueError(f"format must be 'sage_svm' or 'libsvm', not {format!r}")
        elif str(path).endswith(".sobj"):
            content = sage.dumps(_PickleProxy(self._to_record(data)))
        else:
            content = archive.pack_record(self._to_record(data))
        with write_atomically(path) as file:
            file.write(content)

    def _to_record(self, data: bool) -> Json:
        record = serialization.serialize_calibration(self._calibration)
        if data:
            return record | serialization.serialize_optima(self._get_optima("data=True"))
        support_count = self._count_support_vectors()
        aggregates = serialization.serialize_aggregates(self._functions, support_count)
        return self._serialize_predictor() | record | aggregates

    def _serialize_predictor(self) -> Json:
        return serialization.serialize_predictor(
            self._prediction_metadata, self._predictor.expansion, self._exact_functions
        )

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[Json]]:
        return _PickleProxy(self._to_record(self._has_training_data)).__reduce__()

    def __deepcopy__(self, memo: object) -> Self:
        return self  # a model is immutable

    def __eq__(self, other: object) -> bool:
        """Compare the problem metadata, the calibration and the prediction coefficients."""
        return isinstance(other, Model) and are_records_equal(
            self._get_equality_key(), other._get_equality_key()
        )

    def _get_equality_key(self) -> list[object]:
        indices = [function.index for function in self._functions]
        calibration = serialization.serialize_calibration(self._calibration)
        return [indices, calibration, self._serialize_predictor()]

    def __hash__(self) -> int:
        return hash((self._metadata.formulation.name, self._metadata.row_count))

    def _count_support_vectors(self) -> int:
        if len(self._functions) == 1:
            return self._functions[0].support_count
        if self._stored_support_count is None:
            return len(self.support())
        return self._stored_support_count

    def _format_support_count(self) -> str:
        count = self._count_support_vectors()
        row_count = (
            self._functions[0].row_count if len(self._functions) == 1 else self._metadata.row_count
        )
        return f"{count:,} of {row_count:,} rows ({count / row_count:.1%})"

    def _get_report_rows(self) -> list[list[object]]:
        """Return the rows of the report that do not need the training data."""
        raise NotImplementedError

    def _build_summary_section(self, rows: list[list[object]]) -> Section:
        method = "exactly" if self._is_exact else f"by {self.solver()}"
        if self._functions[0].is_stationary:
            method = "to a stationary point, which may not be the optimum"
        return Section(f"{self._metadata.description()}, solved {method}", rows=rows)

    def _build_full_report(self) -> list[Section]:
        raise NotImplementedError

    def _build_sections(self) -> list[Section]:
        if self._has_training_data:
            return self._build_full_report()
        return [
            self._build_summary_section(self._get_report_rows()),
            Section(prose="It was saved without its training rows."),
        ]

    def _build_metrics_section(self, dataset_name: str, X: NewRows, y: Column) -> Section:
        """Return the section of the report that scores the predictions of ``X`` against ``y``."""
        raise NotImplementedError

    def report(self, X: NewRows | None = None, y: Column | None = None) -> SectionList:
        """
        Return the model's report, with metrics on the test data ``X`` and ``y`` if given.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [4]], ['a', 'b']).solve(exact=True)
            sage: model.report([[1], [3], [5]], ['a', 'a', 'b'])
            Soft-margin SVM (C = 1) with LinearKernel() on 2 rows of 1 feature, solved exactly
              support vectors  2 of 2 rows (100.0%), 0 at their bound
              positive class   b
              w                (1/2)
              b                -1
              multipliers      unique
              objective        1/8
              duality gap      0
              margin           2
            Training accuracy 100.0% (2 of 2)
            Area under the ROC curve 1.0000, with b as the positive class
              true / predicted  a  b  precision  recall
              a                 1  0  100.0%     100.0%
              b                 0  1  100.0%     100.0%
            Training rows
              row  x  y  alpha  f(x)  slack  role
              0    0  a  1/8    -1    0      support vector, on the margin
              1    4  b  1/8    1     0      support vector, on the margin
            Test accuracy 66.7% (2 of 3)
            Area under the ROC curve 1.0000, with b as the positive class
              true / predicted  a  b  precision  recall
              a                 1  1  100.0%     50.0%
              b                 0  1  50.0%      100.0%
        """
        if X is None:
            return SectionList(self._build_sections())
        if y is None:
            raise ValueError("y is required when X is given")
        return SectionList([*self._build_sections(), self._build_metrics_section("Test", X, y)])


class _PickleProxy:
    """An object that unpickles as the model in ``record``."""

    def __init__(self, record: Json) -> None:
        self._model_record = record

    def __reduce__(self) -> tuple[Callable[..., Model], tuple[Json]]:
        from sage_svm.models import restore

        return restore, (add_format_version(self._model_record),)
