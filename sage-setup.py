#!/usr/bin/env python3
"""
Install sage_svm into a Sage, compile it, and check it.

The target is the Sage that you name, or else the one that runs this script, or else the `sage` on
your PATH. With none of those, Sage is installed from the passagemath wheels into .venv beside this
script, on a Python that those wheels support.

With --editable, the Sage imports the package from this directory, so edits take effect at once.
"""

# The user's python3 runs this file whatever its version, so it must run on Python 3.6.

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Iterator, NamedTuple

# `sage sage-setup.py` may run this file with exec(), which sets neither __file__ nor sys.argv.
ROOT = Path(sys._getframe().f_code.co_filename).resolve().parent
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
SELF_CHECK_STAMP = VENV / ".sage_svm-checked"
PINNED_PACKAGES = ("numpy", "scipy", "matplotlib", "cvxopt", "gmpy2")  # Sage is built against these

MIN_MINOR_VERSION = 12
PREFERRED_VERSION = (ROOT / ".python-version").read_text().strip()
"""The newest Python that passagemath and cvxopt have wheels for."""
VENV_VERSIONS = [
    f"3.{minor}" for minor in range(int(PREFERRED_VERSION.split(".")[1]), MIN_MINOR_VERSION - 1, -1)
]

WHEELS_ONLY_VERSION = "3.12"
"""On a later Python, passagemath's dependency memory_allocator has no wheel and is compiled."""

VERSION_SCRIPT = """
import sys, sysconfig
has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
print("%d.%d" % sys.version_info[:2] if sys.implementation.name == "cpython" and has_gil else "")
"""
COMPILER_SCRIPT = """
import os, shlex, subprocess, sysconfig
compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))
options = ["-fsyntax-only", "-I", sysconfig.get_path("include"), "-x", "c", "-"]
subprocess.run(compiler + options, input=b"#include <Python.h>", check=True)
"""
INSPECTION_SCRIPT = """
import importlib.metadata as metadata, importlib.util as util, json
package, sage = util.find_spec("sage_svm"), util.find_spec("sage")
print(json.dumps({
    "has_sage": bool(sage and util.find_spec("sage.all")),
    "package_file": package and package.origin,
    "versions": {str(d.name).lower(): d.version for d in metadata.distributions()},
}))
"""
REQUIREMENTS_SCRIPT = """
import importlib.metadata as metadata, pathlib, sys, tomllib
from packaging.requirements import Requirement
project = tomllib.loads(pathlib.Path(sys.argv[1]).read_text())["project"]
extras = [line for name in sys.argv[2:] for line in project["optional-dependencies"][name]]
for requirement in map(Requirement, project["dependencies"] + extras):
    if requirement.marker is None or requirement.marker.evaluate():
        if not requirement.specifier.contains(metadata.version(requirement.name), prereleases=True):
            sys.exit(1)
"""
SELF_CHECK_SCRIPT = """
import sage.all
import sage_svm.kernels.compiled_loops, sage_svm.solvers.compiled_smo
from sage_svm import *
from sage_svm.estimators import SVC
P = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1], C=sage.all.oo)
model = P.solve(exact=True)
assert 5 * model.bias() == -11 and model.verify().is_optimal(), model
X, y = moons()
gaussian_model = ClassificationProblem(X, y, kernel=GaussianKernel(1)).solve()
assert gaussian_model.predict(X) == SVC(gamma=1, tol=1e-6).fit(X, y).predict(X).tolist()
gaussian_model.plot().save(sage.all.tmp_filename(ext=".png"))
print("Self-check passed: solved, proved, compiled and drawn.")
"""
NO_PYTHON_MESSAGE = f"""\
Sage's wheels need Python {WHEELS_ONLY_VERSION} or, with a C compiler and Python's headers, any \
version up to {PREFERRED_VERSION}.
No such Python with a venv module is on your PATH, and none could be downloaded.
Install one with any of these commands, then run this again:

    uv python install {WHEELS_ONLY_VERSION}
    sudo apt install gcc python{PREFERRED_VERSION}-dev python{PREFERRED_VERSION}-venv
    brew install python@{PREFERRED_VERSION}

To use one that is not on your PATH: make PYTHON=/path/to/python{PREFERRED_VERSION}"""


