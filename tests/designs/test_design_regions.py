"""Regions that are far from the origin, or a tiny part of their space."""

import autograd.numpy as anp
import numpy as np
import pytest
from scipy import stats

import mfldkit as mk
from mfldkit_plugins.manifolds.region import Region


def test_a_far_region_costs_no_more_than_a_near_one():
    def solved(centre):
        calls = []

        def disc(x):
            calls.append(1)
            return 1 - anp.sum((x - centre) ** 2, axis=1)

        def model(x):
            return np.c_[np.ones(len(x)), x - centre, (x - centre) ** 2]

        design = mk.optimal_design(model, [(centre - 1, centre + 1)] * 2, where=disc, seed=0)
        return design.value, len(calls)

    near, far = solved(0), solved(3e6)
    assert far[0] == pytest.approx(near[0], abs=1e-6) and far[1] < 2 * near[1]


def ball(x):
    return 0.16 - anp.sum((x - 0.3) ** 2, axis=1)


def test_a_tiny_region_is_sampled_uniformly():
    points = Region(mk.manifold("box", [-1] * 12, [1] * 12), ball).sample(np.random.default_rng(0), 300)
    shares_of_volume = (np.linalg.norm(points - 0.3, axis=1) / 0.4) ** 12
    assert shares_of_volume.max() <= 1 and stats.kstest(shares_of_volume, "uniform").pvalue > 0.01
    assert np.abs(points.mean(axis=0) - 0.3).max() < 0.04


def test_a_design_on_a_small_ball_in_ten_factors():
    design = mk.optimal_design(lambda x: np.c_[np.ones(len(x)), x], [(-1, 1)] * 10, where=ball, seed=0)
    assert design.value == pytest.approx(-10 * np.log(0.16 / 10), abs=1e-5)


@pytest.mark.parametrize("depth", [0.16, 0.2])
def test_a_region_with_no_inside_is_refused(depth):
    with pytest.raises(ValueError, match="empty or tiny region"):
        Region(mk.manifold("box", [-1] * 3, [1] * 3), lambda x: ball(x) - depth)
