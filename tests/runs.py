"""Run the commands on simulated cohorts, and read their outputs."""

import contextlib
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

from bids_petvae.cli import simulate as simulator
from bids_petvae.cli.main import main
from bids_petvae.io import storage

LOW_RESOLUTION_ARGS = ("--resolution", "6")
SHORT_TRAINING_ARGS = ("--split", "50/20/30", "--inner-folds", "0", "--epochs", "2")
FAST_GROUP_ARGS = (*LOW_RESOLUTION_ARGS, *SHORT_TRAINING_ARGS, "--analysis", "associations")


def simulate_cohort(directory, *options):
    """Simulate with the plain anatomy, on which the tests' bounds were set."""
    arguments = [directory, "--plain-anatomy", "--voxel-size", 4, *options]
    assert simulator.main(list(map(str, arguments))) == 0
    return directory


def build_arguments(bids_directory, output_directory, level, *options):
    return [str(bids_directory), str(output_directory), level, "--nprocs", "1", *map(str, options)]


def run_cli(*command, expected_exit_code=0):
    """Run ``command`` (directories, level, options), and return its output and log."""
    return run_entry_point(main, build_arguments(*command), expected_exit_code)


def run_entry_point(entry_point, arguments, expected_exit_code=0):
    """Call ``entry_point`` with ``arguments``, check its exit code, and return its output."""
    captured_output = io.StringIO()
    with contextlib.redirect_stderr(captured_output), contextlib.redirect_stdout(captured_output):
        try:
            exit_code = entry_point(arguments)
        except SystemExit as exit_request:
            exit_code = exit_request.code
    assert exit_code == expected_exit_code, captured_output.getvalue()
    return captured_output.getvalue()


def start_cli_process(*command, **options):
    command_line = [sys.executable, "-m", "bids_petvae", *build_arguments(*command)]
    return subprocess.Popen(command_line, stderr=subprocess.PIPE, text=True, **options)


def compute_pearson_r(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def read_truth(bids_directory):
    return read_tsv(bids_directory / "sourcedata/truth/truth.tsv")


def read_tsv(path):
    return pd.read_csv(path, sep="\t", keep_default_na=False, na_values=["n/a"])


def read_group_table(output_directory, name):
    return read_tsv(output_directory / "group" / f"{name}.tsv")


def find_single_file(directory, pattern):
    (path,) = directory.rglob(pattern)
    return path


def load_voxels(path):
    return nib.load(path).get_fdata()


def edit_tsv(path, edit_table):
    storage.write_tsv(path, edit_table(read_tsv(path)))


def copy_subjects(bids_directory, directory, participant_ids):
    """Copy the scans of ``participant_ids``, without clinical tables, to a new dataset."""
    directory.mkdir(exist_ok=True)
    shutil.copy(bids_directory / "dataset_description.json", directory)
    for participant_id in participant_ids:
        shutil.copytree(
            bids_directory / participant_id,
            directory / participant_id,
            ignore=shutil.ignore_patterns("*.tsv"),
        )
    return directory


def compute_file_digests(directory, skipped_names=("runs", "config.json", ".work")):
    """Digest each file in ``directory``, except ``skipped_names`` and stat signatures."""

    def compute_digest(path):
        if path.suffix != ".json":
            return storage.compute_file_digest(path)
        return storage.compute_bytes_digest(re.sub(rb'"stamp": \[[^]]*\]', b"", path.read_bytes()))

    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        path.as_posix(): compute_digest(directory / path)
        for path in files
        if set(skipped_names).isdisjoint(path.parts)
    }


def compute_result_digests(output_directory):
    """Digest the results, without the files that contain input paths or the given options."""
    return compute_file_digests(
        output_directory, skipped_names=("logs", "log", ".work", "dataset_description.json")
    )


def run_bids_validator(directory):
    validator = Path(sys.executable).with_name("bids-validator-deno")
    process = subprocess.run(
        [validator, directory, "--ignoreWarnings"], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout
