"""The layout of sections: LaTeX tables, truncation, and escaping in every output format."""

import pytest
from sage.all import oo, var

from sage_svm import ClassificationProblem, blobs
from sage_svm.utils.display import Section, format_section, truncate_rows


def test_wide_table_is_split_into_arrays_that_repeat_the_first_column():
    arrays = Section(rows=[["key", *(letter * 18 for letter in "abcd")]]).to_latex()
    assert len(arrays) == 2 and all(r"\begin{array}{lll}" in array for array in arrays)
    assert all(r"\text{key}" in array for array in arrays)


def test_long_table_is_split_into_tabulars_that_repeat_the_header():
    tables = format_section(Section(rows=[["a", "b"], *[["c", "d"]] * 21], header=True))
    assert [table.count(r"c & d \\") for table in tables] == [20, 1]
    assert all("\\begin{tabular}{ll}\na & b \\\\ \\hline\n" in table for table in tables)


@pytest.mark.parametrize(
    ("render", "expected"),
    [
        (Section.to_text, "$a_1$ <b>"),
        (Section.to_html, "<code>$a_1$ &lt;b&gt;</code>"),
        (lambda section: section.to_latex()[0], r"\$\text{a}\_\text{1}\$\text{ }\mathord{<}"),
        (lambda section: format_section(section)[0], r"\$a\_1\$ {<}b{>}"),
    ],
    ids=["text", "html", "math mode", "text mode"],
)
def test_string_cell_is_escaped(render, expected):
    assert expected in render(Section(rows=[["$a_1$ <b>"], ["x"]], header=True))


def test_truncate_rows_formats_only_the_rows_that_it_keeps():
    rows = truncate_rows(range(10**12), 4, lambda index: [index])
    assert rows == [[0], [1], ["(999,999,999,997 more)"], [10**12 - 1]]


def test_report_of_many_classes_omits_the_confusion_matrix():
    X, y = blobs(28, 14)
    report = repr(ClassificationProblem(X, y).solve().report(X, y))
    assert "class  rows  precision  recall" in report and "true / predicted" not in report


def test_symbolic_piece_prints_its_formulas_or_its_infeasibility():
    h = var("h")
    solution = ClassificationProblem([[0], [h]], [-1, 1], oo).solve_for(h, 0)
    assert [*map(repr, solution.pieces())] == [
        "For h = 0 no margin exists",
        "For h > 0\n  w       (2/h)\n  b       -1\n  margin  1/2*h",
    ]
