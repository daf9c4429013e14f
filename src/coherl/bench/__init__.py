"""`coherl bench`. A suite is a function that takes a `Context` and yields `Figure`s."""

QUICK_SUITES = ("offline", "online", "evaluation", "startup")
# Each suite's module. A fresh process that is measured imports only its own.
SUITES = {
    "offline": "rates", "online": "rates", "evaluation": "rates", "startup": "commands", "parallel": "rates",
    "rainbows": "rates", "iteration": "iteration", "choices": "costs", "penalties": "costs", "remedies": "costs",
    "methods": "costs",
    "probe": "probe", "memory": "data", "data": "data", "theory": "theory", "report": "commands", "sweep": "commands",
}  # fmt: skip
