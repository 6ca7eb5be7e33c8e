"""Render the model card, which describes a model's cohort, performance and limits."""

import re

from bids_petvae.model import confounding, schema
from bids_petvae.model.manifest import Manifest

LIMITS = (
    "For research only. This is no medical device and gives no diagnosis.",
    "Norms, intervals and probabilities are valid for cohorts and scanners like those above. For "
    "another scanner, run `group --model` on a cohort from it, and use the recalibrated model.",
    "Class probabilities hold only among these classes, in these proportions. A disease that the "
    "model never saw is still distributed among them, and is not always flagged as atypical.",
    "Uptake is relative, so a change that is uniform over the brain is not detected.",
    "So that nobody can be picked out, counts are approximate, small groups are not listed, and "
    "means and SDs carry noise.",
)


def render_model_card(manifest: Manifest) -> str:
    """Return the card of the model in ``manifest`` as Markdown."""
    card = manifest.card
    training = schema.TRAINING.encode(manifest.training)
    settings = {**manifest.preprocessing_config.to_json(), **manifest.scaling, **training}
    guides = [f"{guide.label} ({guide.weight:g})" for guide in manifest.guides]
    settings["guides"] = ", ".join(guides) or "none"
    setting_rows = [{"setting": name, "value": value} for name, value in settings.items()]
    blocks = [
        f"# bids_petvae model {manifest.id}",
        f"Made by bids_petvae {manifest.software}.",
        *_list_caveats(manifest),
        *_render_table("Cohort", card["cohort"]),
        *_render_table("Held-out metrics", card["figures"]),
        *_render_table("Recalibration cohort", card.get("norm_cohort", [])),
        *_render_table("Settings", setting_rows),
        "## Limits",
        "\n".join(f"- {limit}" for limit in LIMITS),
    ]
    return "\n\n".join(blocks) + "\n"


def describe_site_confounding(manifest: Manifest) -> str | None:
    """Explain why the model in ``manifest`` cannot separate site from disease, if it cannot."""
    consequence = "so a difference between scanners can read as disease."
    if manifest.control is None:
        return f"The model has no controls, {consequence}"
    if entry := manifest.card.get(confounding.CARD_KEY):
        fraction = entry["patient_fraction"]
        quantity = f"About {fraction:.0%}" if fraction else "Under 5%"
        return (
            f"{quantity} of the patients come from a site or scanner with no controls, or almost "
            f"none, {consequence}"
        )
    if confounding.is_training_confounded(manifest.card):
        return f"Many training patients came from a site or scanner with no controls, {consequence}"
    return None


def _list_caveats(manifest: Manifest) -> list[str]:
    caveats = []
    if manifest.card["simulated"]:
        caveats.append("**Trained on simulated data. It says nothing about real patients.**")
    if parent_id := manifest.card.get("renormed_from"):
        caveats.append(f"This is model {parent_id}, recalibrated on another cohort's controls.")
    if warning := describe_site_confounding(manifest):
        caveats.append(f"**Site and diagnosis are confounded.** {warning}")
    if manifest.conversion:
        start, end = map(_format_cell, manifest.conversion)
        caveats.append(
            f"Its risks are of conversion to {end}, and apply only to patients with {start}."
        )
    for guide in manifest.guides:
        if not manifest.is_target_validated(guide):
            name = _format_cell(guide.name)
            caveats.append(f"**The guide {name} failed validation, so it is not scored.**")
    return caveats


def _render_table(title: str, rows: list[dict]) -> list[str]:
    """Return a heading and a Markdown table, or nothing if there are no ``rows``."""
    if not rows:
        return []
    cells = [list(rows[0]), *(row.values() for row in rows)]
    header, *lines = ("| " + " | ".join(map(_format_cell, values)) + " |" for values in cells)
    delimiter = "|" + "---|" * len(rows[0])
    return [f"## {title}", "\n".join([header, delimiter, *lines])]


def _format_cell(value: object) -> str:
    """Format ``value`` on one line, with Markdown and HTML characters escaped."""
    if value is None:
        return "n/a"
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return re.sub(r"([\\|<>\[\]*`&])", r"\\\1", " ".join(text.split()))
