"""LoRA and QLoRA. peft and bitsandbytes are optional, so they are imported where they are used."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from leandpo import devices
from leandpo.architecture import find_blocks, head_of, is_linear, language_modules, trained_weights
from leandpo.errors import UserError, require
from leandpo.examples import Example
from leandpo.files import read_json
from leandpo.logprobs import Scorer
from leandpo.model.checkpoint_info import ADAPTER_CONFIG, checkpoint_info
from leandpo.model.weights import PEFT_PREFIX as PREFIX, Source
from leandpo.parallel import local
from leandpo.reference import Reference, ReferenceScores

# peft refuses their out_proj, whose weight a fused kernel reads past any adapter.
STATE_SPACE = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def has_adapter(config: DictConfig) -> bool:
    return config.adapter.name != "none"


def is_quantized(config: DictConfig) -> bool:
    return config.adapter.name == "qlora"


def require_packages(config: DictConfig, source: Source) -> None:
    if has_adapter(config) or source.adapter:
        require("adapters", "peft", *(["bitsandbytes"] if is_quantized(config) else []))


def adapter_identity(config: DictConfig, source: Source | None) -> tuple[bool, str | bool]:
    """What a run's adapter setting does to a frozen model's outputs. Stored caches are keyed by it."""
    return is_quantized(config), bool(source and source.adapter) and config.adapter.name


def import_peft() -> Any:
    """It imports bitsandbytes, which on some CPUs would ask the hub for a kernel that it can do without."""
    if "bitsandbytes" not in sys.modules:
        hub_kernels = ModuleType("kernels")
        vars(hub_kernels)["get_kernel"] = lambda *_, **__: SimpleNamespace(gemm_4bit_forward=None)
        real, sys.modules["kernels"] = sys.modules.get("kernels"), hub_kernels
        try:
            with suppress(ModuleNotFoundError):
                import_module("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            sys.modules |= {"kernels": real} if real else {}
    return import_module("peft")


def find_targets(model: PreTrainedModel, wanted: Any) -> list[str]:
    """The layers to adapt, by full name. peft's own all-linear takes routers and experts, and it skips misspellings."""
    inside = {module for block in find_blocks(model, None) for module in block.modules()}
    layers = [name for name, module in model.named_modules() if module in inside and is_linear(name, module)]
    if model.config.model_type in STATE_SPACE:
        layers = [name for name in layers if not name.endswith(".out_proj")]
    if wanted == "all-linear":
        return [name for name in layers if "experts" not in name.split(".")]
    names = list(wanted) if isinstance(wanted, ListConfig) and wanted else [wanted]
    for name in names:
        if not any(layer.endswith(f".{name}") for layer in layers):
            known = ", ".join(sorted({layer.rpartition(".")[2] for layer in layers}))
            raise UserError(f"adapter.target_modules: no layer named {name}; the blocks' linear layers are {known}")
    return [layer for layer in layers if any(layer.endswith(f".{name}") for name in names)]


def count_trained(config: DictConfig, skeleton: Any, trains_new_tokens: bool) -> int:
    if not has_adapter(config):
        return sum(weight.numel() for weight in trained_weights(skeleton, config.model.trainable, trains_new_tokens))
    targets = find_targets(skeleton, config.adapter.target_modules)
    count = sum(config.adapter.r * sum(skeleton.get_submodule(name).weight.shape) for name in targets)
    if config.adapter.train_embeddings or trains_new_tokens:
        count += sum(weight.numel() for weight in {skeleton.get_input_embeddings().weight, head_of(skeleton).weight})
    return count


def check_start(model: PreTrainedModel, adapter: DictConfig, start: str | None) -> None:
    """A run goes on training the adapter that it starts from, so its config has to describe that one."""
    targets = find_targets(model, adapter.target_modules)
    if start is None:
        return
    saved = read_json(Path(start) / ADAPTER_CONFIG)
    if saved["peft_type"] != "LORA" or saved.get("use_dora"):
        raise UserError(f"{start} is not a plain LoRA adapter: merge it with merge.py, and start from the result")
    if (saved["r"], saved["lora_alpha"]) != (adapter.r, adapter.alpha):
        raise UserError(f"to go on training {start}, set adapter.r={saved['r']} adapter.alpha={saved['lora_alpha']}")
    adapted = {name.removeprefix(PREFIX).partition(".lora_")[0] for name in _saved_weights(start) if ".lora_" in name}
    adapted -= dict(model.named_modules()).keys() - language_modules(model).keys()  # text never reaches those
    if adapter.target_modules != "all-linear" and adapted != set(targets):
        raise UserError(f"{start} adapts other layers than adapter.target_modules names: leave that key out")


