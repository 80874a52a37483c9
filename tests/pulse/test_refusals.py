"""What needs the future is refused, with the user's line, the reason and a way out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrt
from jaxrt.pulse import Step
from jaxrt.pulse.build.site import RULES
from tests.pulse.checks import assert_close, attend, convolve, positions, pulsed, scores, weight

SPEC = "f32[2,T,4]"


def masked(rule):
    return lambda x: attend(x, rule(*positions(x))[None])


def backwards(x):
    return lax.scan(lambda h, row: (h + row,) * 2, x[:, 0], x.swapaxes(0, 1), reverse=True)[1]


def in_python(x):
    total, rows = 0, []
    for t in range(x.shape[1]):
        total = total + x[:, t]
        rows.append(total)
    return jnp.stack(rows, 1)


def noise(x, kind):
    key = jax.random.key(0, impl=kind)
    return jax.vmap(lambda t: jax.random.uniform(jax.random.fold_in(key, t), (2, 4)), 0, 1)(
        jnp.arange(x.shape[1])
    )


REFUSED = {
    "mean": (lambda x: x - x.mean(1, keepdims=True), "sum over T.*cumsum"),
    "peak": (lambda x: x / jnp.abs(x).max(), "max over T"),
    "sorted": (lambda x: jnp.sort(x, 1), "mixes frames along T"),
    "flipped": (lambda x: x[:, ::-1], "reverses T"),
    "reverse scan": (backwards, "runs backwards"),
    "reverse sum": (lambda x: lax.cumsum(x, 1, reverse=True), "runs backwards"),
    "reverse parallel scan": (lambda x: lax.associative_scan(jnp.add, x, reverse=True, axis=1), "reverses T"),
    "final carry": (
        lambda x: lax.scan(lambda h, row: (h + row, h), x[:, 0], x.swapaxes(0, 1)),
        "final carry",
    ),
    "last frame": (lambda x: x - x[:, -1:], "last frames"),
    "last frame alone": (lambda x: x[:, -1], "last frames"),
    "first frame alone": (lambda x: (x, x[:, 0]), "no T axis"),
    "roll": (lambda x: jnp.roll(x, 1, 1), "last frames"),
    "roll half hidden": (lambda x: jnp.roll(x, 2, 1).at[:, 0].set(0), "last frames"),
    "roll hidden in a channel": (lambda x: jnp.roll(x, 1, 1).at[:, 0, :2].set(0), "last frames"),
    "roll written into a channel": (lambda x: x.at[..., :2].set(jnp.roll(x[..., :2], 1, 1)), "last frames"),
    "roll added to": (lambda x: jnp.roll(x, 1, 1).at[:, 0].add(1), "last frames"),
    "roll hidden after a sum": (lambda x: jnp.roll(x, 1, 1).cumsum(1).at[:, 0].set(0), "last frames"),
    "index that wraps": (lambda x: x[:, jnp.arange(x.shape[1]) - 1], "computed from T"),
    "index from data": (
        lambda x: jnp.take_along_axis(x, jnp.abs(x).astype(int), 1, mode="clip"),
        "not provably near",
    ),
    "twice over": (lambda x: jnp.concatenate([x, x], 1), "one sequence after another"),
    "tiled": (lambda x: jnp.tile(x, (1, 2, 1)), "merged under another axis"),
    "halves": (lambda x: x.reshape(2, 2, -1, 2).sum(1), "where it puts a frame"),
    "fade": (lambda x: x * jnp.linspace(0, 1, x.shape[1])[None, :, None], "T"),
    "numpy window": (lambda x: x * np.hanning(x.shape[1])[None, :, None], "entries change with T"),
    "root of the length": (lambda x: x / np.sqrt(x.shape[1]), "computed from T"),
    "transform": (lambda x: jnp.fft.fft(x, axis=1).real, "all of T at once"),
    "noise": (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "depends on T"),
    "attention map": (lambda x: jnp.tril(scores(x)), "several axes"),
    "anti-causal": (masked(lambda i, j: j >= i), "not provably masked"),
    "leak far ahead": (masked(lambda i, j: (j <= i) | ((j - i) % 50 == 0)), "not provably masked"),
    "first row sees all": (masked(lambda i, j: (j <= i) | (i == 0)), "not provably masked"),
    "strictly earlier": (masked(lambda i, j: j < i), "first row has every key masked"),
    "softmax down the columns": (
        lambda x: jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool)[None], scores(x), -1e9), 1) @ x,
        "not provably masked",
    ),
    "capped after masking": (
        lambda x: (
            jax.nn.softmax(30 * jnp.tanh(jnp.where(jnp.tri(x.shape[1], dtype=bool)[None], scores(x), -1e9)))
            @ x
        ),
        "not provably masked",
    ),
    "zeroed, not masked": (lambda x: jax.nn.softmax(jnp.tril(scores(x))) @ x, "not provably masked"),
    "python loop": (in_python, r"from running \d+ to \d+ times.*lax.scan"),
    "update that is moved back": (
        lambda x: lax.dynamic_update_slice(x, jnp.ones((2, 2, 4)), (0, 10**6, 0)),
        "in a shorter sequence",
    ),
    "draws from the first key": (lambda x: x + noise(x, "rbg"), "from the first key"),
    "long branch": (lambda x: x * 2 if x.shape[1] > 100 else x, "must not branch on T"),
    "short branch": (lambda x: jnp.abs(x) if x.shape[1] < 6 else x, "must not branch on T"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_has_the_line_and_the_reason(name):
    fn, reason = REFUSED[name]
    with pytest.raises(jaxrt.PulseError, match=rf"at (test_refusals|checks)\.py:\d+ .*{reason}"):
        jaxrt.Plan(fn, SPEC).pulse("T", 1, capacity=128)


def two_branches(x):
    x = jnp.sin(x) if x.shape[1] % 3 else x
    return jnp.cos(x) if x.shape[1] % 3 else jnp.exp(x)


@pytest.mark.parametrize(
    ("fn", "first"),
    [
        (two_branches, rf"`sin` at test_refusals\.py:{two_branches.__code__.co_firstlineno + 1} "),
        (lambda x: jnp.tanh(x ** x.shape[1]) ** x.shape[1] + 1, "`integer_pow` at .* parameters differ"),
        (lambda x: jnp.tanh(scores(x).reshape(2, -1)), "`reshape` at .* does not grow evenly"),
    ],
)
def test_traces_that_differ_name_the_first_difference_and_no_loop(fn, first):
    with pytest.raises(jaxrt.PulseError, match=first) as caught:
        jaxrt.Plan(fn, SPEC).pulse("T", 1)
    assert "loop" not in str(caught.value)


def test_a_model_of_a_fixed_length_is_refused():
    plan = jaxrt.Plan(lambda x: lax.reshape(x, (2, 2, 12), dimensions=(2, 1, 0)), SPEC, sizes={"T": 6})
    with pytest.raises(jaxrt.PulseError, match=r"it fails at T=\d+"):
        plan.pulse("T", 1)


@pytest.mark.parametrize(
    "rule", [lambda site, x: x.nothing, lambda site, x: site.per_frame(x, compute=lambda *_: x.nothing)]
)
def test_a_rule_that_breaks_names_its_operation(monkeypatch, rule):
    monkeypatch.setitem(RULES, "sin", rule)
    with pytest.raises(jaxrt.PulseError, match=r"`sin` at test_refusals\.py.*AttributeError") as caught:
        pulsed(lambda x: jnp.sin(x) + 1).steps[Step(1)]
    assert isinstance(caught.value.__cause__, AttributeError)


def test_a_branch_far_beyond_the_reference_is_found():
    with pytest.raises(jaxrt.PulseError, match="must not branch on T"):
        jaxrt.Plan(lambda x: x * 2 if x.shape[1] > 10**6 else x, SPEC).pulse("T", 1)


@pytest.mark.parametrize(
    "fn", [masked(lambda i, j: j <= i), lambda x: x + np.sin(np.arange(x.shape[1]))[None, :, None]]
)
def test_an_unbounded_past_or_a_numpy_table_asks_for_a_capacity(fn):
    with pytest.raises(jaxrt.PulseError, match="Pass capacity="):
        jaxrt.Plan(fn, SPEC).pulse("T", 1)


def test_data_is_never_assumed_to_be_small_outside_attention_scores():
    def gated(x, level):
        return lax.cond(level > 1e5, lambda y: y.cumsum(1), lambda y: y, x)

    x, level = weight(2, 4, 4), np.float32(1e6)
    assert_close(jaxrt.Plan(gated, SPEC, level).pulse("T", 1).run(x, level), x.cumsum(1))
    loud = jaxrt.Plan(
        lambda x: attend(x, jnp.tri(x.shape[1], dtype=bool)[None] | (x[:, None, :, 0] > 1e5)), SPEC
    )
    with pytest.raises(jaxrt.PulseError, match="not provably masked"):
        loud.pulse("T", 1, capacity=16)


@pytest.mark.parametrize(
    ("fn", "works"),
    [
        (lambda x: convolve(x, 7, "VALID", stride=7), 7),
        (lambda x: x[:, ::2][:, ::3], 6),
        (lambda x: x.reshape(2, -1, 20), 5),
    ],
)
def test_a_wrong_pulse_names_one_that_works(fn, works):
    with pytest.raises(jaxrt.PulseError, match=f"A pulse of {works} works"):
        jaxrt.Plan(fn, SPEC, sizes={"T": 210}).pulse("T", 4)


@pytest.mark.parametrize(
    ("fn", "size", "length", "advice"),
    [
        (lambda x: convolve(x, 3, "SAME", stride=2), 2, 31, "Pad it to a multiple of 2"),
        (lambda x: x.reshape(2, -1, 8), 2, 31, "Pad it to a multiple of 2"),
        (lambda x: jnp.pad(x, ((0, 0), (4, 4), (0, 0)), mode="reflect"), 1, 3, "Push more frames"),
        (lambda x: -x if x.shape[1] == 1 else x, 1, 1, "Push more frames"),
    ],
)
def test_an_end_that_would_not_be_exact_is_an_error_and_the_stream_goes_on(fn, size, length, advice):
    stream, x = jaxrt.Plan(fn, SPEC).pulse("T", size).session(), weight(2, 32, 4)
    pieces = [stream.push(x[:, :length])]
    with pytest.raises(jaxrt.InputError, match=f"cannot end at T={length}.*{advice}"):
        stream.flush()
    assert_close(np.concatenate([*pieces, stream.push(x[:, length:]), stream.flush()], 1), fn(x))


def test_a_table_ends_the_stream_when_it_runs_out():
    table = jnp.asarray(weight(1, 20, 4))
    stream = jaxrt.Plan(lambda x: x + table[:, : x.shape[1]], SPEC).pulse("T", 1).session()
    assert_close(stream.push(np.zeros((2, 20, 4), np.float32))[:1], table)
    with pytest.raises(jaxrt.Error, match=r"table that is sliced at test_refusals\.py"):
        stream.push(np.zeros((2, 1, 4), np.float32))
    with pytest.raises(jaxrt.PulseError, match="smaller capacity"):
        jaxrt.Plan(lambda x: x + table[:, : x.shape[1]], SPEC).pulse("T", 1, capacity=40)


def padded_attention(x, real):
    i, j = positions(x)
    return jax.nn.softmax(scores(x) + (1 - real[:, None]) * -1e9 + jnp.where(j <= i, 0.0, -1e9)[None]) @ x


@pytest.mark.parametrize(("first", "message"), [(0, "every key masked"), (2, "between 0 and 1")])
def test_a_padding_mask_that_breaks_the_proof_is_an_error_while_running(first, message):
    stream = jaxrt.Plan(padded_attention, SPEC, "f32[2,T]").pulse("T", 1, capacity=16).session()
    x, real = weight(2, 4, 4), np.float32([[1, 0, 1, 0], [1, 1, 0, 1]])
    with pytest.raises(jaxrt.Error, match=message):
        stream.push(x, np.where(np.arange(4) == 0, first, real))
    assert_close(stream.push(x, real), padded_attention(x, real))


@pytest.mark.parametrize(
    ("fn", "blame"),
    [
        (lambda x: jnp.tanh(jnp.sin(x)) if x.shape[1] < 20 else jnp.sin(x), "`tanh`.*at some sizes only"),
        (lambda x: jnp.sin(jnp.cos(x)) if x.shape[1] < 20 else jnp.cos(jnp.sin(x)), "takes its place"),
        (lambda x: jnp.sin(jnp.cos(x)) if x.shape[1] % 2 else jnp.cos(jnp.sin(x)), "changes its place"),
    ],
)
def test_an_operation_that_every_length_has_is_not_said_to_be_missing(fn, blame):
    with pytest.raises(jaxrt.PulseError, match=blame):
        jaxrt.Plan(fn, SPEC).pulse("T", 1)
