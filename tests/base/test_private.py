"""Each private detail of JAX, Flax and Equinox that `_base/private` reads is still there."""

import re
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen as nn
from jax import lax
from jax import numpy as jnp
from jax.experimental import io_callback, pallas
from jax.extend.core import primitives

import jaxckpt
from jaxckpt._base.jaxprs import all_equations
from jaxckpt._base.private import classes, equations, messages, rules, stacks, traces

X = np.ones(4, np.float32)


def eqns_of(function, *args):
    return list(all_equations(jax.make_jaxpr(function)(*(args or [X])).eqns))


def first(primitive, function, *args):
    return next(eqn for eqn in eqns_of(function, *args) if eqn.primitive.name == primitive)


def error_of(function, *args):
    try:
        jax.block_until_ready(function(*args))
    except Exception as error:
        return error
    pytest.fail("It raised nothing.")


def test_no_other_file_reads_such_a_detail():
    package = Path(jaxckpt.__file__).parent
    signs = re.compile(
        r'type\([^)]*\)+\.__name__(\.startswith| ==| !=| in | not in )|get\("_prim"\)'
        r'|rematted_computation|" (not )?in (str\(error\)|type\()|name_stack\.stack|\._trace\b'
    )
    # The commands read the errors of other libraries, such as `csv`.
    files = (path for path in package.rglob("*.py") if path.parent.name not in ("private", "_cli"))
    assert [path.name for path in files if signs.search(path.read_text())] == []


def read_and_write(ref):
    ref[...] = ref[...] + 1


def test_effects_are_told_apart():
    def kinds(effects):
        tests = "writes_ref", "uses_ref", "only_names_axis", "is_ordered", "is_debugging"
        return {name for name in tests if any(map(getattr(classes, name), effects))}

    def of(function, *args, **options):
        return kinds(jax.make_jaxpr(function, **options)(*args).effects)

    ref = jax.new_ref(jnp.zeros(4))
    assert of(lambda ref: ref[...], ref) == {"uses_ref"}
    assert of(read_and_write, ref) == {"uses_ref", "writes_ref"}
    assert of(lambda ref: jax.ref.addupdate(ref, ..., X), ref) == {"uses_ref", "writes_ref"}
    assert all(map(classes.uses_ref, jax.make_jaxpr(lambda x: jax.new_ref(x)[...])(X).effects))
    assert of(lambda x: lax.psum(x, "i"), X, axis_env=[("i", 2)]) == {"only_names_axis"}
    assert of(lambda x: jax.debug.print("{}", x), X) == {"is_debugging"}
    assert of(lambda x: io_callback(print, None, x, ordered=True), X) == {"is_ordered"}
    assert of(lambda x: io_callback(print, None, x), X) == set()


def test_an_open_sharding_is_told_from_a_given_one():
    given = jax.sharding.make_single_device_sharding(jax.devices()[0])
    for sharding, is_open in ({}, True), ({"in_shardings": given}, False):
        (found,) = first("jit", jax.jit(lax.sin, **sharding)).params["in_shardings"]
        assert classes.is_unspecified(found) == is_open


def test_scoped_settings_are_found():
    assert classes.is_scoped_setting(jax.enable_x64)
    assert classes.is_scoped_setting(jax.make_user_context(0))
    assert not classes.is_scoped_setting(jax.jit)


def test_the_extents_of_a_pallas_block_are_read():
    def copy(given, result):
        result[...] = given[...]

    x, spec = jnp.ones((2, 4)), pallas.BlockSpec((None, 4), lambda i: (i, 0))
    call = pallas.pallas_call(copy, x, grid=(2,), in_specs=[spec], out_specs=spec, interpret=True)
    block = first("pallas_call", call, x).params["grid_mapping"].block_mappings[0]
    assert list(map(classes.block_extent, block.block_shape)) == [1, 4]


