"""Evaluation on Breakout at the paper's settings, with the real network, untrained."""

import functools
from collections.abc import Iterator

import numpy as np

from coherl import config, envs
from coherl.bench import arithmetic, window
from coherl.bench.harness import GAME, Context, Figure, seconds_of
from coherl.learners import learner
from coherl.play import acting, evaluate


def measure(context: Context) -> Iterator[Figure]:
    for agent, name in (("dqn_adam", "DQN"), ("iqn", "IQN")):
        values = {"Environment.game": GAME, "Evaluation.steps": 10**9}
        settings = config.load(agent, values=values).settings
        spec = envs.spec(settings.environment)
        greedy = acting.policy(settings.agent, spec, learner.initial_state(settings, spec).params)
        team = np.zeros(
            (settings.evaluation.max_envs // 2, spec.stack, *spec.frame_shape), spec.dtype
        )
        compile_seconds = seconds_of(greedy, team, np.uint32(0))
        yield Figure(f"evaluation of {name}: compiling", compile_seconds, "s")
        protocol = settings.environment, settings.evaluation
        loop = functools.partial(evaluate.episodes, greedy, *protocol, np.random.default_rng(0))
        timed = functools.partial(window.rate, loop, context.seconds)
        ours, theirs = context.beside_dopamine(["eval", f"--agent={agent}"], timed)
        step_flops = arithmetic.action_flops(settings.agent, spec, len(team))
        share = ours * step_flops / arithmetic.peak_flops("float32")
        yield Figure(f"evaluation of {name}", ours, "steps/s", theirs, "Dopamine", share)
