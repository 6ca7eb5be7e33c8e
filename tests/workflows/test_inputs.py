"""Realistic datasets, from the command line to the results."""

import json
import shutil

import nibabel as nib
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt

from bids_petvae.io import storage
from bids_petvae.reporting.slices import SliceRenderer
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import build_builtin_target
from tests.preprocessing.images import make_series, render_head
from tests.runs import (
    FAST_GROUP_ARGS,
    LOW_RESOLUTION_ARGS,
    compute_file_digests,
    copy_subjects,
    edit_tsv,
    find_single_file,
    load_voxels,
    read_group_table,
    read_tsv,
    run_bids_validator,
    run_cli,
)
from tests.workflows.rejections import capture_error

# Each public tree's options, and its expected exit code and output text.
PUBLIC_DATASETS = [
    ("ds003382", (), 64, "--rec-label"),
    ("ds003382", ("--rec-label", "acdyn"), 0, "2 scan(s) done"),
    ("ds003382", ("--rec-label", "acstat"), 0, "2 scan(s) done"),
    ("ds004054", (), 0, "4 scan(s) done"),
    ("ds004513", (), 0, "4 scan(s) done"),
    ("pet001", (), 18, "--tracer-label CIMBI36"),
    ("pet001", ("--tracer-label", "CIMBI36"), 0, "1 scan(s) done"),
    ("pet002", (), 18, "--tracer-label DASB"),
    ("pet002", ("--tracer-label", "DASB"), 0, "4 scan(s) done"),
    ("pet003", ("--tracer-label", "DASB"), 0, "1 scan(s) done"),
    ("pet005", (), 18, "other tracer"),
    ("pet006", (), 65, "phantom"),
]


@pytest.mark.parametrize(("tree", "options", "exit_code", "expected_text"), PUBLIC_DATASETS)
@pytest.mark.validation
def test_public_dataset_is_processed_or_rejected(
    shared_data, tmp_path, tree, options, exit_code, expected_text
):
    bids_directory = shutil.copytree(
        shared_data / "bids_trees" / tree, tmp_path / "bids", copy_function=shutil.copyfile
    )
    for path in [bids_directory, *bids_directory.rglob("*")]:
        path.chmod(0o755)
    for path in bids_directory.rglob("*_pet.nii.gz") if exit_code != 18 else ():
        starts = (storage.read_json(storage.get_sidecar_path(path)) or {}).get(
            "FrameTimesStart", [0]
        )
        uptake = 1.01 - np.exp(-np.array(starts) / 600)
        frame = render_head()
        storage.write_image(path, make_series([frame * level for level in uptake]))
    assert expected_text in run_cli(
        bids_directory,
        tmp_path / "out",
        "participant",
        *LOW_RESOLUTION_ARGS,
        *options,
        expected_exit_code=exit_code,
    )
    if exit_code == 0:
        run_bids_validator(tmp_path / "out")


@pytest.mark.validation
def test_clinica_adni_requires_only_rec_label(mutable_study, tmp_path):
    bids_directory, reference_directory = mutable_study
    for path in list(bids_directory.rglob("*_pet.nii.gz")):
        storage.get_sidecar_path(path).unlink()
        for name in ("18FFDG_rec-coregavg", "18FFDG_rec-coregiso", "18FAV45"):
            shutil.copy(path, path.with_name(path.name.replace("18FFDG", name)))
        path.unlink()
    output_directory = tmp_path / "adni"
    assert "--rec-label" in run_cli(
        bids_directory, output_directory, "group", *FAST_GROUP_ARGS, expected_exit_code=64
    )
    run_cli(bids_directory, output_directory, "group", *FAST_GROUP_ARGS, "--rec-label", "coregiso")
    assert list(read_group_table(output_directory, "latents").z0) == list(
        read_group_table(reference_directory, "latents").z0
    )
    assert read_group_table(output_directory, "scans").status.value_counts().to_dict() == {
        "excluded": 52,
        "used": 26,
    }
    run_bids_validator(output_directory)


