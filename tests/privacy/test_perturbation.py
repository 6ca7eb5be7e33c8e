"""Differencing attacks on two models whose cohorts differ by one participant."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file
from scipy import ndimage

from bids_petvae import load_model
from bids_petvae.measures.fdg_indices import get_pattern_mask, smooth_and_subsample
from bids_petvae.model.card_metrics import summarize_cohort
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.networks.trajectory_vae.regional_features import CHANNEL_COUNT
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.saved_model import read_saved_model
from bids_petvae.privacy.cohort_seed import compute_cohort_seed
from bids_petvae.privacy.fingerprints import compute_fingerprint, get_fingerprint_mask
from bids_petvae.privacy.perturbation import perturb_normative_model, perturb_voxelwise_model
from bids_petvae.space.coarse_grid import CoarseGrid
from bids_petvae.space.local_means import compute_local_means
from bids_petvae.space.standard import compute_standard_uptake, get_standard_mask
from bids_petvae.space.surface import standard_surface
from bids_petvae.space.tissue_uptake import estimate_tissue_uptake
from bids_petvae.space.volume_stacks import unmask_values
from bids_petvae.stats.disease_mixture import compute_parcel_components
from bids_petvae.stats.normative_model import NormativeModel, fit_winsorized_model
from tests.privacy.preprocessed_scans import GRID, load_preprocessed_scans
from tests.runs import edit_tsv, read_group_table, read_tsv, run_cli

MIN_MAP_SIZE = 500  # a shorter row cannot hold an image
OPTIONS = ("--resolution", 4, "--epochs", 1, "--inner-folds", 2, "--analysis", "associations")


def load_model_arrays(directory):
    return {k: v for path in directory.glob("*.safetensors") for k, v in load_file(path).items()}


def load_exact_arrays(output_directory):
    return load_file(read_saved_model(OutputPaths(output_directory)).exact_paths["norms"])


def convert_to_images(change, extractor):
    """Convert an array over the control points, or over their left half, to coarse images."""
    point_count = len(extractor.positions)
    if change.shape[-3:] == extractor.control_point_mask.shape:
        change = change[..., extractor.control_point_mask.numpy()]
    if not change.ndim or change.shape[-1] not in (
        point_count // 2,
        point_count,
        CHANNEL_COUNT * point_count,
    ):
        return change
    rows = torch.tensor(change).reshape(
        -1, point_count if change.shape[-1] == point_count else point_count // 2
    )
    if rows.shape[1] < point_count:
        rows = extractor.hemispheres.merge_hemispheres(torch.stack([rows, 0 * rows], dim=1))
    return extractor.compute_template_change(rows).numpy()


def list_representations(volume, mask):
    """List ``volume`` in each space that a stored map can have: a 3D mask or None, and values."""
    coarse = CoarseGrid(mask, GRID.resolution)
    coarse_mask = coarse.mask.numpy()
    uptake = compute_standard_uptake(volume, GRID, np.eye(4))
    representations = [
        (mask, volume[mask]),
        (coarse_mask, coarse.downsample(volume[None])[0].numpy()[coarse_mask]),
        (get_fingerprint_mask(), np.nan_to_num(compute_fingerprint(volume, GRID))),
    ]
    for values in (uptake, estimate_tissue_uptake(uptake)):
        components = compute_parcel_components(values[None], 1)[0]
        representations += [
            (get_standard_mask(), values),
            (get_pattern_mask(), smooth_and_subsample(values)),
            (standard_surface().mask, standard_surface().compute_peak(values)),
            (None, compute_local_means(values[None])[0]),
            *((None, component) for component in (*components, components.ravel())),
        ]
    return representations


def select_maps(change, mask, size):
    """Return the (maps, ``size``) rows of ``change``, or None if it is not in this space."""
    if change.shape[-1:] == (size,):
        return change.reshape(-1, size)
    if mask is not None and (change.shape[-3:] == mask.shape or change.shape[-1:] == (mask.size,)):
        return change.reshape(-1, mask.size)[:, mask.ravel()]
    return None


def correlate_map(values, mask, residual):
    candidates = [values]
    if mask is not None:
        volume = unmask_values(values, mask)
        candidates += [ndimage.gaussian_filter(volume, sigma)[mask] for sigma in (1, 2)]
    return max(abs(np.corrcoef(candidate, residual)[0, 1]) for candidate in candidates)


def compute_attack_correlations(first, second, scan, mean_scan, mask, extractor):
    """Return the highest correlation of each array's difference with the residual of ``scan``.

    An array that could hold an image, but is in no known space, gets infinity.
    """
    pairs = zip(
        list_representations(scan, mask), list_representations(mean_scan, mask), strict=True
    )
    spaces = [(space, values - mean) for (space, values), (_, mean) in pairs]
    correlations = {}
    for name in first.keys() & second.keys():
        if first[name].shape != second[name].shape or first[name].dtype.kind != "f":
            continue
        if name.endswith(".ends"):  # Two censoring bounds, which may be infinite.
            continue
        change = convert_to_images(first[name].astype(np.float32) - second[name], extractor)
        attacks = []
        for space, residual in spaces:
            maps = (
                select_maps(change, space, len(residual)) if len(residual) >= MIN_MAP_SIZE else None
            )
            if maps is not None:
                attacks += [0, *(correlate_map(row, space, residual) for row in maps if row.std())]
        if attacks or max(change.shape, default=0) >= MIN_MAP_SIZE:
            correlations[name] = max(attacks, default=np.inf)
    return correlations


def test_model_arrays_resist_differencing_attack(
    large_bids_directory, large_output_directory, tmp_path
):
    truth = read_tsv(large_bids_directory / "sourcedata/truth/truth.tsv").drop_duplicates(
        "participant_id"
    )
    splits = read_group_table(large_output_directory, "latents").drop_duplicates("participant_id")
    participants = splits[["participant_id", "split"]].merge(truth)
    withdrawn = (
        participants.query("split == 'train' and diagnosis == 'CN'").sort_values("age").iloc[-1]
    )
    output_directory = shutil.copytree(large_output_directory, tmp_path / "output")
    participants[["participant_id", "split"]].to_csv(tmp_path / "split.tsv", sep="\t", index=False)
    reduced_bids_directory = shutil.copytree(large_bids_directory, tmp_path / "bids")
    shutil.rmtree(reduced_bids_directory / withdrawn.participant_id)
    for path in (reduced_bids_directory / "participants.tsv", tmp_path / "split.tsv"):
        edit_tsv(path, lambda rows: rows[rows.participant_id != withdrawn.participant_id])
    run_cli(
        reduced_bids_directory,
        output_directory,
        "group",
        *OPTIONS,
        "--split",
        tmp_path / "split.tsv",
        "--overwrite",
    )

    intensity = load_model(output_directory / "group/model").intensity
    scans, volumes = load_preprocessed_scans(large_output_directory)
    inputs = np.array(list(map(intensity, volumes)), np.float32)
    withdrawn_scan = inputs[scans.participant_id == withdrawn.participant_id][0]
    model_arrays = (
        load_model_arrays(directory / "group/model")
        for directory in (large_output_directory, output_directory)
    )
    extractor = load_model(output_directory / "group/model").vae.trajectory_vae.feature_extractor
    correlations = compute_attack_correlations(
        *model_arrays, withdrawn_scan, inputs.mean(0), intensity.mask, extractor
    )
    assert {
        "typical",
        "cohort_mean",
        "norms.voxels_by_age.slope",
        "norms.residual.mean",
    } <= correlations.keys()
    assert {"vae.closed_form.reading", "vae.closed_form.parts.filters"} <= correlations.keys()
    assert not {name: r for name, r in correlations.items() if r >= 0.3}
    # The positive control: the same attack succeeds on the models without noise.
    exact_arrays = map(load_exact_arrays, (large_output_directory, output_directory))
    exact_correlations = compute_attack_correlations(
        *exact_arrays, withdrawn_scan, inputs.mean(0), intensity.mask, extractor
    )
    for name in ("norms.voxels.mean", "norms.surface.mean", "measures.indices.controls_mean"):
        assert exact_correlations[name] > 0.3


def draw_smooth_maps(rng, count):
    white = rng.standard_normal((count, 24, 24, 24), np.float32)
    return ndimage.gaussian_filter(white, (0, 1, 1, 1), mode="wrap").reshape(count, -1)


def fit_perturbed_model(maps, mask, rng, ages):
    return perturb_voxelwise_model(fit_winsorized_model(lambda: maps, ages), maps, mask, rng, ages)


@pytest.mark.parametrize("count", [12, 40])
def test_fit_perturbed_map_norm_masks_infarct_and_stays_calibrated(count):
    rng = np.random.default_rng(count)
    mask = np.ones((24, 24, 24), bool)
    ages = rng.normal(70, 7, count + 60)
    maps = draw_smooth_maps(rng, len(ages)) + 0.005 * (ages[:, None] - 70)
    model = fit_perturbed_model(maps[1:count], mask, rng, ages[1:count])
    new = list(zip(maps[count:], ages[count:], strict=True))
    assert np.std([model.compute_z(values, age) for values, age in new]) == pytest.approx(
        1, abs=0.08
    )
    assert np.std(model.drop_covariate().compute_z(maps[count:])) == pytest.approx(1, abs=0.1)
    maps[0, :500] -= 1
    other = fit_perturbed_model(maps[:count], mask, rng, ages[:count])
    for name in ("mean", "slope", "residual_std"):
        change = getattr(other, name) - getattr(model, name)
        assert abs(np.corrcoef(change, maps[0])[0, 1]) < 0.3


def test_perturb_normative_model_masks_covariate_and_value():
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(300):
        x = rng.normal(size=31)
        y = 20 + 8 * x + rng.normal(0, 5, 31)
        full, reduced = (
            perturb_normative_model(NormativeModel.fit(y[start:], x[start:]), rng)
            for start in (0, 1)
        )
        changes = [
            getattr(full, name) - getattr(reduced, name)
            for name in ("covariate_mean", "mean", "count")
        ]
        rows.append([x[0], y[0], *changes, full.compute_z(20 + 8 + rng.normal(0, 5), 1)])
    x, y, x_mean, mean, count, z = np.array(rows).T
    assert np.corrcoef(x, x_mean)[0, 1] < 0.3
    assert np.corrcoef(y, mean)[0, 1] < 0.3
    assert np.mean(count == 1) < 0.25
    assert z.std() == pytest.approx(1, abs=0.1)


def test_summarize_cohort_suppresses_small_counts_deterministically():
    rng = np.random.default_rng(0)
    participants = pd.DataFrame(
        {
            "participant_id": range(43),
            "diagnosis": ["CN"] * 21 + ["AD"] * 20 + ["CJD"] * 2,
            "sex": ["F"] * 42 + ["M"],
            "site": "A",
            "age": rng.normal(70, 7, 43),
        }
    )
    cohort = TrainingCohort(
        rng.random((43, 4, 4, 4)), participants, (), (), np.ones((4, 4, 4), bool), 4
    )
    split = np.array(["train"] * 40 + ["test"] * 3, object)

    def summarize(cohort):
        return summarize_cohort(cohort, split, compute_cohort_seed(cohort))

    metrics = {row["figure"]: row["value"] for row in summarize(cohort)}
    assert not {"diagnosis: CJD", "sex: M", "split: test"} & metrics.keys()
    counts = [value for value in metrics.values() if isinstance(value, int)]
    assert len(counts) == 6
    assert all(count >= 5 and count % 5 == 0 for count in counts)
    assert summarize(cohort) == summarize(cohort)
    other = replace(cohort, volumes=cohort.volumes + 1)
    assert summarize(other) != summarize(cohort)
