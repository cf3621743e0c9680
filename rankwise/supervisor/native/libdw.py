"""Unwinds and names native stacks with elfutils' libdw, the library behind eu-stack.

pystack is linked to libdw, and its wheels carry a copy, so a node needs nothing installed. pystack itself refuses a
process that is not Python. eu-stack would stop the threads with SIGSTOP, which outlives a reader that is killed.
"""

import ctypes
import os
from ctypes import POINTER, byref, c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from pystack import _pystack

_INLINED_SUBROUTINE, _SUBPROGRAM = 0x1D, 0x2E
_CALL_FILE, _CALL_LINE = 0x58, 0x59
_GO_ON, _STOP = 0, 1
_READ_BY_MMAP = 8

# A library's handle also finds the symbols of the libraries that it needs: here libdw's and libstdc++'s.
_LIBRARY = ctypes.CDLL(_pystack.__file__)


class _Callbacks(ctypes.Structure):
    """Dwfl_Callbacks"""

    _fields_ = [(name, c_void_p) for name in ("find_elf", "find_debuginfo", "section_address", "debuginfo_path")]


class _Entry(ctypes.Structure):
    """Dwarf_Die, an entry of the debug information. Only libdw reads its fields."""

    _fields_ = [("opaque", c_void_p * 4)]


_Callback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p)


def _function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, _LIBRARY))


_begin = _function("dwfl_begin", c_void_p, c_void_p)
_last_error = _function("dwfl_errmsg", c_char_p, c_int)
_report_process = _function("dwfl_linux_proc_report", c_int, c_void_p, c_int)
_end_report = _function("dwfl_report_end", c_int, c_void_p, c_void_p, c_void_p)
_attach = _function("dwfl_linux_proc_attach", c_int, c_void_p, c_int, c_bool)
_open_elf = _function("elf_begin", c_void_p, c_int, c_int, c_void_p)
_report_core = _function("dwfl_core_file_report", c_int, c_void_p, c_void_p, c_char_p)
_attach_core = _function("dwfl_core_file_attach", c_int, c_void_p, c_void_p)
_each_thread = _function("dwfl_getthreads", c_int, c_void_p, _Callback, c_void_p)
_thread_id = _function("dwfl_thread_tid", c_int, c_void_p)
_walk_frames = _function("dwfl_getthread_frames", c_int, c_void_p, c_int, _Callback, c_void_p)
_frame_address = _function("dwfl_frame_pc", c_bool, c_void_p, c_void_p, c_void_p)
_module_at = _function("dwfl_addrmodule", c_void_p, c_void_p, c_uint64)
_module_path = _function("dwfl_module_info", c_char_p, *[c_void_p] * 8)
_symbol_at = _function("dwfl_module_addrname", c_char_p, c_void_p, c_uint64)
_line_at = _function("dwfl_module_getsrc", c_void_p, c_void_p, c_uint64)
_line_info = _function("dwfl_lineinfo", c_char_p, *[c_void_p] * 6)
_build_folder = _function("dwfl_line_comp_dir", c_char_p, c_void_p)
_unit_at = _function("dwfl_module_addrdie", c_void_p, c_void_p, c_uint64, c_void_p)
_scopes_at = _function("dwarf_getscopes", c_int, c_void_p, c_uint64, c_void_p)
_scopes_around = _function("dwarf_getscopes_die", c_int, c_void_p, c_void_p)
_tag = _function("dwarf_tag", c_int, c_void_p)
_name = _function("dwarf_diename", c_char_p, c_void_p)
_attribute = _function("dwarf_attr", c_void_p, c_void_p, c_uint, c_void_p)
_as_number = _function("dwarf_formudata", c_int, c_void_p, c_void_p)
_source_files = _function("dwarf_getsrcfiles", c_int, c_void_p, c_void_p, c_void_p)
_source_file = _function("dwarf_filesrc", c_char_p, c_void_p, c_size_t, c_void_p, c_void_p)
_demangle = _function("__cxa_demangle", c_char_p, c_char_p, c_void_p, c_void_p, c_void_p)

_FIND_DEBUG_INFO = ctypes.cast(_LIBRARY.dwfl_standard_find_debuginfo, c_void_p)
_FOR_A_PROCESS = _Callbacks(ctypes.cast(_LIBRARY.dwfl_linux_proc_find_elf, c_void_p), _FIND_DEBUG_INFO)
_FOR_A_CORE = _Callbacks(ctypes.cast(_LIBRARY.dwfl_build_id_find_elf, c_void_p), _FIND_DEBUG_INFO)


@dataclass(frozen=True)
class Address:
    """Where a frame stands in the code."""

    value: int
    interrupted: bool
    """It was not making a call: it is the innermost frame, or a signal came there."""


