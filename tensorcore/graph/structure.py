"""The nesting of a model's results in tuples, lists, dictionaries, named tuples and dataclasses."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

_KEYED_CONTAINERS = ("dict", "namedtuple", "dataclass")
_CONTAINERS = ("tuple", "list", *_KEYED_CONTAINERS)


class NamedResults(dict[str, Any]):
    """Replaces a dataclass, whose class a saved model cannot hold. It is read like Transformers' `ModelOutput`.

    Every field is an attribute. Those that are not None are also items, by name and by position.
    """

    def __init__(self, values: Any = ()) -> None:
        vars(self).update(values)
        super().__init__((name, value) for name, value in vars(self).items() if value is not None)

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(super().values())[key]


@dataclass(frozen=True, kw_only=True)
class Container:
    """`keys` are those of a dictionary, or the fields of a named tuple or a dataclass."""

    container_type: str
    children: "tuple[Structure, ...]"
    keys: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        has_keys = self.container_type in _KEYED_CONTAINERS
        if self.container_type not in _CONTAINERS or len(set(self.keys)) != len(self.children) * has_keys:
            raise ValueError(f"invalid container of results: {self.container_type} with keys {self.keys}")
        if self.container_type in ("namedtuple", "dataclass"):
            _make_named_tuple(self.keys)


#: An integer is the index of a result.
type Structure = int | Container | None


def flatten_results(value: Any, leaves: list[Any], leaf_type: type) -> Structure:
    """Append the leaves of `value` to `leaves`, and return its structure. `leaf_type` may itself be a dataclass."""
    if value is None:
        return None
    children: Iterable[Any]
    if is_dataclass(value) and not isinstance(value, leaf_type):
        container_type = "dataclass"
        keys = tuple(field.name for field in fields(value))
        children = (getattr(value, key) for key in keys)
    elif isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        container_type = "dict"
        keys = tuple(value)
        children = value.values()
    elif isinstance(value, tuple | list):
        keys = getattr(value, "_fields", ())
        container_type = "namedtuple" if keys else "tuple" if isinstance(value, tuple) else "list"
        children = value
    else:
        leaves.append(value)
        return len(leaves) - 1
    structures = tuple(flatten_results(child, leaves, leaf_type) for child in children)
    return Container(container_type=container_type, children=structures, keys=keys)


def unflatten_results(structure: Structure, leaves: Sequence[Any]) -> Any:
    if not isinstance(structure, Container):
        return None if structure is None else leaves[structure]
    children = [unflatten_results(child, leaves) for child in structure.children]
    if structure.container_type in ("dict", "dataclass"):
        items = zip(structure.keys, children, strict=True)
        return dict(items) if structure.container_type == "dict" else NamedResults(items)
    if structure.container_type == "namedtuple":
        return _make_named_tuple(structure.keys)(*children)
    return tuple(children) if structure.container_type == "tuple" else children


def list_leaves(structure: Structure) -> list[int]:
    if isinstance(structure, Container):
        return [leaf for child in structure.children for leaf in list_leaves(child)]
    return [] if structure is None else [structure]


@functools.cache
def _make_named_tuple(fields: tuple[str, ...]) -> type:
    """Raises ValueError unless every field is an identifier."""
    return collections.namedtuple("Outputs", fields)
