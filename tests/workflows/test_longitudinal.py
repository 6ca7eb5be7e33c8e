"""The change, prognosis and subgroup analyses of end-to-end runs."""

from dataclasses import replace

import numpy as np
import pytest

from bids_petvae import Study
from bids_petvae.analyses.registry import load_analysis, load_section_builder
from bids_petvae.analyses.scored_cohort import call_with_inputs
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES
from bids_petvae.measures.progression import Progression
from bids_petvae.model.cached_model import load_cached_model
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.saved_model import read_saved_model
from bids_petvae.privacy.perturbation import perturb_normative_model
from bids_petvae.stats.normative_model import NormativeModel
from bids_petvae.workflows.cohort_loading import load_scored_cohort
from bids_petvae.workflows.model_reuse import get_reusable_design
from bids_petvae.workflows.preflight import prepare_run
from tests.runs import (
    copy_subjects,
    edit_tsv,
    find_single_file,
    read_group_table,
    read_truth,
    read_tsv,
    run_cli,
)

RISKS = ["risk_1y", "risk_3y", "risk_5y"]
FDG_INDICES = {name for name, index in STANDARD_MEASURES.items() if index.family == "FDG"}


@pytest.fixture(scope="module")
def scans(longitudinal_bids_directory, longitudinal_output_directory):
    truth = read_truth(longitudinal_bids_directory).drop(columns="scan", errors="ignore")
    return read_group_table(longitudinal_output_directory, "latents").merge(
        truth, on=["participant_id", "session_id"]
    )


def test_change_table_compares_progression_with_baselines(longitudinal_output_directory):
    metrics = (
        read_group_table(longitudinal_output_directory, "change")
        .set_index(["metric", "measure", "diagnosis"])
        .sort_index()
    )
    rates = metrics.loc["yearly_rate", "progression"]
    assert rates.ci_low["AD"] > rates.ci_high["CN"]
    assert rates.ci_low["MCI"] > 0
    sample_sizes = metrics.value["people_per_arm", :, "AD"]
    assert set(sample_sizes.index) >= {
        "progression",
        "z0",
        "statistical_roi",
        "adas13",
        *FDG_INDICES,
    }
    assert sample_sizes["progression"] < sample_sizes["meta_roi"]
    baselines = read_group_table(longitudinal_output_directory, "baselines").dropna(subset="ci_low")
    for target in ("change in MCI", "MCI to AD"):
        assert (
            set(baselines[baselines.target == target].query("reading == 'z0'").baseline)
            > FDG_INDICES
        )


def test_conversions_match_sessions_and_risks_are_calibrated(
    longitudinal_bids_directory, longitudinal_output_directory
):
    conversions = read_group_table(longitudinal_output_directory, "conversions")
    for row in conversions.itertuples():
        visits = read_tsv(
            find_single_file(longitudinal_bids_directory / row.participant_id, "*_sessions.tsv")
        ).diagnosis
        assert row.converted == ("AD" in visits.values) or row.withdrawn
    assert conversions.converted.sum() > 20
    metrics = read_group_table(longitudinal_output_directory, "prognosis").query(
        "metric == 'c_index' and not adjusted"
    )
    assert metrics.set_index("measure").ci_low["risk"] > 0.5
    overall = read_group_table(longitudinal_output_directory, "calibration").query("third == 'all'")
    assert overall.years.tolist() == [1, 3, 5]
    assert overall.predicted.to_numpy() == pytest.approx(overall.observed, abs=0.05)


def test_only_mci_scans_have_risks(scans, longitudinal_output_directory):
    assert scans[RISKS].notna().eq(scans.diagnosis == "MCI", axis=0).all(axis=None)
    latest_scans = scans.drop_duplicates("participant_id", keep="last")
    for (diagnosis, is_atypical), rows in latest_scans.groupby(["diagnosis", "atypical"]):
        page = (longitudinal_output_directory / f"{rows.participant_id.iloc[0]}.html").read_text()
        latest_section = page.partition("Earlier scans")[0]
        expected = diagnosis == "MCI" and not is_atypical
        assert ("Of 100 people with MCI" in latest_section) == expected


def test_subject_page_reports_decline_beyond_control_band(scans, longitudinal_output_directory):
    is_typical = ~scans.groupby("participant_id").atypical.transform("any")
    follow_ups = scans[(scans.session_id == "ses-M012") & is_typical]
    pages = [
        (longitudinal_output_directory / f"{participant_id}.html").read_text()
        for participant_id in follow_ups.participant_id
    ]
    assert all("The grey band" in page for page in pages)
    reports_decline = np.array(["has worsened by more" in page for page in pages])
    assert reports_decline[follow_ups.baseline_diagnosis == "CN"].mean() < 0.1
    baseline_scores = scans[scans.session_id == "ses-M000"].set_index("participant_id").progression
    changes = (
        follow_ups.progression.to_numpy() - baseline_scores[follow_ups.participant_id].to_numpy()
    )
    exact_files = read_saved_model(OutputPaths(longitudinal_output_directory)).files
    measures = load_cached_model(exact_files).measures
    (progression,) = (measure for measure in measures if isinstance(measure, Progression))
    # A page tests the change up to the last scan, which is the third for some participants.
    last_scans = scans.groupby("participant_id").last().loc[follow_ups.participant_id]
    years = last_scans.session_id.str.removeprefix("ses-M").astype(int).to_numpy() / 12
    total_changes = (last_scans.progression - baseline_scores[follow_ups.participant_id]).to_numpy()
    scanner_changed = scans.groupby("participant_id").scanner_changed.any()[last_scans.index]
    _, limits = progression.compute_control_band(years, scanner_changed.to_numpy())
    assert list(reports_decline) == list(total_changes > limits)
    assert scans.scanner_changed.mean() < 0.02  # nobody in this cohort changes scanner
    # With 17 controls, the band's privacy noise moves it by a third from one draw to the next.
    controls = NormativeModel.fit(changes[follow_ups.baseline_diagnosis == "CN"])
    draws = (perturb_normative_model(controls, np.random.default_rng(seed)) for seed in range(20))
    upper_limits = np.array(
        [
            replace(progression, controls=draw).compute_control_band(np.array(1.0))[1]
            for draw in draws
        ]
    )
    assert (changes[follow_ups.baseline_diagnosis == "AD"] > upper_limits[:, None]).mean() > 0.5


