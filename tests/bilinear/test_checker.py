from dataclasses import replace

import numpy as np
import pytest

from coherl import bilinear
from coherl.errors import UserError


def test_each_model_is_bilinear(small, model):
    check = bilinear.check(small, count=16)
    assert check.passed
    assert max(check.regret_violation, check.reuse_violation) < 1e-12
    assert 0 < check.discrepancy_rank <= small.dimension
    if model == "linear-mixture":  # which is why it needs a discrepancy of its own
        assert check.bellman_rank > small.dimension
    elif model != "factored-mdp":
        assert check.bellman_rank == check.discrepancy_rank


def test_a_wrong_form_fails(small):
    form = replace(small.form, phi=lambda f: 1.001 * small.form.phi(f))
    assert not bilinear.check(replace(small, form=form), count=6).passed


def test_without_a_form_the_least_dimension_is_found():
    problem = replace(
        bilinear.make("linear-mdp", states=12, dimension=4, horizon=2, hypotheses=15), form=None
    )
    assert bilinear.check(problem).passed
    assert not bilinear.check(replace(problem, dimension=3)).passed


def test_the_mixture_fails_with_the_bellman_error_as_its_discrepancy():
    problem = bilinear.make("linear-mixture", states=8, dimension=3, hypotheses=15)
    plain = bilinear.TabularClass(problem.hypotheses.tables, problem.world.initial)
    assert not bilinear.check(replace(problem, hypotheses=plain, form=None)).passed


def test_a_discrepancy_that_sees_nothing_fails_on_regret_alone():
    problem = bilinear.make("linear-mdp", states=12, hypotheses=15)
    problem.hypotheses.discrepancy = lambda f, hypotheses, batch: np.zeros(len(hypotheses))
    check = bilinear.check(replace(problem, form=None))
    assert check.reuse_violation == 0
    assert check.regret_violation > 0.1
    assert not check.passed


def test_the_manuals_tree_is_not_bilinear(manual_example):
    tree = manual_example("leaves")["tree"]
    check = bilinear.check(tree)
    assert not check.passed
    assert check.bellman_rank == 15  # each wrong leaf says nothing of the others
    assert bilinear.check(replace(tree, dimension=15)).passed


@pytest.mark.parametrize(
    ("change", "count", "message"),
    [
        ({"truth": None}, 40, "true hypothesis"),
        ({"form": None}, 7, "at least 8"),
        ({"dimension": 2}, 9, "must each"),
    ],
)
def test_a_check_that_would_mean_nothing_is_refused(change, count, message):
    with pytest.raises(UserError, match=message):
        bilinear.check(
            replace(bilinear.make("linear-bandit", hypotheses=50), **change), count=count
        )
