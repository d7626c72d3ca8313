"""The dual quadratic program, its preprocessing and its solvers."""
