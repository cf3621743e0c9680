"""Reads and applies command-line overrides. The grammar is Hydra's, but text that it wants quoted needs no quotes."""

import copy
import functools
import itertools
import re
from dataclasses import dataclass
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from rankwise.config import hydra_settings
from rankwise.errors import Refused, close_matches, nearest
from rankwise.schema import literal
from rankwise.script_arguments import flatten
from rankwise.secrets import map_text, scrub

MOST_TRIALS = 100_000
_KEY = re.compile(r"(\+\+|\+|~)?(args\.\+{1,2}[\w@/.$-]+|[\w@/.$-]+)")
"""A prefix and a key. `args.+NAME` is for a Hydra app, which may want that + on a key of its own."""
_FLAT_LIST = re.compile(r"\[((?:[^\[\]'\"]|\[[0-9,-]+\])+)\]")
_STRUCTURED = ("'", '"', "[", "{")
_SWEEP_FUNCTION = re.compile(r"(range|choice|glob|interval|sort|shuffle)\(")
_COMMA = re.compile(r",(?![^\[]*\])")
_VERBATIM = re.compile(
    r"args\..*|\w+\.env\..*|run\.name|cluster\.(partition|account|sbatch\..*)|.*\.(\w*dir|source|link)"
)
"""Keys whose values are text, even if they look like numbers: a folder called 007 is not 7."""
_OPEN = ("args", "datasets", "run.env", "debug.env", "cluster.sbatch")
"""Mappings whose keys are the user's to choose, and so need no +."""


@dataclass(frozen=True)
class Override:
    """One KEY=VALUE, with its `prefix` of +, ++ or ~, if any."""

    prefix: str
    key: str
    value: Any
    text: str
    """The value as it would be typed."""

    def __str__(self) -> str:
        return f"~{self.key}" if self.prefix == "~" else f"{self.prefix}{self.key}={self.text}"


@functools.lru_cache(maxsize=256)
def _parse(line: str) -> Any:
    return OverridesParser.create().parse_override(line)


def choices(word: str, *, multirun: bool, options: list[str] | None = None) -> list[Override]:
    """Return the one override that a word means, or in a sweep, several.

    Args:
        word: As it was typed.
        multirun: Whether this is a sweep.
        options: Those of the group that the word's key names, for glob(). None if it names no group.

    Raises:
        Refused: The word cannot be read, or gives several values outside a sweep.
    """
    name, has_value, text = word.partition("=")
    found = _KEY.fullmatch(name)
    if not found or not (has_value or found[1] == "~"):
        raise Refused(f"{scrub(word)!r} is not KEY=VALUE.")
    prefix, key = found[1] or "", found[2]
    if prefix == "~":
        return [Override(prefix, key, None, "")]
    try:
        parsed = _parse(f"key={text}")
    except HydraException as error:
        if unquoted_list := _FLAT_LIST.fullmatch(text):  # [env,A=1], [n[1-4]]
            items = [item.strip() for item in _COMMA.split(unquoted_list[1])]
            return [_override(prefix, key, items, text)]
        if text.startswith(_STRUCTURED) or _SWEEP_FUNCTION.match(text):
            reason = str(error).splitlines()[0]
            raise Refused(f"{scrub(word)} cannot be read: {scrub(reason)}. Quote text: {key}='[\"a b\"]'.") from None
        # It is plain text: a URL, a path with an accent, a shell line, n[1-4].
        parts = _COMMA.split(text) if multirun and key != "cluster.setup" else [text]
        return [_override(prefix, key, part, part) for part in parts]
    if not parsed.is_sweep_override():
        return [_override(prefix, key, parsed.value(), text)]
    if multirun:
        return [choices(f"{name}={part}", multirun=False)[0] for part in _swept_texts(word, key, parsed, options)]
    if _VERBATIM.fullmatch(key) or key in ("cluster.hosts", "cluster.setup"):
        return [_override(prefix, key, text, text)]
    raise Refused(f"{word} gives several values. Add -m to sweep over them, or write a list: {key}=[{text}].")


def _swept_texts(word: str, key: str, parsed: Any, options: list[str] | None) -> list[str]:
    """Return each value of a sweep as it would be typed alone."""
    if parsed.is_interval_sweep():
        raise Refused(f"{word} has no end of values. List them, or use range(START,STOP,STEP).")
    if parsed.value_type.name == "GLOB_CHOICE_SWEEP":
        if options is None:
            raise Refused(f"{word}: glob() chooses among a group's options, and {key} is not a group.")
        texts: list[str] = parsed.value().filter(options)
    else:
        texts = list(itertools.islice(parsed.sweep_string_iterator(), MOST_TRIALS + 1))
        text = word.partition("=")[2]
        is_plain_list = not text.startswith(_STRUCTURED) and "(" not in text and text.count(",") + 1 == len(texts)
        if is_plain_list:  # Hydra would respell 1e-3 and 007.
            texts = [part.strip() for part in text.split(",")]
    if not 0 < len(texts) <= MOST_TRIALS:
        raise Refused(f"{word} must give between 1 and {MOST_TRIALS} values.")
    return texts


