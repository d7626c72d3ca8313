"""
The targets of a problem, and the rules that map decision values back to them.

Each task has one class of each: class labels and voting, real values, or one class without targets.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import numpy as np
from gmpy2 import mpq

from sage_svm import limits
from sage_svm.io.arrays import (
    EncodedLabels,
    RealArray,
    compute_balanced_weights,
    encode_labels,
    to_native_labels,
    validate_class_weight,
    validate_column,
)
from sage_svm.io.scalars import to_object_array, validate_choice
from sage_svm.solvers.dual_qp import WeightedSample
from sage_svm.utils.typing import Array, Column, Label, Number, Scalar

DATA_MISMATCH_MESSAGE = "the support vectors do not match X and y: this is not the model's data"

REST_LABEL = "the rest"

type ClassPair = tuple[int | None, int]
"""The negative and the positive class of a decision function. ``None`` means all other classes."""

type ColumnReader = Callable[[RealArray], Array]
"""Returns a column's values in one arithmetic."""


@dataclass(frozen=True, eq=False)
class Targets:
    """The targets of a one-class problem, which has none, and the base class of the others."""

    @classmethod
    def from_column(cls, y: Column | None, row_count: int) -> Self:
        """Validate ``y``, which must have ``row_count`` entries."""
        return cls()

    @property
    def has_weights(self) -> bool:
        """Return whether there are class weights."""
        return False

    @property
    def has_independent_rows(self) -> bool:
        """Return whether each row's weight is independent of the other rows."""
        return True

    def options(self) -> dict[str, object]:
        """Return the options that can be changed."""
        return {}

    def get_real_fields(self) -> dict[str, RealArray]:
        """Return the fields that hold real numbers, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, RealArray)}

    def select_rows(self, rows: Array) -> Self:
        """Return the targets of ``rows``."""
        return self

    def from_same_classes(self, y: Column | None, row_count: int) -> Self:
        """Validate ``y``, which must have the same classes, and keep the options."""
        return self.from_column(y, row_count)

    def from_new_classes(self, y: Column | None, row_count: int) -> Self:
        """Validate ``y``, which may have other classes, and keep the options."""
        return self.from_column(y, row_count)

    def validate_column(self, values: object, name: str, row_count: int) -> RealArray:
        """Validate an additional column of one number per row."""
        return validate_column(values, name, row_count)

    def is_same(self, other: Self) -> bool:
        """Return whether each row has the same target in ``other``."""
        return True

    def as_doubles(self) -> Self:
        """Return a copy with each number rounded to float64."""
        return replace(
            self, **{name: table.as_doubles() for name, table in self.get_real_fields().items()}
        )

    def to_portable(self) -> Self:
        """Return the targets in plain floats and labels, which unpickle without Sage."""
        return self.as_doubles()

    def to_array(self) -> Array | None:
        """Return the targets as the user's labels or values."""
        return None

    def get_strata(self) -> Array | None:
        """Return the group of each row for stratified folds, or ``None``."""
        return None

    def apply_class_weights(self, weights: Array, read: ColumnReader) -> tuple[Array, Array]:
        """Return each row's numeric target, and its sample weight times its class weight."""
        return np.zeros(len(weights), np.int64), weights

    def find_present_classes(self, sample: WeightedSample) -> list[int]:
        """Return the codes of the classes of nonzero weight. No other class is predicted."""
        return []

    def build_rule(self, present: Sequence[int]) -> DecisionRule:
        """Return the decision rule."""
        return NoveltyRule()


@dataclass(frozen=True, eq=False)
class RegressionTargets(Targets):
    """A real number for each row."""

    values: RealArray

    @classmethod
    def from_column(cls, y: Column | None, row_count: int) -> Self:
        return cls(validate_column(y, "y", row_count))

    def select_rows(self, rows: Array) -> Self:
        return replace(self, values=self.values.select_rows(rows))

    def is_same(self, other: Self) -> bool:
        return self.values.is_same(other.values)

    def to_array(self) -> Array:
        return self.values.values

    def apply_class_weights(self, weights: Array, read: ColumnReader) -> tuple[Array, Array]:
        return read(self.values), weights

    def build_rule(self, present: Sequence[int]) -> DecisionRule:
        return RegressionRule()


