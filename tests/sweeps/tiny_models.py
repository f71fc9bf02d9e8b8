"""A tiny random model of any architecture, made by shrinking its default config by the names of its settings."""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, product
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast
from transformers.models.auto import modeling_auto

# Where an architecture has both classes, its published weights are the vision-language one's.
CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY, FIRST_UNUSED_TOKEN, MOST_WEIGHTS = 320, 260, 20e6
# Windows and chunks are longer than the start-up probe's sequences and shorter than the sweep's.
REACH = 28
DEPTH = re.compile(r"(num_hidden|n|num|decoder|encoder|num_decoder|num_encoder)_(layers?|blocks)|depth")
SIZES = {  # the first pattern that matches a setting gives its highest value
    r".*vocab.*": VOCABULARY,
    r"sliding_window(_size)?|.*window_size|attention_chunk_size|floor_scale|index_topk": REACH,
    r"(mamba_)?chunk_size|.*(d_state|state_size|state_dim)": 8,
    r"index_kpool": 4,
    r".*_layer_period|layer_group_size": 2,  # so that two layers are of both kinds
    r".*_layer_offset": 1,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r"mamba_(n|num)_heads|n_mamba_heads": 8,
    r".*(head_dim|head_size|d_head|d_kv|kv_channels)": 16,
    r"index_(n|num)_heads": 32,  # with few, many scores are 0, and which of those are picked is arbitrary
    r".*(key_value_heads|kv_heads|kv_n_heads|query_groups|key_heads)": 2,
    r".*heads?": 4,
    r".*(experts_per_tok(en)?|top_?k|selected_experts|moe_k)": 2,
    r"(mamba_)?n_groups?|topk_group|.*shared_experts": 1,
    r".*experts?(_num)?": 4,
    r"mamba_d_ssm": 128,
    r".*(intermediate|ffn|inner|d_ff|dff|mlp_dim|expert_hidden).*": 32,
    r".*(hidden_size|hidden_dim|embed|embd|emb_dim|d_model|width|_dim$|^dim$|_channels|d_vector|input_size).*": 64,
    r".*_rank|o_groups": 16,
    r"codebook_size|num_embeddings": 256,
}
# A window that keeps the highest scores has ties among repeated tokens, and breaks them arbitrarily.
LEFT_ALONE = re.compile(r".*position.*|keep_window_size")
LEFT_OPEN = re.compile(r".*experts(_per_tok)?|num_key_value_heads|head_dim|moe_intermediate_size")
# What a default config leaves out, or ties to its sizes in a way that names do not show.
IMAGE_TOKENS = ["<image>", "<|extra_200|>", "<|image token|>"]
CONVOLUTION_FIRST = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
INDEXER = {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": REACH, "indexer_compress_ratio": 4}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
ROPE_BY_LAYER = {"rope_parameters": {"full_attention": ROPE}}
ALSO: dict[str, dict[str, Any]] = {
    "apertus1p5": {
        "image_token_offset": 280,
        "audio_token_offset": 296,
        "vision_config": {"codebook_size": 16},
        "audio_config": {"codebook_size": 16},
    },
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {token: 300 + n for n, token in enumerate(IMAGE_TOKENS)}},
    "cohere_compass": {"text_config": ROPE_BY_LAYER},
    "cohere_compass_text": ROPE_BY_LAYER,
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
    "emu3": {"vocabulary_map": {token: 300 + n for n, token in enumerate(IMAGE_TOKENS)}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "granite4_vision": {"deepstack_layer_map": [[0, 0]], "downsample_rate": "1/1", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": CONVOLUTION_FIRST,
    "lfm2_moe": CONVOLUTION_FIRST,
    "lfm2_vl": {"text_config": CONVOLUTION_FIRST},
    "mamba2": {"num_heads": 8},
    "nemotron_h_omni": {"vision_config": {"video_temporal_patch_size": 2}},
    "paddleocr_vl": {"text_config": {"rope_parameters": ROPE}},
    "paligemma": {"text_config": {"num_key_value_heads": 1}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 300},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "step3p7": {"text_config": {"sliding_window": REACH}},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
}


def tiny_tokenizer() -> PreTrainedTokenizerFast:
    """One token for each byte."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>")


def shrunk(config: PreTrainedConfig, depth: int, derive: bool, grouped: bool, ids: Iterator[int]) -> dict[str, Any]:
    """The settings to change. With `derive`, the class works out those that follow from others."""
    settings: dict[str, Any] = {}
    values = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    grouped &= "qk_rope_head_dim" not in values  # latent attention has a key head for each query head
    n_layers = next((value for name, value in values.items() if DEPTH.fullmatch(name) and type(value) is int), 0)
    by_layer = {name: value for name, value in values.items() if _is_list(value) and len(value) == n_layers > 3}
    kept = _one_layer_of_each_kind(list(by_layer.values()), n_layers, depth)
    for name, value in values.items():
        is_derived = getattr(type(config), name, None) is None
        if isinstance(value, PreTrainedConfig):
            settings[name] = shrunk(value, depth, derive, grouped, ids)
            settings[name] |= {"model_type": value.model_type} if value.model_type else {}
        elif name in by_layer and not (derive and is_derived):
            settings[name] = [_smaller(name, value[layer], grouped) for layer in kept]
        elif DEPTH.fullmatch(name) and type(value) is int:
            settings[name] = len(kept) if value == n_layers else min(value, depth)
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id"):
            settings[name] = ["pad", "bos", "eos"].index(name[:3])
        elif re.search(r"token_(id|index)$", name) and type(value) is int:
            settings[name] = next(ids)
        elif re.fullmatch(r"first_k_dense_replace|num_dense_layers|num_kv_shared_layers", name) and value:
            settings[name] = int("dense" in name)
        elif name == "rope_parameters" and value:
            settings[name] = _with_rope_sections(value, config)
        elif re.fullmatch(r"vision_feature_layers?", name):
            settings[name] = [0] * len(value) if _is_list(value) else -1
        elif name == "is_decoder":  # as its documentation asks of a BERT that is used as a language model
            settings[name] = True
        elif value is None and LEFT_OPEN.fullmatch(name):
            settings[name] = _smaller(name, 64, grouped)
        elif name == "head_dim" and "qk_rope_head_dim" in values:
            settings[name] = 8 if value == values["qk_rope_head_dim"] else 16  # the rotary part, or the whole head
        elif not (derive and is_derived) and (smaller := _smaller(name, value, grouped)) != value:
            settings[name] = smaller
    if by_number := config.to_dict().get("per_layer_config"):
        own = {int(layer): sizes for layer, sizes in by_number.items()}
        settings["per_layer_config"] = {
            new: {name: _smaller(name, value, grouped) for name, value in own[old].items()}
            for new, old in enumerate(kept)
            if old in own
        }
    return settings


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _smaller(name: str, value: Any, grouped: bool) -> Any:
    if _is_list(value):
        return type(value)(_smaller(name, each, grouped) for each in value)
    size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)), None)
    if type(value) is not int or size is None or LEFT_ALONE.fullmatch(name):
        return value
    return min(value, 4 if name.endswith("heads") and size == 2 and not grouped else size)


def _one_layer_of_each_kind(lists: list[Any], n_layers: int, depth: int) -> list[int]:
    firsts = {str([values[layer] for values in lists]): layer for layer in reversed(range(n_layers))}
    return sorted(
        list(dict.fromkeys([*sorted(firsts.values())[:6], *range(n_layers)]))[: max(depth, min(6, len(firsts)))]
    )


def _with_rope_sections(rope: dict[str, Any], config: PreTrainedConfig) -> dict[str, Any]:
    """A vision-language model shares each head's rotary frequencies among time, height and width."""
    if "mrope_section" not in {*rope, *(config.ignore_keys_at_rope_validation or ())}:
        return rope
    pairs = 4 if hasattr(config, "qk_rope_head_dim") else int(8 * rope.get("partial_rotary_factor", 1))
    return rope | {"mrope_section": [pairs // 3, pairs // 3, pairs - 2 * (pairs // 3)]}


def _merged(settings: dict[str, Any], more: dict[str, Any]) -> dict[str, Any]:
    parts = {name: settings[name] | more[name] for name in more.keys() & settings.keys() if name.endswith("_config")}
    return copy.deepcopy(settings | more | parts)  # a config changes what it is given


def build(architecture: str, settings: dict[str, Any]) -> PreTrainedModel:
    kind = getattr(transformers, CLASSES[architecture])
    settings = {**settings, "attn_implementation": "eager"}  # which the sweep compares with
    config = CONFIG_MAPPING[architecture](**settings)
    with torch.device("meta"):
        if (size := kind(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {size / 1e6:.0f}M weights")
    torch.manual_seed(0)
    model = kind(config).eval()
    for weight in model.parameters():  # zeros and small weights would hide a layer that is computed wrongly
        weight.data += 0.05 * torch.randn_like(weight)
    return model


def save_tiny_model(architecture: str, folder: Path) -> str | None:
    """Returns why transformers' own forward pass fails on its token ids, if it does. Raises if none can be built."""
    default = CONFIG_MAPPING[architecture]()
    model, errors, tokens = None, [], torch.arange(3, 43)[None]
    for depth, derive, grouped in product([2, 6], [False, True], [True, False]):
        built = None
        try:
            settings = shrunk(default, depth, derive, grouped, count(FIRST_UNUSED_TOKEN))
            built = build(architecture, _merged(settings, ALSO.get(architecture, {})))
            built(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False).logits.sum().backward()
        except Exception as error:
            errors.append((built is None, error))
            model = model or built
        else:
            model, errors = built, []
            break
    if model is None:
        raise errors[0][1]
    with suppress(AttributeError):
        model.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 258])
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return next((one_line(error) for unbuilt, error in errors if not unbuilt), None)


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]
