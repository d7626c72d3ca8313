"""The source digest that keys Numba's cache of the compiled loops."""

import ast
import shutil
from pathlib import Path

import pytest

import sage_svm
from sage_svm.kernels import compiled_loops, simd
from sage_svm.solvers import compiled_smo

PACKAGE_DIRECTORY = Path(sage_svm.__file__).parent
LOOP_FILES = [Path(module.__file__) for module in (compiled_loops, compiled_smo)]


def test_loop_files_are_the_only_users_of_compile_loop():
    users = {
        path for path in PACKAGE_DIRECTORY.rglob("*.py") if "@compile_loop" in path.read_text()
    }
    assert users == set(LOOP_FILES)


@pytest.mark.parametrize("path", [*LOOP_FILES, *simd.SHARED_SOURCES], ids=lambda path: path.name)
def test_compiled_code_imports_only_from_digested_files(path):
    digested_modules = {f"sage_svm.kernels.{source.stem}" for source in simd.SHARED_SOURCES}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("sage_svm"):
            is_annotation_only = [alias.name for alias in node.names] == ["Array"]
            assert is_annotation_only or node.module in digested_modules


@pytest.mark.parametrize(
    ("edited_name", "expected_change"),
    [
        ("simd.py", True),
        ("compiled_forms.py", True),
        ("compiled_loops.py", True),
        ("compiled_smo.py", False),
    ],
)
def test_digest_depends_only_on_shared_sources_and_own_file(
    edited_name, expected_change, tmp_path, monkeypatch
):
    for path in [*LOOP_FILES, *simd.SHARED_SOURCES]:
        shutil.copy(path, tmp_path)
    monkeypatch.setattr(simd, "SHARED_SOURCES", [tmp_path / p.name for p in simd.SHARED_SOURCES])
    original = simd.compute_source_digest(tmp_path / "compiled_loops.py")
    with (tmp_path / edited_name).open("a") as file:
        file.write("# edited\n")
    edited = simd.compute_source_digest(tmp_path / "compiled_loops.py")
    assert (edited != original) == expected_change


def test_compiled_function_name_ends_with_digest():
    digest = simd.compute_source_digest(Path(compiled_smo.__file__))
    assert compiled_smo.run_smo.py_func.__qualname__ == f"run_smo_{digest}"
