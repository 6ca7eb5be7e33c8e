"""The review view: its speed with 3,500 scans, and the rate of each flag by true severity.

python -m benchmarks.review [--study BIDS_DIR OUTPUT_DIR]
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from playwright.sync_api import sync_playwright

from bids_petvae.analyses.overview.review import build_review_block
from bids_petvae.preprocessing.metadata import PreprocessingMetadata
from bids_petvae.reporting.pages import render_template
from bids_petvae.reporting.review_images import ReviewImage, draw_included_scan
from bids_petvae.space.grid import Grid
from bids_petvae.space.target import build_builtin_target

SCAN_COUNT = 3500
KEY_PRESS_COUNT = 20


def measure_review_view(flagged_count: int, directory: Path) -> dict[str, float]:
    """Build a view in ``directory`` with ``flagged_count`` scans. Return its size and CPU times."""
    names = [f"sub-{index:04d}" for index in range(SCAN_COUNT)]
    files = pd.DataFrame({"scan": names, "file": names, "status": "used", "reason": None})
    flags = {name: {"fit": "The fit is low."} for name in names[:flagged_count]}
    target = build_builtin_target()
    volume = Grid().resample(target)
    volume *= np.random.default_rng(0).normal(1, 0.05, volume.shape)
    metadata = PreprocessingMetadata({}, np.eye(4).tolist())

    def draw_scan(name: str) -> ReviewImage:
        offset = int(name[4:]) / SCAN_COUNT  # so that no two images are equal
        return draw_included_scan(volume + offset, metadata, Grid(), target)

    start_time = time.process_time()
    block = build_review_block(files, flags, [], draw_scan, draw_scan)
    path = directory / "review.html"
    path.write_text(render_template("review.html", block=block, pages={}), "utf-8")
    metrics = {"build, s": time.process_time() - start_time, "size, MB": path.stat().st_size / 1e6}
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(0)
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def get_task_seconds() -> float:
            counters = session.send("Performance.getMetrics")["metrics"]
            return next(item["value"] for item in counters if item["name"] == "TaskDuration")

        page.goto(path.as_uri())
        page.locator("article").first.focus()
        load_seconds = get_task_seconds()
        for _ in range(KEY_PRESS_COUNT):
            page.keyboard.press("x")
        key_ms = 1e3 * (get_task_seconds() - load_seconds) / KEY_PRESS_COUNT
    return metrics | {"load, s": load_seconds, "key press, ms": key_ms}


def tabulate_flags(bids_directory: Path, output_directory: Path) -> pd.DataFrame:
    """Return the rate of each flag in the simulated controls and each tertile of the patients."""
    truth = pd.read_csv(bids_directory / "sourcedata" / "truth" / "truth.tsv", sep="\t")
    scans = pd.read_csv(output_directory / "group" / "scans.tsv", sep="\t")
    table = scans[scans.status == "used"].merge(truth[["scan", "diagnosis", "severity"]])
    patient_severity = table.severity[table.diagnosis != "CN"]
    tertiles = pd.qcut(patient_severity, 3, labels=["mild", "moderate", "severe"])
    groups = tertiles.astype(str).reindex(table.index).fillna("controls")
    flags = table.flag.fillna("").astype(str).str.get_dummies(", ")
    flags["any"] = table.flag.notna()
    return flags.groupby(groups).mean().assign(scan_count=groups.value_counts())


def main() -> None:
    """Print the flag rates of ``--study``, or else the speed of the view."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", nargs=2, type=Path, metavar=("BIDS_DIR", "OUTPUT_DIR"))
    if study := parser.parse_args().study:
        print(tabulate_flags(*study).round(3).to_string())
        return
    with tempfile.TemporaryDirectory() as directory:
        rows = {count: measure_review_view(count, Path(directory)) for count in (175, SCAN_COUNT)}
    print(pd.DataFrame(rows).T.rename_axis("flagged").round(2).to_string())


if __name__ == "__main__":
    main()
