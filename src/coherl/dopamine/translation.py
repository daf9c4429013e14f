"""Rewrites Dopamine's gin statements as ours, each in its place, so that later ones still override earlier ones."""

from collections.abc import Iterator
from typing import Any

from coherl.dopamine import table
from coherl.dopamine.table import DQN, IQN
from coherl.errors import UserError, require, suggest
from coherl.gin_text import macros
from coherl.gin_text.syntax import Binding, Import, Macro, Reference, Statement

AGENT_NAME = "create_agent.agent_name"
_DEFAULTS = "Dopamine's defaults"
_SWEEP = "sweep"  # the prefix of an axis
_NAME_AN_AGENT = (
    f"Bind {AGENT_NAME} to {' or '.join(map(repr, table.AGENT_NAMES))}, or give --agent."
)


class _Theirs(Binding):
    """A binding by one of Dopamine's names, with no module prefix and with its value as the table reads it."""


def translate(preset: list[Statement], given: list[Statement]) -> tuple[list[Statement], list[str]]:
    """Statements that hold only our names, and notices for the user.

    Naming one of Dopamine's agents brings its defaults, which go above `preset` and below all that is `given`.
    Otherwise Dopamine's names are just other names for our settings.
    """
    imports = [
        s for s in given if isinstance(s, Import) and s.module.partition(".")[0] == "dopamine"
    ]
    given = _marked([statement for statement in given if statement not in imports])
    last = {binding.name: binding for binding in given if isinstance(binding, _Theirs)}
    if not last:
        return preset + given, []
    is_named = AGENT_NAME in last
    if is_named:
        agent = _named_agent(last[AGENT_NAME])
    else:
        agent = _our_agent(preset + given, is_their_file=bool(imports))
    unread = {
        name: reason
        for name, binding in last.items()
        if (reason := _why_unread(binding, last, agent))
    }
    given = [
        s
        for s in given
        if not isinstance(s, _Theirs) or (s is last[s.name] and s.name not in unread)
    ]

    # The buffer that is named first tells the year of a file.
    buffer = next(
        (binding.selector for binding in last.values() if binding.selector in table.BUFFERS), None
    )
    by_default = table.defaults(agent, is_todays=buffer == "ReplayBuffer")
    unbound = {name: value for name, value in by_default.items() if name not in last}
    defaults = [
        _Theirs.of(name, value, _DEFAULTS, is_shipped=True) for name, value in unbound.items()
    ]
    bound = _by_parameter([*defaults, *given])
    # Checked first, or a setting that is worked out from them would take the blame.
    for binding in given:
        if isinstance(binding, _Theirs) and binding.parameter in ("update_period", "vmax"):
            _apply(binding, bound)
    if is_named:
        fixed = [
            Binding.of(name, value, _DEFAULTS, is_shipped=True)
            for name, value in table.built_in(agent).items()
        ]
        given = [*fixed, *defaults, *given]
    ours = [
        new for s in preset + given for new in (_apply(s, bound) if isinstance(s, _Theirs) else [s])
    ]
    notices = [
        f"Warning: {name} has no effect, as in Dopamine: {reason}."
        for name, reason in unread.items()
    ]
    return ours, notices + list(_surprises(ours, bound, is_named))


def _marked(statements: list[Statement]) -> list[Statement]:
    """Turns Dopamine's bindings into `_Theirs`, and drops the macros that only they use."""
    users_modules = {
        statement.bound_to for statement in statements if isinstance(statement, Import)
    }
    swept = {s.parameter for s in statements if isinstance(s, Binding) and s.selector == _SWEEP}
    defined = {
        name: value for name, value in macros.definitions(statements).items() if name not in swept
    }
    marked: list[Statement] = []
    used_by_them, used_by_us = set[str](), set[str]()
    for statement in statements:
        if isinstance(statement, Binding) and statement.parameter:
            prefix, _, selector = statement.selector.rpartition(".")
            is_theirs = selector in table.SELECTORS and prefix not in users_modules
            used = used_by_them if is_theirs else used_by_us
            used.update(macros.used_by(statement.value, defined))
            if is_theirs:
                require(
                    prefix.partition(".")[0] != _SWEEP,
                    f"In {statement.where}: an axis takes coherl's name for {statement.name}. See docs/dopamine.md.",
                )
                # A swept macro stays one.
                value = _plain(macros.expand_known(statement.value, defined))
                statement = _Theirs(
                    selector, statement.parameter, value, statement.where, statement.file
                )
        marked.append(statement)
    spent = used_by_them - used_by_us - swept
    return [
        s
        for s in marked
        if not (isinstance(s, Binding) and not s.parameter and s.selector in spent)
    ]


def _plain(value: Any) -> Any:
    """`value` as the table reads it, with text for references."""
    if isinstance(value, Reference):
        name = value.name.rpartition(".")[2]
        return f"@{name}()" if value.called else f"@{name}"
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _named_agent(binding: Binding) -> str:
    _apply(binding, {})  # refuses an agent that we lack
    return table.AGENT_NAMES[binding.value]


