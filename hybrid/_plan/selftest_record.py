"""Whether ``python -m hybrid selftest`` has passed on this GPU model with this software."""

import os

from hybrid._core.device import Device
from hybrid._core.records import record_path


def passed(device: Device) -> bool:
    return os.path.isfile(record_path("selftest", device))


def record_pass(device: Device, report: str) -> None:
    path = record_path("selftest", device)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(report, encoding="utf-8")


def forget_pass(device: Device) -> None:
    record_path("selftest", device).unlink(missing_ok=True)
