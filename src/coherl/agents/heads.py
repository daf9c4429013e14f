"""What a network's outputs mean, and the TD loss that trains them. The agents differ mostly here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
TdLoss = tuple[Array, Outputs]  # [B] losses, and the online network's outputs for the states

_TD_LOSS = Contract(
    "The head's td_loss", "online, target, batch, key", "the losses [batch] and online(batch.state)"
)
_Q_VALUES = Contract("The head's q_values", "values", "[batch, actions]")


@runtime_checkable
class Head(Protocol):
    """A head may also have an `output_layer`, and one that samples levels has `taus` and `cosines`.

    With a method `allowed(values)`, which gives [B, A] booleans, the agent chooses among those actions alone.
    """

    @property
    def outputs_per_action(self) -> int: ...

    def q_values(self, values: Array) -> Array:
        """[B, A] from the network's outputs [B, A, N]."""

    def td_loss(self, online: Apply, target: Apply, batch: Batch, key: Array) -> TdLoss:
        """The losses also set priorities."""


@dataclass(frozen=True)
class Scalar:
    """One value per action (Mnih et al. 2015, DQN)."""

    loss: Literal["huber", "mse", "half_mse"] = "huber"
    outputs_per_action: ClassVar[int] = 1

    def q_values(self, values: Array) -> Array:
        return values[:, :, 0]

    def td_loss(self, online: Apply, target: Apply, batch: Batch, key: Array) -> TdLoss:
        outputs = online(batch.state, None)
        next_value = self.q_values(target(batch.next_state, None).values).max(axis=1)
        predicted = of_actions(outputs.values, batch.action)[:, 0]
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

    def td_loss(self, online: Apply, target: Apply, batch: Batch, key: Array) -> TdLoss:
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

    def targets(self, batch: Batch, q: Array, next_q: Array, next_quantiles: Array) -> Array:
        """[B, M] from the target network's Q-values [B, A] and quantiles [B, A, M]."""
        taken = jnp.take_along_axis(self._scaled_log_policy(q), batch.action[:, None], axis=1)[:, 0]
        bonus = self.bonus_scale * jnp.clip(taken, self.min_log_policy, 0)
        log_policy = self._scaled_log_policy(next_q)[:, :, None]
        policy = jnp.exp(log_policy / self.temperature)
        soft_value = (policy * (next_quantiles - log_policy)).sum(axis=1)
        return (batch.reward + bonus)[:, None] + batch.discount[:, None] * soft_value

    def _scaled_log_policy(self, q: Array) -> Array:
        logits = (q - q.max(axis=1, keepdims=True)) / self.temperature
        return self.temperature * jax.nn.log_softmax(logits)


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

    def td_loss(self, online: Apply, target: Apply, batch: Batch, key: Array) -> TdLoss:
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
            targets = self.munchausen.targets(batch, q_values, next_q_values, next_quantiles)
        predicted = of_actions(outputs.values, batch.action)
        return td.quantile_huber(predicted, taus, targets, kappa=self.kappa), outputs


@dataclass(frozen=True)
class FixedQuantile:
    """Return quantiles at the midpoints of equal bins (Dabney et al. 2018, QR-DQN)."""

    atoms: int = 200
    kappa: float = 1.0

    def __post_init__(self) -> None:
        ranges.sizes(self, atoms=1)
        ranges.above(self, kappa=0)

    @property
    def outputs_per_action(self) -> int:
        return self.atoms

    def q_values(self, values: Array) -> Array:
        return values.mean(axis=2)

    def td_loss(self, online: Apply, target: Apply, batch: Batch, key: Array) -> TdLoss:
        outputs = online(batch.state, None)
        next_quantiles = target(batch.next_state, None).values
        best = of_actions(next_quantiles, self.q_values(next_quantiles).argmax(axis=1))
        targets = batch.reward[:, None] + batch.discount[:, None] * best
        levels = (jnp.arange(self.atoms) + 0.5) / self.atoms
        predicted = of_actions(outputs.values, batch.action)
        # IQN divides its loss by kappa, and QR-DQN does not.
        return self.kappa * td.quantile_huber(predicted, levels, targets, kappa=self.kappa), outputs