def _our_agent(statements: list[Statement], *, is_their_file: bool) -> str:
    """The one of Dopamine's agents that has the head in force."""
    heads = [s.value for s in statements if isinstance(s, Binding) and s.name == "Agent.head"]
    require(
        heads or not is_their_file,
        f"The gin files import Dopamine but name no agent. {_NAME_AN_AGENT}",
    )
    head = heads[-1].name.rpartition(".")[2] if heads and isinstance(heads[-1], Reference) else None
    return next((agent for agent, name in table.HEADS.items() if name == head), IQN)


def _why_unread(binding: Binding, last: dict[str, _Theirs], agent: str) -> str | None:
    """Why Dopamine itself would not read this binding, if it would not. Refuses a name that is not in the table."""
    selector, parameter, where = binding.selector, binding.parameter, binding.where
    if binding.name not in table.RULES:
        near = [name for name in table.RULES if name.startswith(f"{selector}.")]
        guess = suggest(parameter, (name.partition(".")[2] for name in near)).strip()
        hint = table.FOREIGN.get(selector, guess or "docs/dopamine.md lists the names.")
        raise UserError(f"In {where}: cannot honour {binding.name}. {hint}")
    if binding.name == "create_optimizer.name":
        optimizer = last[f"{agent}.optimizer"].value if f"{agent}.optimizer" in last else "adam"
        if AGENT_NAME in last and binding.value == optimizer:
            return None
        return f"{agent}.optimizer overrides it"
    if binding.name == f"{IQN}.replay_scheme" and binding.value == "prioritized":
        return "IQN always samples uniformly"
    if AGENT_NAME not in last:
        is_of_another = selector != agent and (selector != DQN or parameter == "loss_type")
        require(
            not (selector in table.HEADS and is_of_another),
            f"In {where}: {binding.name} is a setting of another agent than this run's. {_NAME_AN_AGENT}",
        )
    elif selector == DQN != agent:
        # An unbound seed is the clock's, so the one on JaxDQNAgent is as good as any.
        if parameter in (*table.BASE, "network") or f"{agent}.{parameter}" in last:
            return f"{agent}.{parameter} overrides it, whether bound or not"
        return f"the agent is {agent}" if parameter == "loss_type" else None
    elif selector in table.HEADS and selector != agent:
        return f"the agent is {agent}"
    elif agent not in table.BUFFERS.get(selector, [agent]):
        return f"{agent} takes its replay's settings from another class, such as ReplayBuffer"
    return None


def _by_parameter(statements: list[Statement]) -> dict[str, Any]:
    """The values that the table's rules may look up. The update period turns steps into updates, by either name."""
    bound = {}
    for statement in statements:
        if isinstance(statement, _Theirs):
            bound[statement.parameter] = statement.value
        elif isinstance(statement, Binding) and statement.name == "Online.update_period_steps":
            bound["update_period"] = _plain(
                macros.expand_known(statement.value, macros.definitions(statements))
            )
    return bound


def _apply(binding: Binding, bound: dict[str, Any]) -> list[Binding]:
    try:
        settings = table.RULES[binding.name](binding.value, bound)
    except UserError as error:
        raise UserError(
            f"In {binding.where}: cannot honour {binding.name} = {_shown(binding.value)}. {error}"
        ) from None
    where = f"{binding.where} ({binding.name})"
    ours = []
    for name, value in settings.items():
        if isinstance(value, table.Part):
            value = Reference(value.name)
        selector, _, parameter = name.partition(".")
        ours.append(
            Binding(
                selector, parameter, value, where, binding.file, binding.is_shipped, binding.name
            )
        )
    return ours


def _shown(value: Any) -> str:
    return f"%{value.name}" if isinstance(value, Macro) else table.shown(value)


def _surprises(ours: list[Statement], bound: dict[str, Any], is_named: bool) -> Iterator[str]:
    """What a user might not expect of the settings that end up in force."""
    final = {statement.name: statement for statement in ours if isinstance(statement, Binding)}

    def comes_from(setting: str, *endings: str) -> bool:
        return setting in final and final[setting].where.endswith(endings)

    if is_named and not final.keys() & {"Run.seed", f"{_SWEEP}.seeds"}:
        yield "Dopamine would seed from the clock, but Run.seed is 0 unless set. Give each repeat its own seed."
    is_skipped = bound["schedule"] == "continuous_train"
    if is_skipped and comes_from("Evaluation.steps", ".schedule)", ".evaluation_steps)"):
        yield "Schedule 'continuous_train' leaves Runner.evaluation_steps unused. To evaluate, add --eval_steps."
    if bound.get("loss_type") == "huber" and comes_from(
        "Scalar.loss", f"{_DEFAULTS} ({DQN}.loss_type)"
    ):
        yield f"{DQN}.loss_type is unbound: using 'huber', as in 2021. Since April 2022 Dopamine's default is 'mse'."
    if bound.get("vmin") == 0 and comes_from("Categorical.v_min", ".vmin)", ".vmax)"):
        yield "Warning: vmin = 0 means -vmax, as in Dopamine. For a support that starts at 0, bind Categorical.v_min."
