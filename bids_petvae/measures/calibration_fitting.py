"""Fit the shared ``Calibration`` to a training cohort, or adapt it to another cohort."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from bids_petvae.clinical.diagnoses import count_diseases
from bids_petvae.measures import atypicality
from bids_petvae.measures.calibration import Calibration
from bids_petvae.measures.class_probabilities import fit_class_norms, fit_classifiers
from bids_petvae.measures.control_norm import ControlNorm
from bids_petvae.measures.disease_effect import DiseaseEffectEstimator, fit_scanner_bias
from bids_petvae.measures.reconstruction_residual import ResidualSmoother
from bids_petvae.measures.severity import estimate_severity_direction
from bids_petvae.measures.target_prediction import fit_target_regressions
from bids_petvae.networks.estimator import GuidedVAE
from bids_petvae.networks.training_cohort import TrainingCohort
from bids_petvae.networks.trajectory_vae.network import TrajectoryVAE
from bids_petvae.privacy.sources import Derived, DerivedWithNetwork, MapNorm, Mean
from bids_petvae.space.coarse_grid import CoarseGrid
from bids_petvae.space.volume_stacks import VolumeSubset, iterate_chunks
from bids_petvae.stats.cross_validation import select_first_scans, select_first_scans_in_classes
from bids_petvae.stats.normative_model import NormativeModel, fit_winsorized_model

MIN_REFIT_PARTICIPANT_COUNT = 40
_MAX_RESIDUAL_COUNT = 400
_DECODING_BATCH_SIZE = 8


def fit_calibration(
    cohort: TrainingCohort,
    vae: GuidedVAE,
    network_latents: np.ndarray,
    split: np.ndarray,
    control: str | None,
    out_of_fold_latents: np.ndarray | None = None,
    atlas: np.ndarray | None = None,
) -> Calibration:
    """Calibrate ``vae``, which was trained on ``split`` of ``cohort`` and gave ``network_latents``.

    Components that depend on latents use only latents from networks that did not train on the
    participant: all of them if there are ``out_of_fold_latents``, else those held out from ``vae``.
    ``atlas`` has the anatomical labels on the grid, if the lobes are to be tested.
    """
    fitter = _CohortFitter(cohort, vae, network_latents, control)
    table = fitter.table
    train = select_first_scans(table[split == "train"])
    held_out = table[split != "train"]
    latents = network_latents if out_of_fold_latents is None else out_of_fold_latents
    unseen = held_out if out_of_fold_latents is None else table
    residual_norm, residual_source = fitter.fit_residual_norm(train)
    classifiers, classifier_source = fit_classifiers(
        cohort.classes, len(cohort.guides), unseen, latents
    )
    calibration = Calibration(
        latent_norm=fitter.fit_latent_norm(unseen, latents),
        target_regressions=fit_target_regressions(cohort.guides, unseen, latents),
        class_norms=fit_class_norms(cohort.classes, unseen, latents),
        residual_norm=residual_norm,
        latent_distribution=NormativeModel.fit(latents[select_first_scans(table).index]),
        classifiers=classifiers,
        direction=estimate_severity_direction(cohort.table, cohort.guides, control),
        sources={"residual_norm": residual_source, "classifiers": classifier_source},
    )
    calibration = fitter.add_residual_size_norm(calibration, held_out)
    if not (vae.trajectory_vae and cohort.guides and cohort.guides[0].severity):
        return calibration
    if count_diseases(cohort.classes, control) > 1:  # the classifier tests for another disease
        return calibration
    return fitter.add_deficit_tests(calibration, vae.trajectory_vae, train, atlas)


def recalibrate(
    original: Calibration,
    cohort: TrainingCohort,
    vae: GuidedVAE,
    latents: np.ndarray,
    control: str | None,
    is_harmonized: bool = False,
) -> Calibration | None:
    """Adapt ``original`` to the scanners of ``cohort``, for which ``vae`` gave ``latents``.

    The norms of the ``control`` class are replaced. Target regressions and classifiers are refitted
    if the cohort is large enough and has every class. Otherwise they are retained, and unless the
    cohort ``is_harmonized``, latents are shifted by the difference between the two control groups.
    Return None for too few controls.
    """
    fitter = _CohortFitter(cohort, vae, latents, control)
    latent_norm = fitter.fit_latent_norm(fitter.table, latents)
    if latent_norm is None:
        return None
    calibration = replace(original, latent_norm=latent_norm)
    calibration, refitted_names = fitter.refit_supervised_components(calibration)
    if not is_harmonized:
        compute_shifts = partial(_accumulate_shifts, original, refitted_names)
        shifts = compute_shifts(calibration)
        calibration = _set_field(calibration, "shifts", shifts, Derived(compute_shifts))
    if original.residual_norm:
        local_norm, source = fitter.fit_residual_norm(fitter.controls)
        assert local_norm
        recentered = replace(original.residual_norm, mean=local_norm.mean)
        mean_source = Mean(np.array(list(source.read_maps())), source.mask)
        calibration = _set_field(calibration, "residual_norm", recentered, {"mean": mean_source})
    if vae.trajectory_vae and not is_harmonized:
        calibration = fitter.add_scanner_bias(calibration, vae.trajectory_vae)
    rows = _subsample_rows(select_first_scans(fitter.table))
    calibration = fitter.add_unexplained_size_norm(calibration, rows)
    return fitter.add_residual_size_norm(calibration, fitter.table, is_centered_on_controls=True)


@dataclass(frozen=True)
class _CohortFitter:
    """Fits components to ``cohort``. Its tables are indexed by row of ``cohort.volumes``."""

    cohort: TrainingCohort
    vae: GuidedVAE
    network_latents: np.ndarray
    control: str | None

    @cached_property
    def table(self) -> pd.DataFrame:
        return self.cohort.table.reset_index(drop=True)

    @cached_property
    def controls(self) -> pd.DataFrame:
        return select_first_scans_in_classes(self.table, self.control)

    @cached_property
    def _smoother(self) -> ResidualSmoother:
        return ResidualSmoother(CoarseGrid(self.cohort.mask, self.cohort.voxel_size))

    def fit_latent_norm(self, table: pd.DataFrame, latents: np.ndarray) -> ControlNorm | None:
        controls = select_first_scans_in_classes(table, self.control)
        return ControlNorm.fit(latents[controls.index], controls.age.to_numpy(float))

    def fit_residual_norm(
        self, participants: pd.DataFrame
    ) -> tuple[NormativeModel | None, MapNorm]:
        residuals = list(self._iterate_residuals(self.vae, _subsample_rows(participants)))
        source = MapNorm(lambda: residuals, self._smoother.mask)
        return fit_winsorized_model(source.read_maps), source

    def add_residual_size_norm(
        self, calibration: Calibration, table: pd.DataFrame, is_centered_on_controls: bool = False
    ) -> Calibration:
        """Fit the residual magnitudes of the participants in ``table``."""
        if not (calibration.residual_norm and calibration.latent_distribution):
            return calibration
        rows = _subsample_rows(select_first_scans(table))

        def fit_norm(calibration: Calibration, vae: GuidedVAE) -> NormativeModel | None:
            assert calibration.residual_norm
            magnitudes = np.array(
                [
                    atypicality.compute_residual_magnitudes(calibration.residual_norm, residual)
                    for residual in self._iterate_residuals(vae, rows)
                ]
            )
            if is_centered_on_controls:  # a leave-one-out correction for their part in the mean
                control_rows = _subsample_rows(self.controls)
                correction = np.log(len(control_rows) / (len(control_rows) - 1))
                magnitudes[np.isin(rows, control_rows)] += correction
            return atypicality.fit_inlier_model(magnitudes, atypicality.MAX_RESIDUAL_SIZE_MADS)

        return self._add_derived_norm(calibration, "residual_size_norm", fit_norm)

    def add_deficit_tests(
        self,
        calibration: Calibration,
        network: TrajectoryVAE,
        train: pd.DataFrame,
        atlas: np.ndarray | None,
    ) -> Calibration:
        """Fit the tests for a deficit that the default ``network`` does not explain."""
        participants = select_first_scans(self.table)
        ages = participants.age.to_numpy(float)
        is_train = participants.index.isin(train.index)
        estimator = DiseaseEffectEstimator(network)
        volumes = VolumeSubset(self.cohort.volumes, participants.index.to_numpy())
        disease = estimator.decompose(volumes)
        residuals = estimator.compute_symmetric_residual(disease)
        norm = ControlNorm.fit_maps(
            lambda: residuals[is_train], estimator.left_mask, ages[is_train]
        )
        calibration = replace(calibration, unexplained_norm=norm)
        if atlas is not None and norm:
            z = _standardize_residuals(norm, residuals[is_train], ages[is_train])
            filters = atypicality.fit_lobe_filters(estimator.compute_region_weights, atlas, z)
            calibration = _set_field(calibration, "lobe_filters", *filters)
        held_out_rows = participants.index.to_numpy()[~is_train]
        return self.add_unexplained_size_norm(calibration, held_out_rows)

    def refit_supervised_components(self, calibration: Calibration) -> tuple[Calibration, set[str]]:
        """Refit what depends on labels, if the cohort is large enough and has every class.

        Also return the names of the refitted components.
        """
        cohort = self.cohort
        latents = self.network_latents
        classifiers, source = fit_classifiers(
            cohort.classes, len(cohort.guides), self.table, latents
        )
        has_all_classes = all(
            name in classifiers
            and set(classifier.class_indices) <= set(classifiers[name].class_indices)
            for name, classifier in calibration.classifiers.items()
        )
        if not has_all_classes or self.table.participant_id.nunique() < MIN_REFIT_PARTICIPANT_COUNT:
            return calibration, set()
        regressions = fit_target_regressions(
            cohort.guides, self.table, latents, MIN_REFIT_PARTICIPANT_COUNT
        )
        class_norms = fit_class_norms(cohort.classes, self.table, latents)
        refitted = Calibration(target_regressions=regressions, class_norms=class_norms)
        calibration = replace(
            _set_field(calibration, "classifiers", classifiers, source),
            target_regressions={**calibration.target_regressions, **regressions},
            class_norms={**calibration.class_norms, **class_norms},
        )
        return calibration, {*refitted.get_named_norms(), *classifiers}

    def add_scanner_bias(self, calibration: Calibration, network: TrajectoryVAE) -> Calibration:
        """Fit the bias of the cohort's scanners, for a model that does not harmonize images."""
        control_rows = _subsample_rows(self.controls)
        bias = fit_scanner_bias(network, VolumeSubset(self.cohort.volumes, control_rows))
        return _set_field(calibration, "scanner_bias", *bias)

    def _iterate_residuals(self, vae: GuidedVAE, rows: np.ndarray) -> Iterator[np.ndarray]:
        for chunk in iterate_chunks(len(rows), _DECODING_BATCH_SIZE):
            reconstructions = vae.inverse_transform(self.network_latents[rows[chunk]])
            scans = self.cohort.volumes[rows[chunk]]
            yield from map(self._smoother.compute_residual, scans, reconstructions, strict=True)

    def add_unexplained_size_norm(self, calibration: Calibration, rows: np.ndarray) -> Calibration:
        if calibration.unexplained_norm is None or not len(rows):
            return calibration
        ages = self.table.age.to_numpy(float)[rows]
        control_rows = _subsample_rows(self.controls)

        def fit_norm(calibration: Calibration, vae: GuidedVAE) -> NormativeModel | None:
            assert vae.trajectory_vae and calibration.unexplained_norm
            estimator = DiseaseEffectEstimator(vae.trajectory_vae, calibration.scanner_bias)
            disease = estimator.decompose(VolumeSubset(self.cohort.volumes, rows))
            residuals = estimator.compute_symmetric_residual(disease)
            if calibration.scanner_bias:  # a leave-one-out correction for each control's part in it
                correction = len(control_rows) / (len(control_rows) - 1)
                residuals[np.isin(rows, control_rows)] *= correction
            magnitudes = [
                atypicality.compute_deficit_magnitudes(z, calibration.lobe_filters)
                for z in _standardize_residuals(calibration.unexplained_norm, residuals, ages)
            ]
            max_mads = atypicality.MAX_UNEXPLAINED_SIZE_MADS
            return atypicality.fit_inlier_model(np.array(magnitudes), max_mads)

        return self._add_derived_norm(calibration, "unexplained_size_norm", fit_norm)

    def _add_derived_norm(
        self,
        calibration: Calibration,
        name: str,
        fit_norm: Callable[[Calibration, GuidedVAE], NormativeModel | None],
    ) -> Calibration:
        """Set the field ``name`` to the result of ``fit_norm``, unless that is None."""
        norm = fit_norm(calibration, self.vae)
        if norm is None:
            return calibration
        return _set_field(calibration, name, norm, DerivedWithNetwork(fit_norm))


