"""The largest whole numbers that a run can take. Beyond them a counter overflows, or compiling never ends."""

from coherl import agents
from coherl.errors import UserError, require
from coherl.settings import Settings

_MAX_COUNTER = 2**31 - 1  # counters and row numbers are int32 on the device
_MAX_SIZE = 2**20  # of one axis of an array in the update
_MAX_DISPATCH_UPDATES = 2**24  # a dispatch draws all its batches at once
_MAX_ENVS = 2**12  # each Atari emulator has a thread


def check(settings: Settings) -> None:
    """The torso must be chosen. Only the settings that the run uses are held to a limit."""
    agent, evaluation = settings.agent, settings.evaluation
    _at_most(_MAX_COUNTER, agent, "target_period_updates")
    _at_most(_MAX_SIZE, agent, "batch_size", "n_step")
    _at_most(_MAX_SIZE, agent.torso, "width")
    if isinstance(agent.torso, agents.MlpTorso):
        require(
            all(1 <= units <= _MAX_SIZE for units in agent.torso.hidden),
            f"Each layer in MlpTorso.hidden must have 1 to {_MAX_SIZE:,} units, not {agent.torso.hidden}.",
        )
    if isinstance(agent.head, agents.Categorical | agents.FixedQuantile):
        _at_most(_MAX_SIZE, agent.head, "atoms")
    if isinstance(agent.head, agents.HLGauss):
        _at_most(_MAX_SIZE, agent.head, "bins")
    if isinstance(agent.head, agents.Quantile):
        _at_most(
            _MAX_SIZE, agent.head, "online_samples", "target_samples", "policy_samples", "cosines"
        )
    episodes = evaluation.episodes or evaluation.steps // settings.environment.max_episode_steps
    # No more environments are made than there are episodes.
    if evaluation.steps and episodes > _MAX_ENVS:
        _at_most(_MAX_ENVS, evaluation, "max_envs")

    if settings.is_offline:
        _at_most(_MAX_DISPATCH_UPDATES, settings.offline, "dispatch_updates")
        per_iteration = settings.offline.iteration_updates
    else:
        _at_most(_MAX_COUNTER, settings.online, "replay_frames")
        online = settings.online
        updates = online.iteration_steps * online.updates_per_period // online.update_period_steps
        per_iteration = max(online.iteration_steps, updates)
    require(
        settings.run.iterations * per_iteration <= _MAX_COUNTER,
        "A run is limited to 2^31 steps or updates. Lower --iterations or --steps.",
    )


def _at_most(limit: int, part: object, *names: str) -> None:
    for name in names:
        value = getattr(part, name)
        if value is not None and value > limit:
            raise UserError(
                f"{type(part).__name__}.{name} must be at most {limit:,}, not {value:,}."
            )
