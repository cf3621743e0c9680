"""Turns the `args` section of a config into a program's arguments, in the program's own style."""

import re
from typing import Any, Literal

Style = Literal["space", "equals", "hydra"]

RUN_DIR_MARKER = "<run.dir>"
"""Stands for `${run.dir}` in a stored job. Only a rank's node can tell at which path its ranks see that directory."""

_UNQUOTED_IN_HYDRA = re.compile(r"[A-Za-z0-9_/:+.$%*@?|-]+")
_BACKSLASHES_BEFORE_A_QUOTE = re.compile(r"(\\*)('|\Z)")


def flatten(args: dict[Any, Any]) -> dict[str, Any]:
    """Return each value of a nested mapping under its dotted name."""
    flat: dict[str, Any] = {}
    for name, value in args.items():
        if isinstance(value, dict):
            flat.update({f"{name}.{inner}": item for inner, item in flatten(value).items()})
        else:
            flat[str(name)] = value
    return flat


def as_words(args: dict[Any, Any], style: Style) -> list[str]:
    """Return the words to append to a command for `args`."""
    words = []
    for name, value in flatten(args).items():
        if style == "hydra":
            words.append(f"{name}={_as_hydra_value(value)}")
        elif value is None:
            words.append(f"--{name}")
        elif style == "equals":
            words.append(f"--{name}={_as_text(value)}")
        else:
            items = value if isinstance(value, list) else [value]
            words += [f"--{name}", *map(_as_text, items)]
    return words


def is_named_in(name: str, words: list[str]) -> bool:
    """Return whether `words` give the argument `name`, in any style."""
    given = {word.partition("=")[0].lstrip("-+") for word in words if word.startswith("--") or "=" in word}
    return name.lstrip("+") in given


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_text, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def _as_hydra_value(value: Any) -> str:
    """Return a value in Hydra's override grammar, so that a comma in a text starts no sweep."""
    if value is None:
        return "null"
    if isinstance(value, list):
        return f"[{','.join(map(_as_hydra_value, value))}]"
    if isinstance(value, dict):
        pairs = (f"{name}:{_as_hydra_value(item)}" for name, item in value.items())
        return f"{{{','.join(pairs)}}}"
    text = _as_text(value)
    if _UNQUOTED_IN_HYDRA.fullmatch(text):  # 1e-3 and 007 are kept as text, for the app to read as they were typed.
        return text
    return f"'{_BACKSLASHES_BEFORE_A_QUOTE.sub(_escape_quote, text)}'"


def _escape_quote(found: re.Match[str]) -> str:
    """Hydra reads a backslash as itself, except before a quote."""
    backslashes, quote = found.groups()
    return backslashes * 2 + ("\\'" if quote else "")
