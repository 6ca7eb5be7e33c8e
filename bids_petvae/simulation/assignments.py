"""Trial arms and changes of scanner. Each has its own random stream, so nothing else changes."""

import numpy as np
import pandas as pd

from bids_petvae.simulation.design import CohortDesign


def assign_arms(diagnoses: np.ndarray, design: CohortDesign) -> list[str | None]:
    """Randomize patients evenly to ``design.arms``, within their baseline ``diagnoses``.

    Controls have no arm.
    """
    rng = np.random.default_rng([design.seed, 7])
    order = np.lexsort((rng.random(len(diagnoses)), diagnoses))
    names = list(design.arms)
    return [
        None if diagnosis == "CN" else names[rank % len(names)]
        for diagnosis, rank in zip(diagnoses, np.argsort(order), strict=True)
    ]


def switch_scanners(visits: pd.DataFrame, design: CohortDesign) -> pd.DataFrame:
    """Move ``design.switch_rate`` of the participants with several scans to another site.

    A participant moves once, at a random scan after the first in ``visits``, and stays there.
    """
    rng = np.random.default_rng([design.seed, 8])
    scanned_visits = visits[visits.scanned] if "scanned" in visits else visits
    last_scans = scanned_visits.groupby("person").last()
    candidates = last_scans.index[last_scans.visit > 0]
    switch_count = round(design.switch_rate * len(candidates))
    visits = visits.copy()
    for person in rng.permutation(candidates)[:switch_count]:
        other_sites = [site for site in design.sites if site != last_scans.site[person]]
        first_visit = rng.integers(1, last_scans.visit[person] + 1)
        is_moved = (visits.person == person) & (visits.visit >= first_visit)
        visits.loc[is_moved, "site"] = rng.choice(other_sites)
    return visits
