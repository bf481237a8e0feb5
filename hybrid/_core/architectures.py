"""The GPUs that have a CuTe kernel. Every other one runs Triton."""

from typing import NamedTuple

from .device import Device


class Architecture(NamedTuple):
    """One row of the table.

    Attributes:
        name: the compiler's target.
        example: a GPU that has it, which stands in when compiling ahead of time.
        proven: whether the kernel has run on one. If not, it waits for the selftest to pass.
        long_sums: whether the kernel can sum K in two levels. If not, Triton runs long sums.
    """

    name: str
    backend: str
    example: Device
    proven: bool = False
    long_sums: bool = False

    def describes(self, device: Device) -> bool:
        return (device.kind, device.capability) == ("cuda", self.example.capability)


def _gpu(name: str, capability: tuple[int, int], sm_count: int) -> Device:
    return Device("cuda", name, 0, capability, sm_count, 227 << 10)


ARCHITECTURES = {
    row.name: row
    for row in (
        Architecture("sm_90a", "cute_sm90", _gpu("H100", (9, 0), 132), proven=True, long_sums=True),
        Architecture("sm_100a", "cute_sm100", _gpu("B200", (10, 0), 148)),
        Architecture("sm_103a", "cute_sm100", _gpu("B300", (10, 3), 148)),
    )
}
CUTE_BACKENDS = tuple(dict.fromkeys(row.backend for row in ARCHITECTURES.values()))


def architecture_of(device: Device) -> Architecture | None:
    return next((row for row in ARCHITECTURES.values() if row.describes(device)), None)
