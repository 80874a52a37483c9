import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.optimize.closing.checks import calls, check

WILD = np.array([3, -1, 0, 3, 99_999, -99_999, 2**31 - 1, 1, 3], np.int32)


def largest_made(graph):
    """The most elements that a call writes, if it does not write in place."""
    fresh = (op for op in graph.operations if op.kind == "ffi_call" and not op.params["input_output_aliases"])
    return max((x.size for op in fresh for x in op.outputs), default=0)


@pytest.mark.parametrize("rows", [6, 600])
@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_scatters_keep_their_order_and_their_bounds(rng, rows, mode):
    x, new = (rng.integers(1, 4, shape).astype(np.float32) for shape in ((rows, 9), (9, 9)))

    def work(x, at, new):
        kinds = ("set", "add", "subtract", "multiply", "min", "max")
        whole = [getattr(x.at[at], kind)(new, mode=mode) for kind in kinds]
        batched = jax.vmap(lambda row, i, y: row.at[i].add(y, mode=mode), (1, 0, 0))(x, at, new[0])
        numbers = lax.ScatterDimensionNumbers((1,), (0,), (1,))
        sticking_out = lax.scatter(x, at[:, None] * 2 + 1, new[:, :3], numbers, mode=mode)
        narrow = (x > 2).at[at, at].max(True, mode=mode), x.astype(np.int8).at[at].add(100, mode=mode) // 2
        return (
            whole,
            batched,
            sticking_out,
            narrow,
            x.at[at[0], 2:5].add(1),
            x.at[:, at.astype(np.uint32)].set(7),
        )

    check(work, x, WILD, new)


@pytest.mark.parametrize("count", [9, 2000])
def test_gathers_fill_and_clamp(rng, count):
    x, at = rng.normal(size=(5, 7, 3)).astype(np.float32), np.resize(WILD, count)

    def work(x, at):
        along = jnp.take_along_axis(x, jnp.broadcast_to(at[None, :, None], (5, count, 3)), 1)
        windows = jax.vmap(lambda i: lax.dynamic_slice(x, (i, i, 1), (2, 3, 2)))(at)
        return (
            along,
            windows,
            jnp.take(x, at, 1),
            x[at, :, at],
            x[at.astype(np.uint32)],
            x[at.astype(np.int8)],
        )

    check(work, x, at)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int8, bool])
def test_a_narrow_table_is_never_widened(rng, dtype):
    table, scale = (rng.normal(size=(2000, 48)) * 9).astype(dtype), rng.normal(size=(2000, 1)).astype("f")

    def work(at, table, scale):
        wide = table.astype(np.float32) * scale
        return jnp.take(wide, at, 0), lax.dynamic_slice(table, (at[0], at[4]), (4, 5)), wide[7:9]

    graph = check(work, WILD, weights={"table": table, "scale": scale})
    assert largest_made(graph) < 1000 and sum(x.nbytes for x in graph.weights.values()) < table.nbytes + 9000


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_cache_is_written_in_place(rng, dtype):
    cache, new = (rng.normal(size=shape).astype(dtype) for shape in ((2, 400, 3, 8), (2, 2, 3, 8)))

    def work(cache, new, at):
        cache = lax.dynamic_update_slice(cache, new * 2, (0, at[4], 0, 0))
        return cache.at[:, at[:2]].set(new).at[:, at[2]].add(new[:, 0])

    graph = check(work, cache, new, WILD)
    assert calls(graph).count("moves.put") == 3 and largest_made(graph) <= new.size


def test_sorts_are_stable_and_place_nan_as_jax_does(rng):
    pool = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, 2, -1], np.float32)
    x, y = rng.choice(pool, (3, 70, 2)), rng.integers(-2, 2, (3, 70, 2), np.int32)

    def work(x, y):
        rows = x[..., 0]
        by_two = lax.sort((y, x, lax.broadcasted_iota(np.int32, x.shape, 1)), 1, num_keys=2)
        tops = [lax.top_k(z, k) for z in (rows, y[..., 0]) for k in (1, 9, 70)]
        found = jnp.searchsorted(jnp.sort(rows[0]), rows[1])
        return (
            [jnp.argsort(x, axis) for axis in range(3)],
            jnp.argsort(rows, descending=True),
            by_two,
            tops,
            found,
        )

    check(work, x, y)


def test_large_work_becomes_loops_and_not_long_programs(rng):
    x = rng.normal(size=(11, 12, 13, 14, 5)).astype(np.float32)

    def work(x):
        product = jnp.einsum("abcde,abcfe->abcdf", x, x[:, ::-1])
        pooled = lax.reduce_window(x, -np.inf, lax.max, (2, 1, 3, 2, 1), (1, 2, 1, 2, 1), "SAME")
        moved = x.transpose(3, 1, 4, 0, 2)
        return (
            moved,
            x[::2, 1:, ::-1, 2:] * x[:1, :1, :, 2:],
            x.sum((1, 3)),
            product,
            pooled,
            moved.argsort(2),
        )

    graph = check(work, x, rtol=1e-5, atol=1e-5)
    assert sum(dict(op.params["attributes"])["code"].val.size for op in graph.operations) < 20_000


@pytest.mark.parametrize("mode", ["drop", "clip"])
def test_scatters_with_functions_that_the_machine_lacks(rng, mode):
    def work(x, at):
        return x.at[at].apply(lambda y: 2 * y + 1, mode=mode), (x + 1j).at[:, at].multiply(2j, mode=mode)

    check(work, rng.integers(1, 4, (5, 4)).astype(np.float32), WILD)
