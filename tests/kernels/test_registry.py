"""Discovery of kernels, each case in a new interpreter."""

import subprocess
import sys

import pytest

import sage_svm
from sage_svm.kernels import create_kernel

NEW_KERNEL_SOURCE = """
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.compiled_forms import SQUARED

class CauchyKernel(Kernel, name="cauchy"):
    metric = SQUARED

    def profile(self, t, number, library):
        return 1 / (t + 1)

    def is_semidefinite(self):
        return True
"""


def run_python(*statements):
    command = [sys.executable, "-c", "\n".join(statements)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("base.create_kernel('cauchy')", "CauchyKernel()"),
        ("sage_svm.CauchyKernel()", "CauchyKernel()"),
        ("'CauchyKernel' in sage_svm.__all__", "True"),
        ("'cauchy' in base.list_standard_kernels()", "True"),
    ],
)
def test_kernel_in_new_module_is_discovered(expression, expected, tmp_path):
    (tmp_path / "cauchy.py").write_text(NEW_KERNEL_SOURCE)
    output = run_python(
        "import sage_svm; from sage_svm.kernels import base",
        f"sage_svm.kernels.__path__.append({str(tmp_path)!r})",
        f"print({expression})",
    )
    assert output == [expected]


def test_discovery_loads_neither_sage_nor_numba():
    assert not run_python(
        "import sys, sage_svm; dir(sage_svm)", "print(*sys.modules.keys() & {'sage', 'numba'})"
    )


def test_submodule_import_does_not_load_kernels():
    assert not run_python(
        "import sys; from sage_svm import errors",
        "print(*sys.modules.keys() & {'numpy', 'sage_svm.kernels'})",
    )


def test_imported_kernel_is_created_without_discovery():
    assert not run_python(
        "import sys; from sage_svm.kernels import create_kernel, standard; create_kernel('rbf')",
        "print(*sys.modules.keys() & {'sage_svm.kernels.matern'})",
    )


def test_registry_order_is_independent_of_first_import():
    names = run_python(
        "from sage_svm.kernels import base, matern", "print(*base.list_standard_kernels())"
    )
    assert names[:4] == ["linear", "polynomial", "gaussian", "laplacian"] and "matern" in names


def test_user_kernel_replaces_undiscovered_kernel_but_not_its_export():
    output = run_python(
        NEW_KERNEL_SOURCE.replace('"cauchy"', '"matern"'),
        "import sage_svm; from sage_svm.kernels import create_kernel",
        "print(sage_svm.MaternKernel.name, create_kernel('matern'))",
        "print(hasattr(sage_svm, 'CauchyKernel'))",
    )
    assert output == ["matern", "CauchyKernel()", "False"]


@pytest.mark.parametrize("name", ["Kernel", "SumKernel", "OnColumns", "CallableKernel"])
def test_internal_kernel_is_not_exported(name):
    assert name not in dir(sage_svm) and not hasattr(sage_svm, name)


@pytest.mark.parametrize("name", ["sum", "spectrum", "unknown", ["rbf"]])
def test_unselectable_name_is_rejected(name):
    with pytest.raises(ValueError, match=r"kernel must be one of 'linear', .*'matern'"):
        create_kernel(name)
