"""Finds out, from outside a rank, whether the torch that it has loaded can use a GPU.

Asking inside the rank would start CUDA there, which breaks a later fork or change of CUDA_VISIBLE_DEVICES. So the
rank's memory map shows which torch it has, and a child asks that torch's GPU runtime what `torch.cuda.is_available`
asks it. Run as a module, this file is that child.
"""

import ctypes
import logging
import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping
from pathlib import Path

from rankwise.supervisor import processes, signals

logger = logging.getLogger(__name__)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10.0
_PAUSE_GROWTH = 1.05
_MOST_PROCESSES = 16
_RUNTIME_PATIENCE_S = 120
_TORCH = re.compile(r" (/.*)/libtorch_python\.so$", re.MULTILINE)
_RUNTIME = re.compile(r" (/.*/lib(?:cudart|amdhip64)[-.][^/\n]*)$", re.MULTILINE)
_GPU_BACKENDS = ("cuda", "hip", "xpu")


class GpuCheck:
    """Waits in a thread until a rank or one of its children has loaded torch, and then checks that torch once.

    Args:
        pid: The rank's process.
        environment: The rank's variables, which decide what GPUs it can see.
    """

    def __init__(self, pid: int, environment: Mapping[str, str]) -> None:
        self.problem: str | None = None
        """Why that torch can use no GPU. None if it can, if there is no torch, or if that is not known."""
        self._pid = pid
        self._environment = environment
        self._rank_has_ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="GPU check", daemon=True)
        with signals.blocked():  # The child inherits this, so that a time warning does not end it.
            self._thread.start()

    def finish(self) -> None:
        """Stop looking for torch, and give a check that has begun a moment to end."""
        self._rank_has_ended.set()
        self._thread.join(1)

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        try:
            while not self._rank_has_ended.wait(pause_s):
                if any(self._check(pid) for pid in processes.family_of(self._pid)[: 1 + _MOST_PROCESSES]):
                    return
                pause_s = min(pause_s * _PAUSE_GROWTH, _LONGEST_PAUSE_S)
        except (OSError, subprocess.SubprocessError) as error:
            logger.debug("Whether torch can use a GPU is not known: %s", error)

    def _check(self, pid: int) -> bool:
        """Check the torch in one process, and return whether there was one to check."""
        try:
            memory_map = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
        except OSError:  # The process has ended, or this system has no such file.
            return False
        torch = _TORCH.search(memory_map)
        if torch is None:
            return False
        libraries = os.listdir(torch[1])
        if not any(f"libtorch_{backend}.so" in libraries for backend in _GPU_BACKENDS):
            self.problem = "it is a build for CPUs only"
            return True
        runtime = _RUNTIME.search(memory_map)
        if runtime is None:  # It is still being loaded.
            return False
        command = processes.python(__name__, runtime[1])
        answer = subprocess.run(
            command, env=self._environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_RUNTIME_PATIENCE_S
        )
        self.problem = answer.stdout.decode(errors="replace").strip() or None
        return True


def ask_runtime(library: str) -> str:
    """Return why the CUDA or HIP runtime in `library` finds no GPU, or "" if it finds one. It makes no context."""
    runtime = ctypes.CDLL(library)
    prefix = "hip" if "amdhip" in Path(library).name else "cuda"
    count = ctypes.c_int(0)
    status = runtime[f"{prefix}GetDeviceCount"](ctypes.byref(count))
    if status == 0:
        return "" if count.value else "no GPU is visible"
    describe = runtime[f"{prefix}GetErrorString"]
    describe.restype = ctypes.c_char_p
    return str(describe(status).decode())


if __name__ == "__main__":
    print(ask_runtime(sys.argv[1]))
