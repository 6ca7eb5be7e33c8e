"""The subtype of disease: the spatial pattern that best fits a scan, whatever its burden."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import nibabel as nib
import numpy as np
import pandas as pd

from bids_petvae.clinical.diagnoses import count_diseases
from bids_petvae.io.field_map import FieldMap
from bids_petvae.measures import schema
from bids_petvae.measures.base import MeasureFit, StoredMeasure
from bids_petvae.measures.burden import Burden
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.scan_result import ScanResult
from bids_petvae.privacy.noise import create_data_seeded_rng, draw_bootstrap_weights
from bids_petvae.privacy.sources import FieldSources, Public, Reweighted
from bids_petvae.space.parcels import get_parcels
from bids_petvae.space.standard import resample_from_standard
from bids_petvae.stats import cross_validation
from bids_petvae.stats.curve_mixture import (
    MIN_MEMBER_COUNT,
    CurveMixture,
    SubtypeModel,
    find_subtypes,
)
from bids_petvae.stats.disease_mixture import DiseaseMixture
from bids_petvae.stats.typical_patterns import get_typical_patterns

if TYPE_CHECKING:
    from bids_petvae.measures.scoring_inputs import ScanInputs, ScoringContext

MIN_SUBTYPE_Z = 2.0  # a scan gets a subtype if its burden has this normal score
MIN_FITTED_Z = 1.5  # the subtypes are fitted to patients above this
_COMPONENT_COUNT = 5
_FINAL_STAGE_QUANTILE = 0.95
_MIN_SUBTYPE_PROBABILITY = 0.5
_MIN_SEPARATION_Z = 2.0  # of the classifier's AUC, for two diseases to count as distinct
_PARAMETER_KEYS = FieldMap({"model": None, "projection": "projection", "patterns": "patterns"})


@dataclass(frozen=True)
class SubtypeParameters:
    """A ``model`` of the loadings, with what converts to and from parcels.

    Attributes
    ----------
    projection
        The (components, parcels) weights that give the loadings of a symmetric deviation.
    patterns
        The (subtypes, parcels) fractional change in uptake at stage 1.
    """

    model: SubtypeModel
    projection: np.ndarray
    patterns: np.ndarray


@dataclass(frozen=True)
class Subtype(StoredMeasure):
    """Compute ``subtype`` and ``p_subtype_<k>``.

    Attributes
    ----------
    final_burden
        The burden of stage 1, which is about the most advanced in the study.
    diseases
        The classes among which each subtype was found, if the classifier tells several apart.
    """

    storage_key = "subtype"
    columns = {
        "subtype": "The likeliest pattern of disease; n/a if the scan is too mild to tell",
        "p_subtype_.*": "Probability of this subtype",
    }

    parameters: SubtypeParameters
    final_burden: np.ndarray
    diseases: tuple[str, ...] = ()

    @classmethod
    def fit(cls, inputs: MeasureInputs) -> MeasureFit[Self] | None:
        """Find subtypes among the participants of ``inputs`` with a clear burden, by disease."""
        if Burden not in inputs.fits:
            return None
        burden: Burden = inputs.fits[Burden].measure
        table = inputs.design.table.reset_index(drop=True)
        rows = cross_validation.select_first_scans(table).index.to_numpy()
        estimate = burden.estimate_cohort(inputs)
        is_affected = burden.compute_z(estimate.burden) > MIN_FITTED_Z
        is_affected[inputs.find_class_rows(inputs.design.variables.control)] = False
        affected_rows = rows[is_affected[rows]]
        if len(affected_rows) < MIN_MEMBER_COUNT:
            return None
        rows_by_disease = _group_distinct_diseases(inputs)
        if len(rows_by_disease) < 2:
            rows_by_disease = {"": affected_rows}
        final_burden = np.quantile(estimate.burden[affected_rows], _FINAL_STAGE_QUANTILE)
        final_burden = np.array(2 ** (np.round(4 * np.log2(final_burden)) / 4))
        selections = [
            _select_severest(rows, estimate.burden, is_affected)
            for rows in rows_by_disease.values()
        ]
        rows = np.concatenate(selections)
        deviations = estimate.deviations[rows, 0]
        changes = estimate.changes[rows].mean(1)
        stages = estimate.burden[rows] / final_burden
        loadings = deviations @ _fit_projection(deviations, burden.mixture).T
        groups = np.repeat(np.arange(len(selections)), [len(rows) for rows in selections])
        model, responsibilities, subtype_groups = _find_subtypes_by_group(loadings, stages, groups)

        def fit_parameters(source: DiseaseMixture, weights: np.ndarray) -> SubtypeParameters:
            projection = _fit_projection(deviations * np.sqrt(weights)[:, None], source)
            weighted = responsibilities * weights[:, None]
            mixture = CurveMixture.fit(deviations @ projection.T, stages, weighted)
            patterns = (weighted.T * stages) @ changes / (weighted.T @ stages**2)[:, None]
            return SubtypeParameters(replace(model, **vars(mixture)), projection, patterns)

        def refit_with_decoys(weights: np.ndarray) -> SubtypeParameters:
            refit = burden.sources["mixture"]
            assert isinstance(refit, Reweighted)
            rng = create_data_seeded_rng([weights])
            mixture_weights = draw_bootstrap_weights(
                refit.participant_count, rng, refit.group_count
            )
            return fit_parameters(refit.refit(mixture_weights), weights)

        names = list(rows_by_disease)
        diseases = tuple(names[group] for group in subtype_groups) if len(names) > 1 else ()
        sources: FieldSources = {
            "parameters": Reweighted(refit_with_decoys, len(rows), len(subtype_groups)),
            "final_burden": Public(),
        }
        parameters = fit_parameters(burden.mixture, np.ones(len(rows)))
        return MeasureFit(cls(parameters, final_burden, diseases, sources=sources))

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = _PARAMETER_KEYS.encode(self.parameters)
        arrays |= schema.SUBTYPES.encode(self.parameters.model)
        diseases = np.frombuffer("\n".join(self.diseases).encode(), np.uint8)
        return arrays | {"final_burden": self.final_burden, "diseases": diseases}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        stored = {key: arrays[key] for key in schema.SUBTYPES.keys.values()}
        model = schema.SUBTYPES.decode(SubtypeModel, stored)
        parameters = SubtypeParameters(model, arrays["projection"], arrays["patterns"])
        diseases = tuple(arrays["diseases"].tobytes().decode().splitlines())
        return cls(parameters, arrays["final_burden"], diseases)

    def score(self, scan: ScanInputs) -> ScanResult:
        estimate = scan.disease_estimate
        assert estimate and scan.context.burden
        (probabilities,) = self.predict_proba(estimate.deviations, estimate.burden)
        (z,) = scan.context.burden.compute_z(estimate.burden)
        return build_subtype_result(probabilities, z > MIN_SUBTYPE_Z)

    def predict_proba(self, deviations: np.ndarray, burden: np.ndarray) -> np.ndarray:
        """Return (scans, subtypes) probabilities from the fields of a ``DiseaseEstimate``."""
        loadings = deviations[:, 0] @ self.parameters.projection.T
        return self.parameters.model.predict_proba(loadings, burden / self.final_burden)

    def render_maps(
        self, context: ScoringContext, stages: Sequence[float]
    ) -> list[list[nib.Nifti1Image]]:
        """Return each subtype's symmetric fractional change in uptake at each of ``stages``."""
        intensity = context.intensity
        maps = []
        for pattern in self.parameters.patterns:
            volume = get_parcels().render_values(np.array([pattern, pattern]))
            volume = resample_from_standard(volume, intensity.grid, context.to_template)
            maps.append([context.create_image(stage * volume[intensity.mask]) for stage in stages])
        return maps


