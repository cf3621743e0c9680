"""Keeps secrets out of everything that is stored.

A secret is the value of an environment variable, config key or command-line flag whose name says so, or the
credentials in a URL. In the stored job each is replaced by `<secret:NAME>`, and travels in the environment variable
NAME instead. That is how a queued job gets it back, and how a resumed one asks for it.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rankwise.errors import Refused

PREFIX = "RANKWISE_SECRET_"
HIDDEN = "<secret>"
SHORTEST = 6
"""Shorter values ("1", "true") are too likely to stand in a log for another reason."""

_WORDS = r"token|secret|password|passwd|passphrase|credentials?|authorization|(?:api|access|private|license)[_-]?key"
_NAME = re.compile(
    rf"(?:{_WORDS})(?:[_-]?(?:key|id|\d+))?$|(?:^|[_.-])(?:secret|password)[_.-]|[_-](?:pass|auth)$", re.I
)
_VARIABLE = re.compile(r"_(?:KEY|PWD|PAT|JWT|DSN|COOKIE|WEBHOOK(?:_URL)?|CONNECTION_STRING)$")
_TOKENIZER = re.compile(r"(?:bos|eos|pad|unk|sep|cls|mask|start|end|stop|special|per)[_-]token", re.I)
_IN_URL = (
    re.compile(r"(?<=://)([^\s/@'\"<>:]*:[^\s/'\"<>]+|[^\s/@'\"<>:]{16,})(?=@(?!sha256:))"),
    re.compile(rf"[?&](?:[\w-]{{0,30}}(?:{_WORDS}|signature)|sig|key|auth)=([^\s&'\"<>]+)", re.I),
)
_ASSIGNED = re.compile(r"(?<![\w.-])([\w.-]{1,80})=['\"]?([^\s'\"&<>$`]{6,})")
_PLACEHOLDER = re.compile(r"<secret:(\w+)>")


@functools.lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    return bool(_NAME.search(name) or _VARIABLE.search(name)) and not _TOKENIZER.search(name)


def _is_worth_hiding(value: str) -> bool:
    special_token = value[:1] + value[-1:] in ("<>", "[]")
    return len(value) >= SHORTEST and not special_token and not (value.startswith("/") and os.path.exists(value))


def _within(text: str) -> Iterator[str]:
    """The secrets that a text gives away by its form."""
    if "://" in text:
        for pattern in _IN_URL:
            yield from pattern.findall(text)
    for name, value in _ASSIGNED.findall(text):
        if is_secret_name(name) and _is_worth_hiding(value):
            yield value


def _in_data(data: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(data, dict):
        for key, value in data.items():
            yield from _in_data(value, f"{name}.{key}" if name else str(key))
    elif isinstance(data, list):
        for before, value in zip(["", *data], data, strict=False):
            is_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
            yield from _in_data(value, before if is_flag else name)
    elif isinstance(data, str):
        if is_secret_name(name.rpartition(".")[2]) and _is_worth_hiding(data):
            yield name, data
        else:
            yield from ((name, value) for value in _within(data))


def digits_as_text(data: Any, name: str = "") -> Any:
    """A password that is all digits was read as a number, and only text can be concealed. A token's id is a number."""
    if isinstance(data, dict):
        return {key: digits_as_text(value, str(key)) for key, value in data.items()}
    is_secret = type(data) is int and is_secret_name(name) and "token" not in name.lower()
    return str(data) if is_secret and _is_worth_hiding(str(data)) else data


