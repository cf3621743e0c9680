"""The next step for a verdict: a command to paste for a run of ours, and a sentence for somebody else's log."""

import re
import shlex
from typing import Any, NamedTuple

from rankwise.diagnosis.program import Program
from rankwise.job import TRAINER
from rankwise.results.verdict import Kind, Verdict

_LOOK = "rankwise logs {run}"
_CUDA = "rankwise rerun {run} +debug=cuda"
_NATIVE = "rankwise rerun {run} +debug=native"
_RESUME = "rankwise resume {run}"
_ANY_PROGRAM = Program(0)
_DATA_ERRORS: tuple[Kind, ...] = ("python_exception", "missing_file", "exit_code")


class _Advice(NamedTuple):
    """A next step, and the verdicts that it fits."""

    kinds: tuple[Kind, ...]
    for_run: str
    for_log: str
    program: Program = _ANY_PROGRAM
    """What the program must be known to use."""
    pattern: str = ""
    """What the culprit's message or stack must hold."""


_ONCE = (
    "ranks may be racing on one path: leave that step to the first rank in `with rankwise.staging.once(NAME) as first`"
)
_STAGE = (
    "rankwise rerun {run} data.source=PATH  # puts a checked copy on every node, at $RANKWISE_DATA",
    "check the path on {host}; staging puts a checked copy on every node: python -m workflows.run data.source=PATH",
)
_TIMEOUT = "if a rank was only slow, give init_process_group(timeout=...) more time"
_NEVER_JOINED = "check that every rank was started, and that all were given the same world size and address to meet at"
_NO_GPU = (
    r"torch (?:can use|could use|sees) no(?: GPU|ne)|but none here|no CUDA-capable device|No CUDA GPUs are available"
    r"|Found no NVIDIA driver|driver version is insufficient|driver on your system is too old"
    r"|only supported with GPUs|No supported gpu backend|can not run on your system"
)
_TORCH_BUILD = "if it lists GPUs, check that torch's build fits the driver: torch.version.cuda is None in a CPU build"
_ANY_BUILD = "if it lists GPUs, check that the program was built for a CUDA version that the driver supports"
_WATCHDOG = r"collective operation timeout|dump signal due to|timed out in blocking wait|Timed out waiting \d+ ?ms"

