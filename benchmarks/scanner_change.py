"""What a change of scanner does to the progression score, and to the size of a trial.

python -m benchmarks.scanner_change --anatomy LABEL_MAP_DIR --scratch DIR

A third of the participants change scanner. Their follow-up is also rendered on the first scanner,
with the same biology, which gives the change's effect and the same study without any change.
"""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.models import fit_normalizer
from benchmarks.options import build_cohort_parser
from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.clinical.variables import ClinicalVariables
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.config.tracers import FDG, get_tracer
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.progression import Progression
from bids_petvae.model.study_design import StudyDesign
from bids_petvae.model.visit_comparison import have_different_appearance
from bids_petvae.preprocessing.pipeline import preprocess_scan
from bids_petvae.preprocessing.visit_alignment import VisitAligner, compute_log_samples
from bids_petvae.simulation.clinic_disease import compute_disease_state
from bids_petvae.simulation.clinic_scans import render_clinic_scan
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.heads import load_head
from bids_petvae.simulation.participants import draw_visits, select_scanned_visits
from bids_petvae.simulation.visit_records import SimulatedVisit
from bids_petvae.space.grid import Grid
from bids_petvae.space.local_means import compute_local_means
from bids_petvae.space.standard import compute_standard_uptake
from bids_petvae.space.target import build_builtin_target
from bids_petvae.stats import change, statistical_roi

FOLD_COUNT = 4
CLASSES = {"CN": 42, "MCI": 50, "AD": 40}


def load_volume(visit: SimulatedVisit, design: CohortDesign, directory: Path) -> np.ndarray:
    """Return the registered scan of ``visit``, which is simulated unless ``directory`` has it."""
    path = directory / f"{visit['participant_id']}_{visit['visit']}_{visit['site']}.npy"
    if not path.exists():
        assert design.anatomy
        head = load_head(design.anatomy / visit["head"], visit["mirrored"])
        scan = render_clinic_scan(visit, head, compute_disease_state(visit, design.seed), design)
        result = preprocess_scan(
            scan.image, {}, build_builtin_target(), PreprocessingSettings(), get_tracer(FDG)
        )
        data = result.image.get_fdata(dtype=np.float32)
        directory.mkdir(parents=True, exist_ok=True)
        np.save(path, np.where(data == 0, 0, data / data.mean() + 1e-4).astype(np.float16))
    return np.load(path)


