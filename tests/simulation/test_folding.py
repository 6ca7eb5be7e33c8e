import numpy as np

from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.folding import draw_tissue_maps
from bids_petvae.space.target import load_tissue_maps


def test_folding_is_individual_and_averages_to_template():
    design = CohortDesign(individual_anatomy=True)
    template, _ = load_tissue_maps()
    is_mixed = (template > 0.3) & (template < 0.7)
    deviations = [
        (draw_tissue_maps({"person": person}, design)[0] - template)[is_mixed]
        for person in (1, 1, 2)
    ]
    np.testing.assert_array_equal(deviations[0], deviations[1])
    assert abs(np.corrcoef(deviations[1:])[0, 1]) < 0.1
    assert np.std(deviations) > 0.25
    assert abs(np.mean(deviations)) < 0.03
