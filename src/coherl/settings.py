"""The settings of a run, as frozen values. Each class is a gin name. The defaults are the paper's.

`Agent` and `Environment` are defined beside the code that they set up.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from coherl.agents import Agent
from coherl.batch import Spec
from coherl.data.alignment import Answer
from coherl.data.rows import Window
from coherl.data.selection import Rule
from coherl.envs.environment import Environment
from coherl.errors import require
from coherl.support import ranges

_MAX_ENVS = 2**12  # at once


@dataclass(frozen=True)
class Run:
    alpha: float = 0.0
    seed: int = 0
    iterations: int = 200
    keep_checkpoints: int = 2
    keep_weights_every: int = 0  # iterations; 0 keeps none beyond the checkpoints
    # False frees most of a finished online run's disk, but it cannot then go on.
    keep_final_replay: bool = True
    require_gpu: bool | None = None  # None requires one if Slurm or a sweep gave the run one
    init_from: str | None = None  # a run whose newest weights this one starts from
    wandb: str | None = None  # a project of Weights & Biases, to send the metrics to
    allow_missing_shards: bool = False  # an unfinished download or log, in either dataset
    prefer_first_run: bool = False  # of a game's logged runs, even Asterix's bad one

    def __post_init__(self) -> None:
        ranges.shares(self, "alpha")
        ranges.at_least(self, seed=0, iterations=1, keep_checkpoints=1, keep_weights_every=0)
        require(self.init_from != "", "Run.init_from is an empty string. Name a run's folder.")
        require(self.wandb != "", "Run.wandb is an empty string. Name a project.")


@dataclass(frozen=True)
class Offline:
    data: str | None = None  # setting it makes the run offline
    percent: float = 100.0
    selection: Rule = "rows"  # what percent counts
    selection_seed: int = 0  # apart from Run.seed, so that a sweep's seeds share their data
    holdout: float = 0.0  # the share of the episodes that is kept from training
    # Moves RL Unplugged's rewards if they are one row early. None does, as True.
    align_rewards: bool | None = None
    undecided_rewards: Answer | None = None  # where the check cannot tell; None stops
    iteration_updates: int = 62_500
    placement: Literal["auto", "device", "stream"] = "auto"
    device_bytes: int | None = None  # the data's budget; None is 60% of what is free
    dispatch_updates: int | None = None  # None suits it to the backend

    def __post_init__(self) -> None:
        ranges.above(self, percent=0)
        ranges.at_least(self, holdout=0)
        ranges.below(self, holdout=1)
        # A dispatch draws all its batches at once.
        ranges.at_most(self, percent=100, dispatch_updates=2**24)
        require(self.data != "", "Offline.data is an empty string. Name the data's folder.")
        ranges.at_least(
            self, iteration_updates=1, device_bytes=0, dispatch_updates=1, selection_seed=0
        )


@dataclass(frozen=True)
class Rollouts:
    """Learning from the latest steps alone, with no replay and no target network (Gallici et al. 2025, PQN)."""

    steps: int = 32  # in each environment
    epochs: int = 2
    q_lambda: float = 0.65  # 0 gives one-step targets

    def __post_init__(self) -> None:
        ranges.shares(self, "q_lambda")
        ranges.at_least(self, steps=1, epochs=1)
        ranges.at_most(self, steps=1024)  # each is an argument of one compiled call


@dataclass(frozen=True)
class Online:
    iteration_steps: int = 250_000
    num_envs: int = 1  # steps are counted over all of them
    rollouts: Rollouts | None = None  # None learns from a replay
    replay_frames: int = 1_000_000
    compress_replay: bool = True  # on Atari
    prioritized: bool = False
    warmup_steps: int = 20_000
    update_period_steps: int = 4
    epsilon: float = 0.01
    epsilon_decay_steps: int | None = 250_000  # None holds `epsilon` from the first step
    log_experience: bool = False
    updates_per_period: int = 1
    importance_weights: bool = True  # whether the loss corrects for sampling by priority
    terminal_on_life_loss: bool = False  # for the replay only: scores are of whole episodes
    exact_steps: bool = False  # False plays an iteration's last episode to its end

    def __post_init__(self) -> None:
        ranges.shares(self, "epsilon")
        ranges.at_least(self, iteration_steps=1, num_envs=1, replay_frames=1, warmup_steps=0)
        ranges.at_least(self, update_period_steps=1, updates_per_period=1, epsilon_decay_steps=1)
        ranges.at_most(self, replay_frames=ranges.MAX_COUNTER, num_envs=_MAX_ENVS)

    def epsilon_at(self, step: int) -> float:
        """1 through the warm-up, then linear down to `epsilon`.

        >>> [round(Online().epsilon_at(step), 3) for step in (20_000, 145_000, 270_000, 10**6)]
        [1.0, 0.505, 0.01, 0.01]
        """
        if self.epsilon_decay_steps is None:
            return self.epsilon
        steps_left = self.warmup_steps + self.epsilon_decay_steps - step
        share_left = steps_left / self.epsilon_decay_steps
        return self.epsilon + (1 - self.epsilon) * min(max(share_left, 0), 1)


@dataclass(frozen=True)
class Evaluation:
    steps: int = 125_000  # 0 turns evaluation off
    episodes: int | None = None  # if set, play exactly this many, whatever their steps
    epsilon: float = 0.001
    max_envs: int = 16

    def __post_init__(self) -> None:
        ranges.shares(self, "epsilon")
        ranges.at_least(self, steps=0, episodes=1, max_envs=1)


@dataclass(frozen=True)
class Probe:
    states: int = 2**15  # 0 turns the probe off
    cutoff: float | None = None  # None is 1e-5, or above the noise of a layer that rounds
    data: str | None = None  # None takes the run's data, or else `play`
    # 'random' is the same for every run of a game. 'own' is the run's replay after its first iteration.
    play: Literal["random", "own"] = "random"
    percent: float = 100.0  # of Probe.data
    layers: tuple[str, ...] = ()  # to probe beside the features
    measures: tuple[Callable[[Any], Any], ...] = ()  # the user's, each of a `coherl.Run`

    def __post_init__(self) -> None:
        ranges.at_least(self, states=0)
        ranges.above(self, cutoff=0, percent=0)
        ranges.below(self, cutoff=1)
        ranges.at_most(self, percent=100)


@dataclass(frozen=True)
class Settings:
    run: Run = field(default_factory=Run)
    environment: Environment = field(default_factory=Environment)
    agent: Agent = field(default_factory=Agent)
    offline: Offline = field(default_factory=Offline)
    online: Online = field(default_factory=Online)
    evaluation: Evaluation = field(default_factory=Evaluation)
    probe: Probe = field(default_factory=Probe)

    def __post_init__(self) -> None:
        require(
            self.run.alpha == 0 or self.agent.regularizer is not None,
            f"Run.alpha is {self.run.alpha}, but Agent.regularizer is None. Set alpha to 0, or bind a regularizer.",
        )
        evaluation, online = self.evaluation, self.online
        episodes = evaluation.episodes or evaluation.steps // self.environment.max_episode_steps
        # No more environments are made than there are episodes.
        if evaluation.steps and episodes > _MAX_ENVS:
            ranges.at_most(evaluation, max_envs=_MAX_ENVS)
        require(
            self.probe.play != "own" or not (online.num_envs > 1 or online.rollouts),
            "Probe.play = 'own' needs the replay of one environment. Bind it to 'random'.",
        )
        if online.rollouts:
            self._require_nothing_of_a_replay()

    def _require_nothing_of_a_replay(self) -> None:
        require(not self.is_offline, "PQN's rollouts are online only. Choose another --agent.")
        needing = {
            "Agent.n_step": self.agent.n_step > 1,
            "Agent.sequence_steps": self.agent.sequence_steps,
            "Agent.bootstrap": self.agent.bootstrap,
            "Quantile.munchausen": getattr(self.agent.head, "munchausen", None),
            "Online.prioritized": self.online.prioritized,
        }
        for name, is_set in needing.items():
            require(not is_set, f"{name} needs a replay or a target, which Online.rollouts lacks.")

    def require_countable(self) -> None:
        """Only training needs this, so settings of any length can still be evaluated."""
        online = self.online
        updates = online.iteration_steps * online.updates_per_period // online.update_period_steps
        if online.rollouts:
            updates = online.iteration_steps * online.rollouts.epochs
        if self.is_offline:
            per_iteration = self.offline.iteration_updates
        else:
            per_iteration = max(online.iteration_steps, updates)
        fits = self.run.iterations * per_iteration <= ranges.MAX_COUNTER
        require(fits, "A run is limited to 2^31 steps or updates. Lower --iterations or --steps.")

    @property
    def is_offline(self) -> bool:
        return self.offline.data is not None

    @property
    def probes_play(self) -> bool:
        """Whether the probe is on, and has no data to take its states from."""
        return bool(self.probe.states) and not (self.probe.data or self.offline.data)

    def window(self, spec: Spec) -> Window:
        agent = self.agent
        return Window(
            spec.stack,
            agent.n_step,
            agent.gamma,
            bool(agent.clip_rewards),
            self.online.importance_weights,
            sequence_steps=agent.sequence_steps,
        )
