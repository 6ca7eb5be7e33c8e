"""Diagnose and quantify disease in a simulated memory clinic on real anatomy, beside the peers.

python -m benchmarks.memory_clinic --anatomy DIR --scratch DIR [--release DIR] [--studies ...]

Models are trained on the development heads, and score participants on the reporting heads. Each
cell is pooled over the seeds, and is followed by its range. Every stage is cached: delete its
directory in --scratch to repeat it.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.memory_clinic import outputs, peers, runs
from benchmarks.memory_clinic.extractors import evaluate_extractors
from benchmarks.memory_clinic.metrics import CLEAR_TOTAL_LOSS, compute_metrics
from benchmarks.memory_clinic.outputs import REGION_NAMES, Estimates
from benchmarks.options import add_release_option, build_scratch_parser

CLASS_WEIGHTS = {"CN": 30, "AD": 22, "DLB": 16, "bvFTD": 17, "PD": 15}
DISEASES = [name for name in CLASS_WEIGHTS if name != peers.CONTROL]
STUDIES = ("default", "peers", "no-score", "unseen", "veen", "extractors", "subtypes")
REPORTING_SEEDS = (100, 101, 102)
_TEST_SEED_OFFSET = 1000
# The seed selects the one that training omits.
_UNSEEN_DISEASES = ("DLB", "bvFTD")
_PREPROCESSED_SUFFIX = "desc-preproc_pet.nii.gz"


@dataclass(frozen=True)
class Replicate:
    """The cohorts and runs of one ``seed``, under the command's ``options``."""

    options: argparse.Namespace
    seed: int

    @cached_property
    def datasets(self) -> dict[str, Path]:
        """The simulated ``training`` and ``test`` datasets."""
        options = self.options
        classes = [f"{name}:{weight}" for name, weight in CLASS_WEIGHTS.items()]
        designs = {
            "training": ("development", options.subjects, self.seed),
            "test": (options.test_heads, options.test_subjects, self.seed + _TEST_SEED_OFFSET),
        }
        return {
            name: runs.simulate_cohort(
                options.scratch / "cohorts" / f"{heads}-{count}-seed-{seed}",
                *("--anatomy", options.anatomy, "--heads", heads, "--classes", *classes),
                *("--subjects", count, "--seed", seed, "--years", 0, "--scans", 1),
            )
            for name, (heads, count, seed) in designs.items()
        }

    @cached_property
    def cohorts(self) -> peers.Cohorts:
        """The ground truth of both datasets."""
        return peers.Cohorts(*map(outputs.read_truth, self.datasets.values()))

    @property
    def directory(self) -> Path:
        """The parent of this replicate's output directories."""
        cohort_names = "_".join(path.name for path in self.datasets.values())
        return self.options.scratch / f"{cohort_names}_res-{self.options.resolution:g}"

    def register(self, dataset: str) -> Path:
        """Preprocess ``dataset``, once for the peers and every model with the default preset."""
        return runs.Pipeline().run_participant_level(
            self.datasets[dataset],
            self.directory / f"registered-{dataset}",
            *("--resolution", self.options.resolution),
        )

    @cached_property
    def uptake(self) -> np.ndarray:
        """The (scans, voxels) registered training scans, then the test scans."""
        stacks = []
        for name, truth in (("training", self.cohorts.training), ("test", self.cohorts.test)):
            stacks.append(outputs.read_maps(self.register(name), truth.scan, _PREPROCESSED_SUFFIX))
        return np.vstack(stacks)

    def create_pipeline(self, release: Path | None = None, **options: object) -> runs.Pipeline:
        """Create the pipeline of ``release`` with the command's options and ``options``."""
        shared_options = {"resolution": self.options.resolution, "device": self.options.device}
        return runs.Pipeline(shared_options | options, release)

    def train(self, name: str, pipeline: runs.Pipeline, dataset: Path, **options: object) -> Path:
        """Train the model ``name`` on ``dataset``, with no head in two splits."""
        split_path = outputs.get_truth_directory(dataset) / "split.tsv"
        directory = self.directory / f"{name}-training"
        return pipeline.train(dataset, directory, split=[split_path], **options)

    def run_default_preset(
        self, name: str, dataset: Path, scored: pd.DataFrame, **options: object
    ) -> Estimates:
        """Train the model ``name`` on ``dataset``, and score the test scans in ``scored``."""
        pipeline = self.create_pipeline()
        model = self.train(
            name, pipeline, dataset, derivatives=self.register("training"), **options
        )
        directory = pipeline.run_participant_level(
            self.datasets["test"],
            self.directory / f"{name}-test",
            *("--model", model, "--derivatives", self.register("test")),
            *("--participant-label", *scored.participant_id),
        )
        return outputs.read_product_estimates(directory, scored)

    def evaluate_methods(self) -> dict[str, Estimates]:
        """Run each requested method on the whole test cohort."""
        studies = self.options.studies
        training_dataset = self.datasets["training"]
        test_truth = self.cohorts.test
        methods = {}
        if "default" in studies:
            methods["default"] = self.run_default_preset("default", training_dataset, test_truth)
        if "no-score" in studies:
            dataset = runs.copy_without_score(training_dataset, self.directory / "no-score-bids")
            methods["no score"] = self.run_default_preset("no-score", dataset, test_truth)
        if self.options.release:
            methods["release"] = self.evaluate_release()
        if "peers" in studies:
            methods |= self.evaluate_peers()
        if "veen" in studies:
            methods |= self.evaluate_veen()
        if "extractors" in studies:
            methods |= evaluate_extractors(self.cohorts, self.uptake, self.options.device)
        return methods

    def evaluate_release(self) -> Estimates:
        """Run ``--release`` from the raw scans. Its burden is z0, signed to be high in patients."""
        pipeline = self.create_pipeline(self.options.release)
        model = self.train("release", pipeline, self.datasets["training"])
        directory = pipeline.run_participant_level(
            self.datasets["test"], self.directory / "release-test", "--model", model
        )
        estimates = outputs.read_product_estimates(directory, self.cohorts.test)
        z0 = estimates.scores.z0
        estimates.scores["burden"] = z0 * np.sign(z0.corr(self.cohorts.test.total_loss))
        return estimates

    def evaluate_peers(self) -> dict[str, Estimates]:
        """Fit the peers that need no network, and the classifier of the true loss."""
        cohorts = self.cohorts
        scans = {"training": cohorts.training.scan, "test": cohorts.test.scan}
        uptake = self.uptake
        label_means = np.vstack(
            [outputs.measure_true_label_means(self.datasets[name], scans[name]) for name in scans]
        )
        true_losses = np.vstack([cohorts.training[REGION_NAMES], cohorts.test[REGION_NAMES]])
        loss_directory = outputs.get_truth_directory(self.datasets["test"]) / "loss"
        loss_paths = [loss_directory / f"{scan}_loss.nii.gz" for scan in cohorts.test.scan]
        true_maps = -np.array([outputs.read_standard_values(path) for path in loss_paths])
        atlas_means = outputs.compute_region_means(uptake)
        return {
            "true labels": peers.evaluate_regional_means(cohorts, label_means),
            "atlas means": peers.evaluate_regional_means(cohorts, atlas_means),
            **peers.evaluate_voxels(cohorts, uptake),
            "true loss": Estimates(peers.classify_regions(cohorts, true_losses), maps=true_maps),
        }

    def evaluate_veen(self) -> dict[str, Estimates]:
        """Train ``--preset veen`` from the raw scans, and classify its latents."""
        pipeline = self.create_pipeline(preset="veen")
        model = self.train("veen", pipeline, self.datasets["training"])
        training_images = ("--derivatives", self.directory / "veen-training")
        tables = []
        for name, arguments in (("training", training_images), ("test", ())):
            directory = pipeline.run_participant_level(
                self.datasets[name],
                self.directory / f"veen-{name}-scores",
                *("--model", model, *arguments),
            )
            tables.append(outputs.read_latents(directory, getattr(self.cohorts, name).scan))
        latents = pd.concat(tables).filter(regex=r"^z\d+$")
        return peers.evaluate_latents(self.cohorts, latents.to_numpy(), "veen")

    def evaluate_unseen_disease(self) -> pd.DataFrame:
        """Train without one disease, and find its clear test cases that are unlike any class."""
        disease = _UNSEEN_DISEASES[self.seed % len(_UNSEEN_DISEASES)]
        training = self.cohorts.training
        test = self.cohorts.test
        labels = list(training.participant_id[training.diagnosis != disease])
        is_typical = (test.diagnosis == disease) & (test.pathology == disease)
        cases = test[is_typical & (test.total_loss > CLEAR_TOTAL_LOSS)]
        if cases.empty:
            return pd.DataFrame(columns=["disease", "is_unlike"])
        dataset = self.datasets["training"]
        estimates = self.run_default_preset("unseen", dataset, cases, participant_label=labels)
        is_unlike = estimates.scores.unlike_any_class.eq(True)
        return pd.DataFrame({"disease": disease, "is_unlike": is_unlike})

    def count_subtypes(self, name: str, *simulator_options: str) -> int:
        """Count the subtypes in the cohort ``name``, on the built-in anatomy."""
        scratch = self.options.scratch
        label = f"{name}-{self.options.subtype_subjects}-seed-{self.seed}"
        dataset = runs.simulate_cohort(
            scratch / "cohorts" / label,
            *("--subjects", self.options.subtype_subjects, "--seed", self.seed, *simulator_options),
        )
        directory = scratch / f"{label}_res-{self.options.resolution:g}"
        pipeline = self.create_pipeline()
        model = pipeline.train(dataset, directory / "training")
        scored = pipeline.run_participant_level(
            dataset, directory / "scores", "--model", model, "--participant-label", "0001"
        )
        latents = outputs.read_latents(scored, ["sub-0001"])
        return latents.columns.str.startswith("p_subtype_").sum()


