"""`coherl bench`. A suite is a module here with `measure(context)`, which yields `Figure`s."""

QUICK_SUITES = ("offline", "online", "evaluation", "startup")
SUITES = (
    *QUICK_SUITES,
    "parallel",
    "rainbows",
    "iteration",
    "choices",
    "penalties",
    "remedies",
    "probe",
    "memory",
    "data",
    "theory",
    "report",
    "sweep",
)
