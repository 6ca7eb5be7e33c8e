"""Change and prognosis: a model of 600 simulated participants, tested on cohorts of other seeds.

python -m benchmarks.course --anatomy FDG.nii.gz --scratch DIR
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.cohorts import load_cohort
from benchmarks.models import build_study_design, build_training_cohort, fit_normalizer
from benchmarks.options import build_cohort_parser
from bids_petvae.analyses.change.compute import compute_change_metrics
from bids_petvae.analyses.prognosis.compute import (
    build_calibration_table,
    compute_prognosis_metrics,
)
from bids_petvae.clinical.conversion_events import ConversionEvents
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES, Indices
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.progression import Progression
from bids_petvae.measures.risk import Risk
from bids_petvae.model.fitting import plan_training_jobs
from bids_petvae.model.out_of_fold import compute_out_of_fold_latents
from bids_petvae.model.study_design import StudyDesign
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.space.grid import Grid
from bids_petvae.space.local_means import compute_local_means
from bids_petvae.space.standard import StandardScan, compute_standard_uptake
from bids_petvae.space.tissue_uptake import estimate_tissue_uptake
from bids_petvae.stats import change, statistical_roi, survival

PERMUTATION_COUNT = 20


@dataclass(frozen=True)
class EncodedCohort:
    """A cohort's tables, with each scan's uptake on the standard grid and its latents."""

    design: StudyDesign
    uptake: np.ndarray
    latents: np.ndarray

    @property
    def table(self) -> pd.DataFrame:
        """The ground truth, indexed by scan name."""
        return self.design.table

    @property
    def measure_inputs(self) -> MeasureInputs:
        """The inputs for fitting a measure to this cohort."""
        return MeasureInputs(self.design, self.uptake, self.latents, 0)

    @property
    def conversion(self) -> ConversionEvents:
        """The conversions from MCI to AD."""
        assert self.design.variables.conversion is not None
        return self.design.variables.conversion

    @property
    def outcomes(self) -> pd.DataFrame:
        """The conversion outcomes of the participants who have follow-up."""
        return self.conversion.build_table(self.table).query("years > 0")


@dataclass(frozen=True)
class CohortEncoder:
    """A trained network and its normalizer, which encode the cohorts of a scratch directory."""

    vae: GuidedVAE
    normalizer: IntensityNormalizer
    scratch_directory: Path

    def encode(self, design: CohortDesign, baseline_mci_only: bool = False) -> EncodedCohort:
        """Encode the scans of ``design``, or with ``baseline_mci_only`` its first scans of MCI."""
        volumes, truth = load_cohort(design, self.scratch_directory)
        if baseline_mci_only:
            truth = truth.query("baseline_diagnosis == 'MCI' and visit == 0")
        uptake = []
        latents = []
        for row in truth.index:
            volume = self.normalizer(volumes[row]).astype(np.float32)
            uptake.append(compute_standard_uptake(volume, Grid(), np.eye(4)))
            latents.append(self.vae.transform(volume[None])[0])
        return EncodedCohort(build_study_design(design, truth), np.array(uptake), np.array(latents))


def train_encoder(
    design: CohortDesign, scratch_directory: Path
) -> tuple[CohortEncoder, EncodedCohort]:
    """Train on ``design`` in ``scratch_directory``. The cohort's latents are out-of-fold."""
    volumes, truth = load_cohort(design, scratch_directory)
    study_design = build_study_design(design, truth)
    normalizer = fit_normalizer(volumes, match_resolution=True)
    cohort = build_training_cohort(volumes, study_design.table, normalizer)
    (vae, predictions), *fold_results = (
        job.function(cohort, job.training, job.split, *job.arguments)
        for job in plan_training_jobs(study_design, TrainingSettings())
    )
    network_latents = predictions.filter(regex=r"^z\d+$").to_numpy(np.float32)
    latents, *_ = compute_out_of_fold_latents(study_design.split, network_latents, fold_results)
    uptake = np.array(
        [compute_standard_uptake(scan, Grid(), np.eye(4)) for scan in np.asarray(cohort.volumes)]
    )
    encoder = CohortEncoder(vae, normalizer, scratch_directory)
    return encoder, EncodedCohort(study_design, uptake, latents)


