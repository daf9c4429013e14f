"""What an accelerator needs from the training loops, checked on a CPU."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

from coherl import config
from coherl.agents import core
from coherl.backend import compiling
from coherl.batch import Spec
from coherl.bench import rig
from coherl.data import tiles
from coherl.learners import offline, replays, tuning
from coherl.training import launch
from coherl.training.inputs import Data

import audited
from support import assert_alike

VALUES = {
    "Environment.game": "Breakout", "Environment.max_episode_steps": 30, "Online.iteration_steps": 30,
    "Online.warmup_steps": 20, "Online.epsilon_decay_steps": 1, "Online.replay_frames": 3000,
    "Offline.iteration_updates": 10, "Offline.dispatch_updates": 4, "Evaluation.steps": 0, "Probe.states": 0,
    "Agent.batch_size": 4,
}  # fmt: skip
CASES = [("online", 1), ("online", 2), ("offline", 1), ("offline", 2)]


@pytest.fixture
def warmed_up(breakout, tmp_path, monkeypatch):
    """Gives a pack that has trained for one iteration, with an accelerator's programs."""
    monkeypatch.setattr(tuning, "leaves_cores_to_emulators", lambda *_: False)

    def make(mode, seeds):
        values = VALUES | ({"Offline.data": str(breakout)} if mode == "offline" else {})
        loaded = [
            config.load("rainbow", ["tiny_network.gin"], values=values | {"Run.seed": n})
            for n in range(seeds)
        ]
        requests = [launch.request(each, tmp_path) for each in loaded]
        pack = rig.pack(requests, Data.load(requests[0].inputs))
        pack.iterate(0, lambda _: None)
        return pack

    return make


@pytest.mark.parametrize(("mode", "seeds"), CASES)
def test_an_iteration_compiles_nothing_reuses_its_buffers_and_transfers_only_what_is_planned(
    warmed_up, monkeypatch, mode, seeds
):
    pack, sent, compiles = warmed_up(mode, seeds), set(), []
    (learner,) = pack.learners
    before = jax.tree.leaves(vars(learner).get("_rings", learner.state))
    largest = max(before, key=lambda leaf: leaf.nbytes).unsafe_buffer_pointer()
    before += jax.tree.leaves(learner.state)

    def call_noting_transfers(self, *arguments):
        on_host = [argument.shape for argument in arguments if isinstance(argument, np.ndarray)]
        sent.add((self.function.__name__, *on_host))
        nested = jax.tree.leaves(
            [argument for argument in arguments if isinstance(argument, tuple | dict)]
        )
        assert all(isinstance(leaf, jax.Array) for leaf in nested)
        with jax.transfer_guard("allow" if on_host else "disallow"):
            return self.jitted(*arguments)

    def listen(event, seconds, **_):
        if "/compile/" in event:
            compiles.append(event)

    monkeypatch.setattr(compiling.Compiled, "__call__", call_noting_transfers)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with jax.transfer_guard("disallow"):
            outcomes = pack.iterate(1, lambda _: None).values()
        assert not compiles
        jax.jit(lambda: 1)()
        assert compiles  # so the listener does hear
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert all(outcome["td_loss"] > 0 for outcome in outcomes)
    planned = {
        ("look", (seeds, 1, 84, 84), (seeds, 2)),
        ("store", (seeds, 6)),
        ("update", (seeds, 2)),
    }
    assert sent == (planned if mode == "online" else {("dispatch",)})
    assert all(leaf.is_deleted() for leaf in before)
    after = jax.tree.leaves(vars(learner).get("_rings", learner.state))
    assert largest in {leaf.unsafe_buffer_pointer() for leaf in after}


def every_step(agent, spec, num_lanes, files=(), values=None):
    settings = config.load(
        agent, files, values={"Online.prioritized": True} | (values or {})
    ).settings
    from_tiles = (
        [audited.offline_step(settings, spec, num_lanes, 10**6, "gpu")] if tiles.suits(spec) else []
    )
    return [*audited.online_steps(settings, spec, num_lanes), *from_tiles]


def operations(program):
    for step in program.eqns:
        yield step.primitive.name
        for inner in jaxprs_in_params(step.params):
            yield from operations(inner)


@pytest.mark.parametrize(
    ("name", "num_lanes", "values"),
    [
        ("dqn", 1, {"Online.prioritized": False, "Evaluation.steps": 0}),
        ("rainbow", 2, {"Agent.precision": "bfloat16"}),
        (
            "miqn",
            1,
            {"Agent.precision": "bfloat16", "Quantile.online_samples": 2, "Agent.batch_size": 2},
        ),
    ],
)
def test_the_real_steps_lower_for_cuda_and_tpu_and_never_wait_for_the_host(name, num_lanes, values):
    for step in every_step(name, Spec(18), num_lanes, values=values):
        traced = step.program.for_platform("gpu").trace(*step.static, *step.arrays)
        used = set(operations(traced.jaxpr.jaxpr))
        # JAX makes a `scan` of a loop whose length is fixed, and a `while` of any other.
        assert not used & {"while", "cond", "pure_callback", "io_callback", "debug_callback"}
        assert ("conv_general_dilated" in used) == (step.program is not replays.store)
        traced.lower(lowering_platforms=("cuda", "tpu"))


