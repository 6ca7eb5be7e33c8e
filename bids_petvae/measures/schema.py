"""The stored keys of the calibration. A ``StoredMeasure`` declares its keys in its own module.

In every table, the left side is a Python name and the right side is a stored key. Never change the
right side: users' models depend on them.
"""

from bids_petvae.io.field_map import FieldMap

MEASURES_PREFIX = "measures"  # measures.<StoredMeasure.storage_key>.<key>
NORMS_PREFIX = "norms"  # norms.<norm name>.<NORM or BOUNDED_NORM key>

# Norm names. ``Calibration.shifts`` is indexed by these and by the classifier names.
LATENT_DISTRIBUTION = "everyone"
CONTROL_Z0 = "healthy_z0"
UNEXPLAINED = "unexplained"  # a ControlNorm, of which only the fitted model is stored
TARGET_PREFIX = "guide"  # followed by the target's index
CLASS_PREFIX = "class"  # followed by the class's index
AGE_SUFFIX = "_by_age"
CONTROL_NORM_NAMES = {
    "latent_norm": "latents",
    "voxel_norm": "voxels",
    "regional_norm": "regions",
    "surface_norm": "surface",
}
SINGLE_NORM_NAMES = {
    "latent_distribution": LATENT_DISTRIBUTION,
    "control_z0": CONTROL_Z0,
    "level_norm": "level",
    "residual_norm": "residual",
    "residual_size_norm": "oddity",
    "unexplained_size_norm": "unexplained_size",
    "scanner_bias": "scanner_gain",
}
# Classifier names.
ALL_LATENTS = "all_latents"
FIRST_LATENT = "z0"

CALIBRATION = FieldMap(
    dict.fromkeys([*CONTROL_NORM_NAMES, *SINGLE_NORM_NAMES])  # under NORMS_PREFIX
    | dict.fromkeys(["unexplained_norm", "target_regressions", "class_norms"])  # likewise
    | {
        "classifiers": "classifiers",  # classifiers.<name>.<CLASS_MODEL key>
        "shifts": "shifts",  # shifts.<name>.<SHIFT_KEY>
        "direction": "direction.z0.value",
        "has_tissue_norms": "tissue.norms.value",
        "subtypes": "subtypes.found",  # subtypes.found.<SUBTYPES key>
        "lobe_filters": "lobes.filters.value",
    }
)
SHIFT_KEY = "value"
NORM = FieldMap(
    {
        "count": "count",
        "covariate_mean": "x_mean",
        "covariate_std": "x_spread",
        "mean": "mean",
        "slope": "slope",
        "residual_std": "spread",
        "noise_variances": "noise",
    }
)
BOUNDED_NORM = FieldMap(NORM.keys | {"censoring_bounds": "ends", "log_std_slope": "growth"})
CLASS_MODEL = FieldMap(
    {"class_indices": "members", "priors": "priors", "weights": "weights", "intercepts": "offsets"}
)
SUBTYPES = FieldMap(
    {
        "curves": "curves",
        "whitening": "whitening",
        "proportions": "shares",
        "stability": "stability",
        "delta_log_likelihood": "held_out_fit",
        "delta_log_likelihood_se": "held_out_error",
    }
)
