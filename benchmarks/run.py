"""``make bench``: print the tables of docs/performance.md. Arguments select sections by name."""

from __future__ import annotations

import importlib.metadata
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

import baselines
import object_kernels
import parametric
import processes
import sage_interface
import shapes
import verification
from common import DATA_DIRECTORY

SECTIONS = {
    "gaussian": baselines.report_gaussian,
    "variants": baselines.report_variants,
    "hard_shapes": shapes.report_worst_case_shapes,
    "grid": shapes.report_random_shapes,
    "linear": baselines.report_linear,
    "linear_defaults": baselines.report_linear_defaults,
    "small": baselines.report_overhead,
    "objects": object_kernels.report_graph_kernels_and_sums,
    "recipe": sage_interface.report_linear_solve,
    "interfaces": sage_interface.report_interfaces,
    "verifying": verification.report_verification,
    "proved_against_peers": verification.report_verified_fits,
    "proved_labels": verification.report_proved_labels,
    "proofs": sage_interface.report_exact_computations,
    "symbol": parametric.report_parametric_solutions,
    "selection": sage_interface.report_grid_search,
    "evaluation": sage_interface.report_evaluation,
    "memory": processes.report_memory,
    "growth": processes.report_scaling,
    "start": processes.report_cold_starts,
    "reading": processes.report_file_reading,
}


def _get_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:  # intelex exists only for x86-64
        return "not installed"


if __name__ == "__main__":
    if unknown_names := [name for name in sys.argv[1:] if name not in SECTIONS]:
        sys.exit(f"Unknown section {unknown_names[0]!r}. The sections are: {' '.join(SECTIONS)}")
    if not DATA_DIRECTORY.is_dir():
        sys.exit(f"The public data sets are not in {DATA_DIRECTORY}; see docs/performance.md.")
    packages = ("scikit-learn", "scikit-learn-intelex", "numba", "numpy", "cvxopt")
    versions = [f"{package} {_get_version(package)}" for package in packages]
    print(f"{os.cpu_count()} cores; {', '.join(versions)}")
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