# The first that fits is given. Each kind ends with one that fits every program.
_ADVICE = [
    _Advice(
        ("import_error",),
        _LOOK + "  # run ldd on the program on {host}; a module that it needs goes in cluster.setup",
        "run ldd on the program on {host}, and install the missing library there or load its module",
        pattern=r"error while loading shared libraries",
    ),
    _Advice(
        ("missing_file",),
        _LOOK + "  # check the image and its mounts on {host}",
        "check that the container's image, and each path that it mounts, exist on {host}",
        pattern=r"pyxis: |FATAL: {2,}",
    ),
    _Advice(
        ("exit_code", "unknown"),
        _LOOK + "  # the container did not start on {host}",
        "the container did not start: try its image on {host} with a trivial command, and read slurmd's log there",
        pattern=r"error: pyxis: ",
    ),
    _Advice(
        ("missing_file",),
        _LOOK + "  # cluster.setup can put the program on PATH",
        "check that the program is installed on {host}, and on its PATH",
        pattern=r"execv[ep]|(?:command|: \w+:) not found|specified (?:executable|application)|_proxy: No such"
        r"|rted: No |is not on this node.s PATH|which this node lacks|does not exist on this node",
    ),
    _Advice(
        _DATA_ERRORS,
        _LOOK + "  # " + _ONCE,
        _ONCE,
        pattern=r"FileExistsError|\[Errno (?:17|39|26)\]|File not found or corrupted"
        r"|(?ms:(?:EOFError|BadZipFile|BadGzipFile|ReadError|\[Errno 2\]|corrupt).* in _?(?:download|extract)\w*$)",
    ),
    _Advice(
        _DATA_ERRORS,
        *_STAGE,
        pattern=r"(?i)integrity check|check.integrity|shared storage"
        r"|(?:md5|sha\d*|checksum)\w* (?:mismatch|does ?n|check)"
        r"|NonMatchingChecksum|\bdata ?set\b.{0,60}\b(?:not found|corrupt|incomplete|missing|not exist|unavailable)",
    ),
    _Advice(("missing_file",), *_STAGE),
    _Advice(("python_exception",), _LOOK, "fix the error at the first frame above"),
    _Advice(("import_error",), _LOOK + "  # nodes/*/node.json lists each node's packages", "install it on every node"),
    _Advice(
        ("native_crash", "exit_code"),
        _LOOK + "  # to find the cause, build with -g and -fcheck=all -fbacktrace, or -check all -traceback",
        "build with -g and -fcheck=all -fbacktrace (gfortran) or -check all -traceback (Intel), and run again",
        Program.FORTRAN,
        r"SIG(?:SEGV|BUS|FPE|ILL)|Segmentation|floating",
    ),
    _Advice(
        ("native_crash",),
        _NATIVE,
        "check `df -h /dev/shm` on {host}, inside any container; if it has room, run again with PYTHONFAULTHANDLER=1",
        Program.PYTHON,
        r"SIGBUS|Bus error",
    ),
    _Advice(("native_crash",), _NATIVE, "run again with PYTHONFAULTHANDLER=1 MALLOC_PERTURB_=165", Program.PYTHON),
    _Advice(
        ("native_crash",), _NATIVE, "build with -g, run again after `ulimit -c unlimited`, and open the core in gdb"
    ),
    _Advice(
        ("nonfinite",),
        _LOOK + "  # fp16 overflows at every loss scale: try bf16",
        "fp16 overflows at every loss scale: use bf16, or lower the learning rate",
        pattern=r"Attempted loss scale|Minimum loss scale|loss scale already at minimum",
    ),
    _Advice(("nonfinite",), _LOOK, "lower the learning rate, and check the batch at that step"),
    _Advice(
        ("exit_code", "hang"),
        _LOOK + "  # rankwise starts the ranks: leave out srun and mpirun, and for MPI set cluster.mpi=true",
        "start the program with one launcher, not with one inside another",
        pattern=r"its own srun cannot start a step|mpirun does not support recursive calls",
    ),
    _Advice(
        ("exit_code",),
        "rankwise rerun {run} run.arg_style=hydra  # a Hydra app takes KEY=VALUE, not --KEY VALUE",
        "give a Hydra app KEY=VALUE, not --KEY VALUE",
        pattern=r"(?s:error: unrecognized arguments: --.*\bhydra/main\.py:)",
    ),
    _Advice(("exit_code",), _LOOK, "start from the message above, and the output before it"),
    _Advice(
        ("early_exit",), _LOOK + "  # every rank must make the same collective calls", "give every rank as many steps"
    ),
    _Advice(
        ("hang",),
        _LOOK + " --all  # match each send with a receive: compare peers, tags and order",
        "match each send with a receive: compare peers, tags and order",
        pattern=r"\Adeadlock: ",
    ),
    _Advice(
        ("hang",),
        _LOOK + " --all  # " + _NEVER_JOINED,
        _NEVER_JOINED,
        pattern=r"Timed out initializing process group|PjRT_Client_Connect",
    ),
    _Advice(
        ("hang",),
        _LOOK + "  # " + _TIMEOUT,
        "take stacks while it hangs: pystack remote --native PID; " + _TIMEOUT,
        Program.TORCH,
        _WATCHDOG,
    ),
    _Advice(
        ("hang",),
        _LOOK + "  # if it was only slow, raise watch.hang_timeout_s",
        "take stacks while it hangs: pystack remote --native PID",
        Program.PYTHON,
    ),
    _Advice(
        ("hang",),
        _LOOK + "  # if it was only slow, raise watch.hang_timeout_s",
        "take stacks while it hangs: gdb -p PID -batch -ex 'thread apply all bt'",
    ),
    _Advice(
        ("collective_mismatch",),
        _LOOK + "  # compare the ranks' calls and counts",
        "compare the ranks' calls and counts",
        pattern=r"MPI_",
    ),
    _Advice(
        ("collective_mismatch",),
        "rankwise rerun {run} +run.env.TORCH_DISTRIBUTED_DEBUG=DETAIL",
        "run again with TORCH_DISTRIBUTED_DEBUG=DETAIL",
        Program.TORCH,
    ),
    _Advice(
        ("collective_mismatch",), _LOOK + "  # compare the ranks' calls and sizes", "compare the ranks' calls and sizes"
    ),
    _Advice(
        ("gpu_oom",),
        _LOOK + "  # adjust gpu_memory_utilization, or lower max_model_len",
        "adjust --gpu-memory-utilization, or lower --max-model-len or --max-num-seqs",
        Program.VLLM,
    ),
    _Advice(
        ("gpu_oom",),
        _LOOK + "  # use a smaller batch, or shard the model",
        "use a smaller batch, or shard the model; XLA_PYTHON_CLIENT_MEM_FRACTION sets JAX's share of a GPU",
        Program.JAX,
    ),
    _Advice(
        ("gpu_oom",),
        "rankwise rerun {run} +run.env.PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True  # or a smaller batch",
        "use a smaller batch, or PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        Program.TORCH,
    ),
    _Advice(("gpu_oom",), _LOOK + "  # give each GPU less to hold", "give each GPU less to hold, or use more GPUs"),
    _Advice(
        ("host_oom",), "rankwise rerun {run} cluster.mem_gb=MORE", "ask for more memory, or run fewer processes a node"
    ),
    _Advice(("shm_exhausted",), "df -h /dev/shm  # on {host}; enlarge it, or use fewer workers", "enlarge /dev/shm"),
    _Advice(("disk_full",), _RESUME + "  # once there is space", "free some space, or raise the quota"),
    _Advice(("staging",), _RESUME + "  # once the cause is mended", "check the source"),
    _Advice(
        ("cuda_illegal_access", "cuda_assert"),
        "rankwise rerun {run} +run.env.AMD_SERIALIZE_KERNEL=3",
        "run again with AMD_SERIALIZE_KERNEL=3, so that the error comes at the kernel that made it",
        Program.ROCM,
    ),
    _Advice(("cuda_illegal_access",), _CUDA, "run again with CUDA_LAUNCH_BLOCKING=1"),
    _Advice(("cuda_assert",), _CUDA, "run again with CUDA_LAUNCH_BLOCKING=1, and check indices and labels"),
    _Advice(
        ("gpu_hardware",),
        "dmesg -T | grep amdgpu  # on {host}; tell its administrators",
        "look for amdgpu in the kernel log of {host}; if it recurs there, exclude the node and report it",
        Program.ROCM,
    ),
    _Advice(
        ("gpu_hardware",),
        "nvidia-smi -q -d ECC  # on {host}; tell its administrators",
        "exclude that node, and report it",
    ),
    _Advice(
        ("gpu_binding",),
        "rocm-smi  # in a job on {host}; if it lists GPUs, check that the program was built for ROCm",
        "run rocm-smi in a job on {host}; if it lists GPUs, check that the program was built for ROCm",
        pattern=r"hipErrorNoDevice|no ROCm-capable device|No HIP GPUs",
    ),
    _Advice(
        ("gpu_binding",),
        "nvidia-smi  # in a job on {host}; " + _TORCH_BUILD,
        "run nvidia-smi in a job on {host}; " + _TORCH_BUILD,
        Program.TORCH,
        _NO_GPU,
    ),
    _Advice(
        ("gpu_binding",),
        "nvidia-smi  # in a job on {host}; " + _ANY_BUILD,
        "run nvidia-smi in a job on {host}; " + _ANY_BUILD,
        pattern=_NO_GPU,
    ),
    _Advice(
        ("gpu_binding",),
        "rankwise rerun {run} cluster.gpus_per_node=N  # one a rank",
        "ask for one GPU a rank, per node",
    ),
    _Advice(
        ("network",),
        "rankwise rerun {run} cluster.sbatch.propagate=NONE  # the memlock limit (ulimit -l) is too low on {host}",
        "raise the memlock limit: `ulimit -l unlimited`, and sbatch --propagate=NONE, or Slurm copies the login node's",
        pattern=r"ibv_(?:exp_)?(?:reg_mr|create_[cq][qp]).*Cannot allocate memory|max locked memory|RLIMIT_MEMLOCK",
    ),
    _Advice(
        ("network",),
        "rankwise rerun {run} +run.env.UCX_LOG_LEVEL=info  # and check the fabric on {host}",
        "check the fabric on {host} (ibstat, ucx_info -d), and run again with UCX_LOG_LEVEL=info",
        pattern=r"UCX|ucx|Transport retry count",
    ),
    _Advice(
        ("network",),
        "rankwise rerun {run} +run.env.FI_LOG_LEVEL=warn  # and check the fabric on {host}",
        "check the fabric on {host} (fi_info), and run again with FI_LOG_LEVEL=warn",
        pattern=r"\bOFI\b|_OFI_|PSM[23]?\b",
    ),
    _Advice(
        ("network",),
        "rankwise rerun {run} +run.env.NCCL_DEBUG=INFO  # NCCL_IB_HCA chooses the InfiniBand device",
        "check the InfiniBand links (ibstat), and run again with NCCL_DEBUG=INFO",
        pattern=r"NET/IB|Call to ibv_",
    ),
    _Advice(
        ("network",),
        "rankwise rerun {run} cluster.interface=NAME",
        "set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME",
        Program.TORCH,
    ),
    _Advice(("network",), "rankwise rerun {run} cluster.interface=NAME", "set NCCL_SOCKET_IFNAME", Program.NCCL),
    _Advice(
        ("network",),
        "rankwise rerun {run} cluster.interface=NAME",
        "check that the nodes can reach each other, and by which interface",
    ),
    _Advice(
        ("port_in_use",), _RESUME + "  # once the script uses $MASTER_PORT", "choose another MASTER_PORT", Program.TORCH
    ),
    _Advice(
        ("port_in_use",), _RESUME + "  # once the program uses a free port, such as $MASTER_PORT", "choose another port"
    ),
    _Advice(
        ("node_failure",), _RESUME + "  # run.max_restarts does this by itself", "submit again, excluding that node"
    ),
    _Advice(("time_limit",), _RESUME, "ask for more time, or resume from a checkpoint"),
    _Advice(("preempted",), _RESUME, "resume from the last checkpoint"),
    _Advice(("cancelled",), _RESUME, "submit it again if that was not meant"),
    _Advice(
        ("killed",),
        "dmesg -T | tail  # on {host}, to find the sender",
        "look for the sender in the scheduler's record, and in the kernel log of {host}",
    ),
    _Advice(
        ("unknown",),
        _LOOK + " --all",
        "read the other ranks' logs, or run it under rankwise: python -m workflows.run -- PROGRAM",
    ),
]


