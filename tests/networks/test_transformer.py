"""``GuidedVAE`` with the inputs of nilearn and the tools of scikit-learn."""

import inspect

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from bids_petvae import GuidedVAE
from bids_petvae.errors import InputNotFoundError
from bids_petvae.networks import estimator
from bids_petvae.networks.volume_inputs import InputFormat, encode_diagnoses
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import compute_brain_mask
from tests.networks.synthetic_cohorts import compute_pearson_r, make_linear_cohort

SHAPE = (8, 8, 8)
VOLUMES, FACTORS, _ = make_linear_cohort(60, shape=SHAPE)
AFFINE = np.diag([4.0, 4, 4, 1])
IMAGES = [nib.Nifti1Image(volume, AFFINE) for volume in VOLUMES]
MASK = np.arange(512).reshape(SHAPE) % 8 > 0


def build_estimator(**options):
    return GuidedVAE(2, epochs=1, device="cpu", **options)


def fit_format(X, mask=None, normalize="auto"):
    return InputFormat.fit(X, mask, None, normalize)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index, image in enumerate(IMAGES):
        nib.save(image, directory / f"{index:02d}.nii")
    return sorted(directory.iterdir())


def test_fit_and_transform_on_paths_equal_those_on_array(paths):
    expected = build_estimator(voxel_size=4).fit(VOLUMES, FACTORS[:, 0]).transform(VOLUMES[:2])
    model = build_estimator().fit(paths, FACTORS[:, 0])
    np.testing.assert_allclose(model.transform([IMAGES[0], paths[1]]), expected, atol=1e-5)
    np.testing.assert_allclose(model.transform(str(paths[0])), expected[:1], atol=1e-5)
    table = model.set_output(transform="pandas").transform(IMAGES[0])
    assert list(table.columns) == ["z0", "z1"]


def test_input_format_reads_every_container(paths):
    stacked = nib.Nifti1Image(np.moveaxis(VOLUMES, 0, -1), AFFINE)
    flipped = [image.slicer[::-1] for image in IMAGES]
    names = list(map(str, paths))
    containers = [IMAGES, stacked, flipped, iter(paths), np.array(names), pd.Series(names)[::1]]
    for X in [*containers, pd.DataFrame({"path": names})]:
        input_format, volumes = fit_format(X)
        np.testing.assert_array_equal(volumes, VOLUMES)
        assert input_format.voxel_size == 4
    mask_image = nib.Nifti1Image(MASK.astype(np.uint8), AFFINE)
    np.testing.assert_array_equal(fit_format(VOLUMES[:, MASK], mask_image)[1], VOLUMES * MASK)


def test_input_format_defaults_to_brain_mask_on_output_grid():
    grid = Grid(12)
    input_format, _ = fit_format([grid.create_image(np.ones(grid.shape, np.float32))])
    np.testing.assert_array_equal(input_format.mask, compute_brain_mask(grid))


def test_fit_removes_injected_dose_from_scans_in_becquerels():
    doses = np.random.default_rng(0).uniform(1e4, 2e5, (60, 1, 1, 1))
    model = build_estimator(voxel_size=4).fit(VOLUMES * doses, FACTORS[:, 0])
    latents = model.transform(VOLUMES * doses)
    np.testing.assert_allclose(model.transform(VOLUMES), latents, atol=0.02)
    assert compute_pearson_r(latents[:, 0], FACTORS[:, 0]) > 0.8


def test_input_format_replaces_nan_only_outside_mask():
    _, volumes = fit_format(np.where(MASK, VOLUMES, np.nan), MASK)
    np.testing.assert_array_equal(volumes, VOLUMES * MASK)
    with pytest.raises(ValueError, match="NaN"):
        fit_format(np.where(MASK, VOLUMES, np.nan))