@pytest.mark.validation
def test_unusable_scans_are_excluded_and_reported(mutable_study, tmp_path):
    bids_directory = mutable_study[0]
    output_directory = tmp_path / "new"
    empty, truncated, link, noise, listed = (
        find_single_file(bids_directory / f"sub-000{number}", "*.nii.gz") for number in range(1, 6)
    )
    empty.write_bytes(b"")
    truncated.write_bytes(truncated.read_bytes()[:9000])
    link.unlink()
    link.symlink_to("../../../.git/annex/objects/none")
    nib.Nifti1Image(np.random.default_rng(0).random((50, 50, 50)), Grid(4).affine).to_filename(
        noise
    )
    options = ("--exclude", storage.write_text(tmp_path / "exclude.txt", "sub-0005\n"))
    before = compute_file_digests(bids_directory)
    plan = run_cli(
        bids_directory, output_directory, "group", *FAST_GROUP_ARGS, *options, "--dry-run"
    )
    assert not output_directory.exists()
    for expected_text in (
        "Would use 23 FDG scan(s)",
        "and 18 more",
        "empty file",
        "datalad get",
        "adas13",
        "minute(s)",
    ):
        assert expected_text in plan
    run_cli(bids_directory, output_directory, "group", *FAST_GROUP_ARGS, *options)
    scans = read_group_table(output_directory, "scans")
    assert list(scans.status) == ["excluded"] * 5 + ["used"] * 21
    assert not scans.reason[:5].str.startswith("unexpected").any()
    assert listed.name in (output_directory / "group.html").read_text()
    assert "Analysis" not in run_cli(bids_directory, output_directory, "group", *options)
    assert compute_file_digests(bids_directory) == before
    error = capture_error(
        bids_directory, output_directory, "participant", "--participant-label", "0001", exit_code=65
    )
    assert (error.code, len(error.values["failures"])) == ("no_usable_scan", 1)


@pytest.mark.parametrize("axes", ["RAS", "LAS", "LPI", "PSL", "IRA"])
def test_left_lesion_is_left_in_every_output(
    small_bids_directory, large_output_directory, tmp_path, axes
):
    bids_directory = copy_subjects(small_bids_directory, tmp_path / "bids", ["sub-0001"])
    path = find_single_file(bids_directory, "*.nii.gz")
    image = nib.as_closest_canonical(nib.load(path))
    world = nib.affines.apply_affine(image.affine, np.moveaxis(np.indices(image.shape), 0, -1))
    data = image.get_fdata() * np.where(np.linalg.norm(world - (-40, 0, 5), axis=-1) < 24, 0.3, 1)
    nib.Nifti1Image(data, image.affine).as_reoriented(axcodes2ornt(axes)).to_filename(path)
    grid = Grid(4)
    sides = grid.create_image(
        np.repeat([1, 2], 23).astype(np.uint8)[:, None, None] * np.ones(grid.shape, np.uint8)
    )
    atlas = storage.write_image(tmp_path / "sides.nii.gz", sides.as_reoriented(axcodes2ornt(axes)))
    output_directory = tmp_path / "out"
    run_cli(
        bids_directory,
        output_directory,
        "participant",
        "--model",
        large_output_directory / "group/model",
        "--atlas",
        atlas,
    )
    uptake = load_voxels(find_single_file(output_directory, "*preproc_pet.nii.gz"))
    z = np.nan_to_num(load_voxels(find_single_file(output_directory, "*stat-z_statmap.nii.gz")))
    assert uptake[8:16, 23:31, 16:24].mean() < 0.7 * uptake[30:38, 23:31, 16:24].mean()
    assert np.nonzero(z < -5)[0].mean() < 18
    assert (
        read_tsv(find_single_file(output_directory, "*regions.tsv"))
        .query("atlas == 'sides'")["mean"]
        .idxmin()
        == 0
    )
    pixels = np.array(SliceRenderer(grid, uptake).draw_map(z, 5, 4, [(2, 8)]).pixels, int)[:, :145]
    assert np.nonzero(pixels[..., 2] > pixels[..., 0] + 60)[1].mean() < 60
    page = (output_directory / "sub-0001.html").read_text()
    assert page.index("Atypical scan") < page.index("Severity")


