"""Why a participant's page reports a scan as atypical, for the group report's review view."""

from typing import TypedDict


class AtypicalFinding(TypedDict):
    """The page's ``reason``, and the MNI coordinates of any ``peak``. The keys are stored."""

    reason: str
    peak: list[int] | None
