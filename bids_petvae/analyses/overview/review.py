"""The data of the review view, in which a user keeps or excludes scans for ``--exclude``."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import pandas as pd

from bids_petvae.analyses.overview.flags import FLAG_LABELS
from bids_petvae.io.exclusions import LISTED_REASON_PREFIX, Exclusion
from bids_petvae.reporting.review_images import ReviewImage

# An image adds about 25 kB to the report, and one of an excluded file takes 0.2 s.
MAX_IMAGE_COUNT = 500
MAX_UNSELECTED_EXAMPLE_COUNT = 6  # for each reason; a dataset can have thousands of such files
_UNSELECTED_PREFIXES = (
    "other tracer",
    "not selected by",
    "same visit",
    "another variant",
    "no derivative",
)
_NO_IMAGE = ReviewImage(None, f"Only the first {MAX_IMAGE_COUNT} scans have an image.")

type Status = Literal["flagged", "failed", "listed", "unselected"]
_STATUS_ORDER = ("flagged", "failed", "listed", "unselected")


class ReviewItem(TypedDict):
    """One scan of ``templates/review.html``.

    Attributes
    ----------
    status
        ``flagged`` scans are used. The others are excluded: by a check, by ``--exclude``, or by the
        selection.
    reasons
        Each reason's label and text.
    entry
        The ``--exclude`` entry that lists the scan, or an empty string.
    """

    scan: str
    file: str
    status: Status
    reasons: list[tuple[str, str]]
    entry: str
    can_be_listed: bool
    image: str | None
    caption: str


def build_review_block(
    files: pd.DataFrame,
    flags: Mapping[str, Mapping[str, str]],
    exclusions: Sequence[Exclusion],
    draw_included_scan: Callable[[str], ReviewImage],
    draw_excluded_file: Callable[[str], ReviewImage],
) -> dict[str, object]:
    """Build the section block of the excluded ``files`` and the scans that have ``flags``.

    ``exclusions`` is the current ``--exclude`` list, which the download extends. The two functions
    take a scan's name and a file's relative path, and are called only for the listed scans.
    """
    items = []
    example_counts: Counter[str] = Counter()
    omitted_count = 0
    for row in files.itertuples():
        item = _build_item(row, flags)
        if item is None:
            continue
        if item["status"] == "unselected":
            label = item["reasons"][0][0]
            example_counts[label] += 1
            if example_counts[label] > MAX_UNSELECTED_EXAMPLE_COUNT:
                omitted_count += 1
                continue
        items.append(item)
    items.sort(key=_get_sort_key)
    # Flagged scans are the last to get an image, since their own pages have one.
    by_priority = sorted(items, key=lambda item: item["status"] == "flagged")
    for item in by_priority[:MAX_IMAGE_COUNT]:
        is_included = item["status"] == "flagged"
        image = (
            draw_included_scan(item["scan"]) if is_included else draw_excluded_file(item["file"])
        )
        item["image"] = image.source
        item["caption"] = image.caption
    entries = [
        {
            "text": str(entry),
            "scan": entry.name,
            "visit": entry.visit_label,
            "file": entry.relative_path,
        }
        for entry in exclusions
    ]
    return {"kind": "review", "scans": items, "entries": entries, "omitted_count": omitted_count}


def _build_item(row: Any, flags: Mapping[str, Mapping[str, str]]) -> ReviewItem | None:
    """Describe a ``row`` of ``scans.tsv``, or return None if it needs no review."""
    status: Status
    entry = ""
    if row.status == "used":
        if row.scan not in flags:
            return None
        status = "flagged"
        reasons = [(FLAG_LABELS[flag], text) for flag, text in flags[row.scan].items()]
    else:
        status = "unselected" if row.reason.startswith(_UNSELECTED_PREFIXES) else "failed"
        if row.reason.startswith(LISTED_REASON_PREFIX):
            status = "listed"
            entry = row.reason.removeprefix(LISTED_REASON_PREFIX)
        label, _, text = row.reason.partition(": ")
        reasons = [(label[0].upper() + label[1:], text)]
    return ReviewItem(
        scan=row.scan,
        file=row.file,
        status=status,
        reasons=reasons,
        entry=entry,
        can_be_listed=status != "unselected" and reasons[0][0] != "Bad name",
        image=_NO_IMAGE.source,
        caption=_NO_IMAGE.caption,
    )


def _get_sort_key(item: ReviewItem) -> tuple[int, bool]:
    """Order by status. Among flagged scans, image defects precede atypical patterns."""
    is_only_atypical = item["reasons"][0][0] == FLAG_LABELS["atypical"]
    return _STATUS_ORDER.index(item["status"]), is_only_atypical