@pytest.mark.parametrize(
    ("name", "tool", "space"),
    [
        (
            "{p}/ses-M000/pet/{scan}_space-MNI152NLin2009cAsym_desc-preproc_pet.nii.gz",
            "PETPrep",
            "MNI152NLin2009cAsym",
        ),
        (
            "subjects/{p}/ses-M000/pet_linear/{scan}_space-MNI152NLin2009cSym_desc-Crop_res-1x1x1_suvr-pons2_pet.nii.gz",
            "Clinica",
            "MNI152NLin2009cSym",
        ),
    ],
)
@pytest.mark.validation
def test_derivatives_are_resampled_not_registered(
    small_bids_directory, small_output_directory, tmp_path, name, tool, space
):
    source = tmp_path / "derived"
    output_directory = tmp_path / "out"
    description = {"Name": tool, "DatasetType": "derivative", "GeneratedBy": [{"Name": tool}]}
    storage.write_json(source / "dataset_description.json", description)
    for participant_id, scan in read_group_table(small_output_directory, "scans")[
        ["participant_id", "scan"]
    ].to_numpy():
        image = nib.load(
            find_single_file(small_output_directory / participant_id, "*preproc_pet.nii.gz")
        ).as_reoriented(axcodes2ornt("LAS"))
        storage.write_image(source / name.format(p=participant_id, scan=scan), image)
    run_cli(small_bids_directory, output_directory, "group", *FAST_GROUP_ARGS, "-d", source)
    actual_path = find_single_file(
        output_directory / "sub-0001", f"*space-{space}_*preproc_pet.nii.gz"
    )
    expected_path = find_single_file(small_output_directory / "sub-0001", "*preproc_pet.nii.gz")
    np.testing.assert_allclose(
        load_voxels(actual_path)[1:-1, 1:-1, 1:-1],
        load_voxels(expected_path)[1:-1, 1:-1, 1:-1],
        atol=1,
    )
    assert (
        json.loads(storage.get_sidecar_path(actual_path).read_text())["InjectedRadioactivity"]
        == 185
    )
    assert not list(output_directory.rglob("*xfm*"))
    run_bids_validator(output_directory)
    error = capture_error(
        small_bids_directory,
        tmp_path / "raw",
        "participant",
        "--model",
        output_directory / "group/model",
        exit_code=65,
    )
    assert (error.code, error.values["actual"].tool) == ("preprocessing_differs_from_model", "raw")
    run_cli(
        source,
        tmp_path / "alone",
        "participant",
        "--model",
        output_directory / "group/model",
        "--participant-label",
        "0001",
    )
    assert (
        read_tsv(find_single_file(tmp_path / "alone", "*latents.tsv")).z0[0]
        == read_group_table(output_directory, "latents").z0[0]
    )


@pytest.mark.validation
def test_model_stores_template_reference_and_smoothing(small_bids_directory, tmp_path):
    grid = Grid()
    target = build_builtin_target()
    template = storage.write_image(
        tmp_path / "tpl-Study_pet.nii.gz", grid.create_image(np.roll(target.get_fdata(), 3, 2))
    )
    region = storage.write_image(
        tmp_path / "low.nii.gz",
        grid.create_image((np.indices(grid.shape)[2] < 22).astype(np.uint8)),
    )
    output_directory = tmp_path / "out"
    run_cli(
        small_bids_directory,
        output_directory,
        "group",
        *FAST_GROUP_ARGS,
        "--template",
        template,
        "--reference-mask",
        region,
        "--smooth",
        8,
    )
    run_bids_validator(output_directory)
    template.unlink()
    assert "Analysis" not in run_cli(small_bids_directory, output_directory, "group")
    error = capture_error(
        small_bids_directory, output_directory, "group", "--forget", "template", exit_code=65
    )
    assert (error.code, error.values["current"].target) == ("preprocessing_changed", "built-in")
    region.unlink()
    run_cli(
        small_bids_directory,
        tmp_path / "new",
        "participant",
        "--model",
        output_directory / "group/model",
        "--participant-label",
        "0001",
    )
    assert find_single_file(tmp_path / "new", "*space-Study*preproc_pet.nii.gz").exists()
    assert (
        read_tsv(find_single_file(tmp_path / "new", "*latents.tsv")).z0[0]
        == read_group_table(output_directory, "latents").z0[0]
    )


