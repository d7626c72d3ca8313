r"""
The formulations, one in each module, and their training and prediction. Nothing here imports Sage.

In each formulation `f(x) = \langle w, \phi(x) \rangle + b`, `s_i` is the weight of row i, and `S`
is the sum of the weights. :mod:`sage_svm.formulations.base` describes how to add one.
"""
