"""The input of ``Measure.score``. Intermediate values that measures share are computed once."""

from dataclasses import dataclass
from functools import cached_property

import nibabel as nib
import numpy as np

from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.config.tracers import Tracer
from bids_petvae.measures import schema
from bids_petvae.measures.burden import Burden, DiseaseEstimate
from bids_petvae.measures.calibration import Calibration
from bids_petvae.measures.disease_effect import DiseaseEffectEstimator
from bids_petvae.measures.reconstruction_residual import ResidualSmoother
from bids_petvae.measures.reference_level import divide_by_spared_level
from bids_petvae.measures.regional_z import get_reference_weights
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.networks.trajectory_vae.network import DiseaseDecomposition
from bids_petvae.preprocessing.harmonization import UNIDENTIFIED_SCANNER, Scanner
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.space.coarse_grid import CoarseGrid
from bids_petvae.space.standard import StandardScan, compute_standard_uptake, resample_to_standard
from bids_petvae.space.tissue_uptake import estimate_tissue_uptake
from bids_petvae.space.volume_stacks import cast_volumes
from bids_petvae.stats.disease_mixture import compute_parcel_components


@dataclass(frozen=True, kw_only=True)
class ScoringContext:
    """The components of a trained model that are the same for every scan.

    ``failed_targets`` are the ``targets`` that failed validation. ``is_severity_validated`` is
    that of the ``Manifest``. ``to_template`` maps the model's grid to MNI space.
    """

    tracer: Tracer
    targets: tuple[LatentTarget, ...]
    failed_targets: tuple[LatentTarget, ...]
    is_severity_validated: bool
    classes: tuple[str, ...]
    intensity: IntensityNormalizer
    to_template: np.ndarray
    vae: GuidedVAE
    calibration: Calibration
    burden: Burden | None = None

    @property
    def has_severity_target(self) -> bool:
        """Whether z0 was trained to measure severity."""
        return bool(self.targets) and self.targets[0].severity

    @cached_property
    def residual_smoother(self) -> ResidualSmoother:
        if network := self.vae.trajectory_vae:
            return ResidualSmoother(network.feature_extractor.coarse_grid)
        return ResidualSmoother(CoarseGrid(self.intensity.mask, self.intensity.grid.resolution))

    @cached_property
    def disease_estimator(self) -> DiseaseEffectEstimator:
        """The estimator of disease effects. Only the default network has one."""
        assert self.vae.trajectory_vae
        return DiseaseEffectEstimator(self.vae.trajectory_vae, self.calibration.scanner_bias)

    @cached_property
    def reference_weights(self) -> np.ndarray | None:
        return get_reference_weights(self.intensity, self.to_template)

    @cached_property
    def _fortran_indices(self) -> np.ndarray:
        """The flat index of each brain voxel in a NIfTI file."""
        mask = self.intensity.mask
        return np.ravel_multi_index(np.nonzero(mask), mask.shape, order="F")

    def create_image(self, values: np.ndarray) -> nib.Nifti1Image:
        """Return an image of the (brain voxels,) ``values``, with 0 outside the brain."""
        grid = self.intensity.grid
        volume = np.zeros(grid.shape, np.float32, order="F")
        volume.ravel("F")[self._fortran_indices] = values
        return grid.create_image(volume)

    def find_peak_coordinates(self, volume: np.ndarray) -> tuple[int, int, int]:
        """Return the MNI coordinates in mm of the maximum of ``volume`` within the brain."""
        mask = self.intensity.mask
        voxel = np.argwhere(mask)[volume[mask].argmax()]
        point = nib.affines.apply_affine(self.to_template @ self.intensity.grid.affine, voxel)
        x, y, z = (round(value) for value in point.tolist())
        return x, y, z


