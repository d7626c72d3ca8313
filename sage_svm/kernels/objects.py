"""Kernels on arbitrary objects, defined by a function of two objects or by a feature map."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import ClassVar, Self

from sage_svm.io.features import FeatureVocabulary, ObjectFeatures, extract_features
from sage_svm.io.scalars import validate_integer
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.standard import LinearKernel
from sage_svm.utils.typing import Json, Number

type FeatureFunction = Callable[..., Iterable[object]]


class ObjectKernel(Kernel):
    """A kernel on objects. An ``ObjectEncoder`` converts it to a row kernel before solving."""

    takes_objects, has_formula, is_selectable = True, False, False

    def list_code_parameters(self) -> list[str]:
        """Return the names of the parameters that are user code, which a file cannot store."""
        return []


class FunctionKernel(ObjectKernel, name="function"):
    """
    The kernel whose value at two objects is that of a symmetric Python function.

    It is not known to be positive semidefinite, so that is checked on the training objects.

    EXAMPLES::

        sage: from sage_svm import *
        sage: K = FunctionKernel(gcd)
        sage: P = ClassificationProblem([2, 4, 6, 3, 9, 5], [1, 1, 1, 0, 0, 0], C=oo, kernel=K)
        sage: model = P.solve(exact=True)
        sage: model.predict([8, 27]), model.verify().is_optimal()
        ([1, 0], True)
    """

    is_rational = True

    def __init__(self, k: Callable[..., Number]) -> None:
        if not callable(k):
            raise TypeError(f"k must be a function of two objects, not {type(k).__name__}")
        self.k = k

    def list_code_parameters(self) -> list[str]:
        return ["k"]

    def __repr__(self) -> str:
        return f"FunctionKernel({_get_function_name(self.k)})"


def _get_function_name(function: object) -> str:
    return str(getattr(function, "__name__", "a function"))


class ExplicitKernel(ObjectKernel):
    """A vector ``kernel`` (default: linear) on the features that a subclass extracts."""

    kernel: Kernel = LinearKernel()
    has_named_features: ClassVar[bool] = True

    def features(self, objects: Sequence[object], vocabulary: FeatureVocabulary) -> ObjectFeatures:
        """Return the features of ``objects``, adding new keys to ``vocabulary``."""
        raise NotImplementedError

    def get_vector_kernel(self, width: int) -> Kernel:
        """Return the vector kernel to apply to ``width`` features."""
        return self.kernel

    def replace_vector_kernel(self, kernel: Kernel) -> Self:
        """Return the same feature map with the vector kernel ``kernel``."""
        if not isinstance(kernel, Kernel) or kernel.takes_objects or not kernel.has_coordinates:
            raise TypeError(f"kernel must be a kernel of vectors, not {kernel!r}")
        result = type(self).__new__(type(self))
        vars(result).update(vars(self), kernel=kernel)
        if kernel == LinearKernel():
            del result.kernel
        return result

    def strip_vector_kernel(self) -> Self:
        """Return the same feature map with the linear kernel."""
        return self.replace_vector_kernel(LinearKernel())

    @classmethod
    def from_parameters(cls, parameters: Json) -> Self:
        own_parameters = {name: value for name, value in parameters.items() if name != "kernel"}
        return cls(**own_parameters).replace_vector_kernel(parameters.get("kernel", LinearKernel()))

    @property
    def is_rational(self) -> bool:  # type: ignore[override]
        return self.kernel.is_rational

    def is_semidefinite(self) -> bool:
        return self.kernel.is_semidefinite()

    def _format_feature_map(self) -> str:
        return Kernel.__repr__(self.strip_vector_kernel())

    def __repr__(self) -> str:
        if "kernel" not in vars(self):
            return self._format_feature_map()
        is_composite = len([*self.kernel.pieces()]) > 1
        text = f"({self.kernel!r})" if is_composite else repr(self.kernel)
        return f"{text}.on({self._format_feature_map()})"


class FeatureKernel(ExplicitKernel, name="features"):
    r"""
    The dot product of features `\phi(x)`, or another ``kernel`` of them.

    INPUT:

    - ``phi`` -- a function that gives an object's vector of numbers, or a dictionary of them in
      which a missing key means 0. The keys name the features.
    - ``kernel`` -- (default: linear) a kernel of vectors; ``kernel.on(FeatureKernel(phi))`` is
      the same
    - ``names`` -- names for the entries of a vector

    EXAMPLES::

        sage: from sage_svm import *
        sage: K = FeatureKernel(lambda G: {'order': G.order(), 'size': G.size()})
        sage: K(graphs.PathGraph(3), graphs.CompleteGraph(4))
        24
        sage: X = [graphs.PathGraph(n) for n in (3, 9)] + [graphs.CycleGraph(n) for n in (3, 9)]
        sage: model = ClassificationProblem(X, [0, 0, 1, 1], C=oo, kernel=K).solve(exact=True)
        sage: model.expression()
        -2*order + 2*size + 1
        sage: model.predict(graphs.StarGraph(20))
        0
    """

    def __init__(
        self,
        phi: FeatureFunction,
        kernel: Kernel = LinearKernel(),
        names: Iterable[str] | None = None,
    ) -> None:
        if not callable(phi):
            raise TypeError(f"phi must be a function of one object, not {type(phi).__name__}")
        self.phi, self.names = phi, None if names is None else [*map(str, names)]
        vars(self).update(vars(self.replace_vector_kernel(kernel)))

    def list_code_parameters(self) -> list[str]:
        return ["phi"]

    def features(self, objects: Sequence[object], vocabulary: FeatureVocabulary) -> ObjectFeatures:
        return extract_features(self.phi, objects, vocabulary, self.names)

    def _format_feature_map(self) -> str:
        return f"FeatureKernel({_get_function_name(self.phi)})"


class SpectrumKernel(ExplicitKernel, name="spectrum"):
    """
    Count the pairs of equal factors of length k, in two strings, words or other sequences.

    EXAMPLES::

        sage: from sage_svm import *
        sage: SpectrumKernel(2)('abab', Word('bab'))
        3

    REFERENCES:

    - C. Leslie, E. Eskin and W. S. Noble, The spectrum kernel: a string kernel for SVM protein
      classification, *Pacific Symposium on Biocomputing* 7 (2002).
    """

    def __init__(self, k: Number = 3) -> None:
        self.k = validate_integer("k", k, 1)

    def features(self, objects: Sequence[object], vocabulary: FeatureVocabulary) -> ObjectFeatures:
        return extract_features(self._count_factors, objects, vocabulary)

    def _count_factors(self, word: Sequence[object]) -> dict[object, int]:
        is_infinite = hasattr(word, "is_finite") and not word.is_finite()
        if is_infinite or not hasattr(word, "__getitem__") or hasattr(word, "keys"):
            raise TypeError(
                f"SpectrumKernel takes a string or a finite word, not {type(word).__name__}"
            )
        letters: Sequence[object] = word if isinstance(word, str) else tuple(word)
        counts: dict[object, int] = {}
        for start in range(len(letters) - self.k + 1):
            factor = letters[start : start + self.k]
            if not isinstance(factor, str) and all(type(a) is str and len(a) == 1 for a in factor):
                factor = "".join(map(str, factor))  # a Word gets the same key as its string
            counts[factor] = counts.get(factor, 0) + 1
        return counts


def entries(row: Sequence[object]) -> Sequence[object]:
    """Return ``row``: the identity feature map of a vector kernel. Messages print this name."""
    return row


def lift_to_objects(kernel: Kernel) -> Kernel:
    """Return ``kernel`` with each vector kernel in it wrapped as an object kernel."""
    return kernel.mapped(lambda part: part if part.takes_objects else FeatureKernel(entries, part))


def list_object_kernels(kernel: Kernel) -> list[ObjectKernel]:
    """Return the object kernels at the leaves of ``kernel``."""
    subkernels = lift_to_objects(kernel).pieces()
    return [part for part in subkernels if isinstance(part, ObjectKernel)]
