"""The methods paragraph on the network, and on how each of its latents was fitted."""

import pandas as pd

from bids_petvae.clinical.targets import LatentTarget
from bids_petvae.config.networks import NETWORKS
from bids_petvae.model.manifest import Manifest
from bids_petvae.reporting.pages import join_with_and

_LEGACY_ARCHITECTURES = {
    "linear-convolutional": "It had a linear path, initialised by regression and principal "
    "component analysis of 4 mm voxels, beside a small convolutional one.",
    "veen-unpretrained": "It had a published convolutional architecture (Veen et al.).",
}


def describe_model(manifest: Manifest, history: pd.DataFrame | None) -> str:
    """Describe the model of ``manifest``. ``history`` is None for an external model."""
    training = manifest.training
    introduction = (
        "The model was a variational autoencoder (Kingma and Welling, 2014) with "
        f"{training.latent_dim} latent variables."
    )
    if history is None:
        return f"{introduction} It was trained on another cohort, and its weights were not changed."
    legacy_name = manifest.legacy_architecture
    network = NETWORKS[training.network]
    architecture = _LEGACY_ARCHITECTURES[legacy_name] if legacy_name else network.methods_text
    sentences = [introduction, architecture]
    selected_epoch = history.epoch[history.selected].max()
    if selected_epoch:
        loss = (
            f"the {training.reconstruction.upper()} reconstruction loss plus {training.beta:g} "
            f"times the {training.divergence.upper()} divergence"
        )
        if "courses" in history:
            loss += " plus the trajectory mixture's negative log-likelihood"
        sentences.append(
            f"It was trained with Adam (Kingma and Ba, 2015; learning rate "
            f"{training.learning_rate:g}, batch size up to {training.batch_size}) on {loss}; epoch "
            f"{selected_epoch} of {history.epoch.max()} was selected by its validation loss."
        )
    else:
        sentences.append("No epoch lowered the validation loss, so the initial weights were kept.")
    is_supervised = bool(selected_epoch and training.alpha and manifest.guides)
    if any(guide.severity and guide.uses_diagnosis for guide in manifest.guides):
        sentences.append(_describe_diagnosis_target(manifest, network.has_regression_latents))
    if network.has_regression_latents and not legacy_name:
        sentences += _describe_regression_latents(manifest, is_supervised)
    elif is_supervised:
        terms = [
            f"z{index} by {guide.label} (weight {training.alpha * abs(guide.weight):g})"
            for index, guide in enumerate(manifest.guides)
        ]
        sentences.append(
            f"A {training.similarity.capitalize()} similarity term in the loss (Vázquez-García et "
            f"al., 2026) guided {join_with_and(terms)}. Any other latent was unsupervised."
        )
    elif manifest.guides and manifest.architecture == "linear-convolutional":
        sentences.append(f"Latents were initialised as {_describe_regressions(manifest.guides)}.")
    else:
        sentences.append("All latents were unsupervised.")
    return " ".join(sentences)


def _describe_diagnosis_target(manifest: Manifest, is_default_network: bool) -> str:
    """Define the target of z0 for a ``manifest`` in which it uses the diagnosis."""
    score = manifest.severity_score
    definition = "0 for controls and 1 for patients"
    if is_default_network:
        definition = (
            "0 for controls and, for patients, the total of their spatial component loadings after "
            "Wiener filtering against the controls' variation"
        )
    combination = f", combined with {score.name} where it was recorded" if score else ""
    return f"The target of z0 ({manifest.guides[0].label}) was {definition}{combination}."


def _describe_regressions(guides: tuple[LatentTarget, ...]) -> str:
    terms = [
        f"z{index} of {'sign-reversed ' if guide.weight < 0 else ''}{guide.label}"
        for index, guide in enumerate(guides)
    ]
    return f"cross-fitted ridge regression estimates ({', '.join(terms)})"


def _describe_regression_latents(manifest: Manifest, is_supervised: bool) -> list[str]:
    """Describe the default network's latents. Training changes z0, and only rescales the others.

    ``is_supervised`` is whether the selected weights were trained with a similarity term.
    """
    guides = manifest.guides
    training = manifest.training
    if not guides:
        return ["The latents were principal components of the inputs, up to scale."]
    sentences = [f"The supervised latents were fitted as {_describe_regressions(guides)}."]
    if is_supervised:
        sentences.append(
            "Training then combined z0 linearly with the estimate from the trajectory stage, by a "
            f"coefficient learned from a {training.similarity.capitalize()} similarity term with "
            f"{guides[0].label} (weight {training.alpha * abs(guides[0].weight):g})."
        )
    if guides[0].severity:
        sentences.append(
            f"Any covariance of z0 with age or site beyond that of {guides[0].label} was reduced "
            "by a linear correction, where these were recorded and the sample size allowed."
        )
    if len(guides) < training.latent_dim:
        last = training.latent_dim - 1
        names = f"z{last}" if last == len(guides) else f"z{len(guides)} to z{last}"
        sentences.append(f"Principal components of the residual inputs gave {names}.")
    if training.latent_dim > 1:
        sentences.append("Apart from z0, training could change only the scale of a latent.")
    return sentences
