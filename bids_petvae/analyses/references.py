"""The bibliography of the methods text, keyed by the in-text citation, as text and as BibTeX."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

_ET_AL = "et al."
_TEX_ACCENTS = {"\N{COMBINING ACUTE ACCENT}": "'", "\N{COMBINING DIAERESIS}": '"'}


class Reference(NamedTuple):
    """One publication. ``authors`` is written as in "Chen K, van Veen R, et al."."""

    authors: str
    year: int | None
    title: str
    venue: str = ""
    volume: str = ""
    number: str = ""
    pages: str = ""
    doi: str = ""
    is_conference: bool = False

    def __str__(self) -> str:
        heading = f"{self.authors} ({self.year})" if self.year else self.authors
        number = f"({self.number})" if self.number else ""
        pages = f":{self.pages}" if self.pages else ""
        source = f"{self.venue} {self.volume}{number}{pages}".strip()
        doi = f"doi:{self.doi}" if self.doi else ""
        return " ".join(f"{part}." for part in (heading, self.title, source, doi) if part)

    def format_bibtex(self) -> str:
        """Format the reference as a BibTeX entry in ASCII, keyed by first author and year."""
        authors = [_format_bibtex_author(author) for author in self.authors.split(", ")]
        surname = unicodedata.normalize("NFD", authors[0].partition(",")[0].lower())
        key = re.sub("[^a-z]", "", surname) + str(self.year or "")
        entry_type = "article" if self.venue else "misc"
        if self.is_conference:
            entry_type = "inproceedings"
        values = {
            "author": " and ".join(authors),
            "title": f"{{{self.title}}}",  # the inner braces keep the capitals
            "booktitle" if self.is_conference else "journal": self.venue,
            "year": str(self.year or ""),
            "volume": self.volume,
            "number": self.number,
            "pages": self.pages.replace("-", "--"),
            "doi": self.doi,
        }
        lines = [f"  {name} = {{{_escape_tex(value)}}}," for name, value in values.items() if value]
        return "\n".join([f"@{entry_type}{{{key},", *lines, "}\n"])


def _format_bibtex_author(author: str) -> str:
    if author == _ET_AL:
        return "others"
    surname, _, initials = author.rpartition(" ")
    return f"{surname}, {' '.join(f'{initial}.' for initial in initials)}"


def _escape_tex(text: str) -> str:
    escaped = unicodedata.normalize("NFD", text).replace("&", r"\&")
    for accent, command in _TEX_ACCENTS.items():
        escaped = re.sub(f"(.){accent}", rf"{{\\{command}\1}}", escaped)
    return escaped


_JASA = "Journal of the American Statistical Association"
_ICLR = "International Conference on Learning Representations"
# fmt: off
REFERENCES = {
    "Bell and McCaffrey, 2002": Reference(
        "Bell RM, McCaffrey DF", 2002,
        "Bias reduction in standard errors for linear regression with multi-stage samples",
        "Survey Methodology",
    ),
    "Chen et al., 2010": Reference(
        "Chen K, et al.", 2010,
        "Twelve-month metabolic declines in probable Alzheimer's disease and amnestic mild "
        "cognitive impairment assessed using an empirically pre-defined statistical "
        "region-of-interest",
        "NeuroImage",
    ),
    "Chen et al., 2011": Reference(
        "Chen K, Ayutyanont N, Langbaum JB, Fleisher AS, Reschke C, Lee W, et al.", 2011,
        "Characterizing Alzheimer's disease using a hypometabolic convergence index",
        "NeuroImage", "56", "1", "52-60",
    ),
    "Cochran, 1954": Reference(
        "Cochran WG", 1954,
        "The combination of estimates from different experiments",
        "Biometrics", "10", "1", "101-129", "10.2307/3001666",
    ),
    "Desikan et al., 2006": Reference(
        "Desikan RS, Ségonne F, Fischl B, Quinn BT, Dickerson BC, Blacker D, et al.", 2006,
        "An automated labeling system for subdividing the human cerebral cortex on MRI scans into "
        "gyral based regions of interest",
        "NeuroImage", "31", "3", "968-980", "10.1016/j.neuroimage.2006.01.021",
    ),
    "Efron, 1977": Reference(
        "Efron B", 1977,
        "The efficiency of Cox's likelihood function for censored data",
        _JASA, "72", "359", "557-565", "10.1080/01621459.1977.10480613",
    ),
    "Fieller, 1954": Reference(
        "Fieller EC", 1954,
        "Some problems in interval estimation",
        "Journal of the Royal Statistical Society, Series B", "16", "2", "175-185",
        "10.1111/j.2517-6161.1954.tb00159.x",
    ),
    "Fine and Gray, 1999": Reference(
        "Fine JP, Gray RJ", 1999,
        "A proportional hazards model for the subdistribution of a competing risk",
        _JASA, "94", "446", "496-509", "10.1080/01621459.1999.10474144",
    ),
    "Fonov et al., 2011": Reference(
        "Fonov V, Evans AC, Botteron K, Almli CR, McKinstry RC, Collins DL", 2011,
        "Unbiased average age-appropriate atlases for pediatric studies",
        "NeuroImage", "54", "1", "313-327", "10.1016/j.neuroimage.2010.07.033",
    ),
    "Freedman and Lane, 1983": Reference(
        "Freedman D, Lane D", 1983,
        "A nonstochastic interpretation of reported significance levels",
        "Journal of Business & Economic Statistics", "1", "4", "292-298",
        "10.1080/07350015.1983.10509354",
    ),
    "Grambsch and Therneau, 1994": Reference(
        "Grambsch PM, Therneau TM", 1994,
        "Proportional hazards tests and diagnostics based on weighted residuals",
        "Biometrika", "81", "3", "515-526", "10.1093/biomet/81.3.515",
    ),
    "Harrell et al., 1982": Reference(
        "Harrell FE, Califf RM, Pryor DB, Lee KL, Rosati RA", 1982,
        "Evaluating the yield of medical tests",
        "JAMA", "247", "18", "2543-2546", "10.1001/jama.1982.03320430047030",
    ),
    "Kingma and Ba, 2015": Reference(
        "Kingma DP, Ba J", 2015,
        "Adam: a method for stochastic optimization",
        _ICLR, is_conference=True,
    ),
    "Kingma and Welling, 2014": Reference(
        "Kingma DP, Welling M", 2014,
        "Auto-encoding variational Bayes",
        _ICLR, is_conference=True,
    ),
    "Landau et al., 2011": Reference(
        "Landau SM, Harvey D, Madison CM, Koeppe RA, Reiman EM, Foster NL, et al.", 2011,
        "Associations between cognitive, functional, and FDG-PET measures of decline in AD and MCI",
        "Neurobiology of Aging", "32", "", "1207-1218", "10.1016/j.neurobiolaging.2009.07.002",
    ),
    "Lim et al., 2009": Reference(
        "Lim SM, Katsifis A, Villemagne VL, et al.", 2009,
        "The 18F-FDG PET cingulate island sign and comparison to 123I-beta-CIT SPECT for diagnosis "
        "of dementia with Lewy bodies",
        "Journal of Nuclear Medicine",
    ),
    "Lövdal et al., 2025": Reference(
        "Lövdal SS, van Veen R, Carli G, Renken RJ, Shiner T, Bregman N, et al.", 2025,
        "IRMA: machine learning-based harmonization of 18F-FDG PET brain scans in multi-center "
        "studies",
        "European Journal of Nuclear Medicine and Molecular Imaging", "52", "8", "2941-2958",
    ),
    "Schneider et al., 2009": Reference(
        "Schneider P, Biehl M, Hammer B", 2009,
        "Adaptive relevance matrices in learning vector quantization",
        "Neural Computation", "21", "12", "3532-3561", "10.1162/neco.2009.11-08-908",
    ),
    "Shrout and Fleiss, 1979": Reference(
        "Shrout PE, Fleiss JL", 1979,
        "Intraclass correlations: uses in assessing rater reliability",
        "Psychological Bulletin", "86", "2", "420-428", "10.1037/0033-2909.86.2.420",
    ),
    "Spetsieris and Eidelberg, 2011": Reference(
        "Spetsieris PG, Eidelberg D", 2011,
        "Scaled subprofile modeling of resting state imaging data in Parkinson's disease: "
        "methodological issues",
        "NeuroImage", "54", "4", "2899-2914", "10.1016/j.neuroimage.2010.10.025",
    ),
    "Uno et al., 2007": Reference(
        "Uno H, Cai T, Tian L, Wei LJ", 2007,
        "Evaluating prediction rules for t-year survivors with censored regression models",
        _JASA, "102", "478", "527-537", "10.1198/016214507000000149",
    ),
    "Vázquez-García et al., 2026": Reference(
        "Vázquez-García C, Martínez-Murcia FJ, Segovia F, et al.", 2026,
        "An explainable framework for the relationship between dementia and metabolism patterns",
        "NeuroImage", doi="10.1016/j.neuroimage.2026.121855",
    ),
    "Veen et al.": Reference(
        "Veen RJ, Lövdal SS, Vos KX, Setolino C, Meles SK, Biehl M", None,
        "Autoencoders versus PCA for feature extraction in FDG PET scans in neurodegenerative "
        "diseases",
    ),
}
# fmt: on


def find_references(paragraphs: Sequence[str]) -> list[Reference]:
    """Return the reference of each work that ``paragraphs`` cite, in alphabetical order."""
    text = " ".join(paragraphs)
    return [reference for citation, reference in REFERENCES.items() if citation in text]


def format_bibliography(references: Sequence[Reference]) -> str:
    """Format ``references`` as a BibTeX file."""
    return "\n".join(reference.format_bibtex() for reference in references)
