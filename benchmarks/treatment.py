"""Coverage and false-positive rates of the treatment analysis, over many simulated trials.

python -m benchmarks.treatment [--trials N]
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import ndimage

from bids_petvae.stats import treatment_effects

ARMS = ["placebo", "drug"]
SLOWING_FRACTION = 0.5
_MAP_SHAPE = (12, 12, 6)
_PERMUTATION_COUNT = 99


@dataclass(frozen=True)
class Scenario:
    """The size of each of ``ARMS``, and the planned follow-up visits in years.

    The mean annual worsening is about 1, and ``noise_std`` is the error of one measurement.
    ``dropout`` is each arm's probability of leaving after a follow-up visit.
    """

    arm_sizes: tuple[int, int]
    visit_years: tuple[float, ...]
    noise_std: float = 0.7
    dropout: tuple[float, float] = (0.15, 0.15)


SCENARIOS = {
    "15 per arm, one follow-up": Scenario((15, 15), (1,)),
    "50 per arm, three follow-ups": Scenario((50, 50), (0.5, 1, 2)),
    "20 and 60, unequal dropout": Scenario((20, 60), (0.5, 1, 2), dropout=(0.5, 0.1)),
}


def simulate_trial(scenario: Scenario, slowing: float, rng: np.random.Generator) -> pd.DataFrame:
    """Draw a ``score`` at uneven visits. The drug multiplies each rate by 1 - ``slowing``.

    Rates are skewed and higher at a worse baseline. Dropout is more likely after a high score.
    """
    arm_indices = np.repeat([0, 1], scenario.arm_sizes)
    shape = (len(arm_indices), len(scenario.visit_years) + 1)
    years = np.r_[0, scenario.visit_years] * rng.uniform(0.85, 1.15, shape)
    severity = rng.normal(size=len(arm_indices))
    rates = rng.lognormal(0.3 * severity - 0.15, 0.45) * (1 - slowing * arm_indices)
    scores = 3 * severity[:, None] + rates[:, None] * years
    scores += rng.normal(0, scenario.noise_std, shape)
    dropout = np.take(scenario.dropout, arm_indices)[:, None] * np.where(scores > 0, 1.5, 0.5)
    is_last = (rng.random(shape) < dropout) & (years > 0)
    is_attended = is_last.cumsum(1) - is_last == 0
    participants, _ = np.nonzero(is_attended)
    return pd.DataFrame(
        {
            "participant_id": participants,
            "arm": np.take(ARMS, arm_indices[participants]),
            "years": years[is_attended],
            "score": scores[is_attended],
        }
    )


def _fit_trial(table: pd.DataFrame) -> treatment_effects.TreatmentModel:
    changes = treatment_effects.compute_changes_from_baseline(table, table.score)
    covariates = pd.DataFrame(index=table.participant_id.unique())
    model = treatment_effects.fit_treatment_model(changes, ARMS, covariates)
    assert model
    return model


def measure_error_rates(scenario: Scenario, trial_count: int, seed: int) -> dict[str, float]:
    """Return the coverage of a planted slowing, and the false-positive rate without one."""
    rng = np.random.default_rng(seed)
    slowings = []
    p_values = []
    for _ in range(trial_count):
        treated_model = _fit_trial(simulate_trial(scenario, SLOWING_FRACTION, rng))
        slowings.append(treated_model.estimate_slowing("drug"))
        null_model = _fit_trial(simulate_trial(scenario, 0, rng))
        p_values.append(null_model.estimate_difference("drug").p)
    values, ci_low, ci_high = np.array(slowings).T / 100
    is_covered = (ci_low <= SLOWING_FRACTION) & (ci_high >= SLOWING_FRACTION)
    return {
        "median_slowing": float(np.nanmedian(values)),
        "coverage": float(is_covered.mean()),
        "false_positives": float(np.mean(np.array(p_values) < 0.05)),
    }


def measure_map_false_positives(scenario: Scenario, trial_count: int, seed: int) -> float:
    """Return the fraction of trials without an effect in which any voxel is significant."""
    rng = np.random.default_rng(seed)
    pattern = np.zeros(_MAP_SHAPE)
    pattern[:4, :6] = 0.3
    false_positive_count = 0
    for trial_index in range(trial_count):
        table = simulate_trial(scenario, 0, rng)
        noise = ndimage.gaussian_filter(rng.normal(size=(len(table), *_MAP_SHAPE)), (0, 1, 1, 1))
        volumes = noise / noise.std() - np.multiply.outer(table.score.to_numpy(), pattern)
        values = volumes.reshape(len(table), -1)
        years = table.years.to_numpy()
        rates = [
            treatment_effects.compute_slope_weights(years[rows]) @ values[rows]
            for rows in table.groupby("participant_id").indices.values()
        ]
        is_treated = table.drop_duplicates("participant_id").arm.eq("drug").to_numpy()
        fit = treatment_effects.compare_rate_maps(
            np.array(rates), is_treated, np.empty((len(rates), 0)), _PERMUTATION_COUNT, trial_index
        )
        false_positive_count += fit["pFWE"].min() <= 0.05
    return false_positive_count / trial_count


def main() -> None:
    """Print the error rates of each scenario."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500, help="trials per scenario")
    trial_count = parser.parse_args().trials
    for seed, (name, scenario) in enumerate(SCENARIOS.items()):
        rates = measure_error_rates(scenario, trial_count, seed)
        rates["map_false_positives"] = measure_map_false_positives(scenario, trial_count, seed)
        print(name, {metric: round(float(value), 3) for metric, value in rates.items()}, flush=True)


if __name__ == "__main__":
    main()
