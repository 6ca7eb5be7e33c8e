"""Scratch files of training: the cohort's model inputs, checkpoints and job results."""

import io
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock

from bids_petvae.io import storage
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.preprocessing.harmonization import Scanner
from bids_petvae.preprocessing.intensity import IntensityNormalizer
from bids_petvae.progress import track_progress
from bids_petvae.resources import limit_threads
from bids_petvae.space.standard import compute_standard_support
from bids_petvae.space.volume_stacks import iterate_chunks
from bids_petvae.workflows.preprocessing import read_preprocessed

if TYPE_CHECKING:
    from bids_petvae.networks.trainer import TrainingState


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write the named ``arrays`` to the ``.npz`` file ``path`` atomically."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    storage.write_bytes(path, buffer.getvalue())


def write_job_result(path: Path, result: object) -> None:
    """Write a job's ``result`` to ``path``, where it survives an interruption of the run."""
    storage.write_bytes(path, pickle.dumps(result))


def read_job_result(path: Path) -> Any:
    """Read what ``write_job_result`` wrote to ``path``."""
    return pickle.loads(path.read_bytes())


@dataclass(frozen=True)
class CohortImages:
    """An output directory's preprocessed images. ``digests`` identifies each scan's.

    ``brain_only`` model inputs are 0 beyond the brain's edge, and take a third of the space.
    """

    output: OutputPaths
    work_directory: Path
    digests: dict[str, str | None]
    thread_count: int
    brain_only: bool
    scanners: Mapping[str, Scanner]

    def read_preprocessed(self, scan: str) -> np.ndarray:
        """Read the voxels of the preprocessed image of ``scan``."""
        return read_preprocessed(self.output.get_image_path(scan))

    def map_images[T](
        self, scans: Sequence[str], function: Callable[[np.ndarray, Scanner], T], title: str
    ) -> Iterator[T]:
        """Apply ``function`` to the image and the scanner of each of ``scans``, a few at a time."""

        def process_scan(scan: str) -> T:
            return function(self.read_preprocessed(scan), self.scanners[scan])

        def generate_results() -> Iterator[T]:
            with limit_threads(1), ThreadPoolExecutor(min(self.thread_count, 8)) as pool:
                for rows in iterate_chunks(len(scans), 64):
                    yield from pool.map(process_scan, [scans[row] for row in rows])

        return iter(track_progress(generate_results(), title, len(scans)))

    def open_model_inputs(self, scans: Sequence[str], intensity: IntensityNormalizer) -> VolumeFile:
        """Return ``scans`` scaled by ``intensity``, from a file that the first caller writes."""
        scanners = [self.scanners[scan] for scan in scans]
        key = storage.compute_digest(self._compute_key(scans, intensity), scanners, self.brain_only)
        voxel_mask = (
            intensity.mask | compute_standard_support(intensity.grid) | (not self.brain_only)
        )
        volumes = VolumeFile(self.work_directory / f"{key}.store", len(scans), voxel_mask)
        self.work_directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self.work_directory / "store.lock"):
            if not volumes.path.exists():
                for outdated_path in self.work_directory.glob("*.store"):
                    outdated_path.unlink()
                storage.remove_partial_files([self.work_directory], before=time.time() - 60)
                scaled = self.map_images(
                    scans, lambda *scan: intensity(*scan)[voxel_mask].data, "Reading images"
                )
                storage.write_chunks(volumes.path, scaled)
        return volumes

    def compute_scanner_moments(
        self, scans: Sequence[str], intensity: IntensityNormalizer
    ) -> np.ndarray:
        """Return ``intensity.compute_scanner_moments`` of ``scans``, computed once in a run."""
        key = self._compute_key(scans, replace(intensity, scanner_model=None))
        path = self.work_directory / f"moments-{key}.npz"
        if not path.exists():
            moments = self.map_images(
                scans, lambda image, _: intensity.compute_scanner_moments(image), "Harmonizing"
            )
            write_arrays(path, {"moments": np.array(list(moments))})
        with np.load(path) as arrays:
            return arrays["moments"]

    def _compute_key(self, scans: Sequence[str], intensity: IntensityNormalizer) -> str:
        digests = [self.digests[scan] for scan in scans]
        return storage.compute_digest(_describe_value(intensity), digests)


def _describe_value(value: Any) -> Any:
    """Replace each array in the nested dataclass ``value`` with its digest."""
    if isinstance(value, np.ndarray):
        return storage.compute_bytes_digest(value.tobytes())
    if is_dataclass(value):
        return {item.name: _describe_value(getattr(value, item.name)) for item in fields(value)}
    return value


@dataclass(frozen=True)
class VolumeFile:
    """(scans, x, y, z) float16 volumes, of which one file holds the ``voxel_mask`` voxels.

    Rows are read rather than mapped, since mapped pages would count against a job's memory limit.
    """

    path: Path
    scan_count: int
    voxel_mask: np.ndarray

    def __len__(self) -> int:
        return self.scan_count

    def __getitem__(self, rows: Any, /) -> np.ndarray:
        volumes = np.zeros((len(rows), *self.voxel_mask.shape), np.float16)
        values = np.empty(np.count_nonzero(self.voxel_mask), np.float16)
        with self.path.open("rb") as file:
            for volume, row in zip(volumes, rows, strict=True):
                file.seek(int(row) * values.nbytes)
                file.readinto(values.data)
                volume[self.voxel_mask] = values
        return volumes


@dataclass
class CheckpointFile:
    """A training's state on disk. It skips epochs so that saving takes under 5% of the time."""

    path: Path
    _next_save_time: float = 0.0

    def load(self) -> TrainingState | None:
        """Read the last saved state, if there is one."""
        import torch

        return torch.load(self.path, "cpu", weights_only=True) if self.path.exists() else None

    def save(self, state: TrainingState) -> None:
        """Write ``state``, unless the previous one was written too recently."""
        if (start := time.monotonic()) >= self._next_save_time:
            import torch

            buffer = io.BytesIO()
            torch.save(state, buffer)
            storage.write_bytes(self.path, buffer.getvalue())
            self._next_save_time = start + 20 * (time.monotonic() - start)
