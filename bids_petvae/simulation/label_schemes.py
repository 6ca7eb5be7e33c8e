"""The atlas structures that correspond to each label of MUSE and of FreeSurfer.

A label with several structures is divided among them by position. Labels that are not listed are
fluid or lie outside the brain.
"""

from collections.abc import Mapping

import numpy as np

from bids_petvae.space.anatomy import REGIONS, STRUCTURES, get_region_labels

type LabelScheme = dict[int, tuple[int, ...]]

CORTEX = tuple(
    structure
    for lobe, structures in STRUCTURES.items()
    for structure in structures
    if lobe not in ("Deep nuclei", "Cerebellum", "Brainstem", "Other")
    and structure not in ("Hippocampus", "Amygdala")
)
# The sign of x, by atlas label.
LABEL_SIDES = np.array(
    [0, *({"left": -1, "midline": 0, "right": 1}[region.side] for region in REGIONS)]
)
_WHITE_MATTER = ("Cerebral white matter",)

# By the right hemisphere's label. The left hemisphere's is the next integer.
_MUSE_CONSECUTIVE_PAIRS = {
    ("Amygdala",): (31,),
    ("Caudate",): (36,),
    ("Cerebellar cortex",): (38,),
    ("Cerebellar white matter",): (40,),
    ("Hippocampus",): (47,),
    ("Lateral ventricle",): (49, 51),
    ("Pallidum",): (55,),
    ("Putamen",): (57,),
    ("Thalamus",): (59,),
    ("Ventral diencephalon",): (61,),
    _WHITE_MATTER: (81, 83, 85, 87, 89, 91, 93),
    ("Anterior cingulate",): (100,),
    ("Insula",): (102, 172),
    ("Lateral orbitofrontal",): (104, 136, 146, 178),
    ("Inferior parietal",): (106,),
    ("Pericalcarine",): (108,),
    ("Precentral", "Postcentral"): (112,),
    ("Cuneus",): (114,),
    ("Entorhinal",): (116,),
    ("Inferior frontal",): (118, 162, 164, 204),
    ("Superior frontal", "Rostral middle frontal"): (120,),
    ("Fusiform",): (122,),
    ("Medial orbitofrontal",): (124, 140, 186),
    ("Lateral occipital",): (128, 156),
    ("Inferior temporal",): (132,),
    ("Lingual",): (134,),
    ("Middle cingulate",): (138,),
    ("Rostral middle frontal", "Caudal middle frontal"): (142,),
    ("Lateral occipital", "Inferior parietal"): (144,),
    ("Paracentral",): (148, 150),
    ("Superior frontal",): (152, 190, 192),
    ("Middle temporal",): (154,),
    ("Lateral occipital", "Fusiform"): (160,),
    ("Posterior cingulate",): (166,),
    ("Precuneus",): (168,),
    ("Parahippocampal",): (170,),
    ("Supramarginal",): (174, 194),
    ("Postcentral",): (176,),
    ("Superior temporal",): (180, 184, 200, 206),
    ("Precentral",): (182,),
    ("Lateral occipital", "Superior parietal"): (196,),
    ("Superior parietal",): (198,),
    ("Temporal pole", "Superior temporal", "Middle temporal", "Inferior temporal"): (202,),
}
# By (left, right) label.
_MUSE_PAIRS = {(30, 23): ("Caudate", "Putamen"), (75, 76): ("Ventral diencephalon",)}
_MUSE_MIDLINE = {
    35: STRUCTURES["Brainstem"],
    95: _WHITE_MATTER,
    **dict.fromkeys((71, 72, 73), ("Vermis",)),
}
_FREESURFER_PAIRS = {
    (2, 41): _WHITE_MATTER,
    (3, 42): CORTEX,
    (4, 43): ("Lateral ventricle",),
    (5, 44): ("Lateral ventricle",),
    (7, 46): ("Cerebellar white matter",),
    (8, 47): ("Cerebellar cortex", "Vermis"),
    (10, 49): ("Thalamus",),
    (11, 50): ("Caudate",),
    (12, 51): ("Putamen",),
    (13, 52): ("Pallidum",),
    (17, 53): ("Hippocampus",),
    (18, 54): ("Amygdala",),
    (25, 57): _WHITE_MATTER,
    (26, 58): ("Caudate", "Putamen"),
    (28, 60): ("Ventral diencephalon",),
    **{(1000 + parcel, 2000 + parcel): CORTEX for parcel in range(36)},
}
_FREESURFER_MIDLINE = {
    16: STRUCTURES["Brainstem"],
    **dict.fromkeys((77, 251, 252, 253, 254, 255), _WHITE_MATTER),
}


def _build_scheme(
    pairs: Mapping[tuple[int, int], tuple[str, ...]], midline: Mapping[int, tuple[str, ...]]
) -> LabelScheme:
    """Map each source label in ``pairs`` and ``midline`` to its candidate atlas labels."""
    scheme = {source: tuple(get_region_labels(names)) for source, names in midline.items()}
    for sources, names in pairs.items():
        for source, opposite_side in zip(sources, ("right", "left"), strict=True):
            labels = get_region_labels(names)
            scheme[source] = tuple(
                label for label in labels if REGIONS[label - 1].side != opposite_side
            )
    return scheme


MUSE = _build_scheme(
    _MUSE_PAIRS
    | {
        (right + 1, right): names
        for names, rights in _MUSE_CONSECUTIVE_PAIRS.items()
        for right in rights
    },
    _MUSE_MIDLINE,
)
FREESURFER = _build_scheme(_FREESURFER_PAIRS, _FREESURFER_MIDLINE)
# By the label of the left cerebral or frontal white matter, which the other scheme does not use.
SCHEMES = {2: FREESURFER, 82: MUSE}