@dataclass(frozen=True, eq=False)
class ClassificationTargets(Targets):
    """A label for each row. ``class_weight`` has a factor for each class, or is 'balanced'."""

    labels: EncodedLabels
    class_weight: RealArray | str | None = None
    multiclass: str = "ovo"

    def __post_init__(self) -> None:
        validate_choice("multiclass", self.multiclass, ("ovo", "ovr"))

    @classmethod
    def from_column(
        cls,
        y: Column | None,
        row_count: int,
        class_weight: dict[Label, Number] | str | None = None,
        multiclass: str = "ovo",
    ) -> Self:
        labels = encode_labels(y, row_count)
        limits.CLASSES.check(len(labels.classes))
        factors = validate_class_weight(class_weight, labels)
        return cls(labels, class_weight if isinstance(class_weight, str) else factors, multiclass)

    @property
    def has_weights(self) -> bool:
        return self.class_weight is not None

    @property
    def has_independent_rows(self) -> bool:
        return not isinstance(self.class_weight, str)

    def options(self) -> dict[str, object]:
        return {"multiclass": self.multiclass}

    def select_rows(self, rows: Array) -> Self:
        return replace(self, labels=EncodedLabels(self.labels.classes, self.labels.codes[rows]))

    def from_same_classes(self, y: Column | None, row_count: int) -> Self:
        labels = encode_labels(y, row_count)
        codes = self.labels.find_class_indices(labels.classes)
        if sorted(codes) != list(range(len(self.labels.classes))):
            raise ValueError(DATA_MISMATCH_MESSAGE)
        return replace(self, labels=EncodedLabels(self.labels.classes, codes[labels.codes]))

    def from_new_classes(self, y: Column | None, row_count: int) -> Self:
        weights = self.class_weight
        if isinstance(weights, RealArray):
            by_label = dict(zip(self.labels.classes.tolist(), weights.values, strict=True))
            return self.from_column(y, row_count, by_label, self.multiclass)
        return self.from_column(y, row_count, weights, self.multiclass)

    def validate_column(self, values: object, name: str, row_count: int) -> RealArray:
        """Also accept a dictionary from each class label to its number."""
        if not isinstance(values, dict):
            return super().validate_column(values, name, row_count)
        codes = self.labels.find_class_indices(values)
        if sorted(codes) != list(range(len(self.labels.classes))):
            raise ValueError(
                f"{name} must have one number for each of {self.labels.classes.tolist()}"
            )
        return validate_column([*values.values()], name, len(codes)).select_rows(
            np.argsort(codes)[self.labels.codes]
        )

    def is_same(self, other: Self) -> bool:
        return self.labels.is_same(other.labels)

    def to_portable(self) -> Self:
        """Also replace labels that scikit-learn's scorers reject by their class codes."""
        classes = to_native_labels(self.labels.classes)
        if classes.dtype.kind not in "biuU":
            classes = np.arange(len(classes))
        return replace(super().to_portable(), labels=EncodedLabels(classes, self.labels.codes))

    def to_array(self) -> Array:
        return self.labels.to_array()

    def get_strata(self) -> Array:
        return self.labels.codes

    def compute_class_weights(self, weights: Array, read: ColumnReader) -> Array | None:
        """Return the weight of each class, given the sample ``weights``."""
        if isinstance(self.class_weight, RealArray):
            return read(self.class_weight)
        return compute_balanced_weights(self.labels, weights) if self.class_weight else None

    def apply_class_weights(self, weights: Array, read: ColumnReader) -> tuple[Array, Array]:
        codes, factors = self.labels.codes, self.compute_class_weights(weights, read)
        return codes, weights if factors is None else weights * factors[codes]

    def find_present_classes(self, sample: WeightedSample) -> list[int]:
        classes = self.labels.classes
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]}; two or more are needed")
        present = np.flatnonzero(np.bincount(sample.target[sample.weights != 0])).tolist()
        if len(present) < 2:
            absent = min(set(range(len(classes))) - set(present))
            raise ValueError(
                f"every row of class {classes[absent]} has weight zero, and fewer than two "
                "classes are left"
            )
        return present

    def build_rule(self, present: Sequence[int]) -> VotingRule:
        return VotingRule.from_classes(self.labels.classes, present, self.multiclass == "ovr")


