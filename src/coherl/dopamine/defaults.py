"""What each of Dopamine's agents does where a gin file is silent. `translation.py` puts it below the file."""

from typing import Any

from coherl.dopamine.table import DQN, FULL, IQN, QR, RAINBOW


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
