"""Compiles training's steps at full size for an H100, on a machine that needs no GPU: `make gpu-audit`.

It fails if a step waits for the host or copies the replay. Nothing is run or autotuned, so it gives no times.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
sys.path.insert(0, str(Path(__file__).parents[1] / "src"))

import jax
from jax.experimental import topologies

from coherl import config
from coherl.batch import Spec
from coherl.bench import steps

import audited
import hlo

SPEC = Spec(num_actions=18)
OFFLINE_FRAMES = 2_500_000  # 5% of a replay log
ROW = "{:<34}{:>9}{:>12}{:>7}{:>14}{:>12}"


def cases() -> Iterator[tuple[str, steps.CompiledStep]]:
    for name, precision, num_lanes in (
        ("offline IQN", "float32", 1),
        ("offline IQN, bfloat16", "bfloat16", 1),
        ("offline IQN, a pack of five", "float32", 5),
    ):
        values = {"Offline.data": "unread", "Agent.precision": precision}
        settings = config.load(files=["iqn_offline.gin"], values=values).settings
        yield name, audited.offline_step(settings, SPEC, num_lanes, OFFLINE_FRAMES, "gpu")
    for agent in ("bc", "bcq", "spr"):
        settings = config.load(agent, ["offline.gin"], values={"Offline.data": "unread"}).settings
        yield (
            f"offline {agent.upper()}",
            audited.offline_step(settings, SPEC, 1, OFFLINE_FRAMES, "gpu"),
        )
    yield "online SPR: update", audited.online_steps(config.load("spr").settings, SPEC, 1)[-1]
    for step in audited.online_steps(config.load("rainbow").settings, SPEC, num_lanes=1):
        yield f"online Rainbow: {step.name}", step
    many = config.load("dqn_adam", values={"Online.num_envs": 16}).settings
    for step in audited.online_steps(many, SPEC, num_lanes=1):
        yield f"DQN, 16 emulators: {step.name}", step
    for step in steps.rollout_steps(
        config.load("pqn").with_torso(SPEC).settings, SPEC, num_lanes=1
    ):
        yield f"PQN: {step.name}", step
    # Acting and storing are as without ReDo, and so are the updates between two recyclings.
    for name, bindings in (("DER", []), ("DER with ReDo due", ["Agent.hooks = [@ReDo()]"])):
        settings = config.load("der", bindings=bindings).settings
        for step in audited.online_steps(settings, SPEC, num_lanes=1):
            if not bindings or step.name == "update":
                yield f"online {name}: {step.name}", step


def h100() -> jax.sharding.Sharding:
    jax.devices()  # which registers the plugins
    description = Path(__file__).with_name("h100.txtpb").read_text()
    try:
        card = topologies.get_topology_desc(
            "h100", "cuda", target_config=description, topology="1x1x1"
        )
    except (RuntimeError, NotImplementedError) as error:
        sys.exit(
            f"This Python cannot compile for CUDA ({error}). Run `make gpu-audit`, or install 'jax[cuda13]'."
        )
    return jax.sharding.SingleDeviceSharding(card.devices[0])


def compile_for(card: jax.sharding.Sharding, step: steps.CompiledStep) -> jax.stages.Compiled:
    arrays = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=card), step.arrays
    )
    return step.program.for_platform("gpu").lower(*step.static, *arrays).compile()


def main() -> int:
    card, faults = h100(), []
    print(
        f"Compiled for an H100 by JAX {jax.__version__}. Kernels and writes are for one update, or else one call."
    )
    print(ROW.format("step", "kernels", "MB written", "waits", "arguments, GB", "scratch, GB"))
    for name, step in cases():
        compiled = compile_for(card, step)
        kernels, memory = hlo.kernels(compiled.as_text()), compiled.memory_analysis()
        waits = [kernel.name for kernel in kernels if kernel.is_wait]
        launches = sum(kernel.launches for kernel in kernels if not kernel.is_wait) / step.updates
        written_bytes = (
            sum(kernel.launches * kernel.written_bytes for kernel in kernels) / step.updates
        )
        sizes = (
            f"{size / 1e9:.2f}"
            for size in (memory.argument_size_in_bytes, memory.temp_size_in_bytes)
        )
        print(
            ROW.format(name, f"{launches:.1f}", f"{written_bytes / 1e6:.1f}", len(waits), *sizes),
            flush=True,
        )
        faults += [f"{name} waits for the host at {wait}." for wait in waits]
        faults += [
            f"{name} copies the replay in {copy}."
            for copy in hlo.copies_of_the_replay(step, kernels)
        ]
    print(*faults or ["No step waits for the host or copies the replay."], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
