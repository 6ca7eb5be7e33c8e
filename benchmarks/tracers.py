"""Amyloid and tau from PET alone: registration, SUVR, exclusions, and z0 against the SUVR.

    python -m benchmarks.tracers real --data DIR [--poses 20] [--hard]
    python -m benchmarks.tracers native [--subjects 8]
    python -m benchmarks.tracers cohort --scratch DIR [--subjects 200] [--tracer AV45 AV1451]

`real` uses the mean images in DIR/tracers, and the other two use the simulator.
"""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import torch

from benchmarks.options import build_parser
from benchmarks.registration_scans import (
    compute_mean_displacement,
    simulate_hard_scan,
    simulate_posed_scan,
)
from bids_petvae import Study
from bids_petvae.config import tracers
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.errors import UnusableScan
from bids_petvae.measures.suvr import COMPOSITES, compute_suvr
from bids_petvae.preprocessing.pipeline import PreprocessedScan, preprocess_scan
from bids_petvae.preprocessing.registration.affine import ImagePyramid, register_affine
from bids_petvae.preprocessing.volume import Volume
from bids_petvae.simulation.acquisition import SITES
from bids_petvae.simulation.cohort import write_cohort
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.participants import draw_visits, select_scanned_visits
from bids_petvae.simulation.pathology import RETENTION
from bids_petvae.simulation.scanner import build_builtin_anatomy, render_scan
from bids_petvae.space.grid import Grid
from bids_petvae.space.standard import StandardScan, compute_standard_uptake, resample_to_standard
from bids_petvae.space.target import build_builtin_target

REPRESENTATIVE_TRACERS = ("FDG", "AV45", "AV1451")  # one of each family
# Labels of the Harvard-Oxford subcortical atlas.
WHITE_MATTER_LABELS = (1, 12)
BACKGROUND_AND_VENTRICLE_LABELS = (0, 3, 14)


def preprocess_as_tracer(image: nib.Nifti1Image, tracer: str) -> PreprocessedScan:
    """Preprocess ``image`` as a scan of ``tracer``, with the default settings."""
    return preprocess_scan(
        image, {}, build_builtin_target(), PreprocessingSettings(), tracers.get_tracer(tracer)
    )


def compute_preprocessing_status(image: nib.Nifti1Image, tracer: str) -> str:
    """Return "used", or the prefix of the reason to exclude ``image`` as a scan of ``tracer``."""
    try:
        preprocess_as_tracer(image, tracer)
    except UnusableScan as error:
        return str(error).partition(":")[0]
    return "used"


def list_other_family_tracers(tracer: str) -> list[str]:
    """Return one tracer of each family other than that of ``tracer``."""
    family = tracers.get_tracer(tracer).family
    return [name for name in REPRESENTATIVE_TRACERS if tracers.get_tracer(name).family != family]


def compute_cortical_suvr(volume: np.ndarray) -> float:
    """Return the package's amyloid SUVR of ``volume``, which is on the 2 mm grid."""
    uptake = compute_standard_uptake(volume, Grid(), np.eye(4))
    fov_mask = resample_to_standard(volume != 0, Grid(), np.eye(4)) > 0.5
    return compute_suvr(StandardScan(uptake, fov_mask), tracers.AMYLOID)


def compute_centiloid_suvr(volume: np.ndarray, data_directory: Path) -> float:
    """Return the SUVR of ``volume`` in the Centiloid project's masks in ``data_directory``."""
    cortex_mask = _load_centiloid_mask(data_directory, "cortex") > 0.5
    cerebellum_mask = _load_centiloid_mask(data_directory, "whole_cerebellum") > 0.5
    return float(volume[cortex_mask].mean() / volume[cerebellum_mask].mean())


def estimate_asymmetric_mni_transform(data_directory: Path) -> np.ndarray:
    """Return the transform from our MNI space to FSL's, using the atlas beside ``data_directory``.

    It registers an FDG image that is rendered from the Harvard-Oxford labels.
    """
    (atlas_path,) = data_directory.parent.glob("templateflow/*/*HOSPA*.nii.gz")
    grid = Grid()
    labels = grid.resample(nib.Nifti1Image.from_filename(atlas_path), order=0)
    cerebellum = _load_centiloid_mask(data_directory, "whole_cerebellum")
    masks = [np.isin(labels, WHITE_MATTER_LABELS), np.isin(labels, BACKGROUND_AND_VENTRICLE_LABELS)]
    uptake = np.select(masks, [1, 4 * cerebellum], 4)
    volume = Volume.from_array(grid.smooth(uptake.astype(np.float32), 8) + 0.05, grid.affine)
    return register_affine(ImagePyramid.from_volume(volume), None).to_native


