"""Preprocess one scan into derivatives, unless they are current."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np

from bids_petvae.config import tracers
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.errors import DataError, PetvaeError, TransientFailure, UnusableScan
from bids_petvae.io import storage
from bids_petvae.io.attenuation_markers import is_uncorrected_label
from bids_petvae.io.entities import parse_entities
from bids_petvae.io.layouts import PETVAE, RAW
from bids_petvae.io.scans import ImageOrigin, Scan
from bids_petvae.model.preprocessing_config import PreprocessingConfig
from bids_petvae.outputs.cache import Provenance, Record, ResultWriter
from bids_petvae.outputs.contents import FileState, RawSource, ScanContent
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.preprocessing.harmonization import compute_scanner_fingerprint
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.preprocessing.misalignment import find_misaligned_scans
from bids_petvae.preprocessing.pipeline import PreprocessedScan, preprocess_scan
from bids_petvae.preprocessing.reading import convert_read_error, open_scan
from bids_petvae.preprocessing.registration.transforms import format_itk_affine
from bids_petvae.resources import limit_threads
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import compute_brain_mask
from bids_petvae.workflows import scan_revisions
from bids_petvae.workflows.batches import split_into_batches
from bids_petvae.workflows.cache_records import get_scan_entry, get_scan_metadata, get_source_state
from bids_petvae.workflows.run_config import RunConfig, ScanSelection
from bids_petvae.workflows.source_tracking import get_dataset_id

logger = logging.getLogger(__name__)

_FRAME_FIELDS = (
    "FrameTimesStart",
    "FrameDuration",
    "FrameReferenceTime",
    "DecayCorrectionFactor",
    "ScaleFactor",
    "ScatterFraction",
    "PromptRate",
    "RandomRate",
    "SinglesRate",
)

read_target = lru_cache(maxsize=4)(storage.read_image)


@dataclass(frozen=True)
class ScanBatch:
    """The scans of one job, and the identifier of their dataset in the records."""

    scans: list[Scan]
    dataset_id: str | None


def batch_stale_scans(config: RunConfig, selection: ScanSelection) -> list[ScanBatch]:
    """Group the used scans of ``selection`` whose images are not current into batches."""
    preprocessor = Preprocessor.from_config(config)
    scans = [scan for scan in selection.used_scans if not preprocessor.is_scan_current(scan)]
    dataset_id = get_dataset_id(config) if scans else None
    batches = split_into_batches(scans, [1] * len(scans), config.settings.resources)
    return [ScanBatch(batch, dataset_id) for batch in batches]


def preprocess_batch(config: RunConfig, scan_batch: ScanBatch) -> list[Path]:
    """Preprocess each scan of ``scan_batch``, and return the images that exist afterwards."""
    preprocessor = Preprocessor.from_config(config, scan_batch.dataset_id)
    with limit_threads(1):
        for scan in scan_batch.scans:
            preprocessor.update_scan(scan)
    paths = [config.output.get_image_path(scan.name) for scan in scan_batch.scans]
    return [path for path in paths if path.exists()]


@dataclass(frozen=True)
class Preprocessor:
    """Preprocesses the scans of ``origin`` into ``output``, and records each outcome."""

    output: OutputPaths
    config: PreprocessingConfig
    origin: ImageOrigin
    dataset_id: str | None = None

    @classmethod
    def from_config(cls, config: RunConfig, dataset_id: str | None = None) -> Self:
        """Create the preprocessor of the run ``config``, for the dataset ``dataset_id``."""
        return cls(config.output, config.preprocessing_config, config.origin, dataset_id)

    def compute_provenance(self, scan: Scan, source: FileState) -> Provenance:
        """Digest the ``source`` file, the sidecar of ``scan`` and the configuration."""
        digest = storage.compute_digest(
            self.config.to_json(),
            source["digest"],
            scan.metadata,
            *scan_revisions.describe_decay_change(scan),
        )
        return Provenance.for_step("preprocess", {"source": digest})

    def compute_source_digest(self, scan: Scan) -> str:
        """Return the digest of the current inputs of ``scan``."""
        record = get_scan_entry(self.output, scan.name).read()
        return self.compute_provenance(scan, get_source_state(scan.path, record)).inputs["source"]

    def get_matching_record(self, scan: Scan) -> Record[ScanContent] | None:
        """Return the record of ``scan`` if its inputs are unchanged. Outputs are not verified."""
        record = get_scan_entry(self.output, scan.name).read()
        provenance = self.compute_provenance(scan, get_source_state(scan.path, record))
        return record if record and record.key == provenance.key else None

    def is_scan_current(self, scan: Scan) -> bool:
        """Check that ``scan`` has a valid record, to which every check has been applied."""
        record = self._get_valid_record(scan)
        return record is not None and not self._needs_checks(record)

    def _get_valid_record(self, scan: Scan) -> Record[ScanContent] | None:
        """Return the record of ``scan`` if its inputs and its output files are unchanged."""
        entry = get_scan_entry(self.output, scan.name)
        if not (record := entry.read()):
            return None
        source = get_source_state(scan.path, record)
        if record.key != self.compute_provenance(scan, source).key:
            return None
        if source != record.content["source"]:  # the same content with a new stat signature
            record = entry.write(replace(record, content=record.content | {"source": source}))
        return entry.verify_checksums(record)

    def update_scan(self, scan: Scan) -> None:
        """Preprocess ``scan`` unless it is current. A failure is recorded, not raised."""
        record = self._get_valid_record(scan)
        if record and not self._needs_checks(record):
            return
        if record and (content := self._apply_added_checks(scan, record)):
            get_scan_entry(self.output, scan.name).write(replace(record, content=content))
            return
        self._write_scan(scan)

    def _needs_checks(self, record: Record[ScanContent]) -> bool:
        """Check whether ``record`` predates a check. A copied image is checked at its source."""
        if record.content["reason"] or self.origin.tool == PETVAE:
            return False
        return record.content.get("checks", 0) < scan_revisions.CHECKS_REVISION

    def _apply_added_checks(self, scan: Scan, record: Record[ScanContent]) -> ScanContent | None:
        """Return the updated content of ``record``, or None if ``scan`` fails an added check."""
        settings = scan_revisions.get_check_settings(self.config.preprocessing)
        content = record.content.copy()
        content["checks"] = scan_revisions.CHECKS_REVISION
        try:
            result = self._run_pipeline(scan, open_scan(scan.path), settings)
        except Exception as error:  # _write_scan encounters it again, and records it.
            return None if scan_revisions.invalidates_record(error) else content
        metadata = get_scan_metadata(record)
        quality = {**metadata.quality, "fit": result.quality["fit"]}
        content["facts"] = replace(metadata, quality=quality).to_json()
        return content

    def _write_scan(self, scan: Scan) -> None:
        entry = get_scan_entry(self.output, scan.name)
        source = get_source_state(scan.path, None)
        previous_record = entry.read()
        writer = entry.open_writer()
        content: ScanContent = {
            "reason": None,
            "facts": {},
            "dataset": self.dataset_id,
            "location": str(self.origin.root),
            "relative": scan.relative_path,
            "source": source,
            "raw": self._describe_raw_source(scan, source),
            "checks": scan_revisions.CHECKS_REVISION,
        }
        try:
            write_outputs = (
                self._copy_derivative if self.origin.tool == PETVAE else self._preprocess_scan
            )
            metadata = write_outputs(scan, writer)
            writer.commit(self.compute_provenance(scan, source), content | {"facts": metadata})
            return
        except TransientFailure as error:
            reason = str(error)
        except UnusableScan as error:
            writer.commit(self.compute_provenance(scan, source), content | {"reason": str(error)})
            return
        except PetvaeError:
            raise
        except MemoryError as error:
            reason = str(convert_read_error(error))
        except Exception as error:  # one malformed file must not stop a cohort
            logger.debug("Preprocessing %s failed:", scan.path, exc_info=True)
            reason = f"unexpected error: {error!r}; please report this"
        # The error may be transient, so nothing is deleted, and the next run tries again.
        for name in writer.previous_files:
            with suppress(OSError):
                writer.register_files([self.output.root / name])
        writer.commit(
            None, (previous_record.content if previous_record else content) | {"reason": reason}
        )

    def _describe_raw_source(self, scan: Scan, source: FileState) -> RawSource | None:
        if self.origin.tool == RAW:
            sidecar = storage.compute_digest(scan.metadata)
            return {"relative": scan.relative_path, "digest": source["digest"], "sidecar": sidecar}
        source_record = get_scan_entry(OutputPaths(self.origin.root), scan.name).read()
        return source_record.content["raw"] if source_record else None

    def _run_pipeline(
        self, scan: Scan, image: nib.Nifti1Image, settings: PreprocessingSettings
    ) -> PreprocessedScan:
        return preprocess_scan(
            image,
            scan.metadata,
            read_target(self.output.get_target_path(self.config.target)),
            settings,
            self.config.radiotracer,
            allow_uncorrected=is_uncorrected_label(parse_entities(scan.name).get("rec", "")),
        )

    def _build_sidecar(self, scan: Scan, result: PreprocessedScan) -> dict[str, Any]:
        tracer = self.config.tracer
        sidecar: dict[str, Any] = {"TracerName": tracer}
        if not self.origin.anonymous:
            sidecar |= {
                name: value for name, value in scan.metadata.items() if name not in _FRAME_FIELDS
            }
            sidecar |= self._get_sources_field(scan)
        sidecar |= result.sidecar
        if tracers.normalize_tracer_name(str(sidecar["TracerName"])) != tracer:
            sidecar["TracerName"] = tracer  # The source has a scanner's default.
        target_path = self.output.get_target_path(self.config.target)
        return sidecar | {
            "SkullStripped": False,
            "Resolution": f"{self.config.resolution:g} mm isotropic",
            "SpatialReference": target_path.relative_to(self.output.root),
        }

    def _preprocess_scan(self, scan: Scan, writer: ResultWriter) -> dict[str, Any]:
        image = open_scan(scan.path)
        result = self._run_pipeline(scan, image, self.config.preprocessing)
        uptake = np.asarray(result.image.dataobj)[_get_brain_mask(self.config.resolution)]
        global_uptake = float(uptake[uptake != 0].mean())
        metadata = PreprocessingMetadata(
            quality=result.quality | result.pose | {"global_uptake": global_uptake},
            to_template=np.asarray(result.to_template).tolist(),
            scanner=compute_scanner_fingerprint(scan.metadata, image),
            time_window=result.sidecar.get("TimeWindow"),
        ).to_json()
        sidecar = self._build_sidecar(scan, result)
        writer.write_image(
            self.output.get_image_path(scan.name),
            result.image,
            sidecar | {"Preprocessing": metadata},
        )
        if self.config.registration != "none" or "RealignedBy" in result.sidecar:
            writer.write_bytes(
                self.output.get_transform_path(scan.name, ".txt"),
                format_itk_affine(result.to_native).encode(),
            )
        if result.warp is not None:
            writer.write_image(
                self.output.get_transform_path(scan.name, ".nii.gz"), result.warp, None
            )
        return metadata

    def _copy_derivative(self, scan: Scan, writer: ResultWriter) -> dict[str, Any]:
        """Copy an earlier run's image of ``scan``, with its transforms."""
        try:
            image = storage.read_image(scan.path)
            metadata = scan.metadata["Preprocessing"]
        except (OSError, EOFError, KeyError, nib.wrapstruct.WrapStructError) as error:
            raise convert_read_error(error) from error
        writer.write_image(
            self.output.get_image_path(scan.name),
            image,
            {**scan.metadata, **self._get_sources_field(scan)},
        )
        for extension in (".txt", ".nii.gz"):
            path = self.output.get_transform_path(scan.name, extension)
            if (source_path := scan.path.with_name(path.name)).exists():
                writer.write_bytes(path, source_path.read_bytes())
        return metadata

    def _get_sources_field(self, scan: Scan) -> dict[str, list[str]]:
        return {
            "Sources": [
                f"bids:{'raw' if self.origin.tool == RAW else 'source'}:{scan.relative_path}"
            ]
        }


