"""LIBSVM's model files: reading those of ``svm-train``, and writing them for ``svm-predict``."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence

import numpy as np
import sage.all as sage
from sage.matrix.matrix0 import Matrix as SageMatrix
from sage.modules.free_module_element import FreeModuleElement

from sage_svm import limits
from sage_svm.errors import SizeLimitError
from sage_svm.formulations.calibration import Calibration
from sage_svm.formulations.prediction import KernelExpansion, Predictor
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import (
    LibsvmLayout,
    Solution,
    get_margin_scale,
    get_pair_indices,
)
from sage_svm.formulations.targets import DecisionRule, NoveltyRule, RegressionRule, VotingRule
from sage_svm.io.arrays import RealArray, validate_matrix
from sage_svm.io.containers import is_one_row, is_sparse, to_canonical_csr
from sage_svm.io.scalars import compute_median
from sage_svm.solvers.base import MAX_RELATIVE_ERROR, SUMMATION_ERROR
from sage_svm.utils.display import Displayable, Section, format_count
from sage_svm.utils.typing import Column, Json, Matrix, NewRows, Scalar
from sage_svm.verification.exact_encoding import deserialize_kernel

LIBSVM_KERNELS = {
    "linear": "linear",
    "polynomial": "polynomial",
    "gaussian": "rbf",
    "sigmoid": "sigmoid",
    "precomputed": "precomputed",
}
"""LIBSVM's name for each kernel that it has."""

LIBSVM_TYPES = {
    "c_svc": "classification",
    "nu_svc": "classification",
    "epsilon_svr": "regression",
    "nu_svr": "regression",
    "one_class": "novelty",
}
"""The formulation family of each LIBSVM ``svm_type``."""

LIBSVM_LOSSES = {"classification": "hinge", "regression": "epsilon_insensitive", "novelty": None}


