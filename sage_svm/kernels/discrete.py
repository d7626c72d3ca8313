"""Kernels on graphs and on permutations."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gmpy2 import mpq

from sage_svm import limits
from sage_svm.io.arrays import RealArray
from sage_svm.io.features import FeatureVocabulary, ObjectFeatures, map_objects
from sage_svm.io.scalars import validate_integer
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.objects import ExplicitKernel
from sage_svm.utils import progress
from sage_svm.utils.typing import Array, Number

if TYPE_CHECKING:
    from sage.graphs.generic_graph import GenericGraph


class WeisfeilerLehmanKernel(ExplicitKernel, name="weisfeiler_lehman"):
    """
    Count the pairs of equally coloured vertices of two graphs, over rounds of colour refinement.

    A vertex's initial colour is its ``set_vertex`` label, if any. Each of the ``iterations``
    recolours it by its previous colour and the multiset of its neighbours' colours. In a digraph
    those are its out-neighbours. Edge labels are ignored.

    EXAMPLES::

        sage: from sage_svm import *
        sage: K, path = WeisfeilerLehmanKernel(1), graphs.PathGraph(3)
        sage: K(path, graphs.CycleGraph(4))
        16
        sage: path.set_vertex(0, 'nitrogen')
        sage: K(path, graphs.CycleGraph(4))
        8

    REFERENCES:

    - N. Shervashidze, P. Schweitzer, E. J. van Leeuwen, K. Mehlhorn and K. M. Borgwardt,
      Weisfeiler-Lehman graph kernels, *Journal of Machine Learning Research* 12 (2011).
    """

    has_named_features = False

    def __init__(self, iterations: Number = 3) -> None:
        self.iterations = validate_integer("iterations", iterations, 0)
        limits.REFINEMENTS.check(self.iterations)

    def features(self, objects: Sequence[object], vocabulary: FeatureVocabulary) -> ObjectFeatures:
        """Return the colour counts. A refined colour's key holds the colours that determine it."""
        from scipy.sparse import csr_matrix

        labels, arcs = zip(*map_objects(_extract_labels_and_arcs, objects), strict=True)
        orders = np.array([*map(len, labels)])
        vertex_offsets = np.repeat(orders.cumsum() - orders, [*map(len, arcs)])
        tails, heads = (np.concatenate(arcs) + vertex_offsets[:, None]).T
        colours = [
            vocabulary.map_to_columns(
                ("label", label) for graph_labels in labels for label in graph_labels
            )
        ]
        for _ in range(self.iterations):
            progress.report_step()
            colours.append(_refine_colours(colours[-1], tails, heads, vocabulary))
        graphs = np.tile(np.arange(len(orders)).repeat(orders), len(colours))
        entries = np.ones(len(graphs)), (graphs, np.concatenate(colours))
        return ObjectFeatures(RealArray(csr_matrix(entries, (len(orders), len(vocabulary)))), True)


def _extract_labels_and_arcs(graph: GenericGraph) -> tuple[list[object], Array]:
    """Return the vertex labels and the arcs as index pairs. An edge is two arcs, a loop one."""
    if not hasattr(graph, "get_vertices"):
        raise TypeError(f"WeisfeilerLehmanKernel takes Sage's graphs, not {type(graph).__name__}")
    labels = graph.get_vertices()
    indices = {vertex: k for k, vertex in enumerate(labels)}
    pairs = [
        (indices[u], indices[v]) for u, v in graph.edge_iterator(labels=False, sort_vertices=False)
    ]
    if not graph.is_directed():
        pairs += [(v, u) for u, v in pairs if u != v]
    arcs = np.fromiter(itertools.chain.from_iterable(pairs), np.int64, 2 * len(pairs))
    return [*labels.values()], arcs.reshape(-1, 2)


def _refine_colours(
    colours: Array, tails: Array, heads: Array, vocabulary: FeatureVocabulary
) -> Array:
    """Return the colours after one refinement, processing the vertices of each degree together."""
    neighbour_colours = np.sort(tails * len(vocabulary) + colours[heads]) % max(len(vocabulary), 1)
    degrees = np.bincount(tails, minlength=len(colours))
    starts, refined = degrees.cumsum() - degrees, np.empty_like(colours)
    for degree in np.unique(degrees):
        vertices = np.flatnonzero(degrees == degree)
        keys = np.vstack(
            [colours[vertices], neighbour_colours[np.arange(degree)[:, None] + starts[vertices]]]
        )
        order = np.lexsort(keys)
        is_new = np.append(True, np.diff(keys[:, order]).any(axis=0))
        columns = vocabulary.map_to_columns(zip(*keys[:, order[is_new]].tolist(), strict=True))
        refined[vertices[order]] = columns[is_new.cumsum() - 1]
    return refined


class KendallKernel(ExplicitKernel, name="kendall"):
    r"""
    Kendall's `\tau` of two permutations: the fraction of concordant minus discordant pairs.

    A feature is the sign of `\sigma(j) - \sigma(i)`, for `i < j`. Any sequence of numbers is
    accepted as a ranking, in which a tie counts 0. A vector kernel applied to these features
    receives the signs, not divided by their number; a Gaussian kernel then gives Mallows's kernel.

    EXAMPLES::

        sage: from sage_svm import *
        sage: KendallKernel()(Permutation([1, 2, 3]), Permutation([2, 1, 3]))
        1/3

    REFERENCES:

    - Y. Jiao and J.-P. Vert, The Kendall and Mallows kernels for permutations, *ICML* 2015.
    """

    def features(self, objects: Sequence[object], vocabulary: FeatureVocabulary) -> ObjectFeatures:
        ranks = map_objects(_compute_ranks, objects)
        size = len(ranks[0])
        for row, ranking in enumerate(ranks):
            if len(ranking) != size or size < 2:
                raise ValueError(
                    f"the permutations must have the same length, at least 2, but row {row} has "
                    f"length {len(ranking)}" + (f" and row 0 has {size}" if row else "")
                )
        limits.FEATURE_ENTRIES.check(len(ranks) * size * (size - 1) // 2)
        table = np.array(ranks)
        signs = np.empty((len(ranks), size * (size - 1) // 2))
        for i in range(size - 1):
            start = i * size - i * (i + 1) // 2
            signs[:, start : start + size - 1 - i] = np.sign(table[:, i + 1 :] - table[:, i, None])
        names = None
        if signs.shape[1] <= limits.EXPRESSION.most:  # no expression can have more terms
            pairs = itertools.combinations(range(1, size + 1), 2)
            names = tuple(f"rises_{a}_{b}" for a, b in pairs)
        return ObjectFeatures(RealArray(signs, None, names), False)

    def get_vector_kernel(self, width: int) -> Kernel:
        return self.kernel if "kernel" in vars(self) else self.kernel * mpq(1, width)


def _compute_ranks(permutation: Sequence[Number]) -> list[int]:
    """Return the dense ranks of a sequence, or of a permutation group element's images."""
    values = list(permutation.tuple() if hasattr(permutation, "tuple") else permutation)
    if isinstance(permutation, (str, Mapping, set, frozenset)) or any(
        value != value for value in values
    ):
        raise TypeError("KendallKernel takes permutations, or sequences of numbers other than NaN")
    ranks = {value: k for k, value in enumerate(sorted(set(values)))}
    return [ranks[value] for value in values]
