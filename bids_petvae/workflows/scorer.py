"""Score one preprocessed scan, and write its tables and maps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from bids_petvae.analyses.columns import REGION_COLUMNS, SCORE_COLUMNS, describe_columns
from bids_petvae.measures import regional_z
from bids_petvae.measures.burden import get_participant_label
from bids_petvae.measures.class_probabilities import update_diagnosis
from bids_petvae.measures.risk import mask_inapplicable_risks
from bids_petvae.model.biomarker_model import BiomarkerModel, ScanResult
from bids_petvae.model.cached_model import load_cached_model
from bids_petvae.model.manifest import ModelFiles
from bids_petvae.model.out_of_fold import FoldEncoder
from bids_petvae.model.visit_comparison import VisitComparator, have_different_labels
from bids_petvae.outputs.cache import ResultWriter
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.privacy.fingerprints import compute_fingerprint
from bids_petvae.reporting.visit import Visit
from bids_petvae.space import anatomy
from bids_petvae.space.atlases import Atlas, append_anatomy_atlas, find_region_voxels
from bids_petvae.stats.regional_means import compute_regional_means

_MAPS = {
    "deviation": ("deviation", "z", "Normal scores against controls; NaN where not measured"),
    "counterfactual": ("counterfactual", "mean", "The scan as it would be without the disease"),
    "hypometabolism": ("hypometabolism", "effect", "Fractional change due to disease"),
    "uptake": ("uptake", "effect", "Fractional change due to disease"),
    "difference": ("counterfactual", "effect", "What the disease has changed in the scan"),
}
# The quantization step of each statistic, which is far below its noise.
_QUANTIZATION_STEPS = {"z": 2**-4, "mean": 2**-8, "effect": 2**-9}


@dataclass(frozen=True)
class Scorer:
    """Scores scans with the model in ``model_files``, which each process loads once."""

    output: OutputPaths
    model_files: ModelFiles
    atlases: Sequence[Atlas]
    _regions: dict[bytes, dict] = field(default_factory=dict)

    @property
    def model(self) -> BiomarkerModel:
        return load_cached_model(self.model_files)

    @cached_property
    def _comparator(self) -> VisitComparator:
        return VisitComparator(self.model)

    def score_visit(self, visit: Visit, earlier: Sequence[Visit], writer: ResultWriter) -> Visit:
        """Score ``visit``, write its tables and maps with ``writer``, and return it with them.

        ``earlier`` are the participant's scored visits, the oldest first.
        """
        model = self.model
        context = visit.context
        to_template = np.array(visit.preprocessing.to_template)
        latents = self._get_out_of_fold_latents(visit)
        result = model.score_preprocessed(
            visit.volume,
            context.age,
            to_template=to_template,
            latents=latents,
            participant_label=get_participant_label(visit.name),
            scanner=visit.scanner,
        )
        result.update_scores(self._compare_with_earlier(visit, result, earlier))
        result.update_scores(context.out_of_fold_scores)
        update_diagnosis(result, model.manifest.classes)
        result.scores.update(mask_inapplicable_risks(result.scores, context.is_at_risk))
        is_local = self._has_local_norms(visit)
        trained_on = self._is_training_subject(visit)
        result.scores.update(split=context.split, trained_on=trained_on, local_norms=is_local)
        result.scores["held_out"] = context.fold_index is not None or not trained_on
        result.scores["model_id"] = result.scores.pop("model_id")
        row = pd.DataFrame([result.scores]).drop(columns="model_id")
        writer.write_table(
            self.output.get_latents_path(visit.name), row, describe_columns(row, SCORE_COLUMNS)
        )
        self._write_maps(visit.name, result, writer)
        table = self._build_regional_table(visit, result)
        columns = describe_columns(table, REGION_COLUMNS | regional_z.REGION_TABLE_COLUMNS)
        writer.write_table(self.output.get_regions_path(visit.name), table, columns)
        return replace(visit, result=result, regions=table[["atlas", "region", "mean"]])

    def _compare_with_earlier(
        self, visit: Visit, result: ScanResult, earlier: Sequence[Visit]
    ) -> dict[str, object]:
        labels = [
            (item.preprocessing.scanner, item.context.recorded_site)
            for item in (*earlier[-1:], visit)
        ]
        results = [item.result for item in earlier if item.result]
        has_other_label = have_different_labels(labels[0], labels[-1])
        return self._comparator.compare_with_earlier(result, results, has_other_label)

    def _has_local_norms(self, visit: Visit) -> bool:
        context = visit.context
        if context.site_has_controls is not None:
            return context.site_has_controls
        is_known_scanner = visit.preprocessing.scanner in self.model.manifest.scanners
        return context.in_normative_cohort or is_known_scanner

    def _is_training_subject(self, visit: Visit) -> bool:
        """Check the label of ``visit``, and for a new scan also its fingerprint."""
        if visit.context.in_training_cohort or visit.context.split != "new":
            return visit.context.in_training_cohort
        fingerprint = compute_fingerprint(visit.volume, self.model.intensity.grid)
        return bool(self.model.match_training_subjects(fingerprint[None])[0])

    def _write_maps(self, scan_name: str, result: ScanResult, writer: ResultWriter) -> None:
        for name, image in result.maps.items():
            description, statistic, text = _MAPS[name]
            quantized_image = self.model.intensity.grid.create_quantized_image(
                np.asarray(image.dataobj), _QUANTIZATION_STEPS[statistic]
            )
            path = self.output.get_scan_map_path(scan_name, description, statistic)
            writer.write_image(path, quantized_image, {"Description": text})

    def _build_regional_table(self, visit: Visit, result: ScanResult) -> pd.DataFrame:
        """Tabulate the deviation map's mean in each region, with the anatomical regions' z."""
        assert result.regions is not None
        mask = self.model.intensity.mask
        image = result.maps.get("deviation")
        deviation = np.asarray(image.dataobj) if image else np.full(mask.shape, np.nan)
        means = compute_regional_means(
            {"deviation": deviation}, self._get_region_voxels(visit), mask
        )
        return means.merge(
            result.regions.assign(atlas=anatomy.ANATOMY_ATLAS_NAME), "left", ["atlas", "region"]
        )

    def _get_out_of_fold_latents(self, visit: Visit) -> np.ndarray | None:
        """Return out-of-fold latents if ``visit``'s participant trained the saved network."""
        model = self.model
        fold = visit.context.fold_index
        stored = visit.context.out_of_fold_scores
        if fold is None:
            return None
        if stored:
            return np.array(
                [stored[f"z{index}"] for index in range(model.vae.latent_dim)], np.float32
            )
        content = self.output.get_fold_network_path(model.id, fold).read_bytes()
        return FoldEncoder.from_bytes(content, model).transform(
            model.prepare_encoder_input(visit.volume, visit.scanner)
        )[0]

    def _get_region_voxels(self, visit: Visit) -> dict:
        to_template = np.array(visit.preprocessing.to_template)
        grid = self.model.intensity.grid
        if (key := to_template.tobytes()) not in self._regions:
            self._regions.clear()
            atlases = append_anatomy_atlas(self.atlases)
            self._regions[key] = {
                atlas.name: find_region_voxels(atlas, grid, to_template) for atlas in atlases
            }
        return self._regions[key]
