"""Notebook sliders for a problem's parameters, initialised to their values in the problem."""

from __future__ import annotations

import math
from inspect import Parameter, Signature
from typing import TYPE_CHECKING

from sage_svm.errors import ConvergenceError
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.scalars import is_infinite, is_symbolic
from sage_svm.kernels.base import create_kernel, list_standard_kernels
from sage_svm.problems.base import Problem

if TYPE_CHECKING:
    from ipywidgets import Widget
    from sage.repl.ipython_kernel.interact import sage_interactive


def _create_log_slider(value: float, decades: int) -> Widget:
    from ipywidgets import FloatLogSlider

    exponent = round(math.log10(value))
    return FloatLogSlider(
        value, min=exponent - decades, max=exponent + decades, step=0.25, continuous_update=False
    )


def _create_penalty_sliders(spec: ProblemSpec) -> dict[str, Widget]:
    """Return sliders for nu and C, and for a hard margin a checkbox that disables C."""
    from ipywidgets import Checkbox, FloatSlider

    options, sliders = spec.formulation.options(), {}
    if (nu := options.get("nu")) is not None:
        samples = (sample for _, sample in spec.rule.split_sample(spec.sample))
        max_feasible_nu = float(min(map(spec.formulation.compute_max_nu, samples)))
        lower, upper = min(float(nu), 0.01), max(float(nu), math.floor(100 * max_feasible_nu) / 100)
        sliders["nu"] = FloatSlider(
            float(nu), min=lower, max=upper, step=0.01, continuous_update=False
        )
    if (C := options.get("C")) is not None:
        sliders["C"] = _create_log_slider(1.0 if is_symbolic(C) or is_infinite(C) else float(C), 3)
        if is_infinite(C):
            sliders["hard_margin"] = Checkbox(True)
    return sliders


def create_explorer(problem: Problem) -> sage_interactive:
    """Return an ``interact`` that solves and plots the problem again after each change."""
    from ipywidgets import IntSlider, SelectionSlider
    from sage.repl.ipython_kernel.interact import sage_interactive

    spec = problem._spec
    initial_kernel, nu = problem.kernel(), spec.formulation.options().get("nu")
    if initial_kernel.takes_objects:
        raise ValueError("the sliders are for rows of numbers; use plot() on a model of objects")
    if not initial_kernel.has_coordinates:
        raise ValueError("a precomputed kernel has no features to draw")
    initial_name = initial_kernel.name or "user-defined"
    kernels = {name: create_kernel(name) for name in list_standard_kernels()}
    kernels[initial_name] = initial_kernel

    def solve_and_plot(
        kernel: str, gamma: float, degree: int, hard_margin: bool = False, **penalties: float
    ) -> None:
        selected_kernel, slider_values = kernels[kernel], {"gamma": gamma, "degree": degree}
        selected_kernel = selected_kernel.with_parameters(
            **{k: v for k, v in slider_values.items() if k in selected_kernel.parameters()}
        )
        if nu is not None and penalties["nu"] == float(nu):
            penalties["nu"] = nu  # float(nu) may round above the largest feasible nu
        options = {"C": math.inf} if hard_margin else penalties
        try:
            model = problem.with_options(kernel=selected_kernel, **options).solve()
        except (ConvergenceError, ValueError) as error:
            print(error)
            return
        accuracy = float(model.training_score())
        print(f"{len(model.support())} support vectors, training accuracy {accuracy:.1%}")
        model.plot().show()

    gamma_kernel = initial_kernel
    if "gamma" not in initial_kernel.parameters():
        gamma_kernel = problem.with_options(kernel=create_kernel("gaussian")).kernel()
    degree = kernels["polynomial"].degree
    sliders = _create_penalty_sliders(spec) | {
        "kernel": SelectionSlider(options=[*kernels], value=initial_name, continuous_update=False),
        "gamma": _create_log_slider(float(gamma_kernel.gamma), 2),
        "degree": IntSlider(degree, min=1, max=max(6, degree), continuous_update=False),
    }

    def disable_unused_sliders(_: object = None) -> None:
        parameters = kernels[sliders["kernel"].value].parameters()
        for name in ("gamma", "degree"):
            sliders[name].disabled = name not in parameters
        if "hard_margin" in sliders:
            sliders["C"].disabled = sliders["hard_margin"].value

    disable_unused_sliders()
    for name in sliders.keys() & {"kernel", "hard_margin"}:
        sliders[name].observe(disable_unused_sliders, "value")
    # The widgets are laid out in the order of the function's signature.
    signature_parameters = [Parameter(name, Parameter.KEYWORD_ONLY) for name in sliders]
    solve_and_plot.__signature__ = Signature(signature_parameters)  # type: ignore[attr-defined]
    return sage_interactive(solve_and_plot, **sliders)
