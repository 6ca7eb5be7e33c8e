"""The ``bids_petvae_simulate`` command."""

import argparse
import logging
from collections.abc import Sequence, Set
from pathlib import Path

from bids_petvae.cli.command import Parser, run_command
from bids_petvae.config.argument_types import create_number_parser
from bids_petvae.config.tracers import FDG, normalize_tracer_name
from bids_petvae.errors import (
    DataError,
    InputNotFoundError,
    OutputWriteError,
    UnusableScan,
    UsageError,
)
from bids_petvae.resources import count_usable_cpus
from bids_petvae.simulation.design import CohortDesign

logger = logging.getLogger(__name__)
_CLASSES = ("CN", "MCI", "AD", "PD", "DLB", "bvFTD")
_TRACERS = ("FDG", "AV45", "FBB", "FMM", "PIB", "AV1451", "MK6240")


def build_parser() -> Parser:
    """Build the command's argument parser. Omitted options take ``CohortDesign``'s defaults."""
    parser = Parser(
        prog="bids_petvae_simulate",
        description="Write a simulated BIDS PET cohort with known ground truth.",
        argument_default=argparse.SUPPRESS,
    )
    add_argument = parser.add_argument
    add_argument("bids_dir", type=Path, help="a new or empty directory")
    add_argument(
        "--subjects",
        type=create_number_parser(int, 1, 9000),
        metavar="N",
        help="number of participants (default: 200)",
    )
    add_argument(
        "--seed", type=create_number_parser(int, 0), metavar="S", help="random seed (default: 0)"
    )
    add_argument(
        "--classes",
        nargs="+",
        metavar="NAME[:WEIGHT]",
        help="diagnoses and their relative frequencies, from CN, MCI, AD, PD, DLB and bvFTD "
        "(default: CN:35 MCI:35 AD:30)",
    )
    add_argument(
        "--tracer",
        type=normalize_tracer_name,
        choices=_TRACERS,
        help="tracer, in any common spelling (default: FDG)",
    )
    add_argument(
        "--unscored",
        type=create_number_parser(int, 0, 999),
        metavar="N",
        help="number of additional participants with RBD, with two scans each",
    )
    add_argument(
        "--visits",
        type=create_number_parser(int, 1, 10),
        metavar="N",
        help="maximum number of visits per participant (default: 3)",
    )
    add_argument(
        "--return-rate",
        type=create_number_parser(float, 0, 0.99),
        metavar="P",
        help="probability of each further visit (default: 0.25)",
    )
    add_argument(
        "--variants",
        action="store_true",
        help="add AD variants, atrophy, infarcts and years of follow-up",
    )
    add_argument(
        "--years",
        type=create_number_parser(int, 0, 20),
        metavar="N",
        help="with --variants or --anatomy DIR: years of follow-up (default: 6)",
    )
    add_argument(
        "--scans",
        type=create_number_parser(int, 1, 10),
        metavar="N",
        help="with --variants or --anatomy DIR: number of scans per participant",
    )
    add_argument(
        "--no-progression",
        dest="progression",
        action="store_false",
        help="with --variants or --anatomy DIR: no disease progression between visits",
    )
    add_argument("--sites", nargs="+", choices=list("ABCDE"), help="scanners (default: A B C)")
    add_argument(
        "--site-effect",
        type=create_number_parser(float, 0, 0.3),
        metavar="SD",
        help="standard deviation of the scanner bias (default: 0.015)",
    )
    add_argument("--confounded", action="store_true", help="confound age and site with diagnosis")
    add_argument(
        "--no-scores",
        dest="scores",
        action="store_false",
        help="omit age, clinical scores and volumes",
    )
    add_argument(
        "--anatomy",
        type=Path,
        metavar="DIR|FILE",
        help="a directory of label maps, for a memory clinic with one head per participant; or an "
        "FDG image to use as the base anatomy",
    )
    add_argument(
        "--plain-anatomy",
        dest="individual_anatomy",
        action="store_false",
        help="give the built-in anatomy no individual folding, and only a slight warp",
    )
    add_argument(
        "--heads",
        choices=("all", "development", "reporting"),
        help="with --anatomy DIR: every third label map (reporting), the others (development), or "
        "all (default)",
    )
    add_argument(
        "--scanner-effects",
        action="store_true",
        help="give each scanner its own scatter, attenuation gradients, contrast and noise",
    )
    add_argument(
        "--switch-rate",
        type=create_number_parser(float, 0, 1),
        metavar="P",
        help="fraction of the participants with several scans who change scanner (default: 0)",
    )
    add_argument(
        "--arms",
        nargs="+",
        type=_parse_arm,
        metavar="NAME[:SLOWING]",
        help="trial arms, and the fraction by which each slows progression, as in placebo drug:0.5",
    )
    add_argument(
        "--voxel-size",
        type=create_number_parser(float, 1, 6),
        metavar="MM",
        help="voxel size (default: each scanner's)",
    )
    add_argument(
        "--nprocs",
        type=create_number_parser(int, 1),
        default=count_usable_cpus(),
        metavar="N",
        help="number of threads",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with the arguments ``argv``, and return its exit code."""
    options = vars(build_parser().parse_args(argv))
    return run_command(lambda: _simulate_cohort(**options))


def _simulate_cohort(bids_dir: Path, nprocs: int, **options: object) -> None:
    import torch
    from threadpoolctl import threadpool_limits

    from bids_petvae.simulation.cohort import write_cohort

    if bids_dir.exists() and (bids_dir.is_file() or any(bids_dir.iterdir())):
        raise OutputWriteError(
            f"{bids_dir} is not an empty directory. Choose a new or empty one.",
            code="directory_not_empty",
            path=bids_dir,
        )
    classes = options.get("classes")
    if isinstance(classes, list):
        options["classes"] = dict(map(_parse_class_weight, classes))
    arms = options.get("arms")
    if isinstance(arms, list):
        options["arms"] = dict(arms)
    options.setdefault("individual_anatomy", "anatomy" not in options)
    design = CohortDesign(**options)  # type: ignore[arg-type]
    _validate_design(design, options.keys())
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            truth = write_cohort(bids_dir, design, nprocs)
    except UnusableScan as error:
        raise DataError(
            f"--anatomy {design.anatomy} cannot be used: {error}",
            code="unusable_anatomy",
            path=design.anatomy,
        ) from error
    logger.info("Wrote %d simulated scans to %s", len(truth), bids_dir)
    if design.head_directory:
        logger.info(
            "Give bids_petvae --split %s to keep each head and its mirror image in one split.",
            bids_dir / "sourcedata" / "truth" / "split.tsv",
        )


def _validate_design(design: CohortDesign, option_names: Set[str]) -> None:
    """Reject a ``design`` in which an option of ``option_names`` would have no effect."""
    if design.anatomy and not design.anatomy.exists():
        raise InputNotFoundError(
            f"--anatomy {design.anatomy} does not exist. Check the path.",
            code="anatomy_not_found",
            path=design.anatomy,
        )
    if not design.has_follow_up and option_names & {"years", "scans", "progression"}:
        raise UsageError(
            "--years, --scans and --no-progression require --variants or --anatomy DIR. Add one.",
            code="variants_required",
        )
    if design.anatomy and design.tracer != FDG:
        raise UsageError(
            f"--anatomy simulates FDG, so it cannot be used for {design.tracer}. "
            "Remove --anatomy or --tracer.",
            code="anatomy_requires_fdg",
            actual=design.tracer,
        )
    if "heads" in option_names and not design.head_directory:
        raise UsageError("--heads requires --anatomy DIR. Add it.", code="head_directory_required")
    if design.variants and design.head_directory:
        raise UsageError(
            "--anatomy DIR gives each participant their own pattern of disease, so it cannot be "
            "used with --variants. Remove one.",
            code="variants_with_head_directory",
        )
    if design.switch_rate and len(set(design.sites)) < 2:
        raise UsageError(
            "--switch-rate requires at least two scanners, but --sites has one. Add another.",
            code="too_few_sites",
        )


def _parse_arm(text: str) -> tuple[str, float]:
    name, _, slowing = text.partition(":")
    if not (name.isascii() and name.isalnum()):
        raise argparse.ArgumentTypeError(f"expected letters and digits as a name, got {name!r}")
    return name, create_number_parser(float, 0, 1)(slowing or "0")


def _parse_class_weight(text: str) -> tuple[str, float]:
    name, _, weight = text.partition(":")
    weight = weight or "1"
    if name in _CLASSES and weight.isdecimal() and int(weight) > 0:
        return name, int(weight)
    raise UsageError(
        f"--classes {text}: use CN, MCI, AD, PD, DLB or bvFTD with a positive integer weight, "
        "as in AD:30.",
        code="invalid_class_weight",
        actual=text,
    )
