"""What a network's outputs mean, and the TD loss that trains them. The five agents differ mostly here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array

from coherl.agents.networks import Outputs
from coherl.batch import Batch
from coherl.errors import require
from coherl.losses import td
from coherl.support import ranges
from coherl.support.contracts import Contract, Scalars

# A network with its parameters: (states, taus) -> outputs.
Apply = Callable[[Array, Array | None], Outputs]

_TD_LOSS = Contract(
    "The head's td_loss", "online, target, batch, key", "the losses [batch] and online(batch.state)"
)
_Q_VALUES = Contract("The head's q_values", "values", "[batch, actions]")


@runtime_checkable
class Head(Protocol):
    """A head may also have an `output_layer`, and one that samples levels has `taus` and `cosines`."""

    @property
    def outputs_per_action(self) -> int: ...

    def q_values(self, values: Array) -> Array:
        """[B, A] from the network's outputs [B, A, N]."""

    def td_loss(
        self, online: Apply, target: Apply, batch: Batch, key: Array
    ) -> tuple[Array, Outputs]:
        """[B] losses, and the online network's outputs for the batch's states."""


@dataclass(frozen=True)
class Scalar:
    """One value per action (Mnih et al. 2015, DQN)."""

    loss: Literal["huber", "mse", "half_mse"] = "huber"
    outputs_per_action: ClassVar[int] = 1

    def q_values(self, values: Array) -> Array:
        return values[:, :, 0]

    def td_loss(
        self, online: Apply, target: Apply, batch: Batch, key: Array
    ) -> tuple[Array, Outputs]:
        outputs = online(batch.state, None)
        next_value = self.q_values(target(batch.next_state, None).values).max(axis=1)
        predicted = of_actions(outputs.values, batch.action)[:, 0]
        targets = batch.reward + batch.discount * next_value
        targets = batch.reward + batch.discount * next_value
        losses = td.scalar(predicted, targets, huber=self.loss == "huber")
        return losses / 2 if self.loss == "half_mse" else losses, outputs


@dataclass(frozen=True)
class Categorical:
    """A distribution on fixed atoms per action (Bellemare et al. 2017, C51)."""

    atoms: int = 51
    v_min: float = -10.0
    v_max: float = 10.0

    def __post_init__(self) -> None:
        ranges.sizes(self, atoms=2)
        require(self.v_min < self.v_max, "Categorical.v_min must be below Categorical.v_max.")

    @property
    def outputs_per_action(self) -> int:
        return self.atoms

    @property
    def support(self) -> Array:
        return jnp.linspace(self.v_min, self.v_max, self.atoms)

    def q_values(self, values: Array) -> Array:
        return (jax.nn.softmax(values) * self.support).sum(axis=2)

    def td_loss(
        self, online: Apply, target: Apply, batch: Batch, key: Array
    ) -> tuple[Array, Outputs]:
        outputs = online(batch.state, None)
        next_logits = target(batch.next_state, None).values
        best = of_actions(next_logits, self.q_values(next_logits).argmax(axis=1))
        atoms = batch.reward[:, None] + batch.discount[:, None] * self.support
        targets = td.project(atoms, jax.nn.softmax(best), self.support)
        return td.categorical(of_actions(outputs.values, batch.action), targets), outputs


@dataclass(frozen=True)
class Munchausen:
    """Turns IQN into M-IQN (Vieillard et al. 2020), whose names for these are tau, alpha and l_0."""

    temperature: float = 0.03
    bonus_scale: float = 0.9
    min_log_policy: float = -1.0

    def __post_init__(self) -> None:
        ranges.above(self, temperature=0)
        ranges.at_most(self, min_log_policy=0)


@dataclass(frozen=True)
class Quantile:
    """Return quantiles at sampled levels (Dabney et al. 2018, IQN). A batch shares each draw, as in 2021."""

    online_samples: int = 64  # N
    target_samples: int = 64  # N'
    policy_samples: int = 32  # K, averaged into Q-values
    cosines: int = 64
    kappa: float = 1.0
    munchausen: Munchausen | None = None
    outputs_per_action: ClassVar[int] = 1

    def __post_init__(self) -> None:
        ranges.sizes(self, online_samples=1, target_samples=1, policy_samples=1, cosines=1)
        ranges.above(self, kappa=0)

    def taus(self, key: Array | None) -> Array:
        """[K] random levels to act on; without a key, the fixed midpoints that the probe uses."""
        if key is None:
            return (jnp.arange(self.policy_samples) + 0.5) / self.policy_samples
        return jax.random.uniform(key, (self.policy_samples,))

    def q_values(self, values: Array) -> Array:
        return values.mean(axis=2)

    def td_loss(
        self, online: Apply, target: Apply, batch: Batch, key: Array
    ) -> tuple[Array, Outputs]:
        n, k = self.online_samples, self.policy_samples
        taus, target_taus = jnp.split(jax.random.uniform(key, (n + k + self.target_samples,)), [n])
        outputs = online(batch.state, taus)
        # One pass through the target torso serves both the choice of action and its value.
        for_policy, next_quantiles = jnp.split(
            target(batch.next_state, target_taus).values, [k], axis=2
        )
        next_q_values = self.q_values(for_policy)
        if self.munchausen is None:
            best = of_actions(next_quantiles, next_q_values.argmax(axis=1))
            targets = batch.reward[:, None] + batch.discount[:, None] * best
        else:
            q_values = self.q_values(target(batch.state, target_taus[:k]).values)
            targets = td.munchausen_targets(
                q_values, batch.action, batch.reward, batch.discount, next_q_values, next_quantiles,
                **vars(self.munchausen),
            )  # fmt: skip
        predicted = of_actions(outputs.values, batch.action)
        return td.quantile_huber(predicted, taus, targets, kappa=self.kappa), outputs


def taus(head: Head, key: Array | None) -> Array | None:
    return head.taus(key) if hasattr(head, "taus") else None


def td_loss(
    head: Head, online: Apply, target: Apply, batch: Batch, key: Array
) -> tuple[Array, Outputs, Scalars]:
    """The head's own, checked."""
    result, scalars = _TD_LOSS.call(head.td_loss, online, target, batch, key)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Outputs)):
        _TD_LOSS.refuse(head, "did not return the network's outputs after its losses")
    _TD_LOSS.require_shape(head, result[0], batch.action.shape)
    return *result, scalars


def q_values(head: Head, values: Array) -> Array:
    """The head's own, checked."""
    return _Q_VALUES.array(head.q_values, values, shape=values.shape[:2])[0]


def of_actions(values: Array, actions: Array) -> Array:
    """[B, N] from `values` [B, A, N]. A mask, since the gradient of a gather is a slow scatter."""
    chosen = jnp.arange(values.shape[1]) == actions[:, None]
    return jnp.where(chosen[:, :, None], values, 0).sum(axis=1)