class DecisionRule:
    """
    A map from decision values to an *outcome*: a class code, a predicted value, or 1 or -1.

    Its methods take floats or exact numbers. ``values`` has a row for each input row and a column
    for each decision function.
    """

    classes: Array
    """The possible labels, if the rule has labels."""

    estimator_type: ClassVar[str] = "classifier"
    score_name: ClassVar[str] = "accuracy"
    score_style: ClassVar[str] = ".1%"
    has_labels: ClassVar[bool] = True

    @property
    def function_count(self) -> int:
        """Return the number of decision functions."""
        return 1

    @property
    def one_vs_one_class_count(self) -> int:
        """Return the number of classes for one-vs-one training, and otherwise 0."""
        return 0

    @property
    def is_one_vs_rest(self) -> bool:
        """Return whether decision values are compared with each other (one-vs-rest), not with 0."""
        return False

    def select_function_rule(self, index: int) -> DecisionRule:
        """Return the rule of the decision function at ``index``, on its own."""
        return self

    def split_sample(self, sample: WeightedSample) -> Iterator[tuple[Array, WeightedSample]]:
        """Yield the row indices and the sample of each decision function's subproblem."""
        yield np.arange(len(sample)), sample

    def compute_outcomes(self, values: Array) -> Array:
        """Return the outcome of each row of ``values``."""
        raise NotImplementedError

    def mark_certain_outcomes(self, outcomes: Array, lower: Array, upper: Array) -> Array:
        """Mark the rows whose outcome holds for all values between ``lower`` and ``upper``."""
        raise NotImplementedError

    def mark_dependent_rows(self, index: int, outcomes: Array) -> Array:
        """Mark the rows whose outcome the decision function at ``index`` helps to establish."""
        return np.ones(len(outcomes), bool)

    def get_scores(self, values: Array) -> Array:
        """Return what scikit-learn's ``decision_function`` gives for these values."""
        return values[:, 0]

    def decode_outcomes(self, outcomes: Array) -> Array:
        """Convert outcomes to the user's labels or values."""
        return outcomes

    def encode_targets(self, y: Column, row_count: int) -> Array:
        """Validate the true targets ``y``, and encode them as outcomes."""
        raise NotImplementedError

    def score(self, outcomes: Array, truth: Array, weights: Array | None = None) -> Scalar:
        """Return the accuracy, as an exact fraction if ``weights`` is ``None``."""
        if weights is None:
            return mpq(int(np.count_nonzero(outcomes == truth)), len(truth))
        return np.average(outcomes == truth, weights=weights)


class RegressionRule(DecisionRule):
    """The decision value is the prediction."""

    estimator_type, score_name, score_style = "regressor", "R^2", ".4f"
    has_labels = False

    def compute_outcomes(self, values: Array) -> Array:
        return values[:, 0]

    def encode_targets(self, y: Column, row_count: int) -> Array:
        return validate_column(y, "y", row_count).values

    def score(self, outcomes: Array, truth: Array, weights: Array | None = None) -> Scalar:
        """Return `R^2`. For constant targets it is 1 if the error is 0, and otherwise 0."""
        weights = np.ones(len(truth), int) if weights is None else weights
        error = ((truth - outcomes) ** 2 * weights).sum()
        if np.ptp(truth.astype(float)) == 0:
            return int(error == 0)
        mean = (truth * weights).sum() / weights.sum().item()
        return 1 - error / ((truth - mean) ** 2 * weights).sum()


