"""What a loaded leaf is: its dtype, its place, and whose memory it has."""

import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_array_equal

import jaxrt
from jaxrt import CheckpointError
from jaxrt.tensor.memory import aligned_buffers
from tests.weights.flax_twins import Chain, linear, make


def abstract(shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.mark.parametrize(
    ("stored", "dtype", "pattern"),
    [
        (np.float32([1, 7e4]), jnp.float16, "overflow"),
        (np.float32([1, 500]), jnp.float8_e4m3fn, "overflow"),
        (np.float32([1, 100]), jnp.float4_e2m1fn, "overflow"),
        (np.float64([1, 1e39]), jnp.float32, "overflow"),
        (np.int32([1, 70_000]), jnp.float16, "overflow"),
        (np.int64([1, 2**31]), jnp.int32, "overflow"),
        (np.int64([1, 2**31]), np.int64, "overflow"),
        (np.int8([1, -1]), jnp.uint32, "overflow"),
        (np.uint8([1, 2]), jnp.bool_, "overflow"),
        (np.float32([1, 2]), jnp.int32, "lose part"),
        (np.complex64([1, 2]), jnp.float32, "lose part"),
    ],
)
def test_a_cast_that_loses_a_value_is_refused(stored, dtype, pattern):
    with pytest.raises(CheckpointError, match=f"w: .*{pattern}") as error:
        jaxrt.load({"w": stored}, {"w": abstract((2,), dtype)})
    assert not error.value.report.applied


def test_infinities_and_nans_are_not_overflows():
    stored = np.float32([np.inf, -np.inf, np.nan, 1e-30, 0.1])
    assert_array_equal(
        jaxrt.load({"w": stored}, {"w": abstract((5,), jnp.float16)})["w"], stored.astype("f2")
    )


def test_each_leaf_is_of_the_kind_that_like_has():
    source = {"a": np.float64([0.1]), "b": np.float32([2]), "c": np.int32(3), "d": 2**70, "e": 4, "f": True}
    like = {"a": np.zeros(1), "b": jnp.zeros(1, jnp.bfloat16), "c": 0, "d": 0, "e": np.float32(0), "f": False}
    loaded = jaxrt.load(source, like)
    assert jax.tree.map(type, loaded) == jax.tree.map(type, like)
    assert loaded == source and loaded["b"].dtype == jnp.bfloat16
    with pytest.raises(CheckpointError, match="lose part"):
        jaxrt.load({"step": 0.5}, {"step": 0})


def test_a_loaded_model_shares_nothing_with_its_source_or_with_like():
    source, like = {"w": np.ones(1 << 15, np.float32)}, {"w": jnp.zeros(1 << 15), "kept": np.ones(2)}
    loaded = jaxrt.load(source, like, keep="kept")
    source["w"][:] = like["kept"][:] = 5
    assert np.all(loaded["w"] == 1) and np.all(loaded["kept"] == 1) and not like["w"].any()


def test_random_streams_are_loaded_kept_or_seeded_with_zero(tmp_path):
    def build(seed):
        return Chain(drop=nnx.Dropout(0.5, rngs=nnx.Rngs(seed)), w=nnx.Param(jnp.ones(2)))

    def key(model):
        return jax.random.key_data(model.drop.rngs.key[...])

    like = nnx.eval_shape(lambda: build(2))
    jaxrt.save(tmp_path / "m.safetensors", build(1))
    assert_array_equal(key(jaxrt.load(tmp_path / "m.safetensors", like)), key(build(1)))
    assert_array_equal(key(jaxrt.load({"w": np.ones(2)}, build(2))), key(build(2)))
    seeded = jaxrt.load({"w": np.ones(2)}, like)
    assert_array_equal(key(seeded), jax.random.key_data(jax.random.key(0)))
    assert seeded.drop.rngs.count[...] == 0


def test_an_abstract_array_outside_a_variable_is_filled_or_missed():
    like = nnx.eval_shape(lambda: Chain(table=jnp.zeros(3), w=nnx.Param(jnp.ones(2))))
    model = jaxrt.load({"table": np.arange(3.0), "w": np.ones(2)}, like)
    assert isinstance(like.table, jax.ShapeDtypeStruct | jax.core.Tracer)
    assert_array_equal(model.table, [0, 1, 2])
    assert jaxrt.match({"w": np.ones(2)}, like).missing == ["table"]


def test_linens_partitioned_boxes_are_kept():
    layer = nn.Dense(2, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))
    like = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones(2))
    kernel = jaxrt.load({"weight": np.float32([[1, 2], [3, 4]]), "bias": np.ones(2)}, like)["params"][
        "kernel"
    ]
    assert kernel.names == (None, "model")
    assert_array_equal(kernel.value, [[1, 3], [2, 4]])


