"""The entry points on a stand-in card that has only a little left."""

import signal

import jax
import numpy as np
import pytest
from jax import numpy as jnp

import jaxckpt
from jaxckpt._planner.devices import options, runtime, target
from jaxckpt._planner.devices.running import OutOfMemoryError
from jaxckpt._planner.driver.planning import forget
from tests.card.stand_in import LOADED, MiB, StandIn
from tests.cli.running import NEW, losses, signal_at, train

RNG = np.random.default_rng(0)
WEIGHTS = [RNG.normal(size=shape).astype("float32") / 16 for shape in [(16, 1024), (1024, 16)]]
# The hidden layer takes 16 MiB.
X = RNG.normal(size=(4096, 16)).astype("float32")


@pytest.fixture(autouse=True)
def new_process():
    forget()
    yield
    forget()


def loss(weights, x):
    return jnp.mean((jnp.tanh(x @ weights[0]) @ weights[1]) ** 2)


def descend(weights, x, gradient=jaxckpt.grad):
    return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient(loss)(weights, x))


def crowded(patch, left, **options):
    """A card of which this process can get only `left` bytes more."""
    card = StandIn(patch, **options)
    card.hold(target.target_of((), None, arguments=0).capacity() - left)
    return card


def assert_descended(found):
    for ours, theirs in zip(
        found, jax.jit(descend, static_argnums=2)(WEIGHTS, X, jax.grad), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


@pytest.mark.slow
def test_a_step_whose_plain_form_cannot_be_tuned_runs_as_it_was_checked(monkeypatch):
    card = crowded(monkeypatch, 12 * MiB, version=(0, 11, 2), workspace=1024)
    step, args = jaxckpt.jit(descend, donate_argnums=0), jax.device_put((WEIGHTS, X))
    plan = step.plan(*args)
    assert plan.memory <= plan.budget < 12 * MiB < plan.baseline_memory
    found, (ran,) = step(*args), card.ran
    assert [program for program in card.built if program.tuned] == [ran]
    stats = ran.memory_analysis()
    assert stats.temp_size_in_bytes + stats.argument_size_in_bytes <= plan.memory
    assert_descended(found)


def plan_a_gradient(patch):
    card = crowded(patch, 12 * MiB, version=(0, 11, 2))
    plan = jaxckpt.plan(loss, WEIGHTS, X, budget="auto")
    assert plan.memory <= plan.budget < 12 * MiB < plan.baseline_memory
    return card


@pytest.mark.slow
def test_planning_a_gradient_tunes_nothing(monkeypatch):
    card = plan_a_gradient(monkeypatch)
    assert card.built and not any(program.tuned for program in card.built)


def test_it_fails_if_trials_are_tuned(monkeypatch):
    monkeypatch.setattr(options, "UNTUNED", {})
    with pytest.raises(jax.errors.JaxRuntimeError, match="Out of memory"):
        plan_a_gradient(monkeypatch)


def product(x):
    return (x @ x.T).sum(0)


def executable(limit):
    lowered = jax.jit(product).lower(X[:1024])
    return target.target_of((), None, arguments=0).executable(lowered, limit)


@pytest.mark.parametrize(
    ("left", "workspace", "cause"),
    [(6 * MiB, 0, "tuning them on the card failed"), (64 * MiB, 8 * MiB, "with tuned ones")],
)
def test_a_step_that_cannot_be_tuned_in_its_memory_runs_untuned(
    left, workspace, cause, monkeypatch
):
    crowded(monkeypatch, left, version=(0, 11, 2), workspace=workspace)
    with pytest.warns(UserWarning, match=f"untuned kernels, as cuBLAS.*{cause}"):
        found = executable(5 * MiB)
    assert found.fell_back and found.memory <= 5 * MiB
    np.testing.assert_allclose(found(X[:1024]), product(X[:1024]), atol=1e-2)
    with pytest.raises(jaxckpt.BudgetError, match="as it is compiled to run"):
        executable(1024)


def test_a_first_call_that_finds_holes_says_so_and_consumes_nothing(monkeypatch):
    card = crowded(monkeypatch, 64 * MiB, version=(0, 11, 2))
    step = jaxckpt.jit(descend, memory="60MiB", donate_argnums=0)
    args = jax.device_put((WEIGHTS, X))
    step.plan(*args)
    frees = [card.hold(MiB) for _ in range(62)]
    for i, free in enumerate(frees[:-1]):
        if i % 8:
            free()
    with pytest.raises(OutOfMemoryError, match=r"No argument was consumed.*plan\.in_shardings"):
        step(*args)
    for free in frees[:-1:8]:
        free()
    assert_descended(step(*args))


def test_a_card_that_fails_after_donation_says_that_the_state_is_gone(monkeypatch):
    StandIn(monkeypatch)
    found, x = executable(None), jnp.ones((1024, 16))

    def fail(x):
        x.delete()
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of host memory")

    monkeypatch.setattr(found, "_prove_room", lambda: None)
    monkeypatch.setattr(found, "compiled", fail)
    with pytest.raises(OutOfMemoryError, match=r"had consumed.*XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"):
        found(x)


def test_auto_leaves_cuda_its_share_of_a_pool_that_grows(monkeypatch):
    card = crowded(monkeypatch, 64 * MiB)
    plan = jaxckpt.jit(descend).plan(WEIGHTS, X)
    assert plan.budget + card.card.in_use + LOADED <= card.total


@pytest.mark.parametrize(("version", "refused"), [((0, 11, 0), True), ((0, 11, 1), False)])
@pytest.mark.parametrize(
    "policy",
    [
        jaxckpt.policies.offload("dots"),
        jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
    ],
    ids=["ours", "stock"],
)
def test_offloading_is_refused_where_it_is_miscompiled(version, refused, policy, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    trace = jax.make_jaxpr(jax.grad(jaxckpt.checkpoint(loss, policy=policy)))
    if refused:
        with pytest.raises(RuntimeError, match=r"wrong gradients.*0\.11\.1"):
            trace(WEIGHTS, X)
    else:
        assert "host" in str(trace(WEIGHTS, X)).lower()


@pytest.mark.slow
def test_a_run_whose_state_is_on_the_host_resumes(tmp_path, monkeypatch):
    sizes = ["--layers", 1, "--width", 64, "--seq-len", 8, "--batch-size", 2, "--steps", 3]
    run = [*NEW, *sizes, "--devices", 1, "--memory", "auto", "--output", tmp_path / "run"]
    monkeypatch.setenv("JAXCKPT_CACHE_DIR", str(tmp_path / "plans"))

    def process(*more):
        forget()
        with pytest.MonkeyPatch.context() as patch:
            card = crowded(patch, 1000 << 10, version=(0, 11, 2))
            status, printed = train(*run, *more)
        assert status in (0, 130) and card.ran and len(card.pinned.regions) == 1, printed
        return status, losses(0, printed)

    with monkeypatch.context() as patch:
        signal_at(patch, 2, signal.SIGINT)
        status, first = process()
    resumed, rest = process("--resume")
    assert (status, len(first), resumed, len(rest)) == (130, 2, 0, 1)
    assert runtime.platform(jax.devices()[0]) == "cpu" and rest[0] < first[0]
