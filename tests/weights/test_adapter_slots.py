"""Packing and writing adapters, without an engine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm import InvalidArgumentError
from jaxllm.files.adapters.adapter import Adapter, LowRank
from jaxllm.models import build_model
from jaxllm.models.hf_config.config import HFConfig
from jaxllm.models.splitting import split_model
from jaxllm.runtime.devices import Devices
from jaxllm.weights.adapter_slots.layout import AdapterLayout
from jaxllm.weights.adapter_slots.limits import SlotLimits
from jaxllm.weights.adapter_slots.slots import AdapterSlots
from jaxllm.weights.layout import WeightLayout
from pallas_kernels.backend import Backend
from tests.support.helpers import assert_nothing_compiles
from tests.support.real_widths import full_config

CONFIG = {
    **{"model_type": "qwen3_moe", "vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 5},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6},
    "tie_word_embeddings": True,
}
SHAPES = {"model.embed_tokens": (30, 16)} | {
    f"model.layers.{n}.{name}": shape
    for n in range(5)
    for name, shape in {
        "self_attn.q_proj": (32, 16),
        "self_attn.v_proj": (16, 16),
        "mlp.experts.gate_up_proj": (4, 12, 16),
        "mlp.experts.down_proj": (4, 16, 6),
    }.items()
}
LIMITS = SlotLimits(2, 5, 3, ("qkv_proj", "experts", "embed_tokens"), has_embeddings=True)


def layout_of(limits, config=CONFIG, size=1, invariant=False):
    model, splits = split_model(build_model(HFConfig(config), jnp.float32), size)
    return AdapterLayout(WeightLayout(model, Backend(invariant=invariant)), splits, limits)


@pytest.fixture(scope="module")
def slots():
    """Blocks are so small that a group has several, of which the last overlaps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxllm.weights.adapter_slots.layout._BLOCK_VALUES", 4000)
        own = AdapterSlots(layout_of(LIMITS, size=2), Devices(jax.devices()[:2]))
        assert [0, 2, 3] in [group.block_starts for group in own.layout.groups]
        assert own.layout.words_shape.size == 4 * 4000  # and the blocks need several buffers
        own.warm_up()
        own.allocate()
        yield own


def random_adapter(seed, with_dora=True):
    """Any targets, ranks and dtypes."""
    rng, matrices = np.random.default_rng(seed), {}

    def draw(*shape):
        return rng.normal(size=shape).astype(
            [np.float32, np.float16, jnp.bfloat16][rng.integers(3)]
        )

    for path, (*lead, out_size, in_size) in SHAPES.items():
        if rng.random() < 0.7:
            rank = int(rng.integers(1, 1 + LIMITS.rank_of(path)))
            magnitude = draw(*lead, in_size if "embed" in path else out_size)
            magnitude = magnitude if with_dora and rng.random() < 0.5 else None
            a, b = draw(*lead, rank, in_size), draw(*lead, out_size, rank)
            matrices[path] = LowRank(a, b, rng.uniform(0.5, 2), magnitude)
    return Adapter(matrices, b"")


def moved(adapter, put=jax.device_put):
    """Every other matrix is also transposed, as Flax has it."""
    matrices = {}
    for index, (path, x) in enumerate(adapter.matrices.items()):
        a, b = (put(y.mT.copy() if index % 2 else y) for y in (x.a, x.b))
        magnitude = None if x.magnitude is None else jax.device_put(x.magnitude)
        matrices[path] = LowRank(a, b, x.scale, magnitude, bool(index % 2))
    return Adapter(matrices, b"")


