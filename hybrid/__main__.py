"""The command line: ``python -m hybrid info``, ``demo``, ``selftest`` and ``compile``."""

import argparse
import os
from dataclasses import fields
from pathlib import Path

import torch

from . import __version__
from ._cli import compile, demo, info, selftest
from ._core.activations import ACTIVATIONS
from ._core.architectures import ARCHITECTURES
from ._core.formats import INT4_GROUPS, NAMES
from ._core.recipes import RECIPES


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def _size(text: str) -> compile.Size:
    numbers = [_positive(number) for number in text.split(",")]
    if len(numbers) not in (3, 5):
        raise argparse.ArgumentTypeError(f"{text} has {len(numbers)} numbers; expected 3 or 5")
    return compile.Size(*numbers)


def _formats(text: str) -> str:
    if text != "none" and not (set(names := text.split(":")) <= set(NAMES) and len(names) <= 2):
        raise argparse.ArgumentTypeError(f"{text} is not none, or one or two of {', '.join(NAMES)}")
    return text


def _folder(text: str) -> Path:
    if Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is a file; expected a folder")
    return Path(text)


def _add_compile_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", choices=ARCHITECTURES, required=True)
    parser.add_argument("--ptx-dir", type=_folder, help="also write each kernel's PTX here")
    parser.add_argument(
        "--jobs", type=_positive, default=len(os.sched_getaffinity(0)), help="default: all cores"
    )
    for option, choices, default in (
        ("--ops", compile.OPS, compile.OPS),
        ("--passes", compile.PASSES, compile.PASSES),
        ("--dtypes", ("bfloat16", "float16"), ("bfloat16",)),
        ("--activations", [name for name in ACTIVATIONS if name], ("swiglu",)),
    ):
        parser.add_argument(
            option,
            nargs="+",
            choices=choices,
            default=default,
            help=f"default: {' '.join(default)}",
        )
    parser.add_argument(
        "--formats",
        nargs="+",
        type=_formats,
        metavar="WEIGHTS[:ACTIVATIONS]",
        help="default: none, which is 16 bits, and on Blackwell also the block-scaled formats",
    )
    parser.add_argument(
        "--recipes", nargs="+", choices=RECIPES, default=(), help="--formats then has no default"
    )
    parser.add_argument(
        "--group-size",
        type=int,
        choices=(*INT4_GROUPS, -1),
        default=128,
        help="of int4, where -1 is a whole row; default: 128",
    )
    parser.add_argument("--zero-points", action="store_true", help="for int4 that has them")
    parser.add_argument("--pairs", action="store_true", help="for w1=(gate, up)")
    parser.add_argument("--bias", action="store_true", help="for layers that have biases")
    parser.add_argument(
        "--sizes",
        nargs="+",
        type=_size,
        metavar="TOKENS,HIDDEN,INTERMEDIATE[,EXPERTS,TOP_K]",
        help="only the kernels chosen at these sizes; default: those for any size",
    )
    parser.add_argument(
        "--sm-count", type=_positive, help="of the GPU, which --sizes needs; default: 132 or 148"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m hybrid")
    parser.add_argument("--version", action="version", version=f"hybrid {__version__}")
    command = parser.add_subparsers(dest="command", required=True).add_parser
    command("info", help="show the GPU, the versions and each op's backend")
    command("demo", help="run a Llama-3-8B MLP forward and backward, beside PyTorch").add_argument(
        "--tokens", type=_positive, help="default: 8192, or 256 with no GPU"
    )
    test = command("selftest", help="check each kernel family on this GPU, and record a pass")
    test.add_argument("--families", nargs="+", choices=selftest.FAMILIES, help="default: all")
    test.add_argument("--timeout", type=_positive, default=180, help="seconds for each family")
    _add_compile_options(command("compile", help="fill the kernel cache; needs no GPU"))
    return parser


def main() -> None:
    given = _parser().parse_args()
    if given.command == "compile":
        given.formats = given.formats or (
            () if given.recipes else compile.default_formats(given.arch)
        )
        layers = {field.name: getattr(given, field.name) for field in fields(compile.Workload)}
        compile.run(
            given.arch, compile.Workload(**layers), given.sm_count, given.jobs, given.ptx_dir
        )
        return
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if given.command == "info":
        info.run(device)
    elif given.command == "demo":
        demo.run(device, given.tokens)
    else:
        selftest.run(device, given.families, given.timeout)


if __name__ == "__main__":
    main()
