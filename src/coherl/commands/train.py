"""Train an agent, online or, with --data, offline.

The same command again resumes the run, and so does --base_dir alone. --agent loads a preset; gin files, then
bindings, then the short flags apply on top of it.
"""

import argparse
from pathlib import Path

from coherl.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base_dir", required=True, metavar="RUN", help="the run's folder")
    flags.add_settings(parser)
    text = "import the modules that the data names, or with --base_dir alone, the run"
    parser.add_argument("--allow_imports", action="store_true", help=text)


def run(args: argparse.Namespace) -> None:
    from coherl.training import launch

    base_dir = Path(args.base_dir).expanduser()
    loaded = launch.configure(
        base_dir,
        args.agent,
        args.gin_files,
        args.gin_bindings,
        flags.values(args),
        allow_imports=args.allow_imports,
    )
    launch.train(loaded, base_dir, allow_imports=args.allow_imports)
