"""
sage-setup.py in a copy of the checkout, and importing the package from plain Python.

pip gets no index, so nothing is downloaded.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def checkout(tmp_path):
    for name in ("sage-setup.py", ".python-version", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sage_svm").mkdir()
    return tmp_path


def run_setup(checkout, **environment):
    """Run the installer, which must fail because pip has no index, and return its output."""
    environment = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": ""} | environment
    command = [sys.executable, checkout / "sage-setup.py", "--venv"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode
    return result.stdout + result.stderr


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def is_venv_python_supported(checkout):
    script = "import sys; print(sys.version_info[:2] >= (3, 12))"
    return subprocess.check_output([checkout / ".venv/bin/python", "-c", script]) == b"True\n"


@pytest.mark.parametrize(
    ("python_script", "reason"),
    [
        ("exit 127", "its Python does not run"),
        ('case "$2" in *version_info*) echo 3.15;; *) exit 1;; esac', "no wheels for its Python"),
    ],
)
def test_setup_rebuilds_venv_of_unusable_python(checkout, python_script, reason):
    write_program(checkout / ".venv/bin/python", python_script)
    output = run_setup(checkout)
    assert "Rebuilding .venv" in output and reason in output
    assert is_venv_python_supported(checkout)


def test_setup_rebuilds_venv_only_if_sage_is_partly_installed(checkout):
    run_setup(checkout)
    marker = checkout / ".venv" / "marker"
    marker.touch()
    assert "Rebuilding" not in run_setup(checkout) and marker.exists()

    metadata = next(checkout.glob(".venv/lib/*/site-packages")) / "passagemath_x-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: passagemath-x\nVersion: 1\n")
    assert "an earlier installation did not finish" in run_setup(checkout)
    assert not marker.exists()


@pytest.mark.skipif(sys.version_info < (3, 13), reason="this Python needs no compiler")
def test_setup_names_commands_when_no_python_can_install_sage(checkout):
    output = run_setup(checkout, PATH=str(checkout), CC="/bin/false")
    assert "uv python install 3.12" in output and "Installing" not in output
    assert not (checkout / ".venv").exists()


@pytest.mark.skipif(sys.version_info < (3, 13), reason="this Python needs no compiler")
def test_setup_asks_uv_for_python_that_needs_no_compiler(checkout):
    write_program(checkout / "bin/uv", f'echo "$@" >> {checkout}/calls; exit 1')
    run_setup(checkout, PATH=str(checkout / "bin"), CC="/bin/false")
    assert "--python 3.12" in (checkout / "calls").read_text()


def test_derivation_works_without_importing_sage_first():
    """Sage's symbolic functions fail if ``sage.symbolic`` is imported before ``sage.all``."""
    script = "from sage_svm import *; repr(RegressionProblem([[0], [1]], [0, 1]).derivation())"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)


def test_every_module_imports_sage_all_before_a_part_of_sage():
    for path in Path(__file__).parents[1].glob("sage_svm/**/*.py"):
        imports = re.findall(r"^(?:import|from) (sage\b\S*)", path.read_text(), re.MULTILINE)
        assert imports[:1] in ([], ["sage.all"]), path
