"""Command-line options that several benchmarks share."""

import argparse
from pathlib import Path


def build_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser whose help shows ``description`` with its line breaks."""
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def build_scratch_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with ``description`` and the ``--scratch`` option."""
    parser = build_parser(description)
    parser.add_argument(
        "--scratch", type=Path, required=True, help="directory for cached cohorts and outputs"
    )
    return parser


def build_cohort_parser(description: str | None, seed: int) -> argparse.ArgumentParser:
    """Return a parser with ``description`` for simulated cohorts, whose default seed is ``seed``.

    The preprocessed cohorts of one benchmark need up to 10 GB in ``--scratch``.
    """
    parser = build_scratch_parser(description)
    add_anatomy_option(parser)
    parser.add_argument("--seed", type=int, default=seed, help="seed of the first cohort")
    return parser


def add_anatomy_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--anatomy`` to ``parser``."""
    parser.add_argument("--anatomy", type=Path, help="real FDG image to simulate brains from")


def add_release_option(parser: argparse.ArgumentParser) -> None:
    """Add ``--release`` to ``parser``, for ``commands.measure_release_command``."""
    parser.add_argument(
        "--release", type=Path, help="source directory of another release, as a baseline"
    )
