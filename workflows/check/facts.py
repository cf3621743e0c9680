"""Collects what one rank can find out about its node."""

import importlib
import logging
import os
import resource
import shutil
import socket
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rankwise.staging.disks import IN_MEMORY, cache_root, file_system
from rankwise.staging.errors import StagingError
from rankwise.supervisor import network, probe
from rankwise.supervisor.gpu.gpu_request import how_gpus_were_requested

logger = logging.getLogger(__name__)

RDMA_DEVICES = Path("/sys/class/infiniband")


@dataclass
class Facts:
    """One rank's findings, as plain data that can travel through the hub."""

    rank: int
    host: str
    node: dict[str, Any]
    """As in node.json."""
    failed_imports: dict[str, str] = field(default_factory=dict)
    gpu_request: str | None = None
    """How the job asked for GPUs, if it did."""
    cuda_devices: int = 0
    """How many GPUs torch can use."""
    why_no_gpu: str | None = None
    device: str | None = None
    """The UUID of the GPU that this rank would use."""
    device_pci: str = ""
    visible: dict[str, bool] = field(default_factory=dict)
    """Whether it can read each path."""
    shared: dict[str, bool] = field(default_factory=dict)
    """Whether it sees what rank 0 writes in each folder."""
    memlock_bytes: int | None = None
    """How much memory it may lock. None for no limit."""
    has_rdma: bool = False
    cache: str = ""
    cache_free_bytes: int | None = None
    cache_in_memory: bool = False
    interface: str = ""
    skew_s: float = 0.0


def gather(imports: list[str], paths: list[str], cache_dir: str | None, config: dict[str, Any] | None = None) -> Facts:
    """Return all the facts that need no other rank."""
    facts = Facts(int(os.environ["RANK"]), os.environ["RANKWISE_HOST"], probe.node())
    facts.gpu_request = how_gpus_were_requested(config or {}, os.environ)
    for name in ("torch", *imports):
        try:
            importlib.import_module(name)
        except Exception as error:
            facts.failed_imports[name] = f"{type(error).__name__}: {error}".splitlines()[0]
    if "torch" not in facts.failed_imports:
        _add_gpu(facts)
    facts.visible = {path: os.access(path, os.R_OK) for path in paths}
    facts.interface = _interface()
    _add_cache(facts, cache_dir)
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    facts.memlock_bytes = None if limit == resource.RLIM_INFINITY else limit
    facts.has_rdma = any(RDMA_DEVICES.glob("*"))
    return facts


def _add_gpu(facts: Facts) -> None:
    import torch

    from rankwise.training.devices import why_no_gpu

    count = torch.cuda.device_count()
    if count == 0:
        facts.why_no_gpu = why_no_gpu()
        return
    index = device_index(count)
    try:
        # The count comes from NVML, which also counts GPUs whose driver is too old for this torch. This call fails.
        gpu: Any = torch.cuda.get_device_properties(index or 0)
    except Exception as error:
        facts.why_no_gpu = str(error).strip().partition("\n")[0].rstrip(".")
        return
    facts.cuda_devices = count
    if index is not None:
        facts.device = str(gpu.uuid)
        if hasattr(gpu, "pci_bus_id"):
            facts.device_pci = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"


def device_index(count: int) -> int | None:
    """Return which of `count` visible GPUs the trainer would give this rank, or None if there is none left."""
    index = 0 if count == 1 else int(os.environ["LOCAL_RANK"])
    return index if index < count else None


def _interface() -> str:
    """Return the name and address of the interface that gloo will use."""
    known = network.interfaces()
    name = os.environ.get("GLOO_SOCKET_IFNAME")
    if name:
        return f"{name} {known.get(name, ['(absent)'])[0]}"
    address = socket.gethostbyname(socket.gethostname())
    name = next((name for name in known if address in known[name]), "?")
    return f"{name} {address}"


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
    """Write a small file in each folder that allows it, and return their paths. A node that sees one shares it."""
    marks = []
    for folder in folders:
        mark = Path(folder, f".rankwise-check-{nonce}")
        try:
            mark.write_text(str(time.time()))
        except OSError as error:
            logger.debug("Whether %s is shared cannot be tested: %s", folder, error)
        else:
            marks.append(mark)
    return marks
