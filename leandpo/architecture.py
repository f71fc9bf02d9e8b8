"""What can be read off any transformers model, whose families each name their parts differently."""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from leandpo.errors import UserError, refuse_if

NOT_TEXT = re.compile("vision|image|audio|vq|perceiver")  # in the key of a part's config
MOST_TOKENS = 4096  # in an example, unless max_length is given
VISION_LANGUAGE = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


# ---- The class that a model opens in


def text_only_class(config: PreTrainedConfig) -> str | None:
    """Some vision-language models have a second class, which leaves out all but the language layers."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    return causal if VISION_LANGUAGE.get(config.model_type, causal) != causal else None


def auto_class(config: PreTrainedConfig) -> Any:
    own_code = getattr(config, "auto_map", {})
    if AutoModelForImageTextToText.__name__ in own_code:
        return AutoModelForImageTextToText
    is_text_only = text_only_class(config) in (config.architectures or [])
    is_wrapper = config.model_type in VISION_LANGUAGE and not is_text_only
    is_wrapper &= AutoModelForCausalLM.__name__ not in own_code
    return AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM


def skeleton(config: PreTrainedConfig, trust_remote_code: bool, dtype: torch.dtype = torch.float32) -> PreTrainedModel:
    """The architecture without any weights."""
    try:
        with torch.device("meta"):
            config = copy.deepcopy(config)
            return auto_class(config).from_config(config, dtype=dtype, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        if reason.startswith("Unrecognized configuration class"):
            reason = f"transformers opens its type, {config.model_type}, neither as that nor as a vision-language model"
        raise UserError(f"cannot build {config.name_or_path} as a causal LM: {reason}") from None


def check_takes_text(model: PreTrainedModel, config: PreTrainedConfig) -> None:
    """What shows without weights. The probe finds the rest, once they are loaded."""
    parameters = inspect.signature(model.forward).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    others = [name for name in required if name not in ("input_ids", "attention_mask")]
    name = f"{type(model).__name__} cannot be trained"
    # Not by the model's copy of the config: a causal class drops the encoder, and unsets this.
    refuse_if(config.is_encoder_decoder, f"{name}: it is an encoder-decoder model")
    refuse_if(others, f"{name}: it needs {' and '.join(others)} beside the text")
    refuse_if(not hasattr(config.get_text_config(), "vocab_size"), f"{name}: it has no vocabulary to predict")
    is_reversible = any(hasattr(module, "backward_pass") for module in model.modules())
    refuse_if(is_reversible, f"{name}: its reversible layers have no backward pass with dropout off")


def no_new_tokens(model: PreTrainedModel) -> UserError:
    return UserError(f"{type(model).__name__} cannot take new tokens: use its own tokenizer and chat template")


# ---- Its sizes and parts


def max_positions(config: PreTrainedConfig) -> int | None:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # one longer example would rescale the positions of its whole micro-batch
        return rope["original_max_position_embeddings"]
    positions = getattr(config, "max_position_embeddings", None)
    return None if positions == -1 else positions  # which stands for no limit


def length_limit(max_length: int | None, *configs: PreTrainedConfig) -> int:
    """The most tokens in a prompt and its response, for a run with these models."""
    return max_length or min([MOST_TOKENS, *filter(None, map(max_positions, configs))])


def logit_scale_and_cap(config: PreTrainedConfig) -> tuple[float, float | None]:
    """What the model's own forward pass does to the head's output."""
    config = config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return scale * getattr(config, "lm_head_multiplier", 1), getattr(config, "final_logit_softcapping", None)


def head_sizes(config: PreTrainedConfig) -> tuple[int, int, int]:
    """The attention heads, the key/value heads and their size. A guess where layers differ or have no attention."""
    config = config.get_text_config()

    def size(name: str, default: int) -> int:
        value = vars(config).get(config.attribute_map.get(name, name))  # getattr raises where layers differ
        return value if type(value) is int and value > 0 else default

    heads = size("num_attention_heads", 4)
    key_heads = config.attn_config.kv_n_heads if config.model_type == "dbrx" else size("num_key_value_heads", heads)
    return heads, key_heads, size("head_dim", size("hidden_size", 64) // heads)


def cached_per_token(config: PreTrainedConfig) -> int:
    """The numbers in a KV cache."""
    _, key_heads, head_size = head_sizes(config)
    return 2 * getattr(config.get_text_config(), "num_hidden_layers", 1) * key_heads * head_size


def body_name(model: PreTrainedModel) -> str:
    """Of the part that turns token ids into hidden states: the innermost model that holds the embeddings."""
    embeddings = model.get_input_embeddings()
    name = next((name for name, module in model.named_modules() if module is embeddings), "")
    while name and not isinstance(model.get_submodule(name), PreTrainedModel):
        name = name.rpartition(".")[0]
    return name


def head_of(model: PreTrainedModel) -> Any:
    """Some wrappers leave it to the language model inside them to name it."""
    heads = (part.get_output_embeddings() for part in model.modules() if isinstance(part, PreTrainedModel))
    return next((head for head in heads if head is not None), None)


def hidden_size(model: PreTrainedModel) -> int:
    """Of the last hidden states, which in some models are narrower than the others."""
    return getattr(head_of(model), "in_features", None) or getattr(model.config.get_text_config(), "hidden_size", 0)


def other_parts(model: PreTrainedModel) -> list[nn.Module]:
    """What text never reaches in a vision-language model, such as its vision tower and projector."""
    body, head = model.get_submodule(body_name(model)), head_of(model)
    other_configs = [getattr(model.config, key, None) for key in model.config.sub_configs if NOT_TEXT.search(key)]

    def inside(module: nn.Module, is_language: bool) -> Iterator[nn.Module]:
        for child in module.children():
            if {body, head} & set(child.modules()):
                yield from inside(child, is_language or child in (body, head))
            elif not is_language or (isinstance(child, PreTrainedModel) and child.config in other_configs):
                yield child
            else:  # older wrappers keep their towers in the body
                yield from inside(child, is_language)

    return list(inside(model, is_language=model is body or not _is_wrapper(model)))


def language_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    others = {module for part in other_parts(model) for module in part.modules()}
    return {name: module for name, module in model.named_modules() if module not in others}


def recurrent_layers(model: PreTrainedModel) -> list[Any]:
    """A hybrid's. In every family they hold a short convolution."""
    modules = language_modules(model).values()
    return [module for module in modules if any(isinstance(child, nn.Conv1d) for child in module.children())]


