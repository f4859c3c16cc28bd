"""The `qgen` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from qgen.cli import bench, build, check, compare, fit, quantize, run, show, tune
from qgen.cli.terminal import printable
from qgen.codegen.errors import Error

_COMMANDS = (build, check, show, bench, tune, quantize, compare, fit, run)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("qgen", description="GPU kernels for quantized weights, generated from short specs.")
    top.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2], help=module.__doc__, description=module.__doc__
        )
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return top


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"qgen {version('qgen-kernels')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_, **__: f"qgen: {printable(message)}\n"
    # These end the work as Ctrl-C does, so that unfinished files are removed. Under nohup, SIGHUP stays ignored.
    endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in endings}
    try:
        arguments.run(arguments)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Error, OSError) as error:
        print(f"qgen: {printable(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("qgen: interrupted", file=sys.stderr)
        return 130
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    return 0