class ScanInputs:
    """One preprocessed ``volume`` on the grid of the model in ``context``.

    Parameters
    ----------
    age
        NaN if it is unknown.
    to_template
        The scan's own transform to MNI space, if it differs from the model's.
    latents
        Out-of-fold latents, which replace the network's own in every score.
    participant_label
        The scan's ``sub-<label>``. A study's own participant gets an out-of-fold disease estimate.

    Attributes
    ----------
    normalized, blur
        The normalized volume without the effect of ``scanner``, and its ``ScanResult.blur``.
    outside_fov_mask
        The brain voxels that were not measured.
    encoder_input
        ``normalized``. For the default network it is NaN in ``outside_fov_mask``.
    """

    def __init__(
        self,
        context: ScoringContext,
        volume: np.ndarray,
        age: float = np.nan,
        to_template: np.ndarray | None = None,
        latents: np.ndarray | None = None,
        participant_label: str | None = None,
        scanner: Scanner = UNIDENTIFIED_SCANNER,
    ) -> None:
        self.context = context
        self.scanner = scanner
        self.volume = volume
        self.age = age
        self.to_template = context.to_template if to_template is None else to_template
        self._out_of_fold_latents = latents
        self._participant_label = participant_label
        normalized, self.blur = context.intensity.normalize_and_estimate_blur(volume, scanner)
        self.normalized = cast_volumes(normalized, "float32")
        self.outside_fov_mask = context.intensity.mask & (volume == 0)
        self.encoder_input = self.normalized
        if context.vae.trajectory_vae and self.outside_fov_mask.any():
            self.encoder_input = np.where(self.outside_fov_mask, np.nan, self.normalized)

    @cached_property
    def network_latents(self) -> np.ndarray:
        """The saved network's latents."""
        return self.context.vae.transform(self.encoder_input[None])[0]

    @property
    def latents(self) -> np.ndarray:
        """The out-of-fold latents if they were given, else ``network_latents``."""
        is_replaced = self._out_of_fold_latents is not None
        return np.asarray(self._out_of_fold_latents) if is_replaced else self.network_latents

    @property
    def corrected_latents(self) -> np.ndarray:
        """``latents`` as on the training cohort's scanners."""
        calibration = self.context.calibration
        return calibration.correct_scanner_shift(schema.LATENT_DISTRIBUTION, self.latents)

    @cached_property
    def reconstruction(self) -> np.ndarray:
        return self.context.vae.inverse_transform(self.network_latents[None])[0]

    @cached_property
    def standard(self) -> StandardScan:
        """The linearly normalized uptake on the standard grid."""
        intensity = self.context.intensity
        linear = intensity.linear_normalizer
        normalized = self.normalized if linear is intensity else linear(self.volume, self.scanner)
        uptake = compute_standard_uptake(normalized, linear.grid, self.to_template)
        coverage = resample_to_standard(self.volume != 0, linear.grid, self.to_template)
        return StandardScan(uptake, coverage > 0.5)

    @cached_property
    def tissue(self) -> StandardScan:
        """``standard`` as relative tissue uptake, which is imputed outside the field of view."""
        context = self.context
        uptake = self.standard.uptake
        tissue_uptake = estimate_tissue_uptake(uptake, context.tracer, context.reference_weights)
        return StandardScan(tissue_uptake, self.standard.fov_mask)

    @cached_property
    def regional(self) -> StandardScan:
        """The quantity that the calibration's regional and surface norms describe."""
        calibration = self.context.calibration
        if not calibration.has_tissue_norms:
            return self.standard
        return divide_by_spared_level(self.tissue, calibration.level_norm)

    @cached_property
    def tissue_uptake(self) -> np.ndarray:
        """(standard voxels,) relative tissue uptake, NaN outside the field of view."""
        return np.where(self.tissue.fov_mask, self.tissue.uptake, np.float32(np.nan))

    @cached_property
    def parcel_components(self) -> np.ndarray:
        """The (1, 2, parcels) result of ``compute_parcel_components``."""
        return compute_parcel_components(self.tissue.uptake[None], self.context.tracer.direction)

    @cached_property
    def disease_estimate(self) -> DiseaseEstimate | None:
        """The change due to disease, as a batch of one scan, if the model has a ``Burden``."""
        if self.context.burden is None:
            return None
        return self.context.burden.estimate_disease(
            self.parcel_components, np.array([self.age]), [self._participant_label]
        )

    @cached_property
    def disease(self) -> DiseaseDecomposition | None:
        """The default network's estimate of disease, if its severity target is validated."""
        if not (self.context.is_severity_validated and self.context.vae.trajectory_vae):
            return None
        return self.context.disease_estimator.decompose(self.encoder_input[None])
