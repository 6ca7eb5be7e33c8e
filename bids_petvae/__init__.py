"""A BIDS App that learns a dementia severity biomarker from FDG-PET."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bids_petvae.model.directory import load_model
    from bids_petvae.networks.transformer import GuidedVAE
    from bids_petvae.stats.gmlvq import GMLVQ
    from bids_petvae.study import Study

__version__ = "0.3.0.dev0"
__all__ = ["GMLVQ", "GuidedVAE", "Study", "load_model"]


def __getattr__(name: str) -> object:
    """Import a public name on first use, because torch takes over a second to import."""
    match name:
        case "GMLVQ":
            from bids_petvae.stats.gmlvq import GMLVQ

            return GMLVQ
        case "GuidedVAE":
            from bids_petvae.networks.transformer import GuidedVAE

            return GuidedVAE
        case "Study":
            from bids_petvae.study import Study

            return Study
        case "load_model":
            from bids_petvae.model.directory import load_model

            return load_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
