"""
The modules and names under which release 0.2.0 pickled classes that have since moved.

Unpickling imports a class's module by name. So each of those modules is registered as an alias,
which imports the present class only when a pickle asks for it.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
from types import ModuleType

_MOVED_CLASSES: dict[str, dict[str, str]] = {
    "data": {},
    "data.dataset": {"Dataset": "io.dataset:Dataset"},
    "data.points": {"Reals": "io.arrays:PickledRealArray"},
    "data.schema": {"Field": "io.schema:SchemaField", "Schema": "io.schema:Schema"},
    "learning": {},
    "learning.libsvm_layout": {"LibsvmLayout": "formulations.subproblem:LibsvmLayout"},
    "libsvm": {},
    "libsvm.reading": {"LibsvmModel": "models.libsvm_format:LibsvmModel"},
    # The parts of a Primal, which rebuilds all of them from its arguments.
    "symbolic.algebra": {"Algebra": "symbolic.expressions:VectorAlgebra"},
    "symbolic.dual": {"DerivedDual": "symbolic.duality:DerivedDual"},
    "symbolic.language": {"Language": "symbolic.validation:ExpressionValidator"},
    "symbolic.rewriting": {"Arguments": "symbolic.engine:PrimalArguments"},
}


def _import_class(classes: dict[str, str], name: str) -> object:
    if name not in classes:
        raise AttributeError(name)
    return pkgutil.resolve_name(f"sage_svm.{classes[name]}")


def register_aliases() -> None:
    """Add a module to ``sys.modules`` for each released module name that pickles contain."""
    for name, classes in _MOVED_CLASSES.items():
        module = sys.modules[f"sage_svm.{name}"] = ModuleType(f"sage_svm.{name}")
        vars(module).update(__path__=[], __getattr__=functools.partial(_import_class, classes))
