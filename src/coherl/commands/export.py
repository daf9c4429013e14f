"""Write a run's weights, settings and metrics to a small folder that opens on any machine."""

import argparse
from pathlib import Path

from coherl.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder")
    add("out", metavar="OUT", help="a new folder")
    add("--iteration", type=flags.natural, metavar="I", help="a kept iteration; default the newest")


def run(args: argparse.Namespace) -> None:
    from coherl.runs import export
    from coherl.runs.folder import RunFolder
    from coherl.support.messages import log
    from coherl.training import saved

    folder = RunFolder(Path(args.run).expanduser())
    checkpoint = saved.checkpoint_of(folder, folder.whole_record()["id"], args.iteration)
    export.export(folder, checkpoint, Path(args.out).expanduser())
    log.info(f"Exported iteration {checkpoint.iteration} to {args.out}.")
