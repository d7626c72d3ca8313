"""Exact and ball arithmetic, exact solvers, rounding bounds, KKT proofs and certificates."""
