"""The public ``GuidedVAE``: the autoencoder as a scikit-learn transformer of images and paths.

It is separate from ``estimator``, because scoring one patient must not import scikit-learn.
"""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bids_petvae.config.settings import TrainingSettings
from bids_petvae.networks import estimator
from bids_petvae.networks.volume_inputs import InputFormat, encode_diagnoses


class GuidedVAE(TransformerMixin, estimator.GuidedVAE, BaseEstimator):
    """A variational autoencoder whose first latents are supervised by clinical targets (guides).

    The parameters that are not listed below are the command-line options of the same names.

    Parameters
    ----------
    network
        A key of ``bids_petvae.config.networks.NETWORKS``.
    guide_weights
        The loss weight of each column of ``y``, 1 by default. A negative weight reverses the sign
        of the latent.
    mask
        The voxels to model: a path, an image or (x, y, z) booleans. The default is the brain for
        images on this package's output grid, and otherwise all voxels.
    voxel_size
        In millimeters. The default is that of the images or of ``mask``, or else 2.
    normalize
        Whether to divide each scan by its mean in ``mask``, and impute its voxels that are 0 or
        NaN. ``auto`` does so unless the training scans are ratios, with a mean of 0.1 to 3.
    device
        ``auto``, ``cpu`` or ``cuda``, for training. ``auto`` selects a GPU only for the
        convolutional networks. A fitted model is on the CPU.
    direction
        -1 if disease lowers uptake, as it does for FDG, and 1 if it raises uptake.

    Attributes
    ----------
    latents_
        (scans, latents) for the scans given to ``fit``. The default network's linear path is
        cross-fitted by participant, so these are far less overfitted than those of ``transform``.
    history_
        One dictionary of loss terms per epoch and split.
    """

    def __init__(
        self,
        latent_dim: int = TrainingSettings.latent_dim,
        *,
        network: str = TrainingSettings.network,
        beta: float = TrainingSettings.beta,
        alpha: float = TrainingSettings.alpha,
        epochs: int = TrainingSettings.epochs,
        batch_size: int = TrainingSettings.batch_size,
        learning_rate: float = TrainingSettings.learning_rate,
        similarity: str = TrainingSettings.similarity,
        reconstruction: str = TrainingSettings.reconstruction,
        divergence: str = TrainingSettings.divergence,
        random_seed: int = TrainingSettings.random_seed,
        guide_weights: Sequence[float] | None = None,
        mask: Any = None,
        voxel_size: Any = None,
        normalize: bool | Literal["auto"] = "auto",
        device: str = "auto",
        direction: int = -1,
    ) -> None:
        super().__init__(
            latent_dim,
            network=network,
            beta=beta,
            alpha=alpha,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            similarity=similarity,
            reconstruction=reconstruction,
            divergence=divergence,
            random_seed=random_seed,
            guide_weights=guide_weights,
            mask=mask,
            voxel_size=voxel_size,
            device=device,
            direction=direction,
        )
        self.normalize = normalize

    def fit(
        self,
        X: Any,
        y: ArrayLike | None = None,
        *,
        people: ArrayLike | None = None,
        validation: ArrayLike | None = None,
        confounds: ArrayLike | None = None,
        controls: ArrayLike | None = None,
        patients: ArrayLike | None = None,
        **options: Any,
    ) -> Self:
        """Train the network.

        Parameters
        ----------
        X
            Registered scans: a list of paths or 3D images, a 4D image or its path, a (scans, x, y,
            z) array, or the (scans, voxels) matrix of ``mask``.
        y
            (scans, guides) target values, NaN where missing. One column of diagnoses is also
            accepted, and supervises z0 by whether each scan is a patient's.
        people
            The participant label of each scan. By default, each scan is another participant.
        validation
            True for the scans that are only used to select the epoch. By default, those of 15% of
            the participants. If none is true, the last epoch is selected.
        confounds
            (scans, confounds) values. The covariance of z0 with each is limited to that of the
            first target.
        controls
            True for the scans of healthy controls. With under 10 controls, the lowest tertile of
            the first target is added to them.
        patients
            True for the scans of patients. If given, the diagnosis supervises z0 together with the
            first column of ``y``.
        **options
            The further arguments of the pipeline's own training, such as ``checkpoint``.
        """
        self.input_format_, volumes = InputFormat.fit(X, self.mask, self.voxel_size, self.normalize)
        if len(volumes) < 2:
            raise ValueError(f"X must contain several scans, not n_samples={len(volumes)}.")
        if y is not None and (is_patient := encode_diagnoses(y)) is not None:
            y = is_patient
            controls = is_patient == 0 if controls is None else controls
            patients = is_patient == 1 if patients is None else patients
        per_scan = {
            "people": people,
            "validation": validation,
            "confounds": confounds,
            "controls": controls,
            "patients": patients,
        }
        for name, values in per_scan.items():
            if values is None:
                continue
            if np.ndim(values) and np.shape(values)[0] != len(volumes):
                raise ValueError(
                    f"{name} must have a row for each of the {len(volumes)} scans of X, not "
                    f"{np.shape(values)[0]}."
                )
            options[name] = values
        self.__dict__.pop("signs_", None)  # so that a failed refit leaves it unfitted
        return super().fit(volumes, y, **options)

    def transform(self, X: Any) -> np.ndarray:
        """Return the (scans, latents) posterior means of ``X``: one scan, or any form of ``fit``.

        The default network treats NaN as an unmeasured voxel.
        """
        check_is_fitted(self)
        latents = super().transform(self.input_format_.convert(X))
        if np.isnan(latents).any():
            raise ValueError(
                f"The scan at index {np.isnan(latents).any(axis=1).argmax()} of X has no latents, "
                f"because it contains NaN that the {self.network} network cannot impute."
            )
        return latents

    def inverse_transform(self, Z: ArrayLike) -> np.ndarray:
        """Decode the (scans, latents) array ``Z`` to (scans, x, y, z) volumes."""
        check_is_fitted(self)
        return super().inverse_transform(Z)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the names of the latents: z0, z1 and so on. ``input_features`` is ignored."""
        check_is_fitted(self)
        return np.array([f"z{index}" for index in range(self.latent_dim)], object)

    def load_arrays(self, *arguments: Any, **options: Any) -> Self:
        """Load the result of ``export_arrays``, which expects scans that are normalized already."""
        self.input_format_ = InputFormat.from_parameters(self.mask, self.voxel_size)
        return super().load_arrays(*arguments, **options)

    @property
    def n_features_in_(self) -> int:
        """The number of voxels in a volume."""
        return int(np.prod(self.shape_))

    def _get_geometry(self) -> tuple[np.ndarray | None, float]:
        return self.input_format_.mask, self.input_format_.voxel_size

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "signs_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True  # scikit-learn has no tag for more dimensions
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
