"""Helpers that modify a certificate file."""

import copy
import hashlib
import json
from fractions import Fraction


def iter_leaves(node, path=()):
    if not isinstance(node, (dict, list)):
        yield path, node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from iter_leaves(child, (*path, key))


def alter_field(document, path, value):
    document = node = copy.deepcopy(document)
    for key in path[:-1]:
        node = node[key]
    if value is None or isinstance(value, bool):
        node[path[-1]] = "1/3" if value is None else not value
    elif isinstance(value, int):
        node[path[-1]] = value + 1
    else:
        numeric = value.lstrip("-").replace("/", "").isdigit()
        node[path[-1]] = str(Fraction(value) - 7) if numeric else value + "x"
    return document


def update_checksum(document):
    text = json.dumps(document["parts"], sort_keys=True)
    return document | {"sha256": hashlib.sha256(text.encode()).hexdigest()}
