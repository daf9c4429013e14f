"""What Dopamine's agents and scripts settle where a gin file is silent. `translation.py` puts it below the file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from coherl.dopamine.table import AGENT_NAME, DQN, FULL, IQN, QR, RAINBOW
from coherl.gin_text import macros
from coherl.gin_text.syntax import Binding, Import, Statement

AUTHORS_PACKAGE = "generalization_representations_rl_aistats22"  # of Le Lan et al.
ATARI_100K_PACKAGE = "dopamine.labs.atari_100k"


def defaults(agent: str, *, is_todays: bool) -> dict[str, Any]:
    """What Dopamine gives `agent` where a file binds nothing, by Dopamine's names."""
    own: dict[str, dict[str, Any]] = {
        DQN: {"loss_type": "mse" if is_todays else "huber"},
        RAINBOW: {"num_atoms": 51, "vmin": None, "vmax": 10.0, "replay_scheme": "prioritized"},
        IQN: {
            "kappa": 1.0, "num_tau_samples": 32, "num_tau_prime_samples": 32, "num_quantile_samples": 32,
            "quantile_embedding_dim": 64,
        },
        QR: {
            "kappa": 1.0, "num_atoms": 200, "replay_scheme": "prioritized", "min_replay_history": 50_000,
            "target_update_period": 10_000, "epsilon_train": 0.1, "epsilon_eval": 0.05,
            "epsilon_decay_period": 1_000_000,
        },
        FULL: {
            "num_atoms": 51, "vmin": None, "vmax": 10.0, "replay_scheme": "prioritized", "noisy": True,
            "dueling": True, "double_dqn": True, "distributional": True, "mse_loss": False,
            "num_updates_per_train_step": 1,
        },
    }  # fmt: skip
    base = {
        "gamma": 0.99, "update_horizon": 1, "min_replay_history": 20_000, "update_period": 4,
        "target_update_period": 8000, "epsilon_fn": "@linearly_decaying_epsilon", "epsilon_train": 0.01,
        "epsilon_eval": 0.001, "epsilon_decay_period": 250_000, "optimizer": "adam",
    }  # fmt: skip
    of_agent = {DQN: base, FULL: own[FULL]} if agent == FULL else {agent: base | own[agent]}
    by_selector: dict[str, dict[str, Any]] = {
        **of_agent,
        "create_optimizer": {"learning_rate": 6.25e-5, "eps": 1.5e-4, "beta1": 0.9, "beta2": 0.999, "centered": False},
        "create_atari_environment": {"sticky_actions": True},
        "create_runner": {"schedule": "continuous_train_and_eval"},
        "Runner": {
            "num_iterations": 200, "training_steps": 250_000, "evaluation_steps": 125_000,
            "max_steps_per_episode": 27_000, "clip_rewards": True,
        },
    }  # fmt: skip
    return {
        f"{selector}.{name}": value
        for selector, values in by_selector.items()
        for name, value in values.items()
    }


def built_in(agent: str) -> dict[str, Any]:
    """What Dopamine fixes in `agent`'s code, by our names."""
    return {
        "Agent.initializer": "glorot" if agent in (DQN, FULL) else "fan_in",
        "Online.prioritized": False,
        "Online.importance_weights": agent != QR,
    }


# What Dopamine's agents have unless they are told otherwise, for the settings that only our later presets bind.
PLAIN = {
    "Agent.bootstrap": None,
    "Agent.dense_layer": None,
    "Agent.output_layer": None,
    "Agent.augmentation": None,
    "Environment.noop_frames": 0,
    "Online.terminal_on_life_loss": False,
    "Online.exact_steps": False,
}


class Script(NamedTuple):
    """Atari-100k's files, the offline ones and those of Le Lan et al. each have their own, in place of `train.py`."""

    defaults: dict[str, Any]  # by Dopamine's names
    built_in: dict[str, Any]  # by ours
    unread: tuple[str, ...] = ()  # Dopamine's names


_DATA = {"Offline.data": macros.REQUIRED}
STOCK = Script({}, {})
ATARI_100K = Script(
    {"MaxEpisodeEvalRunner.num_eval_episodes": 100, "MaxEpisodeEvalRunner.max_noops": 30},
    {"Online.exact_steps": True},
    ("Runner.evaluation_steps", "create_runner.schedule", f"{FULL}.mse_loss", f"{FULL}.network"),
)
OFFLINE = Script({f"{DQN}.update_period": 1, f"{DQN}.loss_type": "mse"}, _DATA)
DR3 = Script({f"{DQN}.update_period": 1, f"{DQN}.loss_type": "huber"}, _DATA, (f"{DQN}.loss_type",))
AUTHORS = Script({}, _DATA | {"Agent.penalty_scale": 0.0625})


def imports(statement: Statement, *packages: str) -> bool:
    """Whether it imports from one of `packages`, by default Dopamine or the authors' code."""
    prefixes = tuple(f"{package}." for package in packages or ("dopamine", AUTHORS_PACKAGE))
    return isinstance(statement, Import) and f"{statement.module}.".startswith(prefixes)


def script_of(given: list[Statement], last: Mapping[str, Binding]) -> Script:
    """`last` has the last binding of each of Dopamine's names."""
    if AGENT_NAME not in last:
        return STOCK
    name, selectors = last[AGENT_NAME].value, {binding.selector for binding in last.values()}
    if name == "jax_dr3":
        return DR3
    if "JaxFixedReplayBuffer" in selectors:
        return OFFLINE
    if "FixedReplayBuffer" in selectors:
        return AUTHORS
    is_100k = name == "full_rainbow" and any(imports(s, ATARI_100K_PACKAGE) for s in given)
    return ATARI_100K if is_100k else STOCK
