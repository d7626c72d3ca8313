"""Plots as Sage graphics, drawn from records of points and functions. No model is imported."""
