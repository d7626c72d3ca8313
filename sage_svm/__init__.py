"""
Support vector machines for SageMath, with proofs.

EXAMPLES::

    sage: from sage_svm import *
    sage: P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=oo)
    sage: model = P.solve(exact=True)
    sage: model.weights(), model.bias()
    ((2/5, 4/5), -11/5)
    sage: model.verify().is_optimal()
    True

Names are imported on first use, so that ``sage_svm.estimators`` never starts Sage. The kernels
are not listed here: they are discovered in ``sage_svm.kernels``.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

from sage_svm import released_names
from sage_svm.errors import require_sage

__version__ = "0.2.0"

_EXPORTS = (
    "sage_svm.problems.tasks.ClassificationProblem",
    "sage_svm.problems.tasks.RegressionProblem",
    "sage_svm.problems.tasks.NoveltyProblem",
    "sage_svm.problems.tasks.EnclosingBallProblem",
    "sage_svm.io.dataset.Dataset",
    "sage_svm.io.dataset.blobs",
    "sage_svm.io.dataset.moons",
    "sage_svm.io.reader.read_data",
    "sage_svm.models.loading.load_model",
    "sage_svm.problems.audit.audit",
    "sage_svm.model_selection.tuning.tune",
    "sage_svm.errors.NotSeparableError",
    "sage_svm.errors.IndefiniteKernelError",
    "sage_svm.errors.ConvergenceError",
    "sage_svm.errors.UndecidedTieError",
    "sage_svm.errors.SizeLimitError",
    "sage_svm.errors.NewCategoryWarning",
)
_MODULE_BY_NAME = {name: module for module, _, name in (path.rpartition(".") for path in _EXPORTS)}


def _find_kernels() -> Mapping[str, type]:
    from sage_svm.kernels.base import find_exported_kernels

    return find_exported_kernels()


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return [*_MODULE_BY_NAME, *_find_kernels()]
    if name in _MODULE_BY_NAME:
        try:
            return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
        except ImportError:
            require_sage()
            raise
    # Importing a submodule also calls this function, and must not import the kernels.
    if name[:1].isupper() and name in _find_kernels():
        return _find_kernels()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]


released_names.register_aliases()