def build_subtype_result(probabilities: np.ndarray, is_affected: bool) -> ScanResult:
    """Return the columns for the subtypes' ``probabilities``: n/a unless ``is_affected``."""
    result = ScanResult({"subtype": None})
    if is_affected and probabilities.max() >= _MIN_SUBTYPE_PROBABILITY:
        result.scores["subtype"] = int(probabilities.argmax()) + 1
    for number, probability in enumerate(probabilities.tolist(), start=1):
        result.scores[f"p_subtype_{number}"] = probability if is_affected else np.nan
    return result


def _select_severest(rows: np.ndarray, burden: np.ndarray, is_affected: np.ndarray) -> np.ndarray:
    """Return the ``rows`` that ``is_affected``, or the ``MIN_MEMBER_COUNT`` of most ``burden``."""
    count = max(is_affected[rows].sum(), MIN_MEMBER_COUNT)
    return np.sort(rows[np.argsort(-burden[rows])[:count]])


def _group_distinct_diseases(inputs: MeasureInputs) -> dict[str, np.ndarray]:
    """Return the first scans of each group of classes that the classifier does not tell apart."""
    variables = inputs.design.variables
    tables = [fit.out_of_fold_scores for fit in inputs.fits.values()]
    scores = pd.concat([table for table in tables if table is not None], axis=1)

    def is_distinct(first: str, second: str) -> bool:
        if count_diseases([first, second], variables.control) == 1:
            return False
        if not {f"p_{first}", f"p_{second}"} <= set(scores):
            return True
        odds = (scores[f"p_{first}"] / scores[f"p_{second}"]).to_numpy(float)
        samples = (odds[inputs.find_class_rows(name)] for name in (first, second))
        return _compute_rank_sum_z(*samples) > _MIN_SEPARATION_Z

    groups: list[list[str]] = []
    for name in variables.classes:
        if name == variables.control:
            continue
        for group in groups:
            if not any(map(partial(is_distinct, name), group)):
                group.append(name)
                break
        else:
            groups.append([name])
    rows = {", ".join(group): inputs.find_class_rows(*group) for group in groups}
    return {name: rows[name] for name in rows if len(rows[name]) >= MIN_MEMBER_COUNT}


