"""The CPU replays a tape of the layers' kernel calls, which must do exactly what Python does."""

from dataclasses import fields, replace

import pytest
import torch

from mmserve.check.pool import TREE, Pool, Query, ancestry, normal, random_cos_sin
from mmserve.config import ConfigError, DecoderConfig, EngineOptions, RopeConfig
from mmserve.kernels.cpu import CpuKernels
from mmserve.kernels.interface import (
    DRAFT,
    READ,
    STATE_COLUMNS,
    WRITE,
    AttentionMetadata,
    CacheGroups,
)
from mmserve.kernels.placeholders import Placeholder, Variable
from mmserve.layers.decoder import FINAL_STATE, Decoder
from mmserve.layers.decoder_layer import standard_layer
from mmserve.loading.dummy_weights import DummyWeights
from mmserve.loading.loader import Loader
from mmserve.models.model_config import load_model_config
from mmserve.runner.loading import load_model
from support.checkpoints import FAMILIES
from support.kernel_checks import assert_same_bits

PRECISIONS = {
    "default": {},
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16_cache": {"dtype": "float32", "kv_cache_dtype": "float16"},
    "int8": {"quantization": "int8"},
}
SMALL = DecoderConfig(
    vocab_size=32,
    hidden_size=48,
    intermediate_size=80,
    num_layers=3,
    num_heads=4,
    num_kv_heads=2,
    head_dim=16,
    rms_norm_eps=1e-5,
    rope=RopeConfig((1.0,) * 8, (0,) * 8),
    max_positions=64,
)
KERNELS = CpuKernels(torch.float32)
WEIGHT = torch.linspace(0.5, 2, SMALL.hidden_size)
SQUARE = KERNELS.pack(torch.outer(WEIGHT, WEIGHT).sin() / 4)


def small_decoder(feed_forward=None, config=SMALL, make_layer=standard_layer):
    """`feed_forward(mlp, x)` takes the place of the middle layer's MLP."""

    def make_changed_layer(loader, config, index):
        layer = make_layer(loader, config, index)
        if index != 1 or not feed_forward:
            return layer
        return replace(layer, feed_forward=lambda x, _: feed_forward(layer.feed_forward, x))

    return Decoder(Loader(DummyWeights(KERNELS.device), KERNELS), config, make_changed_layer)


def forward_passes(decoder, kernels=KERNELS):
    """Everything that a prefill, a draft tree beside a prefill, and a decoding step compute."""
    torch.manual_seed(0)
    config = decoder.config
    heads = decoder.num_heads, decoder.num_kv_heads, config.head_dim
    pool = Pool(kernels, *heads, sequences=2, length=64, layers=config.num_layers)

    states = None
    if decoder.delta_net:
        states = kernels.new_states(decoder.delta_net, len(config.recurrent_layers), 2, len(TREE))
        for values in states.recurrent, states.conv, states.drafts:
            values.zero_()

    def state_slots(query):
        slots = torch.full((len(query.q), STATE_COLUMNS), -1, dtype=torch.int32)
        slots[0, READ] = query.sequence
        if query is tree:
            slots[:, DRAFT] = torch.arange(len(TREE))
        else:
            slots[-1, WRITE] = query.sequence
        return slots

    def causal(sequence, start, stop):
        return Query(sequence, range(start, stop), list(range(start + 1, stop + 1)))

    paths = [[37 + node for node in ancestry(TREE, leaf)] for leaf in range(len(TREE))]
    tree = Query(0, range(37, 37 + len(TREE)), [37 + len(path) for path in paths], 37, paths)
    steps = [
        ([causal(0, 0, 37)], 1, []),
        ([tree, causal(1, 0, 5)], 0, [1, config.num_layers, FINAL_STATE]),
        ([causal(1, 5, 6)], 0, []),
    ]
    results = []
    for queries, deepstack_levels, aux_hidden_layers in steps:
        slots = torch.cat([pool.slots(query.sequence, query.q) for query in queries])
        cos_sin = random_cos_sin(kernels, len(slots), config.rope.rotary_dim)
        all_state_slots = torch.cat([state_slots(query) for query in queries])
        metadata = AttentionMetadata(cos_sin, slots, pool.batch(queries), all_state_slots)
        x, *deepstack = normal(kernels, 1 + deepstack_levels, len(slots), config.hidden_size)
        caches = CacheGroups(pool.cache, states)
        final, aux = decoder.forward(x, caches, metadata, deepstack, aux_hidden_layers)
        assert final.isfinite().all()
        results += [final, *aux]
    results += [pool.cache.keys.float(), pool.cache.values.float()]
    results += [states.recurrent, states.conv, states.drafts] if states else []
    return torch.cat([result.flatten() for result in results]).nan_to_num()


def assert_tape_matches_eager(decoder, kernels=KERNELS):
    assert decoder.tape is not None
    replayed = forward_passes(decoder, kernels)
    assert_same_bits(replayed, forward_passes(decoder.eager(), kernels))
    return replayed


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_tape_gives_the_bits_of_eager_layers(checkpoint, family, precision):
    name = str(checkpoint(family))
    options = EngineOptions(name, device="cpu", draft="none", **PRECISIONS[precision])
    model = load_model(load_model_config(name), options)
    assert_tape_matches_eager(model.decoder, model.kernels)