def language_weights(model: PreTrainedModel) -> set[nn.Parameter]:
    """Those that full training changes. What a wrapper itself holds is for images, such as the mark of a row's end."""
    wrappers = {module for module in model.modules() if _is_wrapper(module)} - {model.get_submodule(body_name(model))}
    modules = set(language_modules(model).values()) - wrappers
    return {weight for module in modules for weight in module.parameters(recurse=False)}


def trained_weights(model: PreTrainedModel, pattern: str | None, has_new_tokens: bool = False) -> set[nn.Parameter]:
    """Those of the language layers with a name that `model.trainable` finds. A tied weight has several names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    try:
        found = {weight for name, weight in named.items() if re.search(str(pattern or ""), name)}
    except re.error as error:
        raise UserError(f"model.trainable={pattern} is not a regular expression: {error}") from None
    if not (trained := found & language_weights(model)):
        raise UserError(f"model.trainable={pattern} matches no weight. They have names such as {list(named)[-3]}")
    embeddings = (model.get_input_embeddings(), head_of(model)) if has_new_tokens else ()  # or none could be learnt
    return trained.union(*(layer.parameters() for layer in embeddings))


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and module.config.get_text_config() is not module.config


def find_blocks(model: PreTrainedModel, block_name: str | None) -> list[nn.Module]:
    """The language model's transformer blocks: the units of loading, sharding and recomputation."""
    names, modules = [block_name] if block_name else model._no_split_modules or [], language_modules(model).values()
    blocks = [module for module in modules if type(module).__name__ in names]
    if not blocks and block_name:
        raise UserError(f"model.block_name={block_name} is not a layer of {type(model).__name__}; leave it out")
    if not blocks:  # a model with its own code may not name them
        lists = [module for module in modules if isinstance(module, nn.ModuleList)]
        blocks = list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=[]))
    # Moving or sharding one that shares a weight with the rest of the model would untie the two.
    uses = _uses_of_weights(model)
    blocks = [block for block in blocks if _uses_of_weights(block).items() <= uses.items()]
    nested = {inner for block in blocks for inner in block.modules() if inner is not block}
    return [block for block in blocks if block not in nested]


def _uses_of_weights(module: nn.Module) -> Counter[int]:
    return Counter(id(weight) for _, weight in module.named_parameters(remove_duplicate=False))


def modules_outside(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The embeddings, the final norm, the head and whatever holds them."""
    inside = {module for block in blocks for module in block.modules()}
    return [module for module in model.modules() if module not in inside]


def is_linear(name: str, module: nn.Module) -> bool:
    """Whether a layer may be adapted or quantised. Not routers: a small change to one moves tokens to other experts."""
    if {"router", "gate"} & set(name.split(".")):
        return False
    return isinstance(module, Conv1D) or (isinstance(module, nn.Linear) and _maps_like_linear(module))


def _maps_like_linear(layer: nn.Linear) -> bool:
    """A subclass may use its weight otherwise, such as for one product in each group of heads."""
    if type(layer).forward is nn.Linear.forward:
        return True
    weights = {name: torch.empty(weight.shape, device="meta") for name, weight in layer.named_parameters()}
    try:
        output = torch.func.functional_call(layer, weights, torch.empty(1, 3, layer.in_features, device="meta"))
        return output.shape == (1, 3, layer.out_features)
    except Exception:  # unknown layers fail in unknown ways
        return False