def map_text(data: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain data, with `change` applied to each string value."""
    if isinstance(data, dict):
        return {key: map_text(value, change) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [map_text(value, change) for value in data]
    return change(data) if isinstance(data, str) else data


class Secrets:
    """The secrets in an environment and in some plain data, such as a config."""

    def __init__(self, environment: Mapping[str, str], data: Any = None) -> None:
        self._names: dict[str, str] = {}
        for name, value in environment.items():
            if name.startswith(PREFIX) or (is_secret_name(name) and _is_worth_hiding(value)):
                self._names[value] = name
        inner = [(name, secret) for name, value in environment.items() if "://" in value for secret in _within(value)]
        for name, value in [*_in_data(data, ""), *inner]:
            variable = PREFIX + re.sub(r"\W+", "_", name.removeprefix("config.")).strip("_").upper()
            while value not in self._names and variable in self._names.values():
                variable += "_"
            self._names.setdefault(value, variable)
        # A password is also printed without its user name, and a key line by line.
        parts = {part for value in self._names for part in (*value.splitlines(), value.partition(":")[2])}
        self._values = sorted(filter(None, self._names), key=len, reverse=True)
        self._hidden = sorted({v for v in (*self._values, *parts) if len(v) >= SHORTEST}, key=len, reverse=True)
        self._hidden_bytes = [os.fsencode(value) for value in self._hidden]

    @property
    def variables(self) -> dict[str, str]:
        """What the environment must hold for `reveal` to undo `conceal`."""
        return {name: value for value, name in self._names.items()}

    def conceal(self, data: Any) -> Any:
        """Plain data with a placeholder for each secret."""
        if not self._values:
            return data
        # A short secret can only have come from a URL, and is only looked for in one.
        known = re.compile(
            "|".join(re.escape(v) if len(v) >= SHORTEST else rf"(?<=[/=]){re.escape(v)}\b" for v in self._values)
        )
        return map_text(data, lambda text: known.sub(lambda found: f"<secret:{self._names[found[0]]}>", text))

    def scrub(self, text: str) -> str:
        for value in self._hidden:
            text = text.replace(value, HIDDEN)
        return scrub(text)

    def occur_in(self, data: bytes) -> bool:
        """Only long secrets are looked for: a password such as "postgres" is in many an innocent file."""
        return any(value in data for value in self._hidden_bytes if len(value) >= 2 * SHORTEST)

    def scrub_output(self, data: bytes) -> bytes:
        """Like `scrub`, and quick enough for all that a rank prints."""
        for value in self._hidden_bytes:
            data = data.replace(value, HIDDEN.encode())
        if b"://" in data:
            return _scrub_urls(data.decode("latin-1")).encode("latin-1")
        return data

    def scrub_file(self, path: Path) -> None:
        """For the short logs that other programs write, where `set -x` may have shown a secret."""
        with contextlib.suppress(OSError):
            if (clean := self.scrub_output(data := path.read_bytes())) != data:
                path.write_bytes(clean)

    def unfinished(self, data: bytes) -> int:
        """How many bytes at the end of `data` may be the first part of a secret."""
        lengths = [0]
        for value in self._hidden_bytes:
            start = data.find(value[:1], max(0, len(data) - len(value) + 1))
            while start >= 0 and not value.startswith(data[start:]):
                start = data.find(value[:1], start + 1)
            lengths.append(len(data) - start if start >= 0 else 0)
        return max(lengths)


def _scrub_urls(text: str) -> str:
    for pattern in _IN_URL:
        text = pattern.sub(lambda found: found[0].removesuffix(found[1]) + HIDDEN, text)
    return text


def scrub(text: str) -> str:
    """Hide the secrets that a text gives away by its form: credentials in a URL, and `API_KEY=value`."""
    text = _scrub_urls(text) if "://" in text else text
    for value in set(_within(text)):
        text = text.replace(value, HIDDEN)
    return text


def reveal(data: Any, environment: Mapping[str, str]) -> Any:
    """Undo `Secrets.conceal`."""
    missing = set()

    def value_of(placeholder: re.Match[str]) -> str:
        if placeholder[1] not in environment:
            missing.add(placeholder[1])
        return environment.get(placeholder[1], "")

    revealed = map_text(data, lambda text: _PLACEHOLDER.sub(value_of, text))
    if missing:
        raise Refused(f"This job uses secrets, which are never stored. Export {', '.join(sorted(missing))} first.")
    return revealed