def _compute_rank_sum_z(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Mann-Whitney z-score of ``first`` exceeding ``second``."""
    excess = np.nansum(np.sign(first[:, None] - second)) / 2
    variance = len(first) * len(second) * (len(first) + len(second) + 1) / 12
    return float(excess / np.sqrt(max(variance, 1)))


def _fit_projection(deviations: np.ndarray, mixture: DiseaseMixture) -> np.ndarray:
    """Return the weights of the principal components of the patients' symmetric ``deviations``.

    They are sought among the generalized least squares loadings on the patterns of ``mixture``,
    so that anatomical variation forms no subtype.
    """
    whitening = np.linalg.inv(np.linalg.cholesky(mixture.healthy.offset_covariance[0]))
    patterns = mixture.patterns[: len(get_typical_patterns())]
    filters = np.linalg.qr(whitening @ patterns.T).Q.T @ whitening
    _, _, axes = np.linalg.svd(deviations @ filters.T, full_matrices=False)
    return axes[:_COMPONENT_COUNT] @ filters


def _find_subtypes_by_group(
    loadings: np.ndarray, stages: np.ndarray, groups: np.ndarray
) -> tuple[SubtypeModel, np.ndarray, np.ndarray]:
    """Apply ``find_subtypes`` within each of the sorted ``groups``, and pool the subtypes.

    Return the pooled model, the (participants, subtypes) responsibilities, and each subtype's
    group. The model's evidence has a row for each subtype, which is that of its group.
    """
    from scipy import linalg

    models = []
    blocks = []
    for group in np.unique(groups):
        arguments = (loadings[groups == group], stages[groups == group])
        model = find_subtypes(*arguments)
        assert model
        models.append(model)
        blocks.append(model.compute_robust_responsibilities(*arguments))
    responsibilities = linalg.block_diag(*blocks)
    order = np.argsort(-responsibilities.sum(0))
    responsibilities = responsibilities[:, order]
    subtype_groups = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])[order]
    deltas = pd.DataFrame([model.delta_log_likelihood for model in models]).to_numpy()
    errors = pd.DataFrame([model.delta_log_likelihood_se for model in models]).to_numpy()
    pooled = SubtypeModel(
        **vars(CurveMixture.fit(loadings, stages, responsibilities)),
        stability=np.concatenate([model.stability for model in models])[order],
        delta_log_likelihood=deltas[subtype_groups],
        delta_log_likelihood_se=errors[subtype_groups],
    )
    return pooled, responsibilities, subtype_groups
