"""
scikit-learn's seven SVM estimators, on this package's solvers. Sage is not imported.

EXAMPLES::

    sage: from sage_svm import moons
    sage: from sage_svm.estimators import SVC
    sage: X, y = moons()
    sage: fitted = SVC(C=10, gamma=1/2).fit(X, y)
    sage: fitted.score(X, y) > 0.9
    True
    sage: fitted.to_sage(X, y).verify().gap() < 1/10
    True
"""

from sage_svm.estimators.classes import SVC, SVR, NuSVC, NuSVR, OneClassSVM
from sage_svm.estimators.linear import LinearSVC, LinearSVR

__all__ = ["SVC", "SVR", "LinearSVC", "LinearSVR", "NuSVC", "NuSVR", "OneClassSVM"]
