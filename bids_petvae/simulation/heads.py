"""Read a directory of label maps as heads, and assign them to participants."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy import linalg, ndimage, spatial
from scipy.spatial.transform import Rotation

from bids_petvae.errors import DataError, UsageError
from bids_petvae.simulation.design import CohortDesign
from bids_petvae.simulation.label_schemes import LABEL_SIDES, SCHEMES, LabelScheme
from bids_petvae.space.anatomy import REGIONS, get_region_labels, load_anatomy_image
from bids_petvae.space.grid import Grid

VOXEL_SIZE_MM = 2.0
_SUFFIXES = (".nii", ".nii.gz", ".mgz")
_MARGIN_MM = 20.0  # Around the brain, for the scalp.
_REPORTING_STRIDE = 3  # Every third file, in sorted order, is a reporting head.
_MIN_LANDMARK_COUNT = 6
_BRAIN_VOLUME_RANGE_ML = (500, 2500)
_MAX_MIDLINE_SHIFT_MM = 6.0  # Beyond it, a label on the wrong side is a segmentation error.


@dataclass(frozen=True)
class Head:
    """One person's anatomy: uint8 atlas ``labels`` on a 2 mm RAS grid with ``affine``.

    ``to_template`` (4 x 4) maps the head's world coordinates to MNI space.
    """

    labels: np.ndarray
    affine: np.ndarray
    to_template: np.ndarray


def list_heads(directory: Path, subset: str = "all") -> list[str]:
    """List the label maps under ``directory`` as sorted relative paths.

    ``subset`` is ``all``, ``reporting`` (every third file) or ``development`` (the others).
    """
    paths = [path for path in directory.rglob("*") if path.name.endswith(_SUFFIXES)]
    names = sorted(path.relative_to(directory).as_posix() for path in paths)
    reporting_names = names[_REPORTING_STRIDE - 1 :: _REPORTING_STRIDE]
    subsets = {
        "all": names,
        "reporting": reporting_names,
        "development": sorted(set(names) - set(reporting_names)),
    }
    return subsets[subset]


def assign_heads(
    directory: Path, design: CohortDesign, rng: np.random.Generator
) -> list[tuple[str, bool]]:
    """Draw each participant's label map in ``directory``, and whether it is mirrored.

    No head is mirrored until every head of ``design.heads`` has been used once.
    """
    names = list_heads(directory, design.heads)
    participant_count = design.subjects + design.unscored
    if participant_count > 2 * len(names):
        raise UsageError(
            f"--anatomy {directory} has {len(names)} label maps ({', '.join(_SUFFIXES)}) under "
            f"--heads {design.heads}. Each is used once as it is and once mirrored, so the limit "
            f"is {2 * len(names)} participants, not {participant_count}. Lower --subjects, or add "
            "label maps.",
            code="too_few_heads",
            expected=2 * len(names),
            actual=participant_count,
        )
    heads = [
        (str(name), is_mirrored) for is_mirrored in (False, True) for name in rng.permutation(names)
    ]
    return [heads[index] for index in rng.permutation(participant_count)]


def load_head(path: Path, is_mirrored: bool = False) -> Head:
    """Load the MUSE or FreeSurfer label map ``path``, and convert it to the atlas's labels."""
    source_labels, source_affine = _read_label_map(path)
    scheme = _select_scheme(path, source_labels)
    is_brain = np.isin(source_labels, list(scheme))
    volume_ml = is_brain.sum() * abs(np.linalg.det(source_affine)) / 1000
    min_volume, max_volume = _BRAIN_VOLUME_RANGE_ML
    if not min_volume < volume_ml < max_volume:
        raise _create_label_map_error(
            path, f"its brain volume is {volume_ml:.0f} ml, expected {min_volume} to {max_volume}"
        )
    source_labels, affine = _resample_to_ras(source_labels * is_brain, source_affine)
    indices = np.nonzero(source_labels)
    points = nib.affines.apply_affine(affine, np.transpose(indices))
    sources = source_labels[indices]
    to_template = _fit_template_affine(path, points, sources, scheme)
    labels = np.zeros(source_labels.shape, np.uint8)
    template_points = nib.affines.apply_affine(to_template, points)
    labels[indices] = _convert_labels(template_points, sources, scheme)
    head = Head(labels, affine, to_template)
    return mirror_head(head) if is_mirrored else head


def mirror_head(head: Head) -> Head:
    """Reflect ``head`` in the plane x = 0, and exchange its left and right labels."""
    reflection = np.diag([-1.0, 1.0, 1.0, 1.0])
    index_flip = nib.affines.from_matvec(reflection[:3, :3], [len(head.labels) - 1, 0, 0])
    return Head(
        _get_opposite_labels()[head.labels[::-1]],
        reflection @ head.affine @ index_flip,
        reflection @ head.to_template @ reflection,
    )


def _create_label_map_error(path: Path, cause: str) -> DataError:
    return DataError(
        f"{path} is not a whole-brain label map in MUSE or FreeSurfer numbering: {cause}. "
        "Remove it from the --anatomy directory.",
        code="invalid_label_map",
        path=path,
    )


