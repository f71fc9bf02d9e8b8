"""Split a model's layers over a group of workers as DTensors, by the plan that transformers ships with the model.

transformers applies a plan while it loads. Here it is applied a block at a time, so that it combines with adapters
and with FSDP. Some plans give wrong gradients: `plan_of` mends the known ones, and `check_gradients` looks for others.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import transformers
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate
from transformers import PreTrainedModel
from transformers.distributed import tensor_parallel

from leandpo.architecture import other_parts
from leandpo.errors import UserError, refuse_if
from leandpo.model.adapters import is_quantized
from leandpo.parallel import World, gather, local, n_copies

STYLES = tensor_parallel.ALL_PARALLEL_STYLES
# Older versions cannot gather the logits of a vocabulary that the workers do not divide.
SPLITS_ANY_VOCABULARY = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27)
EXPERTS, SUMMED = "ep_dispatch_experts", "replicated_with_grad_allreduce"
# Layers that stay whole but see only a worker's heads or columns, by the split layer whose output they take.
FED_BY = {
    **dict.fromkeys(["q_norm", "q_layernorm", "query_layernorm"], "q_proj"),
    **dict.fromkeys(["k_norm", "k_layernorm", "key_layernorm"], "k_proj"),
    "act_fn": "up_proj",
}


def plan_of(model: PreTrainedModel) -> dict[str, str]:
    """Styles by module or parameter name, with * for layer numbers. Each expert goes whole to one worker."""
    experts = [name for name, style in getattr(model, "ep_plan", {}).items() if style == EXPERTS]
    # The unit_ styles copy heads that do not divide among the workers, which check_plan refuses.
    plan = {name: style.removeprefix("unit_") for name, style in model.tp_plan.items()}
    plan = {name: style for name, style in plan.items() if not name.startswith(tuple(experts))}
    plan |= dict.fromkeys(experts, EXPERTS)
    names = {module: _generic(name) for name, module in model.named_modules()}
    for module, name in names.items():
        parent, _, own = name.rpartition(".")
        if own in FED_BY and plan.get(f"{parent}.{FED_BY[own]}") == "colwise" and list(module.parameters()):
            plan.setdefault(name, SUMMED)
    whole = [names[part] for part in other_parts(model)]
    # Gemma 3n's MLP takes a mean and a deviation over all of its columns.
    whole += [name for module, name in names.items() if getattr(module, "activation_sparsity", 0)]
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head and embeddings.weight is head.weight and not {names[embeddings], names[head]} <= plan.keys():
        whole += [names[embeddings], names[head]]  # splitting only one would untie them
    return {name: style for name, style in plan.items() if not any(f"{name}.".startswith(f"{each}.") for each in whole)}


def check_settings(config: DictConfig, tp_size: int, n_workers: int) -> None:
    if is_quantized(config):
        raise UserError("4-bit weights cannot be split by tensor parallelism: use trainer=FSDPTrainer or adapter=lora")
    refuse_if(config.compile, "compile=true does not work with tensor parallelism: use trainer=FSDPTrainer")
    if type(tp_size) is not int or tp_size < 1 or n_workers % tp_size:
        raise UserError(f"trainer.tp_size={tp_size} does not divide the number of workers, which is {n_workers}")


def check_plan(model: PreTrainedModel, tp_size: int) -> None:
    plan, config = plan_of(model), model.config.get_text_config()
    if not any("*" in name for name in plan):
        raise UserError(f"{type(model).__name__} ships no tensor-parallel plan for its layers: use trainer=FSDPTrainer")
    if config.model_type == "cohere" and config.use_qk_norm:
        raise UserError("Cohere's tensor-parallel plan leaves out its per-head norms: use trainer=FSDPTrainer")
    if "moe_tp_experts" in plan.values():
        raise UserError("this transformers cannot split these experts: upgrade it, or use trainer=FSDPTrainer")
    counts = {"attention heads": config.num_attention_heads}
    counts["key/value heads"] = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    for name, module in model.named_modules():
        if plan.get(_generic(name)) == EXPERTS:
            counts["experts"] = module.num_experts
    for what, count in counts.items():
        if count % tp_size:
            sizes = [n for n in range(2, count + 1) if all(other % n == 0 for other in counts.values())]
            other_size = f"trainer.tp_size={' or '.join(map(str, sizes))}, or " if sizes else ""
            raise UserError(f"{count} {what} cannot be split {tp_size} ways: use {other_size}trainer=FSDPTrainer")


def _generic(name: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)


def split_layers(model: PreTrainedModel, modules: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """Apply the model's plan to some of its modules."""
    plan, config = plan_of(model), model.config.get_text_config()
    if not SPLITS_ANY_VOCABULARY and len(model.get_output_embeddings().weight) % mesh.size():
        plan = {name: style for name, style in plan.items() if "*" in name}  # the embeddings and head stay whole
    names = {module: _generic(name) for name, module in model.named_modules()}
    pieces: dict[Tensor, Any] = {}  # by whole weight, so that tied weights stay tied

    def apply(rule: Callable, *arguments: Any) -> None:
        takes_config = "config" in inspect.signature(rule).parameters  # not in older versions
        rule(*arguments, mesh, **({"config": config} if takes_config else {}))

    def split(module: nn.Module, key: str, style: str) -> None:
        whole = module.get_parameter(key)
        if whole not in pieces:
            apply(STYLES[style].shard_param, module, key)
            pieces[whole] = module.get_parameter(key)
        module.register_parameter(key, pieces[whole])

    for module in modules:
        for key, _ in list(module.named_parameters(recurse=False)):
            if style := plan.get(f"{names[module]}.{key}"):
                split(module, key, style)
        style = plan.get(names[module])
        if style == EXPERTS:
            from transformers.distributed import expert_parallel  # older versions have neither it nor this style

            for name, _ in list(module.named_parameters()):
                owner, _, key = name.rpartition(".")
                if not owner or f"{names[module]}.{name}" in model.ep_plan:  # such as a norm for each expert
                    STYLES["grouped_gemm"].shard_param(module.get_submodule(owner), key, mesh)
            by_expert = expert_parallel.EpDispatchExpertsParallel()
            by_expert.install_forward(module, mesh, tp_mesh=mesh, ep_implementation="all_reduce")
        elif style == SUMMED:
            _sum_weight_gradients(module, mesh)
        elif style is not None:
            for layer in _layers_to_split(module, style):
                for key, _ in list(layer.named_parameters(recurse=False)):
                    split(layer, key, style)
                apply(STYLES[style].install_forward, layer)


