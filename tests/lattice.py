"""Small problems on a coarse lattice, where duplicates, ties and rank deficiency are common."""

import numpy as np
from sage.all import QQ, oo

from sage_svm import (
    ClassificationProblem,
    LinearKernel,
    NoveltyProblem,
    PolynomialKernel,
    RegressionProblem,
)

FORMULATIONS = [
    "hinge",
    "hard",
    "squared",
    "no bias",
    "class weights",
    "nu",
    "nu, no bias",
    "epsilon regression",
    "nu regression",
    "one class",
]


class Case:
    """The random data and options of one problem, which ``formulation`` and ``seed`` determine."""

    def __init__(self, formulation, seed, kernels=None):
        self.random = random = np.random.default_rng([FORMULATIONS.index(formulation), seed])
        n, d = random.integers(2, 10), random.integers(1, 4)
        self.X = random.integers(-2, 3, (n, d))
        self.y = np.append([-1, 1], random.choice([-1, 1], n - 2))
        self.weights = np.append(random.integers(1, 3, 2), random.integers(0, 4, n - 2))
        if random.random() < 0.5:
            self.weights[:] = 1
        kernels = kernels or [
            LinearKernel(),
            LinearKernel(),
            PolynomialKernel(2),
            PolynomialKernel(3, "scale", 0),
        ]
        self.problem_class = ClassificationProblem
        self.options = {"kernel": self.draw_option(kernels)}
        C = QQ(self.draw_option(["1/10", "1/2", "1", "2", "100"]))
        nu = QQ(random.integers(1, 5)) / 4
        if formulation == "nu":
            smaller_weight = min(self.weights[self.y == side].sum() for side in (-1, 1))
            nu *= QQ(2 * smaller_weight) / QQ(self.weights.sum())
        if "regression" in formulation:
            self.problem_class, self.y = RegressionProblem, random.integers(-2, 3, n)
        elif formulation == "one class":
            self.problem_class, self.y = NoveltyProblem, None
        self.options |= {
            "hinge": {"C": C},
            "hard": {"C": oo, "fit_bias": self.draw_option([True, True, False])},
            "squared": {
                "C": C,
                "loss": "squared_hinge",
                "fit_bias": self.draw_option([True, False]),
            },
            "no bias": {"C": C, "fit_bias": False},
            "class weights": {
                "C": C,
                "class_weight": self.draw_option(["balanced", {1: QQ(3) / 2}]),
            },
            "nu": {"nu": nu},
            "nu, no bias": {"nu": nu, "fit_bias": False},
            "epsilon regression": {"C": C, "epsilon": QQ(random.integers(0, 3)) / 2},
            "nu regression": {"C": C, "nu": nu},
            "one class": {"nu": nu},
        }[formulation]

    def draw_option(self, options):
        return options[self.random.integers(len(options))]

    def build_problem(self, rows=slice(None), weighted=True):
        data = [self.X[rows]] if self.y is None else [self.X[rows], self.y[rows]]
        weights = self.weights[rows] if weighted else None
        return self.problem_class(*data, sample_weight=weights, **self.options)

    def build_shuffled_problem(self):
        return self.build_problem(self.random.permutation(len(self.X)))

    def build_repeated_problem(self):
        """Repeat each row as often as its weight, and pass no weights."""
        return self.build_problem(np.repeat(range(len(self.X)), self.weights), weighted=False)
