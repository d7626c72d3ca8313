"""Discovery of formulation modules. Each test runs in a new interpreter, with an empty registry."""

import subprocess
import sys

import pytest

from sage_svm.formulations.base import FORMULATIONS

NEW_FORMULATION = """
from dataclasses import dataclass

from sage_svm.formulations.hinge import Hinge


@dataclass(frozen=True)
class NewLoss(Hinge, name="new_loss"):
    loss = "new"
"""


def run_python(*statements):
    """Run ``statements`` in a subprocess, and return its standard output."""
    command = [sys.executable, "-c", "\n".join(statements)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_new_module_is_discovered_without_editing_another_file(tmp_path):
    (tmp_path / "new_loss.py").write_text(NEW_FORMULATION)
    output = run_python(
        "from sage_svm import formulations",
        f"formulations.__path__.append({str(tmp_path)!r})",
        "from sage_svm.formulations.base import select_formulation",
        "print(select_formulation('classification', 'new', {'C': 2}).name)",
    )
    assert output == "new_loss"


def test_class_defined_after_first_lookup_is_registered():
    output = run_python(
        "from sage_svm.formulations.base import FORMULATIONS",
        "assert 'new_loss' not in FORMULATIONS",
        NEW_FORMULATION,
        "print(FORMULATIONS['new_loss'] is NewLoss)",
    )
    assert output == "True"


@pytest.mark.parametrize("module", ["base", "squared_hinge", "user_defined"])
def test_registry_order_is_independent_of_first_import(module):
    output = run_python(
        f"import sys, sage_svm.formulations.{module}",
        "from sage_svm.formulations.base import FORMULATIONS",
        "print(*(cls.loss for cls in FORMULATIONS.values() if cls.loss))",
        "assert 'sage' not in sys.modules",
    )
    assert output.split() == [cls.loss for cls in FORMULATIONS.values() if cls.loss]