def test_equinoxs_wrappers_are_told_from_its_layers():
    assert classes.is_equinox_wrapper(eqx.filter_vmap(abs))
    assert not classes.is_equinox_wrapper(eqx.nn.Identity())


def test_linen_reaches_its_parents_by_these_attributes():
    bound = nn.Dense(1).bind({})
    assert set(classes.MODULE_PARENTS) <= set(vars(bound))
    assert set(classes.SCOPE_PARENTS) <= set(vars(bound.scope))


def test_a_name_stack_gives_scopes_derivatives_and_recomputation():
    @jax.checkpoint
    def loss(x):
        with jax.named_scope("block"), jax.named_scope("eqx.nn.Linear"):
            return lax.sin(x).sum()

    again = first("cos", jax.grad(loss)).source_info
    assert set(stacks.scopes(again)) == {"block"}
    assert stacks.is_recomputed(again) and stacks.is_recomputed(again, outermost=True)
    plain = jax.grad(lambda x: lax.sin(x).sum())
    assert not stacks.is_recomputed(first("cos", plain).source_info)
    assert stacks.derivatives(first("cos", plain).source_info) == ["jvp"]
    assert stacks.derivatives(first("mul", plain).source_info) == ["transpose", "jvp"]


def test_a_traceback_gives_a_barriers_caller_and_a_foreign_calls_vmaps():
    barrier = first("optimization_barrier", lambda x: lax.optimization_barrier(x))
    assert stacks.barrier_callers(barrier.source_info) == [__file__]

    def call(x):
        return jax.ffi.ffi_call("kernel", x, vmap_method="broadcast_all")(x)

    for count, function in enumerate([call, jax.vmap(call), jax.vmap(jax.vmap(call))]):
        eqn = first("ffi_call", function, jnp.ones((2, 2, 2)))
        assert stacks.foreign_call_vmaps(eqn.source_info) == count


def test_checkpoints_names_and_scans_are_read():
    found = eqns_of(jax.checkpoint(lambda x: jaxckpt.name(lax.sin(x), "tag")))
    assert [equations.is_checkpoint(eqn) for eqn in found[:2]] == [True, False]
    assert set(map(equations.name_given_by, found)) == {None, "tag"}
    scan = first("scan", lambda w: lax.scan(lambda c, x: ((c[1] * w, c[0] + x), x), (w, w), w))
    assert equations.scan_arity(scan) == (1, 2)


def test_a_jaxpr_lets_go_of_its_consts():
    const = jnp.arange(4.0)
    bare = equations.without_consts(jax.make_jaxpr(lambda x: x * const)(X).jaxpr)
    assert len(bare.constvars) == 1
    assert not any(isinstance(x, jax.Array) for x in getattr(bare, "consts", ()))


def test_a_jaxpr_takes_other_outputs():
    jaxpr = jax.make_jaxpr(lambda x: (x, lax.sin(x)))(X).jaxpr
    fewer = equations.with_outputs(jaxpr, jaxpr.outvars[1:])
    assert len(fewer.debug_info.result_paths) == len(fewer.outvars) == 1


def test_the_callback_of_equinoxs_assertion_is_found():
    assert any(map(equations.equinox_raiser, eqns_of(lambda x: eqx.error_if(x, x[0] < 0, "no"))))
    assert not any(map(equations.equinox_raiser, eqns_of(lambda x: jax.pure_callback(abs, x, x))))


def with_rule(*, symbolic_zeros):
    function = jax.custom_vjp(lambda x: lax.sin(x))
    function.defvjp(
        lambda x: (lax.sin(x.value if symbolic_zeros else x), None),
        lambda _, cotangent: (cotangent,),
        symbolic_zeros=symbolic_zeros,
    )
    return function