@dataclass(frozen=True)
class HLGauss:
    """DQN's target, blurred by a Gaussian into a histogram and learned by cross-entropy (Farebrother et al. 2024)."""

    bins: int = 51
    v_min: float = -10.0  # the first bin's lower edge
    v_max: float = 10.0
    sigma_bins: float = 0.75  # the Gaussian's standard deviation, in widths of a bin

    def __post_init__(self) -> None:
        ranges.sizes(self, bins=2)
        ranges.above(self, sigma_bins=0)
        require(self.v_min < self.v_max, "HLGauss.v_min must be below HLGauss.v_max.")

    @property
    def outputs_per_action(self) -> int:
        return self.bins

    def q_values(self, values: Array) -> Array:
        edges = jnp.linspace(self.v_min, self.v_max, self.bins + 1)
        return (jax.nn.softmax(values) * (edges[:-1] + edges[1:]) / 2).sum(axis=2)

    def histogram(self, targets: Array) -> Array:
        """[B, bins] probabilities for `targets` [B]. One beyond the support counts as its nearer end."""
        place = self.bins * jnp.clip((targets - self.v_min) / (self.v_max - self.v_min), 0, 1)
        scores = (jnp.arange(self.bins + 1) - place[:, None]) / self.sigma_bins
        masses = jnp.maximum(jnp.diff(jax.scipy.special.ndtr(scores)), 0)  # against rounding
        return masses / masses.sum(axis=1, keepdims=True)

    def td_loss(self, online: Apply, target: Apply, batch: Batch, key: Array) -> TdLoss:
        outputs = online(batch.state, None)
        next_value = self.q_values(target(batch.next_state, None).values).max(axis=1)
        targets = self.histogram(batch.reward + batch.discount * next_value)
        return td.categorical(of_actions(outputs.values, batch.action), targets), outputs


@dataclass(frozen=True)
class DoubleQ:
    """The online network chooses the next action, and the target network gives its value (van Hasselt et al. 2016)."""

    def __call__(self, head: Head, online: Apply, target: Apply, key: Array) -> Apply:
        require(
            getattr(head, "munchausen", None) is None,
            "Munchausen targets choose no next action, so DoubleQ does not go with them. "
            "Bind Agent.bootstrap or Quantile.munchausen to None.",
        )

        def bootstrap(states: Array, levels: Array | None = None) -> Outputs:
            actions, _ = best(head, jax.lax.stop_gradient(online(states, taus(head, key)).values))
            outputs = target(states, levels)
            # Every action gets the outputs of that one, so the head's own choice does not matter.
            chosen = of_actions(outputs.values, actions)[:, None]
            return replace(outputs, values=jnp.broadcast_to(chosen, outputs.values.shape))

        return bootstrap


def taus(head: Head, key: Array | None) -> Array | None:
    return head.taus(key) if hasattr(head, "taus") else None


def best(head: Head, values: Array) -> tuple[Array, Array]:
    """The greedy actions [B], and their Q-values [B]."""
    scores = head.q_values(values)
    if hasattr(head, "allowed"):
        scores = jnp.where(head.allowed(values), scores, -jnp.inf)
    return scores.argmax(axis=1), scores.max(axis=1)


def td_loss(
    head: Head, online: Apply, target: Apply, batch: Batch, key: Array
) -> tuple[Array, Outputs, Scalars]:
    """The head's own, checked."""
    result, scalars = _TD_LOSS.call(head.td_loss, online, target, batch, key)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Outputs)):
        _TD_LOSS.refuse(head, "did not return the network's outputs after its losses")
    return _TD_LOSS.checked(head, result[0], batch.action.shape), result[1], scalars


def q_values(head: Head, values: Array) -> Array:
    """The head's own, checked."""
    return _Q_VALUES.array(head.q_values, values, shape=values.shape[:2])[0]


def of_actions(values: Array, actions: Array) -> Array:
    """[B, N] from `values` [B, A, N]. A mask, since the gradient of a gather is a slow scatter."""
    chosen = jnp.arange(values.shape[1]) == actions[:, None]
    return jnp.where(chosen[:, :, None], values, 0).sum(axis=1)
