"""What to stage, as plain data that the submitter checks and every node receives."""

import importlib.util
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rankwise.errors import Refused, nearest
from rankwise.schema import require_at_least

_HEX_DIGITS = {"md5": 32, "sha1": 40, "sha256": 64, "sha512": 128}
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
_LOGIN = re.compile(r"^[^/]*@|^[^/:]*:(?!\d*(/|$))[^@]*@")
"""`user:password@`. The second form is a password with a slash, as S3 keys have, unless it reads as a port."""


@dataclass
class Dataset:
    """The keys of `data`, or of one of `datasets`."""

    source: str
    checksum: str | None = None
    link: str | None = None


@dataclass
class Settings:
    """The `stage.*` keys."""

    cache_dir: str | None = None
    """Where each node keeps its cache; ~ and $VARS are expanded there. By default, the site's node-local scratch."""
    max_cache_gb: float | None = None
    """Past this, the least recently used entries are evicted. By default, half of the cache's file system."""
    max_extracted_gb: float | None = None
    """An archive that expands past this fails. By default, 100 times its size or 1 GiB, whichever is more."""
    follow_links: bool = False
    """Copy what a directory's links to the outside point at. Otherwise such a link fails."""

    def __post_init__(self) -> None:
        require_at_least(0, "stage", max_cache_gb=self.max_cache_gb, max_extracted_gb=self.max_extracted_gb)
        if self.cache_dir is not None and not self.cache_dir.strip():
            raise Refused("stage.cache_dir is empty. Give a directory, or null for the node's own scratch.")


@dataclass
class Plan:
    """A job's datasets, by name, and how to stage them."""

    datasets: dict[str, Dataset] = field(default_factory=dict)
    settings: Settings = field(default_factory=Settings)
    keys_in_use: dict[str, str] = field(default_factory=dict)
    """After a restart in place: by dataset, the content key of the copy that the last attempt had."""


def variable(name: str) -> str:
    """Return the environment variable in which ranks find the dataset."""
    return "RANKWISE_DATA" if name == "data" else f"RANKWISE_DATA_{name.upper()}"


def config_key(name: str) -> str:
    """Return the config section that describes the dataset."""
    return "data" if name == "data" else f"datasets.{name}"


def scheme(source: str) -> str | None:
    """Return a URL's scheme, or None for a path."""
    match = _URL.match(source)
    return match[1].lower() if match else None


def shown(source: str) -> str:
    """Return the source as messages and records give it: without a URL's user, password and query."""
    if scheme(source) is None:
        return source
    protocol, rest = source.split("://", 1)
    address, has_query, _ = _LOGIN.sub("", rest).partition("?")
    if has_query:
        return f"{protocol}://{address}?..."
    return f"{protocol}://{address}"


def make_plan(datasets: dict[str, Dataset], settings: Settings, cwd: Path) -> Plan:
    """Check what can be checked without seeing the nodes, and make every path absolute.

    Args:
        datasets: As the config gives them, by name.
        settings: The `stage.*` keys.
        cwd: What relative paths start from.

    Raises:
        Refused: A name, source, checksum or link is not valid, or two datasets clash.
    """
    checked: dict[str, Dataset] = {}
    for name, dataset in datasets.items():
        key = config_key(name)
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise Refused(f"{name!r} cannot name a dataset: use letters, digits and _, beginning with a letter.")
        new = Dataset(
            _source(dataset.source, key, cwd),
            None if dataset.checksum is None else _checksum(dataset.checksum, key),
            None if dataset.link is None else _absolute(dataset.link, f"{key}.link", cwd),
        )
        for other, old in checked.items():
            if variable(other) == variable(name):
                raise Refused(f"The datasets {other} and {name} would both be ${variable(name)}. Rename one.")
            if new.link and new.link == old.link:
                raise Refused(f"{config_key(other)}.link and {key}.link are both {new.link}. Give each its own.")
        checked[name] = new
    cache_dir = settings.cache_dir
    if cache_dir and not cache_dir.startswith(("~", "$")):
        cache_dir = os.path.join(cwd, cache_dir)
    return Plan(checked, replace(settings, cache_dir=cache_dir))


def require_sources(plan: Plan) -> None:
    """Raise `Refused`, naming every source path that is absent here. This is for a job on this machine alone."""
    missing = [
        f"{config_key(name)}.source: {dataset.source}"
        for name, dataset in plan.datasets.items()
        if scheme(dataset.source) is None and not os.path.exists(dataset.source)
    ]
    if missing:
        count = "A source does" if len(missing) == 1 else f"{len(missing)} sources do"
        raise Refused("\n  ".join([f"{count} not exist. Give a file, a directory, an archive or a URL for", *missing]))


def _absolute(path: str, key: str, cwd: Path) -> str:
    if not path or "\0" in path:
        raise Refused(f"{key} cannot be {path!r}. Give a path.")
    absolute = cwd / os.path.expanduser(path)
    # "link/.." is not the folder that holds the link.
    return os.path.realpath(absolute) if ".." in absolute.parts else str(absolute)


def _source(source: str, key: str, cwd: Path) -> str:
    """Return a source as an absolute path, or as a URL that can be read."""
    protocol = scheme(source)
    if protocol is None:
        return _absolute(source, f"{key}.source", cwd)
    if protocol == "file":
        path = source[len("file://") :].removeprefix("localhost")
        return _absolute(unquote(path), f"{key}.source", cwd)
    if protocol not in ("http", "https"):
        _require_file_system(protocol, key)
    elif not _has_valid_address(source):
        raise Refused(f"{key}.source is not a valid URL: {shown(source)}. Percent-encode any password in it.")
    return source


def _has_valid_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _require_file_system(protocol: str, key: str) -> None:
    """Raise `Refused` unless fsspec knows the protocol, and its package is installed."""
    from fsspec.registry import known_implementations

    if protocol not in known_implementations:
        raise Refused(f"{key}.source has the unknown scheme {protocol}://. {nearest(protocol, known_implementations)}")
    package = known_implementations[protocol]["class"].split(".")[0]
    if importlib.util.find_spec(package) is None:
        wanted = "'rankwise[s3]'" if package == "s3fs" else package
        raise Refused(f"{key}.source is a {protocol}:// URL, which needs {package}. Run: pip install {wanted}")


def _checksum(checksum: str, key: str) -> str:
    """Return a valid checksum as ALGORITHM:HEX, in lower case."""
    algorithm, colon, digits = checksum.strip().lower().partition(":")
    if not colon or algorithm not in _HEX_DIGITS:
        forms = ", ".join(f"{name}:HEX" for name in _HEX_DIGITS)
        raise Refused(f"{key}.checksum cannot be {checksum!r}. The forms are: {forms}.")
    if not re.fullmatch(f"[0-9a-f]{{{_HEX_DIGITS[algorithm]}}}", digits):
        raise Refused(
            f"{key}.checksum cannot be {checksum!r}: {algorithm} takes {_HEX_DIGITS[algorithm]} hexadecimal digits. "
            f"`{algorithm}sum FILE` prints them."
        )
    return f"{algorithm}:{digits}"
