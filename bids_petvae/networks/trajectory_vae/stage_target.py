"""A continuous target for z0, for a study that knows who is a patient but not how severe."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bids_petvae.networks.losses import compute_pearson_correlation
from bids_petvae.networks.trajectory_vae.nmf_basis import NMFBasis


@dataclass(frozen=True)
class StageTarget:
    """0 for a control, and for a patient the size of the change in uptake, whatever its pattern.

    A binary target would make z0 a probability of disease, which saturates and favors the
    commonest pattern. Clinical scores contribute to the extent that they agree with the scans.

    Attributes
    ----------
    wiener_filter
        (components, components) weights that remove normal variation from symmetric loadings.
    component_sizes
        (components,) sums of the components' maps.
    clinical_slope, clinical_mean
        A patient's stage changes by this slope times the clinical target's difference from this
        mean.
    mean, std
        Of the training scans' stages, which they standardize.
    """

    wiener_filter: Tensor
    component_sizes: Tensor
    clinical_slope: float = 0.0
    clinical_mean: float = 0.0
    mean: float = 0.0
    std: float = 1.0

    @classmethod
    def fit(cls, basis: NMFBasis, loadings: Tensor, clinical: Tensor, is_control: Tensor) -> Self:
        """Fit to (scans, 2, components) ``loadings`` on ``basis``, and a ``clinical`` target."""
        cholesky_factor = torch.linalg.cholesky(basis.noise_covariance[0])
        whitening = torch.linalg.inv(cholesky_factor)
        whitened = loadings[~is_control, 0] @ whitening.T
        variances, axes = torch.linalg.eigh(whitened.T @ whitened / len(whitened))
        gains = (1 - 1 / variances.clamp(min=1)).clamp(min=0.01)
        wiener_filter = cholesky_factor @ (axes * gains) @ axes.T @ whitening
        target = cls(wiener_filter, basis.components.sum(1))

        is_scored = ~is_control & clinical.isfinite()
        sizes = target.compute_stages(loadings, clinical, is_control)[is_scored]
        scores = clinical[is_scored]
        if scores.std() > 1e-3:
            # This approximates the optimal ratio of weights if the scan is 0.8 correlated with the
            # true stage.
            weight = 2 * compute_pearson_correlation(sizes, scores).clamp(0, 0.7) ** 2
            slope = weight * sizes.std() / scores.std()
            target = replace(
                target, clinical_slope=float(slope), clinical_mean=float(scores.mean())
            )
        stages = target.compute_stages(loadings, clinical, is_control)
        return replace(target, mean=float(stages.mean()), std=max(float(stages.std()), 1e-9))

    def compute_stages(self, loadings: Tensor, clinical: Tensor, is_control: Tensor) -> Tensor:
        """Return the standardized target of each scan. See ``fit`` for the parameters."""
        disease_loadings = (loadings[:, 0] @ self.wiener_filter.T).clamp(min=0)
        adjustment = self.clinical_slope * (clinical - self.clinical_mean).nan_to_num()
        stages = (disease_loadings @ self.component_sizes + adjustment) * ~is_control
        return (stages - self.mean) / self.std
