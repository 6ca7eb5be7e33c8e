"""The settings of a run. Each ``declare_option`` field is also an option of the command."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from bids_petvae.config.analyses import ANALYSES, DEFAULT_ANALYSES
from bids_petvae.config.argument_types import (
    StoreOnce,
    create_number_parser,
    parse_derivatives_path,
    parse_megabytes,
    parse_path,
)
from bids_petvae.config.declaration import declare_option, get_options
from bids_petvae.config.presets import PRESETS

MIN_SUPERVISED_PARTICIPANT_COUNT = 8
# The choices of --reference-region, each with its structures in the anatomical atlas.
REFERENCE_REGIONS = {
    "pons": ("Pons",),
    "pons-vermis": ("Pons", "Vermis"),
    "cerebellum": ("Cerebellum",),
    "cerebellar-grey": ("Cerebellar cortex", "Vermis"),
    "inferior-cerebellum": ("Cerebellar cortex",),
    "sensorimotor": ("Sensorimotor cortex",),
    "thalamus": ("Thalamus",),
    "white-matter": ("Cerebral white matter",),
}
NO_HARMONIZATION = "none"  # the value of --harmonize


@dataclass(frozen=True)
class SelectionSettings:
    """The input files of a run. An empty tuple selects all labels; labels may have their prefix.

    ``indexed`` contains the files of a user's ``BIDSLayout``, relative to the dataset root.
    """

    participant_label: tuple[str, ...] = declare_option(
        (),
        "participants to process",
        default_text="all",
        aliases=("--participant_label",),
        persisted=False,
        nargs="+",
        metavar="LABEL",
    )
    session_label: tuple[str, ...] = declare_option(
        (),
        "sessions to process",
        default_text="all",
        aliases=("--session_label",),
        persisted=False,
        nargs="+",
        metavar="LABEL",
    )
    tracer_label: tuple[str, ...] = declare_option(
        (), "tracer to process", default_text="FDG", persisted=False, nargs="+", metavar="LABEL"
    )
    rec_label: tuple[str, ...] = declare_option(
        (),
        "reconstruction to use where a session has several",
        persisted=False,
        nargs="+",
        metavar="LABEL",
    )
    run_label: tuple[str, ...] = declare_option(
        (),
        "runs to process",
        default_text="the last of each session",
        persisted=False,
        nargs="+",
        metavar="LABEL",
    )
    bids_filter_file: Path | None = declare_option(
        None,
        "JSON file of BIDS entities to select",
        persisted=False,
        type=parse_path,
        metavar="FILE",
    )
    exclude: Path | None = declare_option(
        None, "scans or participants to exclude, one per line", type=parse_path, metavar="FILE"
    )
    derivatives: Path | None = declare_option(
        None,
        "read preprocessed images from PETPrep, Clinica or an earlier run",
        aliases=("-d",),
        persisted=False,
        type=parse_derivatives_path,
        metavar="PATH",
    )
    clinical: Path | None = declare_option(
        None,
        "clinical table (TSV, CSV or Excel), or a directory of tables",
        type=parse_path,
        action=StoreOnce,
        metavar="PATH",
    )
    skip_bids_validation: bool = declare_option(
        False,
        "accept a malformed dataset_description.json",
        aliases=("--skip_bids_validation", "--skip_bids_validator"),
        persisted=False,
    )
    indexed: frozenset[str] | None = None


@dataclass(frozen=True)
class PreprocessingSettings:
    """Frame selection, registration and the output grid."""

    registration: str = declare_option(
        "affine",
        "registration to the template",
        default_text="affine, or none for images already in a template space",
        choices=("rigid", "affine", "nonlinear", "none"),
    )
    resolution: float = declare_option(
        2.0, "output voxel size", type=create_number_parser(float, 1, 8), metavar="MM"
    )
    time_window: tuple[float, float] | None = declare_option(
        None,
        "minutes after injection to average in dynamic scans",
        default_text="the last 30",
        nargs=2,
        type=create_number_parser(float, 0),
        metavar=("START", "END"),
    )
    # The output directory stores a copy of the image instead of this path.
    template: Path | None = declare_option(
        None, "registration target, in MNI space", persisted=False, type=parse_path, metavar="FILE"
    )


@dataclass(frozen=True)
class IntensitySettings:
    """Intensity normalization and smoothing of the model's input."""

    intensity: str = declare_option(
        "global-mean",
        "intensity normalisation",
        default_text="global-mean; SUVR for amyloid and tau",
        choices=("global-mean", "top-percentile", "ssm"),
    )
    reference_mask: Path | None = declare_option(
        None, "mask image of a custom SUVR reference region", type=parse_path, metavar="FILE"
    )
    smooth: float = declare_option(
        0.0,
        "Gaussian smoothing of the model's input, in mm",
        type=create_number_parser(float, 0, 30),
        metavar="FWHM",
    )
    reference_region: str | None = declare_option(
        None, "SUVR reference region", choices=tuple(REFERENCE_REGIONS)
    )


