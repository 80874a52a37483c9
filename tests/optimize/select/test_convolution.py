import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxrt.native
from jaxrt import Plan, kernels
from jaxrt.kernels.product import has_bfloat16_products
from jaxrt.optimize.select.convolution import native_convolutions
from tests.models import tiny
from tests.optimize import passes
from tests.optimize.select.convolving import conv, kinds_after, needs_kernels, norm, norm_weights, normal

pytestmark = needs_kernels

NATIVE, XLA = "native_window", "conv_general_dilated"
IMAGE, KERNEL = normal(1, 20, 20, 20), normal(3, 3, 20, 20) / 15


def rewritten(fn, *inputs, **options):
    return kinds_after(native_convolutions, fn, *inputs, **options)


def test_a_residual_block_is_two_calls():
    def block(x, v, w, b, **statistics):
        y = jax.nn.relu(norm(conv(x, v) + b, **statistics))
        return jax.nn.relu6(x + norm(conv(y, w), **statistics))

    assert rewritten(block, IMAGE, v=KERNEL, w=-KERNEL, b=normal(20), **norm_weights(20)) == [NATIVE] * 2


def test_one_of_two_convolutions_does_their_sum():
    def model(x, v, w):
        return jnp.clip(conv(x, v, 2) + conv(x, w, 2), -1, 2)

    assert rewritten(model, IMAGE, v=KERNEL, w=normal(5, 5, 20, 20) / 20) == [NATIVE] * 2


@pytest.mark.parametrize(
    ("after", "left"),
    [
        (lambda y, b, x: y + x[0, 0, 0], ["slice", "squeeze"]),
        (lambda y, b, x: y + b[:, None], ["add"]),
        (lambda y, b, x: jax.nn.relu(y) + b, ["add"]),
        (lambda y, b, x: y + x + x, ["add"]),
        (lambda y, b, x: y + y, ["add"]),
        (lambda y, b, x: (jax.nn.relu(y), y), ["max"]),
        (lambda y, b, x: jnp.maximum(y, b[0]), ["slice", "squeeze", "max"]),
        (lambda y, b, x: jnp.maximum(y, np.nan), ["max"]),
        (lambda y, b, x: jnp.maximum(jnp.minimum(y, 1), 2), ["max"]),
        (lambda y, b, x: jnp.minimum(jnp.maximum(y, 2), 1), ["min"]),
    ],
    ids=[
        "a bias from the input",
        "along a row",
        "after the clamp",
        "two residuals",
        "doubled",
        "read again",
        "a weight as bound",
        "NaN as bound",
        "floor above ceiling",
        "ceiling below floor",
    ],
)
def test_only_what_the_kernel_can_do_joins_it(after, left):
    kinds = rewritten(lambda x, w, b: after(conv(x, w), b, x), IMAGE, w=KERNEL, b=normal(20))
    assert sorted(kinds) == sorted([NATIVE, *left])


@pytest.mark.parametrize("layouts", [("NCHW", "OIHW", "NCHW"), ("WCNH", "IWOH", "HNCW")])
def test_any_layout_is_taken(layouts):
    sizes = [{"N": 2, "C": 12, "H": 17, "W": 20}, {"O": 18, "I": 6, "H": 3, "W": 2}]
    x, w = (normal(*map(size.get, layout)) for size, layout in zip(sizes, layouts, strict=False))

    def model(x, w, b):
        y = lax.conv_general_dilated(x, w, (2, 1), ((1, 0), (2, 3)), (1, 2), (3, 1), layouts, 2)
        ramp = jnp.arange(y.size, dtype=y.dtype).reshape(y.shape) / y.size
        return y + lax.broadcast_in_dim(b, y.shape, [layouts[2].index("C")]) + ramp

    assert rewritten(model, x, w=w, b=normal(18)) == ["iota", "div", NATIVE]


def test_a_gradient_goes_to_the_kernel_for_the_input_and_to_xla_for_the_weights():
    gradients = jax.grad(lambda x, w: jnp.sin(conv(x, w)).sum(), (0, 1))
    assert [kind for kind in rewritten(gradients, IMAGE, KERNEL) if kind in (NATIVE, XLA)] == [
        NATIVE,
        XLA,
        NATIVE,
    ]


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        (normal(1, 3, 64), normal(3, 64, 64), {}),
        (IMAGE.astype(jnp.bfloat16), KERNEL.astype(jnp.bfloat16), {}),
        (IMAGE, KERNEL, {"spread": 2}),
        (normal(1, 30, 30, 64), normal(3, 3, 64, 3), {}),
    ],
    ids=["one frame", "bfloat16", "transposed", "few outputs"],
)
def test_what_xla_runs_as_well_stays(x, w, options):
    assert rewritten(lambda x, w: conv(x, w, **options).astype(np.float32), x, w=w) == [XLA]


