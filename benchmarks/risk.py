"""Calibration of the risks over many training cohorts, without images.

python -m benchmarks.risk [--cohorts N]

Each cohort's z0 is its true severity with noise. A model is fitted to each cohort, and tested on
the participants of all the others.
"""

import argparse

import numpy as np
import pandas as pd

from benchmarks.models import build_study_design
from bids_petvae.measures.fitting_inputs import MeasureInputs
from bids_petvae.measures.risk import RISK_YEARS, Risk
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import draw_visits, select_scanned_visits
from bids_petvae.stats import survival
from bids_petvae.stats.survival import SurvivalOutcomes

_SEVERITY_NOISE_STD = 0.17  # gives the C-index of z0 in benchmarks.course
_GROUPS = ("all", "lowest tertile", "middle tertile", "highest tertile")


def fit_cohort(seed: int) -> tuple[Risk, pd.DataFrame]:
    """Return the model of cohort ``seed``, and its outcomes with ``z0`` and out-of-fold risks."""
    design = CohortDesign(210, seed, {"MCI": 1}, visits=1, variants=True)
    study = build_study_design(design, select_scanned_visits(draw_visits(design)))
    noise = np.random.default_rng(seed).normal(0, _SEVERITY_NOISE_STD, len(study.table))
    z0 = 2 * (study.table.severity + noise) - 1
    fit = Risk.fit(MeasureInputs(study, np.empty(0), z0.to_numpy()[:, None], 0))
    assert fit and fit.out_of_fold_scores is not None
    outcomes = study.variables.conversion.build_table(study.table).query("years > 0")
    return fit.measure, outcomes.join(fit.out_of_fold_scores).assign(z0=z0, seed=seed)


def compute_observed_risks(table: pd.DataFrame) -> np.ndarray:
    """Return the cumulative incidence in ``table`` at each horizon."""
    outcomes = SurvivalOutcomes.from_table(table)
    return np.array([survival.compute_observed_risk(outcomes, t)[0] for t in RISK_YEARS.values()])


def compute_errors(measure: Risk, table: pd.DataFrame) -> np.ndarray:
    """Return the mean risk of ``measure`` minus that observed in ``table``: (groups, horizons)."""
    tertiles = pd.qcut(table.z0, 3, labels=False)
    groups = [table, *(rows for _, rows in table.groupby(tertiles))]
    predicted = [measure.predict_risks(rows[["z0"]].to_numpy()).mean(0) for rows in groups]
    return np.array(predicted) - [compute_observed_risks(rows) for rows in groups]


def main() -> None:
    """Print the calibration errors in other cohorts, and in each model's own."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=40, help="number of training cohorts")
    fits = [fit_cohort(seed) for seed in range(parser.parse_args().cohorts)]
    pooled = pd.concat(table for _, table in fits)
    errors = np.array(
        [compute_errors(fit[0], pooled[pooled.seed != seed]) for seed, fit in enumerate(fits)]
    )
    own_errors = np.array(
        [table[list(RISK_YEARS)].mean() - compute_observed_risks(table) for _, table in fits]
    )
    print(f"Observed in {len(pooled)} participants:", compute_observed_risks(pooled).round(3))
    print(pd.DataFrame(errors.mean(0), list(_GROUPS), list(RISK_YEARS)).round(3))
    print("SD of the mean error between training cohorts:", errors[:, 0].std(0).round(3))
    print("Fraction of the models within 0.03:", (np.abs(errors[:, 0]) < 0.03).mean(0))
    print("Largest out-of-fold error in the model's cohort:", np.abs(own_errors).max(0).round(3))


if __name__ == "__main__":
    main()
