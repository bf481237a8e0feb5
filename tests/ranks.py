"""Runs checks on gloo processes of this machine, which talk over loopback and a file."""

import os
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


def _rank(rank, shape, checks, folder):
    torch.set_num_threads(1)
    size, limit = torch.Size(shape).numel(), timedelta(minutes=1)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))  # as torchrun
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    mesh = init_device_mesh("cpu", shape)
    for name, check in checks.items():
        torch.manual_seed(0)
        try:
            check(mesh)
            verdict = ""
        except BaseException:  # pytest's failures are no Exceptions
            verdict = traceback.format_exc()
        (folder / f"{name} on rank {rank}").write_text(verdict)
    dist.barrier()
    dist.destroy_process_group()


def run(checks, folder, shape=(2,)):
    """Each of `checks` takes a mesh of this shape. Returns the tracebacks of each, if any."""
    size = torch.Size(shape).numel()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.set_forkserver_preload(["torch.distributed.tensor", "tests.helpers"])
        arguments = shape, checks, folder
        torch.multiprocessing.start_processes(_rank, arguments, size, start_method="forkserver")

    return {
        name: "".join((folder / f"{name} on rank {rank}").read_text() for rank in range(size))
        for name in checks
    }


def assert_none_failed(tracebacks):
    report = "".join(f"{name}: {text}" for name, text in tracebacks.items() if text)
    assert tracebacks and not report, report
