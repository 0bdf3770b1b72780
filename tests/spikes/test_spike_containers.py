"""Data in other libraries' containers, and results in pickles."""

import copy
import pickle
import subprocess
import sys
import threading

import autograd.numpy as anp
import numpy as np
import pytest
from spike_models import spots, tones

import mfldkit as mk

IMAGE = spots((14, 14), [[6.3, 7.1]], [30], 1.2) + np.random.default_rng(0).normal(size=(14, 14))
IS_BAD = np.arange(196).reshape(14, 14) == 30
MASKED = np.ma.array(np.where(IS_BAD, 1e4, IMAGE), mask=IS_BAD)
T = np.arange(60.0)


def in_dask(array):
    return pytest.importorskip("dask.array").from_array(array, chunks=7, asarray=False)


def in_pandas(array):
    return pytest.importorskip("pandas").DataFrame(array.filled(np.nan)).astype("Float64")


@pytest.mark.parametrize(
    "container",
    [in_dask, list, in_pandas, lambda a: in_pandas(a).to_numpy(), lambda a: in_pandas(a).to_numpy().tolist()],
)
def test_every_container_keeps_its_missing_pixels(container):
    fit = mk.deconvolve(container(MASKED), 1.2)
    assert np.array_equal(fit.data, MASKED.filled(np.nan), equal_nan=True) and len(fit) == 1
    weights = container(np.ma.array(np.ones((14, 14)), mask=IS_BAD))
    if container in (in_dask, list):
        assert mk.deconvolve(MASKED.data, 1.2, sample_weight=weights).positions == pytest.approx(
            fit.positions
        )


def test_a_dask_stack_keeps_its_masks():
    assert mk.deconvolve(in_dask(np.ma.stack([MASKED] * 2)), 1.2).frames.tolist() == [0, 1]


def test_tensors_of_any_precision_and_in_a_graph():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(IMAGE, dtype=torch.bfloat16, requires_grad=True)
    wanted = mk.deconvolve(tensor.detach().double().numpy(), 1.2).positions
    assert np.array_equal(mk.deconvolve(tensor, 1.2).positions, wanted)
    assert np.array_equal(mk.deconvolve(tensor[None], 1.2, stack=True).positions, wanted)
    wave = torch.exp(2j * np.pi * 0.2 * torch.tensor(T)).requires_grad_().conj()
    assert mk.line_spectrum(T, wave).frequencies == pytest.approx([-0.2])


@pytest.mark.parametrize("bad", [np.full((14, 14), "x"), None, [[1, 2], [3]]])
@pytest.mark.parametrize("index", [0, 1])
def test_a_frame_of_no_numbers_fails_alone(bad, index):
    frames = [IMAGE]
    frames.insert(index, bad)
    with pytest.warns(UserWarning, match=f"frame {index}: image must be an array of numbers") as caught:
        fit = mk.deconvolve(frames, 1.2, stack=True)
    assert list(fit.failures) == [index] and fit.frames.tolist() == [1 - index]
    assert caught[0].filename == __file__


def bumps(points):
    return anp.exp(-(((T - points) / 3) ** 2))


def own_fit(features):
    return mk.recover(bumps(np.array([[20.3]]))[0], features, mk.manifold("box", 0, 59))


def test_every_result_pickles():
    for fit in (mk.deconvolve(IMAGE, 1.2), mk.line_spectrum(T, tones(T, [0.2], [1])), own_fit(bumps)):
        loaded = pickle.loads(pickle.dumps(fit))
        assert repr(loaded) == repr(fit)
        assert np.array_equal(loaded.certificate(fit.positions), fit.certificate(fit.positions))
    stack = mk.deconvolve([MASKED.data], 1.2, stack=True)
    assert pickle.loads(pickle.dumps(stack)).findings == stack.findings != ()


def test_a_fit_whose_features_hold_a_lock_keeps_its_numbers():
    lock = threading.Lock()
    fit = own_fit(lambda points: lock and bumps(points))
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(fit))))
    assert repr(loaded) == repr(fit) and np.array_equal(loaded.residual, fit.residual)
    with pytest.raises(ValueError, match="problem, which was lost in pickling"):
        loaded.certificate([20.3])
    for twin in (copy.copy(fit), copy.deepcopy(fit)):
        assert twin.certificate([20.3]) == pytest.approx(1)


def test_a_pickle_keeps_a_lambda():
    loaded = pickle.loads(pickle.dumps(own_fit(lambda points: bumps(points))))
    assert loaded.certificate([20.3]) == pytest.approx(1)


def test_a_first_fit_does_not_wait_for_scipy_signal():
    code = "import sys, mfldkit as mk; mk.deconvolve; sys.exit('scipy.signal' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("options", [{"nonnegative": True}, {"amplitudes": "real"}])
@pytest.mark.parametrize("with_inductance", [False, True])
def test_real_amplitudes_of_complex_data_have_a_real_background(options, with_inductance):
    """An impedance: one relaxation, a resistance in series, and perhaps an inductance."""
    omega = np.geomspace(0.01, 100, 60)

    def relaxations(points):
        return 1 / (1 + 1j * omega * anp.exp(points))

    columns = np.c_[np.ones(60), 0.01j * omega][:, : 1 + with_inductance]
    noise = np.random.default_rng(0).normal(0, 0.01, (60, 2)) @ [1, 1j]
    y = 2 * relaxations(np.array([[0.4]]))[0] + columns.sum(axis=1) + noise
    background = columns if with_inductance else "constant"
    fit = mk.recover(y, relaxations, mk.manifold("box", -3, 3), background=background, **options)
    design = np.c_[relaxations(fit.positions).T, columns]
    expected = np.linalg.lstsq(np.vstack([design.real, design.imag]), np.r_[y.real, y.imag])[0]
    assert fit.background.dtype == fit.result.background.dtype == float and len(fit) == 1
    assert np.r_[fit.amplitudes, fit.background] == pytest.approx(expected, abs=1e-6)


def test_features_with_few_digits_give_the_fit_and_the_errors_of_exact_ones():
    y = [1, 0.6] @ bumps(np.array([[20.3], [24.1]])) + np.random.default_rng(0).normal(0, 1e-2, 60)
    exact = mk.recover(y, bumps, mk.manifold("box", 0, 59))
    rough = mk.recover(y, lambda points: bumps(points).round(4), mk.manifold("box", 0, 59))
    assert (np.abs(rough.positions - exact.positions) < 0.1 * exact.position_errors).all()
    assert rough.position_errors == pytest.approx(exact.position_errors, rel=0.02)
