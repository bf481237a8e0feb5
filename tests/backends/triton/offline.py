"""Compiles what ops would launch on a GPU that is not present, and reports on each kernel.

`compiled(target, cases)` runs this file in a process of its own, since a process that interprets
kernels cannot compile them. `cases` is an importable dict from a name to a call of some ops.
"""

import functools
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from hybrid._core.device import Device

DEVICES = {
    "sm_80": Device("cuda", "A100", 0, (8, 0), 108, 166912),
    "sm_86": Device("cuda", "A10", 0, (8, 6), 72, 101376),
    "sm_89": Device("cuda", "L40S", 0, (8, 9), 142, 101376),
    "sm_90": Device("cuda", "H100", 0, (9, 0), 132, 232448),
    "sm_100": Device("cuda", "B200", 0, (10, 0), 148, 232448),
    "sm_120": Device("cuda", "RTX 5090", 0, (12, 0), 170, 101376),
    "gfx942": Device("hip", "MI300X", 0, (9, 4), 304, 65536),
}


@functools.cache
def compiled(target, cases, *names):
    """For each named case of the dict at `cases` ("module:NAME"), a report on each launch."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", __name__, target, cases, *names]
    root = Path(__file__).parents[3]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(result.stdout)


def _report(kernel):
    from triton import knobs

    report = {"name": kernel.name, "hash": kernel.hash, "shared": kernel.metadata.shared}
    if "cubin" not in kernel.asm:
        spilled = re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1]
        return {**report, "spilled": 4 * int(spilled)}
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    pattern = r"\b(?:ld\.global|st\.global|cp\.async|wgmma|mma|tcgen05|griddepcontrol)[\w.:]*"
    waits = re.findall(r"wgmma\.wait_group\S* (\d+)", kernel.asm["ptx"])
    return {
        **report,
        "loops": kernel.asm["ttgir"].count("scf.for"),
        "mmas_in_flight": max(map(int, waits), default=0),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "dependent": kernel.metadata.launch_pdl,
        "instructions": sorted(set(re.findall(pattern, kernel.asm["ptx"]))),
    }


def main(target, cases, *names):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    import hybrid
    from hybrid.triton_kernels.launch import Launcher

    device = DEVICES[target]
    absent = mock.Mock()
    absent.get_current_device.return_value = 0
    absent.get_current_target.return_value = (
        GPUTarget("hip", target, 64)
        if device.kind == "hip"
        else GPUTarget("cuda", int(target.removeprefix("sm_")), 32)
    )
    driver.set_active(absent)
    report = functools.cache(_report)
    reports = {name: [] for name in names}

    def compile_only(launcher, *arguments):
        reports[name].append(report(launcher.compile(*arguments)))

    with (
        mock.patch.object(Launcher, "__call__", compile_only),
        mock.patch("hybrid._core.device.describe", return_value=device),
        hybrid.use_backend("triton"),
    ):
        for name in names:
            pkgutil.resolve_name(cases)[name]()
    json.dump(reports, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