@pytest.mark.parametrize("seed", range(6))
def test_large_tensors_are_converted_in_pieces(seed, tmp_path):
    rng = np.random.default_rng(seed)
    stored, dtype = rng.choice([jnp.bfloat16, jnp.float16, jnp.float32], 2)
    inputs, outputs = map(int, rng.integers(500, 900, 2))
    source = {
        "fc.weight": rng.normal(size=(outputs, inputs)),
        "up.weight": rng.normal(size=(inputs, 150, 2, 3)),
    }
    source = {name: value.astype(stored) for name, value in source.items()}
    options = {"use_bias": False, "param_dtype": dtype}
    like = nnx.eval_shape(
        lambda: Chain(
            fc=make(nnx.Linear, inputs, outputs, **options),
            up=make(nnx.ConvTranspose, inputs, 150, (2, 3), **options),
        )
    )
    jaxrt.save(tmp_path / "m.safetensors", source)
    for place in (source, tmp_path / "m.safetensors"):
        model = jaxrt.load(place, like)
        assert_array_equal(model.fc.kernel[...], source["fc.weight"].T.astype(dtype))
        assert_array_equal(
            model.up.kernel[...], source["up.weight"].transpose(2, 3, 0, 1)[::-1, ::-1].astype(dtype)
        )


def test_dropping_a_buffer_leaves_its_neighbours_and_jaxs_view_of_it_alone():
    allocated = aligned_buffers([70_001, 100_000, 5, 70_001])
    for i in range(4):
        allocated[i][:] = i + 1
    arrays = [jax.device_put(allocated[i].view(np.int8).reshape(1, -1)) for i in (0, 2, 3)]
    del allocated
    assert [np.unique(np.asarray(array)).tolist() for array in arrays] == [[1], [3], [4]]


def test_an_uncommitted_leaf_stays_free_to_move():
    like = linear()
    like.bias[...] = jax.device_put(like.bias[...], jax.devices()[0])
    model = jaxrt.load({"weight": np.ones((4, 4)), "bias": np.ones(4)}, like)
    assert model.bias[...].committed and not model.kernel[...].committed


SHARDED = """
import sys, jax, numpy as np, jaxrt
rank, port = int(sys.argv[1]), sys.argv[2]
jax.distributed.initialize(f"127.0.0.1:{port}", 2, rank, cluster_detection_method="deactivate",
                           coordinator_bind_address=f"127.0.0.1:{port}")
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()), ("model",))
weight = np.arange(64, dtype=np.float32).reshape(8, 8)

def check(array, whole, spec):
    assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), whole.ndim), array.sharding
    assert len(array.addressable_shards) == 2
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, whole[shard.index])

init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
with jax.set_mesh(mesh):
    like = nnx.eval_shape(lambda: nnx.Linear(8, 8, kernel_init=init, use_bias=False, rngs=nnx.Rngs(0)))
    model = jaxrt.load({"weight": weight}, like)
check(model.kernel[...], weight.T, P(None, "model"))
model = jaxrt.load({"weight": 2 * weight}, model)
check(model.kernel[...], 2 * weight.T, P(None, "model"))
jaxrt.save(sys.argv[3], model, layout="torch")
with jaxrt.open_checkpoint(sys.argv[3]) as saved:
    np.testing.assert_array_equal(saved["weight"].numpy(), 2 * weight)

everywhere = NamedSharding(mesh, P())
like = {"w": jax.ShapeDtypeStruct((8, 8), "float32", sharding=everywhere),
        "key": jax.ShapeDtypeStruct((), jax.random.key(0).dtype, sharding=everywhere)}
tree = jaxrt.load({"w": weight, "key": np.uint32([1, 2])}, like)
check(tree["w"], weight, P())
check(jax.random.key_data(tree["key"]), np.uint32([1, 2]), P())
"""


@pytest.mark.slow
def test_each_process_places_its_own_shards(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    commands = [
        [sys.executable, "-c", SHARDED, str(rank), str(port), tmp_path / "m.safetensors"] for rank in (0, 1)
    ]
    processes = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [process.wait(180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
