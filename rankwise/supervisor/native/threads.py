"""Reads the stacks of a process that is not Python, with file and line where it has debug information."""

import functools
import itertools
import os

from rankwise.diagnosis.frames import is_system_code
from rankwise.results.frame import Frame
from rankwise.results.records import ThreadStack
from rankwise.supervisor.native import handler
from rankwise.supervisor.native.libdw import Address, Unwinder

MOST_FRAMES = 100
LONGEST_NAME = 200


class NativeThreads:
    """The threads of one process. They need only be paused for `walk`, which is quick. Naming frames is not."""

    def __init__(self, pid: int, core: str | None = None) -> None:
        """Read the live process, or else its `core` file."""
        self._pid = pid
        self._unwinder = Unwinder.of_core(core) if core else Unwinder.of_process(pid)
        self._frames_at = functools.cache(self._look_up)

    def walk(self) -> dict[int, list[Address]]:
        """Return each thread's addresses. The calling thread must have paused the process."""
        return {thread: self._unwinder.addresses(thread, MOST_FRAMES) for thread in self._unwinder.threads()}

    def walk_main_thread(self) -> list[int]:
        """Return the main thread's addresses, innermost first. The calling thread must have paused it."""
        return [address.value for address in self._unwinder.addresses(self._pid, MOST_FRAMES)]

    def name(self, walked: dict[int, list[Address]]) -> list[ThreadStack]:
        """Turn what `walk` found into stacks: the main thread's first, and identical ones once."""
        stacks: list[ThreadStack] = []
        for thread in sorted(walked, key=lambda thread: thread != self._pid):
            addresses = walked[thread]
            handler_frames = self._count_handler_frames(addresses)
            stack = ThreadStack(self._frames(addresses[handler_frames:]), thread == self._pid)
            stack.crashed = handler_frames > 0
            if stack not in stacks:
                stacks.append(stack)
        return stacks

    def _count_handler_frames(self, addresses: list[Address]) -> int:
        """Return how many of the innermost frames only handle a crash: ours, and those of any runtime's handler."""
        ours = [index for index, address in enumerate(addresses) if handler.NAME in self._binary(address.value)]
        if not ours:
            return 0
        first_signal = max(index for index, address in enumerate(addresses) if address.interrupted)
        return max(first_signal, ours[-1] + 1)

    def _frames(self, addresses: list[Address]) -> list[Frame]:
        frames: list[Frame] = []
        for address in addresses:
            frames += self._frames_at(address.value)
            if frames[-1].function in ("main", "MAIN__"):  # The rest is how every program starts.
                break
        return [frame for frame, _ in itertools.groupby(frames)]

    def symbol_at(self, address: int) -> Frame:
        """Return the frame at an address without its line, which spares reading the debug information."""
        function = self._unwinder.function(address) or "???"
        return Frame(self._binary(address), 0, function[:LONGEST_NAME], native=True)

    def _binary(self, address: int) -> str:
        return os.path.basename(self._unwinder.binary(address)) or "?"

    def _look_up(self, address: int) -> list[Frame]:
        """Return the frames at one address, which are several where calls were inlined."""
        in_binary = self.symbol_at(address)
        if is_system_code(in_binary):
            return [in_binary]
        sources = self._unwinder.sources(address)
        with_lines = [Frame(s.file, s.line, s.function[:LONGEST_NAME] or "???", native=True) for s in sources]
        return with_lines or [in_binary]
