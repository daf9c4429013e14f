"""The files that Dopamine's `train.py` does not run: Atari-100k's, the offline ones, and those of Le Lan et al.

Each kind has a script of its own, which settles much that its files leave unsaid.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from coherl.dopamine import table
from coherl.dopamine.table import ATARI_100K_AGENT, DQN, DR3_AGENT, FULL, IQN
from coherl.gin_text import macros, syntax
from coherl.gin_text.syntax import Binding, Import

_AUTHORS_PACKAGE = "generalization_representations_rl_aistats22"
_ATARI_100K_PACKAGE = "dopamine.labs.atari_100k"
_PAPER_FILE = "iqn_offline.gin"


@dataclass(frozen=True, eq=False)
class Lab:
    defaults: dict[str, Any] = field(default_factory=dict)  # by Dopamine's names
    built_in: dict[str, Any] = field(default_factory=dict)  # by ours
    unread: dict[str, str] = field(default_factory=dict)  # Dopamine's names, and why


STOCK = Lab()
ATARI_100K = Lab(
    {"MaxEpisodeEvalRunner.num_eval_episodes": 100, "MaxEpisodeEvalRunner.max_noops": 30},
    {"Online.exact_steps": True},
    {
        "Runner.evaluation_steps": "MaxEpisodeEvalRunner.num_eval_episodes sets an evaluation's length",
        "create_runner.schedule": "Atari-100k has a runner of its own",
        **{
            f"{FULL}.{name}": f"{ATARI_100K_AGENT}.{name} overrides it, whether bound or not"
            for name in ("mse_loss", "network")
        },
    },
)
OFFLINE = Lab(
    {f"{DQN}.update_period": 1, f"{DQN}.loss_type": "mse"},
    {"Offline.data": macros.REQUIRED},
)
DR3 = Lab(
    {f"{DQN}.update_period": 1, f"{DQN}.loss_type": "huber"},
    {"Offline.data": macros.REQUIRED},
    {f"{DQN}.loss_type": f"{DR3_AGENT} always uses the Huber loss"},
)
AUTHORS = Lab({}, {"Offline.data": macros.REQUIRED, "Agent.penalty_scale": 0.0625})


def is_theirs(statement: Import) -> bool:
    return statement.module.partition(".")[0] == "dopamine" or is_authors(statement)


def is_authors(statement: Import) -> bool:
    return statement.module.partition(".")[0] == _AUTHORS_PACKAGE


def names_atari_100k(statement: Import) -> bool:
    """Its files have no `agent_name`, so this import stands for one."""
    return statement.module.startswith(_ATARI_100K_PACKAGE)


def find(imports: list[Import], last: Mapping[str, Binding]) -> Lab:
    """The kind of file that has these imports of theirs, and these bindings by Dopamine's names."""
    if table.AGENT_NAME not in last:
        return STOCK
    selectors = {binding.selector for binding in last.values()}
    if last[table.AGENT_NAME].value == "jax_dr3":
        return DR3
    if "JaxFixedReplayBuffer" in selectors:
        return OFFLINE
    if "FixedReplayBuffer" in selectors:
        return AUTHORS
    if last[table.AGENT_NAME].value == "full_rainbow" and any(map(names_atari_100k, imports)):
        return ATARI_100K
    return STOCK


def notices(lab: Lab, agent: str, final: Mapping[str, Binding]) -> Iterator[str]:
    """`final` has the last binding of each of our settings."""
    percent = final.get("Offline.percent")
    if percent and percent.dopamine_name and percent.value != 100:
        yield (
            f"{percent.dopamine_name} keeps the first {percent.value:g}% of each shard, taking a shard to have "
            f"{table.SHARD_ROWS:,} rows as in DQN-Replay. --percent overrides that."
        )
    if lab is not AUTHORS:
        return
    if "Run.alpha" not in final:
        yield (
            "The file of Le Lan et al. binds no penalty, so there is none without --alpha. Their IQN would "
            "default to 0.5, with an orthogonality term that coherl lacks."
        )
    if agent == IQN and (differences := list(_differences_from_the_paper(final))):
        yield f"This run differs from {_PAPER_FILE}, which has the paper's experiment: {'; '.join(differences)}."


def _differences_from_the_paper(final: Mapping[str, Binding]) -> Iterator[str]:
    values = {"Run.alpha": 0} | {name: binding.value for name, binding in final.items()}
    for paper in syntax.read_file(syntax.SHIPPED / _PAPER_FILE):
        assert isinstance(paper, Binding)
        value = values.get(paper.name, paper.value)
        if paper.value not in (value, macros.REQUIRED):
            yield f"{paper.name} is {syntax.to_text(value)}, not {syntax.to_text(paper.value)}"
