"""Regress observed scans on clinical variables, with family-wise error control by permutation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from bids_petvae.errors import DataError, UsageError
from bids_petvae.space.volume_stacks import Volumes, iterate_chunks
from bids_petvae.stats.cross_validation import select_first_scans

MIN_RESIDUAL_DOF = 3
_DEFAULT_MEMORY_MB = 4000
_BLOCK_MEMORY_FRACTION = 1 / 8
_TILE_VOXEL_COUNT = 2048  # in one matrix product
_PRODUCT_ROW_COUNT = 1024  # permutations times design columns in one matrix product
_BATCH_PERMUTATION_COUNT = 16  # whose statistics fit in the CPU cache
_TIE_TOLERANCE = 1e-4  # relative; covers float32 rounding between a permuted maximum and |t|


def build_design_matrix(
    table: pd.DataFrame, guides: Sequence[str], covariates: Sequence[str]
) -> tuple[pd.DataFrame, list[str]]:
    """Return the design over each participant's first complete scan, and its tested terms.

    ``table`` has one row per scan, in visit order; the design keeps the selected rows' index.
    Term ``z<j>`` is ``guides[j]`` standardized, and ``z<i>Xz<j>`` is an interaction. Numeric
    ``covariates`` enter unchanged, and the others are dummy-coded against their first level.
    """
    covariates = [name for name in dict.fromkeys(covariates) if name not in guides]
    columns = list(dict.fromkeys([*guides, *covariates]))
    participants = _select_complete_scans(table, guides, columns)

    main_effects = {
        f"z{j}": _standardize_values(participants[guide]) for j, guide in enumerate(guides)
    }
    source_names = dict(zip(main_effects, guides, strict=True))
    terms = dict(main_effects)
    for first, second in combinations(main_effects, 2):
        terms[f"{first}X{second}"] = main_effects[first] * main_effects[second]
        source_names[f"{first}X{second}"] = f"{source_names[first]} x {source_names[second]}"
    nuisance = [
        participants[name]
        if pd.api.types.is_numeric_dtype(participants[name])
        else pd.get_dummies(participants[name].astype(str), prefix=name, drop_first=True)
        for name in covariates
    ]
    design = pd.concat([pd.DataFrame(terms).assign(intercept=1.0), *nuisance], axis=1)
    _check_design(design, columns, source_names)
    return design.astype(float), list(terms)


def _check_design(design: pd.DataFrame, columns: list[str], source_names: dict[str, str]) -> None:
    """Reject a ``design`` with duplicate names, too few rows or collinear columns."""
    if design.columns.has_duplicates:
        name = design.columns[design.columns.duplicated()][0]
        raise DataError(
            f"The covariate {name} has the name of another GLM column. Rename it.",
            code="glm_duplicate_column",
            column=name,
        )
    required_count = design.shape[1] + MIN_RESIDUAL_DOF
    if len(design) < required_count:
        raise DataError(
            f"The GLM needs at least {required_count} participants with a value for each of "
            f"{', '.join(columns)}, and there are {len(design)}. "
            "Use fewer --guide or --covariate columns.",
            code="glm_too_few_participants",
            columns=columns,
            expected=required_count,
            actual=len(design),
        )
    if redundant := _find_collinear_column(design.astype(float).drop(columns="intercept")):
        name = source_names.get(redundant, redundant)
        raise DataError(
            f"The GLM column {name} is constant, or collinear with the others, among these "
            f"{len(design)} participants. Remove it from --guide or --covariate.",
            code="glm_collinear_column",
            column=name,
        )


def get_block_size(memory_mb: int | None) -> float:
    """Return the ``megabytes`` of ``iterate_voxel_blocks`` under the limit ``memory_mb``."""
    return (memory_mb or _DEFAULT_MEMORY_MB) * _BLOCK_MEMORY_FRACTION


def iterate_voxel_blocks(
    volumes: Volumes, rows: np.ndarray, mask: np.ndarray, megabytes: float
) -> Iterator[np.ndarray]:
    """Yield the ``rows`` of ``volumes`` inside ``mask``, in column blocks of about ``megabytes``.

    Each block requires one pass over the scans.
    """
    voxel_indices = np.flatnonzero(mask)
    block_count = int(2 * len(rows) * len(voxel_indices) / 2**20 / megabytes) + 1
    for voxels in np.array_split(voxel_indices, block_count):
        block = np.empty((len(rows), len(voxels)), np.float16)
        for chunk in iterate_chunks(len(rows)):
            block[chunk] = volumes[rows[chunk]].reshape(len(chunk), -1)[:, voxels]
        yield block
        del block


def fit_permutation_glm(
    design: pd.DataFrame,
    terms: Sequence[str],
    blocks: Iterable[np.ndarray],
    permutations: int,
    seed: int,
) -> dict[str, dict[str, np.ndarray]]:
    """Return ``result[term]["effect" | "t" | "pFWE"]`` over the concatenated voxels of ``blocks``.

    ``design`` and ``terms`` come from ``build_design_matrix``. ``blocks`` are (participants,
    voxels) slices of the data, read once; their widths do not affect the result. The p-values are
    two-sided and corrected over voxels by the maximum statistic. A constant voxel has t = 0, p = 1.
    """
    if permutations < 1:
        raise UsageError(
            f"The GLM needs at least one permutation, got {permutations}. Increase --permutations.",
            code="invalid_permutation_count",
            actual=permutations,
        )
    test = _FreedmanLane(design, terms, permutations, seed)
    fits = [test.add_tile(tile) for tile in _iterate_tiles(blocks)]
    effect, t = (np.concatenate(chunk, axis=1) for chunk in zip(*fits, strict=True))
    result = {}
    for j, term in enumerate(terms):
        smaller_count = np.searchsorted(
            np.sort(test.maxima[:, j]), np.abs(t[j]) * (1 - _TIE_TOLERANCE)
        )
        p = (1 + permutations - smaller_count) / (1 + permutations)
        result[term] = {"effect": effect[j], "t": t[j], "pFWE": p}
    return result


class _FreedmanLane:
    """The largest |t| of each permutation and term, over the voxels added so far.

    Let Q be an orthonormal basis of the centered design, e a voxel's residual, x the unit part of a
    term that the other columns leave unexplained, and b = x'y. The reduced model's residual is
    r = e + b x, and under a permutation P

        t = x'Pr / sqrt((|r|^2 - |Q'Pr|^2) / dof),    Q'Pr = Q'Pe + b Q'Px.

    So the one large product, Q'Pe, serves every term, and no permuted data are ever formed.
    """

    def __init__(
        self, design: pd.DataFrame, terms: Sequence[str], permutations: int, seed: int
    ) -> None:
        predictors = design.drop(columns="intercept")
        self.dof = len(design) - design.shape[1]
        self.basis, triangle = np.linalg.qr((predictors - predictors.mean()).to_numpy(float))
        contrasts = np.linalg.inv(triangle)[[predictors.columns.get_loc(term) for term in terms]]
        self.effect_per_b = np.linalg.norm(contrasts, axis=1, keepdims=True)
        self.directions = contrasts / self.effect_per_b  # Q'x, (terms, columns)

        rng = np.random.default_rng(seed)
        self.orders = np.array([rng.permutation(len(design)) for _ in range(permutations)])
        x = self.directions @ self.basis.T
        permuted_x = np.array([x @ self.basis[order] for order in self.orders])  # Q'Px
        # x'Px, and 1 - |Q'Px|^2
        self.x_overlap = (
            (permuted_x * self.directions).sum(axis=2, keepdims=True).astype(np.float32)
        )
        self.x_residual = 1 - np.square(permuted_x).sum(axis=2, keepdims=True).astype(np.float32)
        self.permuted_x = permuted_x.astype(np.float32)
        self.maxima = np.zeros((permutations, len(terms)))

    def add_tile(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit (participants, voxels) ``data`` in place. Return (terms, voxels) effect and t."""
        if not np.isfinite(data).all():
            raise DataError(
                "The GLM's scans contain NaN or infinite voxels. Exclude those scans.",
                code="glm_non_finite_voxels",
            )
        data -= data[0].copy()  # leaves a constant voxel at exactly zero
        data -= data.mean(axis=0)
        fitted = self.basis.T @ data
        data -= self.basis @ fitted
        b = self.directions @ fitted
        min_squares = 1e-12 * np.square(fitted).sum(axis=0) + np.finfo(float).tiny
        scale = np.sqrt(np.maximum(np.einsum("nv,nv->v", data, data), min_squares))
        self._run_permutations((data / scale).astype(np.float32), (b / scale).astype(np.float32))
        return b * self.effect_per_b, b / scale * np.sqrt(self.dof)

    def _run_permutations(self, residuals: np.ndarray, b: np.ndarray) -> None:
        participant_count, column_count = self.basis.shape
        basis = self.basis.astype(np.float32)
        step = max(1, _PRODUCT_ROW_COUNT // column_count)
        for start in range(0, len(self.orders), step):
            orders = self.orders[start : start + step]
            rows = basis.take(orders.T, axis=0).reshape(participant_count, -1)
            products = (rows.T @ residuals).reshape(-1, column_count, residuals.shape[1])
            for offset in range(0, len(products), _BATCH_PERMUTATION_COUNT):
                batch = products[offset : offset + _BATCH_PERMUTATION_COUNT]
                self._update_maxima(start + offset, batch, b)

    def _update_maxima(self, first: int, products: np.ndarray, b: np.ndarray) -> None:
        """Update the maxima from Q'Pe, (permutations, columns, voxels), where |e| = 1."""
        batch = slice(first, first + len(products))
        numerator = self.directions.astype(np.float32) @ products
        numerator += self.x_overlap[batch] * b
        denominator = (-2 * self.permuted_x[batch]) @ products
        denominator += self.x_residual[batch] * b
        denominator *= b
        denominator += 1 - np.einsum("pcv,pcv->pv", products, products)[:, None]
        numerator *= numerator
        numerator /= np.maximum(denominator, 1e-12, out=denominator)
        batch_maxima = np.sqrt(numerator.max(axis=2) * self.dof)
        self.maxima[batch] = np.maximum(self.maxima[batch], batch_maxima)


def _iterate_tiles(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield float64 copies of a fixed width, so that rounding is independent of the block size."""
    slices: list[np.ndarray] = []
    width = 0
    for block in blocks:
        boundaries = range(_TILE_VOXEL_COUNT - width, block.shape[1], _TILE_VOXEL_COUNT)
        for columns in np.split(block, boundaries, axis=1):
            slices.append(np.array(columns, dtype=float, order="C"))
            width += columns.shape[1]
            if width == _TILE_VOXEL_COUNT:
                yield np.hstack(slices)
                slices = []
                width = 0
    if width:
        yield np.hstack(slices)


def _select_complete_scans(
    table: pd.DataFrame, guides: Sequence[str], columns: list[str]
) -> pd.DataFrame:
    if not guides:
        raise DataError(
            "The GLM has no term to test. Name a column with --guide.", code="glm_no_terms"
        )
    if missing := [name for name in columns if name not in table]:
        raise DataError(
            f"No clinical table has the GLM column {missing[0]}. Check its spelling.",
            code="glm_missing_column",
            column=missing[0],
        )
    finite_table = table.replace([np.inf, -np.inf], np.nan)
    participants = select_first_scans(finite_table, columns)[columns].infer_objects()
    for guide in guides:
        if len(participants) and not pd.api.types.is_numeric_dtype(participants[guide]):
            raise DataError(
                f"The guide {guide} is not numeric. Name another with --guide.",
                code="glm_non_numeric_guide",
                column=guide,
            )
    return participants


def _standardize_values(values: pd.Series) -> pd.Series:
    values = values.astype(float)
    return (values - values.mean()) / values.std(ddof=0) if values.nunique() > 1 else values * 0


def _find_collinear_column(predictors: pd.DataFrame) -> str | None:
    """Return the first column that is collinear with an intercept and the preceding columns."""
    matrix = np.column_stack([np.ones(len(predictors)), predictors])
    residual_norms = np.abs(np.diag(np.linalg.qr(matrix, mode="r")))
    redundant = residual_norms <= 1e-8 * np.linalg.norm(matrix, axis=0)
    return next(iter(predictors.columns[redundant[1:]]), None)
