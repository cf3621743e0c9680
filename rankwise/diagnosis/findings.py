"""Says how one rank failed, from that rank's evidence alone."""

import functools
import re
import signal
from dataclasses import dataclass, field
from typing import Any, cast, get_args

from rankwise.diagnosis import native, signatures
from rankwise.diagnosis.evidence import RankEvidence
from rankwise.diagnosis.frames import parse_fault, parse_traceback
from rankwise.diagnosis.signatures import Role
from rankwise.formatting import amount, trim
from rankwise.results.frame import Frame
from rankwise.results.records import FATAL_SIGNALS, CrashRecord, ErrorRecord, ExitRecord
from rankwise.results.verdict import Kind

NEARLY_FULL_BYTES = 16 << 20
_classify = functools.lru_cache(maxsize=256)(signatures.classify)
_KINDS_BY_TYPE: dict[str, Kind] = {
    "FileNotFoundError": "missing_file",
    "ModuleNotFoundError": "import_error",
    "ImportError": "import_error",
    "MemoryError": "host_oom",
}
_GPU_KINDS = ("gpu_oom", "cuda_illegal_access", "cuda_assert", "gpu_hardware", "gpu_binding")
_OUR_LIBRARY = re.compile(r"/rankwise/(training|staging)/|/workflows/check/")
_MPI_ABORT = re.compile(
    r"MPI_ABORT was invoked on rank \d+(?:.{0,200}?[Ee]rrorcode:? -?\d+)?"
    r"|application called MPI_Abort(?:\(.*?\) - process \d+)?"
)
_WATCHDOG_TIMEOUT = re.compile(r"Watchdog caught collective operation timeout.*")
_NEVER_FROM_BAD_DATA = ("gpu_hardware", "host_oom", "killed", "disk_full")
_DATA_WORKER_DIED = re.compile(r"DataLoader worker \(pid.* (is killed|exited unexpectedly)")
_MORE_MESSAGE_LINES = 3
_C_LIBRARY = re.compile(
    r"Assertion .*fail|what\(\):|terminate called|^\w+\(\): |corrupt|\*\*\* .* \*\*\*|[Ff]atal error"
)


@dataclass
class Finding:
    """How one rank failed, and whether that is a cause or only the effect of another's failure."""

    rank: int
    kind: Kind
    summary: str
    role: Role = "cause"
    frames: list[Frame] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    inner_rank: int | None = None
    late: bool = False
    """It came after a stop order or a signal from outside, and may be their effect."""
    aborted: bool = False
    """The rank called MPI_Abort."""
    gives_reason: bool = False
    """Its summary quotes the message with which the rank exited."""


def examine(rank: RankEvidence) -> Finding | None:
    """Return how the rank failed, or None if it succeeded, was stopped while healthy, or left no word."""
    record = rank.exit
    if record and record.pid is None:
        return None
    if record and record.succeeded and not (rank.crash and rank.crash.in_mpi):
        return None
    finding = _from_failure(rank)
    if finding is None:
        return None
    if finding.role != "timeout" and finding.kind not in _NEVER_FROM_BAD_DATA:
        _defer_to_watchdog(finding, rank)
    if record:
        _add_node_state(finding, record)
    return finding


def watchdog_timeout(output: str) -> str | None:
    """Return the message in a rank's output with which NCCL's watchdog gave up on a collective, if there is one."""
    found = _WATCHDOG_TIMEOUT.search(output)
    return trim(found[0]) if found else None


def _from_failure(rank: RankEvidence) -> Finding | None:
    record = rank.exit
    if rank.fatal_error:  # Whatever followed, a crash included, followed from it.
        return from_error(rank, rank.fatal_error)
    crash = None if rank.fault else native.decisive_crash(rank)
    if crash:
        return from_native_crash(rank, crash) if crash.signal else _from_exit_in_mpi(rank, crash)
    if rank.fault or (record and record.signal in FATAL_SIGNALS.values()):
        return _from_crash(rank)
    if record is None or record.code:
        # After MPI_Abort the launcher kills the supervisor too, before it can write a record.
        abort = _MPI_ABORT.search(" ".join(rank.last_lines(10)))
        if abort:
            return Finding(rank.rank, "exit_code", trim(abort[0]), aborted=True)
    return _from_exit(rank, record) if record else None


