"""
A pytest plugin that substitutes the sage_svm estimators for scikit-learn's in its test suite.

``EXPECTED_FAILURES`` maps each reason to test names or regular expressions. docs/migrating.md
documents the differences that affect users.
"""

import re

import pytest
import sklearn.svm

from sage_svm import estimators

for name in estimators.__all__:
    setattr(sklearn.svm, name, getattr(estimators, name))

EXPECTED_FAILURES = {
    "probability=True, which scikit-learn deprecates, is rejected": [
        "test_probability",
        "test_hasattr_predict_proba",
        "test_probability_raises_futurewarning",
        "test_svc_nusvc_probA_probB_deprecated",
        "test_svc",
        "test_unsorted_indices",
        "test_sparse_svc_clone_with_callable_kernel",
    ],
    "penalty='l1' is rejected": [
        "test_linearsvc_parameters.*-l1-",
        r"test_linearsvc\[\d",
        "test_dense_liblinear_intercept_handling",
        "test_sparse_liblinear_intercept_handling",
        "test_linearsvm_liblinear_sample_weight.*params0",
    ],
    "multi_class='crammer_singer' is rejected": [
        "test_linearsvc_crammer_singer",
        "test_crammer_singer_binary",
    ],
    "dual is ignored, so every value is accepted": ["test_linearsvc_parameters.*False-l2-hinge"],
    "the linear estimators ignore max_iter": ["test_linear_svm_convergence_warnings"],
    "a negative sample weight is rejected, not treated as 0": [
        "test_negative_sample_weights_mask_all_samples.*are-negative",
        "test_negative_weights_svc_leave_just_one_label",
        "test_negative_weights_svc_leave_two_labels.*label-1",
        "test_negative_weight_equal_coeffs.*label-1",
    ],
    "sparse input is accepted where scikit-learn rejects it": [
        "test_bad_input",
        "test_sparse_precomputed",
    ],
    "the error message differs, or is a ConvergenceError": [
        "test_negative_sample_weights_mask_all_samples.*are-zero",
        "test_svc_nonfinite_params",
    ],
    "a kernel function's wrong shape is rejected by fit, not by predict": ["test_svr_errors"],
    "the fit converges within the test's max_iter": [
        "test_libsvm_convergence_warnings",
        "test_timeout",
    ],
    "equivalent fits agree to tol, not to the last digit": [
        "test_svc_clone_with_callable_kernel",
        "test_custom_kernel_not_array_input.*SVR",
        "test_svm_with_infinite_C.*SVR",
    ],
    "equal rows share their multiplier, unless the kernel is precomputed": ["test_precomputed"],
    "the test relies on a tied vote that LIBSVM's rounding causes": ["test_svc_ovr_tie_breaking"],
    "the test modifies a private attribute": [
        "test_tweak_params",
        "test_svc_raises_error_internal_representation",
    ],
}


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, patterns in EXPECTED_FAILURES.items():
            if any(
                pattern == item.originalname
                or (not pattern.isidentifier() and re.match(pattern, item.name))
                for pattern in patterns
            ):
                item.add_marker(pytest.mark.xfail(reason=reason))
