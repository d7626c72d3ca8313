r"""
Probabilities from decision values.

ALGORITHM:

Each function's value f gets a sigmoid `1 / (1 + e^{-(a f + b)})`, fitted by maximum likelihood on
rows that the function was not trained on. For one-vs-rest, those are normalised to sum to 1. For
one-vs-one, the sigmoids give `r_{ij} \approx p_i / (p_i + p_j)`, and p minimises
`\sum_{i \ne j} (r_{ji} p_i - r_{ij} p_j)^2` subject to `\sum_i p_i = 1`.

REFERENCES:

- J. Platt, Probabilistic outputs for support vector machines and comparisons to regularized
  likelihood methods, in *Advances in Large Margin Classifiers*, MIT Press, 2000.
- T.-F. Wu, C.-J. Lin and R. C. Weng, Probability estimates for multi-class classification by
  pairwise coupling, *Journal of Machine Learning Research* 5 (2004), section 4.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sage_svm.formulations.targets import VotingRule
from sage_svm.utils.typing import Array

_MIN_PROBABILITY = 1e-7  # pairwise probabilities inside (0, 1) make the coupling unique


@dataclass(frozen=True, eq=False)
class Calibration:
    """The slope a and the intercept b of each decision function's sigmoid."""

    slopes: Array
    intercepts: Array

    @classmethod
    def fit(cls, rule: VotingRule, values: Array, truth: Array, weights: Array) -> Calibration:
        """Fit to held-out decision ``values``, NaN where unknown, and the class codes ``truth``."""
        sigmoids = []
        for k, f in enumerate(values.T):
            is_negative, is_positive = rule.get_class_masks(k, truth)
            used = (is_negative | is_positive) & (weights > 0) & np.isfinite(f)
            for code, is_member in zip(rule.pairs[k], (is_negative, is_positive), strict=True):
                if code is not None and not (used & is_member).any():
                    raise ValueError(
                        f"class {rule.classes.tolist()[code]!r} has no held-out row, so its "
                        "probability cannot be estimated. Pass calibrated(X, y) rows of every "
                        "class, or train on at least two rows of each"
                    )
            sigmoids.append(_fit_sigmoid(f[used], is_positive[used], weights[used]))
        return cls(*np.array(sigmoids).T.copy())

    def compute_probabilities(self, rule: VotingRule, values: Array) -> Array:
        """Return the class probabilities, with a column for each class."""
        from scipy.special import expit, log_expit, softmax

        logits = values * self.slopes + self.intercepts
        result = np.zeros((len(values), len(rule.classes)))
        if len(rule.pairs) == 1:
            result[:, np.array(rule.pairs[0])] = expit(np.hstack([-logits, logits]))
        elif rule.is_one_vs_rest:
            result[:, [code for _, code in rule.pairs]] = softmax(log_expit(logits), axis=1)
        else:
            present, pairs = np.unique(np.array(rule.pairs), return_inverse=True)
            step = 1 + 2**22 // len(present) ** 2
            for start in range(0, len(values), step):
                pairwise = expit(logits[start : start + step]).clip(
                    _MIN_PROBABILITY, 1 - _MIN_PROBABILITY
                )
                result[start : start + step, present] = _compute_coupled_probabilities(
                    pairwise, pairs.reshape(-1, 2)
                )
        return result


def _fit_sigmoid(f: Array, is_positive: Array, weights: Array) -> tuple[float, float]:
    """Fit a sigmoid to Platt's smoothed targets (N+ + 1) / (N+ + 2) and 1 / (N- + 2)."""
    positives, negatives = np.count_nonzero(is_positive), np.count_nonzero(~is_positive)
    targets = np.where(is_positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    mean, deviation, weights = f.mean(), f.std(), weights / weights.mean()
    if deviation > 1e-9 * abs(mean):
        slope, intercept = _fit_logistic((f - mean) / deviation, targets, weights)
        if slope > 0:
            return slope / deviation, intercept - slope / deviation * mean
    base_rate = np.average(targets, weights=weights)  # f is constant, or its slope is not positive
    return 0.0, np.log(base_rate / (1 - base_rate))


def _compute_coupled_probabilities(pairwise: Array, pairs: Array) -> Array:
    """Solve the optimality conditions Q p + b = 0 and sum(p) = 1 for each row."""
    classes, (negative, positive) = pairs.max() + 1, pairs.T
    r = np.zeros((len(pairwise), classes, classes))
    r[:, positive, negative], r[:, negative, positive] = pairwise, 1 - pairwise
    system = np.ones((len(pairwise), classes + 1, classes + 1))
    system[:, :-1, :-1], system[:, -1, -1] = -r * r.transpose(0, 2, 1), 0
    system[:, range(classes), range(classes)] = (r**2).sum(axis=1)
    right_hand_side = np.broadcast_to(np.eye(classes + 1)[:, -1:], (len(pairwise), classes + 1, 1))
    p = np.linalg.solve(system, right_hand_side)[:, :-1, 0].clip(0)
    return p / p.sum(axis=1, keepdims=True)


def _fit_logistic(x: Array, targets: Array, weights: Array) -> tuple[float, float]:
    """Return the slope and the intercept that minimise cross-entropy, by Newton's method."""
    from scipy.optimize import minimize
    from scipy.special import expit

    A, normalized_weights = np.column_stack([x, np.ones(len(x))]), weights / weights.sum()

    def compute_loss(parameters: Array) -> tuple[float, Array]:
        t = A @ parameters
        return normalized_weights @ (np.logaddexp(0, t) - targets * t), A.T @ (
            normalized_weights * (expit(t) - targets)
        )

    def compute_hessian(parameters: Array) -> Array:
        p = expit(A @ parameters)
        return A.T @ (A * (normalized_weights * p * (1 - p))[:, None])

    options = {"gtol": 1e-9}
    result = minimize(
        compute_loss,
        np.zeros(2),
        method="trust-exact",
        jac=True,
        hess=compute_hessian,
        options=options,
    )
    return result.x[0], result.x[1]
