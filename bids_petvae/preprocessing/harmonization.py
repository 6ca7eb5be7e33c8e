"""Remove the scanner effects that remain after resolution matching."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
from scipy import linalg, special

from bids_petvae.io import storage
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.preprocessing.scanner_basis import PRIOR_STDS, STRUCTURAL_TERM_COUNT, ScannerBasis

_SIDECAR_FIELDS = (
    "Manufacturer",
    "ManufacturersModelName",
    "InstitutionName",
    "DeviceSerialNumber",
)
_MAX_PRIOR_Z = 3.0  # of a coefficient that is estimated from one scan


class Scanner(NamedTuple):
    """A scan's scanner: the ``fingerprint`` of its sidecar, and its study's ``site`` label."""

    fingerprint: str | None = None
    site: str | None = None

    def list_keys(self) -> list[str]:
        """List the keys of the groups of scans that this one may join, most specific first."""
        keys = [f"local-{storage.compute_digest(self.site, self.fingerprint)}"]
        if self.fingerprint:
            keys.append(self.fingerprint)
        if self.site:
            keys.append(f"local-{storage.compute_digest(self.site)}")
        return keys


UNIDENTIFIED_SCANNER = Scanner()


def compute_scanner_fingerprint(sidecar: Mapping[str, Any], image: nib.Nifti1Image) -> str | None:
    """Digest the scanner that ``sidecar`` names, if any, with the voxel size of ``image``."""
    device = [sidecar.get(name) for name in _SIDECAR_FIELDS]
    voxel_size = [round(float(size), 2) for size in sorted(image.header.get_zooms()[:3])]
    return storage.compute_digest(device, voxel_size) if any(device) else None


def identify_scanners(
    sites: Mapping[str, str], metadata: Mapping[str, PreprocessingMetadata]
) -> dict[str, Scanner]:
    """Return the scanner of each scan in ``metadata``. ``sites`` has the labels that are known."""
    return {name: Scanner(item.scanner, sites.get(name)) for name, item in metadata.items()}


@dataclass(frozen=True)
class ScannerModel:
    """The effect of each known scanner, and how participants vary, in a ``ScannerBasis``.

    An effect is relative to the average training scanner.

    Attributes
    ----------
    effects
        (scanners, terms) coefficients.
    fingerprint_rows, local_rows
        The row of ``effects`` for a scanner's fingerprint, and for any other of its keys. Site
        labels have a meaning only within their study, so a shared model has no ``local_rows``.
    control_moments, age_slope
        The controls' moments at the age of 70, and their change per year.
    covariance
        (terms, terms) covariance of participants' moments on one scanner, including disease.
    """

    effects: np.ndarray
    control_moments: np.ndarray
    age_slope: np.ndarray
    covariance: np.ndarray
    fingerprint_rows: Mapping[str, int] = field(default_factory=dict)
    local_rows: Mapping[str, int] = field(default_factory=dict)

    def get_effect(self, scanner: Scanner) -> np.ndarray | None:
        """Return the coefficients of ``scanner``, or None if it is not a known one."""
        rows = {**self.fingerprint_rows, **self.local_rows}
        return next((self.effects[rows[key]] for key in scanner.list_keys() if key in rows), None)


class Harmonizer:
    """Applies ``model``, whose coefficients are in ``basis``."""

    def __init__(self, model: ScannerModel, basis: ScannerBasis) -> None:
        self._model = model
        self._basis = basis

    def remove_scanner_effect(self, volume: np.ndarray, scanner: Scanner) -> np.ndarray:
        """Return the resolution-matched ``volume`` of ``scanner`` as on the average scanner."""
        effect = self._model.get_effect(scanner)
        if effect is None:
            effect = self.estimate_effect(self._basis.compute_moments(volume))
        return self._basis.remove_effect(volume, effect)

    def estimate_effect(self, moments: np.ndarray) -> np.ndarray:
        """Estimate the effect of an unidentified scanner from the ``moments`` of one scan.

        The scan is from one of the known scanners or from a new one, and the estimate is the
        posterior mean. Of a new scanner it has the structural terms only, because one scan cannot
        tell a smooth gain field from an unfamiliar disease.
        """
        model = self._model
        whitening, responses, variances = self._canonical_form
        residual = whitening @ (moments - model.control_moments)
        distances = np.square(residual - model.effects @ responses.T).sum(1)
        new_distance = np.sum(residual**2 / (1 + variances))
        # The scale is profiled out, since some participants vary more than others.
        log_likelihoods = -len(residual) / 2 * np.log(np.r_[distances, new_distance] + 1e-12)
        log_likelihoods[-1] -= np.log1p(variances).sum() / 2
        log_likelihoods[:-1] -= np.log(len(distances))
        z = PRIOR_STDS * (responses.T @ (residual / (1 + variances)))
        new_effect = PRIOR_STDS * z.clip(-_MAX_PRIOR_Z, _MAX_PRIOR_Z)
        new_effect[STRUCTURAL_TERM_COUNT:] = 0
        return special.softmax(log_likelihoods) @ np.vstack([model.effects, new_effect])

    @cached_property
    def _canonical_form(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the whitening of the moments in which scanners have independent ``variances``.

        The second value is the whitened response to each coefficient.
        """
        gram = self._basis.compute_gram_matrix()
        scanner_covariance = (gram * PRIOR_STDS**2) @ gram.T
        variances, vectors = linalg.eigh(scanner_covariance, self._model.covariance)
        return vectors.T, vectors.T @ gram, variances.clip(0)
