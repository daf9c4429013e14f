import numpy as np
import pytest

from coherl import bilinear, dimension


@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize("rank", [0, 2, 5])
def test_ridge_leverage_of_new_rows_equals_the_inverse(rows, rank):
    rng = np.random.default_rng(0)
    seen, new = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, 5)), rng.normal(size=(4, 5))
    expected = np.diag(new @ np.linalg.inv(seen.T @ seen + 0.3 * np.eye(5)) @ new.T)
    assert dimension.spectrum([seen]).ridge_leverages(new, 0.3) == pytest.approx(expected)


def test_a_run_tracks_the_potential_and_the_gain(small):
    history = bilinear.run(small, iterations=8, batch_size=2000).history
    phis = [small.form.phi(record.hypothesis) for record in history]
    strength = 0.01 * np.square(phis[0]).sum(axis=1).max()
    sigma = strength * np.eye(small.dimension)
    for record, phi in zip(history, phis, strict=True):
        potential = (phi[:, None] @ np.linalg.inv(sigma) @ phi[..., None]).ravel()
        sigma = sigma + phi[..., None] * phi[:, None]
        assert record.potential == pytest.approx(potential.max())
        assert record.information_gain == pytest.approx(
            np.linalg.slogdet(sigma / strength)[1].sum()
        )
