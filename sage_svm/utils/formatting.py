"""
Numbers, formulas and text, formatted as plain text, LaTeX and HTML.

A string is always text, and is escaped in every output format. Any other value is mathematics.
"""

from __future__ import annotations

import html
import itertools
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

import sage.all as sage
from sage.modules.free_module_element import FreeModuleElement
from sage.rings.qqbar import AlgebraicReal
from sage.rings.real_arb import RealBall

from sage_svm.utils.typing import Scalar

type CellParts = tuple[str | Formula, ...]

MAX_DISPLAYED_ROWS = 10
"""Output about a problem with at most this many rows is never truncated."""

_MAX_VECTOR_ENTRIES = 100
_MAX_NUMBER_LENGTH, _DECIMAL_DIGITS = 30, 7


@dataclass(frozen=True)
class Formula:
    """A mathematical expression as plain text and as LaTeX."""

    text: str
    latex: str


class Prose(str):
    """Text with inline formulas. Its value as a string is the plain text of its ``parts``."""

    parts: CellParts

    def __new__(cls, *items: object) -> Self:
        parts: list[str | Formula] = []
        for part in items:
            if isinstance(part, Prose):
                parts += part.parts
            else:
                parts.append(part if isinstance(part, str) else format_value(part))
        prose = super().__new__(cls, "".join(p if isinstance(p, str) else p.text for p in parts))
        prose.parts = tuple(parts)
        return prose

    @classmethod
    def join_parts(cls, separator: str, items: Iterable[object]) -> Self:
        """Join texts and formulas with ``separator``, skipping empty strings."""
        parts = [part for item in items if item != "" for part in (separator, item)]
        return cls(*parts[1:])


def get_max_displayed_entries(row_count: int) -> int:
    """Return how many entries of a feature vector to display, for ``row_count`` rows."""
    return _MAX_VECTOR_ENTRIES if row_count <= MAX_DISPLAYED_ROWS else MAX_DISPLAYED_ROWS


def format_value(value: object, max_entries: int = MAX_DISPLAYED_ROWS) -> Formula:
    """Format a number or a vector's first ``max_entries``; long exact values become decimals."""
    if isinstance(value, Formula):
        return value
    if isinstance(value, (tuple, FreeModuleElement)):
        parts = [format_value(entry) for entry in value[:max_entries]]
        if len(value) > max_entries:
            parts.append(Formula("...", r"\ldots"))
        text = ", ".join(part.text for part in parts)
        latex = ", ".join(part.latex for part in parts)
        return Formula(f"({text})", rf"\left({latex}\right)")
    if isinstance(value, float) or sage.parent(value) is sage.RDF:
        return _format_decimal(value)
    if isinstance(value, RealBall):
        return _format_ball(value)
    if sage.parent(value) is sage.AA and value not in sage.QQ:
        return _format_algebraic(value)
    if isinstance(value, numbers.Rational) and (
        len(str(value)) > _MAX_NUMBER_LENGTH or 0 < abs(float(value)) < 1e-6
    ):
        return _format_decimal(value, approximate=True)
    return Formula(str(value), str(sage.latex(value)))


def format_data_value(value: object) -> Formula:
    """Format a data value exactly, as a decimal if it terminates and its fraction is long."""
    if sage.parent(value) is not sage.QQ or len(str(value)) <= 5:
        return format_value(value)
    number = sage.QQ(value)
    decimal_digits = max(number.denominator().valuation(2), number.denominator().valuation(5))
    if number * 10**decimal_digits not in sage.ZZ:
        return Formula(str(number), str(sage.latex(number)))
    text = f"{Decimal(f'{number * 10**decimal_digits}e-{decimal_digits}'):f}"
    return Formula(text, text) if len(text) <= _MAX_NUMBER_LENGTH else format_value(value)


def _format_algebraic(value: AlgebraicReal) -> Formula:
    """Format an algebraic number in radicals if those are short, and otherwise as a decimal."""
    polynomial = value.minpoly()
    is_solvable = polynomial.degree() <= 4 or polynomial.number_of_terms() == 2
    if is_solvable and len(str(polynomial)) <= 3 * _MAX_NUMBER_LENGTH:
        radicals = value.radical_expression()
        text = str(radicals)
        if radicals is not value and len(text) <= 2 * _MAX_NUMBER_LENGTH and "I" not in text:
            return Formula(text, str(sage.latex(radicals)))
    return _format_decimal(value, approximate=True)


def _format_ball(ball: RealBall) -> Formula:
    """Format a ball's correct digits or, if it has none, an upper bound on its magnitude."""
    if ball.is_zero():
        return Formula("0", "0")
    digits = min(_DECIMAL_DIGITS, int((min(ball.accuracy(), 64) - 1) * math.log10(2)))
    if digits >= 1:
        return _format_decimal(ball.mid(), digits, approximate=True)
    if not ball.is_finite():
        return Formula("[+/- inf]", r"[\pm\infty]")
    # Rounding to two digits takes off at most 5%, so 6% more is still an upper bound.
    bound = _format_decimal(ball.above_abs().upper() * 1.06, 2)
    return Formula(f"[+/- {bound.text}]", rf"[\pm {bound.latex}]")