@dataclass(frozen=True)
class Source:
    """A function, and the line that it has come to."""

    function: str
    file: str
    line: int


class Unwinder:
    """Reads one process. It frees nothing, since it lives in a probe, which ends at once."""

    def __init__(self, session: int) -> None:
        self._session = session

    @classmethod
    def of_process(cls, pid: int) -> "Unwinder":
        """Learn what a live process has loaded, without touching it. Raise `OSError` if that fails."""
        session = _begin(byref(_FOR_A_PROCESS))
        _check(_report_process(session, pid))
        _check(_end_report(session, None, None))
        _check(_attach(session, pid, True))  # True: the caller pauses the threads.
        return cls(session)

    @classmethod
    def of_core(cls, path: str) -> "Unwinder":
        """Open a core file. Raise `OSError` if that fails."""
        session = _begin(byref(_FOR_A_CORE))
        core = _open_elf(os.open(path, os.O_RDONLY), _READ_BY_MMAP, None)
        if not core or _report_core(session, core, None) < 0:
            raise OSError(f"{path} cannot be read as a core file")
        _check(_end_report(session, None, None))
        _check(min(0, _attach_core(session, core)))  # It returns the process's id.
        return cls(session)

    def threads(self) -> list[int]:
        """Return the threads' ids. In a core file, the one that crashed comes first."""
        found = []

        def take(thread: int, _: None) -> int:
            found.append(_thread_id(thread))
            return _GO_ON

        _each_thread(self._session, _Callback(take), None)
        return found

    def addresses(self, thread: int, most: int) -> list[Address]:
        """Return the innermost frames of a thread, which if it is live the calling thread must have paused."""
        found: list[Address] = []

        def take(frame: int, _: None) -> int:
            value, interrupted = c_uint64(), c_bool()
            if not _frame_address(frame, byref(value), byref(interrupted)):
                return _STOP
            # A return address is that of the instruction after the call, which may belong to the next line.
            found.append(Address(value.value - (not interrupted.value), interrupted.value))
            return _GO_ON if len(found) < most else _STOP

        _walk_frames(self._session, thread, _Callback(take), None)  # The end of a stack may count as an error.
        return found

    def binary(self, address: int) -> str:
        """Return the path of the program or library that holds an address, or ""."""
        return _text(_module_path(_module_at(self._session, address), *[None] * 7))

    def function(self, address: int) -> str:
        """Return the name of the function that holds an address, or "" if its symbol was stripped."""
        module = _module_at(self._session, address)
        symbol = (_symbol_at(module, address) or b"").partition(b"@")[0]
        if symbol.startswith(b"_Z"):
            symbol = _demangle(symbol, None, None, None) or symbol
        return _text(symbol)

    def sources(self, address: int) -> list[Source]:
        """Return the line of an address, then those at which it was inlined. Empty without debug information."""
        module = _module_at(self._session, address)
        row, line = _line_at(module, address), c_int()
        file = _text(_line_info(row, None, byref(line), None, None, None))
        if not file:
            return []
        folder = _text(_build_folder(row))
        places = [(file, line.value)]
        functions = []
        for call in _inlined_calls(module, address):
            functions.append(call.function)
            places.append((call.file, call.line))
        functions.append(self.function(address))
        return [
            Source(function, os.path.normpath(os.path.join(folder, file)), number)
            for function, (file, number) in zip(functions, places, strict=True)
        ]


def _inlined_calls(module: int, address: int) -> list[Source]:
    """Return each inlined function that holds an address, innermost first, with the line that calls it."""
    bias, innermost, scopes, files = c_uint64(), POINTER(_Entry)(), POINTER(_Entry)(), c_void_p()
    unit = _unit_at(module, address, byref(bias))
    if _scopes_at(unit, address - bias.value, byref(innermost)) <= 0 or _source_files(unit, byref(files), None):
        return []
    calls = []
    for index in range(_scopes_around(innermost, byref(scopes))):
        scope = byref(scopes[index])
        if _tag(scope) == _SUBPROGRAM:
            break
        if _tag(scope) == _INLINED_SUBROUTINE:
            file = _source_file(files, _number(scope, _CALL_FILE), None, None)
            calls.append(Source(_text(_name(scope)), _text(file), _number(scope, _CALL_LINE)))
    return calls


def _number(entry: Any, attribute: int) -> int:
    """Return the value of an entry's attribute, or 0 if it has none."""
    room, value = (c_void_p * 4)(), c_uint64()
    _as_number(_attribute(entry, attribute, room), byref(value))
    return value.value


def _text(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")


def _check(status: int) -> None:
    """Raise the error behind a status: an errno if it is positive, and libdw's own if it is negative."""
    if status > 0:
        raise OSError(status, os.strerror(status))
    if status < 0:
        raise OSError(_text(_last_error(-1)))
