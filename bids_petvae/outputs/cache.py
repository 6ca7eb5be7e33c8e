"""The cache of results. Each has a record of its provenance, which is written after its files.

A result is valid if its record has the current inputs, settings and revision, and its files have
their recorded digests. Reuse, resumption after a kill and rejection of stale results all use this.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from bids_petvae import __version__
from bids_petvae.io import storage
from bids_petvae.model.schema import UnknownKeyError
from bids_petvae.outputs import migrations, schema
from bids_petvae.outputs.contents import FileState

if TYPE_CHECKING:
    import nibabel as nib
    import pandas as pd

# Increment a step's revision when it would compute a different result from the same inputs, so
# that stored results are recomputed. The steps are preprocess, model, subject, report and each
# analysis; one that is not listed is at revision 1. Incrementing section recomputes every analysis,
# for a change to the format of all sections.
REVISIONS = {
    "associations": 2,
    "classify": 3,
    "cohort": 2,
    "compare": 3,
    "glm": 2,
    "sites": 2,
    "section": 6,
    "prognosis": 2,
    "model": 11,
    "subject": 9,
}
_GENERATED_BY = [{"Name": "bids_petvae", "Version": __version__}]


def read_file_state(path: Path, recorded_state: FileState | None = None) -> FileState:
    """Return the state of ``path``, reading it only if it differs from ``recorded_state`` by stat.

    A copy or a swap can preserve the size and modification time, but not the inode and ctime.
    """
    status = path.stat()
    stat_signature = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
    if recorded_state and recorded_state["stamp"] == stat_signature:
        return recorded_state
    return {"digest": _compute_cached_digest(path, tuple(stat_signature)), "stamp": stat_signature}


@lru_cache(maxsize=2**14)
def _compute_cached_digest(path: Path, stat_signature: tuple[int, ...]) -> str:
    return storage.compute_file_digest(path)


@dataclass(frozen=True)
class Provenance:
    """The digests of a result's ``inputs``, and the ``settings`` and code that computed it."""

    step: str
    revision: int
    inputs: Mapping[str, Any]
    settings: Mapping[str, Any]

    @classmethod
    def for_step(
        cls, step: str, inputs: Mapping[str, Any], settings: Mapping[str, Any] | None = None
    ) -> Self:
        """Create the provenance of ``inputs`` and ``settings`` at ``step``'s current revision."""
        return cls(step, REVISIONS.get(step, 1), inputs, settings or {})

    @cached_property
    def key(self) -> str:
        """The digest of all fields."""
        return storage.compute_digest(self.step, self.revision, self.inputs, self.settings)


@dataclass(frozen=True)
class Record[Content]:
    """The provenance and files of one result.

    Attributes
    ----------
    provenance
        None while the files are being written, and after a transient error.
    version
        The release of bids_petvae that computed the result.
    files
        The state of each file, by its path relative to the output directory.
    content
        The result's JSON values. ``outputs.contents`` declares their types.
    """

    provenance: Provenance | None
    version: str
    files: dict[str, FileState]
    content: Content

    @property
    def key(self) -> str | None:
        """The key of the provenance, if there is one."""
        return self.provenance.key if self.provenance else None


