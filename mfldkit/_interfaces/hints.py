"""Hints to the solver, such as `default_tol`, that follow the data unless an objective has its own."""

from mfldkit._interfaces.objective import Objective


def suggest(objective: Objective, **hints: object) -> None:
    """Set those attributes of `objective` that neither its user nor any class below `Objective` has set.

    An earlier suggestion, such as one for another manifold, gives way.
    """
    earlier = vars(objective).get("_suggested", {})
    unchanged = {name for name, value in earlier.items() if getattr(objective, name) == value}
    taken = {name: value for name, value in hints.items() if name in unchanged or not is_set(objective, name)}
    vars(objective).update(taken, _suggested=earlier | taken)  # a new record, since copies share the old


def is_set(objective: Objective, name: str) -> bool:
    """Whether the attribute is the objective's own, or its class's, and not the default of `Objective`."""
    owners = [objective, *(kind for kind in type(objective).__mro__ if kind is not Objective)]
    return any(name in vars(owner) for owner in owners)