def _set_field(calibration: Calibration, name: str, value: Any, source: Any) -> Calibration:
    """Return ``calibration`` with the ``value`` and the ``source`` of the field ``name``."""
    return replace(calibration, sources={**calibration.sources, name: source}, **{name: value})


def _accumulate_shifts(
    original: Calibration, refitted_names: set[str], calibration: Calibration
) -> dict[str, np.ndarray]:
    """Shift each retained component of ``original`` from its controls to ``calibration``'s."""
    local_norm = calibration.latent_norm
    assert local_norm
    shift = np.zeros(len(local_norm.unadjusted.mean), np.float32)
    if original.latent_norm:
        source = original.latent_norm.unadjusted
        local = local_norm.unadjusted
        if original.latent_norm.by_age and local_norm.by_age:
            source = original.latent_norm.by_age
            local = local_norm.by_age
        shift = local.mean - source.predict_distribution(float(local.covariate_mean))[0]
    retained = replace(original, latent_norm=None, voxel_norm=None)
    names = sorted({*retained.get_named_norms(), *retained.classifiers} - refitted_names)
    return {name: original.shifts.get(name, 0) + shift for name in names}


def _subsample_rows(participants: pd.DataFrame) -> np.ndarray:
    return participants.index.to_numpy()[:: len(participants) // _MAX_RESIDUAL_COUNT + 1]


def _standardize_residuals(
    norm: ControlNorm, residuals: np.ndarray, ages: np.ndarray
) -> np.ndarray:
    pairs = zip(residuals, ages, strict=True)
    return np.array([atypicality.standardize_residual(norm, *pair) for pair in pairs])
