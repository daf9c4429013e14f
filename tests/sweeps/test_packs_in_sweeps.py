import pytest

from coherl.sweeps import local


def test_only_seeds_and_alphas_share_a_pack_and_packs_are_even(sweep, monkeypatch):
    packs = []
    monkeypatch.setattr(
        local, "run", lambda due, _: packs.extend([s.job.path.name for s in pack] for pack in due)
    )
    grid = "sweep.seeds = [0, 1, 2]", "sweep.alphas = [0, 0.1]", "sweep.Agent.n_step = [1, 2]"
    sweep(*grid, "sweep.pack = 5", status=1)
    assert [(len(pack), len({"n_step" in name for name in pack})) for pack in packs] == [(3, 1)] * 4
    assert sorted(name for pack in packs for name in pack) == sorted(sweep.names(*grid))
    packs.clear()
    sweep(*grid, "sweep.pack = 5", flags=["--pack", 6], status=1)
    assert list(map(len, packs)) == [6, 6]


@pytest.mark.parametrize("value", ["0", "[2]", "True", "'2'"])
def test_the_size_must_be_a_whole_number(sweep, value):
    assert "sweep.pack must be a whole number" in sweep(f"sweep.pack = {value}", status=2).err