def _format_decimal(
    value: Scalar, digits: int = _DECIMAL_DIGITS, *, approximate: bool = False
) -> Formula:
    text = f"{float(value) + 0:.{digits}g}"  # adding 0 turns -0.0 into 0.0
    is_double = isinstance(value, float) or sage.parent(value) is sage.RDF
    if not is_double and value and not 1e-300 < abs(float(value)) < 1e300:
        text = sage.RR(value).str(digits=max(digits, 2), skip_zeroes=True).replace(".e", "e")
    mantissa, _, power = text.partition("e")
    latex = rf"{mantissa} \times 10^{{{int(power)}}}" if power else text.replace("inf", r"\infty")
    return Formula("~" + text, r"{\approx}" + latex) if approximate else Formula(text, latex)


_TERM_BOUNDARY = r"(?= [+-] )|(?<=,)(?= )(?<!\\,)"
_MAX_UNBROKEN_BRACKET_WIDTH = 36  # digits, as are the next two
_MAX_UNBROKEN_FORMULA_WIDTH = 40
_MAX_UNBROKEN_TERM_WIDTH = 54
_FRACTION = re.compile(r"\\frac{([^{}]*)}{([^{}]*)}")
_ZERO_WIDTH = re.compile(r"\\(left|right|big[lr]|text|math[a-z]+)\b|\\[,;!]|[{}^_ ]")
_RELATION = re.compile(r"[-+=<>]|\\([lg]eq|times|approx|cdots|ldots|to)\b")
_MATH_ESCAPES = {  # LaTeX and MathJax agree on these
    **{c: Formula(c, "\\" + c) for c in "{}$&#_%"},
    **{c: Formula(c, rf"\mathord{{{c}}}") for c in "<>|"},
    "\\": Formula("\\", r"\backslash{}"),
    "^": Formula("^", r"\hat{\,}"),
    "~": Formula("~", r"\mathord{\sim}"),
}
_TEXT_ESCAPES = {
    **{c: "\\" + c for c in "{}$&#_%"},
    **{c: f"{{{c}}}" for c in "[]*<>-`'"},  # not an option of \\, nor part of a ligature
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
}


def _split_latex_terms(
    latex: str, max_bracket_width: float = _MAX_UNBROKEN_BRACKET_WIDTH
) -> list[str]:
    """Split LaTeX between top-level terms, with fixed-size brackets that need no pairing."""
    latex = re.sub(r"\\left(?=[(\[|])", r"\\bigl", re.sub(r"\\right(?=[)\]|])", r"\\bigr", latex))
    terms: list[str] = []
    depth = 0
    for part in re.split(_TERM_BOUNDARY, latex):
        if depth:
            terms[-1] += part
        else:
            terms.append(part)
        plain = re.sub(r"\\[{}]", "", part)
        depth += sum(map(plain.count, ("{", r"\left", r"\langle")))
        depth -= sum(map(plain.count, ("}", r"\right", r"\rangle")))
    return _join_short_brackets(terms, _estimate_latex_width, max_bracket_width)


def _join_short_brackets(
    terms: list[str], measure_width: Callable[[str], float], max_bracket_width: float
) -> list[str]:
    """Rejoin the ``terms`` of each bracket that is no wider than ``max_bracket_width``."""
    joined: list[str] = []
    group: list[str] = []
    depth = 0
    for term in terms:
        group.append(term)
        depth += term.count("(") - term.count(")")
        if depth <= 0:
            is_short = sum(map(measure_width, group)) <= max_bracket_width
            joined += ["".join(group)] if is_short else group
            group = []
    return joined + group


def _estimate_latex_width(latex: str) -> float:
    """Estimate the typeset width of a formula, in digit widths."""
    latex = _FRACTION.sub(lambda match: "." + max(match.groups(), key=len), latex)
    latex, sums = re.subn(r"\\sum_{.=1}\^n", "", latex)
    latex, relations = _RELATION.subn("", latex)
    latex, letters = re.subn(r"\\?[a-zA-Z]+", "", _ZERO_WIDTH.sub(" ", latex))
    return 4 * sums + 2.7 * relations + 1.4 * letters + len(latex.replace(" ", ""))


def _fill_lines[Line: (str, CellParts)](
    words: Sequence[Line], measure_width: Callable[[Line], float], max_width: float
) -> list[Line]:
    """Distribute ``words`` greedily over lines of at most ``max_width``."""
    lines = [words[0]]
    for word in words[1:]:
        if lines[-1] and measure_width(lines[-1] + word) > max_width:
            lines.append(word)
        else:
            lines[-1] += word
    return lines


def _preserve_binary_spacing(latex: str) -> str:
    """Prefix ``{}`` to a leading plus or minus, so that TeX spaces it as a binary operator."""
    return "{}" + latex if latex.startswith((" +", " -")) else latex