@pytest.mark.skipif(equations.uses_remat3(), reason="its rules are objects")
def test_a_users_rule_is_told_from_jaxs_own():
    for function in jax.nn.relu, lambda x: jnp.logaddexp(x, x):
        assert not rules.has_own_rule(first("custom_jvp_call", function))
    usual, told = (first("custom_vjp_call", with_rule(symbolic_zeros=z)) for z in (False, True))
    assert rules.has_own_rule(usual)
    assert rules.sees_perturbations(told) and not rules.sees_perturbations(usual)
    assert __file__ in rules.with_rules_as_sources(usual, dict(usual.params))["fwd_jaxpr_thunk"]

    seen = []
    checked = rules.with_checked_forward_rule(told, lambda rule, _: seen.extend(rule.eqns))
    params = checked.primitive.get_bind_params(checked.params)
    jax.eval_shape(lambda x: jax.vjp(lambda x: checked.primitive.bind(x, **params), x)[0], X)
    assert [eqn.primitive.name for eqn in seen] == ["sin"]


def test_eager_evaluation_is_told_from_tracing():
    seen = []

    def note(x):
        seen.append((traces.is_eager(), traces.trace_of(x) is not None))
        return x

    for function in note, jax.vmap(note), jax.make_jaxpr(note), jax.make_jaxpr(jax.vmap(note)):
        function(X)
    assert seen == [(True, False), (True, True), (False, True), (False, True)]


def test_a_trace_can_copy_its_numpy_operands():
    def function(x):
        traces.copy_numpy_operands()
        operand = np.ones(4, np.float32)
        x = lax.add(x, operand)
        operand[:] = 5
        return x

    np.testing.assert_array_equal(jax.jit(function)(X), 2)


def test_the_cotangent_of_a_loss_is_known_to_be_one():
    seen, function = [], jax.custom_vjp(lambda x: x)
    function.defvjp(
        lambda x: (x, None), lambda _, ct: (seen.append(traces.is_known_one(ct)) or ct,)
    )
    jax.make_jaxpr(jax.grad(function))(1.0)
    jax.make_jaxpr(jax.grad(lambda x: 2 * function(x)))(1.0)
    assert seen == [True, False]


def test_a_trace_takes_other_trees():
    traced = jax.jit(lambda x: [x]).trace(X)
    arguments, result = jax.tree.structure((({"x": 0},), {})), jax.tree.structure({"y": 0})
    traces.set_trees(traced, arguments=arguments, result=result)
    assert list(traced.lower().compile()({"x": X})) == ["y"]


def test_lowering_rules_and_runtimes_are_found():
    assert callable(traces.lowering_of(primitives.remat_p))
    # Without the attribute, a card that is only described would pass for one that can run.
    assert isinstance(jax.devices()[0].client.runtime_type, str)
    assert not traces.compile_only(jax.devices()[0])


def untraced(x):
    with jax.no_tracing(True):
        return jax.jit(lambda x: x)(x)


ERRORS = {
    messages.is_from_no_tracing: untraced,
    messages.is_about_forward_mode: lambda x: jax.jvp(with_rule(symbolic_zeros=False), (x,), (x,)),
    messages.is_about_while_loop: jax.grad(lambda x: lax.while_loop(jnp.isnan, lax.sin, x[0])),
    messages.is_about_traced_shape: jax.jit(lambda x: x[: x[0].astype(int)]),
    messages.is_about_unknown_option: lambda x: jax.jit(abs).lower(x).compile({"no_option": 1}),
    messages.equinox_message: jax.jit(lambda x: eqx.error_if(x, x[0] > 0, "too large")),
}


@pytest.mark.parametrize("test", ERRORS, ids=lambda test: test.__name__)
def test_an_error_is_told_by_its_text(test):
    assert test(error_of(ERRORS[test], X))
    assert not test(ValueError("another"))


def test_a_lazy_iterator_over_keys_is_told_by_its_traceback():
    keys = iter(jax.random.split(jax.random.key(0)))
    assert not messages.is_from_lazy_keys(AssertionError())
    with pytest.raises(TypeError, match="iter") as raised:
        jaxckpt.checkpoint(lambda: next(keys))()
    assert messages.is_from_lazy_keys(raised.value.__cause__)
