"""What a step is made of, and what its state means."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxrt
from jaxrt.experimental import pulse_rule, sliding
from jaxrt.graph import evaluate
from jaxrt.pulse import POSITION, Step
from jaxrt.pulse.build.site import RULES
from tests.pulse.checks import Model, assert_close, attend, check_streams, convolve, positions, pulsed, weight


def temporal(x):
    for dilation in (1, 2, 4):
        x = x + jnp.tanh(convolve(x, 3, [(2 * dilation, 0)], dilation=dilation))
    return x


def decoder(x):
    """Two layers with one key head for four query heads, and a wide head on top."""
    i, j = positions(x)
    for seed in range(2):
        q = (x @ weight(4, 16, seed=seed)).reshape(2, -1, 4, 4)
        k, v = (jnp.repeat((x @ weight(4, 4, seed=seed + s))[:, :, None], 4, 2) for s in (2, 4))
        weights = jax.nn.softmax(jnp.where((j <= i)[None, None], jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e30))
        x = x + jnp.einsum("bhqk,bkhd->bqd", weights, v)
    return x @ weight(4, 99)


def kinds(graph):
    return [operation.kind for operation in graph.operations]


def test_a_causal_convolution_keeps_its_history_and_masks_nothing():
    stream = pulsed(temporal)
    shapes = {name: leaf.shape for name, leaf in stream.states.items()}
    assert shapes == {
        POSITION: (),
        "laps": (),
        "delay.0": (2, 2, 4),
        "delay.1": (2, 4, 4),
        "delay.2": (2, 8, 4),
    }
    on_frames = {op.kind for op in stream.steps[Step(1)].operations if op.outputs[0].ndim}
    assert on_frames == {"concatenate", "slice", "conv_general_dilated", "add", "tanh"}


def test_a_cache_is_written_in_place_and_holds_each_key_once():
    stream = pulsed(decoder, capacity=50)
    graph = stream.steps[Step(1)]
    readers, caches = graph.consumers(), [name for name in stream.states if name != POSITION]
    assert [stream.states[name].size for name in caches] == [2 * 50 * 4] * 4
    assert stream.schedule.rewinds
    for name in caches:
        (write,) = readers[graph.state[name]]
        assert (write.kind, write.outputs[0]) == ("dynamic_update_slice", graph.updates[name])
        assert [operation.kind for operation in readers[write.outputs[0]]] == ["filled"]
    assert kinds(graph).count("select_n") == 2


def test_only_the_last_frame_goes_through_the_last_layer():
    stream, x = pulsed(decoder, capacity=50), weight(2, 8, 4)
    graph = stream.steps[Step(8, last=1)]
    sizes = [operation.outputs[0].shape for operation in graph.operations if operation.kind == "exp"]
    assert sizes == [(2, 4, 8, 50), (2, 4, 1, 50)]
    assert (
        "exp"
        not in kinds(stream.steps[Step(8, last=0)])[kinds(stream.steps[Step(8, last=0)]).index("exp") + 1 :]
    )
    (got,) = jax.jit(lambda x: evaluate(graph, {}, stream.states, [x])[1])(x)
    assert_close(got, jax.jit(decoder)(x)[:, -1:])


def test_steps_run_under_vmap_with_each_lane_at_its_own_position():
    def model(x):
        return decoder(temporal(x))

    stream, x = pulsed(model, capacity=8), weight(2, 2, 4)
    step = jax.jit(jax.vmap(lambda state, x: evaluate(stream.steps[Step(1)], {}, state, [x])))
    fresh = {name: np.stack([leaf, leaf]) for name, leaf in stream.states.items()}
    moved, _ = step(fresh, np.stack([x[:, :1]] * 2))
    mixed = {name: np.stack([moved[name][0], fresh[name][1]]) for name in fresh}
    _, (got,) = step(mixed, np.stack([x[:, 1:], x[:, :1]]))
    assert_close(np.concatenate([got[1], got[0]], 1), jax.jit(model)(x))


def test_a_loop_across_a_frame_stays_a_loop():
    def across(x):
        return jax.lax.scan(
            lambda h, c: (jnp.tanh(h + c),) * 2, jnp.zeros(x.shape[:2]), x.transpose(2, 0, 1)
        )[1]

    assert kinds(pulsed(across).steps[Step(1)]).count("scan") == 1
    assert "tanh" not in kinds(pulsed(across).steps[Step(1)])


def test_the_fingerprint_follows_what_the_state_means():
    def stream(activation):
        return pulsed(lambda x: convolve(activation(x), 3, [(2, 0)]))

    plain = stream(jnp.tanh).schedule.fingerprint
    assert plain == stream(lambda x: jax.lax.stop_gradient(jnp.tanh(x))).schedule.fingerprint
    assert plain != stream(jnp.sin).schedule.fingerprint


def test_the_fingerprint_is_the_same_under_every_supported_jax():
    assert (
        pulsed(lambda x: decoder(temporal(x)), capacity=8).schedule.fingerprint
        == "c869d66b8812afdd0dbe81065146f2fb"
    )


def test_a_long_pulse_ends_anywhere_without_a_trace_for_each_remainder():
    lengths = []

    def frames(x):
        lengths.append(x.shape[1])
        return x[:, : x.shape[1] // 100 * 100].reshape(2, -1, 100, 4).sum(2)

    stream = pulsed(frames, 100)
    lengths.clear()
    assert [stream.ending(length).outputs for length in range(5000, 5101)] == [(50,)] * 100 + [(51,)]
    assert not lengths


def test_a_mask_that_is_a_weight_is_proved_again_for_other_weights():
    class Masked(nnx.Module):
        def __init__(self):
            self.mask = nnx.Variable(jnp.tri(16))

        def __call__(self, x):
            return attend(x, self.mask[None, : x.shape[1], : x.shape[1]] > 0)

    plan = jaxrt.Plan(Masked(), "f32[2,T,4]").pulse("T", 1, capacity=16)
    assert plan.delay == 0
    assert plan.with_weights({"mask": np.tri(16, k=2, dtype=np.float32)}).delay == 2


def primitive(name, fn):
    made = Primitive(name)
    made.def_abstract_eval(lambda x: x.update(shape=jax.eval_shape(fn, x).shape))
    mlir.register_lowering(made, mlir.lower_fun(fn, multiple_results=False))
    return made


def test_rules_can_be_added_from_outside(monkeypatch):
    cube, rise = primitive("cube", lambda x: x**3), primitive("rise", lambda x: x[:, 2:] - x[:, :-2])
    model = Model(lambda x: rise.bind(cube.bind(x)), delay=2)
    with pytest.raises(jaxrt.PulseError, match="`cube`.*no rule.*pulse_rule"):
        model.plan()
    for name in ("cube", "rise"):
        monkeypatch.setitem(RULES, name, None)
    pulse_rule("cube")(lambda site, x: site.per_frame(x))
    pulse_rule("rise")(
        lambda site, x: sliding(site, x, apply=lambda sides, frames: site.bind(frames), span=3)
    )
    check_streams(model)


def test_a_stream_is_exact_up_to_its_limit_with_the_state_that_it_began_with():
    def model(x):
        i, j = positions(x)
        return attend(temporal(x), ((j <= i) & (i - j < 3))[None])

    stream, x = pulsed(model), weight(2, 32, 4)
    assert 2**30 < stream.schedule.limit < 2**31
    late = {**stream.states, POSITION: np.int32(stream.schedule.limit - 32)}
    state, (got,) = jax.jit(lambda state: evaluate(stream.steps[Step(32)], {}, state, [x]))(late)
    assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, late)
    assert_close(got[:, 2:], jax.jit(model)(x)[:, 2:])
