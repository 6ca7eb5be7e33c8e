"""The small inputs that analyses and their report sections take. None needs a trained model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from bids_petvae.clinical.targets import LatentTarget, get_severity_score
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.config.tracers import Tracer
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES
from bids_petvae.model.schema import StoredScaling
from bids_petvae.space.atlases import Atlas, find_region_voxels
from bids_petvae.space.grid import Grid

# From (scans, latents) to (scans, x, y, z) on the output grid.
type Decoder = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ScoredScans:
    """The clinical values and scores of every included scan.

    Attributes
    ----------
    table
        One row of clinical values per scan, in visit order, with its ``split``.
    scores
        The same rows, with the columns of ``latents.tsv``.
    """

    table: pd.DataFrame
    scores: pd.DataFrame

    @property
    def latents(self) -> pd.DataFrame:
        """The columns ``z0`` onwards."""
        latent_count = self.scores.columns.str.fullmatch(r"z\d+").sum()
        return self.scores[[f"z{index}" for index in range(latent_count)]]

    @property
    def indices(self) -> pd.DataFrame:
        """The standard measures that any scan has, with their original signs."""
        return self.scores.filter(list(STANDARD_MEASURES)).astype(float).dropna(axis=1, how="all")

    @property
    def held_out(self) -> pd.DataFrame:
        """The rows of ``table`` whose latents come from a network fitted without their labels.

        That is every row, unless the model has no inner folds, or is external and was developed
        on some of these participants.
        """
        return self.table[self.scores.held_out.astype(bool)]

    @property
    def never_trained_on(self) -> pd.DataFrame:
        """The rows of ``table`` for participants outside the saved network's training set."""
        return self.table[~self.scores.trained_on.astype(bool)]

    def get_class_probabilities(self, classes: Sequence[str]) -> pd.DataFrame:
        """Return ``p_<class>`` of the predicted ``classes``, by class, in scans that have them."""
        columns = {f"p_{name}": name for name in classes}
        probabilities = self.scores.filter(list(columns)).rename(columns=columns).astype(float)
        return probabilities.dropna(axis=1, how="all").dropna()

    def extend_split(self, predictions: pd.DataFrame) -> np.ndarray:
        """Extend the ``split`` of ``predictions`` to all scans. Scans added later are ``test``."""
        return predictions.split.reindex(self.table.index).fillna("test").to_numpy(object)


@dataclass(frozen=True)
class EvaluationDesign:
    """How the model was evaluated.

    Attributes
    ----------
    predictions
        The saved network's latents, the ridge baselines and the ``split`` of each scan.
    cross_validation_folds
        The same table for each fold of ``--folds``; empty for a single split.
    inner_fold_count
        The number of networks that gave out-of-fold latents.
    is_external
        Whether the model was trained on another cohort.
    """

    predictions: pd.DataFrame
    cross_validation_folds: Sequence[pd.DataFrame] = ()
    inner_fold_count: int = 0
    is_external: bool = False
    seed: int = 0

    @property
    def is_cross_validated(self) -> bool:
        """Whether the test folds of a cross-validation replace the test set."""
        return bool(self.cross_validation_folds)

    @property
    def folds(self) -> list[pd.DataFrame]:
        """The tables whose test rows give the primary metrics."""
        return list(self.cross_validation_folds) or [self.predictions]

    @property
    def primary_split(self) -> str:
        """The ``split`` label of the primary metrics."""
        if self.is_external:
            return "external"
        return "cross-validated" if self.is_cross_validated else "test"


@dataclass(frozen=True)
class ModelSummary:
    """What the model predicts, and from which images.

    Attributes
    ----------
    guides
        The supervision target of each supervised latent.
    is_severity_validated
        Whether z0 followed its score, or else the diagnosis, in held-out participants.
    severity_sign
        1 if z0 is higher in patients than in controls, otherwise -1.
    conversion
        The two diagnoses between which the model gives risks, if any.
    aligns_visits
        Whether the progression score aligns a participant's scans to each other.
    has_regional_classifier
        False if the class probabilities come from the latents alone, as in formats 1 and 2.
    has_tissue_norms, has_tissue_indices
        Whether the z maps, and the standard measures, are computed from tissue uptake.
    is_harmonized
        Whether scanner effects are removed from the images.
    """

    tracer: Tracer
    scaling: StoredScaling
    guides: tuple[LatentTarget, ...] = ()
    is_severity_validated: bool = False
    severity_sign: float = 1
    control: str | None = None
    classes: tuple[str, ...] = ()
    conversion: tuple[str, str] | None = None
    aligns_visits: bool = False
    training: TrainingSettings = field(default_factory=TrainingSettings)
    has_regional_classifier: bool = False
    has_tissue_norms: bool = False
    has_tissue_indices: bool = False
    is_harmonized: bool = False

    @property
    def severity_target(self) -> LatentTarget | None:
        """The target that makes z0 a measure of severity: a score, the diagnosis, or both."""
        return self.guides[0] if self.guides and self.guides[0].severity else None

    @property
    def severity_score(self) -> LatentTarget | None:
        """``severity_target``, if it has a clinical score."""
        return get_severity_score(self.guides)

    @property
    def score_names(self) -> list[str]:
        """The ``guide_names`` that are recorded quantities."""
        return [guide.name for guide in self.guides if guide.is_score]

    @property
    def guide_names(self) -> list[str]:
        """The clinical column of each guide."""
        return [guide.name for guide in self.guides]


@dataclass(frozen=True)
class TrainingDiagnostics:
    """The records of training, or of validating an external model.

    Attributes
    ----------
    history
        The loss by epoch; None for an external model.
    calibration
        The calibration metrics of an external model on this cohort.
    external_model_id
        The id of the model that ``--model`` names.
    requested_latent_count
        The value of ``--latent-dim``, which a small cohort reduces.
    """

    history: pd.DataFrame | None = None
    calibration: pd.DataFrame | None = None
    external_model_id: str | None = None
    requested_latent_count: int = 0
    has_severity_norms: bool = True
    has_local_norms: bool = True
    has_subject_hashes: bool = True


@dataclass(frozen=True)
class SubtypeFit:
    """The model's subtypes.

    Attributes
    ----------
    stability
        The bootstrap Jaccard index of each subtype.
    delta_log_likelihood, delta_log_likelihood_se
        The held-out log-likelihood of each number of subtypes less that of one, and its SE. If 2D,
        each row is of one subtype's disease.
    compute_maps
        Takes stages from 0 to 1, and returns a volume for each subtype and stage.
    diseases
        The classes within which each subtype was found, if there are several diseases.
    """

    stability: np.ndarray
    delta_log_likelihood: np.ndarray
    delta_log_likelihood_se: np.ndarray
    compute_maps: Callable[[list[float]], Sequence[Sequence[np.ndarray]]]
    diseases: tuple[str, ...] = ()


@dataclass(frozen=True)
class BrainSpace:
    """The output grid, with the model's brain mask and the atlases.

    Attributes
    ----------
    mean_uptake
        The cohort's mean uptake in each voxel of ``mask``.
    to_template
        The 4 x 4 affine from the grid's coordinates to MNI space.
    """

    grid: Grid
    mask: np.ndarray
    mean_uptake: np.ndarray
    to_template: np.ndarray
    atlases: Sequence[Atlas]

    @cached_property
    def regions(self) -> Mapping[str, Mapping[str, np.ndarray]]:
        """The flat voxel indices of each region, by atlas name and region name."""
        return {
            atlas.name: find_region_voxels(atlas, self.grid, self.to_template)
            for atlas in self.atlases
        }
