"""An agent's parts and settings, and the state that training changes."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import jax
import optax
from jax import Array

from coherl.agents import networks
from coherl.agents.heads import Apply, Head, Quantile
from coherl.agents.layers import Activation, DenseLayer
from coherl.agents.networks import FeatureLayer, Network, OutputLayer
from coherl.agents.optimizers import Adam, Optimizer
from coherl.agents.products import Precision
from coherl.agents.torsos import Torso, default_torso
from coherl.batch import Batch, Spec
from coherl.errors import require
from coherl.losses import penalties
from coherl.support import contracts, ranges

# Flax's variables: the weights under "params", statistics under names such as "batch_stats", and
# the losses' own weights under `LOSS_PARAMS`.
Params = Any
LOSS_PARAMS = "loss_params"

# The parts that shape the network and read its outputs. A trained agent needs no others.
ACTING_PARTS = ("head", "torso", "activation", "dense_layer", "feature_layer", "output_layer")
TRAINING_PARTS = (
    "optimizer", "regularizer", "losses", "alpha_schedule", "bootstrap", "augmentation", "hooks",
)  # fmt: skip


class TrainState(NamedTuple):
    """All that an update changes. A hook is given it, and returns it changed with `_replace`.

    Attributes:
        params: the online network's Flax variables. Its weights are `params["params"]`.
        target_params: the target network's, in the same form.
        optimizer_state: optax's.
        alpha: a scalar. It is here and not in `Agent`, so that every alpha shares one compiled update.
        regularizer_state: None, unless the regularizer remembers earlier minibatches.
        loss_states: the same for each of `Agent.losses`.
        before_hooks: None to a hook. A run keeps here the state that a rare hook, such as a reset, last found. That
            is what it measures if the hook followed an iteration's last update.
    """

    params: Params
    target_params: Params
    optimizer_state: optax.OptState
    alpha: Array
    regularizer_state: penalties.State = None
    loss_states: tuple[penalties.State, ...] = ()
    before_hooks: Any = None


@runtime_checkable
class Hook(Protocol):
    """A change to the state, after every so many updates."""

    @property
    def period_updates(self) -> int: ...

    def __call__(self, state: TrainState, inputs: Any) -> TrainState:
        """`inputs` is a `hooks.HookInputs`."""


@dataclass(frozen=True)
class Agent:
    """Everything that is fixed when the update is compiled. The defaults are IQN's.

    docs/extending.md has what each part takes and returns.
    """

    head: Head = field(default_factory=Quantile)
    torso: Torso | None = None  # None suits it to the observations
    initializer: Literal["glorot", "fan_in", "he", "lecun"] = "fan_in"
    optimizer: Optimizer = field(default_factory=Adam)
    regularizer: penalties.Regularizer | None = field(default_factory=penalties.LogSumExp)
    penalty_scale: float = 1.0
    gamma: float = 0.99
    n_step: int = 3
    clip_rewards: bool | None = None  # to [-1, 1], for learning; None does so on Atari alone
    batch_size: int = 32
    target_period_updates: int | None = 2000  # None leaves the target to a hook
    precision: Precision = "float32"  # of the hidden layers' products
    activation: Activation | None = None  # of every hidden layer; None is a ReLU
    dense_layer: DenseLayer | None = None  # what the feature and output layers are made of
    feature_layer: FeatureLayer | None = None  # None is a dense layer and the activation
    output_layer: OutputLayer | None = None  # None is the head's own, or else a dense layer
    losses: tuple[tuple[penalties.Regularizer, float], ...] = ()  # further ones, with their weights
    alpha_schedule: Callable[[Array], Array] | None = None  # from the update count to a factor
    bootstrap: Callable[[Head, Apply, Apply, Array], Apply] | None = None  # replaces the target
    augmentation: Callable[[Batch, Array], Batch] | None = None
    hooks: tuple[Hook, ...] = ()
    padding: Literal["SAME", "VALID"] = "SAME"  # of NatureTorso's convolutions
    sequence_steps: int = 0  # that follow each state, for the losses' `inputs.sequence`

    def __post_init__(self) -> None:
        ranges.at_least(self, sequence_steps=0)
        ranges.at_most(self, sequence_steps=1024)
        ranges.sizes(self, n_step=1, batch_size=1)
        ranges.at_least(self, target_period_updates=1, penalty_scale=0)
        ranges.at_most(self, target_period_updates=ranges.MAX_COUNTER)
        ranges.shares(self, "gamma")
        # These may be the user's, which check nothing themselves.
        ranges.at_least(self.head, outputs_per_action=1)
        if self.torso is not None:
            ranges.sizes(self.torso, width=1)
        require(
            self.output_layer is None or not hasattr(self.head, "output_layer"),
            f"{contracts.name_of(self.head)} has its own output layer. Bind Agent.output_layer to None.",
        )
        require(
            self.target_period_updates or self.hooks,
            "Agent.target_period_updates is None, and no hook moves the target. Bind one of them.",
        )
        for hook in self.hooks:
            require(
                type(hook.period_updates) is int and 1 <= hook.period_updates < 2**31,
                f"{contracts.name_of(hook)}.period_updates must be an integer from 1 to 2^31 - 1, "
                f"not {hook.period_updates!r}.",
            )

    def network(self, spec: Spec) -> Network:
        return Network(
            self.torso or default_torso(spec),
            spec.num_actions,
            self.head.outputs_per_action,
            getattr(self.head, "cosines", 0),
            self.initializer,
            self.precision,
            self.padding,
            self.activation,
            self.dense_layer,
            self.feature_layer or networks.plain_features,
            self.output_layer or getattr(self.head, "output_layer", networks.plain_outputs),
        )

    @property
    def rare_hook_periods(self) -> list[int]:
        """Of the hooks that do not follow every update, such as resets. The others are part of the update."""
        return [hook.period_updates for hook in self.hooks if hook.period_updates > 1]

    def for_updates(self, *spans: range) -> "Agent":
        """Without the rare hooks that follow none of these updates, so that most calls do not pay for them."""
        hooks = tuple(hook if _is_due(hook, spans) else IDLE for hook in self.hooks)
        return replace(self, hooks=hooks) if hooks else self


@dataclass(frozen=True)
class _Idle:
    """Holds the place of a hook that is not due."""

    period_updates: int = 1

    def __call__(self, state: TrainState, inputs: Any) -> TrainState:
        return state


IDLE = _Idle()


def _is_due(hook: Hook, spans: tuple[range, ...]) -> bool:
    period = hook.period_updates
    return period == 1 or any(span.stop // period > span.start // period for span in spans)


def trainable(params: Params) -> Params:
    """The part of the variables that the optimizer moves."""
    return {name: params[name] for name in ("params", LOSS_PARAMS) if name in params}


def key_for(key: Array, use: str) -> Array:
    """Each use has a stream of its own, so that adding a part shifts no other's random numbers."""
    return jax.random.fold_in(key, zlib.crc32(use.encode()))
