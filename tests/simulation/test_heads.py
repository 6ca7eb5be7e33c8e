from collections import Counter

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bids_petvae.errors import DataError, UsageError
from bids_petvae.preprocessing.registration.transforms import compute_rms_displacement
from bids_petvae.simulation import heads
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.label_schemes import LABEL_SIDES
from bids_petvae.space.anatomy import REGIONS, load_anatomy_image
from bids_petvae.space.grid import Grid


def compute_atlas_agreement(head):
    labels = Grid().resample(nib.Nifti1Image(head.labels, head.to_template @ head.affine), order=0)
    atlas = np.asarray(load_anatomy_image().dataobj)
    return np.mean(labels[atlas > 0] == atlas[atlas > 0])


def test_load_head_recovers_pose_and_parcellation(freesurfer_image, tmp_path):
    rotation = Rotation.from_euler("xyz", (20, -8, 10), degrees=True).as_matrix()
    to_native = nib.affines.from_matvec(rotation * (0.9, 0.95, 0.85), (10, -30, 40))
    image = nib.Nifti1Image(freesurfer_image.dataobj, to_native @ freesurfer_image.affine)
    image.as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(tmp_path / "head.nii")
    head = heads.load_head(tmp_path / "head.nii")
    assert compute_rms_displacement(head.to_template @ to_native, np.eye(4)) < 1.5
    assert compute_atlas_agreement(head) > 0.75


@pytest.mark.parametrize(
    ("name", "min_agreement"),
    [
        ("ixi/IXI012-HH-1211_T1_DLMUSE.nii.gz", 0.5),
        ("synthseg/training_seg_02.nii.gz", 0.5),
        # Most of its left hemisphere has the labels of the right.
        ("ixi/IXI175-HH-1570_T1_DLMUSE.nii.gz", 0.45),
    ],
)
def test_load_head_matches_atlas_on_real_label_maps(shared_data, name, min_agreement):
    head = heads.load_head(shared_data / "anatomy" / name)
    assert compute_atlas_agreement(head) > min_agreement


def test_mirror_head_moves_lesion_and_preserves_label_sides(head_directory):
    head = heads.load_head(head_directory / "atlas.nii")
    left, right = (region.label for region in REGIONS if region.pair == "Putamen")
    head.labels[head.labels == left] = 0
    mirrored = heads.mirror_head(head)
    assert left in mirrored.labels
    assert right not in mirrored.labels
    points = nib.affines.apply_affine(mirrored.affine, np.argwhere(mirrored.labels))
    sides = LABEL_SIDES[mirrored.labels[mirrored.labels > 0]]
    assert (sides * points[:, 0]).min() >= 0


@pytest.mark.parametrize(
    "data",
    [None, np.full((9, 9, 9), 0.5, np.float32), np.ones((9, 9, 9)), np.full((9, 9, 9), 2.0)],
    ids=["empty_file", "fractions", "unknown_numbering", "tiny_brain"],
)
def test_load_head_rejects_invalid_label_map(tmp_path, data):
    path = tmp_path / "head.nii"
    path.write_bytes(b"" if data is None else nib.Nifti1Image(data, np.eye(4)).to_bytes())
    with pytest.raises(DataError) as error:
        heads.load_head(path)
    assert error.value.code == "invalid_label_map"


def test_reporting_heads_are_a_disjoint_third(placeholder_directory):
    reporting = set(heads.list_heads(placeholder_directory, "reporting"))
    development = set(heads.list_heads(placeholder_directory, "development"))
    assert (len(reporting), len(development), len(reporting | development)) == (100, 200, 300)


def test_assign_heads_mirrors_only_after_using_every_head(placeholder_directory):
    design = CohortDesign(130, heads="reporting")
    assigned = heads.assign_heads(placeholder_directory, design, np.random.default_rng(0))
    assert len(set(assigned)) == 130
    assert Counter(is_mirrored for _, is_mirrored in assigned) == {False: 100, True: 30}


def test_assign_heads_rejects_third_use(placeholder_directory):
    design = CohortDesign(200, unscored=1, heads="reporting")
    with pytest.raises(UsageError) as error:
        heads.assign_heads(placeholder_directory, design, np.random.default_rng(0))
    assert error.value.values == {"expected": 200, "actual": 201}