def evaluate_real_means(data_directory: Path, pose_count: int, is_hard: bool, seed: int) -> None:
    """Register each mean image in ``data_directory`` in ``pose_count`` poses drawn from ``seed``.

    ``is_hard`` adds artifacts. They change the uptake, so SUVRs are then not compared.
    """
    rng = np.random.default_rng(seed)
    to_asymmetric = estimate_asymmetric_mni_transform(data_directory)
    offset_mm = compute_mean_displacement(to_asymmetric, np.eye(4))
    print(f"The asymmetric MNI space is {offset_mm:.2f} mm from ours.")
    for path in sorted(data_directory.glob("*_mean.nii.gz")):
        image = nib.Nifti1Image.from_filename(path)
        tracer = path.name.partition("_")[0]
        preprocess_as_tracer(image, tracer)  # warms the caches before timing
        rows = []
        for _ in range(pose_count):
            scan = simulate_hard_scan(image, rng) if is_hard else simulate_posed_scan(image, rng)
            start_time = time.process_time()
            try:
                result = preprocess_as_tracer(scan.image, tracer)
            except UnusableScan as error:
                print(f"  rejected {scan.artifacts}: {error}")
                continue
            cpu_seconds = time.process_time() - start_time
            volume = np.asarray(result.image.dataobj)
            row = {
                "cpu_seconds": cpu_seconds,
                "error_mm": compute_mean_displacement(result.to_native, scan.pose),
                "adjusted_error_mm": compute_mean_displacement(
                    result.to_native, scan.pose @ to_asymmetric
                ),
                "our regions": compute_cortical_suvr(volume),
                "Centiloid masks": compute_centiloid_suvr(volume, data_directory),
            }
            rows.append(row)
        table = pd.DataFrame(rows)
        print(
            f"{path.name}: {(table.error_mm <= 2).sum()} of {pose_count} within 2 mm; "
            f"median {table.error_mm.median():.2f} mm, maximum {table.error_mm.max():.2f}; "
            f"{table.cpu_seconds.mean():.2f} CPU s\n"
            f"  adjusted for the two spaces: at most {table.adjusted_error_mm.max():.2f} mm"
        )
        if not is_hard:
            expected_suvr = compute_centiloid_suvr(Grid().resample(image), data_directory)
            for name in ("our regions", "Centiloid masks"):
                errors = table[name] / expected_suvr - 1
                error_range = f"{errors.min():+.1%} to {errors.max():+.1%}"
                print(f"  SUVR {expected_suvr:.3f}; {name}: {error_range}")
            statuses = {
                name: compute_preprocessing_status(image, name)
                for name in list_other_family_tracers(tracer)
            }
            print(f"  mislabeled: {statuses}")


def evaluate_native_scans(subject_count: int, seed: int) -> None:
    """Register ``subject_count`` heads simulated from ``seed``, with each tracer.

    The error is relative to the registration of an FDG scan of the same head in the same pose.
    """
    design = CohortDesign(subject_count, seed, sites=tuple(SITES), variants=True, scans=1)
    visits = select_scanned_visits(draw_visits(design)).to_dict("records")
    anatomy = build_builtin_anatomy()
    references = [
        preprocess_as_tracer(render_scan(visit, anatomy, design)[0], tracers.FDG).to_native
        for visit in visits
    ]
    for tracer in (tracers.FDG, *RETENTION):
        errors = []
        mislabeled_statuses: Counter[str] = Counter()
        for visit, reference in zip(visits, references, strict=True):
            image, _ = render_scan(visit, anatomy, replace(design, tracer=tracer))
            for name in list_other_family_tracers(tracer):
                mislabeled_statuses[compute_preprocessing_status(image, name)] += 1
            try:
                errors.append(
                    compute_mean_displacement(
                        preprocess_as_tracer(image, tracer).to_native, reference
                    )
                )
            except UnusableScan as error:
                print(f"  rejected {visit['participant_id']}: {error}")
        print(
            f"{tracer}: {len(errors)} of {subject_count} used; median {np.median(errors):.2f} mm, "
            f"maximum {max(errors):.2f}; mislabeled: {dict(mislabeled_statuses)}"
        )


def evaluate_cohort(scratch_directory: Path, subject_count: int, tracer: str, seed: int) -> None:
    """Compare out-of-fold z0 with the SUVR in ``subject_count`` scans of ``tracer``.

    The cohort is simulated from ``seed``, and cached in ``scratch_directory``.
    """
    directory = scratch_directory / f"{tracer}-{subject_count}-{seed}"
    if not (directory / "bids" / "dataset_description.json").exists():
        design = CohortDesign(
            subject_count, seed, variants=True, scans=1, voxel_size=3, tracer=tracer
        )
        write_cohort(directory / "bids", design)
    study = Study(
        directory / "bids", directory / "out", tracer_label=[tracer], resolution=4, nprocs=1
    )
    study.report()
    truth = pd.read_csv(directory / "bids/sourcedata/truth/truth.tsv", sep="\t")
    scores = pd.read_csv(directory / "out/group/latents.tsv", sep="\t")
    column = COMPOSITES[str(tracers.get_tracer(tracer).family)].column
    table = truth.merge(scores[["participant_id", "z0", column]])
    print(f"{tracer}, {len(table)} participants, correlation with:")
    print(table[["z0", column, "adas13", "severity"]].corr().iloc[:2, 2:].round(3))


def main() -> None:
    """Run the requested experiment on one thread."""
    parser = build_parser(__doc__)
    parser.add_argument("experiment", choices=["real", "native", "cohort"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--scratch", type=Path)
    parser.add_argument("--poses", type=int, default=20)
    parser.add_argument("--hard", action="store_true", help="add artifacts, as for FDG")
    parser.add_argument("--subjects", type=int)
    parser.add_argument("--tracer", nargs="+", default=["AV45", "AV1451"])
    parser.add_argument("--seed", type=int, default=1701)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.experiment == "real":
        evaluate_real_means(options.data / "tracers", options.poses, options.hard, options.seed)
    elif options.experiment == "native":
        evaluate_native_scans(options.subjects or 8, options.seed)
    else:
        for tracer in options.tracer:
            evaluate_cohort(options.scratch, options.subjects or 200, tracer, options.seed)


def _load_centiloid_mask(data_directory: Path, name: str) -> np.ndarray:
    path = data_directory / f"centiloid_{name}_mask.nii.gz"
    return Grid().resample(nib.Nifti1Image.from_filename(path))


if __name__ == "__main__":
    main()