@dataclass(frozen=True)
class TrainingSettings:
    """The network, its loss and its optimizer. Only the preset sets ``network``."""

    network: str = "default"
    latent_dim: int = declare_option(
        8, "number of latent variables", type=create_number_parser(int, 1, 512), metavar="N"
    )
    beta: float = declare_option(
        1e-3, "weight of the divergence loss", type=create_number_parser(float, 0), metavar="B"
    )
    alpha: float = declare_option(
        0.3,
        "weight of the supervision loss, multiplied by each guide's WEIGHT",
        type=create_number_parser(float, 0),
        metavar="A",
    )
    epochs: int = declare_option(
        8, "maximum number of training epochs", type=create_number_parser(int, 1), metavar="N"
    )
    batch_size: int = declare_option(
        32, "scans per mini-batch", type=create_number_parser(int, 4), metavar="N"
    )
    learning_rate: float = declare_option(
        1e-3,
        "peak learning rate of Adam",
        type=create_number_parser(float, 1e-9, 1),
        metavar="RATE",
    )
    similarity: str = declare_option(
        "pearson",
        "similarity between a supervised latent and its guide",
        choices=("pearson", "spearman", "mutual-information"),
    )
    reconstruction: str = declare_option(
        "mse", "reconstruction loss", choices=("mse", "ssim", "bce")
    )
    divergence: str = declare_option(
        "kl", "divergence from the latent prior", choices=("kl", "mmd")
    )
    random_seed: int = declare_option(
        0, "random seed", type=create_number_parser(int, 0, 2**31 - 1), metavar="SEED"
    )


@dataclass(frozen=True)
class ColumnSettings:
    """The clinical columns that the user named. ``None`` or an empty tuple selects the default."""

    guide: tuple[str, ...] | None = declare_option(
        None,
        "columns that supervise the latents z0, z1, ..., or none; diagnosis, or diagnosis+SCORE, "
        "learns severity from the diagnoses; :severity declares a custom severity score",
        default_text="a severity score such as adas13 or mmse, then age; the diagnosis is added if "
        "the score is weak or absent, or there are several diseases",
        nargs="+",
        metavar="COLUMN[:WEIGHT][:severity]",
    )
    diagnosis_column: str | None = declare_option(
        None,
        "column of diagnoses",
        default_text="diagnosis, dx, dx1, group or pathology",
        metavar="COLUMN",
    )
    control: str | None = declare_option(
        None, "diagnosis of the control group", default_text="CN, HC or a synonym", metavar="LABEL"
    )
    classes: tuple[str, ...] = declare_option(
        (), "diagnoses to classify", default_text="all", nargs="+", metavar="LABEL"
    )
    biomarker: tuple[str, ...] = declare_option(
        (),
        "columns, or ratios of two columns, to correlate with the latents",
        nargs="+",
        metavar="COLUMN[/COLUMN]",
    )
    covariate: tuple[str, ...] = declare_option(
        (),
        "covariates of the GLM, the associations and classification",
        nargs="+",
        metavar="COLUMN",
    )
    harmonize: str | None = declare_option(
        None,
        "site column whose effect is removed from the images and from the classifier's features, "
        "or none",
        metavar="COLUMN",
        default_text="site and the sidecars' scanner, from the images only",
    )
    subgroup: tuple[str, ...] = declare_option(
        (),
        "columns by which the metrics are stratified",
        default_text="sex site",
        nargs="+",
        metavar="COLUMN",
    )
    conversion: tuple[str, str] | None = declare_option(
        None,
        "change of diagnosis that the prognosis analysis predicts",
        default_text="MCI AD",
        nargs=2,
        metavar=("FROM", "TO"),
    )
    treatment: tuple[str, str] | None = declare_option(
        None,
        "column of trial arms, and its placebo or control level; adds the treatment analysis",
        nargs=2,
        metavar=("COLUMN", "REFERENCE"),
    )