class NoveltyRule(DecisionRule):
    """The outcome is 1, an inlier, where f >= 0, and -1, an outlier, where f < 0."""

    classes = np.array([-1, 1])

    def compute_outcomes(self, values: Array) -> Array:
        return np.where(values[:, 0] < 0, -1, 1)

    def mark_certain_outcomes(self, outcomes: Array, lower: Array, upper: Array) -> Array:
        return (self.compute_outcomes(lower) == outcomes) & (
            self.compute_outcomes(upper) == outcomes
        )

    def encode_targets(self, y: Column, row_count: int) -> Array:
        truth = validate_column(y, "y", row_count).values
        if (np.abs(truth) != 1).any():
            raise ValueError("y must be 1 for an inlier and -1 for an outlier")
        return truth


@dataclass(frozen=True, eq=False)
class VotingRule(DecisionRule):
    """
    One-vs-one or one-vs-rest classification, with one decision function for each of ``pairs``.

    Class codes count from 0. The positive class of a pair wins where f > 0. The outcome is the
    class with the most wins or, for one-vs-rest, the largest value. Ties go to the smaller code.
    """

    classes: Array
    pairs: Sequence[ClassPair]

    @classmethod
    def from_classes(
        cls, classes: Array, present: Sequence[int], against_rest: bool = False
    ) -> VotingRule:
        """Return the rule on the ``present`` classes. The larger code of a pair is positive."""
        if against_rest and len(present) > 2:
            return cls(classes, [(None, code) for code in present])
        return cls(classes, list(itertools.combinations(present, 2)))

    @property
    def function_count(self) -> int:
        return len(self.pairs)

    @property
    def one_vs_one_class_count(self) -> int:
        return 0 if self.is_one_vs_rest else len(self.classes)

    @property
    def is_one_vs_rest(self) -> bool:
        return self.pairs[0][0] is None

    def split_sample(self, sample: WeightedSample) -> Iterator[tuple[Array, WeightedSample]]:
        if self.one_vs_one_class_count <= 2:
            for _, positive in self.pairs:
                sides = np.where(sample.target == positive, 1, -1)
                yield np.arange(len(sample)), WeightedSample(sides, sample.weights, sample.columns)
            return
        class_rows = [(sample.target == k).nonzero()[0] for k in range(len(self.classes))]
        sides = np.empty(len(sample), np.int64)
        for negative, positive in self.pairs:
            assert negative is not None
            rows = np.concatenate([class_rows[negative], class_rows[positive]])
            rows.sort()
            sides[class_rows[negative]], sides[class_rows[positive]] = -1, 1
            columns = {name: column[rows] for name, column in sample.columns.items()}
            yield rows, WeightedSample(sides[rows], sample.weights[rows], columns)

    def select_function_rule(self, index: int) -> DecisionRule:
        return ClassPairRule.from_voting_rule(self, index)

    def count_votes(self, values: Array) -> Array:
        """Return the number of pairs that each class wins, for each row of ``values``."""
        votes = np.zeros((len(self.classes), len(values)), np.int16)
        for (negative, positive), is_won in zip(self.pairs, values.T > 0, strict=True):
            votes[positive] += is_won
            votes[negative] += ~is_won
        return votes.T

    def get_class_masks(self, index: int, truth: Array) -> tuple[Array, Array]:
        """Return masks of the rows in the negative and the positive class of a function."""
        negative, positive = self.pairs[index]
        is_positive = truth == positive
        return (truth >= 0) & ~is_positive if negative is None else truth == negative, is_positive

    def get_scores(self, values: Array) -> Array:
        return values[:, 0] if len(self.classes) == 2 else self.compute_class_scores(values)

    def compute_class_scores(self, values: Array) -> Array:
        """Return a score for each class; for one-vs-one, its votes as scikit-learn reports them."""
        if self.is_one_vs_rest:
            scores = np.full((len(values), len(self.classes)), -np.inf)
            scores[:, [code for _, code in self.pairs]] = values
            return scores
        sides = np.zeros((values.shape[1], len(self.classes)))
        sides[np.arange(len(sides))[:, None], np.array(self.pairs)] = -1, 1
        confidence = values @ sides  # bounded below, so that it only breaks ties in the vote
        return self.count_votes(values) + confidence / (3 * (np.abs(confidence) + 1))

    def compute_outcomes(self, values: Array) -> Array:
        negative, positive = self.pairs[0]
        if negative is None:
            return np.array([code for _, code in self.pairs])[values.argmax(axis=1)]
        if len(self.pairs) == 1:
            return np.array([negative, positive]).take(values[:, 0] > 0)
        return self.count_votes(values).argmax(axis=1)

    def mark_certain_outcomes(self, outcomes: Array, lower: Array, upper: Array) -> Array:
        """Require the predicted class's lowest score to beat every other class's highest."""
        min_scores, max_scores = np.full((2, len(outcomes), len(self.classes)), -np.inf)
        if self.is_one_vs_rest:
            present = [code for _, code in self.pairs]
            min_scores[:, present], max_scores[:, present] = lower, upper
        else:
            present = np.unique(np.array(self.pairs)).tolist()
            min_scores[:, present] = max_scores[:, present] = 0
            for (negative, positive), must_win, may_win in zip(
                self.pairs, lower.T > 0, upper.T > 0, strict=True
            ):
                min_scores[:, positive] += must_win
                max_scores[:, positive] += may_win
                min_scores[:, negative] += ~may_win
                max_scores[:, negative] += ~must_win
        predicted = np.arange(len(outcomes)), outcomes
        max_scores[predicted] = min_scores[predicted]
        return (max_scores.argmax(axis=1) == outcomes) & (min_scores[predicted] > -np.inf)

    def mark_dependent_rows(self, index: int, outcomes: Array) -> Array:
        """A class that wins all its own pairs wins the vote."""
        negative, positive = self.pairs[index]
        return (negative is None) | (outcomes == negative) | (outcomes == positive)

    def decode_outcomes(self, outcomes: Array) -> Array:
        return self.classes.take(outcomes)

    def encode_targets(self, y: Column, row_count: int) -> Array:
        """Encode a label that is not among ``classes`` as -1."""
        labels = encode_labels(y, row_count)
        codes = EncodedLabels(self.classes, labels.codes[:0]).find_class_indices(labels.classes)
        if (codes < 0).all():
            raise ValueError(f"y has none of the model's labels, which are {self.classes.tolist()}")
        return codes[labels.codes]


@dataclass(frozen=True, eq=False)
class ClassPairRule(VotingRule):
    """The binary rule of one ``pair`` of ``parent_rule``, with class codes 0 and 1."""

    parent_rule: VotingRule
    pair: ClassPair

    @classmethod
    def from_voting_rule(cls, rule: VotingRule, index: int) -> ClassPairRule:
        """Return the rule of the decision function at ``index``."""
        sides, labels = rule.pairs[index], rule.classes.tolist()
        classes = to_object_array(REST_LABEL if code is None else labels[code] for code in sides)
        return cls(classes, [(0, 1)], rule, sides)

    def encode_targets(self, y: Column, row_count: int) -> Array:
        codes, (negative, positive) = self.parent_rule.encode_targets(y, row_count), self.pair
        return np.where(codes == positive, 1, 0 if negative is None else (codes == negative) - 1)


def mark_near_ties(values: Array) -> Array:
    """Mark the values that tie for their row's maximum, within a relative 1e-7."""
    maximum = values.max(axis=1, keepdims=True)
    is_near_tie = values >= maximum - 1e-7 * np.abs(maximum)
    return is_near_tie & (is_near_tie.sum(axis=1, keepdims=True) > 1)
