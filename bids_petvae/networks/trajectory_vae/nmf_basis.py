"""Non-negative spatial components of the disease effect, and each scan's loadings on them."""

import numpy as np
import torch
from torch import Tensor, nn

from bids_petvae.networks.base import SampleMetadata
from bids_petvae.networks.trajectory_vae.regional_features import RegionalFeatureExtractor
from bids_petvae.stats.cross_validation import assign_group_folds

COMPONENT_COUNT = 14
_FOLD_COUNT = 5
_SMOOTHING_SIGMA_MM = 8.0
_PATIENTS_PER_COMPONENT = 5
# With this many controls, their sample covariance and the prior have equal weight.
_PRIOR_PARTICIPANT_COUNT = 450
_PRIOR_ROW_COUNT = 5
_OUTLIER_Z = 3.5
_NMF_ITERATION_COUNT = 80


class NMFBasis(nn.Module):
    """Non-negative components on one hemisphere's control points, mirrored to the other.

    A scan's loadings have shape (2, components): the mean relative disease effect of the two
    hemispheres, and half of the left's minus the right's. They are estimated by generalized least
    squares under the controls' covariance, which downweights normal variation. A small cohort has
    fewer components, and the remaining rows are 0.

    Attributes
    ----------
    direction
        The sign of the disease effect on uptake. A positive loading is a change of this sign.
    control_mean
        (points,) mean uptake change of the controls.
    components
        (components, left points) maps, each with a maximum of 1.
    filters
        (2, components + 1, left points) least-squares weights. The last estimates a global offset.
    noise_covariance
        (2, components, components) covariance of the controls' loadings.
    residual_std
        (points,) standard deviation of the residuals of all training scans.
    control_deviations, control_count
        The (scans, 2, left points) deviations of the controls, and their participant count. They
        are set by ``fit``, and are not stored.
    """

    direction: Tensor
    control_mean: Tensor
    components: Tensor
    filters: Tensor
    noise_covariance: Tensor
    residual_std: Tensor

    def __init__(self, extractor: RegionalFeatureExtractor) -> None:
        super().__init__()
        point_count = len(extractor.positions)
        self._hemispheres = extractor.hemispheres
        self._left_positions = extractor.positions[: point_count // 2]
        self.control_deviations = torch.empty(0, 2, point_count // 2)
        self.control_count = 0
        self.register_buffer("direction", -torch.ones(()))
        self.register_buffer("control_mean", torch.zeros(point_count))
        self.register_buffer("components", torch.zeros(COMPONENT_COUNT, point_count // 2))
        self.register_buffer("filters", torch.zeros(2, COMPONENT_COUNT + 1, point_count // 2))
        self.register_buffer("noise_covariance", torch.eye(COMPONENT_COUNT).repeat(2, 1, 1))
        self.register_buffer("residual_std", torch.ones(point_count))

    def fit(
        self, uptake_changes: Tensor, is_control: np.ndarray, metadata: SampleMetadata
    ) -> Tensor:
        """Fit to (scans, points) ``uptake_changes``, and return their loadings.

        The loadings of the ``is_control`` scans are cross-fitted by participant.
        """
        participant_ids = metadata.participant_ids
        control_count = len(set(participant_ids[is_control]))
        patient_count = len(set(participant_ids[~is_control]))
        component_count = int(np.clip(patient_count // _PATIENTS_PER_COMPONENT, 1, COMPONENT_COUNT))
        distances = torch.cdist(self._left_positions, self._left_positions)
        prior = compute_prior_correlation(distances)
        self.direction = torch.tensor(float(metadata.direction))
        self.control_mean = uptake_changes[is_control].mean(0)
        deviations = self._split_deviations(uptake_changes)
        self.components[:component_count] = _fit_components(
            -metadata.direction * deviations, is_control, distances, component_count
        )
        self.control_deviations = deviations[is_control]
        self.control_count = control_count
        self.refit_filters()
        for _ in range(2):
            inliers = self.remove_outliers(uptake_changes)
            self.residual_std = _compute_shrunk_rms(inliers - self._compute_fitted_values(inliers))
        deviations = self._split_deviations(self.remove_outliers(uptake_changes))
        loadings = self._cross_fit_loadings(deviations, is_control, participant_ids, prior)
        self.noise_covariance = _compute_shrunk_covariance(
            loadings[is_control], control_count, component_count
        )
        return loadings

    def refit_filters(self) -> None:
        """Fit ``filters`` to the current ``components``, under the covariance of the controls."""
        distances = torch.cdist(self._left_positions, self._left_positions)
        prior = compute_prior_correlation(distances)
        self.filters = self._fit_filters(self.control_deviations, self.control_count, prior)

    def compute_loadings(self, uptake_changes: Tensor) -> Tensor:
        """Return the (scans, 2, components) loadings of (scans, points) ``uptake_changes``."""
        coefficients = _apply_filters(self._split_deviations(uptake_changes), self.filters)
        return coefficients[..., :COMPONENT_COUNT]

    def reconstruct_uptake_change(self, loadings: Tensor) -> Tensor:
        """Return the (scans, points) uptake changes of ``loadings``. A decrease is negative."""
        return self._hemispheres.merge_hemispheres(self.direction * loadings @ self.components)

    def remove_outliers(self, uptake_changes: Tensor) -> Tensor:
        """Shrink the ``uptake_changes`` that no component explains, such as those of an infarct."""
        inliers = uptake_changes
        for _ in range(4):
            fitted = self._compute_fitted_values(inliers)
            residuals = uptake_changes - fitted
            inliers = fitted + residuals / (1 + (residuals / (_OUTLIER_Z * self.residual_std)) ** 6)
        return inliers

    def _split_deviations(self, uptake_changes: Tensor) -> Tensor:
        """Return the symmetric components of ``uptake_changes`` minus the control mean."""
        return self._hemispheres.split_symmetric_components(uptake_changes - self.control_mean)

    def _compute_fitted_values(self, uptake_changes: Tensor) -> Tensor:
        coefficients = _apply_filters(self._split_deviations(uptake_changes), self.filters)
        disease_effect = self.reconstruct_uptake_change(coefficients[..., :COMPONENT_COUNT])
        return self.control_mean + disease_effect + coefficients[:, 0, COMPONENT_COUNT:]

    def _fit_filters(self, deviations: Tensor, control_count: int, prior: Tensor) -> Tensor:
        """Return the generalized least-squares weights under the covariance of ``deviations``.

        The sample covariance is shrunk towards the ``prior`` correlation, given ``control_count``.
        """
        sample_weight = control_count / (control_count + _PRIOR_PARTICIPANT_COUNT)
        filters = []
        # Only the symmetric component has a global offset.
        for rows, offset in zip(deviations.unbind(1), (1.0, 0.0), strict=True):
            offset_regressor = torch.full_like(self.components[:1], offset)
            basis = torch.cat([self.direction * self.components, offset_regressor]).double()
            point_std = _compute_shrunk_rms(rows)
            covariance = rows.T @ rows * (sample_weight / len(rows))
            covariance += (1 - sample_weight) * prior * point_std * point_std[:, None]
            cholesky_factor = torch.linalg.cholesky(covariance.double())
            weighted = torch.cholesky_solve(basis.T, cholesky_factor).T
            filters.append(torch.linalg.pinv(weighted @ basis.T, rtol=1e-7) @ weighted)
        return torch.stack(filters).float()

    def _cross_fit_loadings(
        self, deviations: Tensor, is_control: np.ndarray, participant_ids: np.ndarray, prior: Tensor
    ) -> Tensor:
        """Return the loadings of ``deviations``, each control's from filters fitted without it."""
        loadings = _apply_filters(deviations, self.filters)[..., :COMPONENT_COUNT]
        folds = np.full(len(participant_ids), -1)
        folds[is_control] = assign_group_folds(participant_ids[is_control], _FOLD_COUNT)
        for fold in range(_FOLD_COUNT):
            is_held_out = folds == fold
            is_train = is_control & ~is_held_out
            if is_train.any():
                control_count = len(set(participant_ids[is_train]))
                filters = self._fit_filters(deviations[is_train], control_count, prior)
                coefficients = _apply_filters(deviations[is_held_out], filters)
                loadings[is_held_out] = coefficients[..., :COMPONENT_COUNT]
        return loadings


def compute_prior_correlation(distances_mm: Tensor) -> Tensor:
    """Return the prior correlation of normal variation at points ``distances_mm`` apart."""
    short_range = _compute_gaussian_kernel(distances_mm, 14)
    long_range = _compute_gaussian_kernel(distances_mm, 35)
    return 0.25 * torch.eye(len(distances_mm)) + 0.45 * short_range + 0.3 * long_range


def _compute_gaussian_kernel(distances_mm: Tensor, sigma_mm: float) -> Tensor:
    return (-((distances_mm / sigma_mm) ** 2) / 2).exp()


def _apply_filters(deviations: Tensor, filters: Tensor) -> Tensor:
    return torch.einsum("nhp,hkp->nhk", deviations, filters)


def _compute_shrunk_rms(rows: Tensor) -> Tensor:
    """Return the root mean square of each column of ``rows``, shrunk towards the pooled value."""
    square_sums = rows.square().sum(0)
    prior_sum = _PRIOR_ROW_COUNT * square_sums.mean() / len(rows)
    return ((square_sums + prior_sum) / (len(rows) + _PRIOR_ROW_COUNT)).sqrt().clamp(min=1e-6)


def _compute_shrunk_covariance(
    loadings: Tensor, control_count: int, component_count: int
) -> Tensor:
    """Return the covariance of ``loadings``, shrunk towards a multiple of the identity."""
    covariance = torch.einsum("nhk,nhj->hkj", loadings, loadings) / len(loadings)
    mean_variance = loadings[..., :component_count].square().mean((0, 2)).clamp(min=1e-12)
    sample_weight = control_count / (control_count + component_count)
    prior = (1 - sample_weight) * mean_variance[:, None, None] * torch.eye(COMPONENT_COUNT)
    return sample_weight * covariance + prior


def _fit_components(
    deviations: Tensor, is_control: np.ndarray, distances_mm: Tensor, component_count: int
) -> Tensor:
    """Return (``component_count``, left points) factors of the patients' negative ``deviations``.

    Each hemisphere of a patient is one sample.
    """
    kernel = _compute_gaussian_kernel(distances_mm, _SMOOTHING_SIGMA_MM)
    global_offset = deviations[:, 0].median(1).values[:, None]
    left = deviations.sum(1) - global_offset
    right = deviations[:, 0] - deviations[:, 1] - global_offset
    hemispheres = torch.stack([left, right], dim=1) @ (kernel / kernel.sum(0))
    control_std = _compute_shrunk_rms(hemispheres[is_control].flatten(0, 1))
    patients = hemispheres if is_control.all() else hemispheres[~is_control]
    deficits = (-patients.flatten(0, 1) / control_std - 0.5).clamp(0, 6)
    components = torch.from_numpy(_fit_nmf(deficits.numpy(), component_count)) * control_std
    return components / components.amax(1, keepdim=True)


def _fit_nmf(samples: np.ndarray, component_count: int) -> np.ndarray:
    """Return the non-negative components of ``samples``, by hierarchical alternating least squares.

    scikit-learn's ``NMF`` has the same algorithm, and agreed to 1e-6 from the same start. It
    was no faster, and importing it was measured to cost each training process 0.9 s and 59 MB.
    """
    loadings = torch.rand(component_count, samples.shape[0]).numpy()
    components = torch.rand(component_count, samples.shape[1]).numpy()
    components *= 4 * samples.mean() / component_count
    for _ in range(_NMF_ITERATION_COUNT):
        _update_factor(components, loadings, samples)
        _update_factor(loadings, components, samples.T)
    return components


def _update_factor(factor: np.ndarray, fixed_factor: np.ndarray, data: np.ndarray) -> None:
    """Update each row of ``factor`` in place, so that ``fixed_factor.T @ factor`` fits ``data``."""
    gram = fixed_factor @ fixed_factor.T
    cross_products = fixed_factor @ data
    for row in range(len(factor)):
        step = (cross_products[row] - gram[row] @ factor) / (gram[row, row] + 1e-9)
        factor[row] = np.maximum(factor[row] + step, 1e-9)
