"""Run the installed scikit-learn's SVM test suite on the sage_svm estimators."""

import os
import re
import subprocess
import sys
from pathlib import Path


def test_sklearn_suite_passes_except_listed_differences(tmp_path):
    modules = [f"sklearn.svm.tests.test_{name}" for name in ("svm", "sparse")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "sklearn_substitution",
        "--pyargs",
        *modules,
    ]
    python_path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    result = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": python_path},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 155
