"""A simulated cohort on a real mean image, laid out by Clinica's rules, with ADNI tables."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bids_petvae.io import storage
from tests.runs import (
    LOW_RESOLUTION_ARGS,
    read_group_table,
    read_truth,
    run_cli,
    simulate_cohort,
)

# One xdist group, so that the cohort is simulated once.
pytestmark = [pytest.mark.validation, pytest.mark.xdist_group("adni")]


def write_clinica_layout(simulated_directory, bids_directory):
    """Copy the scans under ADNI's labels, with no sidecar and the origin at the grid's center."""
    truth = read_truth(simulated_directory)
    truth["rid"] = truth.participant_id.str[4:].astype(int)
    truth["ptid"] = [f"011_S_{rid:04d}" for rid in truth.rid]
    truth["adni"] = "sub-ADNI" + truth.ptid.str.replace("_", "")
    for scan in truth.itertuples():
        (path,) = simulated_directory.rglob(f"{scan.scan}_pet.nii.gz")
        image = nib.as_closest_canonical(nib.load(path))
        sizes = np.array(image.header.get_zooms())
        affine = nib.affines.from_matvec(np.diag(sizes), -sizes * image.shape / 2)
        name = f"{scan.adni}_{scan.session_id}_trc-18FFDG_rec-coregiso8_pet.nii.gz"
        centered_image = nib.Nifti1Image(image.get_fdata(dtype=np.float32), affine)
        storage.write_image(
            bids_directory / scan.adni / scan.session_id / "pet" / name, centered_image
        )
    description = {"Name": "ADNI", "BIDSVersion": "1.7.0", "DatasetType": "raw"}
    storage.write_json(bids_directory / "dataset_description.json", description)
    return truth


def format_adnimerge(truth):
    months = truth.session_id.str[5:].astype(int)
    columns = {
        "RID": truth.rid,
        "PTID": truth.ptid,
        "SITE": 11 + pd.factorize(truth.site)[0],
        "VISCODE": [f"m{month:02d}" if month else "bl" for month in months],
        "AGE": truth.groupby("rid").age.transform("first"),
        "PTGENDER": truth.sex.map({"F": "Female", "M": "Male"}),
        "ABETA": np.where(truth.diagnosis == "CN", ">1700", "741.5"),
        "ADAS13": truth.adas13,
        "MMSE": truth.MMSE,
        "Hippocampus": truth.adni_hippocampus_vol,
        "WholeBrain": truth.adni_brain_vol,
        "DX": truth.diagnosis.replace({"AD": "Dementia"}),
        "Years_bl": months / 12,
    }
    return pd.DataFrame(columns).to_csv(index=False)


@pytest.fixture(scope="module")
def clinica_dataset(shared_data, tmp_path_factory):
    """Return the directory and the truth table of the simulated cohort in Clinica's layout."""
    root = tmp_path_factory.mktemp("clinica")
    anatomy_path = shared_data / "fdg" / "cnpet_fdg_template.nii.gz"
    simulate_cohort(root / "simulated", "--subjects", 24, "--visits", 2, "--anatomy", anatomy_path)
    return root / "bids", write_clinica_layout(root / "simulated", root / "bids")


def test_group_reaches_report_with_adnimerge_only(clinica_dataset, tmp_path):
    bids_directory, truth = clinica_dataset
    clinical = storage.write_text(tmp_path / "ADNIMERGE.csv", format_adnimerge(truth))
    options = ("--clinical", clinical, "--epochs", 2, "--analysis", "associations")
    output_directory = tmp_path / "out"
    run_cli(
        bids_directory,
        output_directory,
        "group",
        *LOW_RESOLUTION_ARGS,
        "--split",
        "50/20/30",
        *options,
    )

    scans = read_group_table(output_directory, "latents")
    assert list(scans.participant_id) == list(truth.adni)
    assert {"p_CN", "p_MCI", "p_Dementia"} < set(scans)
    baselines = truth[scans.split == "train"].drop_duplicates("rid")
    training = (
        read_group_table(output_directory, "demographics")
        .set_index(["split", "class"])
        .loc["train", "all"]
    )
    assert training.n_female == sum(baselines.sex == "F")
    assert_allclose(training.age_mean, baselines.age.mean(), atol=1e-3)
    assert_allclose(training.adas13_mean, baselines.adas13.mean(), atol=1e-3)
    assert "Hippocampus volume / brain volume" in (output_directory / "group.html").read_text()
    assert scans.z0.corr(truth.severity) > 0.5


def write_current_adni_tables(truth, directory):
    """Write ``truth`` as DXSUM, MMSE, ADAS and PTDEMOG. MMSE and PTDEMOG start at screening."""
    months = truth.session_id.str[5:].astype(int)
    dates = pd.Timestamp("2015-06-15") + pd.to_timedelta(months * 365.25 / 12, unit="D")
    birth_dates = dates - pd.to_timedelta(truth.age * 365.25, unit="D")
    visit_codes = pd.Series([f"m{month:02d}" if month else "bl" for month in months])
    keys = pd.DataFrame({"PTID": truth.ptid, "RID": truth.rid, "VISCODE2": visit_codes})
    visits = keys.assign(VISDATE=dates.dt.date, update_stamp="2024-05-01 10:00:00")
    screenings = visits.replace({"VISCODE2": {"bl": "sc"}})
    tables = {
        "DXSUM": keys.assign(
            EXAMDATE=dates.dt.date, DIAGNOSIS=truth.diagnosis.map({"CN": 1, "MCI": 2, "AD": 3})
        ),
        "MMSE": screenings.assign(MMSCORE=truth.MMSE),
        "ADAS": visits.assign(TOTAL13=truth.adas13),
        "PTDEMOG": screenings.assign(
            PTGENDER=truth.sex.map({"M": 1, "F": 2}), PTDOB=birth_dates.dt.strftime("%m/%Y")
        )[months == 0],
    }
    for name, frame in tables.items():
        storage.write_text(directory / f"{name}.csv", frame.to_csv(index=False))
    return directory


def test_group_reaches_report_with_current_adni_tables(clinica_dataset, tmp_path):
    bids_directory, truth = clinica_dataset
    clinical_directory = write_current_adni_tables(truth, tmp_path / "tables")
    output_directory = tmp_path / "out"
    options = ("--clinical", clinical_directory, "--rec-label", "coregiso", "--epochs", 2)
    options += ("--split", "50/20/30", "--analysis", "associations")
    run_cli(bids_directory, output_directory, "group", *LOW_RESOLUTION_ARGS, *options)

    assert (output_directory / "group.html").is_file()
    latents = read_group_table(output_directory, "latents")
    assert list(latents.participant_id) == list(truth.adni)
    assert {"p_CN", "p_MCI", "p_Dementia", "severity_z"} < set(latents)
    assert latents.z0.corr(truth.severity) > 0.5
    baselines = truth[latents.split == "train"].drop_duplicates("rid")
    demographics = read_group_table(output_directory, "demographics").set_index(["split", "class"])
    training = demographics.loc["train", "all"]
    assert training.n_female == sum(baselines.sex == "F")
    assert_allclose(training.age_mean, baselines.age.mean(), atol=0.05)
    assert_allclose(training.total13_mean, baselines.adas13.mean(), atol=1e-3)
