"""Heads that learn which actions the data takes: the baselines of offline RL."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents import heads
from coherl.agents.heads import Apply, TdLoss
from coherl.batch import Batch
from coherl.losses import td
from coherl.support import ranges


@dataclass(frozen=True)
class Cloning:
    """Behaviour cloning. In place of Q-values, it gives the log-probability that the data takes each action."""

    logit_weight: float = 0.01  # of the mean squared logit
    outputs_per_action: ClassVar[int] = 1
    is_offline_only: ClassVar[bool] = True
    predicts_returns: ClassVar[bool] = False

    def __post_init__(self) -> None:
        ranges.at_least(self, logit_weight=0)

    def q_values(self, values: Array) -> Array:
        return jax.nn.log_softmax(values[:, :, 0])

    def td_loss(self, online: Apply, target: Apply, batch: Batch, key: Array) -> TdLoss:
        outputs = online(batch.state, None)
        return _cloning_loss(outputs.values[:, :, 0], batch.action, self.logit_weight), outputs


@dataclass(frozen=True)
class BCQ:
    """Double DQN among the actions that a clone of the data finds likely (Fujimoto et al. 2019, discrete BCQ)."""

    threshold: float = (
        0.3  # on an action's probability, as a share of the likeliest's; 0 allows all
    )
    logit_weight: float = 0.01  # as in `Cloning`
    outputs_per_action: ClassVar[int] = 2  # the Q-value, and the clone's logit
    is_offline_only: ClassVar[bool] = True

    def __post_init__(self) -> None:
        ranges.at_least(self, threshold=0, logit_weight=0)
        ranges.below(self, threshold=1)

    def q_values(self, values: Array) -> Array:
        return values[:, :, 0]

    def allowed(self, values: Array) -> Array:
        logits = values[:, :, 1]
        return logits - logits.max(axis=1, keepdims=True) > jnp.log(self.threshold)

    def td_loss(self, online: Apply, target: Apply, batch: Batch, key: Array) -> Any:
        outputs = online(batch.state, None)
        chosen, _ = heads.best(self, jax.lax.stop_gradient(online(batch.next_state, None).values))
        next_value = heads.of_actions(target(batch.next_state, None).values, chosen)[:, 0]
        predicted = heads.of_actions(outputs.values, batch.action)[:, 0]
        huber = td.scalar(predicted, batch.reward + batch.discount * next_value, huber=True)
        cloning = _cloning_loss(outputs.values[:, :, 1], batch.action, self.logit_weight)
        return huber + cloning, outputs, {"cloning_loss": cloning.mean()}


def _cloning_loss(logits: Array, actions: Array, logit_weight: float) -> Array:
    """[B] from `logits` [B, A].

    >>> round(_cloning_loss(jnp.array([[2.0, 2.0]]), jnp.array([0]), 0.5).item(), 3)  # log 2 + 2
    2.693
    """
    cross_entropy = td.categorical(logits, jax.nn.one_hot(actions, logits.shape[1]))
    return cross_entropy + logit_weight * jnp.square(logits).mean(axis=1)