def _layers_to_split(module: Any, style: str) -> list[nn.Module]:
    """Of a LoRA layer's two factors, only the one that meets the split dimension is split."""
    if not hasattr(module, "lora_A") or not ("colwise" in style or "rowwise" in style):
        return [module]
    return [module.base_layer, *(module.lora_B if "colwise" in style else module.lora_A).values()]


def _sum_weight_gradients(module: nn.Module, mesh: DeviceMesh) -> None:
    """For a whole weight that sees only this worker's heads, such as a per-head norm.

    transformers' own rule sums the accumulated gradient, which counts earlier micro-batches again.
    """
    forward = module.forward

    def forward_with_summed_gradients(*args: Any, **kwargs: Any) -> Any:
        weights = dict(module.named_parameters(recurse=False))
        for key, weight in weights.items():
            whole = DTensor.from_local(weight, mesh, [Replicate()], run_check=False)
            module._parameters[key] = whole.to_local(grad_placements=[Partial()])  # type: ignore[assignment]
        try:
            return forward(*args, **kwargs)
        finally:
            module._parameters.update(weights)

    module.forward = forward_with_summed_gradients  # type: ignore[method-assign]


@torch.no_grad()
def check_gradients(weights: Mapping[str, Tensor], world: World) -> set[str]:
    """A weight that every worker of a group holds has the same gradient on each, unless the plan overlooks it.

    Returns the weights that need no more checking. A gradient of zero shows nothing, as on LoRA's first update.
    """
    sizes = {}
    for name, weight in weights.items():
        if weight.grad is not None and n_copies(weight) > 1:
            own = local(weight.grad).to(world.device, torch.float32)
            mean = own / world.tp_size
            dist.all_reduce(mean, group=world.mesh.get_group("tp"))
            sizes[name] = float((own - mean).norm()), float(mean.norm())
    # GPU kernels round differently each time, and some gradients are nothing but rounding.
    rounding = 1e-4 * max((size for _, size in sizes.values()), default=0)
    partial = [name for name, (difference, size) in sizes.items() if difference > 0.1 * size + rounding]
    if wrong := next((names[-1] for names in gather(partial) if names), None):
        raise UserError(f"this model's tensor-parallel plan gives {wrong} a wrong gradient: use trainer=FSDPTrainer")
    shown = {name for name, weight in weights.items() if n_copies(weight) == 1 or any(sizes.get(name, ()))}
    return set().union(*gather(shown))
