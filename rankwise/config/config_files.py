"""Reads one YAML config file as people really write it."""

import re
from pathlib import Path
from typing import Any

import yaml

from rankwise.config.hydra_settings import HONOURED
from rankwise.config.text import read_text
from rankwise.errors import Refused
from rankwise.schema import literal
from rankwise.secrets import map_text

_PACKAGE_HEADER = re.compile(r"(?:\s*(?:#.*|---)\n)*?\s*#\s*@package\s+(\S+)")
"""Hydra looks for this only above all else, and would miss it after a "---" or a comment."""
_HYDRAS_GROUP = re.compile(r"(\{')?(override )?/?hydra/(?P<name>\w*)")


def read_config_file(
    path: Path, loader: Any, *, in_cluster_group: bool, with_hydra: bool = False
) -> tuple[Any, str | None]:
    """Return a file's content, and the package that its `# @package` line names.

    Args:
        path: The file.
        loader: A YAML loader class of the caller's own, which this changes.
        in_cluster_group: Whether the file is an option of the group `cluster`.
        with_hydra: Whether to keep those of Hydra's own settings that `@rankwise.workflow` honours.

    Raises:
        Refused: It is not YAML, or not a config.
    """
    text = read_text(path)
    _keep_times_and_codes_as_text(loader)
    try:
        data = yaml.load(text, loader)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise Refused(f"{path} is not valid YAML: {reason}") from None
    if not isinstance(data, dict | list | None):
        raise Refused(f"{path} must hold `key: value` lines. Is the space after a colon missing?")
    if data is None and in_cluster_group:
        raise Refused(f"{path} is empty, which would run the job on this machine. Give it a `launcher:` line.")
    if isinstance(data, dict):
        _drop_hydras_settings(data, (*HONOURED, "searchpath") if with_hydra else ())
        cluster = data if in_cluster_group and "cluster" not in data else data.get("cluster")
        if isinstance(cluster, dict) and "setup" in cluster:
            cluster["setup"] = map_text(cluster["setup"], literal)  # Its ${...} are the shell's.
    header = _PACKAGE_HEADER.match(text)
    return data, header[1] if header else None


def _keep_times_and_codes_as_text(loader: Any) -> None:
    """YAML 1.1 reads 12:00:00 as 43200 and 0123 as 83. Nobody who writes a time limit or an account means that."""
    for tag in ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float"):

        def construct(reader: Any, node: Any, as_number: Any = loader.yaml_constructors[tag]) -> Any:
            return node.value if re.match(r".*:|0\d+$", node.value) else as_number(reader, node)

        loader.add_constructor(tag, construct)


def _drop_hydras_settings(data: dict[str, Any], kept: tuple[str, ...]) -> None:
    """Remove the keys of the `hydra` section and Hydra's groups, but for those named in `kept`.

    A config written for @hydra.main may set its output directory and launcher. Those are ours now.
    """
    section = data.pop("hydra", None)
    if kept and isinstance(section, dict):
        data["hydra"] = {name: value for name, value in section.items() if name in kept}

    def is_kept(entry: object) -> bool:
        group = _HYDRAS_GROUP.match(str(entry))
        return group is None or group["name"] in kept

    if isinstance(data.get("defaults"), list):
        data["defaults"] = list(filter(is_kept, data["defaults"]))
