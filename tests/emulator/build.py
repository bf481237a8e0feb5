"""Turns a kernel that the DSL compiled for SM100 into an object file for Hopper. Needs no GPU.

The DSL's own host code stays, so tensor maps and launch arguments are the real ones. Only the
binary that it hands to the driver is exchanged.
"""

import hashlib
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from hybrid.cute_kernels.footprint import folder

from .translate import translate

SYMBOL = "emulated_launch"
SOURCES = Path(__file__).parent / "device"
_ROOM = b"room for a cubin".ljust(2**20, b"\0")


def cached(name, key, make):
    """The bytes that `make(path)` writes. Of many test processes, one calls it."""
    path = folder() / "emulator" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            make(path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    return path.read_bytes()


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


def runtime():
    """The PTX of the emulator's device functions."""
    nvcc = ["nvcc", "-std=c++17", "-arch=sm_90a", "-ptx", "-rdc=true", SOURCES / "runtime.cu"]
    key = "".join(source.read_text() for source in sorted(SOURCES.iterdir()))
    ptx = cached("runtime", key, lambda path: run(*nvcc, "-o", path)).decode()
    # Private functions take their caller's register limit, and are dropped if unused.
    return re.sub(r"\.(visible|weak) \.func", ".func", ptx)


def assemble(ptx):
    def make(path):
        source = path.with_suffix(".ptx")  # kept, for the line numbers in ptxas's messages
        source.write_text(ptx)
        run("ptxas", "-arch=sm_90a", source, "-o", path)

    return cached("cubin", ptx, make)


class Kernel(NamedTuple):
    ptx: str  # for Blackwell
    host: bytes  # an object file with `_ROOM` in place of the device code

    @classmethod
    def of(cls, compile_with):
        """`compile_with(options)` calls `cute.compile`, with TVM FFI and these further options."""
        from cutlass._mlir import ir

        with tempfile.TemporaryDirectory() as scratch:
            compiled = compile_with(f"--keep-ptx --dump-dir {scratch}")
            (source,) = Path(scratch).glob("*.ptx")
            module = compiled.ir_module
            (binary,) = (
                op.attributes
                for op in module.body.operations
                if "sym_name" in op.attributes
                and op.attributes["sym_name"].value.endswith("_binary")
            )
            with module.context:
                binary["value"] = ir.StringAttr.get(_ROOM)
                binary["global_type"] = ir.TypeAttr.get(
                    ir.Type.parse(f"!llvm.array<{len(_ROOM)} x i8>")
                )
                binary["alignment"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 64)
            host = Path(scratch, "host.o")
            compiled.export_to_c(object_file_path=str(host), function_name=SYMBOL)
            return cls(source.read_text().rstrip("\0"), host.read_bytes())

    def save(self, path):
        Path(path).write_bytes(self.ptx.encode() + b"\0" + self.host)

    @classmethod
    def parse(cls, saved):
        ptx, _, host = saved.partition(b"\0")
        return cls(ptx.decode(), host)

    def for_hopper(self):
        """The object file, and the source of each site that a fault can name."""
        ptx, sites = translate(self.ptx, runtime())
        return replace_once(self.host, _ROOM, assemble(ptx).ljust(len(_ROOM), b"\0")), sites


def replace_once(data, old, new):
    assert data.count(old) == 1 and len(new) == len(old)
    return data.replace(old, new)
