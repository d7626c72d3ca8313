"""Comparison of several models of the same data, as a table or as a grid of plots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import sage.all as sage
from sage.misc.table import table as SageTable

from sage_svm.io.dataset import Dataset
from sage_svm.io.scalars import format_short_number
from sage_svm.models.base import Model
from sage_svm.models.single import SingleModel
from sage_svm.models.tasks import RegressionModel
from sage_svm.utils.formatting import format_value
from sage_svm.utils.typing import Column, NewRows

if TYPE_CHECKING:
    from sage.plot.multigraphics import GraphicsArray


def _format_C(model: Model) -> str:
    return format_short_number(model.formulation().options()["C"])


def _build_table_row(model: Model, X: NewRows | None, y: Column | None) -> dict[str, str]:
    row = {"C": _format_C(model), "support vectors": str(len(model.support()))}
    if isinstance(model, SingleModel):
        if model.kernel().is_linear and len(model.weights()) <= 3:
            row["w"] = format_value(model.weights()).text
        row["b"] = format_value(model.bias()).text
        row["objective"] = format_value(model.objective()).text
    rule = model.predictor().rule
    row[f"training {rule.score_name}"] = format(float(model.training_score()), rule.score_style)
    if X is not None and y is not None:
        row[f"test {rule.score_name}"] = format(float(model.score(X, y)), rule.score_style)
    if isinstance(model, RegressionModel):
        row["training RMSE" if X is None else "test RMSE"] = f"{float(model.rmse(X, y)):.4g}"
    return row


def build_comparison_table(
    models: Sequence[Model], X: NewRows | None, y: Column | None
) -> SageTable:
    """Return a Sage table with a row for each model, scored on X and y if they are given."""
    if not models:
        raise ValueError("Cs is empty; pass at least one C to compare")
    if (X is None) != (y is None):
        raise ValueError("to score the models, pass both X and y")
    rows = [_build_table_row(model, X, y) for model in models]
    return sage.table([list(row.values()) for row in rows], header_row=list(rows[0]))


def plot_comparison(
    models: Sequence[Model], options: dict[str, Any], test: Dataset | None = None
) -> GraphicsArray:
    """
    Plot ``models`` in a grid of at most three columns, each titled with its C.

    If ``test`` is given, plot each regression model's predictions of it instead.
    """
    from sage_svm.plotting.pictures import build_panel_grid, plot_model

    if not models:
        raise ValueError("Cs is empty; pass at least one C to plot")
    if test is None and models[0].training_data(np.arange(1)).X.shape[1] == 3:
        options = {"features": [0, 1], **options}
    figsize, title = options.pop("figsize", None), options.pop("title", None)
    if test is None:
        panels = [plot_model(model._get_plot_data(), **options) for model in models]
    else:
        panels = [model.plot_predictions(*test, **options) for model in models]
    headings = [f"C = {_format_C(m)}\n{len(m.support()):,} support vectors" for m in models]
    return build_panel_grid(panels, headings, figsize, title, has_test_scores=test is not None)