def next_step(verdict: Verdict, run: str | None, job: Any = None, *, program: Program = _ANY_PROGRAM) -> str:
    """Return what the user should do next, or "" if nothing failed.

    Args:
        verdict: The verdict to advise on.
        run: The path of the run's directory, or None if the verdict is on somebody else's log.
        job: What the run's job.json holds. Advice that the run has followed already is not given again.
        program: What the program is known to use, besides what the verdict itself shows.
    """
    if verdict.kind == "none":
        return ""
    lines = [verdict.summary, *verdict.evidence]
    if verdict.kind == "hang":  # The timeout is another rank's message, which a note quotes.
        lines += verdict.notes
    text = "\n".join(lines)
    program |= Program.seen_in(text.encode(errors="replace"))
    advice = next(advice for advice in _ADVICE if _fits(advice, verdict.kind, program, text))
    step = _for_job(advice, job) if run else advice.for_log
    return step.format(run=shlex.quote(run or ""), host=verdict.hosts[0] if verdict.hosts else "the node")


def _fits(advice: _Advice, kind: Kind, program: Program, text: str) -> bool:
    return kind in advice.kinds and advice.program in program and bool(re.search(advice.pattern, text, re.MULTILINE))


def _for_job(advice: _Advice, job: Any) -> str:
    """Adapt a step to the job that failed. Its job.json may be damaged, and then the step stays as it is."""
    if _lookup(job, "workflow", "stages") is False:  # The preflight, whose findings each come with a remedy.
        return "rankwise rerun {run}  # once that is mended"
    if advice.kinds == ("time_limit",) and not _lookup(job, "run", "resumable"):
        return _RESUME + "  # if the program resumes from its own checkpoints, run.resumable=true requeues it"
    if advice.for_run == _NATIVE and _lookup(job, "debug", "core"):
        return _LOOK
    if advice.for_run == _CUDA and _lookup(job, "debug", "env", "CUDA_LAUNCH_BLOCKING") is not None:
        return _LOOK
    if "run.arg_style=hydra" in advice.for_run and not _has_args_as_flags(job):
        return f"{_LOOK}  # {advice.for_log}"
    if advice.pattern == _WATCHDOG and _lookup(job, "function") == TRAINER:
        return _LOOK + "  # if a rank was only slow, raise train.collective_timeout_s"
    return advice.for_run


def _has_args_as_flags(job: Any) -> bool:
    return bool(_lookup(job, "config", "args")) and _lookup(job, "run", "arg_style") != "hydra"


def _lookup(data: Any, *keys: str) -> Any:
    """Return the value under nested keys, or None if there is none."""
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data
