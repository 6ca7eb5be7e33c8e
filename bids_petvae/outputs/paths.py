"""The path of each file in an output directory."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class OutputPaths:
    """The paths in the output directory ``root``, for images in ``space`` at ``resolution`` mm.

    In every method, ``scan_name`` is a source file's name without its suffix.
    """

    root: Path
    space: str = ""
    resolution: float = 2.0

    @property
    def resolution_label(self) -> str:
        """The value of the ``res`` entity."""
        return f"{self.resolution:g}".replace(".", "p")

    @property
    def _grid_entities(self) -> str:
        return f"space-{self.space}_res-{self.resolution_label}"

    def _get_scan_path(self, scan_name: str, suffix: str) -> Path:
        entities = scan_name.split("_")[:2]
        directories = [entity for entity in entities if entity.startswith(("sub-", "ses-"))]
        return self.root.joinpath(*directories, "pet", f"{scan_name}_{suffix}")

    def get_image_path(self, scan_name: str) -> Path:
        """Return the path of the preprocessed image of ``scan_name``."""
        return self._get_scan_path(scan_name, f"{self._grid_entities}_desc-preproc_pet.nii.gz")

    def get_transform_path(self, scan_name: str, extension: str) -> Path:
        """Return the path of the affine (``extension`` is .txt) or the warp of ``scan_name``."""
        return self._get_scan_path(scan_name, f"from-pet_to-{self.space}_mode-image_xfm{extension}")

    def get_latents_path(self, scan_name: str) -> Path:
        """Return the path of the table of the latents and scores of ``scan_name``."""
        return self._get_scan_path(scan_name, "latents.tsv")

    def get_regions_path(self, scan_name: str) -> Path:
        """Return the path of the regional table of ``scan_name``."""
        return self._get_scan_path(scan_name, "regions.tsv")

    def get_scan_map_path(self, scan_name: str, description: str, statistic: str) -> Path:
        """Return the path of the map of ``scan_name`` with ``description`` and ``statistic``."""
        entities = f"{self._grid_entities}_desc-{description}_stat-{statistic}"
        return self._get_scan_path(scan_name, f"{entities}_statmap.nii.gz")

    def get_subject_report_path(self, participant_id: str) -> Path:
        """Return the path of the page of ``participant_id``."""
        return self.root / f"{participant_id}.html"

    @property
    def viewer_script(self) -> Path:
        """The image viewer's script, which the subjects' pages share."""
        return self.root / "viewer.js"

    def get_scan_record_path(self, scan_name: str) -> Path:
        """Return the path of the preprocessing record of ``scan_name``."""
        return self.root / scan_name.split("_")[0] / "log" / f"{scan_name}.json"

    def list_scan_records(self, participant_id: str = "sub-*") -> list[Path]:
        """List the existing preprocessing records of ``participant_id``, or of all participants."""
        return sorted(self.root.glob(f"{participant_id}/log/sub-*.json"))

    def get_subject_record_path(self, participant_id: str) -> Path:
        """Return the path of the record of the scores and page of ``participant_id``."""
        return self.root / participant_id / "log" / "results.json"

    @property
    def group(self) -> Path:
        """The directory of the group level's results."""
        return self.root / "group"

    @property
    def group_report(self) -> Path:
        """The group level's page."""
        return self.root / "group.html"

    @property
    def model(self) -> Path:
        """The model directory."""
        return self.group / "model"

    @property
    def bibliography(self) -> Path:
        """The references of the group report, as BibTeX."""
        return self.group / "references.bib"

    def get_table_path(self, name: str) -> Path:
        """Return the path of the group table ``name``."""
        return self.group / f"{name}.tsv"

    def get_figure_path(self, name: str, extension: str = ".png") -> Path:
        """Return the path of the group figure ``name`` in the format of ``extension``."""
        return self.group / "figures" / f"{name}{extension}"

    def get_group_map_path(
        self, directory: str, contrast: str, description: str, statistic: str
    ) -> Path:
        """Return the path of the map with these entities in ``group/<directory>``."""
        entities = f"{self._grid_entities}_contrast-{contrast}_desc-{description}_stat-{statistic}"
        return self.group / directory / f"{entities}_statmap.nii.gz"

    @property
    def logs(self) -> Path:
        """The directory of the logs and the group level's records."""
        return self.root / "logs"

    @property
    def config(self) -> Path:
        """The ``--config-file`` that repeats the last group run."""
        return self.logs / "config.json"

    @property
    def settings(self) -> Path:
        """The persisted options."""
        return self.logs / "settings.json"

    @property
    def description(self) -> Path:
        """The BIDS dataset description."""
        return self.root / "dataset_description.json"

    def get_target_path(self, target_id: str) -> Path:
        """Return the path of the registration target with the name or digest ``target_id``."""
        return self.logs / f"target-{target_id}.nii.gz"

    @property
    def lock(self) -> Path:
        """The file that a group run locks."""
        return self.logs / "group.lock"

    def get_stage_record_path(self, name: str) -> Path:
        """Return the path of the record of the analysis or report ``name``."""
        return self.logs / "stages" / f"{name}.json"

    def get_training_record_path(self, model_id: str) -> Path:
        """Return the path of ``model_id``'s record, which lists participants and is not shared."""
        return self.logs / "training" / f"{model_id}.json"

    def get_exact_model_paths(self, model_id: str) -> dict[str, Path]:
        """Return the files of ``model_id`` without privacy noise, by role. They are not shared."""
        return {
            role: self.logs / "training" / f"{model_id}_{role}.safetensors"
            for role in ("network", "norms")
        }

    def get_fold_network_path(self, model_id: str, fold_index: int) -> Path:
        """Return the path of the network of ``model_id`` that holds out ``fold_index``.

        It scores the later scans of that fold's participants.
        """
        return self.logs / "training" / f"{model_id}_fold{fold_index}.safetensors.gz"
