"""Float8Cache, against transformers' own caches fed with values that ml_dtypes rounded."""

import copy
import doctest
import pickle
import random

import ml_dtypes
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CompileConfig, DynamicCache, StaticCache, cache_utils

import float8_scalar as f8
from float8_scalar.integrations.transformers import Float8Cache
from tests.integrations.huggingface.families import FAMILIES, TEXT, llama, text
from tests.support import assert_close, assert_same, relative_error, varied

PROMPTS = torch.tensor([[5, 9, 4, 9, 4, 7], [0, 0, 8, 3, 6, 11]])
STATIC = pytest.mark.parametrize("length", [None, 24], ids=["dynamic", "static"])

# Large weights make attention sharp, so that a wrong key changes the logits.
SIZES = TEXT | {"num_hidden_layers": 2, "initializer_range": 0.3}
MAMBA = {"mamba_n_heads": 4, "mamba_d_ssm": 32, "mamba_d_state": 4, "mamba_chunk_size": 4}
MODELS = {
    "full": lambda: text("Llama", sizes=SIZES, num_key_value_heads=1),
    "sliding": lambda: text("Mistral", sizes=SIZES, sliding_window=8),
    "sliding and full": lambda: text("Gemma2", sizes=SIZES, sliding_window=4, head_dim=6),
    "soft cap": lambda: text("Gemma2", sizes=SIZES, attn_logit_softcapping=2.0, head_dim=16),
    "convolution and full": lambda: text("Lfm2", sizes=SIZES, full_attn_idxs=[1]),
    "mamba beside attention": lambda: text("FalconH1", sizes=SIZES, **MAMBA),
    "latent": FAMILIES["deepseek_v3"],
}


def rounded(x):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    scale = (wide.abs().amax(-1, keepdim=True) / 448).clamp(min=torch.finfo(wide.dtype).tiny)
    codes = (wide / scale).numpy().astype(ml_dtypes.float8_e4m3fn)
    return (torch.from_numpy(codes.astype("float32")) * scale).to(x.dtype)


def assert_alike(ours, theirs):
    """The same tokens. The kernels sum in another order than SDPA, so the logits are only close."""
    assert_same(ours[0], theirs[0])
    assert relative_error(ours[1], theirs[1]) < 1e-5


def oracle(config, length=None):
    class Rounding(StaticCache if length else DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(rounded(keys), rounded(values), *args, **kwargs)

    return Rounding(config=config, **{"max_cache_len": length} if length else {})


def generate(model, cache, prompts=PROMPTS, **options):
    torch.manual_seed(1)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "cache": cache} | options
    result = model.generate(
        prompts,
        attention_mask=prompts != 0,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return result.sequences, torch.stack(result.logits)


@STATIC
@pytest.mark.parametrize(
    "search", [{}, {"do_sample": True}, {"num_beams": 3}], ids=["greedy", "sampled", "beams"]
)
@pytest.mark.parametrize("name", MODELS)
def test_generate(name, search, length):
    model = MODELS[name]()
    ours = generate(model, Float8Cache(model.config, length), **search)
    assert_alike(ours, generate(model, oracle(model.config, length), **search))
    assert not torch.equal(ours[1], generate(model, None, **search)[1])


@pytest.mark.parametrize(("name", "length"), [("full", None), ("full", 40), ("sliding", None)])
def test_assisted_decoding_takes_back_wrong_drafts(name, length):
    model, assistant = MODELS[name](), llama()
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0)
    options = {"prompts": PROMPTS[:1], "assistant_model": assistant}
    cache = Float8Cache(model.config, length)
    ours = generate(model, cache, **options)
    assert_alike(ours, generate(model, oracle(model.config, length), **options))
    assert cache.get_seq_length() == ours[0].shape[1] - 1


@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_float8_weights_and_the_older_keyword():
    model = f8.quantize_(MODELS["full"]().bfloat16())
    cache = Float8Cache(model.config)
    ours = model.generate(PROMPTS[:1], past_key_values=cache, max_new_tokens=8, min_new_tokens=8)
    assert_same(ours, generate(model, oracle(model.config), PROMPTS[:1])[0])
    assert cache.get_seq_length() == 13


