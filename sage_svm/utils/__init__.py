"""Threads, progress reports, atomic files, type aliases, and text and LaTeX output."""
