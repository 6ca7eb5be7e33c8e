"""A trained and calibrated model, which scores a scan by running each measure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, overload

import nibabel as nib
import numpy as np
import pandas as pd

from bids_petvae.errors import UnusableScan
from bids_petvae.io.image_inputs import ImageLike, describe_image, is_image_like, list_images
from bids_petvae.measures.base import StoredMeasure
from bids_petvae.measures.burden import Burden
from bids_petvae.measures.calibration import Calibration
from bids_petvae.measures.class_probabilities import update_diagnosis
from bids_petvae.measures.differential_classifier import DifferentialClassifier
from bids_petvae.measures.network_subtype import render_subtype_maps
from bids_petvae.measures.registry import list_active_measures
from bids_petvae.measures.scan_result import ScanResult, ScoredVolume
from bids_petvae.measures.scoring_inputs import ScanInputs, ScoringContext
from bids_petvae.measures.subtype import Subtype
from bids_petvae.model.field_of_view import apply_coverage_limits
from bids_petvae.model.manifest import Manifest
from bids_petvae.model.scan_sources import broadcast_argument, preprocess_source, read_grid_volume
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.preprocessing.harmonization import UNIDENTIFIED_SCANNER, Scanner
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.privacy.subject_hashes import SubjectHashIndex
from bids_petvae.stats.curve_mixture import SubtypeModel

TRAINING_COHORT = "training"  # a stored key


@dataclass(frozen=True, repr=False)
class BiomarkerModel:
    """The content of a model directory.

    Attributes
    ----------
    target
        The registration target.
    to_template
        The transform from the model's grid to MNI space: the identity, except after rigid
        registration.
    subject_hashes
        Those of the training cohort, and of each cohort that the model was recalibrated on.
    measures
        The measures with stored state. The other registered measures read ``calibration``.
    stored_target
        The content of the file that ``target`` was read from, if the model was loaded.
    """

    manifest: Manifest
    target: nib.Nifti1Image
    to_template: np.ndarray
    intensity: IntensityNormalizer
    vae: GuidedVAE
    calibration: Calibration
    subject_hashes: dict[str, SubjectHashIndex] = field(default_factory=dict)
    measures: tuple[StoredMeasure, ...] = ()
    stored_target: bytes | None = None

    @property
    def id(self) -> str:
        return self.manifest.id

    def __repr__(self) -> str:
        fields = (f"{name}: {value}" for name, value in self._describe_settings().items())
        return f"<BiomarkerModel {self.id} ({'; '.join(fields)})>"

    def _repr_html_(self) -> str:
        settings = pd.Series(self._describe_settings()).to_frame().to_html(header=False)
        card = self.manifest.card
        tables = {"Training cohort": card["cohort"], "Held-out metrics": card["figures"]}
        details = [
            f"<details><summary>{title}</summary>"
            f"{pd.DataFrame(rows).to_html(index=False, na_rep='n/a')}</details>"
            for title, rows in tables.items()
            if rows
        ]
        return f"<div><p><b>BiomarkerModel {self.id}</b></p>{settings}{''.join(details)}</div>"

    def _describe_settings(self) -> dict[str, str]:
        manifest = self.manifest
        config = manifest.preprocessing_config
        return {
            "tracer": config.tracer,
            "resolution": f"{config.resolution:g} mm",
            "network": f"{manifest.architecture}, {manifest.training.latent_dim} latents",
            "guides": ", ".join(guide.label for guide in manifest.guides) or "none",
            "classes": ", ".join(manifest.classes) or "none",
            "data": "simulated" if manifest.card["simulated"] else "not simulated",
        }

    @cached_property
    def context(self) -> ScoringContext:
        """The components that measures read."""
        manifest = self.manifest
        failed = [target for target in manifest.guides if not manifest.is_target_validated(target)]
        return ScoringContext(
            tracer=manifest.preprocessing_config.radiotracer,
            targets=manifest.guides,
            failed_targets=tuple(failed),
            is_severity_validated=manifest.is_severity_validated,
            classes=manifest.classes,
            intensity=self.intensity,
            to_template=self.to_template,
            vae=self.vae,
            calibration=self.calibration,
            burden=next((item for item in self.measures if isinstance(item, Burden)), None),
        )

    @property
    def subtype_measure(self) -> Subtype | None:
        """The fitted subtypes. A model of format 2 has its own in ``calibration`` instead."""
        return next((item for item in self.measures if isinstance(item, Subtype)), None)

    @property
    def subtypes(self) -> SubtypeModel | None:
        """The mixture of subtypes, with the evidence for their number."""
        measure = self.subtype_measure
        return measure.parameters.model if measure else self.calibration.subtypes

    @property
    def class_priors(self) -> dict[str, float]:
        """The prior probability of each class that has a ``p_<class>``."""
        classes = self.manifest.classes
        if differential := DifferentialClassifier.find(self.measures):
            pairs = zip(differential.class_indices, differential.stack.priors, strict=True)
        elif classifier := self.calibration.classifier:
            pairs = zip(classifier.class_indices, classifier.priors, strict=True)
        else:
            return {}
        return {classes[index]: float(prior) for index, prior in pairs}

    @property
    def knows_training_people(self) -> bool:
        """Whether the model can identify its training participants. False for release 0.1.0."""
        return TRAINING_COHORT in self.subject_hashes

    def match_training_subjects(self, fingerprints: np.ndarray) -> np.ndarray:
        """Return whether each scan's participant trained, calibrated or recalibrated the model.

        ``fingerprints`` come from ``compute_fingerprint``. False means a new participant
        only if ``knows_training_people``.
        """
        is_matched = np.zeros(len(fingerprints), bool)
        for index in self.subject_hashes.values():
            is_matched |= index.match_fingerprints(fingerprints)
        return is_matched

    @overload
    def score(
        self, image: ImageLike, age: float | None = None, metadata: Mapping | None = None
    ) -> ScanResult: ...

    @overload
    def score(
        self, image: list[Any], age: Any = None, metadata: Any = None
    ) -> list[ScanResult]: ...

    def score(
        self, image: Any, age: Any = None, metadata: Any = None
    ) -> ScanResult | list[ScanResult]:
        """Preprocess and score one scan, or each of a list. A list gives a list of results.

        Parameters
        ----------
        image
            A scan of the kind that the model was trained on, usually raw: a NIfTI image, or the
            path of a NIfTI file or a DICOM directory. A path is read with its sidecar or headers.
        age
            The age at the scan in years, or one for each scan. The default is that in a DICOM
            header. Without an age, no score is adjusted for it.
        metadata
            The scan's BIDS sidecar, or one for each scan. A dynamic image in memory requires it.

        Raises
        ------
        UnusableScan
            If the command line would exclude a scan.
        """
        sources = list_images(image, "image")
        ages = broadcast_argument(age, len(sources), "age")
        sidecars = broadcast_argument(metadata, len(sources), "metadata")
        results = []
        for index, source in enumerate(sources):
            try:
                results.append(self._score_source(source, ages[index], sidecars[index] or {}))
            except UnusableScan as error:
                error.add_note(f"The scan is {describe_image(source, index)}.")
                raise
        return results[0] if is_image_like(image) else results

    def _score_source(self, source: ImageLike, age: float | None, metadata: Mapping) -> ScanResult:
        config = self.manifest.preprocessing_config
        scan, scanner, header_age = preprocess_source(source, metadata, self.target, config)
        volume = np.asarray(scan.image.dataobj)
        age = header_age if age is None else age
        return self.score_preprocessed(volume, age, to_template=scan.to_template, scanner=scanner)

    def score_preprocessed(
        self,
        volume: np.ndarray | ImageLike,
        age: float | None = None,
        *,
        to_template: np.ndarray | None = None,
        latents: np.ndarray | None = None,
        participant_label: str | None = None,
        scanner: Scanner = UNIDENTIFIED_SCANNER,
    ) -> ScanResult:
        """Score the array, image or path ``volume``, which is on the model's grid, at ``age``.

        ``to_template`` is the scan's own transform, which differs from the model's after rigid
        registration. ``latents`` replace the network's: they are for a training participant's
        scan, from a network that was trained without that participant. Likewise, a study's own
        model estimates the disease of its participant ``participant_label`` out of fold. The effect
        of a ``scanner`` that the model does not know is estimated from the image.
        """
        if not isinstance(volume, np.ndarray):
            volume = read_grid_volume(volume, self.intensity.grid)
        age = np.nan if age is None else float(age)
        scan = ScanInputs(
            self.context, volume, age, to_template, latents, participant_label, scanner
        )
        result = ScanResult({f"z{index}": float(z) for index, z in enumerate(scan.latents)})
        for measure in list_active_measures(self.measures):
            result = result.merge(measure.score(scan))
        result.scores["model_id"] = self.id
        result = apply_coverage_limits(result, scan.outside_fov_mask, self.intensity.mask)
        update_diagnosis(result, self.manifest.classes)
        to_template = self.to_template if to_template is None else to_template
        source = ScoredVolume(self, volume, to_template, scan.standard.uptake)
        return replace(result, source=source)

    def prepare_encoder_input(
        self, volume: np.ndarray, scanner: Scanner = UNIDENTIFIED_SCANNER
    ) -> np.ndarray:
        """Return the (1, x, y, z) input of the encoder for a preprocessed ``volume``."""
        return ScanInputs(self.context, volume, scanner=scanner).encoder_input[None]

    def compute_subtype_maps(
        self, stages: Sequence[float] = (0.33, 0.67, 1.0)
    ) -> list[list[nib.Nifti1Image]]:
        """Return each subtype's symmetric fractional change in uptake at each of ``stages``.

        Stage 0 is no disease, and 1 is about the most severe in the study.
        """
        if self.subtype_measure:
            return self.subtype_measure.render_maps(self.context, stages)
        return render_subtype_maps(self.context, stages)
