"""A cohort and its steps: the public way to run a study from Python."""

import reprlib
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nibabel as nib
import pandas as pd

from bids_petvae.config.analyses import ALWAYS_ANALYSED
from bids_petvae.config.options import validate_options
from bids_petvae.config.settings import Settings
from bids_petvae.errors import UsageError
from bids_petvae.io import storage
from bids_petvae.outputs.paths import OutputPaths
from bids_petvae.outputs.persisted_options import resolve_settings
from bids_petvae.reporting.displayed_result import DisplayedResult
from bids_petvae.workflows.cache_records import read_scan_records
from bids_petvae.workflows.cohort_loading import build_scans_table, load_scored_cohort
from bids_petvae.workflows.output_directory import lock_output_directory
from bids_petvae.workflows.preflight import RunInputs, prepare_run
from bids_petvae.workflows.runner import execute_run

if TYPE_CHECKING:
    from bids import BIDSLayout

    from bids_petvae.model.biomarker_model import BiomarkerModel


@dataclass(frozen=True)
class PreprocessingResult(DisplayedResult):
    """The result of ``Study.preprocess``.

    Attributes
    ----------
    scans
        One row for each PET file, with its status and any exclusion reason.
    images
        Each usable scan in template space, by scan name.
    """

    scans: pd.DataFrame
    images: dict[str, nib.Nifti1Image]


@dataclass(frozen=True)
class FitResult(DisplayedResult):
    """The result of ``Study.fit``.

    Attributes
    ----------
    model
        The saved model, as ``load_model`` returns it.
    clinical, latents
        Each scan's clinical values, and its latents and scores. Both are indexed by scan.
    """

    model: "BiomarkerModel"  # noqa: UP037
    clinical: pd.DataFrame
    latents: pd.DataFrame


class Study:
    """The analysis of one BIDS dataset, with its output directory and options.

    Each method runs any earlier steps that it requires, writes the same files as the command line,
    and reuses up-to-date results.

    Parameters
    ----------
    dataset
        The dataset's directory, or a ``BIDSLayout`` of it, in which case only its files are used.
    output_dir
        The directory for the results.
    **options
        The command line's options under their Python names, as in ``resolution=4`` or
        ``guide=["mmse", "age"]``.
    """

    # pybids is slow to import, and inspect.signature evaluates any annotation that is not quoted.
    def __init__(
        self,
        dataset: "str | Path | BIDSLayout",  # noqa: UP037
        output_dir: str | Path,
        **options: Any,
    ) -> None:
        self._indexed_files = None
        if not isinstance(dataset, str | Path):
            self._indexed_files = frozenset(Path(file.relpath).as_posix() for file in dataset.get())
            dataset = dataset.root
        self.bids_dir = Path(dataset).absolute()
        self.output_dir = Path(output_dir).absolute()
        self.options = validate_options(options, "Study")

    def __repr__(self) -> str:
        arguments = [repr(str(self.bids_dir)), repr(str(self.output_dir))]
        arguments += [f"{name}={reprlib.repr(value)}" for name, value in self.options.items()]
        return f"Study({', '.join(arguments)})"

    def preprocess(self) -> PreprocessingResult:
        """Run the participant level, and return a ``PreprocessingResult``.

        This registers every scan, and scores it if there is a model.
        """
        from bids_petvae.workflows.result_displays import build_preprocessing_display

        run = self._run_level("participant")
        output = run.config.output
        records = read_scan_records(output, run.selection)
        images = {
            name: nib.Nifti1Image.from_filename(output.get_image_path(name)) for name in records
        }
        scans = build_scans_table(run.selection, records)
        display = build_preprocessing_display(run.config, scans, records)
        return PreprocessingResult(scans, images).attach_display(display)

    def fit(self) -> FitResult:
        """Train and save the model, score every scan, and return a ``FitResult``."""
        from bids_petvae.workflows.result_displays import build_fit_display

        run = self._run_level("group", include_analyses=False)
        cohort = load_scored_cohort(run.config, run.selection, run.model, run.design)
        result = FitResult(cohort.model, cohort.table, cohort.scores)
        return result.attach_display(build_fit_display(cohort))

    def analyse(self, name: str) -> Any:
        """Add one analysis to the report, and return its result: a dataclass of tables and maps.

        ``name`` is one that ``--analysis`` takes, or ``cohort``, ``model`` or ``sites``. The
        result's ``plot`` method returns the figures of its section in the report.
        """
        from bids_petvae.workflows.group_analysis import read_analysis_result

        analyses = None if name in ALWAYS_ANALYSED else [*self.options.get("analysis", ()), name]
        return read_analysis_result(self._run_level("group", analysis=analyses).config.output, name)

    def report(self) -> Path:
        """Run the group level, and return the path of ``group.html``."""
        return self._run_level("group").config.output.group_report

    def run(self, level: str) -> None:
        """Run the ``level``, ``participant`` or ``group``, as the command line does."""
        self._run_level(level)

    def layout(self) -> "BIDSLayout":  # noqa: UP037
        """Return a pybids ``BIDSLayout`` of the output directory."""
        from bids_petvae.outputs.layout import create_output_layout

        return create_output_layout(self.output_dir)

    def settings(self, **overrides: Any) -> Settings:
        """Layer the options and ``overrides`` over the persisted settings."""
        settings = resolve_settings(
            self.bids_dir, self.output_dir, self.options | validate_options(overrides, "Study")
        )
        return replace(settings, selection=replace(settings.selection, indexed=self._indexed_files))

    def _run_level(self, level: str, include_analyses: bool = True, **overrides: Any) -> RunInputs:
        output = OutputPaths(self.output_dir)
        try:
            # A rejected first run creates no directory. An existing one is read under its lock.
            run = None if output.logs.exists() else _validate_run(level, self.settings(**overrides))
            with lock_output_directory(output) if level == "group" else nullcontext():
                if run is None or output.settings.exists():
                    run = _validate_run(level, self.settings(**overrides))
                return execute_run(run, include_analyses)
        except OSError as error:
            if error.errno not in storage.WRITE_ERRNOS:
                raise
            raise storage.create_write_error(error.filename or output.root, error) from error


def _validate_run(level: str, settings: Settings) -> RunInputs:
    resources = settings.resources
    if sys.platform == "win32" and (level == "group" or resources.use_plugin):
        raise UsageError(
            "This needs nipype, which does not run on Windows. Run it under WSL or Docker.",
            code="unsupported_platform",
        )
    run = prepare_run(level, settings)
    if resources.use_plugin:
        from bids_petvae.workflows.execution import read_plugin_file

        read_plugin_file(resources.use_plugin)
    elif resources.device == "cuda" and level == "group":
        from bids_petvae.networks.devices import select_device

        select_device(resources.device, settings.training.network)
    return run
