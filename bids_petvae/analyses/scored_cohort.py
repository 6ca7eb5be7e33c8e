"""Build the inputs of the analyses from a scored output directory, each on first use."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pandas as pd

from bids_petvae.analyses.inputs import (
    BrainSpace,
    Decoder,
    EvaluationDesign,
    ModelSummary,
    ScoredScans,
    SubtypeFit,
    TrainingDiagnostics,
)
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import EvaluationSettings, Settings, TrainingSettings
from bids_petvae.io.exclusions import Exclusion, read_exclusions
from bids_petvae.measures.differential_classifier import DifferentialClassifier
from bids_petvae.measures.fitting_inputs import build_uptake_matrix
from bids_petvae.measures.progression import find_progression
from bids_petvae.model.manifest import Manifest, ModelFiles
from bids_petvae.model.study_design import TrainingSummary
from bids_petvae.preprocessing.harmonization import Scanner
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.space.atlases import Atlas
from bids_petvae.space.grid import Grid
from bids_petvae.space.volume_stacks import Volumes, VolumeSubset

if TYPE_CHECKING:
    from bids_petvae.model.biomarker_model import BiomarkerModel
    from bids_petvae.preprocessing.intensity import IntensityNormalizer
    from bids_petvae.reporting.atypical_finding import AtypicalFinding
    from bids_petvae.reporting.canvas import RasterCanvas
    from bids_petvae.reporting.review_images import ReviewImage


class ImageSource(Protocol):
    """A reader of a cohort's images."""

    @property
    def scanners(self) -> Mapping[str, Scanner]:
        """The scanner of each scan."""

    def read_preprocessed(self, scan: str) -> np.ndarray:
        """Read ``scan`` on the output grid, in the source's units."""

    def open_model_inputs(self, scans: Sequence[str], intensity: IntensityNormalizer) -> Volumes:
        """Open ``scans``, normalized by ``intensity``, for reading a few rows at a time."""


def call_with_inputs[T](function: Callable[..., T], provider: object, **arguments: object) -> T:
    """Call ``function`` with ``arguments``, and the attribute of ``provider`` for each other name.

    As with pytest's fixtures, a function requests an input by naming it as a parameter.
    """
    names = inspect.signature(function, annotation_format=Format.STRING).parameters
    inputs = {name: getattr(provider, name) for name in names if name not in arguments}
    return function(**inputs, **arguments)


@dataclass
class ScoredCohort:
    """The provider for ``call_with_inputs``. Analyses take its attributes, never the object itself.

    Attributes
    ----------
    table, scores
        See ``ScoredScans``.
    files
        One row per PET file found, included or not.
    preprocessing
        The preprocessing metadata of each included scan.
    source_model
        The id of the model that ``--model`` names, if this cohort validates one.
    atypical_findings
        The finding of each scan that its page reports as atypical.
    source_paths
        The path of each ``file`` of ``files``.
    """

    settings: Settings
    variables: ClinicalVariables
    table: pd.DataFrame
    scores: pd.DataFrame
    files: pd.DataFrame
    preprocessing: Mapping[str, PreprocessingMetadata]
    manifest: Manifest
    model_files: ModelFiles
    source_model: str | None
    training: TrainingSummary
    atlases: Sequence[Atlas]
    images: ImageSource
    atypical_findings: Mapping[str, AtypicalFinding]
    source_paths: Mapping[str, Path]

    @cached_property
    def exclusions(self) -> list[Exclusion]:
        """The entries of ``--exclude``."""
        path = self.settings.selection.exclude
        return read_exclusions(path) if path else []

    @property
    def guides(self) -> tuple[LatentTarget, ...]:
        """The supervision target of each supervised latent."""
        return self.manifest.guides

    @property
    def seed(self) -> int:
        """The value of ``--random-seed``."""
        return self.settings.training.random_seed

    @property
    def grid(self) -> Grid:
        """The output grid."""
        return Grid(self.manifest.preprocessing_config.resolution)

    @property
    def evaluation(self) -> EvaluationSettings:
        """The options that select the splits and configure the analyses."""
        return self.settings.evaluation

    @property
    def extractor_training(self) -> TrainingSettings:
        """The settings of the autoencoders that ``compare`` trains."""
        return self.settings.extractors

    @property
    def memory_mb(self) -> int | None:
        """The value of ``--mem``."""
        return self.settings.resources.mem

    @property
    def requested_latent_count(self) -> int:
        """The value of ``--latent-dim``."""
        return self.settings.training.latent_dim

    @property
    def model(self) -> BiomarkerModel:
        """The study's model, without privacy noise."""
        from bids_petvae.model.cached_model import load_cached_model  # imports torch

        return load_cached_model(self.model_files)

    @cached_property
    def volumes(self) -> Volumes:
        """The model's input for each row of ``table``."""
        return self.images.open_model_inputs(list(self.table.index), self.model.intensity)

    @cached_property
    def scans(self) -> ScoredScans:
        """The clinical values and scores."""
        return ScoredScans(self.table, self.scores)

    @cached_property
    def design(self) -> EvaluationDesign:
        """The splits and their predictions."""
        fold_names = [name for name in self.training.tables if name.startswith("fold")]
        return EvaluationDesign(
            predictions=self.training.get_table("readings"),
            cross_validation_folds=[self.training.get_table(name) for name in fold_names],
            inner_fold_count=len(set(self.training.fold_by_label.values())),
            is_external=self.source_model is not None,
            seed=self.seed,
        )

    @cached_property
    def model_summary(self) -> ModelSummary:
        """The model's targets, classes and image settings."""
        manifest = self.manifest
        progression = find_progression(self.model.measures)
        return ModelSummary(
            tracer=manifest.preprocessing_config.radiotracer,
            scaling=manifest.scaling,
            guides=self.guides,
            is_severity_validated=manifest.is_severity_validated,
            severity_sign=self.model.calibration.direction,
            control=manifest.control,
            classes=manifest.classes,
            conversion=manifest.conversion,
            aligns_visits=bool(progression and progression.aligns_visits),
            training=manifest.training,
            has_regional_classifier=DifferentialClassifier.find(self.model.measures) is not None,
            has_tissue_norms=self.model.calibration.has_tissue_norms,
            has_tissue_indices=any(item.reads_tissue_uptake() for item in self.model.measures),
            is_harmonized=self.model.intensity.scanner_model is not None,
        )

    @property
    def diagnostics(self) -> TrainingDiagnostics:
        """The records of training or of external validation."""
        is_external = self.source_model is not None
        return TrainingDiagnostics(
            history=None if is_external else self.training.get_table("history"),
            calibration=self.training.get_table("calibration") if is_external else None,
            external_model_id=self.source_model,
            requested_latent_count=self.requested_latent_count,
            has_severity_norms=self.model.calibration.latent_norm is not None,
            has_local_norms=self.training.has_local_norms,
            has_subject_hashes=self.model.knows_training_people,
        )

    @property
    def external_predictions(self) -> pd.DataFrame | None:
        """The predictions of an external model's stored classifiers, or None."""
        return None if self.source_model is None else self.training.get_table("predictions")

    @property
    def subtype_fit(self) -> SubtypeFit | None:
        """The model's subtypes, if it has any."""
        subtypes = self.model.subtypes
        if subtypes is None:
            return None

        def compute_maps(stages: list[float]) -> list[list[np.ndarray]]:
            return [
                [np.asarray(image.dataobj) for image in images]
                for images in self.model.compute_subtype_maps(stages)
            ]

        return SubtypeFit(
            subtypes.stability,
            subtypes.delta_log_likelihood,
            subtypes.delta_log_likelihood_se,
            compute_maps,
            measure.diseases if (measure := self.model.subtype_measure) else (),
        )

    @cached_property
    def space(self) -> BrainSpace:
        """The output grid, brain mask and atlases."""
        intensity = self.model.intensity
        return BrainSpace(
            self.grid, intensity.mask, intensity.mean_uptake, self.model.to_template, self.atlases
        )

    def create_decoder(self) -> Decoder:
        """Return the decoder of the model, which this loads."""
        return self.model.vae.inverse_transform

    def load_volumes(self) -> Volumes:
        """Return ``volumes``, for an analysis that does not always need them."""
        return self.volumes

    def read_preprocessed(self, scan: str) -> np.ndarray:
        """Read ``scan`` on the output grid, in the source's units."""
        return self.images.read_preprocessed(scan)

    def read_uptake(self, scans: pd.Index) -> np.ndarray:
        """Read the relative uptake of ``scans`` in MNI space, as (scans, brain voxels)."""
        inputs = VolumeSubset(self.volumes, self.table.index.get_indexer(scans))
        affines = {scan: self.preprocessing[scan].to_template for scan in scans}
        return build_uptake_matrix(
            inputs, self.model.intensity, self.read_preprocessed, affines, self.images.scanners
        )

    def reconstruct_scan(self, scan: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's input for ``scan``, and its reconstruction from the latents."""
        volume = self.model.intensity(self.read_preprocessed(scan), self.images.scanners[scan])
        latents = self.scans.latents.loc[[scan]].to_numpy()
        return volume, self.model.vae.inverse_transform(latents)[0]

    def draw_scan_registration(self, scan: str) -> RasterCanvas:
        """Draw the preprocessed ``scan`` under the outline of the registration target."""
        from bids_petvae.reporting.scan_views import draw_registration  # imports Pillow

        volume = self.read_preprocessed(scan)
        to_template = self.preprocessing[scan].to_template
        return draw_registration(volume, to_template, self.grid, self.model.target)

    def draw_included_scan(self, scan: str) -> ReviewImage:
        """Draw the preprocessed ``scan`` for the review view."""
        from bids_petvae.reporting.review_images import draw_included_scan

        finding = self.atypical_findings.get(scan)
        peak_mm = finding["peak"] if finding else None
        volume = self.read_preprocessed(scan)
        metadata = self.preprocessing[scan]
        return draw_included_scan(volume, metadata, self.grid, self.model.target, peak_mm)

    def draw_excluded_file(self, file: str) -> ReviewImage:
        """Draw the source ``file``, a key of ``source_paths``, for the review view."""
        from bids_petvae.reporting.review_images import draw_excluded_file

        config = self.manifest.preprocessing_config
        return draw_excluded_file(
            self.source_paths[file],
            self.model.target,
            is_adaptive=config.radiotracer.target != "fixed",
            is_in_template_space=config.registration == "none",
        )
