"""Fit a network, and the ridge regression baseline, to a cohort's images and clinical table."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bids_petvae.clinical.targets import PATIENT_COLUMN, LatentTarget
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.networks.trainer import Checkpoint
from bids_petvae.space.coarse_grid import CoarseGrid
from bids_petvae.space.volume_stacks import Volumes, VolumeSubset
from bids_petvae.stats.associations import compute_correlation
from bids_petvae.stats.cross_validation import encode_numeric_columns, select_first_scans
from bids_petvae.stats.ridge import fit_ridge

_MAX_RIDGE_PARTICIPANT_COUNT = 300


@dataclass(frozen=True)
class TrainingCohort:
    """Intensity-normalized ``volumes``, one for each row of the clinical ``table``.

    ``control`` is the diagnosis of healthy controls, and ``direction`` is the sign of the disease
    effect on uptake. The methods' ``split`` labels each row ``train``, ``validation`` or ``test``.
    No fit uses the image or the clinical values of a test row.
    """

    volumes: Volumes
    table: pd.DataFrame
    guides: tuple[LatentTarget, ...]
    classes: tuple[str, ...]
    mask: np.ndarray
    voxel_size: float
    device: str = "cpu"
    control: str | None = None
    direction: int = -1

    def fit(
        self,
        training: TrainingSettings,
        split: np.ndarray,
        checkpoint: Checkpoint | None = None,
        encoder_only: bool = False,
    ) -> tuple[GuidedVAE, np.ndarray]:
        """Return the result of ``fit_estimator``, and the latents of every row of ``split``.

        The training and validation rows take theirs from ``GuidedVAE.latents_``.
        """
        estimator = self.fit_estimator(training, split, checkpoint, encoder_only)
        latents = np.empty((len(split), training.latent_dim), np.float32)
        latents[split != "test"] = estimator.latents_
        test_rows = np.flatnonzero(split == "test")
        if len(test_rows):
            latents[test_rows] = estimator.transform(VolumeSubset(self.volumes, test_rows))
        return estimator, latents

    def fit_estimator(
        self,
        training: TrainingSettings,
        split: np.ndarray,
        checkpoint: Checkpoint | None = None,
        encoder_only: bool = False,
    ) -> GuidedVAE:
        """Fit a ``GuidedVAE`` with ``training`` to the training and validation rows of ``split``.

        ``checkpoint`` and ``encoder_only`` are passed to ``GuidedVAE.fit``.
        """
        rows = np.flatnonzero(split != "test")
        table = self.table.iloc[rows]
        is_severity = bool(self.guides) and self.guides[0].severity
        uses_diagnosis = is_severity and self.guides[0].uses_diagnosis
        estimator = GuidedVAE(
            **asdict(training),
            guide_weights=[guide.weight for guide in self.guides],
            mask=self.mask,
            voxel_size=self.voxel_size,
            device=self.device,
            direction=self.direction,
        )
        return estimator.fit(
            VolumeSubset(self.volumes, rows),
            table[[guide.name for guide in self.guides]],
            people=table.participant_id,
            validation=split[rows] == "validation",
            confounds=encode_numeric_columns(table, ("age", "site")) if is_severity else None,
            controls=table.diagnosis.isin([self.control] if self.control else []),
            patients=table[PATIENT_COLUMN] == 1 if uses_diagnosis else None,
            checkpoint=checkpoint,
            encoder_only=encoder_only,
        )

    def predict_with_ridge(self, split: np.ndarray) -> pd.DataFrame:
        """Predict each guide, and each class against the first, by ridge regression on 4 mm voxels.

        The columns are ``ridge_<guide>`` and ``ridge:<class>``. The training rows of ``split`` get
        predictions that are cross-fitted by participant.
        """
        targets = {f"ridge_{guide.name}": self.table[guide.name] for guide in self.guides}
        for name in self.classes[1:]:
            targets[f"ridge:{name}"] = self.table.diagnosis.map({self.classes[0]: 0.0, name: 1.0})
        if not targets:
            return pd.DataFrame(index=self.table.index)
        coarse_grid = CoarseGrid(self.mask, self.voxel_size)

        def extract_voxels(is_selected: np.ndarray) -> Tensor:
            volumes = VolumeSubset(self.volumes, np.flatnonzero(is_selected))
            return coarse_grid.extract_voxel_matrix(volumes)

        is_train = split == "train"
        values = torch.from_numpy(np.array(pd.DataFrame(targets), np.float32, order="C"))
        participant_ids = self.table.participant_id.to_numpy()[is_train]
        ridge = fit_ridge(extract_voxels(is_train), values[is_train], participant_ids)
        predictions = torch.empty_like(values)
        predictions[is_train] = ridge.held_out_predictions
        predictions[~is_train] = ridge.predict(extract_voxels(~is_train))
        return pd.DataFrame(predictions.numpy(), self.table.index, list(targets))

    def estimate_predictability(self, column: str, split: np.ndarray) -> float:
        """Correlate ``column`` with its held-out ridge prediction, outside the test ``split``."""
        participants = select_first_scans(
            self.table.reset_index(drop=True)[split != "test"], [column]
        )
        participants = participants[:: len(participants) // _MAX_RIDGE_PARTICIPANT_COUNT + 1]
        volumes = VolumeSubset(self.volumes, participants.index.to_numpy())
        voxels = CoarseGrid(self.mask, self.voxel_size).extract_voxel_matrix(volumes)
        values = participants[[column]].to_numpy(np.float32, copy=True)
        ridge = fit_ridge(voxels, torch.from_numpy(values), participants.participant_id.to_numpy())
        return compute_correlation(ridge.held_out_predictions[:, 0].numpy(), values[:, 0])[0]

    def build_prediction_table(self, latents: np.ndarray, split: np.ndarray) -> pd.DataFrame:
        """Tabulate each scan's ``latents``, ridge predictions and ``split`` label."""
        table = build_latent_table(latents, self.table.index)
        return table.join(self.predict_with_ridge(split)).assign(split=split)


def build_latent_table(latents: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """Tabulate (scans, latents) ``latents`` with the row ``index`` and columns z0, z1, ..."""
    return pd.DataFrame(latents, index, [f"z{column}" for column in range(latents.shape[1])])
