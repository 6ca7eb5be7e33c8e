"""Read an output directory's model with its training record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from bids_petvae.model.manifest import MANIFEST_FILENAME, Manifest, ModelFiles, read_manifest
from bids_petvae.model.study_design import TrainingSummary
from bids_petvae.outputs.cache import CacheEntry, Provenance
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.schema import TRAINING_SUMMARY


@dataclass(frozen=True)
class SavedModel:
    """A model directory. A model from elsewhere has no ``provenance`` and no ``training``.

    ``exact_paths`` has, by role, the files without privacy noise that replace the directory's when
    the output directory scores its own scans. Releases before model format 3 wrote none.
    """

    directory: Path
    manifest: Manifest
    provenance: Provenance | None = None
    training: TrainingSummary | None = None
    exact_paths: Mapping[str, Path] = field(default_factory=dict)

    @property
    def files(self) -> ModelFiles:
        """The files that score the scans of this output directory."""
        return ModelFiles(self.directory, self.manifest.id, tuple(self.exact_paths.items()))


def get_model_cache_entry(output: OutputPaths, model_id: str) -> CacheEntry[dict]:
    """Return the cache entry of the training of ``model_id`` in ``output``."""
    return CacheEntry(output.root, output.get_training_record_path(model_id))


def read_saved_model(output: OutputPaths) -> SavedModel | None:
    """Read the manifest and the training record of the model in ``output``, if it has one."""
    if not (output.model / MANIFEST_FILENAME).exists():
        return None
    manifest = read_manifest(output.model)
    entry = get_model_cache_entry(output, manifest.id)
    record = entry.read()
    if not (record and entry.verify_checksums(record, update_signatures=False)):
        return SavedModel(output.model, manifest)
    summary = TRAINING_SUMMARY.decode(TrainingSummary, record.content)
    exact_paths = {
        role: path
        for role, path in output.get_exact_model_paths(manifest.id).items()
        if path.relative_to(output.root).as_posix() in record.files
    }
    return SavedModel(output.model, manifest, record.provenance, summary, exact_paths)
