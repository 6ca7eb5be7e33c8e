"""Supervision targets (``--guide``): the clinical columns that supervise the first latents."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bids_petvae.clinical.scales import get_scale
from bids_petvae.errors import UsageError
from bids_petvae.io.tables import normalize_column_name

# The scales that supervise z0 by default, in order of preference.
SEVERITY_COLUMNS = ("adas13", "mmse", "moca", "cdr_sb", "adas11", "adas", "cdr", "cdr_global")
# The ``--guide`` value that names the diagnosis, and the numeric column that represents it: 0 for a
# control and 1 for any other diagnosis.
DIAGNOSIS_GUIDE = "diagnosis"
PATIENT_COLUMN = "is_patient"
_DIAGNOSIS_PREFIX = f"{DIAGNOSIS_GUIDE}+"
_SEVERITY_SUFFIX = ":severity"
# These columns are sign-reversed before the weight is applied, so a negative weight cancels the
# reversal. For every other column, a negative weight requests the reversal.
_ALWAYS_REVERSED_COLUMN = re.compile(r"(mmse|mmscore|moca)(_.*)?")


@dataclass(frozen=True)
class LatentTarget:
    """The supervision target of a latent, which increases with ``weight`` times column ``name``.

    ``severity`` is set if the target supervises z0 and makes it a measure of severity. With
    ``uses_diagnosis``, the diagnoses supervise the latent, together with the score in column
    ``name`` unless that is ``PATIENT_COLUMN``.
    """

    name: str
    weight: float
    severity: bool
    uses_diagnosis: bool = False

    @property
    def is_score(self) -> bool:
        """Whether ``name`` is a recorded quantity, which the model can predict."""
        return not (self.uses_diagnosis and self.name == PATIENT_COLUMN)

    @property
    def label(self) -> str:
        """The ``--guide`` value without its weight and suffix."""
        if not self.is_score:
            return DIAGNOSIS_GUIDE
        return _DIAGNOSIS_PREFIX + self.name if self.uses_diagnosis else self.name

    @property
    def option(self) -> str:
        """The ``--guide`` value from which ``parse_guide`` reconstructs this target."""
        severity_sign = _get_severity_sign(self.name)
        if _ALWAYS_REVERSED_COLUMN.fullmatch(self.name):
            weight = repr(-float(self.weight))
        else:
            weight = format(float(self.weight), "+" if severity_sign < 0 else "")
        is_declared = self.severity and not (severity_sign or self.uses_diagnosis)
        return f"{self.label}:{weight}{_SEVERITY_SUFFIX if is_declared else ''}"


PATIENT_TARGET = LatentTarget(PATIENT_COLUMN, 1.0, True, True)


def get_severity_score(targets: Sequence[LatentTarget]) -> LatentTarget | None:
    """Return the first of ``targets`` if it has a clinical severity score."""
    return targets[0] if targets and targets[0].severity and targets[0].is_score else None


def remove_diagnosis(targets: Sequence[LatentTarget]) -> tuple[LatentTarget, ...]:
    """Return the scores among ``targets``, without supervision by diagnosis."""
    return tuple(replace(target, uses_diagnosis=False) for target in targets if target.is_score)


def _get_severity_sign(column: str) -> int:
    scale = get_scale(column)
    return scale.severity_sign if scale else 0


def parse_guide(option: str, is_first: bool) -> LatentTarget:
    """Parse the ``--guide`` value ``option``, of the form ``COLUMN[:WEIGHT][:severity]``.

    An unsigned weight orients a known scale so that higher is worse. If ``is_first``, the target
    is a severity score when its scale is a known one or it has the ``:severity`` suffix. ``COLUMN``
    can be ``diagnosis`` or, if ``is_first``, ``diagnosis+SCORE``.
    """
    is_declared_severity = option.lower().endswith(_SEVERITY_SUFFIX)
    is_combined = option.lower().startswith(_DIAGNOSIS_PREFIX)
    if (is_declared_severity or is_combined) and not is_first:
        raise UsageError(
            f"--guide {option}: only the first guide can be a severity. Move it to the front.",
            code="severity_guide_not_first",
            actual=option,
        )
    text = option[: -len(_SEVERITY_SUFFIX)] if is_declared_severity else option
    column, _, weight_text = (text if ":" in text else f"{text}:1").rpartition(":")
    try:
        weight = float(weight_text)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight) or weight == 0:
        raise UsageError(
            f"--guide {option}: the weight is {weight_text!r}; expected a non-zero number, as in "
            "age:2. Write COLUMN[:WEIGHT][:severity].",
            code="invalid_guide_weight",
            actual=weight_text,
        )
    name = normalize_column_name(column[len(_DIAGNOSIS_PREFIX) :] if is_combined else column)
    if name == DIAGNOSIS_GUIDE:
        return LatentTarget(PATIENT_COLUMN, weight, is_first and weight > 0, True)
    severity_sign = _get_severity_sign(name)
    is_unsigned = weight_text[0] not in "+-"
    if _ALWAYS_REVERSED_COLUMN.fullmatch(name) or (severity_sign < 0 and is_unsigned):
        weight = -weight
    is_severity = is_first and (is_declared_severity or is_combined or severity_sign != 0)
    return LatentTarget(name, weight, is_severity, is_combined)
