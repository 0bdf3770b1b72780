"""What guides a search beside chance: the covering of the objective's features, and the user's own starts."""

import functools

import numpy as np

from mfldkit._finish.dipoles import principal_axes
from mfldkit._finish.evidence import SearchRecord
from mfldkit._interfaces.covering import Covering
from mfldkit._interfaces.feature_map import (
    COSTLY_FEATURES,
    are_all_reached,
    covering_of,
    expand,
    highest_points,
    ledges,
)
from mfldkit._interfaces.objective import Objective
from mfldkit._support.checks import Array

_OWN_STARTS = 4000  # that are asked of the objective, where its features are too narrow for a covering
_STARVED = 1e-6  # of a feature's height: with no more, Newton's method needs 20 doublings to feed it
_MOST_SPREAD_POINTS = 600  # fitting more weights at once costs as much as exploring
_MANY_DATA = 2000  # features: one's kink is then too slight to stop a quasi-Newton slide


class Guide:
    """Where the peaks of one objective's score may be. Everything is measured on first use."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self.given: Array | None = None
        """The positions of the user's `init`, if there is one."""
        self.evidence = SearchRecord()
        self.has_sparse_matrices = False
        """Whether the objective has been seen to give one, so that Newton's method pays at any size."""

    @functools.cached_property
    def coverings(self) -> list[Covering]:
        """One for each of the objective's feature maps, or none."""
        coverings = [covering_of(features) for features in self._objective.feature_maps()]
        return [covering for covering in coverings if covering is not None]

    @property
    def finest_coverings(self) -> list[Covering]:
        """The one with most points, or none. It serves every feature map, so a long sum is scored once."""
        return sorted(self.coverings, key=lambda covering: -len(covering.points))[:1]

    @property
    def is_complete(self) -> bool:
        """Whether the coverings show every peak, so that random starts add little."""
        are_fine = all(covering.is_fine for covering in self.coverings)
        return bool(self.coverings) and self._objective._is_mapped and are_fine

    @property
    def is_costly(self) -> bool:
        """Whether the features are so many that random steps are costly."""
        return self.n_features >= COSTLY_FEATURES

    @property
    def replaces_chance(self) -> bool:
        """Whether random steps are costly, and the coverings complete."""
        return self.is_costly and self.is_complete

    @property
    def has_many_data(self) -> bool:
        """Whether the features are so many that kinks blur, and no covering leads to Newton's method."""
        return self.n_features >= _MANY_DATA and not (self._objective.is_smooth and self.coverings)

    @functools.cached_property
    def axes(self) -> tuple[Array, Array]:
        """The objective's `principal_axes`."""
        return principal_axes(self._objective)

    @functools.cached_property
    def has_edges(self) -> bool:
        """Whether G' has kinks or jumps, on which a peak may lie."""
        return any(features.has_edges for features in self._objective.feature_maps())

    @property
    def n_features(self) -> int:
        """The number of features at one point, to which the cost of scoring it is proportional."""
        return sum(features.function.size for features in self._objective.feature_maps())

    @functools.cached_property
    def hints(self) -> Array:
        """Places that a covering may miss: the user's own starts, and the ledges between jumps."""
        return np.concatenate([self._own_starts(), *map(ledges, self._objective.feature_maps())])

    def _own_starts(self) -> Array:
        manifold = self._objective.manifold
        are_shown = [covering.is_fine and not covering.has_vanished_features for covering in self.coverings]
        if not self.n_features or (self.coverings and all(are_shown)):
            return np.zeros((0, *manifold.point_shape))
        own = self._objective.starts(np.random.default_rng(0), _OWN_STARTS)
        # The default starts know nothing of the features, so they vouch for none of them.
        if np.array_equal(own, manifold.probe(np.random.default_rng(0), _OWN_STARTS)):
            own = own[:0]
        return np.unique(own if self.given is None else np.concatenate([self.given, own]), axis=0)

    @property
    def misses_features(self) -> bool:
        """Whether some features are too narrow for a covering, and no hint lies on them."""
        return not all(are_all_reached(features, self.hints) for features in self._objective.feature_maps())

    @functools.cached_property
    def spread_points(self) -> Array | None:
        """Few and evenly spread points that resolve the features, if the coverings replace chance."""
        if not self.replaces_chance:
            return None
        points = max((covering.thinned() for covering in self.coverings), key=len)
        return points if len(points) <= _MOST_SPREAD_POINTS else None

    def expand_at(self, points: Array) -> None:
        """Prepare the derivatives for a step of Newton's method, where tracing them would be costly."""
        for features in self._objective.feature_maps():
            if features.is_costly:
                expand(features, points)

    def completed(self, points: Array) -> Array:
        """`points`, and the highest known point of each feature that all but vanishes on them."""
        seen = [covering.points[np.unique(covering.summits)] for covering in self.coverings]
        known = np.concatenate([points, self.hints, *seen])
        added = []
        for features in self._objective.feature_maps():
            reached, _ = highest_points(features, points)
            heights, summits = highest_points(features, known)
            added.append(known[np.unique(summits[reached < _STARVED * heights])])
        return np.concatenate([points, *added])
