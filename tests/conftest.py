import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import sage.all  # noqa: F401  (must be imported before any other Sage module)

SHARED_DIRECTORY = Path(os.environ.get("SAGE_SVM_SHARED", Path(__file__).parents[2] / "shared"))


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run more randomized test cases")
    parser.addoption("--half", type=int, choices=[0, 1], help="run shard 0 or 1 of the tests")


# These directories are most sensitive to the Sage and scikit-learn versions; both shards run them.
UNSHARDED_DIRECTORIES = {"estimators", "models", "symbolic"}


def pytest_collection_modifyitems(config, items):
    shard_index = config.getoption("--half")
    if shard_index is not None:
        sharded_items = [
            item for item in items if item.path.parent.name not in UNSHARDED_DIRECTORIES
        ]
        deselected = sharded_items[1 - shard_index :: 2]
        config.hook.pytest_deselected(items=deselected)
        items[:] = [item for item in items if item not in deselected]


def skip_missing_dependency(reason):
    """Skip the test because an optional dependency is missing; fail it if ``CI`` is set."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    """Return the directory that contains the public data sets."""
    if not (SHARED_DIRECTORY / "data").exists():
        skip_missing_dependency(f"data directory {SHARED_DIRECTORY / 'data'} does not exist")
    return SHARED_DIRECTORY


@pytest.fixture(scope="session")
def public(shared):
    """Return a cached loader of public data sets by name."""
    from functools import cache

    from sage_svm import read_data

    return cache(lambda name: read_data(shared / "data" / f"{name}.svm.xz"))


@pytest.fixture(scope="session")
def post(shared):
    """Return the training and test split of the CS229 data in the blog post."""
    from sage_svm import read_data

    return read_data(shared / "data" / "cs229_q1.csv").split(0.7, shuffle=False)


@pytest.fixture
def libsvm(tmp_path):
    """Return a function that runs a LIBSVM command in ``tmp_path`` and parses its ``out`` file."""
    if not shutil.which("svm-train"):
        skip_missing_dependency("LIBSVM's svm-train and svm-predict are not installed")

    def run_command(command):
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
        return np.loadtxt(tmp_path / "out") if command.endswith("out") else None

    return run_command
