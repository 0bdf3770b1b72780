"""The fit of one data set, as the user gets it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

from mfldkit._inference.tables import AtomTable, Finding, OnDemand, finding_facts
from mfldkit._model.problem import Problem, checked_positions
from mfldkit._result import Result
from mfldkit._support.checks import Array
from mfldkit._support.display import Table, counted
from mfldkit._support.pickling import Stored, can_be_stored
from mfldkit._support.rows import row_norms


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SpikeFit(AtomTable):
    """The atoms found in one data set, largest first.

    `penalty`, `problem` and `result` belong to the penalised problem of the same data, which is solved when
    one of them is first read.
    """

    data: Array
    """The samples, with NaN where they are missing."""
    model: Array
    """The atoms and the background at every sample."""
    background: Array | None
    """The background's coefficients."""
    noise: float
    """The standard deviation of a sample of weight 1 (in an image, of one off the spots).

    For complex data it is that of the real part, and equally of the imaginary part.
    """
    penalty: float = cast(float, OnDemand())
    """The strength of `problem`'s penalty."""
    problem: Problem = cast(Problem, OnDemand())  # noqa: RUF009
    """The penalised problem."""
    result: Result = cast(Result, OnDemand())  # noqa: RUF009
    """Its solution, with the duality gap."""
    findings: tuple[Finding, ...] = ()
    """What is wrong with the residual, each with its `kind`, `symptom`, `cause` and `remedy`."""
    shared: dict[str, float] = field(default_factory=dict)
    """The parameters that all atoms share. `problem`, `result` and the gap are conditional on them."""
    shared_errors: dict[str, float] = field(default_factory=dict)
    """Their standard errors."""
    names: tuple[str, ...] = ()
    """The names of the coordinates of a position, if they were given."""
    _deferred: Callable[[], dict[str, Any]] | None = None
    """Gives the fields that are `OnDemand`."""

    _noun = "atom"

    def __getstate__(self) -> dict[str, Any]:
        if "problem" not in vars(self) and can_be_stored(self._deferred):
            return vars(self) | {"_deferred": Stored("problem", self._deferred)}
        # Reading the problem solves it, so its result outlives the user's function.
        problem = Stored("problem", self.problem)
        return vars(self) | {"problem": problem}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"shared": {}, "shared_errors": {}} | state)  # version 0.1.0 had neither
        vars(self).update({name: value.part for name, value in state.items() if isinstance(value, Stored)})

    @property
    def residual(self) -> Array:
        """data − model."""
        return self.data - self.model

    def certificate(self, points: Any) -> Array:
        """The dual certificate of `result` at M points, (M,): at most 1, and 1 at its atoms."""
        objective = self.problem.objective
        weights = objective.to_channels(self.result.weights)
        variation = objective.restrict(self.result.positions).variation(weights)
        values = variation.values(checked_positions(self.problem, points, "points"))
        if self.problem.penalty is not None and self.problem.penalty.nonnegative:
            return -values[:, 0] / self.penalty
        return row_norms(values) / self.penalty

    def _quantities(self) -> dict[str, Array]:
        if not self.names:
            return super()._quantities()
        shape = (len(self), len(self.names))
        positions = dict(zip(self.names, self.positions.reshape(shape).T, strict=True))
        errors = zip(self.names, self.position_errors.reshape(shape).T, strict=True)
        return {
            **positions,
            "amplitude": self.amplitudes,
            **{f"{name}_error": column for name, column in errors},
            "amplitude_error": self.amplitude_errors,
        }

    def _facts(self) -> dict[str, float | Array | str]:
        facts: dict[str, float | Array | str] = {
            f"shared {name}": f"{value:.6g} ± {self.shared_errors[name]:.2g}"
            for name, value in self.shared.items()
        }
        facts["noise"] = self.noise
        if self.background is not None:
            facts["background"] = self.background
        return facts | self._gap_facts() | finding_facts(self.findings)

    def _gap_facts(self) -> dict[str, float | str]:
        if "result" not in vars(self):
            return {"gap": "computed when result is first read"}
        status = "proven" if self.result.gap_is_proven else "estimated"
        if self.shared:
            status += ", conditional on the shared parameters"
        return {"penalty": self.penalty, "gap": f"{self.result.gap:.1e} ({status})"}

    def _table(self) -> Table:
        return Table(counted(len(self), self._noun), self._facts(), self._displayed_columns())