def note_other_rounding(adapter: DictConfig, folder: str) -> None:
    """In an adapter run, every model's base is in 4 bits or none is."""
    if bool(checkpoint_info(Path(folder)).get("quantized_from")) != (adapter.name == "qlora"):
        print(f"{folder} was not trained with adapter={adapter.name} here: the base under it may be rounded otherwise.")


def _saved_weights(folder: str) -> dict[str, Tensor]:
    try:
        return import_peft().load_peft_weights(folder, device="cpu", local_files_only=True)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"cannot read the adapter in {folder}: {str(error).splitlines()[0]}") from None


def _load(model: PreTrainedModel, folder: str, **options: Any) -> Any:
    peft = import_peft()
    if read_json(Path(folder) / ADAPTER_CONFIG).get("megatron_config"):  # peft would import any module that it names
        raise UserError(f"the adapter in {folder} was made for Megatron's layers")
    saved = {name: weight for name, weight in _saved_weights(folder).items() if ".lora_" in name}
    try:
        wrapper = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu", **options)
        state = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
        placed = {name for name in state if ".lora_" in name}
    except (ValueError, RuntimeError):
        placed = None
    if placed is None or len(placed) != len(saved):  # peft only warns of layers that one side lacks
        raise UserError(f"the adapter in {folder} was made for another model than this {type(model).__name__}")
    for name in saved.keys() & placed:
        ours, theirs = state[name].float(), saved[name].float()
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, 1e-2, 1e-6, equal_nan=True):
            raise UserError(f"peft loses weights of the adapter in {folder} in a {type(model).__name__}")
    return wrapper


def add_adapter(model: PreTrainedModel, adapter: DictConfig, start: str | None, has_new_tokens: bool) -> Any:
    """Put trainable adapters into the model, new or from the folder `start`. Returns peft's wrapper, for saving."""
    peft = import_peft()
    if start is None:
        targets = find_targets(model, adapter.target_modules)
        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=adapter.r, lora_alpha=adapter.alpha, target_modules=targets)
        settings.fan_in_fan_out = any(isinstance(module, Conv1D) for module in model.modules())
    else:
        settings = peft.LoraConfig.from_pretrained(start)
    settings.lora_dropout = adapter.dropout
    # With frozen embeddings the model could never learn to write a new token. Those that a start adapter brings
    # have to be saved with the next one.
    trains_embeddings = adapter.train_embeddings or has_new_tokens
    if start and not settings.modules_to_save:
        trains_embeddings |= any(".lora_" not in name for name in _saved_weights(start))
    layers = [model.get_input_embeddings(), head_of(model)] if trains_embeddings else []
    for layer in layers:
        layer.float()  # bfloat16 would lose most of their updates
    wrapper = _load(model, start, is_trainable=True, config=settings) if start else peft.get_peft_model(model, settings)
    # peft renames an adapter's weights as it would the base's, and for some models then drops them with a warning.
    state = {} if start else peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    if state and peft.set_peft_model_state_dict(wrapper, state).unexpected_keys:
        raise UserError(f"peft could not read back an adapter of {type(model).__name__}: train it with adapter=none")
    for layer in layers:
        layer.requires_grad_()
    if any(name.endswith(".experts") for name, _ in model.named_modules()):
        # peft shortens a long list to names such as up_proj, which it takes for the stacked experts when it reads them.
        wrapper.active_peft_config.target_modules = set(wrapper.base_model.targeted_module_names)
    return wrapper.eval()


def merge_adapter(model: PreTrainedModel, folder: str) -> PreTrainedModel:
    """A QLoRA adapter was trained on the 4-bit rounding of its base, so that is what it is merged into."""
    import_peft()  # before rounding imports bitsandbytes
    if dtype := checkpoint_info(Path(folder)).get("quantized_from"):
        require("adapters", "bitsandbytes")
        round_to_4_bits(model, getattr(torch, dtype))
    wrapper = _load(model, folder)
    untie_for(model, folder)
    return wrapper.merge_and_unload().eval()


def untie_for(model: PreTrainedModel, folder: str) -> None:
    """Merged into one of two tied weights, an adapter would change the other too."""
    saved, layers = read_json(Path(folder) / ADAPTER_CONFIG), (model.get_input_embeddings(), head_of(model))
    names = [name for name, module in model.named_modules() if module in layers]
    own_weights = tuple(f"{PREFIX}{name}.lora_" for name in names)  # peft keeps trainable tokens tied
    is_adapted = any(key.startswith(own_weights) for key in _saved_weights(folder))
    is_replaced = any(name.endswith(tuple(saved.get("modules_to_save") or ())) for name in names)
    if (is_adapted or is_replaced) and model.config.tie_word_embeddings:
        head = getattr(layers[1], "base_layer", layers[1])
        head._parameters["weight"] = nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False


