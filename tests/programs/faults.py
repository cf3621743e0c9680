"""Failures that victim.py lacks, and victim.py's own in a loop that starts twice as fast: faults.py FAULT [RANK]."""

import atexit
import ctypes
import datetime
import os
import queue
import sys
import threading
import time

import torch
import torch.distributed as dist
import victim


class Samples(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.fault = fault

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.fault()
        return index


def load_with(fault):
    return lambda: list(torch.utils.data.DataLoader(Samples(fault), num_workers=1))


def wait_for_dead_thread():
    batches = queue.Queue()
    threading.Thread(target=lambda: batches.put(victim.parse_label()), name="prefetch").start()
    batches.get()


def crash_in_thread():
    thread = threading.Thread(target=victim.read_null_pointer)
    thread.start()
    thread.join()


def crash_in_native_thread():
    libc = ctypes.CDLL(None)
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.strlen, None)
    time.sleep(60)


def raise_then_barrier():
    try:
        victim.parse_label()
    finally:
        dist.barrier()


def raise_then_destroy():
    try:
        victim.parse_label()
    finally:
        dist.destroy_process_group()
        time.sleep(0.5)


FAULTS = {
    **victim.FAULTS,
    "worker_exception": load_with(victim.parse_label),
    "worker_segfault": load_with(victim.read_null_pointer),
    "worker_hang": load_with(victim.wait_for_lock),
    "thread_exception": wait_for_dead_thread,
    "thread_segfault": crash_in_thread,
    "native_thread_segfault": crash_in_native_thread,
    "finally_barrier": raise_then_barrier,
    "finally_destroy": raise_then_destroy,
    "exit_segfault": lambda: atexit.register(victim.read_null_pointer),
    "wrong_size": lambda: dist.all_reduce(torch.ones(1000)),
    "gloo_timeout": victim.wait_for_lock,
}


def main(fault, culprit="3"):
    guilty = os.environ["RANK"] in culprit.split(",")
    if guilty and fault.startswith("early:"):
        FAULTS[fault.removeprefix("early:")]()
    dist.init_process_group("gloo")
    timeout = datetime.timedelta(seconds=3) if fault == "gloo_timeout" else None
    group = dist.new_group(timeout=timeout) if timeout and dist.barrier() is None else None
    for step in range(10):
        if guilty and step == 5:
            print(f"mark {time.time():.3f}")
            FAULTS[fault]()
        dist.all_reduce(torch.ones(8), group=group)
    victim.let_gloo_settle()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