class LibsvmModel(Displayable):
    """
    A model from a LIBSVM file. It predicts, and with its data it can be audited.

    Column j of a table is feature j + 1, or feature j if the file uses index 0.

    EXAMPLES::

        sage: from sage_svm import *
        sage: path = tmp_filename()
        sage: ClassificationProblem([[0], [4]], [3, 7]).solve().save(path, format='libsvm')
        sage: model = load_model(path); model
        LIBSVM c_svc model with LinearKernel() and 2 support vectors
    """

    def __init__(self, text: str, name: str) -> None:
        try:
            self._parse_text(text)
        except SizeLimitError:
            raise
        except (LookupError, ValueError, OverflowError) as error:
            raise ValueError(f"{name} is a damaged LIBSVM model ({error!r})") from None

    def _parse_text(self, text: str) -> None:
        from scipy.sparse import csr_matrix

        if not text.endswith("\n"):
            raise ValueError("the last line is truncated")
        lines = [line.split() for line in text.splitlines() if line.strip()]
        split = lines.index(["SV"])
        header, body = {line[0]: line[1:] for line in lines[:split]}, lines[split + 1 :]
        self.svm_type = header["svm_type"][0]
        self.family = LIBSVM_TYPES[self.svm_type]
        kernel_names = {libsvm_name: name for name, libsvm_name in LIBSVM_KERNELS.items()}
        parameters: Json = {k: header[k][0] for k in ("degree", "gamma", "coef0") if k in header}
        kind = kernel_names[header["kernel_type"][0]]
        self.kernel = deserialize_kernel({"kind": kind, **parameters})
        has_labels = self.family == "classification"
        self.labels = np.array(header["label"], int) if has_labels else None
        counts = np.array(header["nr_sv" if has_labels else "total_sv"], int)
        columns, intercepts = int(header["nr_class"][0]) - 1, -np.array(header["rho"], float)
        if (
            not len(body) == counts.sum() == int(header["total_sv"][0])
            or len(intercepts) != columns * (columns + 1) // 2
        ):
            raise ValueError("total_sv, nr_sv or nr_class does not match the number of entries")
        coefficients = (
            np.array([line[:columns] for line in body], float).reshape(len(body), columns).T
        )
        entries = [token.split(":") for line in body for token in line[columns:]]
        indices = np.array([int(index) for index, _ in entries], int)
        values = np.array([float(value) for _, value in entries])
        if indices.min(initial=0) < 0 or not all(
            np.isfinite(a).all() for a in (values, coefficients, intercepts)
        ):
            raise ValueError("it has a negative index, or a number that is not finite")
        limits.FEATURE_INDEX.check(indices.max(initial=0))
        starts = np.cumsum([0, *(len(line) - columns for line in body)])
        self.first_index = int(indices.min(initial=1))
        shape = len(body), indices.max(initial=1) + 1 - self.first_index
        self.vectors = to_canonical_csr(
            csr_matrix((values, indices - self.first_index, starts), shape)
        )
        self.layout = LibsvmLayout(np.arange(len(body)), counts, coefficients, intercepts)

    def align_columns(self, X: NewRows) -> tuple[RealArray, Matrix]:
        """
        Return the rows of ``X`` and the support vectors, padded with zeros to the same columns.
        """
        points, vectors = validate_matrix([X] if is_one_row(X) else X), RealArray(self.vectors)
        if not self.kernel.has_coordinates:
            serials = self.vectors[:, 0].toarray().astype(int) - 1
            if points.first_index == 0:  # LIBSVM's own files put a serial number first
                points = points.select_columns(np.arange(1, points.values.shape[1]))
            if serials.max(initial=0) >= points.values.shape[1]:
                raise ValueError(
                    f"X needs a column for each of {serials.max() + 1} training rows or more"
                )
            return points, serials
        shift = 0 if points.first_index is None else points.first_index - self.first_index
        required_count, column_count = self.vectors.shape[1], points.values.shape[1]
        if points.first_index is None and column_count < required_count:
            raise ValueError(f"X has {column_count} columns, but the model uses {required_count}")
        width = max(column_count + max(shift, 0), required_count + max(-shift, 0))
        vectors = vectors.pad_columns(max(-shift, 0), width)
        return points.pad_columns(max(shift, 0), width), vectors.values

    def build_predictor(self, X: NewRows) -> tuple[Predictor, Matrix]:
        """Return a predictor with labels in increasing order, and ``X`` aligned for it."""
        points, vectors = self.align_columns(X)
        coefficients, biases = self.layout.to_expansion_arrays()
        rule: DecisionRule = RegressionRule() if self.family == "regression" else NoveltyRule()
        if self.labels is not None:
            rule = VotingRule.from_classes(np.sort(self.labels), range(len(self.labels)))
            pairs = np.array(list(itertools.combinations(self.labels, 2)))
            order = np.lexsort((pairs.max(axis=1), pairs.min(axis=1)))
            signs = np.sign(pairs[:, 1] - pairs[:, 0])[order]
            if is_sparse(coefficients):
                coefficients = coefficients[:, order].multiply(signs).tocsr()
            else:
                coefficients = coefficients * signs
            biases = biases[order] * signs + 0
        expansion = KernelExpansion(self.kernel, biases, vectors, coefficients, is_compiled=True)
        return Predictor(expansion, rule), points.values

    def decision_function(self, X: NewRows) -> SageMatrix | FreeModuleElement | Scalar:
        """
        Return the decision values; of two classes, the larger label is positive.

        EXAMPLES::

            sage: from sage_svm import *
            sage: path = tmp_filename()
            sage: ClassificationProblem([[0], [4]], [3, 7]).solve().save(path, format='libsvm')
            sage: load_model(path).decision_function([[4]])  # abs tol 1e-12
            (1.0)
        """
        predictor, rows = self.build_predictor(X)
        values = predictor.compute_values(rows)
        is_single = values.shape[1] == 1
        result = sage.vector(values[:, 0].copy()) if is_single else sage.matrix(sage.RDF, values)
        return result[0] if is_one_row(X) else result

    def predict(self, X: NewRows) -> list[float] | float:
        """
        Return a list of what ``svm-predict`` gives, except that ties follow our own rule.

        EXAMPLES::

            sage: from sage_svm import *
            sage: path = tmp_filename()
            sage: ClassificationProblem([[0], [4]], [3, 7]).solve().save(path, format='libsvm')
            sage: load_model(path).predict([[1], [3]])
            [3, 7]
        """
        predictor, rows = self.build_predictor(X)
        predictions = predictor.predict(rows).tolist()
        return predictions[0] if is_one_row(X) else predictions

    def score(self, X: NewRows, y: Column) -> Scalar:
        """
        Return the accuracy, or for regression `R^2`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: path = tmp_filename()
            sage: ClassificationProblem([[0], [4]], [3, 7]).solve().save(path, format='libsvm')
            sage: load_model(path).score([[1], [3]], [3, 3])
            0.5
        """
        predictor, rows = self.build_predictor(X)
        return sage.RDF(predictor.score(rows, y))

    def _build_sections(self) -> list[Section]:
        vectors = format_count(self.vectors.shape[0], "support vector")
        return [Section(f"LIBSVM {self.svm_type} model with {self.kernel!r} and {vectors}")]


_SAMPLE_SIZE = 500


