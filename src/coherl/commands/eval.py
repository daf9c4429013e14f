"""Score a trained run in the emulator."""

import argparse

from coherl.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="a run's folder, or a Dopamine run or checkpoint")
    add("--episodes", type=flags.positive, default=10, metavar="N", help="default 10")
    add("--seed", type=flags.natural, default=0, metavar="S", help="default 0")
    add("--epsilon", type=float, metavar="E", help="chance of a random action; default the run's")
    add("--video", metavar="FILE", help="also record one episode, as .gif or .mp4")
    title = "to score a run in a changed game, or to give Dopamine's checkpoints their settings"
    flags.add_trained_run(parser, title)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    import statistics
    from pathlib import Path

    from coherl import games
    from coherl.backend import seeds
    from coherl.gin_text import syntax
    from coherl.play import evaluate, video
    from coherl.runs.folder import RunFolder
    from coherl.training import scoring

    if args.video:
        video.require_writable(Path(args.video))
    game, gin = None, []
    if RunFolder(Path(args.run).expanduser()).is_run():
        game, gin = args.game, syntax.read(args.gin_files, args.gin_bindings)
        args.game, args.gin_files, args.gin_bindings = None, [], []
    trained, environment, changed = scoring.under(flags.open_run(args.run, args), game, gin)
    policy, evaluation = trained.policy(), trained.evaluation(args.episodes, args.epsilon)
    rng = seeds.generator(args.seed, seeds.Purpose.EVALUATION)
    returns, lengths, capped, _ = evaluate.evaluate(policy, environment, evaluation, rng)
    mean = statistics.fmean(returns)
    standard_error = statistics.stdev(returns) / len(returns) ** 0.5 if len(returns) > 1 else None
    # The human's score is of the game as it comes.
    normalized = (
        None if environment.variant else games.human_normalized(str(environment.game), mean)
    )
    result = {
        "game": environment.game,
        **({"changed": changed} if args.json else changed),
        "iteration": trained.iteration,
        "epsilon": evaluation.epsilon,
        "mean_return": mean,
        "standard_error": standard_error,
        "human_normalized": normalized,
        "capped_episodes": sum(capped),
        "returns": returns,
        "lengths": lengths,
    }
    if args.video:
        path = Path(args.video)
        result["video_return"] = video.record(path, policy, environment, evaluation.epsilon, rng)
    flags.show(result, args)
