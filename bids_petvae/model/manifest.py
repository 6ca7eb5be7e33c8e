"""``model.json``: a model's settings and file checksums. Reading it does not import torch."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from bids_petvae.clinical.targets import PATIENT_COLUMN, LatentTarget, get_severity_score
from bids_petvae.config.settings import TrainingSettings
from bids_petvae.errors import DataError, InputNotFoundError
from bids_petvae.io import storage
from bids_petvae.io.field_map import UnknownKeyError
from bids_petvae.model import schema
from bids_petvae.model.migrations.manifest import get_legacy_architecture, upgrade_manifest
from bids_petvae.model.migrations.tracers import upgrade_tracer
from bids_petvae.model.preprocessing_config import PreprocessingConfig

MANIFEST_FILENAME = "model.json"
CARD_FILENAME = "README.md"
FILE_EXTENSIONS = {"network": "safetensors", "norms": "safetensors", "target": "nii.gz"}


@dataclass(frozen=True)
class Manifest:
    """The content of ``model.json``.

    A field that is added here, or to a nested class, needs a key in ``schema``, and a default that
    describes the models stored without it.

    Attributes
    ----------
    scanners
        The fingerprints of the scanners that contributed enough controls to the norms.
    card
        Cohort-level counts and metrics.
    target_validation
        Whether each guide, by name, passed validation in held-out participants.
    conversion
        The two diagnoses between which the model gives risks, if it gives any.
    legacy_architecture
        Set on loading a network that is no longer trained.
    """

    software: str
    preprocessing_config: PreprocessingConfig
    scaling: schema.StoredScaling
    training: TrainingSettings
    guides: tuple[LatentTarget, ...]
    diagnosis_column: str | None
    control: str | None
    classes: tuple[str, ...]
    scanners: list[str]
    card: schema.StoredCard
    checksums: dict[str, str]
    target_validation: dict[str, bool] = field(default_factory=dict)
    conversion: tuple[str, str] | None = None
    legacy_architecture: str | None = None

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The content of ``model.json`` without its id: as read, or as it will be written."""
        content = schema.MANIFEST.encode(
            self,
            preprocessing_config=PreprocessingConfig.to_json,
            training=schema.TRAINING.encode,
            guides=lambda guides: list(map(_encode_guide, guides)),
        )
        return {"format": schema.FORMAT_VERSION} | content

    @cached_property
    def id(self) -> str:
        return _compute_model_id(self.stored)

    @property
    def architecture(self) -> str:
        """``training.network``, or else ``linear-convolutional`` or ``veen-unpretrained``."""
        return self.legacy_architecture or self.training.network

    @property
    def severity_target(self) -> LatentTarget | None:
        """The target that makes z0 a measure of severity: a score, the diagnosis, or both."""
        return self.guides[0] if self.guides and self.guides[0].severity else None

    @property
    def severity_score(self) -> LatentTarget | None:
        """``severity_target``, if it has a clinical score."""
        return get_severity_score(self.guides)

    @property
    def is_severity_validated(self) -> bool:
        """Whether z0 followed its score, or else the diagnosis, in held-out participants."""
        target = self.severity_target
        if target is None:
            return False
        follows_diagnosis = target.uses_diagnosis and self.target_validation[PATIENT_COLUMN]
        return follows_diagnosis or self.is_target_validated(target)

    def is_target_validated(self, guide: LatentTarget) -> bool:
        """Return False if ``guide`` is recorded as having failed validation."""
        return self.target_validation.get(guide.name, True)

    def get_file_path(self, directory: Path, role: str) -> Path:
        """Return the file of ``role`` in ``directory``. Its name includes its checksum."""
        return directory / f"{role}-{self.checksums[role]}.{FILE_EXTENSIONS[role]}"

    def get_file_paths(self, directory: Path) -> dict[str, Path]:
        """Return the file of each role in ``directory``."""
        return {role: self.get_file_path(directory, role) for role in FILE_EXTENSIONS}

    def write(self, directory: Path) -> None:
        """Write ``model.json`` in ``directory``."""
        storage.write_json(directory / MANIFEST_FILENAME, {"id": self.id} | self.stored)