def test_subgroup_metrics_match_subgroup_participants(scans, longitudinal_output_directory):
    metrics = read_group_table(longitudinal_output_directory, "subgroups")
    assert {"correlation", "classification", "prognosis"} <= set(metrics.analysis)
    women = scans.query("sex == 'F' and adas13.notna()").drop_duplicates("participant_id")
    row = metrics.query("level == 'F' and metric == 'r'").iloc[0]
    assert (row.n_subjects, row.value) == pytest.approx(
        (len(women), women.z0.corr(women.adas13)), 1e-4
    )


def test_new_patient_risk_depends_on_diagnosis(
    scans, longitudinal_bids_directory, longitudinal_output_directory, tmp_path
):
    participant_ids = (
        scans.groupby("participant_id").filter(lambda visits: len(visits) == 1).participant_id[:3]
    )
    bids_directory = copy_subjects(longitudinal_bids_directory, tmp_path / "bids", participant_ids)
    rows = [
        f"{participant_id}\t{label}"
        for participant_id, label in zip(participant_ids, ("LMCI", "Dementia", "n/a"), strict=True)
    ]
    (bids_directory / "participants.tsv").write_text("\n".join(["participant_id\tdx", *rows]))
    run_cli(
        bids_directory,
        tmp_path / "out",
        "participant",
        "--model",
        longitudinal_output_directory / "group/model",
    )
    risks = [
        read_tsv(find_single_file(tmp_path / "out" / participant_id, "*_latents.tsv"))[RISKS]
        for participant_id in participant_ids
    ]
    assert [table.notna().all(axis=None) for table in risks] == [True, False, True]
    pages = [
        (tmp_path / "out" / f"{participant_id}.html").read_text()
        for participant_id in participant_ids
    ]
    assert ["only to someone with MCI" in page for page in pages] == [False, False, True]


@pytest.mark.validation
def test_insufficient_follow_up_writes_no_table(mutable_study):
    bids_directory, output_directory = mutable_study
    edit_tsv(
        bids_directory / "participants.tsv",
        lambda rows: rows.assign(hand=["L"] + ["R"] * (len(rows) - 1)),
    )
    assert "no visit has the diagnosis PD" in run_cli(
        bids_directory,
        output_directory,
        "group",
        "--conversion",
        "MCI",
        "PD",
        expected_exit_code=64,
    )
    run_cli(
        bids_directory,
        output_directory,
        "group",
        "--analysis",
        "change",
        "prognosis",
        "--subgroup",
        "hand",
    )
    page = (output_directory / "group.html").read_text()
    assert "participants of one diagnosis with two scans" in page
    assert "has a later diagnosis with a known time" in page
    assert "By hand, there are too few participants or events for correlation in L" in page
    assert not {"change.tsv", "prognosis.tsv"} & {
        path.name for path in (output_directory / "group").iterdir()
    }
    assert not read_group_table(output_directory, "latents").filter(regex="progression|risk").size


def test_analyses_accept_missing_columns_and_measures(
    longitudinal_bids_directory, longitudinal_output_directory, monkeypatch
):
    """Edit the scored cohort's columns in memory, to avoid a training for each case."""
    config, selection, model, _, design = prepare_run(
        "group", Study(longitudinal_bids_directory, longitudinal_output_directory).settings()
    )
    design = get_reusable_design(config, selection, model, design)
    cohort = load_scored_cohort(config, selection, model, design)
    variables = cohort.variables
    manifest = cohort.manifest
    monkeypatch.setattr(type(cohort), "model", cohort.model)  # a changed manifest has another id
    volumes = np.array(
        [
            cohort.model.intensity(
                cohort.images.read_preprocessed(name), cohort.images.scanners[name]
            )
            for name in cohort.table.index
        ]
    )
    empty_table = cohort.table.assign(diagnosis=None, sex=None, age=np.nan, adas13=np.nan)
    cases = {
        "participants per arm in these participants": {
            "table": empty_table,
            "scores": cohort.scores.drop(columns=list(FDG_INDICES)),
            "manifest": replace(manifest, guides=(), control=None, classes=()),
            "variables": replace(variables, classes=()),
        },
        "The model has no risks from MCI to AD": {
            "manifest": replace(manifest, conversion=None),
            "scores": cohort.scores.drop(columns=["progression", *RISKS]),
            "source_model": "another",
        },
    }
    for expected, changes in cases.items():
        edited_cohort = replace(cohort, **changes)
        vars(edited_cohort)["volumes"] = (
            volumes  # so that no scratch file is written into the shared directory
        )
        sections = []
        for name in ("change", "prognosis", "subgroups"):
            result = call_with_inputs(load_analysis(name).compute, edited_cohort)
            sections.append(
                call_with_inputs(load_section_builder(name), edited_cohort, result=result)
            )
        assert expected in " ".join(
            text for section in sections for text in (section.headline, *section.findings)
        )