def exclude_failed_scans(
    selection: ScanSelection,
    config: PreprocessingConfig,
    read_record: Callable[[Scan], Record[ScanContent] | None],
) -> ScanSelection:
    """Exclude the scans for which ``read_record`` reports a failure, and use their earlier runs.

    If ``config`` has no registration, a scan that is misaligned with the others fails too.
    """
    pending_scans = selection.used_scans
    records: dict[str, Record[ScanContent]] = {}
    while pending_scans:
        failures = {}
        for scan in pending_scans:
            if record := read_record(scan):
                records[scan.name] = record
                if reason := record.content["reason"]:
                    failures[scan.name] = reason
        selection, pending_scans = selection.exclude_scans(failures)
        names = [scan.name for scan in selection.used_scans]
        if config.registration == "none" and records.keys() >= set(names):
            poses = {name: get_scan_metadata(records[name]).quality for name in names}
            selection, pending_scans = selection.exclude_scans(find_misaligned_scans(poses))
    return selection


@cache
def _get_brain_mask(resolution: float) -> np.ndarray:
    mask = compute_brain_mask(Grid(resolution)).copy()
    mask.flags.writeable = False
    return mask


def read_preprocessed(path: Path) -> np.ndarray:
    """Read the voxels of the preprocessed image ``path``."""
    try:
        return np.ascontiguousarray(storage.read_image(path).dataobj)  # as the masks are
    except Exception as error:  # gzip, isal and nibabel each have their own
        raise DataError(
            f"{path} cannot be read ({error!r}). Repeat the command.",
            code="unreadable_result",
            path=path,
        ) from error