def test_lanes_count_towards_the_size():
    pool = {"lanes": 64}
    assert rewritten(lambda x, w: conv(x, w), normal(1, 3, 64), w=normal(3, 64, 64) / 15, target=pool) == [
        NATIVE
    ]


def test_no_kernel_is_used_where_the_target_or_the_switch_forbids_it(monkeypatch):
    assert rewritten(lambda x, w: conv(x, w), IMAGE, w=KERNEL, target={"native": False}) == [XLA]
    monkeypatch.setenv("JAXRT_KERNELS", "off")
    assert rewritten(lambda x, w: conv(x, w), IMAGE, w=KERNEL) == [XLA]


@pytest.mark.parametrize("bottleneck", [False, True])
def test_a_plan_equals_the_resnet_and_follows_new_weights(fired, bottleneck):
    first, second = (tiny.resnet(seed, width=32, bottleneck=bottleneck) for seed in (0, 1))
    x, plan, call = normal(2, 67, 59, 3), Plan(first, "f32[B,H,W,3]"), nnx.jit(lambda model, x: model(x))
    assert_allclose(plan.run(x), call(first, x), atol=2e-5)
    assert_allclose(plan.with_weights(second).run(x), call(second, x), atol=2e-5)
    assert "native_convolutions" in fired


def stored_dtypes(fn, *inputs, **options):
    result = passes.applied([native_convolutions], fn, *inputs, **options).check(tolerance=0.03)
    return [weight.dtype for weight in result.derived().values()]


@pytest.mark.parametrize("instructions", kernels.instruction_sets())
@pytest.mark.parametrize("closed", [False, True], ids=["live", "bundle"])
def test_compute_dtype_rounds_a_kernel_where_that_may_pay(monkeypatch, instructions, closed):
    monkeypatch.setenv("JAXRT_KERNELS", instructions)
    target = {"compute_dtype": "bfloat16", "closed": closed}
    dtypes = stored_dtypes(lambda x, w: conv(x, w), IMAGE, w=KERNEL, target=target)
    assert dtypes == [jnp.bfloat16 if closed or has_bfloat16_products() else np.float32]


@pytest.mark.parametrize(
    ("mode", "groups"), [("weight_dtype", 1), ("compute_dtype", 20)], ids=["weight_dtype", "depthwise"]
)
def test_other_kernels_are_not_rounded(mode, groups):
    kernel, target = KERNEL[:, :, : 20 // groups], {mode: "bfloat16", "closed": True}
    assert stored_dtypes(lambda x, w: conv(x, w, 1, groups), IMAGE, w=kernel, target=target) == [np.float32]


def test_a_bfloat16_resnet_is_near_the_model_live_and_from_one_bundle_on_each_instruction_set(
    monkeypatch, tmp_path
):
    model, x = tiny.resnet(width=32, bottleneck=True), normal(2, 67, 59, 3)
    plan = Plan(model, "f32[2,67,59,3]", compute_dtype="bfloat16")
    plan.bundle(tmp_path / "resnet.jaxrt")
    results, wanted = [plan.run(x)], nnx.jit(lambda model, x: model(x))(model, x)
    for instructions in kernels.instruction_sets():
        monkeypatch.setenv("JAXRT_KERNELS", instructions)
        bundle = jaxrt.native.load(tmp_path / "resnet.jaxrt")
        assert bundle.instructions == instructions
        results.append(bundle.session(threads=2).run(x))
    for y in results:
        assert np.linalg.norm(y - wanted) < 0.01 * np.linalg.norm(wanted)
    assert_array_equal(plan.weights["stem.conv.kernel"], model.stem.conv.kernel[...], strict=True)


def test_a_pool_equals_the_resnet(fired):
    model, images = tiny.resnet(width=32), normal(2, 1, 64, 64, 3)
    pool = Plan(model, "f32[1,64,64,3]").pool(3)
    inputs = {pool.open(): x for x in images}
    outputs = pool.run(inputs)
    expected = nnx.jit(lambda model, x: model(x))(model, images[:, 0])
    assert_allclose(np.concatenate([outputs[lane] for lane in inputs]), expected, atol=2e-5)
    assert "native_convolutions" in fired


def test_a_plan_holds_a_packed_kernel_once(fired):
    model = tiny.resnet(width=32)
    plan, kernel = Plan(model, "f32[1,64,64,3]"), np.array(model.stem.conv.kernel[...])
    plan.run(normal(1, 64, 64, 3))
    original = weakref.ref(plan.weights["stem.conv.kernel"])
    del model
    gc.collect()
    assert "native_convolutions" in fired
    assert original() is None
    assert_array_equal(plan.weights["stem.conv.kernel"], kernel, strict=True)
