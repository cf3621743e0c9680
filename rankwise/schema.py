"""Turns plain data (a config, a JSON record) into typed dataclasses, naming the key of whatever does not fit."""

import dataclasses
import functools
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from rankwise.errors import Refused, nearest

T = TypeVar("T")

_KEY_TAG = "<key>"
_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list such as [a,b]",
    dict: "a mapping such as {a:b}",
}


def load(cls: type[T], data: Any, key: str = "", *, ignore_unknown: bool = False) -> T:
    """Build `cls` from `data`, found at `key`. Stored records pass `ignore_unknown`: later releases add fields."""
    return typing.cast(T, _convert(cls, data, key, ignore_unknown))


def prepare(*hints: Any) -> None:
    """Work out now how to load these types and all that they hold, so that processes forked later need not."""
    for hint in hints:
        is_record: bool = dataclasses.is_dataclass(hint)
        if is_record:
            _plain_types(hint)
            _required(hint)
            prepare(*_hints(hint).values())
        else:
            prepare(*_parts(hint)[1])


@functools.cache
def _hints(cls: Any) -> dict[str, Any]:
    return typing.get_type_hints(cls)


@functools.cache
def _required(cls: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(cls) if f.default is f.default_factory is dataclasses.MISSING]


@functools.cache
def _parts(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(hint) or hint, typing.get_args(hint)


@functools.cache
def _plain_types(cls: Any) -> dict[str, tuple[Any, ...]]:
    """Return, by field, the types that need no conversion. A verdict loads tens of thousands of records."""
    plain = {}
    for name, hint in _hints(cls).items():
        origin, args = _parts(hint)
        if origin in (types.UnionType, typing.Union):
            plain[name] = args
        elif not args:
            plain[name] = (origin,)
    return plain


def _convert(hint: Any, value: Any, key: str, lenient: bool) -> Any:
    if hint is Any or type(value) is hint:
        return value
    origin, args = _parts(hint)
    if origin in (types.UnionType, typing.Union):
        return _convert_union(args, value, key, lenient)
    if origin is Literal:
        if value in args:
            return value
        raise Refused(f"{key} cannot be {value!r}. {nearest(str(value), map(str, args))}")
    if isinstance(value, dict) and dataclasses.is_dataclass(hint):
        return _convert_dataclass(hint, value, key, lenient)
    if origin is list and isinstance(value, list):
        return [_convert(args[0], item, f"{key}[{i}]", lenient) for i, item in enumerate(value)]
    if origin is dict and isinstance(value, dict):
        return {str(name): _convert(args[1], item, f"{key}.{name}", lenient) for name, item in value.items()}
    # YAML and the command line guess types: 1e3 may be a count, and 2024 a partition's name.
    if hint in (int, float) and isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?", value):
        return _convert(hint, float(value), key, lenient)  # As ${oc.env:NODES} gives it.
    if hint is float and type(value) is int:
        return float(value)
    if hint is int and type(value) is float and value.is_integer():
        return int(value)
    if hint is str and type(value) in (int, float):
        return str(value)
    shown = "null" if value is None else repr(value)
    raise Refused(f"{key or 'the top level'} must be {_WORDS.get(origin, _WORDS[dict])}, not {shown}.")


def _convert_union(options: tuple[Any, ...], value: Any, key: str, lenient: bool) -> Any:
    if type(value) in options:
        return value
    errors = []
    for option in options:
        try:
            return _convert(option, value, key, lenient)
        except Refused as error:
            errors.append(error)
    raise errors[0]


def _convert_dataclass(cls: Any, data: dict[str, Any], key: str, lenient: bool) -> Any:
    hints, prefix = _hints(cls), f"{key}." if key else ""
    values, ready = {}, _plain_types(cls)
    for name, value in data.items():
        if type(value) in ready.get(name, ()):
            values[name] = value
        elif name in hints:
            values[name] = _convert(hints[name], value, prefix + name, lenient)
        elif not lenient:
            raise Refused(f"There is no key {prefix}{name}. {nearest(f'{prefix}{name}', (prefix + n for n in hints))}")
    for name in _required(cls):
        if name not in values:
            raise Refused(f"{prefix}{name} is required.")
    return cls(**values)


def require_at_least(minimum: float, section: str, **values: float | None) -> None:
    """Refuse the first of `values` that is below `minimum`. None means unset, and passes."""
    for name, value in values.items():
        if value == float("inf"):
            raise Refused(f"{section}.{name} cannot be infinite. For no limit, where there may be none, use null.")
        if value is not None and not value >= minimum:
            raise Refused(f"{section}.{name} must be at least {minimum:g}, not {value:g}.")


def tag_keys(data: Any) -> Any:
    """Return `data` with its keys that are not text tagged. JSON would turn the key 0 into "0" for good."""
    return _map_keys(data, lambda key: key if isinstance(key, str) else f"{_KEY_TAG}{json.dumps(key)}")


def untag_keys(data: Any) -> Any:
    """Undo `tag_keys`."""
    return _map_keys(data, lambda key: json.loads(key[len(_KEY_TAG) :]) if str(key).startswith(_KEY_TAG) else key)


def _map_keys(data: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(data, dict):
        return {change(key): _map_keys(value, change) for key, value in data.items()}
    return [_map_keys(item, change) for item in data] if isinstance(data, list) else data


def literal(text: str) -> str:
    """Return `text` escaped so that OmegaConf finds no interpolation in it."""
    return re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + r"\${", text)
