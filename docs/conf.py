"""Sphinx settings. The source directory is the checkout, so relative links work there too."""

import shutil
from pathlib import Path

import sage.all  # noqa: F401  (must come before any other Sage module)
from sphinx.application import Sphinx

import sage_svm

project, release = "sage_svm", sage_svm.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.mathjax"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst", "notebooks/*.ipynb"]
exclude_patterns = [".*", "build"]
html_theme, html_title = "furo", "sage_svm"
html_show_copyright = html_copy_source = False

default_role, highlight_language = "math", "none"
# scikit-learn adds these methods, whose docstrings link to its own docs.
_ROUTING_METHODS = "set_fit_request, set_score_request"
autodoc_default_options = {
    "members": True,
    "member-order": "bysource",
    "exclude-members": _ROUTING_METHODS,
}
autodoc_typehints = "none"
add_module_names = False

myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
myst_fence_as_directive = ["math"]
myst_update_mathjax = False  # otherwise MathJax skips the notebooks' output
nb_execution_timeout, nb_execution_raise_on_error, nb_execution_in_temp = 300, True, True
nb_ipywidgets_js: dict[str, object] = {}
nb_mime_priority_overrides = [("html", "application/vnd.jupyter.widget-view+json", None)]

_PAGES_BY_CAPTION = {
    "Manual": "docs/guide docs/teaching docs/mathematics docs/certificates docs/files docs/limits "
    "docs/performance docs/migrating",
    "Lessons": "notebooks/*",
    "Reference": "docs/reference docs/rounding docs/formats",
    "For developers": "docs/architecture CHANGELOG",
}


def _append_toctrees(_: Sphinx, page: str, source: list[str]) -> None:
    for caption, pages in _PAGES_BY_CAPTION.items() if page == root_doc else ():
        lines = [
            "```{toctree}",
            ":hidden:",
            ":glob:",
            f":caption: {caption}",
            *pages.split(),
            "```",
        ]
        source[0] += "\n" + "\n".join(lines) + "\n"


def _copy_readme_to_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copyfile(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    """Make the README the front page."""
    app.set_html_assets_policy("always")  # Sphinx does not see the formulas in outputs
    app.connect("source-read", _append_toctrees)
    app.connect("build-finished", _copy_readme_to_index)