@STATIC
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_prompts_cache_can_be_copied_and_continued(clone, length):
    model = MODELS["full"]()
    ours, theirs = Float8Cache(model.config, length), oracle(model.config, length)
    with torch.no_grad():
        for cache in (ours, theirs):
            model(PROMPTS[:1, :4], cache=cache)
    expected = generate(model, theirs, PROMPTS[:1])
    for _ in range(2):
        assert_alike(generate(model, clone(ours), PROMPTS[:1]), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_edits(seed, dtype):
    """The oracle rounds each token once, so this also shows that none is rounded again."""
    draw, config = random.Random(seed), llama().config
    caches, batch = (Float8Cache(config), oracle(config)), 2
    for step in range(25):
        count, size = draw.randint(1, 3), 10.0 ** draw.randint(-3, 2)
        keys = varied(batch, count, 2, 7, dtype=dtype, seed=step).transpose(1, 2) * size
        values = varied(batch, 2, count, 4, dtype=dtype, seed=100 + step)
        assert_same(*(cache.update(keys, values, 0) for cache in caches))
        some = torch.tensor(draw.choices(range(batch), k=2))
        edit, arguments, batch = draw.choice(
            [
                ("crop", [1 - count], batch),
                ("reorder_cache", [some], 2),
                ("batch_select_indices", [some[:1]], 1),
                ("batch_repeat_interleave", [2], 2 * batch),
                ("reset", [], 3),
            ]
        )
        for cache in caches:
            getattr(cache, edit)(*arguments)


def test_zeros_and_non_finite_values_stay_where_they_are():
    keys = torch.tensor([[0, 0, 0], [448, torch.inf, 3], [torch.nan, -896, 2]])[None, None]
    found, _ = Float8Cache(llama().config).update(keys, keys, 0)
    assert_same(found, keys.where(keys.isfinite(), torch.nan))


@STATIC
def test_it_takes_53_percent_of_bfloat16s_bytes(length):
    def size(cache):
        generate(model, cache)
        tensors = [t for x in cache.layers for t in vars(x).values() if torch.is_tensor(t)]
        return sum(t.untyped_storage().nbytes() for t in tensors if t.ndim)

    model = llama(head_dim=64).bfloat16()
    assert size(Float8Cache(model.config, length)) / size(oracle(model.config, length)) == 68 / 128


def test_generate_can_tell_the_static_form():
    """For flash attention it would otherwise drop the mask that hides the unused slots."""
    config = llama().config
    static, dynamic = Float8Cache(config, max_cache_len=8), Float8Cache(config)
    assert isinstance(static, StaticCache) and isinstance(static, Float8Cache)
    assert static.is_compileable and not dynamic.is_compileable
    assert not isinstance(dynamic, StaticCache)


def compiled(model, cache, backend):
    counter = CompileCounterWithBackend(backend)
    # `generate` copies its config, and would copy the counter with it.
    config = CompileConfig(fullgraph=True, backend=lambda *args: counter(*args), mode=None)
    config._compile_all_devices = True
    return generate(model, cache, compile_config=config), counter


def test_one_graph_decodes_every_token_in_place():
    model = text("Llama", sizes=SIZES)  # with grouped heads, a graph has another attention kernel
    cache = Float8Cache(model.config, 24)
    cache.early_initialization(2, 2, 16, torch.float32, model.device)
    buffers = [t for x in cache.layers for t in (x.keys, x.values, x.cumulative_length)]
    ours, counter = compiled(model, cache, "aot_eager")
    assert counter.frame_count == 1
    assert_alike(ours, generate(model, oracle(model.config, 24)))
    after = [t for x in cache.layers for t in (x.keys, x.values, x.cumulative_length)]
    assert all(
        a is b and a.any() and a._dynamo_static_input_type
        for a, b in zip(after, buffers, strict=True)
    )


def test_early_initialization_takes_a_size_for_each_layer():
    model = text("Llama", sizes=SIZES)
    cache = Float8Cache(model.config, 24)
    each = len(cache.layers)
    cache.early_initialization(2, [2] * each, [16] * each, torch.float32, model.device)
    ours = generate(model, cache, disable_compile=True)
    assert_alike(ours, generate(model, oracle(model.config, 24)))


def test_a_sliding_window_compiles_as_often_as_transformers_own():
    model = text("Mistral", sizes=SIZES, sliding_window=8, num_hidden_layers=1)
    ours, counter = compiled(model, Float8Cache(model.config, 24), "aot_eager")
    assert_alike(ours, generate(model, oracle(model.config, 24)))
    torch._dynamo.reset()
    _, stock = compiled(model, StaticCache(model.config, 24), "eager")
    assert 0 < counter.frame_count <= stock.frame_count


def test_inductor_gives_the_same_values_and_survives_a_reset():
    config = llama().config
    cache = Float8Cache(config, 4)
    cache.early_initialization(2, 2, 16, torch.bfloat16, torch.device("cpu"))
    counter = CompileCounterWithBackend("inductor")
    update = torch.compile(lambda k, v: cache.update(k, v, 0), backend=counter, fullgraph=True)
    for seed in (0, 10):
        theirs = oracle(config, 4)
        for step in range(4):
            keys, values = (varied(2, 2, 1, 16, seed=seed + step + i).bfloat16() for i in (0, 5))
            assert_same(update(keys, values), theirs.update(keys, values, 0))
        cache.reset()
    assert counter.frame_count == 1


@STATIC
def test_an_update_never_reads_a_value_on_the_host(length):
    """Meta tensors have no values, so a read would raise."""
    cache, keys = Float8Cache(llama().config, length), torch.empty(1, 2, 3, 16, device="meta")
    cache.update(keys, keys, 0)
    assert cache.update(keys, keys, 0)[0].shape == (1, 2, length or 6, 16)


def test_forward_runs_with_gradients_on_but_backward_is_refused():
    model = llama()
    logits = model(PROMPTS, cache=Float8Cache(model.config)).logits
    with torch.no_grad():
        assert_same(logits, model(PROMPTS, cache=oracle(model.config)).logits)
    with pytest.raises(RuntimeError, match="no gradient flows through a Float8Cache"):
        logits.sum().backward()


@STATIC
@pytest.mark.parametrize("clone", [lambda x: x, copy.deepcopy], ids=["itself", "a copy"])
def test_backward_to_a_prefix_in_the_cache_is_refused(clone, length):
    model = llama().requires_grad_(False)
    prefix = varied(1, 4, model.config.hidden_size).requires_grad_()
    cache = Float8Cache(model.config, length)
    model(inputs_embeds=prefix, cache=cache)
    with pytest.raises(RuntimeError, match="no gradient flows through a Float8Cache"):
        (model(PROMPTS[:1], cache=clone(cache)).logits.sum() + prefix.sum()).backward()
    cache.reset()
    assert not model(PROMPTS[:1], cache=cache).logits.requires_grad


USES_OF_VALUES = {
    "assign a number": lambda layer: layer.values.__setitem__((..., 1, slice(None)), 0.5),
    "assign a tensor": lambda layer: layer.keys[0].copy_(torch.ones(2, 1, 1)),
    "assign to a part of a row": lambda layer: layer.keys.__setitem__((..., -1), 0),
    "scale in place": lambda layer: layer.values[:, 0].mul_(2),
    "scale the data": lambda layer: layer.values.data.__imul__(2),
    "mask": lambda layer: layer.keys.masked_fill_(torch.tensor(True), 1),
    "add": lambda layer: layer.keys + 1,
    "read": lambda layer: layer.keys.float(),
}


@STATIC
@pytest.mark.parametrize("use", USES_OF_VALUES.values(), ids=USES_OF_VALUES)
def test_packed_bytes_are_not_taken_for_values(use, length):
    states, config = varied(1, 2, 4, 16), llama().config
    ours, theirs = Float8Cache(config, length), oracle(config, length)
    for cache in (ours, theirs):
        cache.update(states, states, 0)
    with pytest.raises(RuntimeError, match="Float8Cache's layers are packed"):
        use(ours.layers[0])
    assert_same(ours.update(states, states, 0), theirs.update(states, states, 0))


@STATIC
def test_whole_rows_can_be_moved_and_zeroed(length):
    states, config, results = varied(1, 2, 4, 16), llama().config, []
    for cache in (Float8Cache(config, length), oracle(config, length)):
        cache.update(states, states, 0)
        layer = cache.layers[0]
        layer.keys[:, :, 1], layer.values[:, 0] = layer.keys[:, :, 3], 0
        layer.values = layer.values.flip(1)
        results.append(cache.update(states, states, 0))
    assert_same(*results)


@STATIC
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_what_an_update_returned_lands_in_the_cache(length, mode):
    states, config, results = varied(1, 2, 4, 16), llama().config, []
    with mode():
        for cache in (Float8Cache(config, length), oracle(config, length)):
            cache.update(states, states, 0)[1][:, :, 1] = 3.5
            results.append(cache.update(states, states, 0))
    assert_same(*results)
    with pytest.raises(RuntimeError, match="Float8Cache's layers are packed"):
        Float8Cache(config, length).layers[0].keys = states


@STATIC
@pytest.mark.parametrize("name", ["full", "sliding", "soft cap"])
def test_decoding_dequantizes_nothing(name, length):
    model, ids = MODELS[name](), PROMPTS[:, :1]
    cache, mask = Float8Cache(model.config, length), torch.cat([PROMPTS, ids], 1) != 0
    with torch.no_grad():
        model(PROMPTS, attention_mask=mask[:, :-1], cache=cache)
        with f8.use_kernels() as ran:
            model(ids, attention_mask=mask, cache=cache)
    assert ran["attention"] == {"cpu_attention"} and "dequantize" not in ran


@pytest.mark.parametrize("name", ["full", "soft cap"])
def test_other_caches_give_what_they_gave(name):
    model = MODELS[name]()
    before = generate(model, None)
    Float8Cache(model.config)
    assert_same(generate(model, None), before)


def test_attention_weights_are_still_given_on_request():
    model = MODELS["soft cap"]()
    options = {"output_attentions": True, "return_dict_in_generate": True, "max_new_tokens": 2}
    out = model.generate(PROMPTS[:1], cache=Float8Cache(model.config), **options)
    assert out.attentions[1][1].shape == (1, 2, 1, 7)


@pytest.mark.parametrize("is_padded", [False, True])
def test_flash_attentions_padding_window_and_soft_cap(is_padded):
    query, states = varied(2, 4, 1, 16), varied(2, 2, 9, 16, seed=1)
    keys, values = Float8Cache(llama().config).update(states, states.flip(2), 0)
    padding = torch.tensor([[1] * 9, [0, 1, 1, 1, 1, 1, 1 - is_padded, 1, 1]])
    options = {"scaling": 0.3, "sliding_window": 4, "softcap": 2.0}
    function = transformers.AttentionInterface()["flash_attention_2"]
    actual, _ = function(None, query, keys, values, padding if is_padded else None, **options)
    for row, seen in enumerate(each.nonzero()[-4:, 0] for each in padding):
        k, v = (x.dequantize()[row, :, seen].repeat_interleave(2, 0) for x in (keys, values))
        weights = (2 * (query[row] @ k.mT * 0.3 / 2).tanh()).softmax(-1)
        assert_close(actual[row], (weights @ v).transpose(0, 1))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.T5Config, "t5 has is_encoder_decoder"),
        (transformers.MllamaConfig, "mllama has cross_attention_layers"),
        (lambda: transformers.GPT2Config(add_cross_attention=True), "add_cross_attention"),
        (transformers.MambaConfig, "mamba has no keys and values"),
    ],
)
def test_models_that_it_cannot_serve_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        Float8Cache(config())


def test_a_models_own_cache_layer_is_refused(monkeypatch):
    class Pooling(cache_utils.DynamicLayer):
        pass

    monkeypatch.setitem(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING, "full_attention", Pooling)
    with pytest.raises(ValueError, match="own cache layer Pooling"):
        Float8Cache(llama().config)


def test_bad_arguments_are_named():
    model = llama()
    with pytest.raises(TypeError, match=r"LlamaForCausalLM; pass model\.config"):
        Float8Cache(model)
    for length in (0, -1, 8.0, True):
        with pytest.raises(ValueError, match="max_cache_len is"):
            Float8Cache(model.config, length)


def test_the_docstrings_example_runs():
    example = doctest.DocTestFinder().find(Float8Cache, globs={"torch": torch, "f8": f8})[0]
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
