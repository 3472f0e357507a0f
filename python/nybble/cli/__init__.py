"""The `nybble` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from nybble.cli import bench, generate, info, quantize


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="nybble", description="Kernels for quantized transformer inference.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    modules = {"generate": generate, "quantize": quantize, "bench": bench, "info": info}
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        args.run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return 141
    except Exception as error:  # Libraries that read a model raise types of their own.
        print("nybble: error:", *str(error).split(), file=sys.stderr)
        return 1
    return 0
