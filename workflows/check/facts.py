"""What one rank finds out about its node."""

import importlib
import os
import shutil
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankwise.staging.disks import IN_MEMORY, cache_root, file_system
from rankwise.staging.errors import StagingError
from rankwise.supervisor import network, probe


@dataclass
class Facts:
    rank: int
    host: str
    node: dict[str, Any]
    """As in node.json."""
    failed_imports: dict[str, str] = field(default_factory=dict)
    cuda_devices: int = 0
    device: str | None = None
    """The UUID of the GPU that this rank would use."""
    visible: dict[str, bool] = field(default_factory=dict)
    shared: dict[str, bool] = field(default_factory=dict)
    cache: str = ""
    cache_free_bytes: int | None = None
    cache_in_memory: bool = False
    interface: str = ""
    skew_s: float = 0.0


def gather(imports: list[str], paths: list[str], cache_dir: str | None) -> Facts:
    facts = Facts(int(os.environ["RANK"]), os.environ["RANKWISE_HOST"], probe.node())
    for name in ("torch", *imports):
        try:
            importlib.import_module(name)
        except Exception as error:
            facts.failed_imports[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    if "torch" not in facts.failed_imports:
        import torch

        facts.cuda_devices = torch.cuda.device_count()
        if (index := device_index(facts.cuda_devices)) is not None:
            facts.device = str(torch.cuda.get_device_properties(index).uuid)
    facts.visible = {path: os.access(path, os.R_OK) for path in paths}
    facts.interface = _interface()
    _add_cache(facts, cache_dir)
    return facts


def device_index(count: int) -> int | None:
    index = 0 if count == 1 else int(os.environ["LOCAL_RANK"])
    return index if index < count else None


def _interface() -> str:
    """The one that gloo will use."""
    known = network.interfaces()
    if name := os.environ.get("GLOO_SOCKET_IFNAME"):
        return f"{name} {known.get(name, ['(absent)'])[0]}"
    address = socket.gethostbyname(socket.gethostname())
    return f"{next((name for name in known if address in known[name]), '?')} {address}"


def _add_cache(facts: Facts, cache_dir: str | None) -> None:
    try:
        root = cache_root(cache_dir)
    except StagingError as error:
        facts.cache = str(error)
        return
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    facts.cache = str(root)
    if existing.is_dir() and os.access(existing, os.W_OK):
        facts.cache_free_bytes = shutil.disk_usage(existing).free
        facts.cache_in_memory = file_system(existing) in IN_MEMORY


def leave_marks(folders: list[str], nonce: str) -> list[Path]:
    """A folder is shared if the other nodes can see what rank 0 has just written there."""
    marks = []
    for folder in folders:
        try:
            (mark := Path(folder, f".rankwise-check-{nonce}")).write_text(str(time.time()))
        except OSError:
            continue
        marks.append(mark)
    return marks