def load_uptake(
    visits: pd.DataFrame, design: CohortDesign, directory: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Return the resolution-matched standard uptake of ``visits``, and each one's blur."""
    volumes = np.array([load_volume(row, design, directory) for row in visits.to_dict("records")])
    normalizer = fit_normalizer(volumes, match_resolution=True)
    uptake = []
    blurs = []
    for volume in volumes:
        normalized, blur = normalizer.normalize_and_estimate_blur(volume)
        uptake.append(compute_standard_uptake(normalized, Grid(), np.eye(4)))
        blurs.append(blur)
    return np.array(uptake), np.array(blurs)


def fit_progression(visits: pd.DataFrame, uptake: np.ndarray) -> Progression:
    """Fit the score to ``visits``, whose index is their row of ``uptake``."""
    table = visits.assign(years=visits.visit.astype(float), mmse=visits.MMSE.astype(float))
    guides = (LatentTarget("mmse", -1, True),)
    variables = ClinicalVariables(table, guides, (), (), None, "CN", tuple(CLASSES), None, {}, [])
    design = StudyDesign(variables, table, np.full(len(table), "train", object), [])
    fit = Progression.fit(MeasureInputs(design, uptake[table.index], np.empty(0), 0))
    assert fit
    return fit.measure


def apply_longitudinal_combat(
    features: np.ndarray, visits: pd.DataFrame, training: pd.DataFrame
) -> np.ndarray:
    """Harmonize the ``features`` of all ``visits`` with scanner effects from ``training``.

    Each feature has a random intercept per participant, and each
    scanner has a shift and a residual scale that are shrunk across features. One ratio of the two
    variances serves all features, and the shrinkage takes one step.
    """
    sites = pd.get_dummies(visits.site, dtype=float).to_numpy()
    groups = pd.get_dummies(visits.baseline_diagnosis, dtype=float).to_numpy()
    covariates = np.c_[
        groups, groups * visits[["visit"]].to_numpy(), visits.age - visits.age.mean()
    ]
    design = np.c_[sites, covariates]
    rows = training.index.to_numpy()
    people = training.person.to_numpy()
    same_site = training.groupby("person").site.transform("nunique").to_numpy() == 1
    within = np.var(np.diff(features[rows[same_site]], axis=0)[::2], axis=0).mean() / 2
    between = features[rows].var(0).mean() - within
    covariance = np.eye(len(rows)) + between / within * (people[:, None] == people)
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    estimator = np.linalg.pinv(whitening @ design[rows]) @ whitening
    coefficients = estimator @ features[rows]
    site_count = sites.shape[1]
    centering = np.eye(site_count) - sites[rows].mean(0)
    shifts = centering @ coefficients[:site_count]

    residuals = pd.DataFrame(features - design @ coefficients)
    errors = (residuals - residuals.groupby(visits.person.to_numpy()).transform("mean")).to_numpy()
    error_std = np.sqrt(2) * errors[rows].std(0)
    shift_estimator = centering @ estimator[:site_count]
    noise_variances = ((shift_estimator @ covariance) * shift_estimator).sum(1, keepdims=True)
    standardized = shifts / error_std
    prior_means = standardized.mean(1, keepdims=True)
    prior_variances = standardized.var(1, keepdims=True)
    weights = prior_variances / (prior_variances + noise_variances)
    shifts = error_std * (prior_means + weights * (standardized - prior_means))
    counts = sites[rows].sum(0)[:, None]
    variances = sites[rows].T @ np.square(errors[rows]) / counts / errors[rows].var(0)
    mean_variances = variances.mean(1, keepdims=True)
    prior_counts = 2 * (1 + mean_variances**2 / variances.var(1, keepdims=True))
    variances = (prior_counts * mean_variances + counts * variances) / (prior_counts + counts)
    return features - sites @ shifts + errors * (sites @ variances**-0.5 - 1)


def compute_roi_scores(features: np.ndarray, training: pd.DataFrame) -> np.ndarray:
    """Score all ``features`` with the statistical ROI of the patients in ``training``."""
    rows = training.query("baseline_diagnosis != 'CN'").index
    regions = statistical_roi.fit_regions(
        features[rows[::2]], features[rows[1::2]], np.ones(len(rows) // 2)
    )
    return -statistical_roi.compute_roi_ratios(features, regions)


def score_pairs(visits: pd.DataFrame, uptake: np.ndarray, blurs: np.ndarray) -> pd.DataFrame:
    """Return the change between each two consecutive ``visits``, from fits to other heads."""
    aligner = VisitAligner(uptake.mean(0))
    aligned = [aligner.align_visits(pair) for pair in uptake.reshape(-1, 2, uptake.shape[1])]
    differences = {
        "progression": np.array([np.diff(pair.samples, axis=0)[0] for pair in aligned]),
        "without_alignment": np.diff(compute_log_samples(uptake), axis=0)[::2],
    }
    features = compute_local_means(uptake)
    pairs = visits[::2].assign(later_site=visits.site.to_numpy()[1::2]).reset_index(drop=True)
    pairs["is_switch"] = pairs.site != pairs.later_site
    pairs["is_detected"] = [
        have_different_appearance(pair.appearance, pair_blurs)
        for pair, pair_blurs in zip(aligned, blurs.reshape(-1, 2), strict=True)
    ]
    folds = pd.factorize(visits["head"])[0] % FOLD_COUNT
    for fold in range(FOLD_COUNT):
        training = visits[(folds != fold) & ~visits.is_counterfactual]
        is_test = folds[::2] == fold
        measure = fit_progression(training, uptake)
        for name, values in differences.items():
            pairs.loc[is_test, name] = values[is_test] @ measure.weights
        band = measure.compute_control_band(np.ones(len(pairs)), pairs.is_switch.to_numpy())
        pairs.loc[is_test, "upper_limit"] = band[1, is_test]
        harmonized = apply_longitudinal_combat(
            features, visits.assign(person=visits.index // 2), training
        )
        for name, values in (("roi", features), ("roi_after_combat", harmonized)):
            roi_changes = np.diff(compute_roi_scores(values, training))[::2]
            pairs.loc[is_test, name] = (
                roi_changes[is_test] / roi_changes[training.index[::2] // 2].std()
            )
    return pairs


def print_results(pairs: pd.DataFrame) -> None:
    """Print the effect of each change of scanner, and the trial sizes with and without any."""
    actual = pairs[~pairs.is_counterfactual].set_index("person")
    unswitched = pairs.drop_duplicates("person", keep="last").set_index("person").loc[actual.index]
    names = ["progression", "without_alignment", "roi", "roi_after_combat"]
    annual_changes = unswitched[names][actual.baseline_diagnosis == "AD"].mean()
    effects = ((actual[names] - unswitched[names]) / annual_changes)[actual.is_switch]
    rows = {"RMS effect, in years of AD": np.sqrt(np.square(effects).mean())}
    for first, second in combinations(sorted(set(actual.site)), 2):
        forward = effects.loc[(actual.site == first) & (actual.later_site == second)]
        backward = effects.loc[(actual.site == second) & (actual.later_site == first)]
        signed = pd.concat([forward, -backward])
        rows[f"Mean effect, {first} to {second} (n = {len(signed)})"] = signed.mean()
        rows[f"Its standard error, {first} to {second}"] = signed.sem()
    for label, table in (("a third switch", actual), ("no switch", unswitched)):
        for diagnosis in ("MCI", "AD"):
            changes = table[names][table.baseline_diagnosis == diagnosis]
            sizes = change.compute_sample_size_per_arm((changes.mean() / changes.std()).to_numpy())
            rows[f"Per arm in {diagnosis}, {label}"] = pd.Series(sizes, names)
    control_changes = unswitched[names][actual.baseline_diagnosis == "CN"].mean()
    rows["Controls' change, in years of AD"] = control_changes / annual_changes
    print(pd.DataFrame(rows).T.round(2).to_string())
    is_worse = actual.progression > actual.upper_limit
    print(
        "Called worse:",
        is_worse.groupby([actual.baseline_diagnosis, actual.is_switch]).agg(["sum", "size"]),
    )
    print("Detected from the images:", pairs.groupby("is_switch").is_detected.agg(["sum", "size"]))


def list_visits(design: CohortDesign) -> pd.DataFrame:
    """List the two scans of each participant, and then those of each switcher without a switch."""
    visits = select_scanned_visits(draw_visits(design))
    sites = visits.groupby("person").site
    switchers = visits.assign(site=sites.transform("first"))[sites.transform("nunique") > 1]
    tables = [visits.assign(is_counterfactual=False), switchers.assign(is_counterfactual=True)]
    return pd.concat(tables, ignore_index=True)


def main() -> None:
    """Print the results for the cohort of ``--seed``."""
    options = build_cohort_parser(__doc__, seed=1).parse_args()
    design = CohortDesign(sum(CLASSES.values()), options.seed, CLASSES, anatomy=options.anatomy)
    design = replace(design, heads="development", scans=2, scanner_effects=True, switch_rate=0.333)
    visits = list_visits(design)
    directory = options.scratch / f"scanner-change-{options.seed}"
    print_results(score_pairs(visits, *load_uptake(visits, design, directory)))


if __name__ == "__main__":
    main()