def _read_label_map(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the integer labels and the affine of the image ``path``."""
    try:
        image = nib.funcs.squeeze_image(nib.load(path))
        data = np.asanyarray(image.dataobj)
    except (OSError, EOFError, ValueError, nib.filebasedimages.ImageFileError) as error:
        raise _create_label_map_error(path, f"it cannot be read ({error})") from error
    if data.ndim != 3 or not np.array_equal(data, data.round()):
        raise _create_label_map_error(path, "it is not a 3D image of integers")
    return data.astype(np.int32), image.affine


def _select_scheme(path: Path, source_labels: np.ndarray) -> LabelScheme:
    schemes = [scheme for label, scheme in SCHEMES.items() if (source_labels == label).any()]
    if len(schemes) != 1:
        raise _create_label_map_error(
            path, "expected left white matter under either label 2 or label 82"
        )
    return schemes[0]


def _resample_to_ras(labels: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Resample ``labels`` to a 2 mm RAS grid around the brain. Return them with their affine."""
    points = nib.affines.apply_affine(affine, np.argwhere(labels))
    origin = points.min(0) - _MARGIN_MM
    shape = np.ceil((points.max(0) + _MARGIN_MM - origin) / VOXEL_SIZE_MM).astype(int)
    ras_affine = nib.affines.from_matvec(VOXEL_SIZE_MM * np.eye(3), origin)
    to_source = np.linalg.solve(affine, ras_affine)
    return ndimage.affine_transform(labels, to_source, output_shape=shape, order=0), ras_affine


def _fit_template_affine(
    path: Path, points: np.ndarray, sources: np.ndarray, scheme: LabelScheme
) -> np.ndarray:
    """Fit the affine from (n, 3) brain ``points``, with the labels ``sources``, to MNI space.

    It matches the brain's centroid and covariance, with the rotation that aligns the centroids
    of bilateral structures. The simulator thus does not depend on the registration that it tests.
    """
    atlas_points, _ = _list_atlas_voxels()
    head_whitening = _compute_whitening_affine(points)
    atlas_whitening = _compute_whitening_affine(atlas_points)
    sources_by_pair: dict[str, list[int]] = {}
    for source in np.unique(sources):
        if len(scheme[source]) == 1:
            (label,) = scheme[source]
            sources_by_pair.setdefault(REGIONS[label - 1].pair, []).append(source)
    if len(sources_by_pair) < _MIN_LANDMARK_COUNT:
        raise _create_label_map_error(
            path, f"it has {len(sources_by_pair)} structures, expected {_MIN_LANDMARK_COUNT}"
        )
    counts = np.bincount(sources)
    sums = np.transpose([np.bincount(sources, coordinate) for coordinate in points.T])
    centroids = [sums[group].sum(0) / counts[group].sum() for group in sources_by_pair.values()]
    atlas_centroids = [_compute_atlas_centroid(pair) for pair in sources_by_pair]
    rotation, _ = Rotation.align_vectors(
        nib.affines.apply_affine(atlas_whitening, atlas_centroids),
        nib.affines.apply_affine(head_whitening, centroids),
    )
    rotation_affine = nib.affines.from_matvec(rotation.as_matrix())
    return np.linalg.solve(atlas_whitening, rotation_affine @ head_whitening)


def _compute_whitening_affine(points: np.ndarray) -> np.ndarray:
    """Return the symmetric affine that gives (n, 3) ``points`` zero mean and unit covariance."""
    linear = np.linalg.inv(linalg.sqrtm(np.cov(points.T)))
    return nib.affines.from_matvec(linear, -linear @ points.mean(0))


def _convert_labels(points: np.ndarray, sources: np.ndarray, scheme: LabelScheme) -> np.ndarray:
    """Select, among each source label's candidates, the atlas label nearest to MNI ``points``."""
    lookup = np.zeros(max(scheme) + 1, np.uint8)
    lookup[list(scheme)] = [candidates[0] for candidates in scheme.values()]
    labels = lookup[sources]
    for source in np.unique(sources):
        if len(scheme[source]) > 1:
            is_source = sources == source
            labels[is_source] = find_nearest_labels(points[is_source], scheme[source])
    is_on_wrong_side = LABEL_SIDES[labels] * points[:, 0] < -_MAX_MIDLINE_SHIFT_MM
    return np.where(is_on_wrong_side, _get_opposite_labels()[labels], labels)


@cache
def _get_opposite_labels() -> np.ndarray:
    """Return the contralateral label of each atlas label. A right label follows its left one."""
    return (np.arange(len(LABEL_SIDES)) - LABEL_SIDES).astype(np.uint8)


def find_nearest_labels(points: np.ndarray, candidates: tuple[int, ...]) -> np.ndarray:
    """Return the atlas label in ``candidates`` that is nearest to each of (n, 3) MNI ``points``."""
    tree, labels = _build_label_tree(candidates)
    _, indices = tree.query(points)
    return labels[indices]


@cache
def _build_label_tree(candidates: tuple[int, ...]) -> tuple[spatial.KDTree, np.ndarray]:
    points, labels = _list_atlas_voxels()
    is_candidate = np.isin(labels, candidates)
    return spatial.KDTree(points[is_candidate]), labels[is_candidate]


@cache
def _compute_atlas_centroid(pair: str) -> np.ndarray:
    points, labels = _list_atlas_voxels()
    return points[np.isin(labels, get_region_labels([pair]))].mean(0)


@cache
def _list_atlas_voxels() -> tuple[np.ndarray, np.ndarray]:
    """Return the (n, 3) MNI coordinates and the (n,) labels of the atlas's labeled voxels."""
    volume = np.asarray(load_anatomy_image().dataobj)
    return nib.affines.apply_affine(Grid().affine, np.argwhere(volume)), volume[volume > 0]
