"""Render ``group.html``, a single self-contained file."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bids_petvae.reporting import viewer
from bids_petvae.reporting.pages import render_template
from bids_petvae.reporting.section import StoredSection, is_section_empty
from bids_petvae.space.volume_stacks import unmask_values

if TYPE_CHECKING:
    from bids_petvae.model.biomarker_model import BiomarkerModel


def render_group_page(
    sections: Sequence[StoredSection],
    methods: tuple[list[str], Sequence[object]],
    dataset: str,
    model: BiomarkerModel,
    simulated: bool,
    pages: Mapping[str, str],
) -> str:
    """Render the report of ``model`` on ``dataset``, with a notice if it is ``simulated``.

    ``methods`` is the paragraphs and their references. ``pages`` gives the URL to which each
    participant's or scan's name links, in any table.
    """
    paragraphs, references = methods
    ordered = sorted(sections, key=lambda section: not section["is_leading"])
    layers = [layer for section in ordered for layer in section["layers"]]
    return render_template(
        "group.html",
        sections=[section for section in ordered if not is_section_empty(section)],
        empty_sections=[section for section in ordered if is_section_empty(section)],
        warnings=[line for section in sections for line in section["warnings"]],
        methods=paragraphs,
        references=references,
        dataset=dataset,
        model_id=model.id,
        simulated=simulated,
        pages=pages,
        scenes=[_build_scene(layers, model)] if layers else [],
        viewer_file=None,
        viewer_script=viewer.build_viewer_script,
    )


def _build_scene(maps: Sequence[viewer.Layer], model: BiomarkerModel) -> viewer.Scene:
    intensity = model.intensity
    grid = intensity.grid
    mean = viewer.downsample_volume(unmask_values(intensity.mean_uptake, intensity.mask, np.nan))
    layers = [viewer.create_image_layer("Mean uptake", mean, "ratio to the brain"), *maps]
    return viewer.build_scene(
        "The study", layers, grid, viewer.compute_stride(grid.shape), model.to_template
    )
