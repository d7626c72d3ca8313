"""
Sections of text and tables, and the base class of objects that display as sections.

A section is laid out as plain text, as HTML, as LaTeX in math mode for ``latex()`` and MathJax, or
as paragraphs of a document that pdflatex compiles with its basic packages.
"""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sage.all as sage
from sage.misc.latex import common_varnames

from sage_svm.utils.files import PathLike, write_atomically
from sage_svm.utils.formatting import (
    MAX_DISPLAYED_ROWS,
    estimate_cell_width,
    format_html,
    format_math_mode_lines,
    format_text_lines,
    format_text_mode,
)
from sage_svm.utils.progress import track_progress

_TERMINAL_WIDTH = 72  # characters of a formula on one line
_MIN_CELL_WIDTH = 20  # no cell is wrapped to a smaller width
_PAGE_WIDTH = 62  # digits that fit across LaTeX's default page, inside two arrays
_MAX_TABULAR_ROWS = 20  # a tabular environment cannot break across pages
_MAX_SHORT_WIDTH = 36  # digits of a formula that may share its line
_DISPLAY = r"\displaystyle "
_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\usepackage[margin=25mm]{geometry}
\usepackage{amsmath,amssymb,graphicx}
\raggedright\raggedbottom
\setlength{\parskip}{1ex}
\setlength{\lineskip}{1ex}
\setlength{\lineskiplimit}{0.5ex}
\renewcommand{\arraystretch}{1.4}
% Shrink what is too wide for the page.
\newcommand{\fitted}[1]{\sbox0{#1}%
  \ifdim\wd0>\linewidth\resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi}
% Formulas with their labels in the margin.
\newenvironment{formulas}[1]{\list{}{\settowidth{\labelwidth}{#1}\setlength{\labelsep}{1em}%
  \setlength{\leftmargin}{\dimexpr\labelwidth+\labelsep+1em\relax}%
  \setlength{\itemsep}{0.3ex}\setlength{\parsep}{0pt}%
  \renewcommand{\makelabel}[1]{##1\hfil}}}{\endlist}
% Give a character that this LaTeX does not know something to stand for it.
\newcommand{\unknown}[3]{\ifdefined\DeclareUnicodeCharacter
  \ifcsname u8:\detokenize{#1}\endcsname\else\DeclareUnicodeCharacter{#2}{#3}\fi\fi}
"""


@dataclass(frozen=True)
class Section:
    """A heading, prose, a table and a note. With ``header``, the first row names the columns."""

    heading: str = ""
    prose: str = ""
    rows: Sequence[Sequence[object]] = ()
    header: bool = False
    note: str = ""

    def to_text(self) -> str:
        """Format the section as plain text."""
        cells: list[Sequence[str]] = []
        for row in self.rows:
            lines = [format_text_lines(cell, _TERMINAL_WIDTH) for cell in row]
            lines = [[first, *(f"  {line}" for line in others)] for first, *others in lines]
            cells += itertools.zip_longest(*lines, fillvalue="")
        columns = range(max(map(len, cells), default=0))
        widths = [max((len(r[j]) for r in cells if len(r) > j + 1), default=0) for j in columns]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        heading = " ".join(self.heading.splitlines())
        return "\n".join(line for line in (heading, self.prose, *table, self.note) if line)

    def to_latex(self) -> list[str]:
        """Format the section as lines of a LaTeX array."""

        def format_paragraph(text: str) -> list[str]:
            return format_math_mode_lines(text, _PAGE_WIDTH) if text else []

        lines = [*format_paragraph(self.heading), *format_paragraph(self.prose)]
        lines += _format_latex_arrays(self.rows) if self.rows else []
        return lines + format_paragraph(self.note)

    def to_html(self) -> str:
        """Format the section as HTML."""
        rows = ""
        for index, row in enumerate(self.rows):
            tag = "th" if self.header and not index else "td"
            cells = "".join(
                f'<{tag} style="{_get_cell_style(cell)}">{format_html(cell)}</{tag}>'
                for cell in row
            )
            rows += f'<tr style="background:none">{cells}</tr>'
        heading = f"<div><b>{format_html(self.heading)}</b></div>" if self.heading else ""
        style = "margin:0.3em 0 0.8em 1em;font-size:inherit;table-layout:auto"
        table = f'<table style="{style}">{rows}</table>' if rows else ""
        return f"<div>{heading}{format_html(self.prose)}{table}{format_html(self.note)}</div>"


def _get_cell_style(cell: object) -> str:
    """Return a cell's CSS. Short labels do not wrap, so that long formulas do."""
    is_label = isinstance(cell, str) and len(cell) <= 25
    style = "text-align:left;max-width:none;padding:0.25em 0.6em"
    return f"{style};white-space:nowrap" if is_label else style


def _format_latex_table(environment: str, rows: Sequence[Sequence[str]], row_gap: str = "") -> str:
    """Format LaTeX cells as an ``array``, or as a ``tabular`` with a rule below the first row."""
    lines = [" & ".join(row) for row in rows]
    if environment == "array":
        body = " " + rf" \\{row_gap} ".join(lines) + " "
    else:
        body = f"\n{lines[0]} \\\\ \\hline\n" + "".join(f"{line} \\\\\n" for line in lines[1:])
    columns = "l" * max(map(len, rows), default=1)
    return rf"\begin{{{environment}}}{{{columns}}}{body}\end{{{environment}}}"


def _find_wrap_width(widths: Sequence[float]) -> int | None:
    """Return the largest wrap width at which columns of these ``widths`` fit the page, if any."""
    for wrap_width in range(_PAGE_WIDTH, _MIN_CELL_WIDTH - 1, -1):
        if sum(min(width, wrap_width + 2) + 2 for width in widths) <= _PAGE_WIDTH:
            return wrap_width
    return None


def _format_latex_arrays(rows: Sequence[Sequence[object]]) -> list[str]:
    """Split a table's columns over arrays that fit the page, each repeating the first column."""
    columns = itertools.zip_longest(*rows, fillvalue="")
    widths = [max(map(estimate_cell_width, column)) for column in columns]
    column_count = len(widths)
    while column_count > 2 and _find_wrap_width(widths[:column_count]) is None:
        column_count -= 1
    wrap_width, lines = _find_wrap_width(widths[:column_count]) or _MIN_CELL_WIDTH, []
    for row in rows:
        cells = [format_math_mode_lines(cell, wrap_width) for cell in row[:column_count]]
        for k, line in enumerate(itertools.zip_longest(*cells)):
            start = rf"{_DISPLAY}\quad " if k else _DISPLAY
            lines.append([start + cell if cell else "" for cell in line])
    arrays = [r"\quad" + _format_latex_table("array", lines, "[1ex]")]
    if column_count < len(widths):
        arrays += _format_latex_arrays([[row[0], *row[column_count:]] for row in rows])
    return arrays


def truncate_rows(
    rows: Sequence[Any],
    max_rows: int = MAX_DISPLAYED_ROWS,
    get_cells: Callable[[Any], Sequence[object]] = list,
) -> list[Sequence[Any]]:
    """Return the cells of the first ``rows`` and the last, and count those past ``max_rows``."""
    if len(rows) <= max_rows:
        return [*map(get_cells, rows)]
    omitted = [f"({len(rows) - max_rows + 1:,} more)"]
    return [*map(get_cells, rows[: max_rows - 2]), omitted, get_cells(rows[-1])]


def format_count(count: int, noun: str) -> str:
    """Format ``count`` with the singular or plural of ``noun``."""
    plural = noun + ("es" if noun.endswith("s") else "s")
    return f"{count:,} {noun if count == 1 else plural}"


class Displayable(sage.SageObject):
    """A Sage object whose text, LaTeX and HTML representations come from its sections."""

    def _build_sections(self) -> list[Section]:
        raise NotImplementedError

    def save(self, filename: PathLike, compress: bool = True) -> None:
        """
        Write a Sage object file, atomically. Its name gets the ending ``.sobj``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P, path = ClassificationProblem([[0], [3]], [0, 1]), tmp_filename(ext='.sobj')
            sage: P.save(path)
            sage: load(path) == P
            True
        """
        content = self.dumps(compress)
        with write_atomically(str(filename).removesuffix(".sobj") + ".sobj") as file:
            file.write(content)

    dump = save  # Sage's would call a subclass's save, which writes another format

    @track_progress("describing")
    def _repr_(self) -> str:
        return "\n".join(section.to_text() for section in self._build_sections())

    @track_progress("describing")
    def _latex_(self) -> str:
        rows = [[line] for section in self._build_sections() for line in section.to_latex()]
        return _format_latex_table("array", rows)

    def _repr_latex_(self) -> str:
        return rf"$\displaystyle {self._latex_()}$"

    @track_progress("describing")
    def _repr_html_(self) -> str:
        return "".join(section.to_html() for section in self._build_sections())


class SectionList(Displayable):
    """A displayable list of sections."""

    def __init__(self, sections: list[Section]) -> None:
        self.sections = sections

    def _build_sections(self) -> list[Section]:
        return self.sections


def format_heading(text: str, level: str = "section") -> str:
    """Format an unnumbered heading of a document."""
    return rf"\{level}*{{{format_text_mode(text)}}}"


def format_picture(file: str) -> str:
    """Format the inclusion of an image ``file`` in a document."""
    size = r"width=0.8\linewidth,height=0.36\textheight,keepaspectratio"
    return rf"\begin{{center}}\includegraphics[{size}]{{{file}}}\end{{center}}"


def _is_short(cells: Sequence[object]) -> bool:
    return len(cells) == 1 and estimate_cell_width(cells[0]) <= _MAX_SHORT_WIDTH


def _format_formula_list(rows: Sequence[Sequence[object]]) -> str:
    """Format labelled formulas. Consecutive short ones without a label share a line."""
    widest = max((row[0] for row in rows), key=estimate_cell_width)
    lines = [rf"\begin{{formulas}}{{{format_text_mode(widest, _DISPLAY)}}}"]
    for k, (label, *cells) in enumerate(rows):
        if label or not k:
            lines.append(rf"\item[{{{format_text_mode(label, _DISPLAY)}}}]")
        else:
            is_same_line = _is_short(cells) and _is_short(rows[k - 1][1:])
            lines[-1] += r",\qquad" if is_same_line else r"\\"
        text = r" \quad ".join(format_text_mode(cell, _DISPLAY) for cell in cells)
        lines.append(rf"\mbox{{{text}}}" if _is_short(cells) else text)
    return "\n".join([*lines, r"\end{formulas}"])


def format_section(section: Section) -> list[str]:
    """Format a section as paragraphs of a document. A long table repeats its header."""
    parts = [format_heading(section.heading, "subsection")] if section.heading else []
    parts.append(format_text_mode(section.prose))
    if section.rows and section.header:
        header, *rows = ([*map(format_text_mode, row)] for row in section.rows)
        for batch in itertools.batched(rows, _MAX_TABULAR_ROWS, strict=False):
            table = _format_latex_table("tabular", [header, *batch])
            parts.append(f"\\begin{{center}}\n\\fitted{{{table}}}\n\\end{{center}}")
    elif section.rows:
        parts.append(_format_formula_list(section.rows))
    return [part for part in (*parts, format_text_mode(section.note)) if part]


def _format_fallback_character(character: str) -> str:
    """Return a Greek letter in math mode, and any other character as its code point."""
    words = unicodedata.name(character, "").replace("LAMDA", "LAMBDA").split(" ")
    name = words[-1].title() if "CAPITAL" in words else words[-1].lower()
    if words[0] == "GREEK" and len(words) == 4 and name in common_varnames:
        return rf"\ensuremath{{\{name}}}"
    return f"[U+{ord(character):04X}]"


def format_document(title: str, parts: Iterable[str]) -> str:
    """Return the source of a complete document."""
    heading = rf"\begin{{center}}\Large {format_text_mode(title)}\end{{center}}"
    body = "\n\n".join([heading, *parts])
    non_ascii = sorted(set(itertools.filterfalse(str.isascii, body)))
    declarations = "".join(
        f"\\unknown{{{c}}}{{{ord(c):04X}}}{{{_format_fallback_character(c)}}}\n" for c in non_ascii
    )
    return f"{_PREAMBLE}{declarations}\n\\begin{{document}}\n\n{body}\n\n\\end{{document}}\n"