def assert_equal(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_device_arrays_are_packed_as_the_hosts_are_without_compiling(slots, seed, caplog):
    adapter = random_adapter(seed)
    borrowed = moved(adapter, lambda x: jax.device_put(x, jax.devices()[seed]))
    with assert_nothing_compiles(caplog):
        on_host, on_device = slots.pack(adapter), slots.pack(borrowed)
    for matrix in borrowed.matrices.values():
        matrix.a.delete()
    assert all(isinstance(x, np.ndarray) for x in jax.tree.leaves(on_host))
    assert all(isinstance(x, jax.Array) for own in on_device if own for x in own.block.a)
    for index in range(2):  # each device has its own copy
        blocks = [own and own.block for own in on_device]
        copy = jax.tree.map(lambda x, n=index: x.addressable_shards[n].data, blocks)
        assert_equal([own and own.block for own in on_host], copy)
    assert_equal(on_host, on_device)


def test_sharded_arrays_and_other_orders_in_memory_are_packed_alike(slots):
    path, mesh = "model.layers.1.self_attn.q_proj", Mesh(jax.devices()[1:3], "x")
    a, b = np.arange(64.0, dtype="f4").reshape(4, 16), np.arange(128, dtype="f4").reshape(32, 4)
    sharded = jax.device_put(a, NamedSharding(mesh, PartitionSpec(None, "x")))
    by_columns = jax.device_put(b, Format(Layout((1, 0)), jnp.zeros(1).sharding))
    assert by_columns.format.layout.major_to_minor == (1, 0)
    pairs = (a, b), (sharded, by_columns), (a, by_columns)
    first, *others = (slots.pack(Adapter({path: LowRank(*x, 1.0)}, b"")) for x in pairs)
    assert_equal([first] * 2, others)


@pytest.mark.parametrize("seed", range(3))
def test_a_slot_holds_only_its_latest_adapter(slots, seed, caplog):
    adapters = [random_adapter(10 * seed + n, with_dora=False) for n in range(3)]
    tiny = Adapter(dict([next(iter(adapters[2].matrices.items()))]), b"")

    def after(*writes):
        slots.allocate()
        for slot, adapter in writes:
            slots.write(slot, slots.pack(adapter), [])
        return jax.tree.map(np.array, slots.stacks)

    with assert_nothing_compiles(caplog):
        for last in adapters[2], tiny:
            replaced = after((0, adapters[0]), (1, adapters[1]), (0, last))
            assert_equal(replaced, after((1, adapters[1]), (0, last)))
            assert any(stack.b.any() for stack in replaced)


@pytest.mark.slow
def test_with_batch_invariance_the_slots_sizes_change_no_bit_of_doras_factors():
    """The embedding's are summed over the devices. Without the option, its factors differ."""
    config, devices = (
        CONFIG | {"hidden_size": 520, "num_hidden_layers": 1},
        Devices(jax.devices()[:2]),
    )
    rng = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (30, 520), "model.layers.0.mlp.experts.down_proj": (4, 520, 6)}
    matrices = {}
    for path, (*lead, out_size, in_size) in shapes.items():
        sizes = (5, in_size), (out_size, 5), (520,)
        a, b, magnitude = (rng.normal(size=(*lead, *x)).astype("f4") for x in sizes)
        matrices[path] = LowRank(a, b, 1.0, magnitude)

    def factors(num_slots, max_rank, invariant):
        limits = SlotLimits(num_slots, max_rank, None, ("experts", "embed_tokens"), True)
        slots = AdapterSlots(layout_of(limits, config, 2, invariant), devices)
        draw = np.random.default_rng(1).normal
        weights = [
            jax.device_put(draw(size=devices.whole_of(x).shape).astype("f4"), devices.sharded)
            for x in slots.layout.weights.shapes
        ]
        slots.allocate()
        slots.write(num_slots - 1, slots.pack(Adapter(matrices, b"")), weights)
        return np.concatenate([np.ravel(np.asarray(x.factors)[:, :, -1]) for x in slots.stacks])

    ordered, usual = factors(1, 5, True), factors(1, 5, False)
    np.testing.assert_array_equal(factors(2, 32, True), ordered)
    np.testing.assert_allclose(ordered, usual, rtol=1e-5)


@pytest.mark.parametrize(
    ("path", "rank", "limits", "message"),
    [
        ("model.layers.0.self_attn.q_proj", 6, LIMITS, "rank 6 .* max_lora_rank is 5"),
        ("model.layers.0.mlp.experts.down_proj", 4, LIMITS, "max_expert_lora_rank is 3"),
        ("model.layers.0.self_attn.o_proj", 1, LIMITS, "o_proj, but lora_target_modules has"),
        ("lm_head", 1, SlotLimits(1, 8), "lm_head, but .* enable_lora_embedding_modules"),
    ],
)
def test_what_has_no_slots_is_refused_by_name(path, rank, limits, message):
    matrix = LowRank(np.zeros((rank, 16)), np.zeros((16, rank)), 1.0)
    with pytest.raises(InvalidArgumentError, match=message):
        limits.check(Adapter({path: matrix}, b""))


@pytest.mark.parametrize(
    ("names", "message"),
    [(("q_porj",), "did you mean 'q_proj'"), (("lm_head",), "enable_lora_embedding_modules")],
)
def test_target_modules_must_choose_matrices(names, message):
    with pytest.raises(InvalidArgumentError, match=message):
        layout_of(SlotLimits(1, 8, target_modules=names))


def test_a_real_model_has_its_slots_in_a_few_arrays():
    layout = layout_of(SlotLimits(8, 16), full_config("qwen3-8b"))
    assert len(jax.tree.leaves(layout.shapes)) == 12
    rows, columns = 6144 + 2 * 4096 + 2 * 12_288, 6 * 4096 + 12_288
    assert layout.num_bytes == 36 * 4 * (8 * 16 * (rows + columns) + 9 * rows)


def test_slots_leave_no_trace_in_a_model_that_is_bound_without_them():
    layout = layout_of(LIMITS)

    def trace(bind):
        def embed(weights, stacks, ids):
            return bind(weights, stacks, ids).model.embed(ids).rows

        return str(jax.make_jaxpr(embed)(layout.weights.shapes, layout.shapes, np.arange(3)))

    plain = trace(lambda weights, *_: layout.weights.bind(weights))
    assert "dot_general" in trace(layout.bind)
    assert "dot_general" not in plain
    assert trace(lambda weights, *_: layout.weights.bind(weights)) == plain
