"""Rewrites Dopamine's gin statements as ours, each in its place, so that later ones still override earlier ones."""

from collections.abc import Iterator
from typing import Any, NoReturn

from coherl.dopamine import labs, table
from coherl.dopamine.defaults import PLAIN, built_in, defaults
from coherl.dopamine.table import AGENT_NAME, ATARI_100K_AGENT, DQN, DR3_AGENT, FULL, IQN, RAINBOW
from coherl.errors import UserError, require, suggest
from coherl.gin_text import macros
from coherl.gin_text.syntax import Binding, Import, Macro, Reference, Statement

_DEFAULTS = "Dopamine's defaults"
_SWEEP = "sweep"  # the prefix of an axis
_NAME_AN_AGENT = (
    f"Bind {AGENT_NAME} to {' or '.join(map(repr, table.AGENT_NAMES))}, or give --agent."
)

# Other settings are worked out from these.
_SOURCES = ("update_period", "vmax", "num_updates_per_train_step")
_CLOCKS = {
    "Online.update_period_steps": "update_period",
    "Online.updates_per_period": "num_updates_per_train_step",
}


class _Theirs(Binding):
    """A binding by one of Dopamine's names, with no module prefix and with its value as the table reads it."""


def translate(preset: list[Statement], given: list[Statement]) -> tuple[list[Statement], list[str]]:
    """Statements that hold only our names, and notices for the user.

    Naming one of Dopamine's agents brings its defaults, which go above `preset` and below all that is `given`.
    Otherwise Dopamine's names are just other names for our settings.
    """
    imports = [s for s in given if isinstance(s, Import) and labs.is_theirs(s)]
    given = _marked(list(_without(imports, given)))
    last = {binding.name: binding for binding in given if isinstance(binding, _Theirs)}
    if not last:
        return preset + given, []
    # First, since what to do instead says more than any other fault of such a file.
    for binding in last.values():
        if binding.selector in table.FOREIGN:
            _refuse(binding, table.FOREIGN[binding.selector])
    is_named, lab = AGENT_NAME in last, labs.find(imports, last)
    if is_named:
        agent = _named_agent(last[AGENT_NAME])
    else:
        agent = _our_agent(preset + given, is_their_file=bool(imports))
    unread = {
        name: reason
        for name, binding in last.items()
        if (reason := lab.unread.get(name) or _why_unread(binding, last, agent))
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
    by_default = defaults(agent, is_todays=buffer == "ReplayBuffer") | lab.defaults
    unbound = {
        name: value for name, value in by_default.items() if name not in last or name in unread
    }
    implied = [
        _Theirs.of(name, value, _DEFAULTS, is_shipped=True) for name, value in unbound.items()
    ]
    bound = _by_parameter([*implied, *([] if is_named else preset), *given])
    # Checked first, or a setting that is worked out from them would take the blame.
    for statement in given:
        if isinstance(statement, _Theirs) and statement.parameter in _SOURCES:
            _apply(statement, bound)
    if is_named:
        of_preset = {s.name for s in preset if isinstance(s, Binding)}
        undone = {name: value for name, value in PLAIN.items() if name in of_preset}
        fixed = [
            Binding.of(name, value, _DEFAULTS, is_shipped=True)
            for name, value in (undone | built_in(agent) | lab.built_in).items()
        ]
        given = [*fixed, *implied, *given]
    ours = [
        new for s in preset + given for new in (_apply(s, bound) if isinstance(s, _Theirs) else [s])
    ]
    notices = [
        f"{name} has no effect, as in Dopamine: {reason}." for name, reason in unread.items()
    ]
    final = {statement.name: statement for statement in ours if isinstance(statement, Binding)}
    notices += _surprises(final, bound, lab, is_named)
    return ours, [*notices, *labs.notices(lab, agent, final)]


def _without(imports: list[Import], statements: list[Statement]) -> Iterator[Statement]:
    for statement in statements:
        if not (isinstance(statement, Import) and statement in imports):
            yield statement
        elif labs.names_atari_100k(statement):
            yield Binding.of(AGENT_NAME, "full_rainbow", statement.where)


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
            is_known = selector in table.SELECTORS or selector in table.FOREIGN
            is_theirs = is_known and prefix not in users_modules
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
    selector, parameter = binding.selector, binding.parameter
    # The class on which this agent's shared settings are bound.
    base = DQN if agent == FULL else agent
    owner = FULL if selector == ATARI_100K_AGENT else selector
    if binding.name not in table.RULES:
        near = [name for name in table.RULES if name.startswith(f"{selector}.")]
        guess = suggest(parameter, (name.partition(".")[2] for name in near)).strip()
        if selector == FULL and parameter in table.BASE:
            guess = f"Bind {DQN}.{parameter}."
        _refuse(binding, guess or "docs/dopamine.md lists the names.")
    if binding.name == "create_optimizer.name":
        optimizer = last[f"{base}.optimizer"].value if f"{base}.optimizer" in last else "adam"
        if AGENT_NAME in last and binding.value == optimizer:
            return None
        return f"{base}.optimizer overrides it"
    if binding.name == f"{IQN}.replay_scheme" and binding.value == "prioritized":
        return "IQN always samples uniformly"
    if AGENT_NAME not in last:
        is_of_another = selector != agent and (selector != DQN or parameter == "loss_type")
        if selector == FULL:  # it has either of these heads
            is_of_another = agent not in (DQN, RAINBOW)
        require(
            not (selector in table.HEADS and is_of_another),
            f"In {binding.where}: {binding.name} is a setting of another agent than this run's. {_NAME_AN_AGENT}",
        )
    elif selector == DQN != agent:
        # An unbound seed is the clock's, so the one on JaxDQNAgent is as good as any.
        overridden = ("epsilon_fn", "preprocess_fn") if agent == FULL else table.BASE
        if parameter in (*overridden, "network") or f"{agent}.{parameter}" in last:
            return f"{agent}.{parameter} overrides it, whether bound or not"
        return f"the agent is {agent}" if parameter == "loss_type" else None
    elif owner in table.HEADS and owner != agent:
        return f"the agent is {agent}"
    elif selector == DR3_AGENT and last[AGENT_NAME].value != "jax_dr3":
        return f"{AGENT_NAME} is not 'jax_dr3'"
    elif agent not in table.BUFFERS.get(selector, [agent]):
        return f"{agent} takes its replay's settings from another class, such as ReplayBuffer"
    return None


def _refuse(binding: Binding, advice: str) -> NoReturn:
    raise UserError(f"In {binding.where}: cannot honour {binding.name}. {advice}")


def _by_parameter(statements: list[Statement]) -> dict[str, Any]:
    """The values that the table's rules may look up. The clocks turn steps into updates, by either name."""
    bound = {}
    for statement in statements:
        if isinstance(statement, _Theirs):
            bound[statement.parameter] = statement.value
        elif isinstance(statement, Binding) and statement.name in _CLOCKS:
            bound[_CLOCKS[statement.name]] = _plain(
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
        value = _with_references(value)
        selector, _, parameter = name.partition(".")
        ours.append(
            Binding(
                selector, parameter, value, where, binding.file, binding.is_shipped, binding.name
            )
        )
    return ours


def _with_references(value: Any) -> Any:
    if isinstance(value, table.Part):
        return Reference(value.name)
    return tuple(map(_with_references, value)) if isinstance(value, tuple) else value


def _shown(value: Any) -> str:
    return f"%{value.name}" if isinstance(value, Macro) else table.shown(value)


def _surprises(
    final: dict[str, Binding], bound: dict[str, Any], lab: labs.Lab, is_named: bool
) -> Iterator[str]:
    """What a user might not expect of the settings that end up in force."""

    def comes_from(setting: str, *endings: str) -> bool:
        return setting in final and final[setting].where.endswith(endings)

    if is_named and not final.keys() & {"Run.seed", f"{_SWEEP}.seeds"}:
        source = "--run_number" if lab is labs.ATARI_100K else "the clock"
        yield f"Dopamine would seed from {source}, but Run.seed is 0 unless set. Give each repeat its own seed."
    is_skipped = bound["schedule"] == "continuous_train"
    if is_skipped and comes_from("Evaluation.steps", ".schedule)", ".evaluation_steps)"):
        yield "Schedule 'continuous_train' leaves Runner.evaluation_steps unused. To evaluate, add --eval_steps."
    is_unbound = comes_from("Scalar.loss", f"{_DEFAULTS} ({DQN}.loss_type)")
    if is_unbound and bound.get("loss_type") == "huber" and lab is not labs.DR3:
        yield f"{DQN}.loss_type is unbound: using 'huber', as in 2021. Since April 2022 Dopamine's default is 'mse'."
    if bound.get("noisy") and comes_from(
        "Online.epsilon_decay_steps", ".epsilon_decay_period)", ".noisy)", ".epsilon_fn)"
    ):
        yield "With noisy layers, epsilon is epsilon_train from the first step, as in 2021. Today's Dopamine uses 0."
    if bound.get("vmin") == 0 and comes_from("Categorical.v_min", ".vmin)", ".vmax)"):
        yield "vmin = 0 means -vmax, as in Dopamine. For a support that starts at 0, bind Categorical.v_min."
