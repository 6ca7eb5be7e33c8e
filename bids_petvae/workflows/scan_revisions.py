"""Find the cached scans that a change to preprocessing affects.

Incrementing the step's revision would rewrite every image and make every stored model stale. A
change to few images enters only their cache keys. A new check is applied once to each cached scan,
which also updates the quality metric ``fit`` in its record.
"""

from contextlib import suppress
from dataclasses import replace

from bids_petvae.config import tracers
from bids_petvae.config.settings import PreprocessingSettings
from bids_petvae.errors import TransientFailure, UnusableScan
from bids_petvae.io.scans import Scan
from bids_petvae.preprocessing.headers import get_frame_count
from bids_petvae.preprocessing.reading import open_scan
from bids_petvae.preprocessing.timing import is_decay_corrected

# To apply another check to cached scans, increment the revision and add its reason's prefix.
CHECKS_REVISION = 2
_ADDED_REASON_PREFIXES = ("ends too early", "outside the time window", "no attenuation correction")
_CHECK_RESOLUTION_MM = 8


def describe_decay_change(scan: Scan) -> list[object]:
    """Return the half-life that corrects the frames of ``scan``, if 0.2.0 corrected otherwise.

    That release read only ``ImageDecayCorrected`` and ``TracerRadionuclide``, with a default of
    fluorine-18. For any other scan the list is empty, which leaves its cache key unchanged.
    """
    metadata = scan.metadata
    with suppress(UnusableScan):  # Both releases exclude such a scan.
        if is_decay_corrected(metadata) is not False:
            return []
        half_life = tracers.get_half_life(metadata)
        was_corrected = str(metadata.get("ImageDecayCorrected")).lower() in ("false", "0")
        previous_radionuclide = {"TracerRadionuclide": metadata.get("TracerRadionuclide") or "F18"}
        if was_corrected and half_life == tracers.get_half_life(previous_radionuclide):
            return []
        if get_frame_count(open_scan(scan.path)) > 1:
            return [half_life]
    return []


def get_check_settings(settings: PreprocessingSettings) -> PreprocessingSettings:
    """Return the cheapest variant of ``settings`` with the same added checks and ``fit``."""
    registration = "none" if settings.registration == "none" else "affine"
    return replace(settings, registration=registration, resolution=_CHECK_RESOLUTION_MM)


def invalidates_record(error: Exception) -> bool:
    """Check whether ``error`` comes from an added check, or leaves the checks' outcome unknown."""
    if isinstance(error, UnusableScan) and not isinstance(error, TransientFailure):
        return str(error).startswith(_ADDED_REASON_PREFIXES)
    return True