@dataclass(frozen=True)
class EvaluationSettings:
    """The data split and the group analyses."""

    split: tuple[str, ...] = declare_option(
        (),
        "training, validation and test fractions, or a table with a split column",
        default_text="65/15/20",
        nargs="+",
        metavar="FRACTIONS|FILE",
    )
    folds: int | None = declare_option(
        None,
        "number of cross-validation folds",
        default_text="5 with fewer than 150 participants",
        type=create_number_parser(int, 2, 20),
        metavar="K",
    )
    inner_folds: int | None = declare_option(
        None,
        "number of folds that give the training participants out-of-fold latents",
        default_text="5; 3 with over 1,500 scans; 0 for the vazquez and veen presets",
        type=create_number_parser(int, 0, 20),
        metavar="K",
    )
    distinct_participants: tuple[str, ...] = declare_option(
        (),
        "participants who are never merged as duplicates, even if their images match",
        nargs="+",
        metavar="LABEL",
    )
    analysis: tuple[str, ...] = declare_option(
        DEFAULT_ANALYSES,
        f"analyses to run, from {', '.join(ANALYSES)}",
        choices=ANALYSES,
        default_text="those that train no further model",
        nargs="+",
        metavar="NAME",
    )
    report_latents: str = declare_option(
        "guided",
        "latents that are classified and traversed one at a time",
        default_text="guided; all for the vazquez preset",
        choices=("guided", "all"),
    )
    atlas: tuple[Path, ...] = declare_option(
        (),
        "label images in MNI space",
        default_text="TemplateFlow's",
        nargs="+",
        type=parse_path,
        metavar="FILE",
    )
    sweep: tuple[str, ...] = declare_option(
        (),
        "hyperparameter grid of the sweep analysis, as in beta=0.001,0.1 latent-dim=4,8",
        nargs="+",
        metavar="NAME=VALUES",
    )
    permutations: int = declare_option(
        1000,
        "number of permutations in the GLM of observed images",
        type=create_number_parser(int, 19, 100_000),
        metavar="N",
    )


@dataclass(frozen=True)
class ResourceSettings:
    """Compute resources and the working directory. ``mem`` is in megabytes."""

    device: str = declare_option(
        "auto",
        "training device; auto uses an available GPU for the vazquez and veen presets",
        persisted=False,
        choices=("auto", "cpu", "cuda"),
    )
    nprocs: int = declare_option(
        1,
        "total number of CPUs",
        default_text="all that this process may use",
        aliases=("--nthreads", "--n_cpus", "--n-cpus"),
        persisted=False,
        type=create_number_parser(int, 1),
        metavar="N",
    )
    omp_nthreads: int | None = declare_option(
        None,
        "maximum number of threads per training job",
        persisted=False,
        type=create_number_parser(int, 1),
        metavar="N",
    )
    mem: int | None = declare_option(
        None,
        "memory limit, such as 8000 (MB) or 8G",
        aliases=("--mem_mb", "--mem-mb"),
        persisted=False,
        type=parse_megabytes,
        metavar="SIZE",
    )
    work_dir: Path | None = declare_option(
        None,
        "directory for temporary files",
        default_text="OUTPUT_DIR/.work",
        aliases=("-w",),
        persisted=False,
        type=parse_path,
        metavar="DIR",
    )
    use_plugin: Path | None = declare_option(
        None,
        "nipype plugin configuration, in YAML",
        persisted=False,
        type=parse_path,
        metavar="FILE",
    )

    @property
    def thread_count(self) -> int:
        """The maximum number of threads of one stage."""
        return min(self.nprocs, self.omp_nthreads or self.nprocs)


