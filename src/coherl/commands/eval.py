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
    flags.add_trained_run(parser)
    flags.add_json(parser)


def run(args: argparse.Namespace) -> None:
    import statistics
    from pathlib import Path

    from coherl import games
    from coherl.backend import seeds
    from coherl.play import evaluate, video

    if args.video:
        video.require_writable(Path(args.video))
    trained = flags.open_run(args.run, args)
    environment = trained.environment()
    policy, evaluation = trained.policy(), trained.evaluation(args.episodes, args.epsilon)
    rng = seeds.generator(args.seed, seeds.Purpose.EVALUATION)
    returns, lengths, capped = evaluate.evaluate(policy, environment, evaluation, rng)
    mean = statistics.fmean(returns)
    standard_error = statistics.stdev(returns) / len(returns) ** 0.5 if len(returns) > 1 else None
    result = {
        "game": environment.game,
        "iteration": trained.iteration,
        "epsilon": evaluation.epsilon,
        "mean_return": mean,
        "standard_error": standard_error,
        "human_normalized": games.human_normalized(str(environment.game), mean),
        "capped_episodes": sum(capped),
        "returns": returns,
        "lengths": lengths,
    }
    if args.video:
        path = Path(args.video)
        result["video_return"] = video.record(path, policy, environment, evaluation.epsilon, rng)
    flags.show(result, args)
