import re

import pytest

from coherl import bilinear

from support import ROOT

SMALL = {
    "linear-bandit": {"actions": 30, "dimension": 3, "hypotheses": 60},
    "linear-bellman-complete": {
        "states": 24,
        "actions": 3,
        "dimension": 4,
        "horizon": 3,
        "hypotheses": 30,
    },
    "linear-mixture": {"states": 8, "actions": 3, "dimension": 3, "horizon": 3, "hypotheses": 30},
    "linear-mdp": {"states": 12, "actions": 3, "dimension": 4, "horizon": 3, "hypotheses": 30},
    "block-mdp": {"states": 12, "actions": 2, "dimension": 3, "horizon": 3, "hypotheses": 25},
    "factored-mdp": {"states": 8, "actions": 2, "horizon": 3, "hypotheses": 27},
    "lqr": {"states": 2, "actions": 1, "horizon": 3, "hypotheses": 30},
    "combination-lock": {"actions": 3, "horizon": 3},
}


@pytest.fixture(params=bilinear.MODELS)
def model(request):
    return request.param


@pytest.fixture
def sizes(model):
    return SMALL[model]


@pytest.fixture
def small(model, sizes):
    return bilinear.make(model, 1, **sizes)


@pytest.fixture
def manual_example():
    """Runs the Python block of docs/bilinear.md that holds a word, and returns its variables."""

    def run(word):
        blocks = re.findall(
            r"```python\n(.*?)```", (ROOT / "docs" / "bilinear.md").read_text(), re.DOTALL
        )
        (block,) = [block for block in blocks if word in block]
        variables = {}
        exec(block, variables)
        return variables

    return run