class Installation(NamedTuple):
    """Whether an interpreter has Sage, the path of sage_svm, and each distribution's version."""

    has_sage: bool
    package_file: "str | None"
    versions: "dict[str, str]"


def get_environment(program: Path) -> "dict[str, str]":
    """Return the environment with ``program``'s directory first on PATH, and PYTHONSAFEPATH."""
    path = f"{program.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return {**os.environ, "PATH": path, "PYTHONSAFEPATH": "1"}


def run_step(description: str, python: Path, *arguments: "str | Path") -> None:
    """Run ``python`` with ``arguments``, and exit with a message if it fails."""
    print(f"== {description}", flush=True)
    if subprocess.call([str(python), *map(str, arguments)], env=get_environment(python)):
        advice = "" if python == VENV_PYTHON else " --venv installs a separate Sage."
        sys.exit(f"{description} failed; the cause is above.{advice}")


def read_output(program: Path, *arguments: "str | Path") -> "str | None":
    """Return a command's standard output, or ``None`` if it fails."""
    command, environment = [str(program), *map(str, arguments)], get_environment(program)
    try:
        output = subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return None
    return os.fsdecode(output).strip()


def inspect_installation(python: Path) -> Installation:
    """Return the packages that are installed for the interpreter ``python``."""
    output = read_output(python, "-c", INSPECTION_SCRIPT)
    return Installation(**json.loads(output)) if output else Installation(False, None, {})


def find_sage_python(sage: str) -> Path:
    """Return the interpreter of ``sage``: a Sage directory, a `sage` program or a Python."""
    path = Path(shutil.which(sage) or sage).expanduser().absolute()
    if path.is_dir():
        programs = (p for p in (path / "sage", path / "bin" / "sage") if p.is_file())
        path = next(programs, path / "bin" / "python")
    if not path.is_file():
        sys.exit(f"There is no Sage at {sage}.")
    if path.name.startswith("python"):
        return path
    output = read_output(path, "-c", "import sys; print(sys.executable)")
    if not output:
        sys.exit(f"{path} does not run as Sage. Run it to see the error, or use --venv.")
    return Path(output.splitlines()[-1])


def diagnose_python(python: Path, needs_compiler: bool = True) -> "str | None":
    """Return why Sage's wheels cannot be installed on an interpreter, or ``None`` if they can."""
    version = read_output(python, "-c", VERSION_SCRIPT)
    if version is None:
        return "its Python does not run"
    if version not in VENV_VERSIONS:
        return f"Sage has no wheels for its Python {version}".rstrip()
    needs_compiler = needs_compiler and version != WHEELS_ONLY_VERSION
    if needs_compiler and read_output(python, "-c", COMPILER_SCRIPT) is None:
        return f"its Python {version} needs a C compiler and Python's headers"
    return None


def diagnose_venv() -> "str | None":
    """Return why .venv must be rebuilt, or ``None`` if packages can be installed into it."""
    if SELF_CHECK_STAMP.exists():
        return diagnose_python(VENV_PYTHON, needs_compiler=False)
    names = inspect_installation(VENV_PYTHON).versions
    has_sage_wheels = any(name.startswith("passagemath") for name in names)
    reason = diagnose_python(VENV_PYTHON, needs_compiler=not has_sage_wheels)
    modules = ["pip" if "pip" in names else "ensurepip"] + ["sage.all", "cvxopt"] * has_sage_wheels
    if reason is None and read_output(VENV_PYTHON, "-c", f"import {', '.join(modules)}") is None:
        return "an earlier installation did not finish"
    return reason


def remove_venv() -> None:
    """Delete .venv. If it is a symbolic link, its target is kept."""
    if VENV.is_symlink() or VENV.is_file():
        VENV.unlink()
    elif VENV.exists():
        shutil.rmtree(VENV)


