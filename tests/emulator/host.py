"""The emulator's tensor core, and the DSL's host code, on a CPU."""

import ctypes
import re
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_uint32, c_uint64, c_void_p

import torch

from .build import SOURCES, SYMBOL, run
from .hopper import KernelFault
from .translate import KINDS

LANES, COLUMNS, SHARED_BYTES = 128, 512, 228 * 1024


def _library(path, *sources):
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-pthread", "-shared", "-fPIC"]
    run("g++", *flags, "-Wl,-Bsymbolic", *sources, "-o", path)
    return ctypes.CDLL(path, mode=ctypes.RTLD_LOCAL)


def _set_callback(library, name, callback):
    c_void_p.in_dll(library, name).value = ctypes.cast(callback, c_void_p).value


class _Cta(ctypes.Structure):
    _fields_ = (
        ("shared", c_void_p),
        ("shared_end", c_uint32),
        ("cells", c_void_p),
        ("allocated", c_uint32),
    )


class _Mma(ctypes.Structure):
    _words = ("d", "instruction", "a_scales", "b_scales", "accumulate", "block", "kind")
    _fields_ = (("a", c_uint64), ("b", c_uint64), *((name, c_uint32) for name in _words))


class Core:
    """A pair of CTAs, with every byte of their memories poisoned."""

    def __init__(self, folder):
        self._library = _library(folder / "core.so", SOURCES / "host.cpp")
        self._on_fault = CFUNCTYPE(None, c_char_p, *[c_uint64] * 3)(
            lambda text, *values: self._faults.append(text.decode().format(*values))
        )
        _set_callback(self._library, "on_fault", self._on_fault)
        self.reset()

    def reset(self):
        self.shared = torch.full((2, SHARED_BYTES), 255, dtype=torch.uint8)
        self.cells = torch.full((2, LANES, COLUMNS), -1, dtype=torch.int32).view(torch.float32)
        self.allocated = 0xFFFF
        return self

    def _call(self, name, *arguments, cta=0):
        memories = zip(self.shared[cta:], self.cells[cta:], strict=True)
        ctas = [_Cta(s.data_ptr(), SHARED_BYTES, c.data_ptr(), self.allocated) for s, c in memories]
        self._faults = []
        result = getattr(self._library, f"host_{name}")((_Cta * 2)(*ctas), *arguments)
        if self._faults:
            raise KernelFault(self._faults[0])
        return result

    def mma(self, ctas, kind, **operands):
        self._call("mma", ctas, ctypes.byref(_Mma(kind=KINDS.index(kind), **operands)))

    def copy(self, cta, address, descriptor):
        self._call("copy", address, c_uint64(descriptor), cta=cta)

    def first_cell(self, thread, address, columns):
        """(lane, column)"""
        return divmod(self._call("first_cell", thread, address, columns), COLUMNS)

    def box_bytes(self, tensor_map):
        return self._library.host_box_bytes(tensor_map)


def dry_launch(code, ptx, folder, *arguments):
    """Calls an object file. Returns the start of its binary, its tensor maps and its CTAs."""
    import tvm_ffi

    (folder / "launch.o").write_bytes(code)
    path = folder / "launch.so"
    tvm = tvm_ffi.libinfo.find_libtvm_ffi()
    library = _library(path, SOURCES / "fake_driver.cpp", folder / "launch.o", tvm)
    parameters = re.findall(r"\.param\s[^,)]*", ptx[ptx.index(".entry") :].partition("{")[0])
    seen = []

    @CFUNCTYPE(None, c_void_p, POINTER(c_void_p), c_uint32)
    def on_launch(binary, values, ctas):
        maps = [i for i, parameter in enumerate(parameters) if ".align 64" in parameter]
        encoded = [ctypes.string_at(values[i], 128) for i in maps]
        seen.append((ctypes.string_at(binary, 64), encoded, ctas))

    _set_callback(library, "on_launch", on_launch)
    tvm_ffi.load_module(str(path))[SYMBOL](*arguments)
    (launch,) = seen
    return launch