@dataclass(frozen=True)
class ModelFiles:
    """The model ``model_id`` in ``directory``. Each of ``exact_paths`` replaces a role's file."""

    directory: Path
    model_id: str
    exact_paths: tuple[tuple[str, Path], ...] = ()


def _encode_guide(guide: LatentTarget) -> dict[str, Any]:
    """Encode ``guide``. The key that format 3 added is omitted if false, which retains old ids."""
    stored = schema.GUIDE.encode(guide)
    if not guide.uses_diagnosis:
        del stored[schema.GUIDE.keys["uses_diagnosis"]]
    return stored


def _compute_model_id(stored: dict[str, Any]) -> str:
    content = {key: value for key, value in stored.items() if key != "format"}
    return storage.compute_digest(content)[:12]


def _decode_manifest(stored: dict[str, Any]) -> Manifest:
    manifest = schema.MANIFEST.decode(
        Manifest,
        upgrade_manifest(stored),
        preprocessing_config=PreprocessingConfig.from_json,
        training=partial(schema.TRAINING.decode, TrainingSettings),
        guides=lambda guides: tuple(schema.GUIDE.decode(LatentTarget, guide) for guide in guides),
        classes=tuple,
        conversion=tuple,
    )
    return replace(
        manifest,
        preprocessing_config=upgrade_tracer(manifest.preprocessing_config, manifest.software),
        legacy_architecture=get_legacy_architecture(stored),
    )


def read_manifest(directory: Path) -> Manifest:
    """Read ``model.json`` in ``directory``, and verify every file that it lists."""
    path = directory / MANIFEST_FILENAME
    if not path.is_file():
        raise InputNotFoundError(
            f"{directory} has no {MANIFEST_FILENAME}. Give the model directory itself: group/model "
            "in the output of a finished group run.",
            code="model_not_found",
            path=directory,
        )
    try:
        stored = storage.read_json(path)
        _check_format_version(path, stored["format"])
        if stored.pop("id") != _compute_model_id(stored):
            raise _create_damage_error(path, "was changed after it was written", "model_modified")
        manifest = _decode_manifest(stored)
    except UnknownKeyError as error:
        raise UnknownKeyError.for_key(str(error.values["key"]), path) from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"cannot be read ({error!r})"
        raise _create_damage_error(path, cause, "model_unreadable") from error
    vars(manifest)["stored"] = stored  # a changed copy does not inherit this, so it gets a new id
    for role in FILE_EXTENSIONS:
        _verify_file(manifest.get_file_path(directory, role), manifest.checksums[role])
    return manifest


def _check_format_version(path: Path, version: int) -> None:
    if version > schema.FORMAT_VERSION:
        raise DataError(
            f"{path} has format {version}, and this version reads up to {schema.FORMAT_VERSION}. "
            "Upgrade bids_petvae.",
            code="model_format_too_new",
            actual=version,
            maximum=schema.FORMAT_VERSION,
        )


def _verify_file(path: Path, checksum: str) -> None:
    if not path.is_file():
        raise _create_damage_error(path, "is missing", "model_file_missing")
    if not os.access(path, os.R_OK):
        raise InputNotFoundError(
            f"{path} may not be read. Check its permissions.", code="permission_denied", path=path
        )
    if storage.compute_file_digest(path) != checksum:
        raise _create_damage_error(path, "does not match its checksum", "model_checksum_mismatch")


def _create_damage_error(path: Path, cause: str, code: str) -> DataError:
    return DataError(
        f"The model directory is damaged: {path} {cause}. Copy the whole directory again from "
        "where the model was trained, or delete it and train again.",
        code=code,
        path=path,
    )
