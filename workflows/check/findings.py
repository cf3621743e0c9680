"""Compares the nodes' facts, and says what is wrong, where, and what to do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rankwise.diagnosis.grouping import group_by
from rankwise.diagnosis.render import columns
from rankwise.formatting import amount
from rankwise.results.verdict import Kind
from rankwise.supervisor.gpu.gpus import mark_own
from workflows.check.facts import Facts

SMALL_SHM_BYTES = 256 << 20
FULL_SHM_BYTES = 32 << 20
SMALL_CACHE_BYTES = 1 << 30
SMALL_MEMLOCK_BYTES = 1 << 30
NODES_ACROSS = 4
_VERSIONS: dict[str, Callable[[Facts], str]] = {
    "Python": lambda facts: facts.node["python"],
    "torch": lambda facts: facts.node["packages"].get("torch", "none"),
    "driver": lambda facts: next((gpu.get("driver", "?") for gpu in facts.node["gpus"]), "none"),
}


@dataclass
class Problem:
    """Something that is wrong with one node."""

    host: str
    text: str
    remedy: str
    kind: Kind | None = None
    """None for a warning, which does not fail the check."""

    def __str__(self) -> str:
        return f"{self.host}: {self.text}. {self.remedy}."


def first_of_each_node(ranks: list[Facts]) -> list[Facts]:
    """Return the facts of each node's lowest rank, in the order of the ranks."""
    by_host: dict[str, Facts] = {}
    for facts in ranks:
        by_host.setdefault(facts.host, facts)
    return list(by_host.values())


def problems(ranks: list[Facts], sources: list[str], max_skew_s: float) -> list[Problem]:
    """Return all that is wrong: the failures, the most basic first, and then the warnings.

    Args:
        ranks: Every rank's facts.
        sources: The paths that staging would read.
        max_skew_s: How far a clock may be from rank 0's.
    """
    nodes = first_of_each_node(ranks)
    found = [*_version_mismatches(nodes), *_missing_paths(nodes, sources)]
    for node in nodes:
        found += _of_node(node, max_skew_s)
    node_with_gpus = next((node.host for node in nodes if node.cuda_devices), None)
    for node in nodes:
        on_node = [facts for facts in ranks if facts.host == node.host]
        found += _of_gpu_hardware(on_node)
        found += _of_gpu_binding(on_node, node_with_gpus)
        if len(nodes) > 1:
            found += _of_memlock(node)
    return sorted(found, key=lambda problem: problem.kind is None)


def _version_mismatches(nodes: list[Facts]) -> Iterator[Problem]:
    """Name each node whose version of something is not the most common one."""
    for name, version_of in _VERSIONS.items():
        (usual, members), *others = group_by((version_of(facts), index) for index, facts in enumerate(nodes))
        kind: Kind | None = None if name == "driver" else "import_error"
        for version, indices in others:
            text = f"{name} is {version}, and on {nodes[members[0]].host} it is {usual}"
            for index in indices:
                yield Problem(nodes[index].host, text, "Install the same one on every node", kind)


def _missing_paths(nodes: list[Facts], sources: list[str]) -> Iterator[Problem]:
    for path in nodes[0].visible:
        lacking = [facts.host for facts in nodes if not facts.visible[path]]
        for host in lacking:
            if path not in sources:
                yield Problem(host, f"{path} is missing", "Mount it, or stage it with data.source", "missing_file")
            elif len(lacking) < len(nodes):
                yield Problem(host, f"{path} is missing", "Staging will bring it from a node that has it")
            else:
                remedy = "Correct the source, unless this is cluster=mpi and the submitting host has it"
                yield Problem(host, f"{path} is missing, as on every node", remedy, "staging")


def _of_node(facts: Facts, max_skew_s: float) -> Iterator[Problem]:
    host = facts.host
    for name, error in facts.failed_imports.items():
        yield Problem(host, f"importing {name} fails with {error}", "Install it there", "import_error")
    if facts.cache_free_bytes is None:
        yield Problem(host, f"the cache cannot be written: {facts.cache}", "Set stage.cache_dir", "staging")
    elif facts.cache_in_memory:
        yield Problem(host, f"the cache, {facts.cache}, is in memory", "Set stage.cache_dir to a disk")
    elif facts.cache_free_bytes < SMALL_CACHE_BYTES:
        yield Problem(host, f"the cache has {amount(facts.cache_free_bytes)} free", "Run rankwise cache prune there")
    free = facts.node["free_bytes"].get("/dev/shm", SMALL_SHM_BYTES)
    if free < SMALL_SHM_BYTES:
        remedy = "Empty or enlarge it (docker: --shm-size), as data loaders and NCCL need it"
        kind: Kind | None = "shm_exhausted" if free < FULL_SHM_BYTES else None
        yield Problem(host, f"/dev/shm has {amount(free)} free", remedy, kind)
    if abs(facts.skew_s) > max_skew_s:
        yield Problem(host, f"its clock is {facts.skew_s:+.1f} s from rank 0's", "Check its NTP service")
    if facts.interface.endswith("(absent)"):
        yield Problem(host, f"it has no interface {facts.interface.split()[0]}", "Set cluster.interface", "network")


