"""Nothing is lost: max_time, Ctrl-C and checkpoints."""

import json
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mfldkit as mk
from mfldkit._finish import loop

PROBLEMS = """
import autograd.numpy as anp, numpy as np, mfldkit as mk
rng = np.random.default_rng(0)
X, y, sphere = rng.standard_normal((40, 4)), rng.standard_normal(40), mk.manifold("sphere", 4)
problems = {
    "relu": mk.Problem(mk.objective("least_squares", X=X, y=y), sphere, mk.SquaredTV(1e-3)),
    "logistic": mk.Problem(mk.objective("classification", X, y > 0, "tanh"), sphere, mk.TV(3e-3)),
    "design": mk.Problem(
        mk.objective("optimal_design", regressors=lambda x: x ** anp.arange(4), criterion="E"),
        mk.manifold("box", -2, 2),
    ),
}
"""
namespace = {}
exec(PROBLEMS, namespace)
problems = namespace["problems"]


def assert_same(result, other):
    assert_array_equal(result.positions, other.positions)
    assert_array_equal(result.weights, other.weights)
    assert_array_equal(result.history.value, other.history.value)
    assert (result.value, result.lower_bound) == (other.value, other.lower_bound)


@pytest.fixture(scope="module", params=problems)
def case(request):
    return request.param, problems[request.param], mk.solve(problems[request.param], seed=0)


def assert_is_a_sound_early_answer(problem, result, best):
    assert not result.converged and result.lower_bound <= best.value + 1e-12
    assert_allclose(mk.certify(problem, result.positions, result.weights).value, result.value, rtol=1e-9)


def test_max_time_returns_the_best_so_far(case):
    _, problem, best = case
    with pytest.warns(mk.ConvergenceWarning, match="reached max_time"):
        result = mk.solve(problem, max_time=1e-9, tol=1e-300, seed=0)
    assert len(result.history) < len(best.history)
    assert_is_a_sound_early_answer(problem, result, best)


