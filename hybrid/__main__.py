"""The command line: ``python -m hybrid info`` and ``python -m hybrid demo``."""

import argparse

import torch

from ._cli import demo, info


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hybrid")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the GPU, the versions and each op's backend")
    commands.add_parser(
        "demo", help="run a Llama-3-8B MLP forward and backward, beside PyTorch"
    ).add_argument("--tokens", type=_positive, help="default: 8192, or 256 with no GPU")
    arguments = parser.parse_args()

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if arguments.command == "info":
        info.run(device)
    else:
        demo.run(device, arguments.tokens)


if __name__ == "__main__":
    main()
