"""Map the spellings and synonyms of diagnoses to classes."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np

from bids_petvae.clinical.cells import MISSING_CODES, find_missing_codes, parse_plain_number

DIAGNOSIS_COLUMNS = ("diagnosis", "dx", "dx1", "diagnostic", "group", "pathology")
CONTROL = "cn"
_MCI = "mci"
_AD = "ad"
_DEMENTIA = "dementia"
# A pattern for the synonyms of each diagnosis, in lower case and without punctuation.
_SYNONYMS = {
    CONTROL: "hcs?|nc|nl|cu|hv|con|ctl|ctrl?|healthy|normal|(healthy|normal)?controls?"
    "|healthyvolunteers?|cognitively(normal|unimpaired|healthy)|normalcognition"
    "|nodementia|nondemented",
    _MCI: "mildcognitiveimpairment",
    _AD: "(probable)?(ad|alzheimers?(disease)?)(dementia)?|dat|dementiaad|addem(?!.*cannot).*",
    _DEMENTIA: "dem(ented)?",
    "smc": "scd|subjective(memory(concern|complaint)s?|cognitivedecline)",
    "dlb": "dlbd(primary)?|dementiawithlewybodies",
    "ftd": "frontotemporaldementia",
    "bvftd": "bv",
    "svppa": "sv|semanticdementia",
    "nfvppa": "pnfa",
    "pd": "parkinsons?(disease)?",
    "vad": "vasculardementia",
    "psp": "progressivesupranuclearpalsy",
}
_MCI_SUBTYPES = {"emci", "lmci", "amci", "namci", "smci", "pmci"}
PRE_DEMENTIA_STAGES = frozenset({CONTROL, "smc", "impairednotmci", _MCI, *_MCI_SUBTYPES})
_AD_CONTINUUM = {*PRE_DEMENTIA_STAGES, _AD, _DEMENTIA}


@cache
def normalize_spelling(label: str) -> str:
    """Return ``label`` without case and punctuation. A number is formatted: ``1.0`` is ``1``."""
    number = parse_plain_number(label)
    if math.isfinite(number):
        return f"{number:.15g}"
    # A trailing sign, as in "A+T-", and punctuation between digits are significant.
    punctuation = r"[\s_;:'’\"*()]|(?<![0-9])[.,]|[.,](?![0-9])|(?<=[^\W\d])-(?=\w)"
    return re.sub(punctuation, "", label.casefold()) or label


@cache
def normalize_diagnosis(label: str) -> str:
    """Return the key that ``label`` shares with its synonyms: ``cn`` for ``HC`` and ``Control``."""
    key = normalize_spelling(label)
    return next((name for name, synonyms in _SYNONYMS.items() if re.fullmatch(synonyms, key)), key)


def select_canonical_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map each of ``labels`` to its most frequent spelling.

    The shortest spelling of a number, and one without trailing punctuation, take precedence.
    """
    counts = Counter(labels)

    def get_rank(label: str) -> tuple[int, bool, int, str]:
        length = len(label) if math.isfinite(parse_plain_number(label)) else 0
        return length, label[-1] in ".,;*", -counts[label], label

    canonical = {
        normalize_spelling(label): label for label in sorted(counts, key=get_rank, reverse=True)
    }
    return {label: canonical[normalize_spelling(label)] for label in counts}


def find_missing_code_labels(labels: Sequence[str]) -> set[str]:
    """Return the ``labels`` that are numeric missing-value codes, such as -4 or 99."""
    numbers = np.array([parse_plain_number(label) for label in labels], float)
    is_code = np.isin(numbers, list(MISSING_CODES))
    if np.isfinite(numbers[~is_code]).any():
        is_code = find_missing_codes(numbers)
    return {label for label, is_missing in zip(labels, is_code, strict=True) if is_missing}


def map_labels_to_classes(
    labels: Sequence[str], classes: Sequence[str] = ()
) -> dict[str, str | None]:
    """Map each of ``labels`` to its class, or to ``None`` if missing or uncertain (``AD?``).

    A label takes the name of the one of ``classes`` that it matches, so synonyms that are both in
    ``classes`` stay distinct. ``Dementia`` is AD unless it could denote another disease present.
    """
    unknown = find_missing_code_labels(labels) | {label for label in labels if "?" in label}
    unknown -= set(classes)
    known = [label for label in labels if label not in unknown]
    spellings = select_canonical_spellings(known)
    counts = Counter(map(normalize_spelling, known))
    is_dementia_ad = set(map(normalize_diagnosis, [*spellings, *classes])) <= _AD_CONTINUUM

    def get_key(label: str) -> str:
        diagnosis = normalize_diagnosis(label)
        return _AD if is_dementia_ad and diagnosis == _DEMENTIA else diagnosis

    def get_rank(label: str) -> tuple[bool, int, str]:
        spelling = normalize_spelling(label)
        return spelling != get_key(label), -counts[spelling], label

    by_spelling = {normalize_spelling(name): name for name in reversed(classes)}
    preferred = [*classes, *sorted(set(spellings.values()), key=get_rank)]
    by_diagnosis = {get_key(name): name for name in reversed(preferred)}
    class_by_label = {
        label: by_spelling.get(normalize_spelling(label), by_diagnosis[get_key(label)])
        for label in spellings
    }
    return class_by_label | dict.fromkeys(unknown)


def match_classes(labels: Sequence[str], classes: Sequence[str]) -> dict[str, str | None]:
    """Map ``labels`` as ``map_labels_to_classes`` does, for the fixed ``classes`` of a model.

    An MCI subtype such as EMCI maps to MCI if ``classes`` has MCI and no subtype.
    """
    class_by_label = map_labels_to_classes(labels, classes)
    class_by_diagnosis = {normalize_diagnosis(name): name for name in reversed(classes)}
    if _MCI in class_by_diagnosis and class_by_diagnosis.keys().isdisjoint(_MCI_SUBTYPES):
        class_by_label |= {
            label: class_by_diagnosis[_MCI]
            for label in class_by_label
            if normalize_diagnosis(label) in _MCI_SUBTYPES
        }
    return class_by_label


def sort_classes(classes: Iterable[str]) -> list[str]:
    """Sort ``classes``: pre-dementia stages in order of severity, then the others by name."""
    stages = {CONTROL: 0, "smc": 1, "impairednotmci": 1} | dict.fromkeys([_MCI, *_MCI_SUBTYPES], 2)
    return sorted(classes, key=lambda name: (stages.get(normalize_diagnosis(name), 3), name))


def count_diseases(classes: Iterable[str], control: str | None) -> int:
    """Count the ``classes`` other than ``control``. Stages of Alzheimer's disease count as one."""
    keys = {normalize_diagnosis(name) for name in classes if name != control}
    return len({_AD if key in _AD_CONTINUUM else key for key in keys})


def describe_class_ambiguity(classes: Iterable[str]) -> str | None:
    """Return a warning if ``classes`` has both AD and an unspecified ``Dementia``."""
    keys = {normalize_diagnosis(name): name for name in classes}
    if {_AD, _DEMENTIA} <= keys.keys():
        return (
            f"{keys[_DEMENTIA]} is not merged with {keys[_AD]}, since it may denote another of "
            "the diagnoses. Write the same name for both if they are one class."
        )
    return None