@pytest.fixture
def terminal_sigint():
    """Handle SIGINT as in a terminal. A background job inherits it as ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.mark.usefixtures("terminal_sigint")
@pytest.mark.parametrize("calls", [1, 10, 60])
def test_ctrl_c_returns_the_best_so_far_and_the_checkpoint_resumes(calls, tmp_path, monkeypatch):
    problem, path = problems["relu"], tmp_path / "run.npz"
    best, kind = mk.solve(problem, seed=0), type(problem.objective)
    restrict, count = kind.restrict, iter(range(1, 10**6))

    def interrupting(self, points):
        if next(count) == calls + 1:  # the first call takes the checkpoint's fingerprint
            signal.raise_signal(signal.SIGINT)
        return restrict(self, points)

    monkeypatch.setattr(kind, "restrict", interrupting)
    with pytest.warns(mk.ConvergenceWarning, match="was interrupted"):
        result = mk.solve(problem, seed=0, checkpoint=path)
    assert_is_a_sound_early_answer(problem, result, best)
    assert result.value <= result.history.value.min(initial=np.inf) * (1 + 1e-6)
    assert_same(mk.solve(problem, seed=0, checkpoint=path), best)


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
@pytest.mark.parametrize("stage", ["exploring", "finishing"])
def test_a_killed_run_resumes_to_the_same_result(case, stage, tmp_path):
    name, problem, best = case
    options = {}
    if stage == "exploring" and np.isnan(best.history.beta).all():  # a design explores only when asked to
        options = {"n_steps": 20}
        best = mk.solve(problem, seed=0, **options)
    exploring = int(np.isfinite(best.history.beta).sum())
    writes = 7 if stage == "exploring" else min(exploring + 2, len(best.history))
    # The process dies in mid-write: the new state is on disk, but has not replaced the old one.
    program = PROBLEMS + textwrap.dedent(f"""
        import os, signal, mfldkit._runs.checkpoint
        mfldkit._runs.checkpoint._WRITE_RATIO, count = 0, iter(range(1, 10**6))
        os.fsync = lambda _: next(count) == {writes} and os.kill(os.getpid(), signal.SIGKILL)
        mk.solve(problems[{name!r}], seed=0, checkpoint="run.npz", **{options!r})
    """)
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == -signal.SIGKILL
    assert_same(mk.solve(problem, seed=0, checkpoint=tmp_path / "run.npz", **options), best)


def test_a_finished_checkpoint_gives_its_result_or_goes_on_to_a_tighter_tol(tmp_path):
    problem, path = problems["relu"], tmp_path / "run.npz"
    loose = mk.solve(problem, tol=0.1, checkpoint=path)
    assert_same(mk.solve(problem, tol=0.1, checkpoint=path), loose)
    tight = mk.solve(problem, checkpoint=path)
    assert tight.gap <= 1e-3
    assert_array_equal(tight.history.value[: len(loose.history)], loose.history.value)


def test_a_file_of_anything_else_is_refused_and_kept(tmp_path):
    problem, path = problems["relu"], tmp_path / "run.npz"
    result = mk.solve(problem, tol=0.5, seed=0, checkpoint=path)
    stored, (X, y, sphere) = path.read_bytes(), (namespace[name] for name in ("X", "y", "sphere"))
    edited = y + 1e-4 * (np.arange(40) == 7)
    for targets, penalty in [
        (edited, problem.penalty),
        (y, mk.SquaredTV(2e-3)),
        (y, mk.SquaredTV(1e-3, nonnegative=True)),
    ]:
        other = mk.Problem(mk.objective("least_squares", X=X, y=targets), sphere, penalty)
        with pytest.raises(ValueError, match="belongs to another problem"):
            mk.solve(other, checkpoint=path)
    with pytest.raises(ValueError, match="was written with n_particles=300, not 7"):
        mk.solve(problem, n_particles=7, checkpoint=path)
    assert path.read_bytes() == stored
    result.save(path)
    with pytest.raises(ValueError, match="holds a result, not a checkpoint"):
        mk.solve(problem, checkpoint=path)


@pytest.mark.parametrize("edit", [dict.clear, lambda fields: fields.update(weights="none")])
def test_a_checkpoint_with_damaged_fields_is_named(edit, tmp_path):
    path = tmp_path / "run.npz"
    mk.solve(problems["relu"], tol=0.5, seed=0, checkpoint=path)
    with_content(path, lambda content: edit(content["state"]["finish"]))
    with pytest.raises(ValueError, match=r"run\.npz is damaged: its field '(points|weights)'"):
        mk.solve(problems["relu"], checkpoint=path)


def spots(*places):
    rows, columns = np.indices((150, 150))
    image = sum(np.exp(-((rows - row) ** 2 + (columns - column) ** 2) / 2) for row, column in places)
    objective = mk.objective("blasso", image, operator="gaussian", sigma=1.0)
    return mk.Problem(objective, mk.manifold("box", [0, 0], [149, 149]), mk.TV(0.2))


def with_content(path, edit):
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["mfldkit"].item())
    edit(header["content"])
    np.savez(path, **{**arrays, "mfldkit": json.dumps(header)})


@pytest.mark.parametrize("has_digest", [True, False], ids=["format 2", "format 1"])
def test_a_checkpoint_of_another_sparse_image_is_refused(has_digest, tmp_path):
    path = tmp_path / "run.npz"
    first = mk.solve(spots((40, 120)), seed=0, checkpoint=path)
    if not has_digest:
        with_content(path, lambda content: content.pop("digest"))
    for place in np.random.default_rng(0).integers(15, 135, (10, 2)):
        with pytest.raises(ValueError, match="belongs to another problem"):
            mk.solve(spots(place), checkpoint=path)
    assert_same(mk.solve(spots((40, 120)), checkpoint=path), first)


def test_a_stored_proof_is_made_again(tmp_path):
    """One of two spots is missing from the file, whose value and claims are otherwise in order."""
    problem, path = spots((40, 120), (90, 30)), tmp_path / "run.npz"
    best = mk.solve(problem, seed=0, checkpoint=path)
    half = mk.certify(problem, best.positions[:1], best.weights[:1])
    fields = {"value": half.value, "lower_bound": half.value}
    with_content(path, lambda content: content["state"]["finish"].update(fields))
    with np.load(path) as archive:
        arrays = dict(archive)
    finish = json.loads(arrays["mfldkit"].item())["content"]["state"]["finish"]
    arrays[finish["points"]["$array"]], arrays[finish["weights"]["$array"]] = (
        half.positions,
        half.weights[:, None],
    )
    np.savez(path, **arrays)
    assert mk.solve(problem, checkpoint=path).value == pytest.approx(best.value)


def test_a_checkpoint_that_cannot_be_written_costs_a_warning_and_not_the_result(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.warns(RuntimeWarning, match="could not be written.*No space") as caught:
        result = mk.solve(problems["relu"], seed=0, checkpoint=tmp_path / "run")
    assert len(caught) == 1
    assert_same(result, mk.solve(problems["relu"], seed=0))


def test_a_first_ctrl_c_while_the_answer_is_tidied_loses_nothing(monkeypatch):
    best, tidy, presses = mk.solve(problems["relu"], seed=0), loop.fewest_atoms, [KeyboardInterrupt]

    def interrupted(*arguments):
        if presses:
            raise presses.pop()
        return tidy(*arguments)

    monkeypatch.setattr(loop, "fewest_atoms", interrupted)
    result = mk.solve(problems["relu"], seed=0)
    assert_same(result, best)
    assert result.stopped_by == "interrupt"


def test_ctrl_c_that_leaves_numpys_error_state_behind_raises_nothing(monkeypatch):
    kind = type(problems["design"].objective)
    restrict, count = kind.restrict, iter(range(1, 10**6))

    def interrupting(self, points):
        if next(count) == 30:
            np.errstate(all="raise").__enter__()  # as when the signal lands on the way out of numpy.linalg
            raise KeyboardInterrupt
        np.divide(0.0, 0.0)
        return restrict(self, points)

    monkeypatch.setattr(kind, "restrict", interrupting)
    before = np.geterr()
    with pytest.warns(mk.ConvergenceWarning, match="was interrupted"):
        assert mk.solve(problems["design"], seed=0).stopped_by == "interrupt"
    assert np.geterr() == before


def test_a_checkpoint_at_home_brings_its_own_kind_of_generator(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    problem, seeds = problems["relu"], [np.random.Generator(np.random.Philox(0)) for _ in range(2)]
    with pytest.warns(mk.ConvergenceWarning):
        mk.solve(problem, checkpoint="~/run", max_time=1e-9, seed=seeds[0])
    assert (tmp_path / "run").exists()
    assert_same(mk.solve(problem, checkpoint="~/run", seed=1), mk.solve(problem, seed=seeds[1]))


@pytest.mark.parametrize(
    ("kind", "name", "setting"), [("annealer", "constant", "beta"), ("reduction", "lifting", "gamma")]
)
def test_a_checkpoint_of_other_plugin_settings_is_refused(kind, name, setting, tmp_path):
    def run(value):
        plugin = getattr(mk, kind)(name, **{setting: value})
        return mk.solve(problems["relu"], checkpoint=tmp_path / "run", tol=0.5, seed=0, **{kind: plugin})

    assert_same(run(5), run(5))
    with pytest.raises(ValueError, match=f"{setting}=5.0, not 7.0"):
        run(7)
