"""Carries a config's types from the submitter to the ranks, since a job stores its config as plain JSON.

The types are dataclasses, enums and paths. Each rank runs the user's program, which defines them again.
"""

import dataclasses
import enum
import logging
import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigNode, ConfigStore
from omegaconf import DictConfig, ListConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException, ValidationError

from rankwise.schema import literal

logger = logging.getLogger(__name__)

INTERPOLATION = "interpolation"
"""In place of a type's name: the value is a `${...}` that gives an object which JSON cannot hold."""

Place = tuple[str, ...]
"""The keys that lead to a value."""


def find(config: Any) -> dict[Place, str]:
    """Return `module:name` of each type in a config, by its place. It may be OmegaConf's, or plain data."""
    return {place: _name_of(cls) for place, cls in _types_in(config, ())}


def restore(config: dict[str, Any], types: dict[Place, str]) -> DictConfig:
    """Return a resolved config with its types. A part that no longer fits its type stays plain."""
    restored = _restore(config, (), types)
    return restored if isinstance(restored, DictConfig) else OmegaConf.create(restored)


def _name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _types_in(value: Any, place: Place) -> Iterator[tuple[Place, type]]:
    if isinstance(value, enum.Enum):
        yield place, type(value)
    elif isinstance(value, Path):
        yield place, Path
    elif isinstance(value, DictConfig) and (cls := OmegaConf.get_type(value)) not in (dict, None):
        assert cls
        yield place, cls
    for key, item in _items(value):
        yield from _types_in(item, (*place, key.name if isinstance(key, enum.Enum) else str(key)))


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield a container's keys and values, and resolve none."""
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, DictConfig | ListConfig):
        for key in value.keys() if isinstance(value, DictConfig) else range(len(value)):
            if not (OmegaConf.is_missing(value, key) or OmegaConf.is_interpolation(value, key)):  # type: ignore[arg-type]
                yield key, value[key]  # type: ignore[index]


def _restore(value: Any, place: Place, types: dict[Place, str]) -> Any:
    name = types.get(place)
    if name == INTERPOLATION:
        return value
    if isinstance(value, list):
        return [_restore(item, (*place, str(index)), types) for index, item in enumerate(value)]
    if isinstance(value, dict):
        value = {key: _restore(item, (*place, str(key)), types) for key, item in value.items()}
    cls = _type_named(name) if name and isinstance(value, str | dict) else None
    if isinstance(value, str):
        return _text_as(cls, value)
    if cls is None or cls is Path or issubclass(cls, enum.Enum):
        return value
    try:
        return _as_structured(cls, value)
    except OmegaConfBaseException as error:
        logger.warning("rankwise: %s is not a %s: %s", ".".join(place) or "The config", cls.__name__, error)
        return value


def _text_as(cls: type | None, text: str) -> Any:
    if cls is Path:
        return Path(text)
    if cls and issubclass(cls, enum.Enum) and text in cls.__members__:
        return cls[text]
    return literal(text)  # It is resolved already: what still looks like an interpolation is the user's text.


def _as_structured(cls: type, values: dict[Any, Any]) -> DictConfig:
    node: DictConfig = OmegaConf.structured(cls)
    with flag_override(node, ["struct", "readonly"], False):
        for key in set(node.keys()) - set(values):
            del node[key]
        for key, value in values.items():
            try:
                node[key] = value
            except ValidationError:  # The field is a dataclass, and the value came from an interpolation.
                node.merge_with({key: value})
    return node


def _type_named(name: str) -> type | None:
    """Return the type that can be imported by `name`, or else the only one in the ConfigStore that has it."""
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):  # It was defined in a function, or by make_dataclass.
        found = None
    if isinstance(found, type):
        return found
    stored = {cls for node in _stored(ConfigStore.instance().repo) for _, cls in _types_in(node, ())}
    named = [cls for cls in stored if _name_of(cls) == name]
    return named[0] if len(named) == 1 else None


def _stored(group: dict[str, Any]) -> Iterator[DictConfig]:
    for entry in group.values():
        if isinstance(entry, ConfigNode):
            yield entry.node
        else:
            yield from _stored(entry)


def takes_no_other_attribute(config: DictConfig) -> bool:
    """Return whether `OmegaConf.to_object` would fail on a key of `config` that its dataclass does not declare."""
    cls: Any = OmegaConf.get_type(config)
    return dataclasses.is_dataclass(cls) and (cls.__dataclass_params__.frozen or "__slots__" in vars(cls))  # type: ignore[union-attr]
