"""Write defective scans into a copy of a simulated dataset."""

import nibabel as nib
import numpy as np


def add_participant(bids_directory, source_path, participant_id, edit_image):
    """Save ``edit_image`` of the scan ``source_path`` as the only scan of a new participant."""
    directory = bids_directory / participant_id / "pet"
    directory.mkdir(parents=True)
    path = directory / f"{participant_id}_trc-18FFDG_pet.nii.gz"
    nib.save(edit_image(nib.load(source_path)), path)
    return path


def replace_voxels(image, voxels):
    return nib.Nifti1Image(voxels.astype(np.float32), image.affine)


def replace_with_noise(image):
    return replace_voxels(image, np.random.default_rng(0).gamma(2, size=image.shape))


def flip_superior_inferior(image):
    """Rotate the voxels by 180 degrees about the left-right axis, and keep the header."""
    return replace_voxels(image, image.get_fdata()[:, ::-1, ::-1])


def remove_orientation(image):
    edited = replace_voxels(image, image.get_fdata())
    edited.set_sform(None, 0)
    edited.set_qform(None, 0)
    return edited


def remove_vertex(image, fraction=0.12):
    """Crop the superior slices of the RAS ``image`` that have ``fraction`` of its bright voxels."""
    voxels = image.get_fdata()
    counts = (voxels > 0.4 * np.percentile(voxels, 99)).sum(axis=(0, 1))
    slice_count = np.searchsorted(counts.cumsum(), (1 - fraction) * counts.sum())
    return replace_voxels(image, voxels[:, :, :slice_count])


def add_hot_spot(image):
    """Triple the uptake in a sphere of 14 mm radius, 35 mm lateral to the center of the uptake."""
    voxels = image.get_fdata()
    center = np.argwhere(voxels > 0.5 * np.percentile(voxels, 99)).mean(0)
    voxel_size = image.header.get_zooms()[0]
    offsets = (np.moveaxis(np.indices(image.shape), 0, -1) - center) * voxel_size - (35, 0, 20)
    is_inside = np.linalg.norm(offsets, axis=-1) < 14
    return replace_voxels(image, np.where(is_inside, 3 * np.percentile(voxels, 99), voxels))


def truncate_file(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