def _defer_to_watchdog(finding: Finding, rank: RankEvidence) -> None:
    """Make a failure that came after the rank's own watchdog timeout count as that timeout.

    With TORCH_NCCL_ASYNC_ERROR_HANDLING at 1 or 2, the watchdog aborts the collective first. The rank then runs on
    with data that was never reduced, and may fail in any way.
    """
    timeout = watchdog_timeout(rank.output_tail())
    if timeout:
        finding.details = [f"It then ran on, and failed with: {finding.summary}"]
        finding.kind, finding.role, finding.summary = "hang", "timeout", timeout


def from_error(rank: RankEvidence, error: ErrorRecord) -> Finding:
    """Classify one of the rank's exceptions."""
    headline, *rest = [line for line in error.text.splitlines() if line.strip()] or [error.type]
    finding = Finding(rank.rank, "python_exception", trim(headline), frames=error.frames, late=error.late)
    if error.kind == "echo":
        finding.role = "echo"
        return finding
    if error.kind in get_args(Kind):
        finding.kind, finding.summary, finding.details = cast(Kind, error.kind), trim(error.message), error.evidence
        finding.frames = [frame for frame in error.frames if not _OUR_LIBRARY.search(frame.file)]
        return finding
    worker_frames = _inner_traceback(error.message)
    if error.type == "SystemExit":
        finding.kind = "exit_code"
        finding.summary = f"sys.exit({error.message})" if error.message.lstrip("-").isdecimal() else trim(headline)
        finding.details = [f"Last output: {trim(line)}" for line in rank.last_lines(1)]
    elif error.type == "KeyboardInterrupt":
        finding.kind = "killed"
    elif worker_frames:
        # A DataLoader or a pool raises its worker's error again, with the worker's stack as text.
        finding.frames, finding.summary = worker_frames + error.frames, trim(rest[-1])
        finding.details = [trim(headline)]
    else:
        finding.details = [trim(line) for line in rest[:3]]
    cause_frames = _inner_traceback(error.causes[0]) if error.causes else []
    if cause_frames:
        finding.frames = cause_frames + finding.frames
    elif error.causes:
        finding.details.append(f"After {trim(error.causes[-1].splitlines()[0])}")
    match = _classify("\n".join([error.text, *error.causes]))
    if match:
        finding.kind, finding.role = match.kind, match.role
        if match.role == "cause" and match.line not in finding.summary:
            finding.details = [finding.summary, *(line for line in finding.details if match.line not in line)]
            finding.summary = match.line
    else:
        finding.kind = _KINDS_BY_TYPE.get(error.type, finding.kind)
    if _DATA_WORKER_DIED.search(error.text):
        _add_workers_output(rank, finding)
    return finding


def _inner_traceback(message: str) -> list[Frame]:
    return parse_traceback(message) if "Traceback (most recent call last)" in message else []


def _add_workers_output(rank: RankEvidence, finding: Finding) -> None:
    """Add a dead worker's stack and last messages, from the log. The rank itself only knows that it died."""
    text = "\n".join(rank.last_lines(200))
    if "Fatal Python error" in text:
        finding.frames = parse_fault(text.partition("Traceback (most recent call last)")[0]) or finding.frames
    match = _classify(text)
    if finding.role != "cause":
        finding.kind, finding.role = "python_exception", "cause"
        if match and match.role == "cause":
            finding.kind, finding.details = match.kind, [match.line, *finding.details]


def _from_crash(rank: RankEvidence) -> Finding:
    """Describe a death by SIGSEGV, SIGABRT or the like."""
    record = rank.exit
    named = next((name for words, name in FATAL_SIGNALS.items() if f"error: {words}" in rank.fault), None)
    name = named or (record and record.signal) or "SIGSEGV"
    threads = rank.stacks.processes[0].threads if rank.stacks and rank.stacks.processes else []
    crashed = next((thread.frames for thread in threads if thread.crashed), [])
    python = parse_fault(rank.fault) or [frame for frame in crashed if not frame.native]
    native = [frame for frame in crashed if frame.native]
    # How abort() raises its signal is no news, and would crowd out whoever called it.
    start = next((index for index, frame in enumerate(native[:4]) if frame.function == "abort"), 0)
    frames = native[start:] + python
    finding = Finding(rank.rank, "native_crash", f"{name}: {signal.strsignal(signal.Signals[name])}", frames=frames)
    finding.late = bool(record and (record.stopped or record.signalled))
    if crashed and all(frame.native for frame in crashed) and "Current thread 0x" not in rank.fault:
        finding.details.append("It crashed in a native thread; the Python frames are the main thread's.")
    if not native and rank.stacks and rank.stacks.problem:
        finding.details.append(f"No native frames: {rank.stacks.problem}")
    _add_signals_reason(finding, rank, name)
    return finding


