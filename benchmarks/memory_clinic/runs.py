"""The benchmark's commands. Each writes one directory, and is skipped once it has succeeded."""

import json
import os
import resource
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from benchmarks.commands import build_command, build_release_environment
from bids_petvae.io import storage

_TRAINING_SCRIPT = Path(__file__).with_name("train.py")


def run_stage(
    directory: Path, command: Sequence[str], environment: Mapping[str, str] | None = None
) -> Path:
    """Return ``directory``, after running ``command`` to write it unless that has been done."""
    marker_path = directory.with_name(f"{directory.name}.done")
    if directory.exists() and marker_path.exists():
        return directory
    marker_path.unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)
    directory.parent.mkdir(parents=True, exist_ok=True)
    log_path = directory.with_name(f"{directory.name}.log")
    initial_seconds = _get_child_cpu_seconds()
    with log_path.open("w") as log:
        result = subprocess.run(command, stdout=log, stderr=log, env=environment, check=False)
    if result.returncode:
        raise SystemExit(f"The command for {directory} failed. See {log_path}.")
    print(f"{directory}: {_get_child_cpu_seconds() - initial_seconds:.0f} CPU-seconds", flush=True)
    marker_path.touch()
    return directory


def simulate_cohort(directory: Path, *options: object) -> Path:
    """Simulate the dataset ``directory`` with the simulator's ``options``."""
    return run_stage(
        directory, build_command("bids_petvae_simulate", directory, "--nprocs", 1, *options)
    )


def copy_without_score(bids_directory: Path, copy_directory: Path) -> Path:
    """Return ``copy_directory``, a copy of ``bids_directory`` that has no MMSE column."""
    shutil.rmtree(copy_directory, ignore_errors=True)
    shutil.copytree(bids_directory, copy_directory, copy_function=os.link)
    for path in copy_directory.glob("sub-*/*_sessions.tsv"):
        storage.write_tsv(path, pd.read_csv(path, sep="\t").drop(columns="MMSE"))
    return copy_directory


@dataclass(frozen=True)
class Pipeline:
    """A release of the product, with the ``options`` of every run, by their Python names.

    ``release`` is the source directory of another release, or None for the installed one.
    """

    options: Mapping[str, object] = field(default_factory=dict)
    release: Path | None = None

    def train(self, bids_directory: Path, directory: Path, **options: object) -> Path:
        """Train on ``bids_directory`` in ``directory``, and return the model's directory."""
        text = json.dumps({"nprocs": 1, **self.options, **options}, default=str)
        self._run(directory, _TRAINING_SCRIPT, bids_directory, directory, text)
        return directory / "group" / "model"

    def run_participant_level(
        self, bids_directory: Path, directory: Path, *arguments: object
    ) -> Path:
        """Run ``participant`` with ``arguments`` from ``bids_directory`` to ``directory``."""
        level = (bids_directory, directory, "participant", "--nprocs", 1)
        return self._run(directory, "-m", "bids_petvae", *level, *arguments)

    def _run(self, directory: Path, *arguments: object) -> Path:
        environment = build_release_environment(self.release) if self.release else None
        return run_stage(directory, build_command("python", "-P", *arguments), environment)


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
