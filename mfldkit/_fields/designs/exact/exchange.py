"""Run-by-run exchange: each run in turn is swapped for the best candidate, until no swap helps.

Blocks take turns. In each, M is that of the model and of that block's intercepts, with the others eliminated.

Source: the R package AlgDesign, help page `optFederov`, for exchange on a list of candidates.
"""

import math

import numpy as np

from mfldkit._fields.designs.exact.blocks import BlockedModel, taken_by_blocks
from mfldkit._fields.designs.exact.criterion import RIDGE, SheetCriterion, information, spectrum
from mfldkit._fields.designs.exact.swaps import DirectSwaps, has_formula, rank_one_swaps
from mfldkit._fields.designs.limits import Limits
from mfldkit._support.checks import Array
from mfldkit._support.deadline import is_out_of_time

_MOST_PASSES = 3  # later ones swap few runs, which the next round reaches anyway
_LEAST_GAIN = 1e-7  # in log-efficiency: less may be rounding


class Exchange:
    """Exchange with one list of candidates."""

    def __init__(self, criterion: SheetCriterion, candidates: Array, rng: np.random.Generator) -> None:
        self._criterion = criterion
        self._rng = rng
        self._limits = Limits.at(criterion.problem, candidates)
        self._models = [model.widened() for model in criterion.models]
        self._pools = [model.rows(candidates) / math.sqrt(criterion.n_runs) for model in self._models]

    def improved(self, runs: Array) -> Array:
        """From sheets as indices of candidates, (B, n), to better ones."""
        runs = runs.copy()
        active = np.arange(len(runs))
        for _ in range(_MOST_PASSES):
            passed = self._one_pass(runs[active])
            has_changed = (passed != runs[active]).any(axis=1)
            runs[active] = passed
            active = active[has_changed]
            if not len(active) or is_out_of_time():
                break
        return runs

    def _one_pass(self, runs: Array) -> Array:
        """Each pass starts from fresh inverses, which clears the updates' rounding errors."""
        blocks = self._criterion.blocks
        turns = [_BlockTurns(*each, runs) for each in zip(self._models, self._pools, strict=True)]
        order = self._rng.permutation(len(blocks))
        for block in range(blocks.max() + 1):
            if is_out_of_time():
                break
            members = order[blocks[order] == block]
            self._exchange(runs, members, [each.begin(block, runs[:, members]) for each in turns])
            for each in turns:
                each.end(runs[:, members])
        return runs

    def _exchange(self, runs: Array, members: Array, matrices: list[Array]) -> None:
        """Swap each of one block's `members` in `runs`, given each model's M."""
        criterion = self._criterion
        models = self._models
        values = criterion.by_case([spectrum(*each).values for each in zip(models, matrices, strict=True)])
        direct = None
        parts = []
        if all(map(has_formula, models)):
            for model, pool, own in zip(models, self._pools, matrices, strict=True):
                parts.append(rank_one_swaps(model, pool[:, :, 0], own))
        else:
            direct = DirectSwaps(models, self._pools, matrices)

        sheets = np.arange(len(runs))
        everyone = np.broadcast_to(np.arange(len(self._limits.table)), (len(runs), len(self._limits.table)))
        for run in members:
            if is_out_of_time():
                break
            leaving = runs[:, run]
            penalties = self._penalties(runs, run)
            before = criterion.losses(values.max(axis=0)) + penalties[sheets, leaving]
            if direct is None:
                tried, by_model = everyone, [part.changes(leaving) for part in parts]
            else:
                tried, by_model = direct.changes(leaving, penalties, self._rng)
                penalties = np.take_along_axis(penalties, tried, axis=1)
            changes = criterion.by_case(by_model)

            best = self._best(values, changes, penalties)
            new_values = values + changes[:, sheets, best]
            after = criterion.losses(new_values.max(axis=0)) + penalties[sheets, best]
            moved = np.flatnonzero(after < before - _LEAST_GAIN)
            if len(moved):
                entering = tried[moved, best[moved]]
                for swaps in parts if direct is None else [direct]:
                    swaps.swap(moved, leaving[moved], entering)
                values[:, moved] = new_values[:, moved]
                runs[moved, run] = entering

    def _best(self, values: Array, changes: Array, penalties: Array) -> Array:
        """Each sheet's best candidate, (B,), from its `values`, (J, B), and their `changes`, (J, B, P)."""
        if len(values) == 1 and not len(self._limits.signs):
            return np.asarray(changes[0].argmin(axis=1))
        worst = (values[..., None] + changes).max(axis=0)
        return np.asarray((self._criterion.losses(worst) + penalties).argmin(axis=1))

    def _penalties(self, runs: Array, run: int) -> Array:
        """Each sheet's penalty, (B, P), with each candidate in the place of that run."""
        table = self._limits.table
        if not len(self._limits.signs):
            return np.broadcast_to(0.0, (len(runs), len(table)))
        others = table[runs].sum(axis=1) - table[runs[:, run]]
        return self._criterion.penalties((others[:, None] + table) / runs.shape[1], self._limits)


class _BlockTurns:
    """One model's M, (S, B, m, m), for each block in turn. Runs are indices of rows of the `pool`."""

    def __init__(self, model: BlockedModel, pool: Array, runs: Array) -> None:
        self._model = model
        self._pool = pool
        rows = pool[:, runs]
        self._borders = model.borders(rows, RIDGE)
        self._matrices = information(model, rows) - taken_by_blocks(self._borders)
        self._matrices[..., model.n_shared :] = 0
        self._matrices[..., model.n_shared :, :] = 0

    def begin(self, block: int, members: Array) -> Array:
        """M with the intercepts of that block, whose runs are `members`, (B, k)."""
        matrices = self._matrices + taken_by_blocks(self._borders[:, :, block, None])
        self._matrices = matrices - information(self._model, self._pool[:, members])
        return matrices

    def end(self, members: Array) -> None:
        """Take the block's new runs, and eliminate its intercepts again."""
        matrices = self._matrices + information(self._model, self._pool[:, members])
        self._matrices = matrices - taken_by_blocks(matrices[:, :, None, self._model.n_shared :])
