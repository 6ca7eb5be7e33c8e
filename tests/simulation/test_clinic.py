from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

from bids_petvae.cli import simulate as cli
from bids_petvae.io.splits import read_split
from bids_petvae.simulation import clinic_disease, heads
from bids_petvae.simulation.clinic_participants import split_by_head
from bids_petvae.simulation.clinic_scans import render_clinic_scan
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import draw_visits
from bids_petvae.space.anatomy import REPORTED_REGIONS, compute_label_fractions, get_region_labels
from tests.runs import read_tsv


@pytest.fixture(scope="module")
def clinic_visits(placeholder_directory):
    classes = {"CN": 87, "AD": 156, "bvFTD": 72}
    design = CohortDesign(450, classes=classes, anatomy=placeholder_directory, years=0, scans=1)
    return draw_visits(design)


def compute_losses(visit, **changes):
    state = clinic_disease.compute_disease_state(visit | changes, 0)
    return pd.Series(clinic_disease.compute_regional_losses(state))


def test_clinic_has_mild_disease_and_weak_score(clinic_visits):
    patient_losses = clinic_visits.total_loss[clinic_visits.diagnosis != "CN"]
    assert (patient_losses < 0.01).mean() == pytest.approx(1 / 3, abs=0.07)
    assert (patient_losses > 0.04).mean() == pytest.approx(1 / 4, abs=0.07)
    assert clinic_visits.total_loss.corr(clinic_visits.MMSE) == pytest.approx(-0.4, abs=0.1)
    assert clinic_visits.MMSE.isna().mean() == pytest.approx(1 / 4, abs=0.06)


def test_split_by_head_keeps_mirror_images_together(clinic_visits):
    visits = clinic_visits.merge(split_by_head(clinic_visits, 0))
    assert visits.mirrored.sum() == 150
    assert (visits.groupby("head").split.nunique() == 1).all()
    assert (visits.split == "test").mean() == pytest.approx(0.2, abs=0.04)


def test_regional_losses_average_to_total_and_follow_asymmetry(clinic_visits):
    visit = clinic_visits.iloc[0].to_dict() | {"pathology": "AD", "copathology": "none"}
    losses = compute_losses(visit, total_loss=0.05, asymmetry=-2.0)
    labels = [region.label for region in REPORTED_REGIONS]
    is_cerebral = np.isin(labels, get_region_labels(clinic_disease.CEREBRAL_GRAY_MATTER))
    volumes = compute_label_fractions()[labels].sum(1) * is_cerebral
    assert np.average(losses, weights=volumes) == pytest.approx(0.05, rel=1e-3)
    assert losses.max() <= 0.3
    assert losses.filter(like="Left").sum() > 3 * losses.filter(like="Right").sum()


def test_rendered_loss_matches_truth_under_true_labels(clinic_visits, head_directory):
    head = heads.load_head(head_directory / "atlas.nii", is_mirrored=True)
    visit = clinic_visits.iloc[0].to_dict() | {"pathology": "AD", "site": "A", "asymmetry": 2.0}
    labels = [region.label for region in REPORTED_REGIONS]
    means = []
    for total_loss in (1e-5, 0.06):
        state = clinic_disease.compute_disease_state(visit | {"total_loss": total_loss}, 0)
        scan = render_clinic_scan(visit, head, state, CohortDesign(voxel_size=3))
        to_scan = np.linalg.solve(scan.image.affine, scan.labels.affine)
        uptake = ndimage.affine_transform(
            scan.image.get_fdata(), to_scan, output_shape=scan.labels.shape, order=1
        )
        means.append(ndimage.mean(uptake, np.asarray(scan.labels.dataobj), labels))
    measured_losses = 1 - means[1] / means[0]
    slope, _ = np.polyfit(compute_losses(visit, total_loss=0.06), measured_losses, 1)
    assert np.corrcoef(compute_losses(visit, total_loss=0.06), measured_losses)[0, 1] > 0.9
    assert 0.6 < slope < 1.1


def test_clinic_participants_progress_and_convert(placeholder_directory):
    visits = draw_visits(CohortDesign(60, classes={"MCI": 1}, anatomy=placeholder_directory))
    assert (visits.groupby("person").total_loss.diff().dropna() > 0).all()
    assert 10 < visits[visits.diagnosis == "AD"].person.nunique() < 50


def test_arm_slows_total_loss_by_planted_fraction(placeholder_directory):
    design = CohortDesign(40, classes={"MCI": 1}, anatomy=placeholder_directory)
    untreated = draw_visits(design)
    trial = draw_visits(replace(design, arms={"placebo": 0, "drug": 0.5}))
    ratios = (
        trial.groupby("person").total_loss.diff() / untreated.groupby("person").total_loss.diff()
    )
    expected_ratios = trial.arm.map({"placebo": 1, "drug": 0.5}).where(trial.visit > 0)
    np.testing.assert_allclose(ratios, expected_ratios)
    assert trial.drop_duplicates("person").arm.value_counts().tolist() == [20, 20]


@pytest.mark.validation
def test_cli_writes_clinic_with_truth(head_directory, tmp_path):
    options = ["--subjects", "2", "--classes", "AD", "--scans", "2", "--voxel-size", "4"]
    options += ["--switch-rate", "1", "--arms", "placebo", "drug:0.5", "--scanner-effects"]
    assert cli.main([str(tmp_path), "--anatomy", str(head_directory), *options]) == 0
    directory = tmp_path / "sourcedata" / "truth"
    truth = read_tsv(directory / "truth.tsv")
    assert list(read_tsv(directory / "regional_loss.tsv").scan) == list(truth.scan)
    assert len(set(read_split(directory / "split.tsv", truth.participant_id).values())) == 1
    assert set(read_tsv(tmp_path / "participants.tsv").arm) == {"placebo", "drug"}
    assert read_tsv(tmp_path / "sub-0001" / "sub-0001_sessions.tsv").site.nunique() == 2
    for scan, site in zip(truth.scan, truth.site, strict=True):
        (sidecar_path,) = tmp_path.glob(f"sub-*/*/pet/{scan}_pet.json")
        assert pd.read_json(sidecar_path, typ="series").ManufacturersModelName == site
    assert nib.load(directory / "pattern-AD.nii.gz").get_fdata().min() < -0.05


@pytest.mark.parametrize(
    "options",
    [("--subjects", "3"), ("--variants",), ("--tracer", "PIB"), ("--switch-rate=1", "--sites=A")],
)
def test_cli_rejects_invalid_clinic_before_writing(head_directory, tmp_path, options):
    arguments = [str(tmp_path), "--anatomy", str(head_directory), "--subjects", "2", *options]
    assert cli.main(arguments) == 64
    assert not any(tmp_path.iterdir())
