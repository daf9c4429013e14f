"""Record play as a dataset, with a random policy or a trained run."""

import argparse
import dataclasses
from pathlib import Path

from coherl.commands import flags
from coherl.errors import require

_EPSILON = 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--game", metavar="G", help="an Atari game or a Gymnasium id; default the policy's")
    add("--out", required=True, metavar="DIR", help="a new folder")
    add("--steps", required=True, type=flags.positive, metavar="N", help="agent steps to record")
    add("--policy", metavar="RUN", help="play with this run's weights")
    add("--epsilon", type=float, metavar="E", help=f"its random share; default {_EPSILON}")
    add("--seed", type=flags.natural, default=0, metavar="S", help="default 0")
    for name in ("mode", "difficulty"):
        add(f"--{name}", type=flags.natural, metavar="N", help="of Atari; default the policy's")
    flags.add_saved_run(parser)


def run(args: argparse.Namespace) -> None:
    from coherl import envs, games
    from coherl.play.collect import collect
    from coherl.settings import Environment
    from coherl.support import files
    from coherl.support.messages import log
    from coherl.training import saved

    out = Path(args.out).expanduser()
    require(args.game or args.policy, "Name a --game, or a run to play with as --policy.")
    epsilon = _EPSILON if args.epsilon is None else args.epsilon
    require(0 <= epsilon <= 1, f"--epsilon must lie in [0, 1], not {epsilon}.")
    files.require_vacant(out)
    game = args.game and envs.resolve(args.game)
    sticky = games.sticky_of_id(args.game) if args.game else None
    rules = {"sticky": sticky, "mode": args.mode, "difficulty": args.difficulty}
    rules = {name: value for name, value in rules.items() if value is not None}
    if args.policy:
        trained = saved.open_run(
            args.policy, args.iteration, allow_imports=args.allow_imports, game=game, rom=args.rom
        )
        environment = dataclasses.replace(trained.environment(), **rules)
        # Datasets get shared, so the run's id stands for its path.
        run_id = trained.record and trained.record["id"]
        origin = {"policy": "trained", "policy_run_id": run_id, "iteration": trained.iteration}
        collect(out, environment, args.steps, args.seed, trained.policy(), epsilon, origin)
    else:
        flags.warn_of_idle(args, ("epsilon", "iteration"), "without --policy, all play is random")
        collect(out, Environment(game, rom=args.rom, **rules), args.steps, args.seed)
    log.info(f"Recorded {args.steps:,} steps in {out}.")
