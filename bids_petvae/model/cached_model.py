"""The one model that a process keeps in memory while it scores or analyses a cohort."""

from functools import lru_cache

from bids_petvae.errors import DataError
from bids_petvae.model.biomarker_model import BiomarkerModel
from bids_petvae.model.directory import read_model
from bids_petvae.model.manifest import ModelFiles, read_manifest


@lru_cache(maxsize=1)
def load_cached_model(files: ModelFiles) -> BiomarkerModel:
    """Load ``files`` once, and verify that their directory still holds their model."""
    manifest = read_manifest(files.directory)
    if manifest.id != files.model_id:
        raise DataError(
            f"The model in {files.directory} was replaced during this run: its id is "
            f"{manifest.id}; expected {files.model_id}. Repeat the command.",
            code="model_replaced",
            expected=files.model_id,
            actual=manifest.id,
        )
    return read_model(manifest, manifest.get_file_paths(files.directory) | dict(files.exact_paths))