def score_cohort(
    measures: Sequence[Indices | Progression | Risk], cohort: EncodedCohort
) -> pd.DataFrame:
    """Return the scores of ``cohort`` by ``measures``, signed to increase with severity."""
    rows = []
    for uptake, latents in zip(cohort.uptake, cohort.latents, strict=True):
        scan = StandardScan(uptake, uptake > -np.inf)
        tissue = StandardScan(estimate_tissue_uptake(uptake), scan.fov_mask)
        row = {"z0": latents[0]}
        for measure in measures:
            standard = tissue if measure.reads_tissue_uptake() else scan
            row |= measure.compute_scores(standard, latents, np.nan)
        rows.append(row)
    scores = pd.DataFrame(rows, cohort.table.index)
    for name in scores.columns.intersection(list(STANDARD_MEASURES)):
        scores[name] *= STANDARD_MEASURES[name].sign
    truth = cohort.table[["adas13", "severity"]].rename(columns={"severity": "true severity"})
    return scores.join(truth)


def compute_roi_scores(training: EncodedCohort, test: EncodedCohort) -> np.ndarray:
    """Fit the statistical ROI to the patients of ``training``, and score the scans of ``test``."""
    pairs = change.select_trial_pairs(training.table.query("baseline_diagnosis != 'CN'"))
    earlier = compute_local_means(training.uptake[training.table.index.get_indexer(pairs.earlier)])
    later = compute_local_means(training.uptake[training.table.index.get_indexer(pairs.later)])
    regions = statistical_roi.fit_regions(earlier, later, pairs.years.to_numpy())
    return -statistical_roi.compute_roi_ratios(compute_local_means(test.uptake), regions)


def build_longitudinal_table(cohort: EncodedCohort) -> pd.DataFrame:
    """Return the longitudinal scans of ``cohort``, labeled with the baseline diagnosis."""
    table = cohort.table.assign(diagnosis=cohort.table.baseline_diagnosis)
    return change.select_longitudinal_scans(table)


def print_table(title: str, table: pd.DataFrame) -> None:
    """Print ``table`` under ``title``."""
    print(f"\n{title}\n{table.round(3).to_string(index=False)}", flush=True)


def print_change_metrics(
    progression: Progression, cohort: EncodedCohort, scores: pd.DataFrame
) -> None:
    """Print trial sizes for ``scores`` of ``cohort``, and the flag rates of ``progression``."""
    table = build_longitudinal_table(cohort)
    metrics, differences = compute_change_metrics(table, scores, "CN", 0)
    sizes = metrics[metrics.metric.str.startswith("people")].drop(columns="p")
    print_table("Sample size per arm", sizes.sort_values(["diagnosis", "metric"], kind="stable"))
    differences = differences.query("reading == 'progression'")
    # The sample size is proportional to the inverse square of the standardized change.
    size_ratio = (differences.baseline_value / differences.value) ** 2
    print_table("Progression against each baseline", differences.assign(size_ratio=size_ratio))
    pairs = change.select_trial_pairs(table)
    lower, upper = progression.compute_control_band(pairs.years.to_numpy())
    changes = change.compute_annual_changes(scores, pairs).progression * pairs.years
    is_outside = pd.DataFrame({"below": changes < lower, "above": changes > upper})
    fractions = is_outside.groupby(table.diagnosis[pairs.earlier].to_numpy()).mean()
    print_table("Fractions outside the control band", fractions.reset_index())


def print_prognosis_metrics(cohorts: Sequence[EncodedCohort], scores: pd.DataFrame) -> None:
    """Print the discrimination and calibration of ``scores`` for the outcomes of ``cohorts``."""
    outcomes = pd.concat(cohort.outcomes for cohort in cohorts)
    table = pd.concat(cohort.table for cohort in cohorts).loc[outcomes.index]
    covariates = table[["age", "adas13"]].assign(sex=table.sex.eq("F").astype(float))
    scores = scores.loc[outcomes.index]
    risks = scores.filter(like="risk_")
    predictors = scores.drop(columns=list(risks)).assign(risk=np.log(-np.log1p(-risks.risk_3y)))
    metrics, differences = compute_prognosis_metrics(outcomes, predictors, covariates, 0)
    c_indices = metrics.query("metric == 'c_index'").drop(columns=["years", "p"])
    print_table("C-index, MCI to AD", c_indices)
    differences = differences.query("reading == 'risk'").drop(columns="target")
    print_table("Predicted risk against each baseline", differences)
    tertiles = pd.qcut(risks.risk_3y, 3, ["lowest", "middle", "highest"])
    print_table("Calibration", build_calibration_table(outcomes, risks, tertiles))


