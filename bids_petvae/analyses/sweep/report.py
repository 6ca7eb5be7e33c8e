"""The report section on the hyperparameter sweep's two phase diagrams."""

import pandas as pd

from bids_petvae.analyses.inputs import ModelSummary, ScoredScans
from bids_petvae.analyses.sweep import regimes
from bids_petvae.analyses.sweep.compute import SweepResult
from bids_petvae.model.target_validation import MIN_TARGET_CORRELATION
from bids_petvae.reporting import charts
from bids_petvae.reporting.display_names import (
    get_display_name,
)
from bids_petvae.reporting.rendered_figure import RenderedFigure
from bids_petvae.reporting.section import Section

# Each diagram's row parameter, metric and caption.
_DIAGRAMS = {
    "dimension": ("latent_dim", "dispersion", "Dispersion of the latents, trained without guides."),
    "guidance": ("alpha", "r", "Correlation of z0 with the first guide."),
}


def build_section(result: SweepResult, scans: ScoredScans, model_summary: ModelSummary) -> Section:
    """Draw the phase diagrams of ``result``, and state the recommended options."""
    section = Section("Phase diagrams")
    sweep = result.sweep
    counts = scans.table.groupby("split").participant_id.nunique()
    sample = f"{counts['validation']} validation participants"
    for best in sweep[sweep.recommended].itertuples():
        alpha = f" --alpha {best.alpha:g}" if model_summary.guides else ""
        section.findings.append(
            f"In {sample}, the sweep recommends --latent-dim {best.latent_dim} "
            f"--beta {best.beta:g}{alpha}."
        )
    if not section.findings:
        section.findings.append(
            f"No setting in the sweep was stable in {sample}. Widen the grid with --sweep."
        )
    section.add_text(
        f"Collapsed: dispersion under {regimes.MIN_RELATIVE_DISPERSION} times the square root of "
        f"the dimension. Deterministic: over {regimes.MAX_RELATIVE_DISPERSION:g} times. Unguided: "
        f"validation r under {MIN_TARGET_CORRELATION}. Memorised: training r exceeds validation r "
        f"by more than {regimes.MAX_GENERALIZATION_GAP}."
    )
    section.methods.append(
        f"In a hyperparameter sweep, {len(sweep)} models were fitted to the training set "
        f"(n = {counts['train']}) and evaluated in the validation set (n = {counts['validation']})."
    )
    for name, cells in sweep.groupby("diagram", sort=False):
        row_parameter, metric, caption = _DIAGRAMS[str(name)]
        section.add_figure(f"sweep-{name}", _plot_diagram(cells, row_parameter, metric), caption)
    return section


def _plot_diagram(cells: pd.DataFrame, row_parameter: str, metric: str) -> RenderedFigure:
    panels = {}
    for split in ("train", "validation"):
        values = cells[f"{metric}_{split}"]
        table = cells.assign(value=values, text=values.map("{:.2f}\n".format) + cells.regime)
        panels[get_display_name(split)] = (
            table.pivot(index=row_parameter, columns="beta", values="value"),
            table.pivot(index=row_parameter, columns="beta", values="text"),
        )
    limit = 1 if metric == "r" else cells.dispersion_train.max()
    return charts.plot_heatmaps(panels, get_display_name(metric), limit)
