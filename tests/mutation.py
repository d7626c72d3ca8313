"""Mutation testing: remove a term from an error bound, to check that a test then fails."""

import inspect
import textwrap


def mutate_source(monkeypatch, owner, name, old_text, new_text):
    """Recompile the function ``owner.name`` with ``old_text`` replaced by ``new_text``."""
    function = inspect.unwrap(getattr(owner, name))
    source = textwrap.dedent(inspect.getsource(function))
    assert old_text in source, f"{name} does not contain {old_text!r}"
    namespace = {}
    mutated_source = "from __future__ import annotations\n" + source.replace(old_text, new_text)
    exec(mutated_source, function.__globals__, namespace)
    monkeypatch.setattr(function, "__code__", inspect.unwrap(namespace[name]).__code__)