def _get_cell_parts(cell: object) -> CellParts:
    """Return a cell's formulas and texts, with line breaks replaced by spaces."""
    return tuple(" ".join(p.splitlines()) if isinstance(p, str) else p for p in Prose(cell).parts)


def estimate_cell_width(cell: object) -> float:
    """Estimate a cell's typeset width, in digit widths."""
    parts = _get_cell_parts(cell)
    return sum(len(p) if isinstance(p, str) else _estimate_latex_width(p.latex) for p in parts)


def format_text_lines(cell: object, max_width: float) -> list[str]:
    """Format a cell as plain text lines. A formula wraps at its signs and at a tuple's commas."""
    if isinstance(cell, str):
        return [" ".join(cell.splitlines())]
    text = format_value(cell).text
    terms = re.split(_TERM_BOUNDARY if text.startswith("(") else r"(?= [+-] )", text)
    terms = _join_short_brackets(terms, len, _MAX_UNBROKEN_BRACKET_WIDTH)
    return [line.strip() for line in _fill_lines(terms, len, max_width)]


def format_html(cell: object) -> str:
    """Format a cell as HTML, with a long formula split so that the browser can wrap it."""
    style = "" if isinstance(cell, str) else r"\displaystyle "
    pieces = []
    for part in _get_cell_parts(cell):
        if isinstance(part, Formula):
            is_long = _estimate_latex_width(part.latex) > _MAX_UNBROKEN_FORMULA_WIDTH
            terms = _split_latex_terms(part.latex) if is_long else [part.latex]
            escaped = (html.escape(_preserve_binary_spacing(term)) for term in terms)
            pieces.append(" ".join(rf"\({style}{term}\)" for term in escaped))
        elif "$" in part or "\\" in part:
            pieces.append(f"<code>{html.escape(part)}</code>")  # MathJax skips code
        else:
            pieces.append(html.escape(part))
    return "".join(pieces)


def format_math_mode_lines(cell: object, max_width: float) -> list[str]:
    """Format a cell as lines for LaTeX's math mode, which does not wrap."""
    if estimate_cell_width(cell) <= max_width:
        return [_format_math_mode(_get_cell_parts(cell))]
    words = _split_words(cell, max_width)
    lines = _fill_lines(words, lambda line: estimate_cell_width(Prose(*line)), max_width)
    return [_preserve_binary_spacing(_format_math_mode(line)) for line in lines]


def _split_words(cell: object, max_width: float) -> list[CellParts]:
    """Split a cell after its spaces, so that punctuation stays with the adjacent formula."""
    words: list[CellParts] = [()]
    for part in _get_cell_parts(cell):
        fragments: Sequence[str | Formula] = [part]
        if isinstance(part, str):
            fragments = re.split("(?<= )", part)
        elif _estimate_latex_width(part.latex) > min(max_width, _MAX_UNBROKEN_FORMULA_WIDTH / 2):
            terms = _split_latex_terms(part.latex, min(max_width, _MAX_UNBROKEN_FORMULA_WIDTH))
            fragments = [Formula("", term) for term in terms]
        words[-1] += (fragments[0],)
        words += [(fragment,) for fragment in fragments[1:]]
    return words


def _format_math_mode(parts: CellParts) -> str:
    """Put each run of characters that need no escape in one text command."""
    symbols: list[str | Formula] = []
    for part in parts:
        symbols += [_MATH_ESCAPES.get(c, c) for c in part] if isinstance(part, str) else [part]
    latex = ""
    for is_text, run in itertools.groupby(symbols, lambda symbol: isinstance(symbol, str)):
        joined = "".join(symbol if isinstance(symbol, str) else symbol.latex for symbol in run)
        latex += rf"\text{{{joined}}}" if is_text else joined
    return latex


def format_text_mode(cell: object, style: str = "") -> str:
    """Format a cell for a LaTeX paragraph, in which TeX breaks a formula between terms."""
    pieces = []
    for part in _get_cell_parts(cell):
        if isinstance(part, Formula):
            terms = _split_latex_terms(part.latex) if len(part.latex) > 80 else [part.latex]
            latex = "".join(map(_group_term, terms)) if len(terms) > 1 else part.latex
            pieces.append(rf"\({style}{latex}\)")
        else:
            pieces.append(
                " ".join(map(_escape_word, unicodedata.normalize("NFC", part).split(" ")))
            )
    return "".join(pieces)


def _escape_word(word: str) -> str:
    """Escape a word for LaTeX's text mode, and allow line breaks if it has over 30 characters."""
    characters = (_TEXT_ESCAPES.get(c, c) if c.isprintable() else " " for c in word)
    return (r"\allowbreak{}" if len(word) > 30 else "").join(characters)


def _group_term(term: str) -> str:
    """Allow a line break after a term, and none inside it unless it is long."""
    if _estimate_latex_width(term) > _MAX_UNBROKEN_TERM_WIDTH:
        return term
    return rf"{{{_preserve_binary_spacing(term)}}}\allowbreak"