def find_supported_pythons() -> "list[Path]":
    """Return the interpreters that Sage's wheels support: this one, then the newest on PATH."""
    names = [f"python{version}" for version in VENV_VERSIONS] + ["python3"]
    on_path = [Path(directory, name) for name in names for directory in os.get_exec_path()]
    candidates = dict.fromkeys(path.resolve() for path in [Path(sys.executable), *on_path])
    return [path for path in candidates if path.is_file() and diagnose_python(path) is None]


def install_uv(directory: Path) -> "str | None":
    """Install uv into a directory with pip, and return its path; or ``None`` if that fails."""
    pip = ["-m", "pip", "install", "--only-binary=:all:", "--retries=0", "--timeout=10"]
    read_output(Path(sys.executable), *pip, "--target", directory, "uv")
    return shutil.which("uv", path=str(directory / "bin"))


def generate_venv_commands(scratch_directory: Path) -> "Iterator[list[str]]":
    """Yield commands that may create .venv. Those that download a Python come last."""
    for python in find_supported_pythons():
        yield [str(python), "-m", "venv", str(VENV)]
    versions = [PREFERRED_VERSION] * bool(shutil.which("cc")) + [WHEELS_ONLY_VERSION]
    uv = shutil.which("uv") or install_uv(scratch_directory)
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    for version in versions:
        if uv:
            yield [uv, "venv", "--quiet", "--seed", "--no-project", "--python", version, str(VENV)]
        if conda:
            options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
            yield [conda, "create", *options, "--prefix", str(VENV), f"python={version}", "pip"]


def prepare_venv() -> Path:
    """Return the Python of .venv, which is created or rebuilt if necessary."""
    if os.path.lexists(VENV):
        reason = diagnose_venv()
        if reason is None:
            return VENV_PYTHON
        print(f"== Rebuilding .venv, because {reason}", flush=True)
    with tempfile.TemporaryDirectory() as scratch_directory:
        for command in generate_venv_commands(Path(scratch_directory)):
            remove_venv()
            print(f"== Creating .venv with {command[0]}", flush=True)
            environment = {"UV_HTTP_RETRIES": "0", **os.environ}
            if not subprocess.call(command, env=environment) and diagnose_venv() is None:
                return VENV_PYTHON
            remove_venv()
    sys.exit(NO_PYTHON_MESSAGE)


def has_sage_module(python: Path) -> bool:
    """Return whether ``python`` finds ``sage.all``."""
    script = "import importlib.util as util; assert util.find_spec('sage.all')"
    return read_output(python, "-c", script) is not None


def select_python(arguments: argparse.Namespace) -> Path:
    """Return the Python to install into."""
    python = Path(sys.executable)
    if arguments.sage:
        python = find_sage_python(arguments.sage)
    elif arguments.venv:
        python = VENV_PYTHON
    elif not has_sage_module(python):
        use_sage_on_path = not VENV.exists() and shutil.which("sage")
        python = find_sage_python("sage") if use_sage_on_path else VENV_PYTHON
    if python.parent.parent == VENV:
        return prepare_venv()
    version_check = f"import sys; assert sys.version_info >= (3, {MIN_MINOR_VERSION})"
    if read_output(python, "-c", version_check) is None:
        sys.exit(
            f"{python} is older than Python 3.{MIN_MINOR_VERSION}. Upgrade that Sage, or install a "
            "separate one with: python3 sage-setup.py --venv"
        )
    return python


def read_sources(package: Path) -> "dict[Path, bytes]":
    """Return the contents of the source files in ``package``, by relative path."""
    return {file.relative_to(package): file.read_bytes() for file in package.rglob("*.py")}


def is_editable(installation: Installation) -> bool:
    """Return whether the package is imported from this directory."""
    file = installation.package_file
    return file is not None and Path(file).resolve().parents[1] == ROOT


def is_up_to_date(python: Path, installation: Installation, extras: "list[str]") -> bool:
    """Return whether this source is installed, with all its requirements."""
    file = installation.package_file
    return (
        file is not None
        and (python != VENV_PYTHON or SELF_CHECK_STAMP.exists())
        and read_sources(Path(file).parent) == read_sources(ROOT / "sage_svm")
        and read_output(python, "-c", REQUIREMENTS_SCRIPT, ROOT / "pyproject.toml", *extras) == ""
    )