@pytest.mark.parametrize(("hidden", "inner"), [(48, 40), (41, 27)])
def test_widths_need_not_be_whole_panels(hidden, inner):
    config = replace(SMALL, hidden_size=hidden, intermediate_size=inner, mlp_bias=True)
    assert_tape_matches_eager(small_decoder(config=config))


def test_only_the_eager_decoder_runs_its_layers_in_python():
    calls = []
    decoder = small_decoder(lambda mlp, x: calls.append(x) or mlp(x))
    forward_passes(decoder)
    assert len(calls) == 1  # the recording
    forward_passes(decoder.eager())
    assert len(calls) == 4


def two_branches(mlp, x):
    """Keeps x and the first branch's result alive while the second branch needs scratch."""
    first, second = mlp(x), mlp(KERNELS.linear(x, SQUARE))
    return KERNELS.add_linear(KERNELS.add_linear(first, second, SQUARE), x, SQUARE)


@pytest.mark.parametrize(
    "changed",
    [
        lambda mlp, x: KERNELS.rms_norm(mlp(x), WEIGHT, 1),
        lambda mlp, x: mlp(KERNELS.layer_norm(x, WEIGHT, WEIGHT, 0.25)),
        lambda mlp, x: KERNELS.activate(mlp(x), "quick_gelu"),
        two_branches,
    ],
    ids=["rms_norm", "layer_norm", "in_place", "two_branches"],
)
def test_an_extra_kernel_call_changes_the_tape_as_it_changes_python(changed):
    replayed = assert_tape_matches_eager(small_decoder(changed))
    assert not torch.equal(replayed, forward_passes(small_decoder()))


def test_standard_layers_take_turns_on_two_scratch_buffers():
    program = small_decoder().tape.program(range(SMALL.num_layers))
    qkv_width = (SMALL.num_heads + 2 * SMALL.num_kv_heads) * SMALL.head_dim
    assert program.scratch_width == 4 * (qkv_width + SMALL.intermediate_size)


@pytest.mark.parametrize(
    ("stray", "named"),
    [
        (lambda mlp, x: mlp(x) * 2, "torch's `mul`"),
        (lambda mlp, x: mlp(x).add_(x), "torch's `add_`"),
        (lambda mlp, x: mlp(torch.sigmoid(x)), "torch's `sigmoid`"),
        (lambda mlp, x: mlp(x.clone()), "torch's `clone`"),
        (lambda mlp, x: mlp(x[:, :]), "torch's `__getitem__`"),
        (lambda mlp, x: mlp(x.data), "torch's `data`"),
        (lambda mlp, x: x.numpy(), "torch's `numpy`"),
        (lambda mlp, x: KERNELS.rms_norm(x, WEIGHT + 1, 1e-5), "torch's `add`"),
        (lambda mlp, x: KERNELS.rms_norm(x, WEIGHT, WEIGHT.tolist()[0]), "torch's `tolist`"),
        (lambda mlp, x: mlp(torch.zeros(3, 48)), "torch's `zeros`"),
        (lambda mlp, x: mlp(torch.zeros(x.shape)), "zeros"),
        (lambda mlp, x: mlp(x) if len(x) > 8 else x, "torch's `__len__`"),
        (lambda mlp, x: mlp(x) if x.shape[0] == 1 else x, "the number of tokens"),
        (lambda mlp, x: mlp(x) if x.shape[0] in {1, 2} else x, "the number of tokens"),
        (lambda mlp, x: KERNELS.rms_norm(x, WEIGHT, 1 / x.shape[0]), "the number of tokens"),
    ],
)
def test_a_stray_operation_fails_at_load(stray, named):
    with pytest.raises(ConfigError, match="layer 1 cannot be recorded") as error:
        small_decoder(stray)
    reason, place = str(error.value).split(", in `")
    assert named in reason
    assert f"{__file__}:{stray.__code__.co_firstlineno}" in place
    assert KERNELS.linear(torch.ones(1, 48), SQUARE).isfinite().all()  # no longer recording


def test_a_result_of_another_width_fails_at_load():
    with pytest.raises(ConfigError, match="not shaped like its input"):
        small_decoder(lambda mlp, x: KERNELS.silu_mul(x))


@pytest.mark.parametrize("use", [lambda x: KERNELS.linear(x, SQUARE), lambda x: x])
def test_an_activation_kept_for_a_later_layer_fails_at_load(use):
    kept = []

    def make_layer(loader, config, index):
        layer = standard_layer(loader, config, index)
        return replace(layer, feed_forward=lambda x, _: kept.append(x) or use(kept[0]))

    with pytest.raises(ConfigError, match=r"layer 1 .* an earlier layer kept"):
        small_decoder(make_layer=make_layer)


def test_no_field_of_the_metadata_is_frozen_into_the_tape():
    seen = []

    def make_layer(loader, config, index):
        layer = standard_layer(loader, config, index)
        return replace(layer, mixer=lambda *inputs: seen.append(inputs[3]) or layer.mixer(*inputs))

    small_decoder(make_layer=make_layer)
    for batch in seen[0], seen[0].attention:
        for field in fields(batch):
            value = getattr(batch, field.name)
            assert value is seen[0].attention or isinstance(value, Placeholder | Variable), field


def test_a_cache_of_another_type_or_shape_is_refused():
    decoder = small_decoder()
    with pytest.raises(ValueError, match=r"contiguous torch\.float32"):
        forward_passes(decoder, CpuKernels(torch.float16))
    decoder.num_kv_heads = 1
    with pytest.raises(ValueError, match="recorded for"):
        forward_passes(decoder)