def from_native_crash(rank: RankEvidence, crash: CrashRecord) -> Finding:
    """Describe the crash of a program that is not Python."""
    crash = native.with_frames_from_core(crash, rank)
    assert crash.signal
    summary = f"{crash.signal}: {signal.strsignal(signal.Signals[crash.signal])}"
    finding = Finding(rank.rank, "native_crash", summary, frames=native.telling_frames(crash), late=crash.late)
    finding.details, finding.inner_rank = native.details(crash), crash.inner_rank
    _add_signals_reason(finding, rank, crash.signal)
    return finding


def _from_exit_in_mpi(rank: RankEvidence, crash: CrashRecord) -> Finding:
    """Describe a program that aborted, or exited without MPI_Finalize. Fortran's STOP does so, with code 0."""
    if failed_call := native.failed_call(crash):
        finding = Finding(rank.rank, "exit_code", *failed_call)
    elif crash.aborted:
        finding = Finding(rank.rank, "exit_code", f"called MPI_Abort with code {crash.code}", aborted=True)
    elif crash.code:
        finding = _from_exit_code(rank, crash.code)
    else:
        finding = Finding(rank.rank, "early_exit", "exited with code 0, without calling MPI_Finalize")
        finding.details = [f"Last output: {trim(line)}" for line in rank.last_lines(1)]
    finding.frames, finding.late = native.telling_frames(crash), crash.late
    return finding


def _add_signals_reason(finding: Finding, rank: RankEvidence, name: str) -> None:
    """Add to a crash what explains its signal, and its core file."""
    record = rank.exit
    if name == "SIGABRT":
        _add_abort_reason(finding, rank.last_lines(60))
    elif name == "SIGBUS" and record and record.free_bytes.get("/dev/shm", NEARLY_FULL_BYTES) < NEARLY_FULL_BYTES:
        finding.kind, finding.summary = "shm_exhausted", "SIGBUS: a write to shared memory, with /dev/shm full"
    if record and record.core:
        finding.details.append(f"Core file: {record.core}")


def _add_abort_reason(finding: Finding, lines: list[str]) -> None:
    """Add what the caller of abort() said just before. Earlier output is the program's own, and proves nothing."""
    start = next((index for index, line in enumerate(lines) if "terminate called" in line), None)
    if start is None:
        lines = lines[-2:]
    else:
        # A watchdog logs its reason, then throws it.
        lines = [line for line in lines[:start] if re.search(r"\[[EF]\d+ ", line)] + lines[start:]
    match = _classify("\n".join(lines))
    said = [line for line in lines if _C_LIBRARY.search(line)]
    if match:
        finding.kind, finding.role, finding.summary = match.kind, match.role, f"SIGABRT: {match.line}"
    elif said:
        finding.summary = f"SIGABRT: {trim(said[-1])}"
        if "what():" in said[-1]:  # An exception's message may have several lines.
            finding.details[:0] = map(trim, lines[lines.index(said[-1]) + 1 :][:_MORE_MESSAGE_LINES])
    if finding.kind == "native_crash" and any("without an active exception" in line for line in lines):
        finding.role = "suspect"


def _from_exit(rank: RankEvidence, record: ExitRecord) -> Finding | None:
    """Describe a death that left neither an exception nor a crash report."""
    if record.signal == "SIGKILL" and record.trial_memory_bytes:
        used = amount(record.trial_memory_bytes)
        return Finding(rank.rank, "host_oom", f"killed, as its trial was using {used}, which is over cluster.mem_gb")
    if record.signal == "SIGKILL" and record.oom_kills and not record.stopped:
        return Finding(rank.rank, "host_oom", "killed by the kernel's out-of-memory killer")
    if record.stopped:
        return None
    late = record.signalled is not None
    if record.signal:
        sent = record.signalled or record.signal
        return Finding(
            rank.rank, "killed", f"{sent} from outside the job, with no sign of memory running out", late=late
        )
    finding = _from_exit_code(rank, record.code)
    finding.late = late
    return finding


