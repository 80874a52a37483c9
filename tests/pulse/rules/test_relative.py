"""Relative positions, as the ports of published models spell their shifts, tables and masks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrt
from tests.pulse.checks import Model, assert_close, check_streams, drive, pulsed, weight

HEADS, WIDTH, MAX_LEN = 2, 4, 64
SPEC = "f32[2,T,4]"


def sinusoids(library, positions):
    angles = positions[:, None] * library.asarray([[0.9, 0.07]], np.float32)
    return library.stack([library.sin(angles), library.cos(angles)], -1).reshape(-1, WIDTH)


CENTRED = sinusoids(np, np.arange(MAX_LEN - 1, -MAX_LEN, -1, dtype=np.float32))[None]
BUFFER = jnp.asarray(CENTRED)


def past_and_future(length):
    angles = jnp.arange(length, dtype=jnp.float32)[:, None] * jnp.array([[0.9, 0.07]])
    past, future = (
        jnp.zeros((length, WIDTH)).at[:, 0::2].set(jnp.sin(a)).at[:, 1::2].set(jnp.cos(a))
        for a in (angles, -1 * angles)
    )
    return jnp.concatenate([jnp.flip(past, 0)[None], future[1:][None]], 1)


def compact(length):
    x = jnp.arange(-(length - 1), length).astype(jnp.float32)[:, None]
    angles = jnp.arctan(jnp.sign(x) * jnp.log1p(jnp.abs(x))) * (1 + jnp.arange(2))[None]
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], 1).at[:, -1].set(1.0)[None]


TABLES = {
    "counted down": lambda n: sinusoids(jnp, jnp.arange(n - 1, -n, -1.0))[None],
    "counted down in numpy": lambda n: sinusoids(jnp, jnp.asarray(np.arange(n - 1, -n, -1)))[None],
    "counted up and flipped": lambda n: jnp.flip(sinusoids(jnp, jnp.arange(2 * n - 1) - (n - 1)))[None],
    "past and future": past_and_future,
    "compact": compact,
    "made in numpy": lambda n: sinusoids(np, np.arange(n - 1, -n, -1, dtype=np.float32))[None],
    "dynamic slice": lambda n: lax.dynamic_slice_in_dim(BUFFER, MAX_LEN - n, 2 * n - 1, 1),
    "learned and clipped": lambda n: jnp.asarray(weight(1, 9, 4))[:, jnp.arange(1 - n, n).clip(-6, 2) + 6],
}


def middle(length):
    return BUFFER[:, MAX_LEN - length : MAX_LEN + length - 1]


def zeros_in_front(x):
    b, h, t, n = x.shape
    padded = jnp.concatenate([jnp.zeros((b, h, t, 1), x.dtype), x], -1).reshape(b, h, n + 1, t)
    return padded[:, :, 1:].reshape(x.shape)[..., : n // 2 + 1]


def padded(x):
    b, h, t, n = x.shape
    x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (1, 0))).reshape(b, h, -1, t)
    return x[:, :, 1:].reshape(b, h, t, n)[..., :t]


def time_first(x):
    b, h, t, n = x.shape
    x = jnp.concatenate([np.zeros((t, 1, b, h), np.float32), x.transpose(2, 3, 0, 1)], 1)
    return x.reshape(n + 1, t, b, h)[1:].reshape(t, n, b, h)[:, :t].transpose(2, 3, 0, 1)


def padded_flat(x):
    b, h, t, n = x.shape
    flat = jnp.concatenate([x, jnp.zeros((b, h, t, 1))], -1).reshape(b, h, -1)
    return jnp.pad(flat, ((0, 0), (0, 0), (0, t - 1))).reshape(b, h, t + 1, n)[:, :, :t, t - 1 :]


def written_into_zeros(x):
    b, h, t, n = x.shape
    x = jnp.zeros((b, h, t, n + 1)).at[..., 1:].set(x).reshape(b, h, n + 1, t)
    return lax.dynamic_slice_in_dim(x, 1, n, 2).reshape(b, h, t, n)[..., :t]


def gathered_rows(x):
    b, h, t, n = x.shape
    index = jnp.tile(jnp.arange(t - 1, -1, -1), b * h)[:, None] + jnp.arange(t)[None]
    return jnp.take_along_axis(x.reshape(-1, n), index, 1).reshape(b, h, t, t)


def as_strided(x):
    b, h, t, n = x.shape
    grid = jnp.ix_(*map(jnp.arange, (b * h, t, t)))
    index = t - 1 + sum(i * stride for i, stride in zip(grid, (t * n, n - 1, 1), strict=True))
    return x.reshape(-1)[index].reshape(b, h, t, t)


def indexed_in_numpy(x):
    t = np.arange(x.shape[2])
    return x[:, :, t[:, None], len(t) - 1 - t[:, None] + t]


def row_by_row(x):
    t = x.shape[2]
    return jax.vmap(lambda row, i: lax.dynamic_slice_in_dim(row, t - 1 - i, t, 2), (2, 0), 2)(
        x, jnp.arange(t)
    )


SHIFTS = [
    zeros_in_front,
    written_into_zeros,
    time_first,
    padded_flat,
    gathered_rows,
    as_strided,
    indexed_in_numpy,
    row_by_row,
]


def chunks(size, left=None):
    def mask(length):
        chunk = jnp.arange(length) // size
        behind = chunk[:, None] - chunk[None]
        return behind >= 0 if left is None else (behind >= 0) & (behind <= left)

    return mask


def chunks_in_a_loop(size):
    def mask(length):
        seen = np.zeros((length, length), bool)
        for i in range(length):
            seen[i, : (i // size + 1) * size] = True
        return seen

    return mask


def filled(y, mask):
    return jnp.where(mask, jax.nn.softmax(jnp.where(mask, y, jnp.finfo(y.dtype).min)), 0.0)


def added(y, mask):
    return jax.nn.softmax(y + (1.0 - mask) * -1e4)


def heads(x, seed):
    return (x @ weight(WIDTH, WIDTH, seed=seed)).reshape(len(x), -1, HEADS, 2).swapaxes(1, 2)


def attention(bias, mask, softmax=filled):
    """`bias(queries)` gives the scores for positions."""

    def model(x):
        q, k, v = (heads(x, seed) for seed in range(3))
        y = (q + weight(1, HEADS, 1, 2)) @ k.swapaxes(2, 3) + bias(q + weight(1, HEADS, 1, 2, seed=1))
        return (softmax(y / 2, mask(x.shape[1])[None, None]) @ v).swapaxes(1, 2).reshape(x.shape)

    return model


def shifted(table, shift):
    return lambda q: shift(jnp.einsum("bhqd,hpd->bhqp", q, heads(table(q.shape[2]), 3)[0]))


def check(model, size, length, capacity=None):
    x = Model(model).inputs(length)[0]
    assert_close(*drive(pulsed(model, size, capacity), x, [2]), jax.jit(model)(x))


@pytest.mark.parametrize(("table", "shift"), list(zip(TABLES, SHIFTS, strict=True)))
@pytest.mark.slow
def test_every_table_and_shift_streams(table, shift):
    capacity = 64 if shift is as_strided else None  # Its own indices overflow on a long sequence.
    check(attention(shifted(TABLES[table], shift), chunks(4, 2)), 4, 23, capacity)


def test_all_earlier_chunks_are_seen_up_to_a_capacity_that_uses_up_the_buffer():
    model = attention(shifted(middle, padded), chunks_in_a_loop(4), added)
    check_streams(Model(model, pulse=2, delay=2, capacity=MAX_LEN, lengths=(MAX_LEN,)))


def test_a_buffer_ends_the_stream_when_it_runs_out():
    model = attention(shifted(middle, padded), chunks(4, 1))
    stream, x = jaxrt.Plan(model, SPEC).pulse("T", 4).session(), weight(2, MAX_LEN, 4)
    assert stream.push(x).shape == x.shape
    with pytest.raises(jaxrt.Error, match=r"table that is sliced at test_relative\.py"):
        stream.push(x[:, :4])


def distances(q):
    t = jnp.arange(q.shape[2])
    return t[:, None] - t[None]


def by_pair(embed):
    return lambda q: jnp.einsum("bhqd,qkd->bhqk", q, embed(distances(q))[..., :2])


def square(x):
    b, h, t, _ = x.shape
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (1, 0))).reshape(b, h, t + 1, t)[:, :, 1:]


def skewed_and_masked(x):
    return square(x * jnp.flip(jnp.tri(x.shape[2]), 1)[None, None])


def gathered_and_clipped(x):
    return jnp.take_along_axis(x, jnp.clip(x.shape[2] - 1 - distances(x), 0, x.shape[2] - 1)[None, None], 3)


def past_only(length):
    return sinusoids(jnp, jnp.arange(length - 1, -1, -1.0))[None]


BIASES = {
    "flattened": by_pair(lambda d: (sinusoids(jnp, d.reshape(-1)) @ weight(4, 4)).reshape(*d.shape, 4)),
    "flattened lookup": by_pair(lambda d: BUFFER[0, d.clip(-5, 5).reshape(-1) + 5].reshape(*d.shape, 4)),
    "looked up": by_pair(lambda d: (past_and_future(len(d))[0] @ weight(4, 4))[d + len(d) - 1]),
}


@pytest.mark.parametrize("bias", BIASES)
@pytest.mark.slow
def test_embeddings_of_each_pair_stream(bias):
    check(attention(BIASES[bias], chunks(4, 2)), 4, 23)


@pytest.mark.parametrize(
    ("table", "shift", "softmax"),
    [
        (past_only, square, added),
        (past_only, gathered_and_clipped, filled),
        (lambda n: jnp.asarray(weight(1, 80, 4))[:, 80 - n :], skewed_and_masked, filled),
    ],
)
@pytest.mark.slow
def test_a_square_shift_streams_where_the_mask_hides_what_wraps(table, shift, softmax):
    model = attention(shifted(table, shift), chunks(1), softmax)
    check(model, 2, 23, capacity=40)


def test_a_square_shift_streams_under_any_mask_if_what_wraps_is_zeroed():
    check(attention(shifted(past_only, lambda x: jnp.tril(square(x))), chunks(4, 1)), 4, 23)


def test_layers_under_scan_share_one_table():
    def model(x):
        table = TABLES["past and future"](x.shape[1])
        layer = attention(shifted(lambda _: table, padded_flat), chunks(4, 1))
        return lax.scan(lambda h, scale: (h + scale * layer(h), None), x, weight(2))[0]

    check(model, 4, 22)


def test_a_shift_within_blocks_is_left_as_it_is():
    def within_blocks(x):
        blocks = x.reshape(2, -1, 4, 4)
        return (jax.nn.softmax(square(blocks @ weight(4, 4))) @ blocks).reshape(x.shape)

    across = attention(shifted(past_only, square), chunks(1, 3))
    check(lambda x: across(within_blocks(x)), 4, 24)


REFUSED = {
    "wraps into the chunk": (shifted(past_only, square), chunks(4, 1), "wrap round.*causal mask"),
    "table from its start": (
        shifted(lambda n: BUFFER[:, : 2 * n - 1], padded),
        chunks(4, 1),
        "distance alone",
    ),
    "distances as shares of the length": (
        shifted(lambda n: sinusoids(jnp, jnp.arange(n - 1, -n, -1.0) / n)[None], padded),
        chunks(4, 1),
        "distance alone",
    ),
    "numpy table of shares": (
        shifted(lambda n: sinusoids(np, np.linspace(1, -1, 2 * n - 1, dtype=np.float32))[None], padded),
        chunks(4, 1),
        "distance alone",
    ),
    "keys for distances": (lambda q: square(q @ q.swapaxes(2, 3)), chunks(1, 3), "distance alone"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_scores_that_change_with_the_length_are_refused(name):
    bias, mask, reason = REFUSED[name]
    model, x = attention(bias, mask), weight(2, 16, 4)
    longer, shorter = jax.jit(lambda x: (model(x), model(x[:, :8])))(x)
    assert np.abs(np.asarray(longer)[:, :8] - shorter).max() > 1e-4
    with pytest.raises(jaxrt.PulseError, match=rf"at test_relative\.py:\d+ .*{reason}"):
        jaxrt.Plan(model, SPEC).pulse("T", 4, capacity=64)
