"""The content of each kind of cache record. The keys are stored, so they must not be renamed."""

from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

if TYPE_CHECKING:
    from bids_petvae.reporting.atypical_finding import AtypicalFinding
    from bids_petvae.reporting.section import StoredSection


class FileState(TypedDict):
    """A file's content ``digest``, and its stat signature under the key ``stamp``."""

    digest: str | None
    stamp: list[int] | None


class RawSource(TypedDict):
    """The raw file at the start of a chain of ``--derivatives``, and its sidecar's digest."""

    relative: str
    digest: str | None
    sidecar: NotRequired[str]


class ScanContent(TypedDict):
    """The outcome of preprocessing one scan.

    Attributes
    ----------
    reason
        The exclusion reason, or None if the scan is usable.
    facts
        The encoded ``PreprocessingMetadata``. It is empty if preprocessing has never succeeded.
    dataset, location, relative
        The source dataset's identifier and root directory, and the source file's path in it.
    checks
        The revision of the exclusion checks that were applied. It is absent before release 0.3.0.
    """

    reason: str | None
    facts: dict[str, Any]
    dataset: str | None
    location: str | None
    relative: str
    source: FileState
    raw: RawSource | None
    checks: NotRequired[int]


class SubjectContent(TypedDict):
    """The model that scored a participant, and each scan's row of ``latents.tsv`` by scan name.

    ``atypical`` has the scans that the page reports as atypical. It is absent before release 0.3.0.
    """

    model_id: str | None
    scores: dict[str, dict[str, Any]]
    atypical: NotRequired[dict[str, AtypicalFinding]]


class StoredResult(TypedDict):
    """An analysis's ``tables`` in pandas's split format, ``maps`` by name, and other ``values``."""

    tables: dict[str, Any]
    maps: list[Any]
    values: dict[str, Any]


class AnalysisContent(TypedDict):
    """An analysis's result, and its encoded report section if it has one."""

    result: StoredResult
    section: StoredSection | None


class ReportContent(TypedDict):
    """``parts`` maps each stage that the group report contains to its provenance key."""

    parts: dict[str, str | None]
