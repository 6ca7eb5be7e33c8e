"""The training loop, with epoch selection, early stopping and checkpoints."""

import math
from typing import Protocol, TypedDict

import numpy as np
import torch
from torch import Tensor

from bids_petvae.errors import DataError
from bids_petvae.networks.adam import Adam, AdamState
from bids_petvae.networks.dataset import TrainingDataset
from bids_petvae.networks.objective import UNSUPERVISED_LOSS_KEY, Objective
from bids_petvae.networks.schedules import TrainingProgress
from bids_petvae.progress import track_progress

_MAX_CALIBRATION_SCAN_COUNT = 16
_EPOCH_SEED_STRIDE = 100_003

# A row of training.tsv: ``epoch``, ``split``, each loss term and ``selected``.
type HistoryRow = dict[str, int | str | float | bool]


class TrainingState(TypedDict):
    """The state that resumes a training. It has only types that ``torch.load`` accepts as safe."""

    next_epoch: int
    history: list[HistoryRow]
    best_loss: float
    best_epoch: int
    stalled_epoch_count: int
    best_weights: dict[str, Tensor]
    weights: dict[str, Tensor]
    optimizer: AdamState


class Checkpoint(Protocol):
    """Persistent storage for the state after an epoch."""

    def load(self) -> TrainingState | None:
        """Return the last saved state, or None if there is none."""

    def save(self, state: TrainingState) -> None:
        """Save ``state``. Its tensors are modified in place by the next epoch."""


def fit_network(
    objective: Objective,
    training_set: TrainingDataset,
    validation_set: TrainingDataset | None,
    device: torch.device,
    checkpoint: Checkpoint | None = None,
) -> list[HistoryRow]:
    """Train ``objective.network`` in place on ``device``, and return the loss history.

    The weights with the lowest loss on ``validation_set`` are selected, or the last if it is None.
    Epoch 0 evaluates the initial weights. Selection and early stopping start with the first
    supervised epoch. Each epoch has its own seed, so a training that resumes from ``checkpoint``
    equals an uninterrupted one.
    """
    network = objective.network.to(device)
    settings = objective.settings
    training_set = training_set.to(device)
    validation_set = validation_set.to(device) if validation_set else None
    if network.scheme.uses_relative_loss:
        stride = len(training_set) // _MAX_CALIBRATION_SCAN_COUNT + 1
        batch = training_set.get_batch(np.arange(0, len(training_set), stride), device)
        objective.calibrate_reconstruction_loss(batch.images)
        del batch
    optimizer = Adam(network.get_parameter_groups())
    state = _load_state(objective, optimizer, checkpoint)
    unsupervised_count = _count_unsupervised_epochs(objective)
    step_count = math.ceil(len(training_set) / settings.batch_size)
    epochs_per_plateau = math.ceil(network.scheme.min_plateau_step_count / step_count)
    max_stalled_count = epochs_per_plateau * (network.scheme.early_stopping_plateaus or math.inf)

    epochs = range(state["next_epoch"], settings.epochs + 1)
    for epoch in track_progress(epochs, "Training", epochs.stop, epochs.start):
        stalled_count = epoch - max(state["best_epoch"], unsupervised_count)
        if validation_set and stalled_count > max_stalled_count:
            break
        torch.manual_seed(settings.random_seed * _EPOCH_SEED_STRIDE + epoch)
        is_supervised = epoch > unsupervised_count or not unsupervised_count
        if epoch:
            plateau_count = state["stalled_epoch_count"] // epochs_per_plateau
            progress = TrainingProgress(epoch - 1, settings.epochs, plateau_count)
            terms = _train_epoch(
                objective, optimizer, training_set, device, progress, is_supervised
            )
            state["history"].append(_build_history_row(terms, epoch, "train"))
        if validation_set:
            terms = objective.evaluate_dataset(validation_set, device)
            state["history"].append(_build_history_row(terms, epoch, "validation"))
            max_loss = state["best_loss"] - network.scheme.min_loss_decrease
            if is_supervised and float(terms["loss"]) < max_loss:
                weights = network.get_trained_state()
                state["best_weights"] = {name: value.clone() for name, value in weights.items()}
                state["best_loss"] = float(terms["loss"])
                state["best_epoch"] = epoch
            elif is_supervised:
                state["stalled_epoch_count"] += 1
        if checkpoint and 0 < epoch < settings.epochs:
            state["next_epoch"] = epoch + 1
            state["weights"] = network.get_trained_state()
            state["optimizer"] = optimizer.state
            checkpoint.save(state)

    if state["best_weights"]:
        network.load_state_dict(state["best_weights"], strict=False)
    network.cpu().eval()
    selected_epoch = state["best_epoch"] if validation_set else settings.epochs
    return [row | {"selected": row["epoch"] == selected_epoch} for row in state["history"]]


def _load_state(
    objective: Objective, optimizer: Adam, checkpoint: Checkpoint | None
) -> TrainingState:
    """Restore the network and ``optimizer`` from ``checkpoint``, or return the initial state."""
    if checkpoint and (state := checkpoint.load()):
        objective.network.load_state_dict(state["weights"], strict=False)
        optimizer.load_state(state["optimizer"])
        return state
    return TrainingState(
        next_epoch=0,
        history=[],
        best_loss=math.inf,
        best_epoch=0,
        stalled_epoch_count=0,
        best_weights={},
        weights={},
        optimizer=[],
    )


def _count_unsupervised_epochs(objective: Objective) -> int:
    if not objective.target_weights:
        return 0
    return int(objective.settings.epochs * objective.network.scheme.unsupervised_epoch_fraction)


def _build_history_row(terms: dict[str, Tensor], epoch: int, split: str) -> HistoryRow:
    """Convert the loss ``terms`` to a row. Raise ``DataError`` if the loss is not finite."""
    values = {name: float(value) for name, value in terms.items() if name != UNSUPERVISED_LOSS_KEY}
    if not math.isfinite(values["loss"]):
        raise DataError(
            f"Training diverged in epoch {epoch}: the {split} loss is {values['loss']}, and must "
            "be finite. Lower --learning-rate.",
            code="training_diverged",
            epoch=epoch,
            split=split,
        )
    return {"epoch": epoch, "split": split, **values}


def _train_epoch(
    objective: Objective,
    optimizer: Adam,
    training_set: TrainingDataset,
    device: torch.device,
    progress: TrainingProgress,
    is_supervised: bool,
) -> dict[str, Tensor]:
    """Train on ``training_set`` for one epoch from ``progress``. Return each term's mean."""
    settings = objective.settings
    network = objective.network.train()
    step_count = math.ceil(len(training_set) / settings.batch_size)
    loss_key = "loss" if is_supervised else UNSUPERVISED_LOSS_KEY
    mean_terms: dict[str, Tensor] = {}
    for step, batch in enumerate(training_set.iterate_shuffled_batches(step_count, device)):
        elapsed_epochs = progress.elapsed_epochs + (step + 0.5) / step_count
        factor = network.scheme.schedule(progress._replace(elapsed_epochs=elapsed_epochs))
        learning_rate = settings.learning_rate * factor
        terms = objective.evaluate_batch(batch)
        optimizer.take_step(terms[loss_key], learning_rate)
        for name, value in terms.items():
            mean_terms[name] = mean_terms.get(name, 0) + value.detach() / step_count
    return mean_terms