def test_the_audited_steps_are_those_that_training_calls(warmed_up, monkeypatch):
    called = {}

    def noting(self, *arguments):
        called[self] = max(
            called.get(self, ()), arguments, key=lambda each: len(jax.tree.leaves(each))
        )
        return self.jitted(*arguments)

    def form(arguments):
        """The sizes of the replay are the audit's own."""
        return jax.tree.map(
            lambda leaf: (leaf.ndim, leaf.dtype) if hasattr(leaf, "ndim") else type(leaf), arguments
        )

    monkeypatch.setattr(compiling.Compiled, "__call__", noting)
    for mode in ("online", "offline"):
        warmed_up(mode, 2)
    audited = every_step("rainbow", Spec(4), 2, ["tiny_network.gin"], {"Online.replay_frames": 100})
    assert {step.program: form((*step.static, *step.arrays)) for step in audited} == {
        program: form(arguments) for program, arguments in called.items()
    }


@pytest.mark.parametrize(
    ("spec", "num_lanes"), [(Spec(4), 1), (Spec(4), 2), (Spec(4, (42, 42), "float32", 1), 1)]
)
def test_no_step_copies_the_replay(spec, num_lanes):
    for step in every_step("dqn", spec, num_lanes, ["tiny_network.gin"])[1:3]:
        compiled = step.program.jitted.lower(*step.static, *step.arrays).compile()
        # The priorities alone take 4e6.
        assert compiled.memory_analysis().temp_size_in_bytes < num_lanes * 3.5e6


def test_the_tiny_network_pays_for_whole_stacks():
    """It reads 16 pixels of a frame. Were only those built, the benchmark would skip what it is there to time."""
    uniform = {"Online.prioritized": False}
    for step in every_step("dqn", Spec(4), 1, ["tiny_network.gin"], uniform)[2:]:
        compiled = step.program.jitted.lower(*step.static, *step.arrays).compile()
        assert compiled.memory_analysis().temp_size_in_bytes >= 32 * 84 * 84 * 4


def test_an_accelerators_choices_give_the_cpus_result(coherl, tmp_path, monkeypatch):
    """With a convolution: many updates to a call, runs as lanes, and the compiler's defaults."""
    coherl("collect", "--game", "MinAtar/Breakout-v1", "--steps", 200, "--out", tmp_path / "data")
    values = {"Offline.data": str(tmp_path / "data"), "Offline.iteration_updates": 5}
    values |= {"Run.iterations": 1, "Evaluation.steps": 0, "Probe.states": 0}
    loaded = [
        config.load("dqn_adam", ["minatar.gin"], values=values | {"Run.seed": seed})
        for seed in range(2)
    ]
    monkeypatch.setattr(tuning, "_SMALL_CONVOLUTION_WEIGHTS", 0)  # as for Atari's
    launch.train_together([(each, tmp_path / f"cpu{n}") for n, each in enumerate(loaded)])
    # A loop of three, then two without a loop.
    monkeypatch.setattr(tuning, "dispatch_updates", lambda *_: 3)
    monkeypatch.setattr(tuning, "shares_a_call", lambda *_: True)
    monkeypatch.setattr(offline, "dispatch", offline.dispatch.for_platform("gpu"))
    launch.train_together([(each, tmp_path / f"gpu{n}") for n, each in enumerate(loaded)])
    for n in range(2):
        assert_alike(tmp_path / f"gpu{n}", tmp_path / f"cpu{n}")


def test_bfloat16_rounds_the_products_and_nothing_else():
    spec, exact = Spec(4, (10, 10, 2), stack=1), config.load("iqn", ["minatar.gin"]).settings.agent
    rounded = dataclasses.replace(exact, precision="bfloat16")
    state = core.init(rounded, spec, jax.random.key(0), 0.1)
    states = np.random.default_rng(0).integers(256, size=(8, *spec.state_shape), dtype=np.uint8)
    apply = jax.jit(core.apply, static_argnums=(0, 1))
    ours, theirs = (apply(agent, spec, state.params, states, None) for agent in (rounded, exact))
    assert {leaf.dtype for leaf in jax.tree.leaves([state.params, ours])} == {np.dtype("float32")}
    assert 1e-4 < np.abs(ours.values - theirs.values).max() / np.abs(theirs.values).max() < 2e-2
    views = [core.view(each, spec, (), state.params, states) for each in (rounded, exact)]
    assert np.array_equal(views[0].q_values, views[1].q_values)


def test_compiler_options_that_a_release_lacks_are_dropped(monkeypatch, capsys):
    monkeypatch.setattr(compiling, "OPTIONS", {"cpu": {"xla_cpu_no_such_option": "1"}})
    monkeypatch.setattr(compiling, "_options", compiling._options.__wrapped__)
    assert compiling.jit(static=0)(lambda x: x + 1).for_platform("cpu")(1) == 2
    assert "refuses" in capsys.readouterr().err