@contextmanager
def dropout(model: nn.Module, active: bool) -> Iterator[None]:
    """The adapters' dropout, which is the only kind that ever runs."""
    layers = nn.ModuleList(module for name, module in model.named_modules() if name.endswith("lora_dropout"))
    was_active = any(layer.training for layer in layers)
    layers.train(active)
    try:
        yield
    finally:
        layers.train(was_active)


class StartAdapters(Reference):
    """A live reference that needs no second base: the policy, with its adapters' first weights put back."""

    forward_passes = 1

    def __init__(self, policy: Scorer, weights: Iterable[Tensor]) -> None:
        self.policy, self.weights = policy, list(weights)
        self.start = [local(weight.detach()).clone() for weight in self.weights]

    def score(self, examples: Sequence[Example], keep_logits: bool) -> ReferenceScores:
        shards = [local(weight.detach()) for weight in self.weights]
        trained = [shard.clone() for shard in shards]
        try:
            devices.wait_until_copied(shards[0])
            torch._foreach_copy_(shards, self.start)
            with dropout(self.policy, active=False):
                return self.policy(examples, keep_logits=keep_logits)
        finally:  # a fork may catch an error, such as running out of memory, and go on
            devices.wait_until_copied(shards[0])
            torch._foreach_copy_(shards, trained)


def save_adapter(wrapper: Any, state: dict[str, Tensor], folder: Path, base: str) -> None:
    wrapper.active_peft_config.base_model_name_or_path = base
    with_embeddings = any(".lora_" not in name and "modules_to_save" not in name for name in state)
    prefixed = {PREFIX + name: weight for name, weight in state.items()}
    wrapper.save_pretrained(folder, state_dict=prefixed, save_embedding_layers=with_embeddings)


def read_adapter(folder: Path, names: Iterable[str]) -> dict[str, Tensor]:
    """Those of the named weights that the folder holds. peft's files leave out the adapter's own name."""
    saved = _saved_weights(str(folder))
    keys = {name: PREFIX + name.replace(".modules_to_save", "").replace(".default", "") for name in names}
    return {name: saved[key] for name, key in keys.items() if key in saved}


# ---- QLoRA's 4-bit base


def _quantizable(block: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The frozen weights of linear layers, and of experts, which are stacked in bare parameters."""
    for name, module in list(block.named_modules()):
        for key, weight in list(module.named_parameters(recurse=False)):
            is_matrix = weight.ndim > 1 and "bias" not in key
            is_base = not weight.requires_grad and "lora_" not in name  # a reference's adapters are frozen too
            is_read_raw = re.search(r"(mixer|mamba)\.dt_proj", name)  # Mamba multiplies by it without calling the layer
            if is_matrix and is_base and not is_read_raw and (is_linear(name, module) or "experts" in name.split(".")):
                yield name, module, key


def _to_nf4(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Any]:
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(weight.detach().to(dtype).contiguous(), compress_statistics=True, quant_type="nf4")


def quantize(block: nn.Module, compute_dtype: torch.dtype) -> None:
    """Store a block's frozen matrices as 4-bit NF4, in plain bytes that FSDP can shard."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for name, module, key in _quantizable(block):
        if is_linear(name, module):
            block.set_submodule(name, Linear4bit(module, compute_dtype))
        else:
            module.register_parameter(key, nn.Parameter(module.get_parameter(key).to(compute_dtype), False))
            replace_parameter_4bit(module, key, compress_statistics=True, quant_type="nf4")
    for name, module in block.named_modules():
        # DBRX reads its stacked weights once per expert, and would keep a dequantised copy of the stack for each.
        if name.rpartition(".")[2] == "experts":
            module.forward = parametrize.cached()(module.forward)  # type: ignore[method-assign]


class Linear4bit(nn.Module):
    """bitsandbytes' own layer can rewrite its weight and bias in place as it runs, behind the back of FSDP."""

    def __init__(self, layer: Any, compute_dtype: torch.dtype) -> None:
        super().__init__()
        packed, self.quant_state = _to_nf4(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, compute_dtype)
        self.weight, self.bias = nn.Parameter(packed, requires_grad=False), layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        dtype = self.quant_state.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return matmul_4bit(inputs.to(dtype), self.weight, self.quant_state, bias=bias)


def round_to_4_bits(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Leave plain weights with the values that `quantize` would compute with."""
    from bitsandbytes.functional import dequantize_4bit

    for block in find_blocks(model.requires_grad_(False), None):
        for _, module, key in _quantizable(block):
            weight = module.get_parameter(key).T if isinstance(module, Conv1D) else module.get_parameter(key)
            weight.copy_(dequantize_4bit(*_to_nf4(weight, dtype)))
