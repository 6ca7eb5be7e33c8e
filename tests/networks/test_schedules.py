"""Learning-rate schedules, and the early stopping of the ``veen`` networks."""

import numpy as np
import pytest
import torch

from bids_petvae import GuidedVAE
from bids_petvae.networks import schedules, veen
from bids_petvae.networks.adam import Adam
from bids_petvae.networks.schedules import TrainingProgress
from tests.networks.synthetic_cohorts import make_linear_cohort

BASE_LEARNING_RATE = 3e-3


@pytest.mark.parametrize("elapsed_epochs", np.linspace(0.01, 0.99, 8))
def test_plateau_schedule_of_one_epoch_is_one_cycle(elapsed_epochs):
    progress = TrainingProgress(elapsed_epochs, epoch_count=1, plateau_count=0)
    expected = schedules.compute_one_cycle_factor(progress)
    assert schedules.compute_plateau_factor(progress) == pytest.approx(expected)


@pytest.mark.parametrize(("plateau_count", "expected"), [(0, 1), (1, 0.5), (3, 0.125)])
def test_plateau_schedule_halves_rate_at_each_plateau(plateau_count, expected):
    assert schedules.compute_plateau_factor(TrainingProgress(7.5, 100, plateau_count)) == expected


@pytest.fixture
def fit_veen(monkeypatch):
    """Return a function that fits a ``veen`` network to tiny volumes, without pretraining."""
    monkeypatch.setattr(veen, "_PRETRAINING_STEP_COUNT", 0)
    volumes = make_linear_cohort(24, shape=(8, 8, 8))[0]

    def fit(epochs):
        model = GuidedVAE(
            3, network="veen", epochs=epochs, batch_size=8, learning_rate=BASE_LEARNING_RATE
        )
        return model.fit(volumes, validation=np.arange(24) >= 16)

    return fit


def test_veen_trains_until_validation_loss_stops_falling(fit_veen, monkeypatch):
    learning_rates = []
    take_step = Adam.take_step

    def record_step(optimizer, loss, learning_rate):
        learning_rates.append(learning_rate)
        take_step(optimizer, loss, learning_rate)

    monkeypatch.setattr(Adam, "take_step", record_step)
    rows = [row for row in fit_veen(1000).history_ if row["split"] == "validation"]
    selected = next(row for row in rows if row["selected"])

    assert 5 < selected["epoch"] < 900
    assert rows[-1]["epoch"] == selected["epoch"] + 3 * 8  # a plateau is 8 epochs of 2 steps
    assert min(row["loss"] for row in rows) > selected["loss"] - 1e-3
    assert max(learning_rates) == BASE_LEARNING_RATE
    assert learning_rates[-1] <= BASE_LEARNING_RATE / 4


def test_veen_training_changes_encoder_convolutions(fit_veen):
    initial, trained = (fit_veen(epochs).network_.encoder[2].weight for epochs in (0, 20))
    assert torch.linalg.norm(trained - initial) > 0.1 * torch.linalg.norm(initial)
