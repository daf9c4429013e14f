"""Online training on Breakout at epsilon 0.01, beside the bare emulator."""

import functools
from collections.abc import Iterator

import numpy as np

from coherl.bench import window
from coherl.bench.harness import GAME, Context, Figure
from coherl.bench.rig import SMALL_REPLAY, TINY, Rig
from coherl.play import acting
from coherl.settings import Environment
from coherl.support.progress import Advance

_SEEDS = 5


def measure(context: Context) -> Iterator[Figure]:
    for suite in (_tiny_dqn, _tiny_rainbow, _real_dqn):  # each frees its replay before the next
        yield from suite(context)


def _tiny_dqn(context: Context) -> Iterator[Figure]:
    alone, packed = (Rig(context, "dqn_adam", TINY, SMALL_REPLAY, seeds) for seeds in (1, _SEEDS))
    emulators = (functools.partial(_emulator_rate, count, context.seconds) for count in (1, _SEEDS))
    flags = ["online", "--agent=dqn_adam", "--tiny-network"]
    one, several, bare_one, bare_several, theirs = context.beside_dopamine(
        flags, alone.rate, packed.rate, *emulators
    )
    yield from _tiny("DQN", alone, one, theirs, bare_one)
    yield from _tiny(f"DQN, {_SEEDS} seeds summed", packed, several, theirs, bare_several)


def _tiny_rainbow(context: Context) -> Iterator[Figure]:
    rig = Rig(context, "rainbow", TINY, {})
    flags = ["online", "--agent=rainbow", "--tiny-network", "--restore-per"]
    emulator = functools.partial(_emulator_rate, 1, context.seconds)
    ours, bare, theirs = context.beside_dopamine(flags, rig.rate, emulator)
    yield from _tiny("Rainbow with priorities", rig, ours, theirs, bare)


def _tiny(name: str, rig: Rig, ours: float, theirs: float | None, bare: float) -> Iterator[Figure]:
    name = f"online {name}, tiny network"
    yield Figure(f"{name}: set-up, compiling and warm-up", rig.setup_seconds, "s")
    yield Figure(name, ours, "steps/s", theirs, "Dopamine")
    yield Figure(f"{name}, beside the emulator", ours, "steps/s", bare, "bare emulator")


def _real_dqn(context: Context) -> Iterator[Figure]:
    rig = Rig(context, "dqn_adam", (), SMALL_REPLAY)
    ours, theirs = context.beside_dopamine(["online", "--agent=dqn_adam"], rig.rate)
    yield Figure("online DQN, float32: set-up, compiling and warm-up", rig.setup_seconds, "s")
    yield Figure("online DQN, float32", ours, "steps/s", theirs, "Dopamine", rig.peak_share(ours))


def _emulator_rate(num_envs: int, seconds: float) -> float:
    """Random play, with each emulator sent its next action as soon as it has answered."""

    def loop(advance: Advance) -> None:
        rng = np.random.default_rng(0)
        with acting.players(Environment(GAME), [rng] * num_envs) as players:
            acting.act(players, None, 1.0, rng)
            while True:
                for player in players:
                    player.receive()
                    acting.act([player], None, 1.0, rng)
                advance(num_envs)

    return window.rate(loop, seconds)
