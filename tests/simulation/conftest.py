import nibabel as nib
import numpy as np
import pytest

from bids_petvae.simulation.label_schemes import FREESURFER
from bids_petvae.space.anatomy import REGIONS, load_anatomy_image


@pytest.fixture(scope="session")
def freesurfer_image():
    """The built-in atlas in FreeSurfer's numbering, with one cortical label per side."""
    lookup = np.zeros(len(REGIONS) + 1, np.int16)
    for source in sorted(FREESURFER, reverse=True):
        lookup[list(FREESURFER[source])] = source
    atlas = load_anatomy_image()
    return nib.Nifti1Image(lookup[np.asarray(atlas.dataobj)], atlas.affine)


@pytest.fixture(scope="session")
def head_directory(freesurfer_image, tmp_path_factory):
    """A directory with one label map."""
    directory = tmp_path_factory.mktemp("heads")
    freesurfer_image.to_filename(directory / "atlas.nii")
    return directory


@pytest.fixture(scope="session")
def placeholder_directory(tmp_path_factory):
    """A directory with 300 empty label maps, for cohorts that are drawn but not rendered."""
    directory = tmp_path_factory.mktemp("placeholders")
    for index in range(300):
        (directory / f"{index:03d}.nii.gz").touch()
    return directory