@dataclass(frozen=True)
class CacheEntry[Content]:
    """The ``path`` of one record in the output directory ``root``."""

    root: Path
    path: Path

    def read(self) -> Record[Content] | None:
        """Read the record, or return None if it is absent or damaged."""
        try:
            stored = migrations.upgrade_record(json.loads(self.path.read_bytes()), self.root)
            return schema.RECORD.decode(
                Record,
                {key: stored[key] for key in schema.RECORD.keys.values()},
                provenance=partial(schema.PROVENANCE.decode, Provenance),
                files=dict,
                content=dict,
            )
        except FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError:
            return None
        except AttributeError, UnknownKeyError:  # the provenance is no mapping, or has other keys
            return None

    def write(self, record: Record[Content]) -> Record[Content]:
        """Write ``record`` atomically, and return it."""
        stored = schema.RECORD.encode(record, provenance=schema.PROVENANCE.encode)
        storage.write_json(self.path, {"format": migrations.RECORD_FORMAT} | stored)
        return record

    def get_if_valid(self, provenance: Provenance) -> Record[Content] | None:
        """Return the record if it has ``provenance`` and its files are unchanged, else None."""
        record = self.read()
        return self.verify_checksums(record) if record and record.key == provenance.key else None

    def verify_checksums(
        self, record: Record[Content], update_signatures: bool = True
    ) -> Record[Content] | None:
        """Return ``record`` if its files have their recorded digests, else None.

        The files of a copied directory have new stat signatures. ``update_signatures`` stores
        them, so that later runs do not read every file.
        """
        files = {}
        for name, recorded_state in record.files.items():
            try:
                files[name] = read_file_state(self.root / name, recorded_state)
            except OSError:
                return None
            if recorded_state["digest"] not in (None, files[name]["digest"]):
                return None
        if update_signatures and files != record.files:
            return self.write(replace(record, files=files))
        return record

    def open_writer(self, model_id: str | None = None) -> ResultWriter[Content]:
        """Invalidate the result, and return a writer of its replacement for model ``model_id``."""
        previous_record = self.read()
        if previous_record is None:
            return ResultWriter(self, set(), model_id)
        self.write(replace(previous_record, provenance=None))
        return ResultWriter(self, set(previous_record.files), model_id)

    def discard(self) -> None:
        """Delete the record and its files."""
        _delete_files(self.root, self.open_writer().previous_files)
        self.path.unlink(missing_ok=True)


@dataclass
class ResultWriter[Content]:
    """Writes the files of one record. Their sidecars name the release and ``model_id``."""

    entry: CacheEntry[Content]
    previous_files: set[str]
    model_id: str | None
    files: dict[str, FileState] = field(default_factory=dict)

    def register_files(self, paths: Iterable[Path]) -> None:
        """Add the existing files ``paths`` to the record."""
        for path in paths:
            self.files[path.relative_to(self.entry.root).as_posix()] = read_file_state(path)

    def write_bytes(self, path: Path, content: bytes) -> None:
        """Write ``content`` to ``path``."""
        self.register_files([storage.write_bytes(path, content)])

    def write_image(
        self, path: Path, image: nib.Nifti1Image, sidecar: Mapping[str, Any] | None
    ) -> None:
        """Write ``image`` to ``path``, with ``sidecar`` unless that is None."""
        self.register_files([storage.write_image(path, image)])
        if sidecar is None:
            return
        model_field = {"ModelID": self.model_id} if self.model_id else {}
        metadata = {"GeneratedBy": _GENERATED_BY, **sidecar, **model_field}
        self.register_files([storage.write_json(storage.get_sidecar_path(path), metadata)])

    def write_table(self, path: Path, table: pd.DataFrame, columns: Mapping[str, str]) -> None:
        """Write ``table`` to ``path``, with a sidecar of the descriptions in ``columns``."""
        sidecar: dict = {name: {"Description": columns[name]} for name in table}
        sidecar["model_id"] = {
            "Description": "The model that made this result",
            "GeneratedBy": _GENERATED_BY,
        }
        storage.write_tsv(path, table.assign(model_id=self.model_id))
        self.register_files([path, storage.write_json(storage.get_sidecar_path(path), sidecar)])

    def commit(self, provenance: Provenance | None, content: Content) -> Record[Content]:
        """Delete the files that only the previous record had, and record ``provenance``."""
        _delete_files(self.entry.root, self.previous_files - set(self.files))
        return self.entry.write(Record(provenance, __version__, self.files, content))


def _delete_files(root: Path, relative_paths: Iterable[str]) -> None:
    """Delete the ``relative_paths`` that are inside ``root``, and their emptied directories."""
    root = root.resolve()
    for name in relative_paths:
        directory = (root / name).parent.resolve()
        if directory.is_relative_to(root):
            (root / name).unlink(missing_ok=True)
            with suppress(OSError):
                directory.rmdir()
                directory.parent.rmdir()
