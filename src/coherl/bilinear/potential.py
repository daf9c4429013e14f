"""The elliptical potential and the information gain, from the probe's ridge leverage."""

from dataclasses import dataclass

import numpy as np

from coherl import dimension

RIDGE = 0.01  # lambda, as a share of the first embedding's largest squared norm


@dataclass(frozen=True)
class Coverage:
    """Sigma_h = lambda I + the sum of Phi_h Phi_h' over the iterations so far, for each step h."""

    strength: float  # lambda
    spectra: tuple[dimension.Spectrum, ...]  # of the rows Phi_h

    @staticmethod
    def before(first: np.ndarray) -> "Coverage":
        """No rows yet. The first embedding [H, d] only sets the scale of lambda."""
        strength = RIDGE * float(np.square(first).sum(axis=1).max()) or RIDGE
        return Coverage(
            strength, tuple(dimension.spectrum([np.zeros((1, len(row)))]) for row in first)
        )

    def potential(self, phi: np.ndarray) -> np.ndarray:
        """[H] values of Phi_h' Sigma_h^-1 Phi_h: how new the embedding [H, d] is."""
        steps = zip(self.spectra, phi, strict=True)
        return np.concatenate(
            [seen.ridge_leverages(row[None], self.strength) for seen, row in steps]
        )

    def updated(self, phi: np.ndarray) -> "Coverage":
        # The rows values x vectors have the same Gram matrix as all the earlier rows.
        steps = zip(self.spectra, phi, strict=True)
        spectra = (
            dimension.spectrum([(seen.vectors * seen.values).T, row[None]]) for seen, row in steps
        )
        return Coverage(self.strength, tuple(spectra))

    def information_gain(self) -> float:
        """The sum over steps of log det(Sigma_h / lambda)."""
        return float(sum(np.log1p(seen.values**2 / self.strength).sum() for seen in self.spectra))