@dataclass(frozen=True)
class OptionSources:
    """Options that control where the other options come from. They are not part of ``Settings``."""

    forget: tuple[str, ...] = declare_option(
        (),
        "reset these options, which the output directory stores; omit the leading dashes",
        persisted=False,
        nargs="+",
        metavar="OPTION",
    )
    config_file: Path | None = declare_option(
        None,
        "repeat a run from its logs/config.json",
        persisted=False,
        type=parse_path,
        metavar="FILE",
    )


@dataclass(frozen=True)
class Settings:
    """All settings of one run.

    Attributes
    ----------
    extractors
        The training settings of the autoencoders in the ``compare`` analysis.
    user_options
        The options that the user gave in this run or in earlier runs on ``output_dir``.
    explicit_options
        The options that the user gave in this run.
    """

    bids_dir: Path
    output_dir: Path
    preset: str = declare_option(
        "default",
        "network and option defaults: the built-in ones, or those of a published method",
        choices=tuple(PRESETS),
    )
    model: Path | None = declare_option(
        None,
        "score with this trained model; the group level also validates it",
        persisted=False,
        type=parse_path,
        metavar="DIR",
    )
    overwrite: bool = declare_option(
        False, "recompute results whose inputs or settings have changed", persisted=False
    )
    selection: SelectionSettings = field(default_factory=SelectionSettings)
    preprocessing: PreprocessingSettings = field(default_factory=PreprocessingSettings)
    scaling: IntensitySettings = field(default_factory=IntensitySettings)
    training: TrainingSettings = field(default_factory=TrainingSettings)
    columns: ColumnSettings = field(default_factory=ColumnSettings)
    evaluation: EvaluationSettings = field(default_factory=EvaluationSettings)
    resources: ResourceSettings = field(default_factory=ResourceSettings)
    extractors: TrainingSettings = field(default_factory=TrainingSettings)
    user_options: Mapping[str, Any] = field(default_factory=dict)
    explicit_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def persisted_options(self) -> dict[str, Any]:
        """The current values of the options that the output directory stores."""
        groups = (
            self.preprocessing,
            self.scaling,
            self.training,
            self.columns,
            self.evaluation,
            self.selection,
            self.resources,
            self,
        )
        return {
            name: getattr(group, name)
            for group in groups
            for name, option in get_options(group).items()
            if option.persisted
        }


# The section titles of --help, each with the classes that declare its options.
HELP_SECTIONS: Mapping[str, tuple[type, ...]] = {
    "Input selection": (SelectionSettings,),
    "Preset, model and stored options": (Settings, OptionSources),
    "Preprocessing": (PreprocessingSettings,),
    "Clinical columns": (ColumnSettings,),
    "Model (--preset changes these defaults)": (IntensitySettings, TrainingSettings),
    "Analyses": (EvaluationSettings,),
    "Compute resources": (ResourceSettings,),
}


def build_settings_group[T](group: type[T], options: Mapping[str, Any]) -> T:
    """Instantiate the dataclass ``group`` from those of ``options`` that are its fields."""
    names = [item.name for item in fields(group)]  # type: ignore[arg-type]
    return group(**{name: options[name] for name in names if name in options})
