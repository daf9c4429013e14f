"""The `coherl` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`. It imports heavy libraries inside
`run`, so that `--help` answers at once.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from coherl import __version__
from coherl.backend import jax_defaults
from coherl.errors import UserError, suggest
from coherl.support import files, memory, signals, user_code

COMMANDS = "train eval probe export collect data report sweep theory bilin bench"


class _Parser(argparse.ArgumentParser):
    """Takes `-` for `_` in flags, and reports a mistake in two lines."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, unknown = super().parse_known_args(list(map(_with_underscores, args)), namespace)
        if unknown:
            hint = suggest(unknown[0].partition("=")[0], self._option_string_actions)
            self.error(f"unknown argument {unknown[0]}.{hint}")
        return namespace, unknown

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\nSee `{self.prog} --help`.\n")


def _with_underscores(word: str) -> str:
    flag, equals, value = word.partition("=")
    return f"--{flag[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


def _parser() -> _Parser:
    about = "Value-based Atari agents and the effective dimension of their features."
    parser = _Parser(prog="coherl", description=about)
    parser.add_argument("--version", action="version", version=f"coherl {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS.split():
        module = importlib.import_module(f"coherl.commands.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = subparsers.add_parser(name, help=summary, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(command_function=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status: 2 for a user's mistake, 128 + n after signal n."""
    args = _parser().parse_args(sys.argv[1:] if argv is None else argv)
    jax_defaults.apply()
    if args.command != "sweep":  # whose workers each take their own share
        os.environ.update(jax_defaults.card_share())
    try:
        with signals.stopping(), user_code.scope():
            return args.command_function(args) or 0
    except UserError as error:
        message, status = f"error: {error}", 2
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        # Otherwise Python's last flush fails too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        message, status = f"error: {error}.", 2
        if error.errno in files.DISK_FULL:
            message += " The disk is full. What was saved before is kept: free some space and run this again."
    except signals.Stopped as stop:
        message, status = "stopped.", 128 + stop.signal_number
        if args.command in ("train", "sweep") or getattr(args, "action", None) == "convert":
            message += " The same command resumes it."
    except Exception as error:
        if not memory.has_run_out(error):
            raise
        cause = str(error).partition("\n")[0] or type(error).__name__
        status = 2
        message = f"error: out of memory ({cause}). Ask for more, or stop what else is using it."
    print(f"coherl {args.command}: {message}", file=sys.stderr)
    return status
