"""Paths and helpers that several test files use."""

import json
import zlib
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from tensorboardX.proto.event_pb2 import Event

from coherl.replay import ring

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
DOPAMINE = FIXTURES / "dopamine"

# A whole run in a second or two. Later flags override these.
TINY = (
    "--gin_files", "tiny_network.gin", "--iterations", "2", "--steps", "20", "--eval_steps", "0",
    "--probe_states", "0",
)  # fmt: skip
# A binding. Without the compiler's optimizations, most of a tiny run's time goes into stacking frames.
SMALL_BATCH = "Agent.batch_size = 4"
# Compiler options for a program that a test runs so often that it repays the optimizations.
OPTIMIZED = {"xla_backend_optimization_level": 2}


def watched_run(mode, data):
    """The command of a tiny run that evaluates and probes. Tests that share it share its compiled programs."""
    flags = "--alpha", "0.1", "--eval_steps", "10", "--probe_states", "32"
    bindings = SMALL_BATCH, "Environment.max_episode_steps = 40", "Agent.target_period_updates = 7"
    if mode == "offline":
        flags += "--agent", "dqn_adam", "--data", str(data)
    else:
        flags += "--agent", "rainbow", "--game", "Breakout", "--steps", "40"
        bindings += "Online.warmup_steps = 30", "Online.epsilon_decay_steps = 50"
        bindings += "Online.replay_frames = 100", "Online.log_experience = True"
    return ["train", *TINY, *flags, "--gin_bindings", *bindings]


def crc(array):
    return zlib.crc32(np.ascontiguousarray(array).tobytes())


def metrics(run, *, timing=False):
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    dropped = () if timing else ("steps_per_second", "unix_time")
    return [{name: value for name, value in line.items() if name not in dropped} for line in lines]


def points(path, tag):
    """The steps and the values under one tag of an event file."""
    content, found = path.read_bytes(), []
    while content:
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        found += [
            (event.step, each.simple_value) for each in event.summary.value if each.tag == tag
        ]
    return found


def arrays(run):
    """Parameters, target and optimizer state in a run's newest checkpoint."""
    return safetensors.numpy.load_file(
        max((run / "checkpoints").glob("[0-9]*[0-9]")) / "state.safetensors"
    )


def same_arrays(run, other):
    ours, theirs = arrays(run), arrays(other)
    return ours.keys() == theirs.keys() and all(
        np.array_equal(ours[name], theirs[name]) for name in ours
    )


def assert_alike(run, other):
    """The same metrics and state, but for rounding."""
    for ours, theirs in zip(metrics(run), metrics(other), strict=True):
        for name, value in theirs.items():
            assert ours[name] == value or np.isclose(ours[name], value, rtol=1e-4, atol=0), name
    ours = arrays(run)
    for name, array in arrays(other).items():
        assert np.linalg.norm(ours[name] - array) <= 1e-3 * np.linalg.norm(array), name


sample = jax.jit(ring.sample, static_argnums=(1, 2, 4))
