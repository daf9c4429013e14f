"""Rewrites Dopamine's gin statements as ours, each in its place, so that later ones still override earlier ones."""

from collections.abc import Iterator
from typing import Any, NoReturn

from coherl.dopamine import defaults, table
from coherl.dopamine.table import AGENT_NAME, ATARI_100K_AGENT, DQN, DR3_AGENT, FULL, IQN, RAINBOW
from coherl.errors import UserError, require, suggest
from coherl.gin_text import macros, syntax
from coherl.gin_text.syntax import Binding, Import, Reference, Statement

_DEFAULTS = "Dopamine's defaults"
_SWEEP = "sweep"  # the prefix of an axis
_PAPER_FILE = "iqn_offline.gin"
_NAME_AN_AGENT = f"Bind {AGENT_NAME}, or give --agent."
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
    marked = _marked(list(_without_their_imports(given)))
    last = {binding.name: binding for binding in marked if isinstance(binding, _Theirs)}
    if not last:
        return preset + marked, []
    # First, since what to do instead says more than any other fault of such a file.
    for binding in last.values():
        if binding.selector in table.FOREIGN:
            _refuse(binding, table.FOREIGN[binding.selector])
    is_named, script = AGENT_NAME in last, defaults.script_of(given, last)
    if is_named:
        _apply(last[AGENT_NAME], {})  # refuses an agent that we lack
        agent = table.AGENT_NAMES[last[AGENT_NAME].value]
    else:
        agent = _our_agent(preset + marked, is_their_file=any(map(defaults.imports, given)))
    unread = [name for name in last if name in script.unread or _is_unread(last[name], last, agent)]
    read = {name: binding for name, binding in last.items() if name not in unread}
    marked = [s for s in marked if not isinstance(s, _Theirs) or s is read.get(s.name)]

    # The buffer that is named first tells the year of a file.
    buffers = [binding.selector for binding in last.values() if binding.selector in table.BUFFERS]
    usual = defaults.defaults(agent, is_todays=buffers[:1] == ["ReplayBuffer"]) | script.defaults
    implied = _shipped(_Theirs, {name: value for name, value in usual.items() if name not in read})
    bound = _by_parameter([*implied, *([] if is_named else preset), *marked])
    # Before the defaults, or one that is worked out from a wrong setting would take the blame.
    ours = [new for statement in marked for new in _apply(statement, bound)]
    if is_named:
        of_preset = {s.name for s in preset if isinstance(s, Binding)}
        undone = {name: value for name, value in defaults.PLAIN.items() if name in of_preset}
        fixed = _shipped(Binding, undone | defaults.built_in(agent) | script.built_in)
        ours = [*fixed, *(new for each in implied for new in _apply(each, bound)), *ours]
    final = {s.name: s for s in preset + ours if isinstance(s, Binding)}
    notices = [f"{name} has no effect: Dopamine would not read it either." for name in unread]
    notices += _surprises(final, bound, script, is_named)
    if script is defaults.AUTHORS:
        notices += _against_the_paper(final, agent)
    return preset + ours, notices


def _shipped(kind: type[Binding], values: dict[str, Any]) -> list[Binding]:
    return [kind.of(name, value, _DEFAULTS, is_shipped=True) for name, value in values.items()]


def _without_their_imports(statements: list[Statement]) -> Iterator[Statement]:
    for statement in statements:
        if defaults.imports(statement, defaults.ATARI_100K_PACKAGE):  # its files name no agent
            yield Binding.of(AGENT_NAME, "full_rainbow", statement.where)
        elif not defaults.imports(statement):
            yield statement


def _marked(statements: list[Statement]) -> list[Statement]:
    """Turns Dopamine's bindings into `_Theirs`, and drops the macros that only they use."""
    users_modules = {s.bound_to for s in statements if isinstance(s, Import)}
    swept = {s.parameter for s in statements if isinstance(s, Binding) and s.selector == _SWEEP}
    defined = {n: value for n, value in macros.definitions(statements).items() if n not in swept}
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
    return [s for s in marked if isinstance(s, Import) or s.parameter or s.selector not in spent]


def _plain(value: Any) -> Any:
    """`value` as the table reads it, with text for references."""
    if isinstance(value, Reference):
        name = value.name.rpartition(".")[2]
        return f"@{name}()" if value.called else f"@{name}"
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _our_agent(statements: list[Statement], *, is_their_file: bool) -> str:
    """The one of Dopamine's agents that has the head in force."""
    heads = [s.value for s in statements if isinstance(s, Binding) and s.name == "Agent.head"]
    require(heads or not is_their_file, f"The gin files name no agent. {_NAME_AN_AGENT}")
    head = heads[-1].name.rpartition(".")[2] if heads and isinstance(heads[-1], Reference) else None
    return next((agent for agent, name in table.HEADS.items() if name == head), IQN)