def _from_exit_code(rank: RankEvidence, code: int | None) -> Finding:
    lines = rank.last_lines(3)
    finding = Finding(rank.rank, "exit_code", f"exited with code {code}")
    finding.details = [f"Last output: {trim(line)}" for line in lines[-1:]]
    match = _classify("\n".join(lines))
    if match:
        finding.kind, finding.role, finding.summary, finding.details = match.kind, match.role, match.line, []
    return finding


def _add_node_state(finding: Finding, record: ExitRecord) -> None:
    """Add the node's memory, disks or GPUs, where they bear on the failure. They can change its kind."""
    if record.oom_kills and finding.role == "cause" and (finding.kind == "killed" or _lost_a_child(finding)):
        finding.kind = "host_oom"
    if finding.kind == "host_oom":
        limit = f"the limit is {amount(record.memory_limit_bytes)}" if record.memory_limit_bytes else "no limit is set"
        finding.summary += f" (it had reached {amount(record.peak_memory_bytes)}; {limit})"
    if finding.kind in ("disk_full", "shm_exhausted") and record.free_bytes:
        fullest_first = sorted(record.free_bytes.items(), key=lambda item: item[1])
        finding.details.append("Free: " + ", ".join(f"{path} {amount(free)}" for path, free in fullest_first))
    if finding.kind in _GPU_KINDS or finding.role in ("timeout", "suspect"):
        _add_gpu_state(finding, record)


def _lost_a_child(finding: Finding) -> bool:
    return bool(re.search(r"BrokenProcessPool|SIGKILL|exited unexpectedly", finding.summary))


def _add_gpu_state(finding: Finding, record: ExitRecord) -> None:
    """Blame the hardware if the rank's own GPU has failed. Another GPU's errors get a note at most."""
    own = [gpu for gpu in record.gpus if gpu.get("own") or record.pid in gpu.get("processes", [])]
    others = [gpu for gpu in record.gpus if gpu not in own]
    own_xids = [line for line in record.xids if _is_own_xid(line, own, record.pid)]
    if not record.gpus and finding.kind in ("cuda_illegal_access", "gpu_hardware"):
        own_xids = record.xids  # NVML did not answer, but CUDA itself has told this rank of a fault.
    faults = _hardware_faults(own_xids, own)
    if faults:
        finding.kind, finding.role = "gpu_hardware", "cause"
    finding.details += faults[-5:] or own_xids[-1:]
    for gpu in own:
        if gpu.get("uncorrected_ecc_errors"):
            finding.details.append(f"GPU {gpu['index']} has {gpu['uncorrected_ecc_errors']} uncorrected ECC errors.")
    elsewhere = _hardware_faults([line for line in record.xids if line not in own_xids], others)
    if elsewhere:
        finding.details.append(f"On a GPU that this rank is not known to use: {elsewhere[-1]}")
    if finding.kind == "gpu_oom" and record.gpus:
        used = (f"{amount(gpu.get('used_bytes', 0))} by {len(gpu.get('processes', []))}" for gpu in record.gpus)
        finding.details.append(f"Memory used on each GPU, by so many processes: {', '.join(used)}")


def _is_own_xid(line: str, own: list[dict[str, Any]], pid: int | None) -> bool:
    """Return whether a line of the kernel log names one of these GPUs, as "Xid (PCI:0000:3b:00)", or this process."""
    return f" pid={pid}," in line or any(f"PCI:{gpu['pci']}" in line for gpu in own if "pci" in gpu)


def _hardware_faults(xids: list[str], gpus: list[dict[str, Any]]) -> list[str]:
    """Return the Xid lines that blame the hardware and not a program, and a line for each GPU that is lost."""
    faults = []
    for line in xids:
        match = _classify(line)
        if match and match.kind == "gpu_hardware" and match.role == "cause":
            faults.append(line)
    return faults + [f"GPU {gpu['index']}: {gpu['error']}" for gpu in gpus if "lost" in gpu.get("error", "")]