def _override(prefix: str, key: str, value: Any, text: str) -> Override:
    if _VERBATIM.fullmatch(key) and isinstance(value, int | float) and str(value) != text:
        is_switch = isinstance(value, bool) and key.startswith("cluster.")
        value = value if is_switch else text
    if key == "run.after" and (listed := _FLAT_LIST.fullmatch(text)):  # The job id 12_3 is not the number 123.
        value = [item.strip() for item in _COMMA.split(listed[1])]
    if key == "cluster.setup":
        value = map_text(value, literal)
    return Override(prefix, key, value, text)


def _all_keys(config: dict[str, Any], prefix: str = "") -> list[str]:
    keys = []
    for name, value in config.items():
        keys.append(f"{prefix}{name}")
        if isinstance(value, dict):
            keys += _all_keys(value, f"{prefix}{name}.")
    return keys


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Copy `over` into `base`, section by section, and return `base`."""
    for name, value in over.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            merge(base[name], value)
        else:
            base[name] = copy.deepcopy(value)
    return base


def apply_all(config: dict[str, Any], chosen: list[Override], groups: list[str]) -> None:
    """Set the values of `chosen` in `config`. `groups` are only suggested, for a key that is misspelt."""
    data = config.get("data")
    new_sources = [override.value for override in chosen if override.key == "data.source"]
    if isinstance(data, dict) and new_sources and data.get("source") not in (None, new_sources[-1]):
        data["checksum"] = None  # It was that of the config's own source.
    for override in chosen:
        _apply(config, override, groups)


def _apply(config: dict[str, Any], override: Override, groups: list[str]) -> None:
    """Set or delete one value. As under Hydra, a new key needs a +, so that a misspelt one is caught."""
    key = override.key
    takes_effect = "job" in config.get("hydra", {}) and hydra_settings.is_honoured(key)
    if hydra_settings.is_hydras(key) and not takes_effect:
        raise Refused(f"{key} has no effect here. Use run.dir for the output directory, and cluster= for the launcher.")
    may_add = override.prefix.startswith("+") or key.startswith(tuple(f"{name}." for name in _OPEN))
    names = _argument_path(config, override) if key.startswith("args.") else key.split(".")
    node: Any = config
    for depth, name in enumerate(names, 1):
        parent = node
        slot = int(name) if isinstance(parent, list) and name.isdecimal() else name
        if may_add and isinstance(parent, dict):
            is_empty_section = depth < len(names) and parent.get(name) is None
            if name not in parent or is_empty_section:
                parent[name] = {}
        is_there = slot < len(parent) if isinstance(slot, int) else isinstance(parent, dict) and slot in parent
        if not is_there:
            raise _no_such_key(key, parent, _all_keys(config) + groups)
        node = parent[slot]
    if override.prefix == "~":
        del parent[slot]
    elif isinstance(override.value, dict) and isinstance(node, dict):
        merge(node, override.value)
    else:
        parent[slot] = copy.deepcopy(override.value)


def _argument_path(config: dict[str, Any], override: Override) -> list[str]:
    """Return the keys that lead to one of the script's arguments.

    A script may take both `optim` and `optim.lr`, which no nesting can hold. `args` is then changed to dotted keys.
    """
    args, name = config.get("args"), override.key.removeprefix("args.")
    if not isinstance(args, dict):
        return override.key.split(".")
    flat = flatten(args)
    means_a_section = override.prefix == "~" or isinstance(override.value, dict)
    hides_others = not means_a_section and any(other.startswith(f"{name}.") for other in flat)
    lies_in_a_value = any(name.startswith(f"{other}.") and not isinstance(flat[other], list) for other in flat)
    if hides_others or lies_in_a_value:
        args = config["args"] = flat
    return ["args", name] if lies_in_a_value or hides_others or name in args else override.key.split(".")


def _no_such_key(key: str, parent: Any, known: list[str]) -> Refused:
    advice = nearest(key, known)
    if not close_matches(key, known) and isinstance(parent, dict):
        advice = f"The keys there are: {', '.join(map(str, parent))}."
    return Refused(f"There is no key {key}. {advice} (To add a key of your own, write +{key}=...)")