def compute_null_concordance(cohort: EncodedCohort) -> pd.DataFrame:
    """Return the out-of-fold C-index of risks fitted to permuted outcomes of ``cohort``."""
    outcomes = cohort.conversion.outcomes
    rows = []
    for seed in range(PERMUTATION_COUNT):
        order = np.random.default_rng(seed).permutation(len(outcomes))
        permuted_outcomes = tuple(
            outcomes[index]._replace(scan=outcome.scan)
            for outcome, index in zip(outcomes, order, strict=True)
        )
        conversion = cohort.conversion._replace(outcomes=permuted_outcomes)
        variables = replace(cohort.design.variables, conversion=conversion)
        permuted = replace(cohort, design=replace(cohort.design, variables=variables))
        risk_fit = Risk.fit(permuted.measure_inputs)
        assert risk_fit is not None and risk_fit.out_of_fold_scores is not None
        concordance = survival.compute_concordance(
            survival.SurvivalOutcomes.from_table(permuted.outcomes),
            risk_fit.out_of_fold_scores.risk_3y[permuted.outcomes.index].to_numpy(),
        )
        rows.append((concordance.value, concordance.compute_ci()[0] > 0.5))
    table = pd.DataFrame(rows, columns=["c_index", "is_significant"])
    return table.agg(["mean", "std"]).reset_index()


def compute_null_rates(progression: Progression, cohort: EncodedCohort) -> pd.DataFrame:
    """Return the yearly rates in a stable ``cohort``, by ``progression`` and by a refit of it."""
    refit = Progression.fit(cohort.measure_inputs)
    assert refit is not None and refit.out_of_fold_scores is not None
    scores = refit.out_of_fold_scores.assign(saved=score_cohort([progression], cohort).progression)
    metrics, _ = compute_change_metrics(build_longitudinal_table(cohort), scores, "CN", 0)
    return metrics.query("metric == 'yearly_rate'")


def main() -> None:
    """Print the change and prognosis metrics, and their null controls."""
    options = build_cohort_parser(__doc__, seed=1).parse_args()
    seed = options.seed
    design = CohortDesign(600, seed, anatomy=options.anatomy, variants=True)
    encoder, training = train_encoder(design, options.scratch)
    indices_fit = Indices.fit(training.measure_inputs)
    progression_fit = Progression.fit(training.measure_inputs)
    risk_fit = Risk.fit(training.measure_inputs)
    if indices_fit is None or progression_fit is None or risk_fit is None:
        raise ValueError(f"The cohort of --seed {seed} has too few participants for a measure.")
    progression = progression_fit.measure
    measures = (indices_fit.measure, progression, risk_fit.measure)

    classes = {"CN": 2, "MCI": 10, "AD": 2}
    trial = encoder.encode(replace(design, subjects=350, seed=seed + 103, classes=classes, scans=2))
    scores = score_cohort(measures, trial).filter(regex="^(?!risk_)")
    scores["statistical_roi"] = compute_roi_scores(training, trial)
    print_change_metrics(progression, trial, scores)

    mci_cohorts = [
        encoder.encode(replace(design, seed=seed + offset, visits=visits), baseline_mci_only=True)
        for offset, visits in ((100, 3), (101, 1), (102, 1))
    ]
    scores = pd.concat(score_cohort(measures, cohort) for cohort in mci_cohorts)
    print_prognosis_metrics(mci_cohorts, scores)
    print_table(f"{PERMUTATION_COUNT} outcome permutations", compute_null_concordance(training))

    stable_design = replace(design, subjects=90, seed=seed + 104, scans=2, progression=False)
    null_rates = compute_null_rates(progression, encoder.encode(stable_design))
    print_table("No true progression: the refitted score and the saved one", null_rates)


if __name__ == "__main__":
    main()
