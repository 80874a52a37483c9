import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrt import kernels
from jaxrt.optimize import UnfitWeightsError
from jaxrt.optimize.select.products import native_products
from jaxrt.optimize.storage import forms
from tests.optimize.passes import Rewritten, needs_kernels, normal

pytestmark = needs_kernels

WEIGHTS = dict(zip("abcd", normal(0, (180, 200), (180, 200), (200,), (200, 180), scale=0.1), strict=True))
X, Y = normal(1, (2, 3, 180), (2, 3, 200))


def rewritten(fn, *inputs, weights=WEIGHTS, **options):
    return Rewritten([native_products], fn, weights, *inputs, **options)


def work_left(result):
    return set(result.kinds) - {"native_product", "reshape", "broadcast_in_dim"}


@pytest.mark.parametrize(
    "activation",
    [
        jax.nn.relu,
        jax.nn.silu,
        jax.nn.gelu,
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: x * 0.5 * (1 + jax.lax.erf(x / jnp.sqrt(2.0))),
        lambda x: x / (1 + jnp.exp(-1.702 * x)),
        lambda x: jnp.square(jnp.clip(x, 0.0, 6.0)),
    ],
)
def test_a_bias_any_activation_and_a_residual_join_the_product(activation):
    result = rewritten(lambda w, x, y: y + activation(x @ w["a"] + w["c"]), X, Y).check()
    assert result.kinds["native_product"] == 1
    assert not work_left(result)


def test_both_halves_of_a_gate_make_one_result():
    result = rewritten(lambda w, x: jax.nn.silu(x @ w["a"]) * (x @ w["b"] + w["c"]), X).check()
    (call,) = (op for op in result.graph.operations if op.kind == "native_product")
    assert [epilogue.matrices for epilogue in call.params["epilogues"]] == [2]
    assert not work_left(result)


def test_products_of_one_input_share_a_call():
    result = rewritten(lambda w, x: (x @ w["a"], jnp.tanh(x @ w["b"]), x @ w["d"].T), X).check()
    assert result.kinds["native_product"] == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: ((h := x @ w["a"]), jnp.tanh(h)),
        lambda w, x: (h := x @ w["a"]) - h.mean(-1, keepdims=True),
        lambda w, x: (h := x @ w["a"]) * jnp.cumsum(h, 1),
        lambda w, x: x @ w["a"] + jnp.flip(x @ w["b"], 0),
        lambda w, x: ((g := x @ w["b"]) * jnp.tanh(x @ w["a"]), g),
        lambda w, x: x @ w["a"] + x @ w["b"] + x @ w["d"].T,
        lambda w, x: (x @ w["a"]) * x[..., :1] + w["a"][:3],
        lambda w, x: (x @ w["a"]) * w["c"][0] + jnp.broadcast_to(w["c"], (2, 3, 200)),
        lambda w, x: jnp.einsum("oi,bti->obt", w["d"], x) + w["c"][:, None, None],
        lambda w, x: jnp.tanh(w["d"] @ x[0, 0] + w["c"]),
        lambda w, x: jnp.einsum("bit,io->bto", x.swapaxes(1, 2), w["a"]),
        lambda w, x: jnp.einsum("bti,ihd->bthd", x, w["a"].reshape(180, 4, 50)) + w["c"][:50],
        lambda w, x: jnp.einsum("bthd,dho->bto", x.reshape(2, 3, 4, 45), w["a"].reshape(45, 4, 200)),
        lambda w, x: x @ (w["a"] * w["b"]),
    ],
)
def test_any_layout_and_any_use_of_the_result_stay_right(fn):
    with jax.numpy_rank_promotion("allow"):
        assert not rewritten(fn, X).check().kinds["dot_general"]


def test_a_long_chain_is_cut_where_the_kernel_has_no_more_room():
    def fn(w, x):
        h = x @ w["a"]
        for i in range(15):
            h = jnp.tanh(h) + i / 7
        return h

    assert 0 < rewritten(fn, X).check().kinds["tanh"] < 15


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_lanes_become_rows(axes, shape):
    x, y = normal(2, (4, *shape, 180), (4, *shape, 200))
    result = rewritten(lambda w, x, y: (x @ w["a"] + w["c"]) * y, x[0], y[0], lanes=4)
    result.check_lanes(*(a if axis == 0 else a[0] for a, axis in zip((x, y), axes, strict=True)), axes=axes)


