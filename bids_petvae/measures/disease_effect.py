"""The default network's estimate of the change due to disease, and of the unexplained change."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch

from bids_petvae.networks.trajectory_vae.network import DiseaseDecomposition, TrajectoryVAE
from bids_petvae.privacy.sources import MapNorm
from bids_petvae.space.volume_stacks import Volumes, iterate_chunks
from bids_petvae.stats.normative_model import NormativeModel, fit_winsorized_model

_SMOOTHING_SIGMA_MM = 9.0


class DiseaseEffectEstimator:
    """Runs the encoder of ``network``, after removing the mean ``scanner_bias`` if there is one.

    Relative changes in uptake are defined at the network's control points.
    """

    def __init__(self, network: TrajectoryVAE, scanner_bias: NormativeModel | None = None) -> None:
        self._network = network
        self._extractor = network.feature_extractor
        self._scanner_bias = scanner_bias

    @property
    def left_mask(self) -> np.ndarray:
        """The mask of the control points in the left hemisphere."""
        mask = self._extractor.control_point_mask.numpy()
        return mask[: len(mask) // 2]

    @cached_property
    def _smoothing_matrix(self) -> torch.Tensor:
        positions = self._extractor.positions[: int(self.left_mask.sum())]
        return (-((torch.cdist(positions, positions) / _SMOOTHING_SIGMA_MM) ** 2) / 2).softmax(0)

    @torch.no_grad()
    def decompose(self, volumes: Volumes) -> DiseaseDecomposition:
        """Split the change in uptake of each of ``volumes`` into disease and a residual."""
        bias = torch.tensor(self._scanner_bias.mean) if self._scanner_bias else None
        chunks = [
            self._network.decompose_disease(volumes[rows], bias)
            for rows in iterate_chunks(len(volumes))
        ]
        return DiseaseDecomposition(*map(torch.cat, zip(*chunks, strict=True)))

    def compute_symmetric_residual(self, disease: DiseaseDecomposition) -> np.ndarray:
        """Return the smoothed (scans, left points) residual of ``disease`` common to both sides.

        It is negative in the direction of disease, and 0 where nothing was measured.
        """
        residual = disease.residual - disease.residual.nanmedian(1).values[:, None]
        symmetric = self._extractor.hemispheres.split_symmetric_components(residual.nan_to_num())[
            :, 0
        ]
        return (-self._network.nmf_basis.direction * symmetric @ self._smoothing_matrix).numpy()

    def render_change(self, disease: DiseaseDecomposition) -> np.ndarray:
        """Return the (scans, x, y, z) relative change in uptake of ``disease``."""
        return self._extractor.interpolate_to_full_grid(disease.change).numpy()

    def render_loadings(self, loadings: np.ndarray) -> np.ndarray:
        """Return the symmetric (n, x, y, z) change in uptake for (n, components) ``loadings``."""
        symmetric = torch.tensor(loadings).float().clamp(min=0)
        change = self._network.nmf_basis.reconstruct_uptake_change(
            torch.stack([symmetric, 0 * symmetric], dim=1)
        )
        return self._extractor.interpolate_to_full_grid(change).numpy()

    def render_deficit(self, disease: DiseaseDecomposition, z: np.ndarray) -> np.ndarray:
        """Return a volume that peaks at one scan's deepest unexplained deficit, on its worse side.

        ``z`` is the standardized symmetric residual of ``disease``.
        """
        depth = -torch.tensor(np.array([[z, 0 * z]])).float()
        laterality = self._network.nmf_basis.direction * disease.residual.nan_to_num()
        depth = self._extractor.hemispheres.merge_hemispheres(depth) + laterality
        return self._extractor.interpolate_to_full_grid(depth)[0].numpy()

    def compute_region_weights(self, masks: Iterable[np.ndarray]) -> np.ndarray:
        """Return (regions, left points) weights that average each bilateral region in ``masks``."""
        sums = torch.cat([self._extractor.compute_window_sums(mask[None]) for mask in masks])
        symmetric = self._extractor.hemispheres.split_symmetric_components(sums)[:, 0]
        return (symmetric / symmetric.sum(1, keepdim=True).clamp(min=1e-6)).numpy()


def fit_scanner_bias(
    network: TrajectoryVAE, controls: Volumes
) -> tuple[NormativeModel | None, MapNorm]:
    """Fit how another scanner's ``controls`` differ from those that ``network`` was trained on."""
    disease = DiseaseEffectEstimator(network).decompose(controls)
    changes = (disease.residual + disease.change).numpy()
    source = MapNorm(lambda: changes, network.feature_extractor.control_point_mask.numpy())
    return fit_winsorized_model(source.read_maps), source
