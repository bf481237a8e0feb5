"""The Blackwell kernels compile with no GPU, to the expected instructions and without spills."""

import re
from functools import partial

import pytest

from hybrid._cli.dry_run import kernels
from hybrid._core.architectures import ARCHITECTURES

from .families import FAMILIES
from .sm100_families import QUANTIZED
from .test_offline import dump

pytestmark = [pytest.mark.offline, pytest.mark.filterwarnings("error::DeprecationWarning")]


def expected_forms(family, ctas):
    group = f"cta_group::{ctas}"
    multicast = ".multicast::cluster" if ctas > 1 else ""
    kinds = {
        "fp8": "f8f6f4",
        "mxfp8": "mxf8f6f4.block_scale.block32",
        "mxfp4": "mxf4nvf4.block_scale.block32",
        "nvfp4": "mxf4nvf4.block_scale.block16",
    }
    kind = kinds.get(family.partition("_")[0], "f16")
    return {
        f"alloc.{group}.sync.aligned.shared::cta.b32",
        f"relinquish_alloc_permit.{group}.sync.aligned",
        f"dealloc.{group}.sync.aligned.b32",
        f"mma.{group}.kind::{kind}",
        f"commit.{group}.mbarrier::arrive::one.shared::cluster{multicast}.b64",
        "fence::before_thread_sync",
        "fence::after_thread_sync",
        "ld.sync.aligned.32x32b.x32.b32",
        "wait::ld.sync.aligned",
    } | ({f"cp.{group}.32x128b.warpx4"} if "block_scale" in kind else set())


@pytest.mark.parametrize(
    ("family", "ctas", "arch"),
    [(family, 2, "sm_100a") for family in FAMILIES | QUANTIZED]
    + [(family, 1, "sm_100a") for family in ("dense", "gather_wgrad", "mxfp8_dact", "nvfp4")]
    + [("dense", 1, "sm_103a"), ("mxfp4", 2, "sm_103a")],
)
def test_the_kernel_has_the_expected_instructions_and_no_spills(family, ctas, arch, tmp_path):
    from hybrid.cute_kernels.launch import compile_kernel

    call = partial((FAMILIES | QUANTIZED)[family], 8192, 8)
    variant = next(
        v for v in kernels(call, ARCHITECTURES[arch], any_size=True) if v.mma_ctas == ctas
    )
    compile_kernel(variant, arch, f"--keep-ptx --keep-cubin --dump-dir {tmp_path}")
    (ptx,), (cubin,) = tmp_path.glob("*.ptx"), tmp_path.glob("*.cubin")
    text = ptx.read_text()
    assert f".target {arch}" in text
    assert set(re.findall(r"tcgen05\.([\w.:]+)", text)) == expected_forms(family, ctas)
    assert re.search(r"STACK:(\d+)", dump("-res-usage", cubin))[1] == "0", f"{variant} spills"
