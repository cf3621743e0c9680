"""A rank that needs no torch, and so starts at once: tiny.py [ACTION [RANKS [ATTEMPTS]]].

The chosen ranks (default: the last) do ACTION, in the first ATTEMPTS attempts (default: all). The rest keep busy
until the file `go` exists.
"""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
import time


def raise_error():
    raise ValueError("label 17 is out of range")


def read_null_pointer():
    ctypes.string_at(0)


def fill_memory():
    return [bytearray(b"x") * (64 << 20) for _ in range(32)]


def leave_a_daemon():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    raise_error()


def keep_busy():
    print("waiting")
    while not os.path.exists("go"):
        time.sleep(0.2)
        print("tick")


ACTIONS = {
    "raise": raise_error,
    "segfault": read_null_pointer,
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit_3": lambda: os._exit(3),
    "oom": fill_memory,
    "daemon": leave_a_daemon,
    "wait": keep_busy,
}


def main(action=None, ranks=None, attempts="99"):
    rank, size = os.environ["RANK"], int(os.environ["WORLD_SIZE"])
    print(json.dumps({"host": socket.gethostname(), "pid": os.getpid(), "parent": os.getppid(), **os.environ}))
    if action is None or int(os.environ["TORCHELASTIC_RESTART_COUNT"]) >= int(attempts):
        return
    ACTIONS[action if rank in (ranks or str(size - 1)).split(",") else "wait"]()


if __name__ == "__main__":
    main(*sys.argv[1:])
