"""z0 against the standard measures, and regional z: 600 training and 1,200 test participants.

python -m benchmarks.indices --anatomy FDG.nii.gz --scratch DIR
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from benchmarks.cohorts import CLEAR_DISEASE_SEVERITY, load_cohort
from benchmarks.models import build_study_design, build_training_cohort, fit_normalizer
from benchmarks.options import build_cohort_parser
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.measures import regional_z
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES, Indices
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.reference_level import divide_by_spared_level, fit_level_norm
from bids_petvae.privacy.shared_copy import Perturber
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.space.grid import Grid
from bids_petvae.space.standard import StandardScan, compute_standard_uptake
from bids_petvae.space.tissue_uptake import estimate_tissue_uptake
from bids_petvae.stats.cross_validation import select_first_scans_in_classes
from bids_petvae.stats.paired_comparison import compare_classifications, compare_correlations

CONTROL_COUNTS = (15, 50, 200)
MAX_WITHDRAWAL_COUNT = 50


def compare_with_indices(scores: pd.DataFrame, truth: pd.DataFrame) -> pd.DataFrame:
    """Return the metrics of z0 and each measure in ``scores``, and their paired differences.

    Each score is signed to increase with the severity in ``truth``.
    """
    rows = {}
    for name in scores.columns.intersection(list(STANDARD_MEASURES)):
        pair = scores[["z0", name]]
        pair = pair * np.sign(pair.corrwith(truth.severity))
        rows["r", name] = compare_correlations(pair.to_numpy(), truth.severity.to_numpy(), 0)
        for diagnosis in ("AD", "MCI"):
            is_selected = truth.diagnosis.isin(["CN", diagnosis])
            labels = (truth.diagnosis[is_selected] == diagnosis).to_numpy(int)
            ranks = pair[is_selected].rank(pct=True).to_numpy()
            rows[f"AUC, {diagnosis}", name] = compare_classifications(labels, ranks, 0)["auc"]
    return pd.DataFrame(list(rows.values()), pd.MultiIndex.from_tuples(rows)).sort_index()


def evaluate_regional_z(
    values: np.ndarray, ages: np.ndarray, scans: Sequence[StandardScan], truth: pd.DataFrame
) -> dict[str, float]:
    """Fit regional norms to controls' ``values`` and ``ages``, and test on ``scans`` and ``truth``.

    The withdrawal metrics correlate a control's values with the change that removing it causes.
    """
    perturber = Perturber(np.zeros(1))
    norm = perturber.perturb(regional_z.fit_regional_norm(values, ages))
    assert norm is not None and norm.by_age is not None
    tables = [
        regional_z.build_region_table(scan, None, norm, age)
        for scan, age in zip(scans, truth.age, strict=True)
    ]
    z = np.array([table["z"] for table in tables])
    asymmetry_z = np.array([table["asymmetry_z"] for table in tables])
    is_control = (truth.diagnosis == "CN").to_numpy()
    is_affected = (truth.severity > CLEAR_DISEASE_SEVERITY).to_numpy()
    is_abnormal = z < -regional_z.ABNORMAL_REGION_Z
    standardized = (values - values.mean(0)) / values.std(0)
    correlations = []
    for row in range(min(len(values), MAX_WITHDRAWAL_COUNT)):
        refit = regional_z.fit_regional_norm(np.delete(values, row, 0), np.delete(ages, row))
        refit = perturber.perturb(refit)
        assert refit is not None and refit.by_age is not None
        mean_change = (norm.by_age.mean - refit.by_age.mean) / values.std(0)
        correlations.append(np.corrcoef(mean_change, standardized[row])[0, 1])
    return {
        "controls' SD of z": z[is_control].std(),
        "controls' SD of asymmetry_z": np.nanstd(asymmetry_z[is_control]),
        "abnormal regions per control": is_abnormal[is_control].sum(1).mean(),
        "expected false positives": regional_z.compute_expected_false_positives(tables[0]),
        "controls with an abnormal region": is_abnormal[is_control].any(1).mean(),
        "affected patients with an abnormal region": is_abnormal[is_affected].any(1).mean(),
        "withdrawal: mean r": np.mean(correlations),
        "withdrawal: maximum r": np.max(correlations),
    }


def main() -> None:
    """Print the paired comparisons, and the regional z metrics for ``CONTROL_COUNTS``."""
    options = build_cohort_parser(__doc__, seed=101).parse_args()
    design = CohortDesign(600, options.seed, anatomy=options.anatomy, variants=True)
    volumes, truth = load_cohort(design, options.scratch)
    study_design = build_study_design(design, truth)
    normalizer = fit_normalizer(volumes)
    cohort = build_training_cohort(volumes, study_design.table, normalizer)
    vae, latents = cohort.fit(TrainingSettings(), study_design.split, encoder_only=True)
    uptake = np.array([_compute_uptake(volume) for volume in np.asarray(cohort.volumes)])
    indices_fit = Indices.fit(MeasureInputs(study_design, uptake, latents, 0))
    assert indices_fit is not None
    del cohort

    rows = []
    scans = []
    tables = []
    for seed in (design.seed + 1, design.seed + 2):
        volumes, table = load_cohort(replace(design, seed=seed, visits=1), options.scratch)
        tables.append(table)
        for volume in volumes:
            normalized = normalizer(volume).astype(np.float32)
            is_outside_fov = normalizer.mask & (volume == 0)
            (scan_latents,) = vae.transform(np.where(is_outside_fov, np.nan, normalized)[None])
            tissue_uptake = estimate_tissue_uptake(_compute_uptake(normalized))
            scan = StandardScan(tissue_uptake, np.ones(uptake.shape[1], bool))
            scores = indices_fit.measure.compute_scores(scan, scan_latents, np.nan)
            scans.append(scan)
            rows.append({"z0": scan_latents[0]} | scores)
    truth = pd.concat(tables, ignore_index=True)
    print(
        f"{len(truth)} participants\n{compare_with_indices(pd.DataFrame(rows), truth).round(3)}\n"
    )

    controls = select_first_scans_in_classes(study_design.table.reset_index(drop=True), "CN")
    control_uptake = estimate_tissue_uptake(uptake[controls.index])
    level_norm = fit_level_norm(control_uptake)
    scans = [divide_by_spared_level(scan, level_norm) for scan in scans]
    control_scans = [replace(scans[0], uptake=values) for values in control_uptake]
    leveled = [divide_by_spared_level(scan, level_norm).uptake for scan in control_scans]
    values = regional_z.compute_regional_values(np.array(leveled), None)
    ages = controls.age.to_numpy()
    metrics = {
        count: evaluate_regional_z(values[:count], ages[:count], scans, truth)
        for count in CONTROL_COUNTS
    }
    print(pd.DataFrame(metrics).round(3))


def _compute_uptake(volume: np.ndarray) -> np.ndarray:
    return compute_standard_uptake(volume, Grid(), np.eye(4))


if __name__ == "__main__":
    main()
