"""Writes the files in `released/`. They were written by commit 362c9ae, and must stay as they are.

To record another release, put its checkout first on the path and name a new folder:

    PYTHONPATH=RELEASE python tests/compatibility/record.py FOLDER
"""

import json
import sys
from pathlib import Path

import torch
from interface import describe

from hybrid import GemmConfig, QuantizedTensor, ops
from tests.ops.quantize import reference

CONFIG = {
    "tile_m": 128,
    "tile_n": 256,
    "tile_k": 64,
    "cluster_m": 2,
    "cluster_n": 1,
    "pingpong": False,
    "persistent": True,
    "dynamic": True,
    "raster": "n",
    "swizzle": 8,
    "split_k": 3,
}


def quantized_tensors():
    found = {}
    for format in reference.FORMATS:
        # The magnitudes vary, so that no two blocks have the same scale.
        x = torch.randn(2, 2, 256) * torch.logspace(-2, 2, 1024).view(2, 2, 256)
        found[format] = ops.quantize(x[0], format)
        found[f"{format} transposed"] = ops.quantize(x[1], format).T
        found[f"{format} batch"] = ops.quantize(x, format)
    data = torch.randn(130, 16).to(torch.float8_e4m3fn)
    found["fp8_128x128 partial blocks"] = QuantizedTensor(data, torch.rand(2, 1), "fp8_128x128")
    q = found["mxfp4"]
    native = q.data.view(torch.float4_e2m1fn_x2), q.scales.view(torch.float8_e8m0fnu)
    found["mxfp4 native dtypes"] = QuantizedTensor(*(part.clone() for part in native), "mxfp4")
    return found


def parts(q):
    names = ("data", "scales", "format", "global_scale")
    tensors = {name: getattr(q, name) for name in names}
    # torch.save refuses two views of one storage that differ in dtype, so each is a copy.
    copies = {name: x.clone() if torch.is_tensor(x) else x for name, x in tensors.items()}
    return {**copies, "dim": q.block_dim}


def main(folder):
    torch.manual_seed(0)
    folder.mkdir(exist_ok=True)
    tensors = quantized_tensors()
    scales = torch.randint(256, (130, 5), dtype=torch.uint8)
    files = {
        "quantized_tensors": tensors,
        "parts": {name: parts(q) for name, q in tensors.items()},
        "values": {name: reference.dequantize(q).float() for name, q in tensors.items()},
        "swizzled_scales": {"plain": scales, "swizzled": ops.swizzle_scales(scales)},
        "configs": [(GemmConfig(**fields), fields) for fields in (CONFIG, {"tile_n": 64}, {})],
    }
    for name, contents in files.items():
        torch.save(contents, folder / f"{name}.pt")
    (folder / "interface.json").write_text(json.dumps(describe(), indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
