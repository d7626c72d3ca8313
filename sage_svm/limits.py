"""
The size limit of each costly call.

To raise a limit, at the cost of time or memory, assign to its ``most``.

EXAMPLES::

    sage: from sage_svm import limits
    sage: limits.DENSE_MATRIX.most
    2000
"""

from __future__ import annotations

from dataclasses import dataclass

from sage_svm.errors import SizeLimitError


@dataclass
class Limit:
    """The largest size ``most`` of the quantity ``counted``, and the advice for a larger one."""

    most: int
    counted: str
    alternative: str

    def check(self, size: int) -> None:
        """Raise ``SizeLimitError`` if ``size`` exceeds the limit."""
        if size > self.most:
            raise SizeLimitError(
                f"{size:,} {self.counted}: the limit is {self.most:,}. {self.alternative}"
            )


_FLOAT = "solve() and its verify() work in floating point at any size."

DENSE_MATRIX = Limit(2_000, "rows in a dense Sage matrix", "solve() does not need the matrix.")
DENSE_VECTOR = Limit(5_000_000, "entries in a Sage vector", "Use sage_svm.estimators for arrays.")
WRITTEN_OUT = Limit(
    100,
    "multipliers or features in a written-out derivation",
    "Use the textbook form, or dual().matrices().",
)
SYMBOLIC_ROWS = Limit(100, "rows of data that hold a symbol", "Give the symbol a value.")
SHEET_ROWS = Limit(
    100, "rows or features in a solution sheet", "Print the model and its verify() instead."
)
EXPRESSION = Limit(50_000, "terms in a symbolic expression", "Use decision_function().")
CVXOPT_KERNEL = Limit(5_000, "variables for cvxopt with a full kernel", "Use solver='auto'.")
NEWTON_FEATURES = Limit(4_000, "features for the Newton solver", "Use solver='auto'.")
EXACT_ENTRIES = Limit(5_000_000, "data entries in exact arithmetic", _FLOAT)
EXACT_FREE = Limit(500, "free support vectors in an exact solve", _FLOAT)
EXACT_KERNEL = Limit(30_000_000, "kernel values in exact or ball arithmetic", _FLOAT)
EXTENDED_WORK = Limit(
    80_000_000, "operations in extended precision", "Scale the features, or lower C."
)
PRECISION = Limit(
    100_000, "bits of precision", "The digits of a rational kernel's model are exact."
)
ALGEBRAIC = Limit(6, "distinct irrational numbers in exact arithmetic", _FLOAT)
_BY_THEOREM = "Linear, polynomial, Gaussian, Laplacian and Matern kernels need no such proof."
CHOLESKY = Limit(5_000, "rows in a proof that a kernel is positive semidefinite", _BY_THEOREM)
CONVEXITY = Limit(
    300, "rows in a proof that a singular Gram matrix is positive semidefinite", _BY_THEOREM
)
EXACT_PATH_ROWS = Limit(1_000, "rows in an exact path", "Use path(exact=False).")
PATH_ROWS = Limit(5_000, "rows in a path", "Use compare() or tune() on a list of C.")
PATH_PIECES = Limit(10_000, "pieces in a path", "Give a narrower range, as in path(1, 10).")
FEATURE_INDEX = Limit(
    20_000_000, "as a feature index", "Renumber the features so that the indices have no gaps."
)
EXPONENT = Limit(5_000, "as the exponent of a decimal number", "Use another unit.")
KERNEL_DEPTH = Limit(100, "levels of nesting in a kernel's formula", "Use PrecomputedKernel().")
KERNEL_DEGREE = Limit(
    1_000, "as the product of a kernel's nested powers", "Use PrecomputedKernel()."
)
FUNCTION_ROWS = Limit(5_000, "objects for a FunctionKernel", "A FeatureKernel takes any number.")
FEATURE_ENTRIES = Limit(
    100_000_000,
    "features of all the permutations",
    "Use a FunctionKernel that computes Kendall's tau, as scipy.stats.kendalltau does.",
)
REFINEMENTS = Limit(100, "rounds of refinement", "Few graphs gain from more than ten.")
RULE_TERMS = Limit(500, "terms to choose from in an integer rule", "Use fewer features.")
UNPACKED = Limit(
    250_000_000, "bytes more", "If it really holds that much, raise sage_svm.limits.UNPACKED.most."
)
CODED_ENTRIES = Limit(
    200_000_000, "entries once the categories are coded", "Leave out a column that has many."
)
NOISE_ENTRIES = Limit(
    25_000_000,
    "entries in the uniform noise that one class is scored against",
    "Compare settings with cross_validate(), which needs none.",
)
REFITS = Limit(200_000_000, "rows in all the refits of leave_one_out()", "Use cross_validate().")
CLASSES = Limit(1_000, "classes", "For a numeric target use RegressionProblem.")
