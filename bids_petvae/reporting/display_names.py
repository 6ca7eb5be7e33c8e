"""The names and units under which figures, tables and sentences show columns and codes."""

import re

from bids_petvae.clinical.scales import get_scale
from bids_petvae.measures.fdg_indices import STANDARD_MEASURES

# By code, as each is written inside a sentence. A code that is not listed loses its underscores.
_PHRASES = {
    "age_sex_site": "age, sex and site",
    "auc": "AUC",
    "background": "covariates only",
    "burden_z": "burden",
    "c_index": "C-index",
    "cae": "convolutional autoencoder",
    "courses": "trajectories",
    "gmlvq": "GMLVQ",
    "guided": "guided VAE",
    "is_patient": "patient status",
    "icv": "intracranial volume",
    "adni_fdg": "ADNI FDG score",
    "latent_dim": "number of latents",
    "logistic": "logistic regression",
    "midtemp": "middle temporal",
    "mse": "MSE",
    "n_scans": "scans",
    "n_subjects": "participants",
    "n_subtypes": "subtypes",
    "pca": "PCA",
    "progression": "progression score",
    "ridge": "ridge on voxels",
    "risk": "predicted risk",
    "severity_z": "severity",
    "ssim": "SSIM",
    "statistical_roi": "statistical ROI",
    "train": "training",
    "unguided": "unguided VAE",
    "vae": "VAE",
    "hci": "hypometabolic convergence index",
    "meta_roi": "meta-ROI",
    "cingulate_island": "cingulate island ratio",
    "cortical_suvr": "cortical SUVR",
    "temporal_suvr": "temporal SUVR",
}
# By the name of a clinical scale. One that is not listed is an acronym.
_SCALE_PHRASES = {
    "adas13": "ADAS-Cog 13",
    "adas11": "ADAS-Cog 11",
    "adas14": "ADAS-Cog 14",
    "adas": "ADAS-Cog",
    "adas_q4": "ADAS-Cog Q4",
    "moca": "MoCA",
    "cdr_global": "global CDR",
    "iadrs": "iADRS",
    "ecog_self": "ECog (self)",
    "ecog_partner": "ECog (partner)",
    "npiq": "NPI-Q",
    "ravlt_immediate": "RAVLT immediate",
    "ravlt_forgetting": "RAVLT forgetting",
    "ravlt_learning": "RAVLT learning",
    "logmem_delay": "delayed logical memory",
    "logmem_imm": "immediate logical memory",
    "pacc_digit": "PACC (digit)",
    "pacc_trails": "PACC (trails)",
    "updrs3": "UPDRS-III",
    "hoehn_yahr": "Hoehn and Yahr stage",
    "age": "age",
    "education": "education",
    "apoe4": "APOE ε4",
}
# Patterns of compound codes, in order of precedence. Each group is a code.
_COMPOUND_PHRASES = {
    r"(.+)/(.+)": "{} / {}",
    r"(.+)_sd": "{} SD",
    r"(.+)_afresh": "{}, refitted",
    r"(.+)_harmonized": "{}, harmonised",
    r"(.+)_adjusted": "{}, adjusted",
    r"(.+)_and_(covariates)": "{} and {}",
    r"ridge_(.+)": "ridge on voxels for {}",
    r"similarity_(z\d+)": "guidance of {}",
    r"(?:adni_)?(.+)_vol": "{} volume",
    r"adni_(icv)": "{}",
}
_UNITS = {
    "age": "years",
    "apoe4": "alleles",
    "burden": "fractional change",
    "burden_z": "z",
    "progression": "SDs of change",
    "severity_z": "z",
    "ssm_score": "z",
    "tmt_a": "s",
    "tmt_b": "s",
}
_LOWERCASE_SYMBOL = re.compile(r"(z\d+|[nprtz]|[a-z]+[A-Z]\w*)\b")


def get_display_phrase(code: object) -> str:
    """Return the name of the column or value ``code``, for use inside a sentence."""
    text = str(code)
    if text in _PHRASES:
        return _PHRASES[text]
    if text in STANDARD_MEASURES:
        return STANDARD_MEASURES[text].label
    if "_vs_" in text:
        return text.replace("_vs_", " against ").replace("_", " ")
    if scale_name := _get_scale_name(text):
        return _SCALE_PHRASES.get(scale_name, scale_name.upper().replace("_", "-"))
    if "_" not in text:
        return text
    for pattern, template in _COMPOUND_PHRASES.items():
        if match := re.fullmatch(pattern, text):
            return template.format(*map(get_display_phrase, match.groups()))
    first_word, _, remainder = text.partition("_")
    if _get_scale_name(first_word):
        first_word = get_display_phrase(first_word)
    return f"{first_word} {remainder.replace('_', ' ')}".strip()


def get_display_name(code: object) -> str:
    """Return the name of the column or value ``code``, for a label or a table."""
    return capitalize_phrase(get_display_phrase(code))


def capitalize_phrase(phrase: str) -> str:
    """Capitalize the first letter of ``phrase``, unless it starts with a symbol such as z0."""
    return phrase if _LOWERCASE_SYMBOL.match(phrase) else phrase[:1].upper() + phrase[1:]


def get_unit(code: object) -> str | None:
    """Return the unit of the column ``code``, if it is known."""
    text = str(code)
    if re.fullmatch(r"(.+ )?z\d+", text):
        return "arbitrary units"
    scale_name = _get_scale_name(text)
    scale = get_scale(text)
    is_point_scale = scale_name and scale and scale.severity_sign and scale.minimum == 0
    return _UNITS.get(scale_name or text, "points" if is_point_scale else None)


def format_axis_label(code: object) -> str:
    """Return the display name of the column ``code``, with its unit if that is known."""
    name = get_display_name(code)
    unit = get_unit(code)
    return f"{name} ({unit})" if unit else name


def _get_scale_name(column: str) -> str | None:
    """Name the clinical scale whose total score is ``column``, if there is one."""
    scale = None if " " in column else get_scale(column)
    if scale is None or not scale.is_total_score:
        return None
    return scale.name if scale.severity_sign or scale.name in _SCALE_PHRASES else None
