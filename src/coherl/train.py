"""Train an agent, online or, with --data, offline.

The same command again resumes the run. --agent loads a preset; gin files, then bindings, then the short flags
apply on top of it.
"""

import argparse
from pathlib import Path

from coherl.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--base_dir", required=True, metavar="RUN", help="the run's folder")
    flags.add_settings(parser)


def run(args: argparse.Namespace) -> None:
    from coherl import config
    from coherl.config import launch

    loaded = config.load(args.agent, args.gin_files, args.gin_bindings, flags.values(args))
    launch.train(loaded, Path(args.base_dir).expanduser())