@pytest.mark.validation
def test_markup_is_escaped_and_paths_stay_in_output(mutable_study, tmp_path):
    bids_directory, source_directory = mutable_study
    column = "<b>$\\score$</b>"
    label = "../../<script>alert(1)</script>$_{"
    for path in bids_directory.rglob("*sessions.tsv"):
        edit_tsv(path, lambda rows: rows.rename(columns={"adas13": column}).replace({"AD": label}))
    output_directory = tmp_path / "deep" / "er" / "out"
    before = set(tmp_path.rglob("*"))
    options = ("--guide", column, "--folds", 2, "--epochs", 1)
    options += ("--analysis", "associations", "glm", "classify", "traverse", "compare")
    run_cli(bids_directory, output_directory, "group", "-d", source_directory, *options)
    assert {
        path
        for path in set(tmp_path.rglob("*")) - before
        if not path.is_relative_to(output_directory)
    } == {output_directory.parent, output_directory.parent.parent}
    assert (
        len(list(output_directory.glob("group/prototypes/*desc-pca_stat-mean_statmap.nii.gz"))) == 3
    )
    for page in ((output_directory / name).read_text() for name in ("group.html", "sub-0001.html")):
        assert "&lt;b&gt;$\\score$&lt;/b&gt;" in page
        assert "<script>alert" not in page
    assert "<script>" not in (output_directory / "group/model/README.md").read_text()


@pytest.mark.validation
def test_output_directory_as_input_finds_clinical_values(small_output_directory, tmp_path):
    run_cli(small_output_directory, tmp_path, "group", *FAST_GROUP_ARGS)
    assert list(read_group_table(tmp_path, "latents").z0) == list(
        read_group_table(small_output_directory, "latents").z0
    )


def test_misaligned_derivative_is_realigned_or_excluded(
    small_bids_directory, small_output_directory, tmp_path
):
    participant_ids = [f"sub-000{number}" for number in range(1, 8)]
    bids_directory = copy_subjects(small_bids_directory, tmp_path / "bids", participant_ids)
    for participant_id, shift in zip(
        participant_ids, [(0, 0, -6), (6, 0, 0), *[(0, 0, 0)] * 5], strict=True
    ):
        image = nib.load(
            find_single_file(small_output_directory / participant_id, "*preproc_pet.nii.gz")
        )
        shifted_affine = nib.affines.from_matvec(np.eye(3), shift) @ image.affine
        nib.Nifti1Image(image.get_fdata(), shifted_affine).to_filename(
            find_single_file(bids_directory / participant_id, "*.nii.gz")
        )
    output_directory = tmp_path / "out"
    captured_output = run_cli(
        bids_directory,
        output_directory,
        "participant",
        *LOW_RESOLUTION_ARGS,
        "--registration",
        "none",
    )
    for participant_id in participant_ids:
        excluded = f"Excluded {participant_id}" in captured_output
        realigned = "RealignedBy" in storage.read_json(
            find_single_file(output_directory / participant_id, "*preproc_pet.json")
        )
        assert (excluded or realigned) == (participant_id in participant_ids[:2])
        assert realigned == any((output_directory / participant_id).rglob("*_xfm.txt"))
