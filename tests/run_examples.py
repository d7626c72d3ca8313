"""Run the examples in the docstrings, the README and the docs through Sage's doctester."""

import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def get_doctest_command():
    sage = Path(sys.executable).with_name("sage")
    if sage.exists():
        usage = subprocess.run([sage, "--help"], capture_output=True, text=True).stdout
        if re.search(r"^\s*-t\b", usage, re.MULTILINE):
            return [sage, "-t"]
    return [sys.executable, "-m", "sage.doctest"]


with tempfile.TemporaryDirectory() as temporary_directory:
    # The doctester skips Markdown, so write each page's examples to a module docstring.
    doctest_files = []
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        blocks = re.findall(r"^```sage\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        assert blocks or page.name != "README.md", "README.md has no sage code blocks"
        if blocks:
            doctest_files.append(Path(temporary_directory, page.stem.replace("-", "_") + ".py"))
            doctest_files[-1].write_text(f'r"""\n{textwrap.indent("".join(blocks), "    ")}"""\n')
    command = [
        *get_doctest_command(),
        "--warn-long",
        "0",
        "--nthreads",
        "2",
        ROOT / "sage_svm",
        *doctest_files,
    ]
    sys.exit(subprocess.run(command, cwd=temporary_directory).returncode)
