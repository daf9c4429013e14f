import pytest

from coherl import replay
from coherl.sweeps import grid, local
from coherl.sweeps.cells import Cells
from coherl.sweeps.costs import needs


def test_only_seeds_and_alphas_share_a_pack_and_packs_are_even(sweep, monkeypatch):
    packs = []
    monkeypatch.setattr(
        local, "run", lambda due, _: packs.extend([s.job.path.name for s in pack] for pack in due)
    )
    axes = "sweep.seeds = [0, 1, 2]", "sweep.alphas = [0, 0.1]", "sweep.Agent.n_step = [1, 2]"
    sweep(*axes, "sweep.pack = 5", status=1)
    assert [(len(pack), len({"n_step" in name for name in pack})) for pack in packs] == [(3, 1)] * 4
    assert sorted(name for pack in packs for name in pack) == sorted(sweep.names(*axes))
    packs.clear()
    sweep(*axes, "sweep.pack = 5", flags=["--pack", 6], status=1)
    assert list(map(len, packs)) == [6, 6]


@pytest.mark.parametrize("value", ["0", "[2]", "True", "'2'"])
def test_the_size_must_be_a_whole_number(sweep, value):
    assert "sweep.pack must be a whole number" in sweep(f"sweep.pack = {value}", status=2).err


def test_a_pack_needs_memory_for_one_copy_of_the_selected_data(coherl, breakout, tmp_path):
    def needed_bytes(data, percent):
        values = {"Offline.data": str(data), "Offline.percent": percent}
        return needs(Cells(grid.read(values=values)), 5).gpu_host_bytes

    half = needed_bytes(breakout, 100) - needed_bytes(breakout, 50)
    assert half == pytest.approx(replay.load(breakout).nbytes / 2, rel=0.1)
    coherl("data", "convert", breakout, tmp_path / "half", "--percent", 50)
    assert needed_bytes(tmp_path / "half", 50) == needed_bytes(tmp_path / "half", 100)
