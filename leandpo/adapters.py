"""LoRA and QLoRA. peft and bitsandbytes are optional, so they are imported where they are used."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from leandpo.errors import UserError
from leandpo.models import find_blocks
from leandpo.parallel import local
from leandpo.sources import ADAPTER_CONFIG, checkpoint_info

PREFIX = "base_model.model."  # of the names in peft's files


def require(*packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise UserError(f'adapters need {" and ".join(missing)}: in the checkout, run pip install ".[adapters]"')


def _is_linear(name: str, module: nn.Module) -> bool:
    """Routers are left alone: a small change to one moves tokens to other experts."""
    return isinstance(module, nn.Linear | Conv1D) and not {"router", "gate"} & set(name.split("."))


def find_targets(model: Any, wanted: Any) -> list[str]:
    """The layers to adapt, by full name. peft's own all-linear takes routers and experts, and it skips misspellings."""
    inside = {module for block in find_blocks(model, None) for module in block.modules()}
    layers = [name for name, module in model.named_modules() if module in inside and _is_linear(name, module)]
    if wanted == "all-linear":
        return [name for name in layers if "experts" not in name.split(".")]
    names = list(wanted) if isinstance(wanted, ListConfig) and wanted else [wanted]
    for name in names:
        if not any(layer.endswith(f".{name}") for layer in layers):
            known = ", ".join(sorted({layer.rpartition(".")[2] for layer in layers}))
            raise UserError(f"adapter.target_modules: no layer named {name}; the blocks' linear layers are {known}")
    return [layer for layer in layers if any(layer.endswith(f".{name}") for name in names)]


def check_start(model: Any, adapter: DictConfig, start: str | None) -> None:
    """A run goes on training the adapter that it starts from, so its config has to describe that one."""
    targets = find_targets(model, adapter.target_modules)
    if start is None:
        return
    saved = json.loads((Path(start) / ADAPTER_CONFIG).read_text())
    if saved["peft_type"] != "LORA" or saved.get("use_dora"):
        raise UserError(f"{start} is not a plain LoRA adapter: merge it with merge.py, and start from the result")
    if (saved["r"], saved["lora_alpha"]) != (adapter.r, adapter.alpha):
        raise UserError(f"to go on training {start}, set adapter.r={saved['r']} adapter.alpha={saved['lora_alpha']}")
    adapted = {name.removeprefix(PREFIX).partition(".lora_")[0] for name in _saved_weights(start) if ".lora_" in name}
    if adapter.target_modules != "all-linear" and adapted != set(targets):
        raise UserError(f"{start} adapts other layers than adapter.target_modules names: leave that key out")
    if bool(checkpoint_info(Path(start)).get("quantized_from")) != (adapter.name == "qlora"):
        print(f"{start} was not trained with adapter={adapter.name} here: the base under it may be rounded otherwise.")


def _saved_weights(folder: str) -> dict[str, Tensor]:
    from peft import load_peft_weights

    try:
        return load_peft_weights(folder, device="cpu", local_files_only=True)
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"cannot read the adapter in {folder}: {str(error).splitlines()[0]}") from None


def _load(model: Any, folder: str, **options: Any) -> Any:
    from peft import PeftModel, get_peft_model_state_dict

    saved = {name for name in _saved_weights(folder) if ".lora_" in name}
    try:
        wrapper = PeftModel.from_pretrained(model, folder, torch_device="cpu", **options)
        placed = {name for name in get_peft_model_state_dict(wrapper, save_embedding_layers=False) if ".lora_" in name}
    except (ValueError, RuntimeError):
        placed = None
    if placed is None or len(placed) != len(saved):  # peft only warns of layers that one side lacks
        raise UserError(f"the adapter in {folder} was made for another model than this {type(model).__name__}")
    return wrapper


def add_adapter(model: Any, adapter: DictConfig, start: str | None, has_new_tokens: bool) -> Any:
    """Put trainable adapters into the model, new or from the folder `start`. Returns peft's wrapper, for saving."""
    import peft

    if start is None:
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=adapter.r,
            lora_alpha=adapter.alpha,
            target_modules=find_targets(model, adapter.target_modules),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
    else:
        settings = peft.LoraConfig.from_pretrained(start)
    settings.lora_dropout = adapter.dropout
    # With frozen embeddings the model could never learn to write a new token. Those that a start adapter brings
    # have to be saved with the next one.
    brought = start and not settings.modules_to_save and any(".lora_" not in name for name in _saved_weights(start))
    trains_embeddings = adapter.train_embeddings or has_new_tokens or brought
    layers = [model.get_input_embeddings(), model.get_output_embeddings()] if trains_embeddings else []
    for layer in layers:
        layer.float()  # bfloat16 would lose most of their updates
    wrapper = _load(model, start, is_trainable=True, config=settings) if start else peft.get_peft_model(model, settings)
    for layer in layers:
        layer.requires_grad_()
    return wrapper.eval()


def merge_adapter(model: Any, folder: str) -> Any:
    """A QLoRA adapter was trained on the 4-bit rounding of its base, so that is what it is merged into."""
    if dtype := checkpoint_info(Path(folder)).get("quantized_from"):
        require("bitsandbytes")
        from bitsandbytes.functional import dequantize_4bit

        for block in find_blocks(model.requires_grad_(False), None):
            for _, module, key in _quantizable(block):
                weight = module.get_parameter(key).T if isinstance(module, Conv1D) else module.get_parameter(key)
                weight.copy_(dequantize_4bit(*_to_nf4(weight, getattr(torch, dtype))))
    return _load(model, folder).merge_and_unload().eval()


def _quantizable(block: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The frozen weights of linear layers, and of experts, which are stacked in bare parameters."""
    for name, module in list(block.named_modules()):
        for key, weight in list(module.named_parameters(recurse=False)):
            is_matrix = weight.ndim > 1 and "bias" not in key
            if is_matrix and not weight.requires_grad and (_is_linear(name, module) or "experts" in name.split(".")):
                yield name, module, key


def _to_nf4(weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, Any]:
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(weight.detach().to(dtype).contiguous(), compress_statistics=True, quant_type="nf4")


def quantize(block: nn.Module, compute_dtype: torch.dtype) -> None:
    """Store a block's frozen matrices as 4-bit NF4, in plain bytes that FSDP can shard."""
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    for name, module, key in _quantizable(block):
        if _is_linear(name, module):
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


def set_dropout(model: nn.Module, active: bool) -> None:
    """The adapters' dropout, which is the only kind that ever runs."""
    for name, module in model.named_modules():
        if name.endswith("lora_dropout"):
            module.train(active)


@contextmanager
def as_at_start(model: nn.Module, weights: Sequence[Tensor], start: list[Tensor]) -> Iterator[None]:
    """Put the adapters' first weights back for a while: a live reference that needs no second base."""
    had_dropout = any(module.training for name, module in model.named_modules() if name.endswith("lora_dropout"))
    shards = [local(weight.detach()) for weight in weights]
    trained = [shard.clone() for shard in shards]

    def overwrite(values: list[Tensor]) -> None:
        if shards[0].is_pinned():  # offloaded: the GPU may still be copying from them
            torch.cuda.synchronize()
        torch._foreach_copy_(shards, values)

    set_dropout(model, False)
    overwrite(start)
    yield
    overwrite(trained)
    set_dropout(model, had_dropout)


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
