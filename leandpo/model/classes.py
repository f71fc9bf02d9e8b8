"""Which of transformers' classes a model opens in, and whether that class can be trained on text."""

import copy
import inspect
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from leandpo.errors import UserError, refuse_if

VISION_LANGUAGE = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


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