def test_a_model_that_computes_in_bfloat16_keeps_its_dtype():
    weights = {"a": WEIGHTS["a"].astype(jnp.bfloat16)}
    result = rewritten(lambda w, x: x @ w["a"], X.astype(jnp.bfloat16), weights=weights)
    assert result.check(tolerance=2**-7).kinds["native_product"] == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_float32_weights_that_fit_16_bits_are_stored_so_and_restored_exactly(dtype):
    weights = {"a": WEIGHTS["a"].astype(dtype).astype(np.float32)}
    result = rewritten(lambda w, x: x @ w["a"], X, weights=weights).check()
    ((name, packed),) = result.derived().items()
    assert packed.dtype == dtype
    np.testing.assert_array_equal(result.recipes[name].restore(packed), weights["a"], strict=True)
    with pytest.raises(UnfitWeightsError, match="no longer fits"):
        result.derived(WEIGHTS)


def test_one_value_that_needs_32_bits_keeps_the_matrix_wide():
    weights = {"a": WEIGHTS["a"].astype(jnp.bfloat16).astype(np.float32)}
    weights["a"][0, 1] = 1 / 3
    (packed,) = rewritten(lambda w, x: x @ w["a"], X, weights=weights).derived().values()
    assert packed.dtype == np.float32


@pytest.mark.parametrize("mode", ["fill", "clip"])
@pytest.mark.parametrize("uncached", [0, forms.UNCACHED])
def test_a_tied_embedding_reads_the_packed_head(monkeypatch, uncached, mode):
    monkeypatch.setattr(forms, "UNCACHED", uncached)

    def fn(w, ids):
        return jnp.take(w["d"].astype(jnp.float32), ids, axis=0, mode=mode) @ w["d"].T

    weights = {"d": WEIGHTS["d"].astype(jnp.bfloat16)}
    result = rewritten(fn, np.int32([[0, 199, -1], [33, 200, -500]]), weights=weights).check()
    assert "d" not in result.graph.weights


def test_small_computed_and_non_native_products_stay_with_xla():
    assert rewritten(lambda w, x: x @ w["a"][:, :20], X).kinds["dot_general"] == 1
    assert rewritten(lambda w, x, a: x @ a, X, WEIGHTS["a"]).kinds["dot_general"] == 1
    assert rewritten(lambda w, x: x @ w["a"], X, native=False).kinds["dot_general"] == 1


@pytest.fixture
def streamed(monkeypatch):
    """Makes every model count as one whose weights outgrow the caches."""
    monkeypatch.setattr(forms, "UNCACHED", 0)
    monkeypatch.setattr(forms.compact, "pays", lambda: True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("name", ["a", "d"])
def test_streamed_bfloat16_values_are_compact_and_restored_exactly(streamed, name, dtype):
    weights = {name: WEIGHTS[name].astype(jnp.bfloat16).astype(dtype)}
    result = rewritten(lambda w, x: x @ (w["a"] if name == "a" else w["d"].T), X, weights=weights).check()
    ((derived, words),) = result.derived().items()
    assert words.dtype == np.uint32
    np.testing.assert_array_equal(result.recipes[derived].restore(words), weights[name], strict=True)


def test_a_closed_program_is_the_same_on_every_instruction_set(monkeypatch):
    monkeypatch.setattr(forms, "UNCACHED", 0)
    wanted = X.astype(jnp.bfloat16).astype(float) @ WEIGHTS["a"].astype(jnp.bfloat16).astype(float)
    stored = set()
    for instructions in kernels.instruction_sets():
        monkeypatch.setenv("JAXRT_KERNELS", instructions)
        result = rewritten(lambda w, x: x @ w["a"], X, compute_dtype="bfloat16", closed=True)
        np.testing.assert_allclose(result()[0], wanted, atol=2e-5)
        stored |= {(name, words.dtype.name, words.tobytes()) for name, words in result.derived().items()}
    assert [dtype for _, dtype, _ in stored] == ["uint32"]


def test_a_pruned_matrix_stays_in_panels(streamed):
    dense = {"a": WEIGHTS["a"].astype(jnp.bfloat16)}
    pruned = {"a": dense["a"] * (WEIGHTS["a"] > 0)}
    (packed,) = rewritten(lambda w, x: x @ w["a"], X, weights=pruned).check().derived().values()
    assert packed.dtype == jnp.bfloat16
    with pytest.raises(UnfitWeightsError, match="too many tiny values"):
        rewritten(lambda w, x: x @ w["a"], X, weights=dense).derived(pruned)


@pytest.mark.parametrize("mode", ["weight_dtype", "compute_dtype"])
def test_a_rounded_matrix_gives_the_same_when_compact(request, mode):
    plain = rewritten(lambda w, x: x @ w["a"], X, **{mode: "bfloat16"})
    request.getfixturevalue("streamed")
    small = rewritten(lambda w, x: x @ w["a"], X, **{mode: "bfloat16"})
    assert [words.dtype for words in small.derived().values()] == [np.uint32]
    np.testing.assert_array_equal(small(), plain())
