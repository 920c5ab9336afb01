"""Nested dicts of weights."""

from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

Params = dict[str, Any]


def joined(*trees: Params) -> Params:
    """Later trees' leaves replace earlier ones'."""
    return unflatten_dict({path: leaf for tree in trees for path, leaf in flatten_dict(tree).items()})


def replaced(tree: Params, values: Params) -> Params:
    """With each leaf that `values` also has taken from there."""
    new = flatten_dict(values)
    return unflatten_dict({path: new.get(path, leaf) for path, leaf in flatten_dict(tree).items()})
