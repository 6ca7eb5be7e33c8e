"""Derive the model that may be shared from the exact model, which scores its own study."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.model.scanner_fitting import CohortSource
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.privacy.network_noise import perturb_network
from bids_petvae.privacy.perturbation import perturb_normalizer
from bids_petvae.privacy.shared_copy import Perturber
from bids_petvae.privacy.sources import Reweighted


def share_trained_model(
    model: BiomarkerModel,
    cohort: TrainingCohort,
    split: np.ndarray,
    cohort_seed: np.ndarray,
    images: CohortSource,
    normalizer_scans: Sequence[str],
    scanner_source: Reweighted | None,
) -> BiomarkerModel:
    """Add privacy noise to every component of ``model``, trained on ``split`` of ``cohort``.

    ``images`` has the cohort's scans. The normalizer was fitted to ``normalizer_scans``, and
    ``scanner_source`` is the source of its scanner model.
    """
    intensity = perturb_normalizer(model.intensity, map(images.read_preprocessed, normalizer_scans))
    intensity = _perturb_scanner_model(intensity, Perturber(cohort_seed), scanner_source)

    def read_shared_input(row: int) -> np.ndarray:
        scan = cohort.table.index[row]
        return intensity(images.read_preprocessed(scan), images.scanners[scan])

    vae = perturb_network(model.vae, cohort, split, cohort_seed, read_shared_input)
    model = replace(model, vae=vae, intensity=intensity)
    return _perturb_components(model, Perturber(cohort_seed, vae))


def share_recalibrated_model(
    model: BiomarkerModel,
    original: BiomarkerModel,
    cohort_seed: np.ndarray,
    scanner_source: Reweighted | None,
) -> BiomarkerModel:
    """Add privacy noise to the components of ``model`` that are not retained from ``original``."""
    retained = (original.calibration, original.measures, original.intensity)
    perturber = Perturber(cohort_seed, model.vae, retained)
    intensity = _perturb_scanner_model(model.intensity, perturber, scanner_source)
    return _perturb_components(replace(model, intensity=intensity), perturber)


def _perturb_scanner_model(
    intensity: IntensityNormalizer, perturber: Perturber, source: Reweighted | None
) -> IntensityNormalizer:
    scanner_model = perturber.perturb(intensity.scanner_model, source=source)
    return replace(intensity, scanner_model=scanner_model)


def _perturb_components(model: BiomarkerModel, perturber: Perturber) -> BiomarkerModel:
    return replace(
        model,
        calibration=perturber.perturb(model.calibration),
        measures=perturber.perturb(model.measures),
    )
