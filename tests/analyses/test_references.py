"""References are formatted as text and as BibTeX."""

import re

from bids_petvae.analyses.references import REFERENCES, Reference, format_bibliography


def test_reference_formats_accents_particles_and_ampersand():
    reference = Reference("Lövdal SS, van Veen R, et al.", 2025, "On PET", "A & B", "5", "", "1-9")
    assert str(reference) == "Lövdal SS, van Veen R, et al. (2025). On PET. A & B 5:1-9."
    assert reference.format_bibtex().splitlines() == [
        "@article{lovdal2025,",
        r"  author = {L{\"o}vdal, S. S. and van Veen, R. and others},",
        "  title = {{On PET}},",
        r"  journal = {A \& B},",
        "  year = {2025},",
        "  volume = {5},",
        "  pages = {1--9},",
        "}",
    ]


def test_format_bibliography_is_ascii_with_unique_keys():
    bibliography = format_bibliography(list(REFERENCES.values()))
    assert bibliography.isascii()
    assert len(set(re.findall(r"^@\w+\{(\w+),$", bibliography, re.M))) == len(REFERENCES)
