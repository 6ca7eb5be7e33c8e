"""The subject report: how often its verdict and 3D-SSP flag new scans, and its time and size.

python -m benchmarks.pages --scratch DIR
"""

import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.commands import measure_command, simulate_dataset
from benchmarks.metrics import compute_exceedance_rate
from benchmarks.options import build_scratch_parser
from bids_petvae import load_model
from bids_petvae.io import storage
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.model.verdict import assess_scan
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.reporting.evidence import collect_evidence
from bids_petvae.reporting.scan_context import ScanContext
from bids_petvae.reporting.subject_report import render_subject_page
from bids_petvae.reporting.visit import Visit

SIMULATOR_OPTIONS = ("--variants", "--visits", 1, "--subjects", 90, "--classes", "CN:3", "AD:2")
SINGLE_PROCESS_OPTIONS = ("--nprocs", 1)


def evaluate_page(
    model: BiomarkerModel, subject_directory: Path, scan_name: str, age: float
) -> dict[str, float | str]:
    """Score the scan ``scan_name`` in ``subject_directory`` with ``model`` and ``age``.

    Return the verdict, the surface z statistics, and the page's rendering time and size.
    """
    (image_path,) = subject_directory.rglob("*_desc-preproc_pet.nii.gz")
    volume = np.asarray(storage.read_image(image_path).dataobj)
    result = model.score_preprocessed(volume, age)
    result.scores.update(local_norms=True, held_out=True)
    sidecar = storage.read_json(storage.get_sidecar_path(image_path))
    metadata = PreprocessingMetadata.from_json(sidecar["Preprocessing"])
    visits = [Visit(scan_name, None, volume, metadata, ScanContext(age=age), result)]
    grid = model.intensity.grid
    render_page = partial(
        render_subject_page, subject_directory.name, visits, [], grid, model.target, model, True
    )
    start_time = time.process_time()
    page = render_page(viewer_file="viewer.js").html
    seconds = time.process_time() - start_time
    file_bytes = sum(path.stat().st_size for path in subject_directory.rglob("*") if path.is_file())
    evidence = collect_evidence(result, model, np.array(metadata.to_template))
    assert result.surface is not None
    return {
        "verdict": assess_scan(evidence).category,
        "mean_squared_z": np.nanmean(result.surface["z"] ** 2),
        "exceedance_rate": compute_exceedance_rate(result.surface["z"]),
        "page, ms": 1e3 * seconds,
        "page, MB": len(page) / 1e6,
        "standalone page, MB": len(render_page().html) / 1e6,
        "all files, MB": (len(page) + file_bytes) / 1e6,
    }


def main() -> None:
    """Train on one simulated cohort, and print the page metrics of another."""
    scratch = build_scratch_parser(__doc__).parse_args().scratch
    training_dataset = simulate_dataset(scratch / "study", *SIMULATOR_OPTIONS, "--seed", 1)
    test_dataset = simulate_dataset(scratch / "clinic", *SIMULATOR_OPTIONS, "--seed", 101)
    model_directory = scratch / "trained" / "group" / "model"
    output_directory = scratch / "scored"
    if not model_directory.exists():
        measure_command(training_dataset, scratch / "trained", "group", *SINGLE_PROCESS_OPTIONS)
    arguments = ("participant", "--model", model_directory, *SINGLE_PROCESS_OPTIONS)
    measure_command(test_dataset, output_directory, *arguments)

    model = load_model(model_directory)
    truth = pd.read_csv(test_dataset / "sourcedata" / "truth" / "truth.tsv", sep="\t")
    table = pd.DataFrame(
        evaluate_page(model, output_directory / row.participant_id, row.scan, row.age)
        for row in truth.itertuples()
    )
    print(pd.crosstab(truth.diagnosis, table.verdict))
    controls = table[truth.diagnosis == "CN"]
    print(f"Controls' surface z: root mean square {controls.mean_squared_z.mean() ** 0.5:.2f}")
    print(f"Controls' surface points with |z| > 1.96: {controls.exceedance_rate.mean():.1%}")
    print(table.filter(like=", ").median().round(2).to_string())


if __name__ == "__main__":
    main()