def _describe_incompatibility(spec: ProblemSpec, solutions: Sequence[Solution]) -> str | None:
    rule = spec.rule
    if spec.object_encoder:
        return "its rows are numbers, not objects"
    if spec.kernel.name not in LIBSVM_KERNELS:
        return f"it has no {spec.kernel.name or 'user-defined'} kernel"
    schema = spec.table_encoder.get_schema()
    if schema.imputes or schema.has_categories:
        return "it cannot store categories or imputed values"
    if spec.scale:
        return "it cannot store the scaling; scale the rows first"
    if spec.formulation.diagonal:
        return "its decision functions have no term in K(x, x)"
    if isinstance(rule, VotingRule):
        if not all(
            isinstance(v, numbers.Real) and float(v) % 1 == 0 and abs(float(v)) < 2**31
            for v in rule.classes
        ):
            return "its labels must be integers"
        if len(solutions) != rule.function_count or rule.is_one_vs_rest:
            return "it stores only complete one-against-one models"
    if not all(_is_accurate_in_float64(spec, solution) for solution in solutions):
        return (
            "it has only multipliers in double precision, whose sum would lose this model to "
            "rounding; centre and scale the rows first"
        )
    return None


def _is_accurate_in_float64(spec: ProblemSpec, solution: Solution) -> bool:
    """Return whether float64 coefficients reproduce the weights or the extended function."""
    X, kernel, rows = spec.rows.values, spec.fitted_kernel, solution.rows
    if solution.weights is None and solution.extended is None:
        return True
    largest_row = rows[kernel.diagonal(X)[rows].argmax()]
    sample = X[np.append(rows[:: 1 + len(rows) // _SAMPLE_SIZE], largest_row)]
    vectors = kernel.centres(X, rows[solution.support])
    coefficients, biases = solution.coefficients[solution.support], np.array([solution.bias])
    written = KernelExpansion(kernel, biases, vectors, coefficients).compute_values(sample)
    expected = KernelExpansion.from_solutions(kernel, X, [solution]).compute_values(sample)
    sizes = np.abs(expected)
    sizes = sizes.clip(compute_median(sizes[sizes > 0]) if sizes.any() else 0)
    return bool((np.abs(written - expected) <= MAX_RELATIVE_ERROR * sizes).all())


def _format_sigmoid_lines(
    rule: VotingRule, solutions: Sequence[Solution], calibration: Calibration
) -> list[str]:
    """LIBSVM's probability of a pair's first class is 1 / (1 + exp(A g + B)), g = -f / margin."""
    indices, pairs = get_pair_indices(rule)
    if len(indices) < pairs:
        raise ValueError("LIBSVM's format cannot store probabilities with a class of weight 0")
    A = -calibration.slopes * [get_margin_scale(solution.margin) for solution in solutions]
    lines = {"probA": A, "probB": calibration.intercepts}
    return [" ".join([name, *map(repr, line.tolist())]) for name, line in lines.items()]


def format_libsvm_model(
    spec: ProblemSpec, solutions: Sequence[Solution], calibration: Calibration | None
) -> str:
    """Return the text of a LIBSVM model file, with every float at full precision."""
    reason = _describe_incompatibility(spec, solutions)
    if reason:
        raise ValueError(f"this model does not fit LIBSVM's format: {reason}")
    formulation, kernel, rule = spec.formulation, spec.fitted_kernel, spec.rule
    layout = LibsvmLayout.from_solutions(solutions, spec.rule, spec.sample.target)
    types = [name for name, family in LIBSVM_TYPES.items() if family == formulation.family]
    kind = types[-1 if "nu" in formulation.options() else 0]
    header = [f"svm_type {kind}", f"kernel_type {LIBSVM_KERNELS[str(kernel.name)]}"]
    for name in kernel.parameters():
        value = getattr(kernel, name)
        header.append(f"{name} {value if name == 'degree' else float(value)!r}")
    header += [f"nr_class {max(len(layout.counts), 2)}", f"total_sv {len(layout.support)}"]
    intercepts = layout.intercepts
    if formulation.has_rows_on_boundary:
        # svm-predict must find f > 0 on the boundary, however it rounds.
        lengths = np.sqrt(np.abs(kernel.diagonal(spec.rows.values)[layout.support]))
        terms = (layout.coefficients[0] * lengths).sum() * compute_median(lengths)
        intercepts = intercepts + SUMMATION_ERROR * (terms + np.abs(intercepts))
    header.append("rho " + " ".join(map(repr, (-intercepts).tolist())))
    if isinstance(rule, VotingRule):
        header.append("label " + " ".join(str(int(label)) for label in rule.classes))
        if calibration:
            header += _format_sigmoid_lines(rule, solutions, calibration)
        header.append("nr_sv " + " ".join(map(str, layout.counts)))
    if not kernel.has_coordinates:
        vectors = [[f"0:{row + 1}"] for row in layout.support]
    else:
        table = to_canonical_csr(spec.rows.values[layout.support]).tolil()
        first = 0 if spec.points.first_index == 0 else 1
        vectors = [
            [f"{j + first}:{float(value)!r}" for j, value in zip(indices, values, strict=True)]
            for indices, values in zip(table.rows, table.data, strict=True)
        ]
    lines = (
        " ".join([*map(repr, c), *v])
        for c, v in zip(layout.coefficients.T.tolist(), vectors, strict=True)
    )
    return "\n".join([*header, "SV", *lines, ""])
