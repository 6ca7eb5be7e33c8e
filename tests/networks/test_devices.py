"""Device selection, mixed precision and training on a GPU."""

from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from sklearn.base import clone

from bids_petvae import GuidedVAE
from bids_petvae.config.networks import NETWORKS
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.errors import UsageError
from bids_petvae.networks import devices, trainer
from bids_petvae.networks.adam import Adam
from bids_petvae.networks.dataset import TrainingDataset
from bids_petvae.networks.devices import select_device
from bids_petvae.networks.estimator import get_network_class
from bids_petvae.networks.objective import Objective
from bids_petvae.networks.schedules import TrainingProgress
from bids_petvae.networks.trajectory_vae.nmf_basis import COMPONENT_COUNT
from tests.networks.synthetic_cohorts import compute_pearson_r, make_linear_cohort


@pytest.mark.parametrize(
    "options",
    [
        *({"network": name} for name in NETWORKS),
        {"similarity": "spearman", "reconstruction": "ssim"},
        {"similarity": "mutual-information", "reconstruction": "bce", "divergence": "mmd"},
    ],
    ids=str,
)
def test_train_epoch_never_synchronizes_with_host(options, monkeypatch):
    """A meta tensor raises if its value is read, or if it is combined with a CPU tensor."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # unsupported on meta
    device = torch.device("meta")
    settings = TrainingSettings(batch_size=8, **options)
    network = get_network_class(settings.network)(8, 2, np.ones((91, 109, 91), bool), 2).to(device)
    shapes = network.loss_mask.shape, [2], [8 + 1 + 2 * COMPONENT_COUNT]
    dataset = TrainingDataset(*(torch.empty(16, *size, device=device) for size in shapes))
    objective = Objective(network, settings, (1.0, 1.0))
    optimizer = Adam(network.get_parameter_groups())
    progress = TrainingProgress(0, settings.epochs, 0)
    terms = trainer._train_epoch(objective, optimizer, dataset, device, progress, True)
    assert terms["loss"].is_meta
    assert objective.evaluate_dataset(dataset, device)["loss"].is_meta
    assert {float(step_count) for group in optimizer.state for step_count, *_ in group} == {2}


@pytest.mark.validation
@pytest.mark.parametrize("network", ["default", "veen"])
def test_fit_in_bfloat16_matches_float32(network, monkeypatch):
    volumes, factors, _ = make_linear_cohort()
    test_volumes, test_factors, _ = make_linear_cohort(200, seed=1)
    options = {"epochs": 12, "batch_size": 16, "learning_rate": 3e-3, "alpha": 2, "voxel_size": 4}

    def fit_and_evaluate():
        model = GuidedVAE(4, network=network, device="cpu", **options).fit(volumes, factors[:, 0])
        latents = model.transform(test_volumes)
        error = np.mean((model.inverse_transform(latents) - test_volumes) ** 2)
        return compute_pearson_r(latents[:, 0], test_factors[:, 0]), error, model.history_

    expected_r, expected_error, float32_history = fit_and_evaluate()
    monkeypatch.setattr("bids_petvae.networks.objective._uses_mixed_precision", lambda *_: True)
    actual_r, actual_error, bfloat16_history = fit_and_evaluate()
    assert bfloat16_history != float32_history
    assert actual_r == pytest.approx(expected_r, abs=0.01)
    assert actual_error == pytest.approx(expected_error, rel=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("network", NETWORKS)
def test_fit_on_gpu_restores_on_cpu(network):
    volumes, factors, _ = make_linear_cohort(24, shape=(91, 109, 91))
    model = GuidedVAE(4, network=network, epochs=3, batch_size=8, device="cuda")
    latents = model.fit(volumes, factors[:, 0]).transform(volumes)
    assert np.isfinite(latents).all()
    assert latents.std(0).min() > 0
    restored = clone(model).set_params(device="cpu").load_arrays(model.export_arrays())
    np.testing.assert_allclose(restored.transform(volumes), latents, atol=1e-5)


@pytest.mark.parametrize(
    ("capability", "architectures", "expected"),
    [
        ((7, 0), ["sm_75", "sm_80", "sm_90", "sm_120", "compute_120"], "cpu"),
        ((8, 6), ["sm_75", "sm_80", "sm_90"], "cuda"),
        ((10, 0), ["sm_80", "sm_90"], "cpu"),
        ((12, 1), ["sm_90", "compute_90"], "cuda"),
    ],
)
def test_select_device_rejects_unsupported_architecture(
    monkeypatch, capability, architectures, expected
):
    return_values = {
        "init": None,
        "get_device_capability": capability,
        "get_arch_list": architectures,
        "get_device_name": "Tesla V100",
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert select_device("auto", "vazquez") == expected
    if expected == "cpu":
        with pytest.raises(UsageError) as error:
            select_device("cuda", "vazquez")
        assert error.value.code == "gpu_unsupported"
        assert error.value.values == {"device_name": "Tesla V100"}


def test_select_device_auto_uses_gpu_only_if_preferred(monkeypatch):
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_90"])
    selected = {network: select_device("auto", network) for network in NETWORKS}
    assert selected == {"default": "cpu", "vazquez": "cuda", "veen": "cuda", "veen-cae": "cuda"}
    assert select_device("cuda", "default") == "cuda"


def test_select_device_reports_old_driver_versions(monkeypatch, caplog):
    torch_error = RuntimeError(
        "The NVIDIA driver on your system is too old (found version 12040). Please update"
    )
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=torch_error))
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(devices.logger, "handlers", [caplog.handler])
    devices._warn_once.cache_clear()
    with pytest.raises(UsageError, match=r"CUDA 12\.4.*CUDA 13\.2") as error:
        select_device("cuda", "default")
    assert error.value.code == "gpu_driver_too_old"
    assert error.value.values == {"supported_version": "12.4", "required_version": "13.2"}
    assert select_device("auto", "vazquez") == "cpu"
    assert "CUDA 12.4" in caplog.text


@pytest.mark.parametrize(
    "torch_error",
    [
        AssertionError("Torch not compiled with CUDA enabled"),
        RuntimeError("Found no NVIDIA driver"),
    ],
)
def test_select_device_requires_gpu_only_for_cuda(monkeypatch, caplog, torch_error):
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=torch_error))
    monkeypatch.setattr(devices.logger, "handlers", [caplog.handler])
    assert select_device("auto", "vazquez") == "cpu"
    assert not caplog.records
    with pytest.raises(UsageError, match=str(torch_error)) as error:
        select_device("cuda", "vazquez")
    assert error.value.code == "gpu_not_found"
