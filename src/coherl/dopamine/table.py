"""The one table from Dopamine's gin names to ours. `translation.py` applies it; docs/dopamine.md explains it.

Values are plain. One of Dopamine's references reads "@name", without its module; one of ours is a `Reference`.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from coherl.errors import require
from coherl.gin_text.syntax import Macro, Reference

DQN, RAINBOW, IQN = "JaxDQNAgent", "JaxRainbowAgent", "JaxImplicitQuantileAgent"
QR, FULL = "JaxQuantileAgent", "JaxFullRainbowAgent"
# These two add a few settings to FULL and to DQN.
ATARI_100K_AGENT, DR3_AGENT = "Atari100kRainbowAgent", "OfflineJaxDR3Agent"

AGENT_NAME = "create_agent.agent_name"
AGENT_NAMES = {
    "jax_dqn": DQN,
    "jax_rainbow": RAINBOW,
    "jax_implicit_quantile": IQN,
    "jax_quantile": QR,
    "full_rainbow": FULL,
    "jax_dr3": DQN,
}
HEADS = {
    DQN: "Scalar",
    RAINBOW: "Categorical",
    IQN: "Quantile",
    QR: "FixedQuantile",
    FULL: "Categorical",
}

# The agents that read each buffer's settings. Only the files of late 2024 and after name ReplayBuffer.
BUFFERS = {
    "OutOfGraphReplayBuffer": (DQN, IQN),
    "OutOfGraphPrioritizedReplayBuffer": (RAINBOW, QR, FULL),
    "ReplayBuffer": tuple(HEADS),
}
_FIXED_BUFFERS = ("JaxFixedReplayBuffer", "FixedReplayBuffer")  # Dopamine's, and Le Lan et al.'s
SHARD_ROWS = 1_000_000  # in DQN-Replay

# From a value, and the values in force by parameter, to our settings. Its UserError says why there are none.
Rule = Callable[[Any, Mapping[str, Any]], dict[str, Any]]


def shown(value: Any) -> str:
    if isinstance(value, Macro):
        return f"%{value.name}"
    return value if str(value).startswith("@") else repr(value)


def _to(*settings: str) -> Rule:
    return lambda value, _: dict.fromkeys(settings, value)


def _choice(options: dict[Any, dict[str, Any]], fix: str = "") -> Rule:
    def rule(value: Any, _: Mapping[str, Any]) -> dict[str, Any]:
        known = " or ".join(map(shown, options))
        require(value in list(options), f"coherl has only {known}. {fix}".strip() if known else fix)
        return options[value]

    return rule


def _only(value: Any, fix: str = "") -> Rule:
    return _choice({value: {}}, fix)


def _one_of(setting: str, ours: dict[Any, Any]) -> Rule:
    return _choice({theirs: {setting: value} for theirs, value in ours.items()})


def _count(value: Any, name: str) -> int:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    require(is_whole and value >= 1, f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def _target_period(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    period = _count(bound["update_period"], "update_period")
    updates, rest = divmod(_count(value, "It"), period)
    require(not rest, f"It must be a multiple of update_period, which is {period}.")
    return {"Agent.target_period_updates": updates * _repeats(bound)}


def _repeats(bound: Mapping[str, Any]) -> int:
    return _count(bound.get("num_updates_per_train_step", 1), "num_updates_per_train_step")


def _training_steps(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    updates = math.ceil(_count(value, "It") / _count(bound["update_period"], "update_period"))
    return {"Online.iteration_steps": value, "Offline.iteration_updates": updates * _repeats(bound)}


def _evaluation_steps(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    steps = 0 if bound["schedule"] == "continuous_train" else value
    return {"Evaluation.steps": steps, "Evaluation.episodes": None}


def _decay_period(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    is_held = bound["epsilon_fn"] == "@identity_epsilon" or bound.get("noisy")
    return {"Online.epsilon_decay_steps": None if is_held else value}


def _agent_name(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    _choice({name: {} for name in AGENT_NAMES}, _NOT_JAX)(value, bound)
    head = HEADS[AGENT_NAMES[value]]
    return {"Agent.head": Reference(head if bound.get("distributional", True) else "Scalar")}


def _part_if(setting: str, part: str) -> Rule:
    return _one_of(setting, {True: Reference(part), False: None})


def _noisy(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    layer = _part_if("Agent.dense_layer", "Noisy")(value, bound)
    return layer | _decay_period(bound["epsilon_decay_period"], bound)


def _distributional(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    require(value or bound.get("num_atoms", 1) == 1, f"Bind {FULL}.num_atoms = 1 with it.")
    heads = {True: Reference("Categorical"), False: Reference("Scalar")}
    return _one_of("Agent.head", heads)(value, bound)


def _coefficients(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    """Dopamine adds these terms to the TD loss, where alpha would take a share of it."""
    weights = {name: bound.get(f"{name.lower()}_coefficient", 0) for name in ("DR3", "CQL")}
    return {"Agent.losses": tuple((Reference(name), w) for name, w in weights.items() if w != 0)}


def _leading_rows(value: Any, _: Mapping[str, Any]) -> dict[str, Any]:
    return {"Offline.percent": min(100 * _count(value, "It") / SHARD_ROWS, 100)}


def _vmax(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    require(type(value) in (int, float), f"vmax must be a number, not {value!r}.")
    mirrored = {} if bound.get("vmin") else {"Categorical.v_min": -value}
    return {"Categorical.v_max": value} | mirrored


def _vmin(value: Any, bound: Mapping[str, Any]) -> dict[str, Any]:
    # Dopamine takes 0 for unset.
    return {"Categorical.v_min": value} if value else _vmax(bound.get("vmax", 10.0), bound)


def _switch(other: str, rule: Rule, options: tuple[str, ...]) -> Rule:
    """A setting that acts through the value of `other`, whose rule is `rule`."""
    check = _choice({option: {} for option in options})
    return lambda value, bound: check(value, bound) | rule(bound[other], bound)


_ATARI_ONLY = "Dopamine's names cover Atari only. Elsewhere use --agent and --game."
_OWN_NETWORK = f"Bind Agent.torso for another. {_ATARI_ONLY}"
_NOT_JAX = "Use a file for one of those, or a preset by --agent: its dqn is the TensorFlow dqn.gin."
_WITH_CQL = "--data and 'Agent.losses = [(@CQL(), 0.1)]'."

_OPTIMIZERS = {"adam": Reference("Adam"), "rmsprop": Reference("RMSProp")}
_SCHEME = _one_of("Online.prioritized", {"uniform": False, "prioritized": True})
_STICKY = _one_of("Environment.sticky", {True: 0.25, False: 0.0})
_MSE = _one_of("Scalar.loss", {True: "mse", False: "huber"})

# Each agent but FULL takes these itself, and so overrides what is bound on JaxDQNAgent.
BASE: dict[str, Rule] = {
    "gamma": _to("Agent.gamma"),
    "update_horizon": _to("Agent.n_step"),
    "min_replay_history": _to("Online.warmup_steps"),
    "update_period": lambda value, _: {"Online.update_period_steps": _count(value, "It")},
    "target_update_period": _target_period,
    "epsilon_fn": _switch(
        "epsilon_decay_period", _decay_period, ("@linearly_decaying_epsilon", "@identity_epsilon")
    ),
    "epsilon_train": _to("Online.epsilon"),
    "epsilon_eval": _to("Evaluation.epsilon"),
    "epsilon_decay_period": _decay_period,
    "optimizer": _one_of("Agent.optimizer", _OPTIMIZERS),
    "observation_shape": _only((84, 84), _ATARI_ONLY),
    "observation_dtype": _choice({}, f"Frames are always uint8. {_ATARI_ONLY}"),
    "stack_size": _only(4, _ATARI_ONLY),
}

# These change no result. The runner sets eval_mode for each phase.
_IGNORED = {
    DQN: "summary_writing_frequency allow_partial_reload collector_allowlist use_new_replay_buffer eval_mode",
    RAINBOW: "summary_writing_frequency allow_partial_reload use_new_replay_buffer",
    IQN: "summary_writing_frequency use_new_replay_buffer",
    QR: "summary_writing_frequency allow_partial_reload",
    "create_agent": "debug_mode",
    "create_optimizer": "anneal_steps",
    "create_atari_environment": "use_legacy_gym",
    "AtariPreprocessing": "use_legacy_gym",
    "Runner": "checkpoint_file_prefix logging_file_prefix log_every_n use_legacy_logger fine_grained_print_to_console",
    "Checkpointer": "checkpoint_file_prefix sentinel_file_identifier checkpoint_frequency",
    "get_latest_checkpoint_number": "sentinel_file_identifier",
    "Logger": "logs_duration",
    "CollectorDispatcher": "collectors",
    "ConsoleCollector": "save_to_file",
    "OutOfGraphReplayBuffer": "max_sample_attempts checkpoint_duration keep_every",
    "OutOfGraphPrioritizedReplayBuffer": "max_sample_attempts",
    "ReplayBuffer": "checkpoint_duration compress",
    "PrioritizedSamplingDistribution": "max_capacity",
}

RULES: dict[str, Rule] = {
    AGENT_NAME: _agent_name,
    **{f"{agent}.{name}": rule for agent in (DQN, RAINBOW, IQN, QR) for name, rule in BASE.items()},
    **{
        f"{agent}.seed": lambda value, _: {} if value is None else {"Run.seed": value}
        for agent in (*HEADS, ATARI_100K_AGENT)
    },
    f"{DQN}.network": _choice(
        {
            "@NatureDQNNetwork": {},
            "@JAXDQNNetworkWithRepresentations": {},
            "@ImpalaDQNNetwork": {"Agent.torso": Reference("ImpalaTorso")},
        },
        _OWN_NETWORK,
    ),
    "ImpalaDQNNetwork.nn_scale": _to("ImpalaTorso.scale"),
    "ImpalaDQNNetwork.inputs_preprocessed": _only(False),
    f"{DQN}.loss_type": _to("Scalar.loss"),
    f"{DQN}.preprocess_fn": _choice({None: {}, "@preprocess_atari_inputs": {}}),
    f"{RAINBOW}.network": _only("@RainbowNetwork", _OWN_NETWORK),
    **{f"{agent}.num_atoms": _to("Categorical.atoms") for agent in (RAINBOW, FULL)},
    **{f"{agent}.vmin": _vmin for agent in (RAINBOW, FULL)},
    **{f"{agent}.vmax": _vmax for agent in (RAINBOW, FULL)},
    **{f"{agent}.replay_scheme": _SCHEME for agent in (RAINBOW, QR, FULL)},
    f"{QR}.network": _only("@QuantileNetwork", _OWN_NETWORK),
    f"{QR}.num_atoms": _to("FixedQuantile.atoms"),
    f"{QR}.kappa": _to("FixedQuantile.kappa"),
    f"{FULL}.network": _only("@FullRainbowNetwork", _OWN_NETWORK),
    f"{FULL}.noisy": _noisy,
    f"{FULL}.dueling": _part_if("Agent.output_layer", "Duelling"),
    f"{FULL}.double_dqn": _part_if("Agent.bootstrap", "DoubleQ"),
    f"{FULL}.distributional": _distributional,
    f"{FULL}.mse_loss": _MSE,
    f"{FULL}.num_updates_per_train_step": lambda value, _: {
        "Online.updates_per_period": _count(value, "It")
    },
    f"{FULL}.epsilon_fn": BASE["epsilon_fn"],
    f"{FULL}.preprocess_fn": _only(None),
    f"{ATARI_100K_AGENT}.network": _only("@FullRainbowNetwork", _OWN_NETWORK),
    f"{ATARI_100K_AGENT}.data_augmentation": _part_if("Agent.augmentation", "RandomShift"),
    f"{ATARI_100K_AGENT}.mse_loss": _MSE,
    f"{DR3_AGENT}.dr3_coefficient": _coefficients,
    f"{DR3_AGENT}.cql_coefficient": _coefficients,
    f"{IQN}.network": _only("@ImplicitQuantileNetwork", _OWN_NETWORK),
    f"{IQN}.kappa": _to("Quantile.kappa"),
    f"{IQN}.num_tau_samples": _to("Quantile.online_samples"),
    f"{IQN}.num_tau_prime_samples": _to("Quantile.target_samples"),
    f"{IQN}.num_quantile_samples": _to("Quantile.policy_samples"),
    f"{IQN}.quantile_embedding_dim": _to("Quantile.cosines"),
    f"{IQN}.double_dqn": _part_if("Agent.bootstrap", "DoubleQ"),
    f"{IQN}.replay_scheme": _choice({"uniform": {}, "prioritized": {}}),  # Dopamine never reads it
    "create_optimizer.name": _to(),  # the agent's `optimizer` overrides it
    "create_optimizer.learning_rate": _to("Adam.learning_rate", "RMSProp.learning_rate"),
    "create_optimizer.eps": _to("Adam.eps", "RMSProp.eps"),
    "create_optimizer.beta1": _to("Adam.beta1"),
    "create_optimizer.beta2": _to("Adam.beta2", "RMSProp.decay"),
    "create_optimizer.centered": _to("RMSProp.centered"),
    "create_optimizer.anneal_learning_rate": _only(False),
    "create_atari_environment.game_name": _to("Environment.game"),
    "create_atari_environment.sticky_actions": _STICKY,
    "create_atari_environment.use_ppo_preprocessing": _only(False),
    "create_atari_environment.continuous_action_threshold": _only(None),
    "AtariPreprocessing.frame_skip": _only(4),
    "AtariPreprocessing.terminal_on_life_loss": _to("Online.terminal_on_life_loss"),
    "AtariPreprocessing.screen_size": _only(84),
    "create_runner.schedule": _switch(
        "evaluation_steps", _evaluation_steps, ("continuous_train_and_eval", "continuous_train")
    ),
    "Runner.num_iterations": _to("Run.iterations"),
    "Runner.training_steps": _training_steps,
    "Runner.evaluation_steps": _evaluation_steps,
    "Runner.max_steps_per_episode": _to("Environment.max_episode_steps"),
    "Runner.clip_rewards": _to("Agent.clip_rewards"),
    "Runner.create_environment_fn": _only("@create_atari_environment", _ATARI_ONLY),
    "MaxEpisodeEvalRunner.num_eval_episodes": _to("Evaluation.episodes"),
    "MaxEpisodeEvalRunner.max_noops": _to("Environment.noop_frames"),
    "TrainRunner.create_environment_fn": _only("@create_atari_environment", _ATARI_ONLY),
    "Checkpointer.checkpoint_duration": _to("Run.keep_checkpoints"),
    "Checkpointer.keep_every": lambda value, _: {"Run.keep_weights_every": value or 0},
    "get_latest_checkpoint_number.override_number": _only(None),
    **{f"{buffer}.batch_size": _to("Agent.batch_size") for buffer in (*BUFFERS, *_FIXED_BUFFERS)},
    **{f"{buffer}.replay_capacity": _leading_rows for buffer in _FIXED_BUFFERS},
    "OutOfGraphReplayBuffer.replay_capacity": _to("Online.replay_frames"),
    "OutOfGraphPrioritizedReplayBuffer.replay_capacity": _to("Online.replay_frames"),
    "ReplayBuffer.max_capacity": _to("Online.replay_frames"),
    "PrioritizedSamplingDistribution.priority_exponent": _only(1.0),
    **{f"{owner}.{name}": _to() for owner, names in _IGNORED.items() for name in names.split()},
}

# Dopamine's classes of which no setting can be honoured, and what to do instead.
_INSTEAD = {
    "DQNAgent RainbowAgent ImplicitQuantileAgent WrappedReplayBuffer WrappedPrioritizedReplayBuffer": (
        "It is a setting of Dopamine's TensorFlow agents. Use --agent dqn, rainbow or iqn."
    ),
    "PPOAgent SACAgent": "coherl has only value-based agents.",
    "SPRAgent DataEfficientAtariRunner": "coherl lacks SPR. For Atari-100k, use --agent der or drq_eps.",
    "OfflineJaxRainbowAgent": f"Use --agent full_rainbow with {_WITH_CQL}",
    "OfflineClassyCQLAgent": f"Use --agent dqn_adam with 'Agent.head = @HLGauss()', {_WITH_CQL}",
    "RecycledDQNAgent RecycledRainbowAgent": "Use --agent with coherl's own ReDo, as docs/remedies.md shows.",
    "IncoherentImplicitQuantileAgent IncoherentDQNAgent": "Use --alpha. coherl has no orthogonality term.",
    "create_gym_environment ClassicControlDQNNetwork ClassicControlRainbowNetwork": _ATARI_ONLY,
}
FOREIGN = {name: advice for names, advice in _INSTEAD.items() for name in names.split()}

# Those that work, and so may be suggested for a misspelt name.
SELECTORS = frozenset(name.partition(".")[0] for name in RULES)