def pool_estimates(replicates: Sequence[Estimates]) -> Estimates:
    """Concatenate the scans of one method's ``replicates``."""
    first = replicates[0]
    return Estimates(
        pd.concat([estimates.scores for estimates in replicates], ignore_index=True),
        {
            source: np.vstack([estimates.regional[source] for estimates in replicates])
            for source in first.regional
        },
        None if first.maps is None else np.vstack([estimates.maps for estimates in replicates]),
    )


def print_metrics(replicates: Sequence[Replicate]) -> None:
    """Print each method's metrics, pooled over ``replicates`` and with their range."""
    results = [replicate.evaluate_methods() for replicate in replicates]
    truths = [replicate.cohorts.test for replicate in replicates]
    pattern_directory = outputs.get_truth_directory(replicates[0].datasets["test"])
    patterns = {
        name: -outputs.read_standard_values(pattern_directory / f"pattern-{name}.nii.gz")
        for name in DISEASES
    }
    pooled_truth = pd.concat(truths, ignore_index=True)
    clear_count = (pooled_truth.total_loss > CLEAR_TOTAL_LOSS).sum()
    print(f"\n{pooled_truth.diagnosis.value_counts().to_dict()}; {clear_count} with loss over 4%")
    for method in results[0]:
        estimates = [result[method] for result in results]
        pooled = pd.Series(compute_metrics(pooled_truth, pool_estimates(estimates), patterns))
        by_seed = pd.DataFrame(
            compute_metrics(truth, seed_estimates, patterns)
            for truth, seed_estimates in zip(truths, estimates, strict=True)
        )
        table = pd.DataFrame({"pooled": pooled, "min": by_seed.min(), "max": by_seed.max()})
        print(f"\n== {method}\n{table.loc[pooled.index].to_string(float_format='%.3f')}")