def _is_unread(binding: Binding, last: dict[str, _Theirs], agent: str) -> bool:
    """Whether Dopamine itself would not read this binding. Refuses a name that is not in the table."""
    selector, parameter = binding.selector, binding.parameter
    if binding.name not in table.RULES:
        near = [name.partition(".")[2] for name in table.RULES if name.startswith(f"{selector}.")]
        _refuse(binding, f"docs/dopamine.md lists the names.{suggest(parameter, near)}")
    if binding.name == "create_optimizer.name":  # the agent's own setting overrides it
        own = last.get(f"{DQN if agent == FULL else agent}.optimizer")
        return AGENT_NAME not in last or binding.value != (own.value if own else "adam")
    if binding.name == f"{IQN}.replay_scheme" and binding.value == "prioritized":
        return True
    if AGENT_NAME not in last:
        is_of_another = selector != agent and (selector != DQN or parameter == "loss_type")
        if selector == FULL:  # it has either of these heads
            is_of_another = agent not in (DQN, RAINBOW)
        if selector in table.HEADS and is_of_another:
            _refuse(binding, f"It is a setting of another agent than this run's. {_NAME_AN_AGENT}")
        return False
    if selector == DQN != agent:
        # An unbound seed is the clock's, so the one on JaxDQNAgent is as good as any.
        overridden = ("epsilon_fn", "preprocess_fn") if agent == FULL else table.BASE
        return parameter in (*overridden, "network", "loss_type") or f"{agent}.{parameter}" in last
    if selector == DR3_AGENT:
        return last[AGENT_NAME].value != "jax_dr3"
    owner = FULL if selector == ATARI_100K_AGENT else selector
    return (
        owner != agent if owner in table.HEADS else agent not in table.BUFFERS.get(owner, [agent])
    )


def _refuse(binding: Binding, advice: str) -> NoReturn:
    raise UserError(f"In {binding.where}: cannot honour {binding.name}. {advice}")


def _by_parameter(statements: list[Statement]) -> dict[str, Any]:
    """The values that the table's rules may look up. The clocks turn steps into updates, by either name."""
    bound = {}
    for statement in statements:
        if isinstance(statement, _Theirs):
            bound[statement.parameter] = statement.value
        elif isinstance(statement, Binding) and statement.name in _CLOCKS:
            value = macros.expand_known(statement.value, macros.definitions(statements))
            bound[_CLOCKS[statement.name]] = _plain(value)
    return bound


def _apply(binding: Statement, bound: dict[str, Any]) -> list[Statement]:
    """The statements of ours that it stands for."""
    if not isinstance(binding, _Theirs):
        return [binding]
    try:
        settings = table.RULES[binding.name](binding.value, bound)
    except UserError as error:
        _refuse(binding, f"It is {table.shown(binding.value)}. {error}")
    origin = (f"{binding.where} ({binding.name})", binding.file, binding.is_shipped, binding.name)
    parts = [(*name.partition("."), value) for name, value in settings.items()]
    return [Binding(selector, parameter, value, *origin) for selector, _, parameter, value in parts]


def _surprises(
    final: dict[str, Binding], bound: dict[str, Any], script: defaults.Script, is_named: bool
) -> Iterator[str]:
    """What a user might not expect of the settings that end up in force."""

    def is_translated(setting: str) -> bool:
        return setting in final and final[setting].dopamine_name is not None

    if is_named and not final.keys() & {"Run.seed", f"{_SWEEP}.seeds"}:
        yield "Run.seed is 0 unless set, and never the clock's as in Dopamine. Give each repeat its own seed."
    if bound["schedule"] == "continuous_train" and is_translated("Evaluation.steps"):
        yield "Schedule 'continuous_train' leaves Runner.evaluation_steps unused. To evaluate, add --eval_steps."
    is_unbound = is_translated("Scalar.loss") and final["Scalar.loss"].is_shipped
    if is_unbound and bound.get("loss_type") == "huber" and script is not defaults.DR3:
        yield f"{DQN}.loss_type is unbound: using 'huber', as in 2021. Since April 2022 Dopamine's default is 'mse'."
    if bound.get("noisy") and is_translated("Online.epsilon_decay_steps"):
        yield "With noisy layers, epsilon is epsilon_train from the first step, as in 2021. Today's Dopamine uses 0."
    if bound.get("vmin") == 0 and is_translated("Categorical.v_min"):
        yield "vmin = 0 means -vmax, as in Dopamine. For a support that starts at 0, bind Categorical.v_min."
    if is_translated("Offline.percent") and (percent := final["Offline.percent"].value) != 100:
        yield f"That replay_capacity keeps the first {percent:g}% of each shard. --percent overrides it."


def _against_the_paper(final: dict[str, Binding], agent: str) -> Iterator[str]:
    if "Run.alpha" not in final:
        yield "The authors' file binds no penalty, so add --alpha. Their default is 0.5, with an orthogonality term."
    values = {"Run.alpha": 0} | {name: binding.value for name, binding in final.items()}
    differences = [
        f"{s.name} is {syntax.to_text(values[s.name])}, not {syntax.to_text(s.value)}"
        for s in syntax.read_file(syntax.SHIPPED / _PAPER_FILE)
        if isinstance(s, Binding) and s.value not in (values.get(s.name, s.value), macros.REQUIRED)
    ]
    if agent == IQN and differences:
        yield f"This run differs from {_PAPER_FILE}, which has the paper's experiment: {'; '.join(differences)}."
