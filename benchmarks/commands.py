"""Run the installed commands, and measure their elapsed time and peak memory."""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class ResourceUsage:
    """A command's elapsed time, and the peak resident memory summed over its processes."""

    seconds: float
    gigabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.gigabytes:.1f} GB"


def build_command(program: str, *arguments: object) -> list[str]:
    """Return the command line that runs ``program`` of this environment with ``arguments``."""
    return [str(Path(sys.executable).with_name(program)), *map(str, arguments)]


def measure_command(*arguments: object) -> ResourceUsage:
    """Run ``bids_petvae`` with ``arguments``."""
    return _measure_process(build_command("bids_petvae", *arguments), os.environ)


def measure_release_command(source_directory: Path, *arguments: object) -> ResourceUsage:
    """Run the ``bids_petvae`` in ``source_directory`` with ``arguments``.

    That release uses this environment's libraries. Pass only options that its manual documents.
    """
    command = build_command("python", "-P", "-m", "bids_petvae", *arguments)
    return _measure_process(command, build_release_environment(source_directory))


def build_release_environment(source_directory: Path) -> dict[str, str]:
    """Return the variables with which ``python -P`` imports from ``source_directory``."""
    # Without this check, the import would fall back to the installed package.
    if not (source_directory / "bids_petvae" / "__main__.py").is_file():
        raise SystemExit(
            f"--release {source_directory} has no bids_petvae/__main__.py. "
            "Pass the root directory of a release's source."
        )
    variables = {"PYTHONPATH": str(source_directory), "PYTHONWARNINGS": "ignore"}
    return os.environ | variables


def simulate_dataset(bids_directory: Path, *options: object) -> Path:
    """Return ``bids_directory``, after simulating it with ``options`` if it does not exist.

    The built-in anatomy is the plain one, on which the benchmarks' goals were set.
    """
    options = ("--plain-anatomy", *options)
    if not (bids_directory / "dataset_description.json").exists():
        command = build_command("bids_petvae_simulate", bids_directory, *options)
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return bids_directory


def _measure_process(command: list[str], environment: Mapping[str, str]) -> ResourceUsage:
    start_time = time.perf_counter()
    peak_bytes = 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    while True:
        with suppress(psutil.Error):
            processes = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
        with suppress(psutil.TimeoutExpired):
            if exit_code := process.wait(POLL_INTERVAL_SECONDS):
                raise subprocess.CalledProcessError(exit_code, command)
            return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e9)
