"""Scoring a policy on many episodes at once."""

from collections import deque
from typing import NamedTuple

import numpy as np

from coherl.data import rows
from coherl.data.steps import discounted_returns
from coherl.play import acting
from coherl.settings import Environment, Evaluation, Settings
from coherl.support import progress


class Episodes(NamedTuple):
    returns: list[float]  # unclipped, in the order that the episodes ended
    lengths: list[int]
    capped: list[bool]  # whether the limit on steps ended it
    # [length, 4] for each episode: each step's reward, flags, predicted value, and whether it cost a life.
    steps: list[np.ndarray]


def overestimation(played: Episodes, settings: Settings) -> float | None:
    """The mean of a greedy action's predicted value, less the return that followed as the agent counts it."""
    agent = settings.agent
    if not getattr(agent.head, "predicts_returns", True):
        return None
    reward, flags, predicted, lost_life = np.concatenate(played.steps).T
    reward, flags = np.clip(reward, -1, 1) if agent.clip_rewards else reward, flags.astype(np.uint8)
    if settings.online.terminal_on_life_loss and not settings.is_offline:
        flags[lost_life > 0] = rows.TERMINAL
    excess = predicted - discounted_returns(reward, flags, np.arange(len(flags)), agent.gamma)
    is_known = np.isfinite(excess)
    return float(excess[is_known].mean()) if is_known.any() else None


def evaluate(
    greedy: acting.Greedy,
    environment: Environment,
    evaluation: Evaluation,
    rng: np.random.Generator,
) -> Episodes:
    """Starts episodes until the budget is met, and plays every started one to its end or to the step cap.

    Whether an episode counts is settled before it starts, so short ones are not favoured.
    """
    unit = "steps" if evaluation.episodes is None else "episodes"
    with progress.track("Evaluating", evaluation.episodes or evaluation.steps, unit) as advance:
        return episodes(greedy, environment, evaluation, rng, advance)


def episodes(
    greedy: acting.Greedy,
    environment: Environment,
    evaluation: Evaluation,
    rng: np.random.Generator,
    advance: progress.Advance,
) -> Episodes:
    budget = evaluation.episodes or evaluation.steps
    # Each environment may run a whole cap past a budget of steps; this holds the total to five budgets or so.
    num_envs = evaluation.episodes or max(4 * evaluation.steps // environment.max_episode_steps, 1)
    num_envs = min(num_envs, evaluation.max_envs)
    played, steps, started = Episodes([], [], [], []), 0, num_envs
    with acting.players(environment, [rng] * num_envs) as players:
        in_play: dict[acting.Player, list[tuple[float, ...]]] = {player: [] for player in players}
        # Two teams take turns, so that one's emulators run while the network decides for the other.
        teams = deque([players[::2], players[1::2]] if players[0].has_thread else [players])
        for team in teams:
            acting.act(team, greedy, evaluation.epsilon, rng)
        while teams:
            team = []
            for player in teams.popleft():
                step = player.receive()
                episode = in_play[player]
                episode.append(
                    (step.reward, step.flags, player.predicted_value, player.has_lost_life)
                )
                steps += 1
                advance(1 if evaluation.episodes is None else step.ended)
                if step.ended:
                    played.returns.append(sum(reward for reward, *_ in episode))
                    played.lengths.append(len(episode))
                    played.steps.append(np.array(episode))
                    played.capped.append(step.is_capped)
                    if (steps if evaluation.episodes is None else started) >= budget:
                        continue
                    in_play[player], started = [], started + 1
                team.append(player)
            if team:
                acting.act(team, greedy, evaluation.epsilon, rng)
                teams.append(team)
    return played