def parse_options() -> argparse.Namespace:
    """Parse the command line."""
    parser = build_scratch_parser(__doc__)
    add_argument = parser.add_argument
    add_argument("--anatomy", type=Path, required=True, help="directory of label maps")
    add_release_option(parser)
    add_argument("--studies", nargs="*", choices=STUDIES, default=STUDIES, help="default: all")
    add_argument("--seeds", nargs="+", type=int, default=REPORTING_SEEDS)
    add_argument("--resolution", type=float, default=2.0)
    add_argument("--device", default="auto")
    add_argument("--subjects", type=int, default=270, help="training participants per seed")
    add_argument("--test-subjects", type=int, default=136)
    add_argument("--subtype-subjects", type=int, default=200)
    add_argument(
        "--test-heads",
        choices=("reporting", "development"),
        default="reporting",
        help="development shares heads with training: use it to check that the command runs",
    )
    options = parser.parse_args()
    options.scratch = options.scratch.resolve()
    return options


def main() -> None:
    """Print the metrics of the requested studies."""
    options = parse_options()
    replicates = [Replicate(options, seed) for seed in options.seeds]
    if options.release or set(options.studies) - {"unseen", "subtypes"}:
        print_metrics(replicates)
    if "unseen" in options.studies:
        scores = pd.concat([replicate.evaluate_unseen_disease() for replicate in replicates])
        print("\n== Clear cases of an unseen disease that are unlike any class")
        print(scores.groupby("disease").is_unlike.agg(["sum", "size"]))
    if "subtypes" in options.studies:
        for name, simulator_options in (("five-variants", ["--variants"]), ("one-pattern", [])):
            counts = [
                replicate.count_subtypes(name, *simulator_options) for replicate in replicates
            ]
            print(f"\n== Subtypes, {name}: {', '.join(map(str, counts))}")


if __name__ == "__main__":
    main()