def copy_sources(destination: Path) -> Path:
    """Copy the wheel's sources to ``destination``, which excludes stale build artifacts."""
    shutil.copytree(
        ROOT / "sage_svm", destination / "sage_svm", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copyfile(ROOT / name, destination / name)
    return destination


@contextlib.contextmanager
def lock_checkout() -> Iterator[None]:
    """Wait for any other editable install, since each writes sage_svm.egg-info here."""
    import fcntl

    with (ROOT / "pyproject.toml").open("r+") as file:  # NFS locks only files open for writing
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def install_package(
    python: Path, installation: Installation, extras: "list[str]", editable: bool
) -> None:
    """Install the package from wheels. An existing Sage keeps its ``PINNED_PACKAGES``."""
    versions = installation.versions
    if "pip" not in versions:
        run_step("Adding pip", python, "-m", "ensurepip")
    description = f"Installing into {python.parent.parent}"
    if not installation.has_sage:
        description += ", with Sage (a few minutes)"
    pinned = [name for name in PINNED_PACKAGES if name in versions and installation.has_sage]
    suffix = f"[{','.join(extras)}]" if extras else ""
    with tempfile.TemporaryDirectory() as directory:
        pins = Path(directory, "pins.txt")
        pins.write_text("".join(f"{name}=={versions[name]}\n" for name in pinned))
        pip = ["-m", "pip", "install", "--quiet", "--constraint", str(pins), "--only-binary=:all:"]
        if read_output(python, "-c", VERSION_SCRIPT) != WHEELS_ONLY_VERSION:
            pip.append("--no-binary=memory-allocator")
        if editable:
            # This mode puts the directory on sys.path. The default, an import hook, is shadowed by
            # any directory named sage_svm, such as the one Numba's cache keeps in site-packages.
            mode = "--config-settings=editable_mode=compat"
            with lock_checkout():
                run_step(description, python, *pip, mode, "--editable", f"{ROOT}{suffix}")
        else:
            source = copy_sources(Path(directory, "source"))
            run_step(description, python, *pip, f"{source}{suffix}")
    if python == VENV_PYTHON and SELF_CHECK_STAMP.exists():
        SELF_CHECK_STAMP.unlink()
    run_step("Compiling and checking", python, "-c", SELF_CHECK_SCRIPT)
    if python == VENV_PYTHON:
        SELF_CHECK_STAMP.touch()


def main() -> None:
    """Install the package, and then run the arguments of ``--then``, if any."""
    parser = argparse.ArgumentParser(description=__doc__)
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--sage", help="a Sage: its directory, its `sage` program or its Python")
    target.add_argument("--venv", action="store_true", help="use .venv even if there is a Sage")
    parser.add_argument("--editable", action="store_true", help="for developers: pip install -e")
    parser.add_argument("--extras", default="", help="any of dask,notebook,test,lint,doc,bench")
    parser.add_argument(
        "--then",
        nargs=argparse.REMAINDER,
        help="install only if out of date, then run Python on these arguments",
    )
    arguments = parser.parse_args(sys.argv[1:] if sys.argv[0].endswith("sage-setup.py") else [])
    if os.name == "nt":
        sys.exit("Sage needs Linux or macOS. On Windows, run this inside WSL; see the README.")
    python = select_python(arguments)
    installation = inspect_installation(python)
    extras = [extra for extra in arguments.extras.split(",") if extra]
    if python == VENV_PYTHON:
        extras.append("passagemath")
    elif not installation.has_sage:
        sys.exit(f"{python} has no Sage. Name another with --sage, or use --venv.")
    if not arguments.then:
        install_package(python, installation, extras, arguments.editable)
    else:
        # --then never replaces an editable install with a regular one.
        editable = arguments.editable or is_editable(installation)
        if editable != is_editable(installation) or not is_up_to_date(python, installation, extras):
            install_package(python, installation, extras, editable)
        sys.stdout.flush()
        os.execve(python, [str(python), *arguments.then], get_environment(python))
    print(f"Start Sage with {python.parent / 'sage'}, then: from sage_svm import *")


main()