def _of_memlock(facts: Facts) -> Iterator[Problem]:
    """Warn of a limit that is too low for InfiniBand or RoCE, which lock the memory that they send from."""
    if facts.has_rdma and facts.memlock_bytes is not None and facts.memlock_bytes < SMALL_MEMLOCK_BYTES:
        text = f"its memlock limit (ulimit -l) is {amount(facts.memlock_bytes)}, so RDMA may fail in ibv_reg_mr"
        remedy = "Raise it to unlimited. Slurm copies the login node's, unless cluster.sbatch.propagate=NONE"
        yield Problem(facts.host, text, remedy)


def _of_gpu_binding(ranks: list[Facts], node_with_gpus: str | None) -> Iterator[Problem]:
    """Check that each of one node's ranks has a GPU of its own, if it should have one."""
    first = ranks[0]
    unusable = next((facts for facts in ranks if not facts.cuda_devices), None)
    if unusable is None:
        distinct = {facts.device for facts in ranks if facts.device}
        if len(distinct) < len(ranks):
            text = f"its {len(ranks)} ranks have {len(distinct)} GPUs between them"
            yield Problem(first.host, text, "Set cluster.gpus_per_node to cluster.ranks_per_node", "gpu_binding")
        return
    if "torch" in unusable.failed_imports:
        return
    reason = f" ({unusable.why_no_gpu})" if unusable.why_no_gpu else ""
    remedy = "Check its driver with nvidia-smi, and use a CUDA build"
    if first.gpu_request:
        yield Problem(first.host, f"{first.gpu_request}, but torch sees no GPU{reason}", remedy, "gpu_binding")
    elif node_with_gpus:
        text = f"torch sees no GPU{reason}, and on {node_with_gpus} it does"
        yield Problem(first.host, text, remedy, "gpu_binding")
    elif first.node["gpus"]:
        text = f"torch sees none of its GPUs{reason}"
        yield Problem(first.host, text, "Set cluster.gpus_per_node, and use a CUDA build")


def _of_gpu_hardware(ranks: list[Facts]) -> Iterator[Problem]:
    """Fail for a faulty GPU that one of a node's ranks would use. NVML also lists those of other jobs."""
    first = ranks[0]
    used = [{"uuid": f"GPU-{facts.device}", "pci": facts.device_pci} for facts in ranks if facts.device]
    gpus = mark_own(first.node["gpus"], used, pid=0, environment={}) if used else first.node["gpus"]
    for gpu in gpus:
        if gpu.get("uncorrected_ecc_errors") or "lost" in gpu.get("error", ""):
            text = f"GPU {gpu['index']}: {gpu.get('error') or 'uncorrected ECC errors'}"
            if gpu.get("own"):
                yield Problem(first.host, text, "Exclude the node, and tell its administrators", "gpu_hardware")
            else:
                yield Problem(first.host, text, "No rank of this job would use it, but tell the node's administrators")


def table(ranks: list[Facts]) -> str:
    """Return the facts as text, with a column for each node."""

    def devices_of(node: Facts) -> str:
        on_node = [facts for facts in ranks if facts.host == node.host]
        return ", ".join(f"{facts.rank}:{(facts.device or 'cpu')[:4]}" for facts in on_node)

    rows: dict[str, Callable[[Facts], str]] = {
        "": lambda facts: facts.host,
        **_VERSIONS,
        "imports": lambda facts: f"FAIL {', '.join(facts.failed_imports)}" if facts.failed_imports else "ok",
        "GPUs seen": lambda facts: str(facts.cuda_devices),
        "ranks on GPUs": devices_of,
        "cache free": lambda facts: _size_or("unusable", facts.cache_free_bytes),
        "/dev/shm free": lambda facts: _size_or("-", facts.node["free_bytes"].get("/dev/shm")),
        "memlock limit": lambda facts: _size_or("none", facts.memlock_bytes),
        "interface": lambda facts: facts.interface,
        "clock skew": lambda facts: f"{facts.skew_s:+.2f} s",
    }
    nodes = first_of_each_node(ranks)
    blocks = []
    for start in range(0, len(nodes), NODES_ACROSS):
        shown = nodes[start : start + NODES_ACROSS]
        cells = [[name, *map(cell, shown)] for name, cell in rows.items()]
        for path in nodes[0].visible:
            cells.append([f"sees {path}", *("yes" if facts.visible[path] else "NO" for facts in shown)])
        for path in nodes[0].shared:
            cells.append([f"shares {path}", *("yes" if facts.shared[path] else "no" for facts in shown)])
        blocks.append(columns(cells))
    return "\n\n".join(blocks)


def _size_or(absent: str, size: int | None) -> str:
    return absent if size is None else amount(size)
