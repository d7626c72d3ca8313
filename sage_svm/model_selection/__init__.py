"""
Cross-validation, leave-one-out, calibration and grid search.

Worker processes import this module, ``folds`` and ``grid_search``, so those do not import Sage.
"""
