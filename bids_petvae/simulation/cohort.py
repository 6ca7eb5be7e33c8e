"""Write a simulated cohort as a BIDS dataset, with its truth under ``sourcedata/truth``."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

from bids_petvae import __version__
from bids_petvae.config import tracers
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.io import storage
from bids_petvae.preprocessing.pipeline import preprocess_scan
from bids_petvae.preprocessing.reading import open_scan
from bids_petvae.progress import track_progress
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import draw_visits, select_scanned_visits
from bids_petvae.simulation.renderers import ClinicRenderer, TemplateRenderer
from bids_petvae.simulation.scanner import build_builtin_anatomy
from bids_petvae.simulation.visit_records import SimulatedVisit
from bids_petvae.space.target import build_builtin_target

_README_TEMPLATE = """\
A simulated {tracer}-PET cohort, made by bids_petvae_simulate. It holds no real person.

Clinical columns are spelled as Clinica spells ADNI's, but every value is simulated. The true
severity, head pose and planted patterns are in sourcedata/truth.
"""
_PET_SIDECAR = {
    "Manufacturer": "simulated",
    "Units": "Bq/mL",
    "TracerName": "FDG",
    "TracerRadionuclide": "F18",
    "InjectedRadioactivity": 185,
    "InjectedRadioactivityUnits": "MBq",
    "InjectedMass": "n/a",
    "InjectedMassUnits": "n/a",
    "SpecificRadioactivity": "n/a",
    "SpecificRadioactivityUnits": "n/a",
    "ModeOfAdministration": "bolus",
    "TimeZero": "10:00:00",
    "ScanStart": 1800,
    "InjectionStart": 0,
    "FrameTimesStart": [1800],
    "FrameDuration": [1800],
    "AcquisitionMode": "list mode",
    "ImageDecayCorrected": True,
    "ImageDecayCorrectionTime": 0,
    "ReconMethodName": "simulated",
    "ReconMethodParameterLabels": ["none"],
    "ReconFilterType": "none",
    "AttenuationCorrection": "simulated",
}


def load_anatomy(path: Path | None) -> np.ndarray:
    """Return FDG uptake on the 2 mm grid: the registered image ``path``, or the built-in one."""
    if path is None:
        return build_builtin_anatomy()
    scan = preprocess_scan(open_scan(path), {}, build_builtin_target(), PreprocessingSettings())
    return scan.image.get_fdata(dtype=np.float32).clip(0)


def write_cohort(root: Path, design: CohortDesign, threads: int = 1) -> pd.DataFrame:
    """Write the cohort of ``design`` to ``root``. Return its ground truth, one row per scan.

    The files do not depend on the number of ``threads``.
    """
    sessions = draw_visits(design)
    visits = select_scanned_visits(sessions)
    truth_directory = root / "sourcedata" / "truth"
    tracer = tracers.get_tracer(design.tracer)
    sidecar = _build_sidecar(tracer)
    label = ("11C" if sidecar["TracerRadionuclide"] == "C11" else "18F") + tracer.label
    visits.insert(0, "scan", visits.participant_id + "_" + visits.session_id + f"_trc-{label}")
    renderer = (
        ClinicRenderer(design.head_directory, design, truth_directory)
        if design.head_directory
        else TemplateRenderer(load_anatomy(design.anatomy), design, truth_directory)
    )

    def write_scan(visit: SimulatedVisit) -> dict[str, float]:
        image, pose = renderer.render_visit(visit)
        directory = root / visit["participant_id"] / visit["session_id"] / "pet"
        path = storage.write_image(directory / f"{visit['scan']}_pet.nii.gz", image)
        storage.write_json(
            storage.get_sidecar_path(path), sidecar | {"ManufacturersModelName": visit["site"]}
        )
        return pose

    with ThreadPoolExecutor(threads) as pool:
        pose_results = pool.map(write_scan, visits.to_dict("records"))
        poses = pd.DataFrame(list(track_progress(pose_results, "Simulating", len(visits))))
    truth = pd.concat([visits, poses], axis=1)
    clinical_columns = renderer.clinical_columns if design.scores else ("diagnosis",)
    _write_tables(root, sessions, clinical_columns, design)
    storage.write_tsv(truth_directory / "truth.tsv", truth.drop(columns=["person", "visit"]))
    renderer.write_cohort_truth(truth)
    if design.has_follow_up:
        storage.write_tsv(
            truth_directory / "visits.tsv", sessions.drop(columns=["person", "visit"])
        )
    _write_dataset_description(root, tracer, design.seed)
    return truth


def _write_dataset_description(root: Path, tracer: tracers.Tracer, seed: int) -> None:
    storage.write_text(root / "README", _README_TEMPLATE.format(tracer=tracer.name))
    storage.write_json(
        root / "dataset_description.json",
        {
            "Name": f"Simulated {tracer.name}-PET cohort (seed {seed})",
            "BIDSVersion": "1.10.0",
            "DatasetType": "raw",
            "License": "CC0",
            "GeneratedBy": [{"Name": "bids_petvae_simulate", "Version": __version__}],
        },
    )


def _build_sidecar(tracer: tracers.Tracer) -> dict[str, object]:
    start, end = (round(60 * minutes) for minutes in tracer.window or (30, 60))
    return _PET_SIDECAR | {
        "TracerName": tracer.name,
        "TracerRadionuclide": "C11" if tracer.label == "PIB" else "F18",
        "ScanStart": start,
        "FrameTimesStart": [start],
        "FrameDuration": [end - start],
    }


def _write_tables(
    root: Path, visits: pd.DataFrame, clinical_columns: tuple[str, ...], design: CohortDesign
) -> None:
    """Write the participants' and sessions' tables. The site is per session if it can change."""
    participant_columns = {"site": "Simulated scanner"}
    if design.switch_rate:
        participant_columns = {}
        clinical_columns = (*clinical_columns, "site")
    if design.arms:
        participant_columns["arm"] = "Simulated trial arm"
    participants = visits.drop_duplicates("participant_id")
    storage.write_tsv(
        root / "participants.tsv", participants[["participant_id", "sex", *participant_columns]]
    )
    storage.write_json(
        root / "participants.json",
        {name: {"Description": text} for name, text in participant_columns.items()},
    )
    for participant, rows in visits.groupby("participant_id"):
        path = root / str(participant) / f"{participant}_sessions.tsv"
        storage.write_tsv(path, rows[["session_id", *clinical_columns]])
    descriptions = {
        name: {"Description": f"Simulated {name} at the visit"} for name in clinical_columns
    }
    storage.write_json(root / "sessions.json", descriptions)