@pytest.mark.parametrize(
    ("X", "error_class", "expected_text"),
    [
        (nib.Nifti1Image(VOLUMES[0], np.eye(4)), ValueError, "one grid"),
        ([IMAGES[0], IMAGES[1].slicer[:6]], ValueError, "index 1 has shape"),
        ([IMAGES[0], nib.concat_images(IMAGES[:2])], ValueError, "must be 3D"),
        (VOLUMES[0], ValueError, r"its shape is \(8, 8, 8\)"),
        (VOLUMES * 1e4, ValueError, "normalize=True"),
        (VOLUMES * np.inf, ValueError, "inf"),
        ([], ValueError, "empty"),
        ("absent.nii.gz", InputNotFoundError, "absent.nii.gz"),
        ([IMAGES[0], 3], TypeError, "not int"),
    ],
)
def test_input_format_rejects_incompatible_scans(X, error_class, expected_text):
    input_format, _ = fit_format(IMAGES)
    with pytest.raises(error_class, match=expected_text):
        input_format.convert(X)


def test_encode_diagnoses_marks_patients():
    np.testing.assert_array_equal(encode_diagnoses(["AD", "HC", None, "MCI"]), [1, 0, np.nan, 1])
    assert encode_diagnoses([0.5, None]) is None
    with pytest.raises(ValueError, match="includes controls"):
        encode_diagnoses(["a", "b"])


def test_transform_requires_fit():
    with pytest.raises(NotFittedError):
        build_estimator().transform(VOLUMES)


def test_public_estimator_has_every_training_parameter():
    assert isinstance(build_estimator(), BaseEstimator)
    for name, parameter in inspect.signature(estimator.GuidedVAE).parameters.items():
        marker = object()
        assert GuidedVAE(**{name: marker}).get_params()[name] is marker
        assert name == "voxel_size" or GuidedVAE().get_params()[name] == parameter.default


def test_pipeline_routes_participants_under_grouped_cross_validation(paths, monkeypatch):
    participants = np.arange(60) // 2
    diagnoses = np.where(FACTORS[:, 0] > 0, "AD", "CN")
    training_participants = []
    fit_network = estimator.GuidedVAE.fit

    def record_fit(self, X, y, **options):
        training_participants.append(set(options["people"]))
        return fit_network(self, X, y, **options)

    monkeypatch.setattr(estimator.GuidedVAE, "fit", record_fit)
    with sklearn.config_context(enable_metadata_routing=True):
        vae = build_estimator().set_fit_request(people=True)
        scores = cross_val_score(
            make_pipeline(vae, LogisticRegression()),
            paths,
            diagnoses,
            cv=GroupKFold(2),
            scoring="roc_auc",
            params={"groups": participants, "people": participants},
        )
    assert scores.min() > 0.8
    assert training_participants[0].isdisjoint(training_participants[1])


class MatrixVAE(GuidedVAE):
    """Take the small matrices of scikit-learn's checks, by repeating each row to fill a volume."""

    def fit(self, X, y=None):
        return super().fit(convert_rows(X), y)

    def transform(self, X):
        return super().transform(convert_rows(X))

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = True
        return tags


def convert_rows(X):
    if not (hasattr(X, "__array__") or isinstance(X, list)) or np.asarray(X).ndim != 2:
        return X
    matrix = np.asarray(X)
    shape = (8, 8, 4 + matrix.shape[1])
    return np.array([np.resize(row, shape) for row in matrix]).reshape(-1, *shape)


INAPPLICABLE_CHECKS = {
    "check_n_features_in": "a volume has no columns",
    "check_n_features_in_after_fitting": "a volume has no columns",
    "check_estimators_empty_data_messages": "a volume has no columns",
    "check_estimators_nan_inf": "transform takes NaN as an unmeasured voxel",
}


def list_checks():
    checks = estimator_checks.estimator_checks_generator(MatrixVAE(2, epochs=1, voxel_size=4))
    return [
        pytest.param(instance, check, id=check.func.__name__)
        for instance, check in checks
        if check.func.__name__ not in INAPPLICABLE_CHECKS
    ]


@pytest.mark.validation
@pytest.mark.parametrize(("instance", "check"), list_checks())
def test_scikit_learn_estimator_checks(instance, check):
    check(instance)
