"""Compare each estimator with scikit-learn's. CI runs this where Sage and cvxopt are absent."""

import numpy as np
from sklearn import svm

from sage_svm import estimators

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 4))
targets = X[:, 0] + X[:, 1] ** 2 + rng.normal(size=300) / 3
for name in ("SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM"):
    for kernel in ("rbf", "linear"):
        rows, y = X + 3, targets > 1 if name.endswith("C") else targets
        options = {"kernel": kernel, "tol": 1e-7} | ({"nu": 0.7} if name == "NuSVC" else {})
        actual, expected = (
            getattr(module, name)(**options).fit(rows, y) for module in (estimators, svm)
        )
        method = "predict" if name.endswith("R") else "decision_function"
        values = [getattr(fitted, method)(rows) for fitted in (actual, expected)]
        np.testing.assert_allclose(*values, atol=2e-3 * np.abs(values[1]).max(), err_msg=name)
assert estimators.LinearSVC().fit(X, X[:, 0] > 0).score(X, X[:, 0] > 0) > 0.97
assert estimators.LinearSVR().fit(X, X[:, 0]).score(X, X[:, 0]) > 0.999
print("The estimators agree with scikit-learn's.")
