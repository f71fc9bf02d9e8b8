"""LoRA and QLoRA: against peft's and bitsandbytes' own models, under sharding, and in the recipes."""

import json
import math
import shutil
import weakref

import helpers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from bitsandbytes import functional
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from helpers import assert_same_run, plain_logps, plain_model, relative_error
from own_code_model import OwnConfig, OwnModel
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from resuming import FSDP, TP, assert_identical, cut_back
from scoring import probed_scorer, random_examples, slow
from transformers import BitsAndBytesConfig

import trainers
from leandpo.errors import UserError
from leandpo.model import adapters, loading
from leandpo.parallel import local
from merge import merge

LN2 = math.log(2)


def library_base(folder, adapter):
    """The base as transformers and bitsandbytes load it, which leaves the experts to be quantised by hand."""
    if adapter == "lora":
        return plain_model(folder)
    nf4 = dict(bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, llm_int8_skip_modules=["lm_head"])
    model = plain_model(folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True, **nf4))
    for name, module in list(model.named_modules()):
        module.support_avx512bf16_for_cpu = False  # that route repacks the weights for inference only
        for key in ["gate_up_proj", "down_proj"] if name.endswith("experts") else []:
            replace_parameter_4bit(module, key, compress_statistics=True, quant_type="nf4")
    return model


def assert_same_adapters(actual, expected):
    """The B matrices start at zero, so they are all change."""
    assert_same_run(actual, expected, start={})
    trained = [{name: value for name, value in run.weights().items() if "lora_B" in name} for run in (actual, expected)]
    assert relative_error(*trained) < 1e-4


def summed_logps(model, examples, side=0):
    return torch.stack([plain_logps(model, e.prompt, e.responses[side]).sum() for e in examples])


@pytest.mark.parametrize(
    "adapter, architecture", [("lora", "llama"), ("qlora", "gpt2"), slow("qlora", "gpt_neox"), slow("qlora", "mixtral")]
)
def test_dpo_from_an_sft_adapter_equals_a_plain_peft_loop(adapter, architecture, run, arguments, tiny, tmp_path):
    """The reference is the base with the SFT adapter, and stays so."""
    settings = [f"adapter={adapter}", f"model.name_or_path={tiny(architecture)}"]
    start = run(*settings, "loss=sft", "lr=0.005").folder / "LATEST"
    settings += [f"model.archive={start}", "batch_size=15", "n_epochs=3", "lr=0.05"]
    dpo, data = run(*settings), helpers.data_of(arguments())

    model = PeftModel.from_pretrained(library_base(tiny(architecture), adapter), start, is_trainable=True).eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses, reference = [], None
    for _ in range(3):
        margins = summed_logps(model, data.train, 0) - summed_logps(model, data.train, 1)
        reference = margins.detach() if reference is None else reference
        loss = -F.logsigmoid(0.1 * (margins - reference)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert dpo.series("loss/train") == pytest.approx(losses, rel=1e-4) and losses[-1] < LN2 - 0.01
    before, plain = helpers.weights_in(start), model.state_dict()
    expected = {name: plain[name.replace(".weight", ".default.weight")] - before[name] for name in before}
    assert relative_error({name: value - before[name] for name, value in dpo.weights().items()}, expected) < 1e-4
    assert not (dpo.folder / "LATEST" / "policy.pt").exists()

    assert_same_run(run(*settings, "live_reference=true", "trainer=FSDPTrainer"), dpo, before)
    merge(str(dpo.folder / "LATEST"), tmp_path / "merged", None, torch.float32, False)
    merged = summed_logps(plain_model(tmp_path / "merged"), data.eval).mean().item()
    assert merged == pytest.approx(dpo.series("logps_eval/chosen")[-1], rel=1e-5)


@pytest.mark.parametrize(
    "architecture, adapter, layout",
    [
        ("llama", "lora", [*FSDP, "live_reference=true"]),
        slow("mixtral", "lora", [*TP, "activation_checkpointing=true"]),
        slow("gpt_neox", "qlora", ["n_workers=2"]),
        slow("mixtral", "qlora", [*FSDP, "activation_checkpointing=true", "trainer.cpu_offload=true"]),
    ],
    ids=str,
)
def test_two_workers_match_one(architecture, adapter, layout, run, tiny):
    settings = [f"model.name_or_path={tiny(architecture)}", f"adapter={adapter}", "n_epochs=2"]
    sharded, single = run(*settings, *layout), run(*settings)
    assert sharded.series("loss/train")[0] == pytest.approx(LN2) and "padded rows" not in sharded.printed_by_workers()
    assert_same_adapters(sharded, single)


def check_half_a_byte_each(job):
    class Watched(trainers.FSDPTrainer):
        def shard(self, scorer, unit, modules):
            super().shard(scorer, unit, modules)
            matrices = [weight() for weight in received if weight() is not None and weight().shape in whole_shapes]
            assert unit is scorer or not matrices, "a block's unquantised weights outlive its turn"

    def receive(modules, device, from_first_worker, receive=loading.move_weights):
        modules = list(modules)
        receive(modules, device, from_first_worker)
        received.extend(weakref.ref(weight) for module in modules for weight in module.parameters(recurse=False))

    received, whole_shapes = [], [(32, 32), (4, 128, 32), (4, 32, 64)]
    loading.move_weights = receive
    model = Watched(job).policy.model
    held = sum(local(weight).untyped_storage().nbytes() for weight in model.parameters() if weight.dtype == torch.uint8)
    whole = plain_model(job.policy.base).model.layers.named_parameters()
    n_weights = sum(weight.numel() for name, weight in whole if weight.ndim > 1 and "mlp.gate.weight" not in name)
    assert held == n_weights / 2 / dist.get_world_size()
    assert all("self_attn" in name for name, weight in model.named_parameters() if weight.requires_grad)


def test_quantised_layers_and_experts_are_sharded(arguments, tiny):
    helpers.run_with(arguments(*FSDP, "adapter=qlora", f"model.name_or_path={tiny('mixtral')}"), check_half_a_byte_each)


@pytest.mark.parametrize("adapter", ["lora", "qlora"])
def test_a_reference_with_an_adapter_of_its_own_scores_as_that_policy_did(adapter, run):
    sft = run(f"adapter={adapter}", "loss=sft", "lr=0.005")
    dpo = run(f"adapter={adapter}", f"model.reference={sft.folder}/LATEST", "n_examples=0")
    reference = dpo.series("logps_eval/chosen")[0] - dpo.series("rewards_eval/chosen")[0] / 0.1
    before, after = sft.series("logps_eval/chosen")
    assert reference == pytest.approx(after, rel=1e-5) and abs(after - before) > 0.1


def test_an_adapter_remembers_the_archive_under_it(run, tiny):
    sft = run("loss=sft", "lr=0.005")
    adapted = run("adapter=lora", f"model.archive={sft.folder}/LATEST/policy.pt", "lr=0.2")
    expected = pytest.approx(adapted.series("logps_eval/chosen")[-1:], rel=1e-5)
    for settings in [["adapter=lora"], ["adapter=none", *FSDP], ["adapter=none", "model.name_or_path=null"]]:
        again = run(*settings, f"model.archive={adapted.folder}/LATEST", "n_examples=0")
        assert again.series("logps_eval/chosen") == expected and again.series("rewards_eval/chosen") == [0]
    opened = AutoPeftModelForCausalLM.from_pretrained(adapted.folder / "LATEST")
    assert torch.equal(opened.get_base_model().lm_head.weight, sft.weights()["lm_head.weight"])
    with pytest.raises(UserError, match="adapter.r=16"):
        run("adapter=lora", "adapter.r=4", f"model.archive={adapted.folder}/LATEST")


def test_dbrx_dequantises_each_stack_of_experts_once(tiny, monkeypatch):
    scorer = probed_scorer(tiny("dbrx"))
    adapters.quantize(scorer.model.requires_grad_(False).transformer.blocks[0], torch.float32)
    shapes, dequantize = [], functional.dequantize_4bit
    monkeypatch.setattr(
        functional, "dequantize_4bit", lambda w, state: shapes.append(state.shape) or dequantize(w, state)
    )
    scorer(random_examples(0))
    assert shapes.count((4 * 64, 32)) == 3


def test_trained_embeddings_are_float32_and_pass_to_the_next_stage(run, tiny, tmp_path):
    settings = ["adapter=lora", "model.policy_dtype=bfloat16"]
    sft = run(*settings, "loss=sft", "adapter.train_embeddings=true", "lr=0.005")
    dpo = run(*settings, f"model.archive={sft.folder}/LATEST", "lr=0")
    head, name = helpers.weights_in(tiny())["lm_head.weight"], "base_model.model.lm_head.weight"
    assert (sft.weights()[name] != head.bfloat16()).float().mean() > 0.99
    assert torch.equal(dpo.weights()[name], sft.weights()[name])
    merge(str(dpo.folder / "LATEST"), tmp_path / "merged", str(tiny()), torch.float32, False)
    assert torch.equal(helpers.weights_in(tmp_path / "merged")["lm_head.weight"], sft.weights()[name])


def test_an_adapter_that_does_not_fit_is_refused(run, tiny):
    start = run("adapter=lora").folder / "LATEST"
    settings = ["adapter=lora", f"model.archive={start}"]
    for other in [tiny("gpt2"), tiny(num_hidden_layers=1), tiny(intermediate_size=32)]:
        with pytest.raises(UserError, match="made for another model"):
            run(*settings, f"model.name_or_path={other}", "allow_other_base=true")
    with pytest.raises(UserError, match="adapts other layers"):
        run(*settings, "adapter.target_modules=[q_proj]")
    with pytest.raises(UserError, match="leave model.reference_dtype out"):
        run(*settings, "model.reference_dtype=float16")
    (start / "adapter_model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match="cannot read the adapter"):
        run(*settings)


def test_adapter_dropout_acts_in_training_only(run):
    plain, dropped = (run("adapter=lora", f"adapter.dropout={p}", "lr=0.2", "live_reference=true") for p in (0, 0.5))
    assert dropped.series("loss/train")[1] != pytest.approx(plain.series("loss/train")[1], rel=1e-3)
    again = run("adapter=lora", "adapter.dropout=0.5", f"model.archive={dropped.folder}/LATEST", "n_examples=0")
    assert again.series("logps_eval/chosen") == pytest.approx(dropped.series("logps_eval/chosen")[-1:], rel=1e-6)


def train_and_score(job):
    trainer = trainers.FSDPTrainer(job)
    score = torch.no_grad(lambda: trainer.policy([job.data.train[0]])[0])
    before = score()
    trainer.train()
    after = score()
    if dist.get_rank() == 0:
        torch.save((before, after), job.run_dir / "logps.pt")


@pytest.mark.parametrize(
    "recipe, architecture, more",
    [
        ("qwen2_orpo_qlora", "qwen2", []),
        ("mixtral_qlora", "mixtral", ["loss=dpo"]),
        ("dbrx_qlora", "dbrx", []),
        ("pythia28_dpo", "gpt_neox", []),
    ],
)
@pytest.mark.slow
def test_a_recipe_trains_saves_resumes_and_reloads(recipe, architecture, more, tiny, tmp_path):
    """Beyond model and data, only the rate changes, so that two updates move the weights, and the time to save."""
    batch_size = helpers.compose([f"experiment={recipe}"]).batch_size
    data = helpers.write_pairs(tmp_path, batch_size + 3, 2, longest=4)
    settings = [f"experiment={recipe}", f"model.name_or_path={tiny(architecture)}", f"datasets=[{data}]", *more]
    settings += ["lr=0.1", f"eval_every={batch_size}", f"local_dirs=[{tmp_path}]", "wandb.enabled=false"]
    settings += ["sample_during_eval=false", "n_workers=2"]
    unbroken, resumed, reloaded = helpers.run(settings), tmp_path / "resumed", tmp_path / "reloaded"
    helpers.run_with([*settings, cut_back(unbroken, batch_size, resumed)], train_and_score)
    assert_identical(helpers.Run(resumed), unbroken)

    settings += [f"model.archive={resumed}/LATEST", "n_workers=1", "n_examples=0", f"local_run_dir={reloaded}"]
    helpers.run_with(settings, train_and_score)
    (halfway, trained), (again, _) = (torch.load(folder / "logps.pt") for folder in (resumed, reloaded))
    assert torch.equal(again, trained) and not torch.equal(halfway, trained)


@pytest.fixture
def own_code(tmp_path):
    OwnConfig.register_for_auto_class()
    OwnModel.register_for_auto_class("AutoModelForCausalLM")
    torch.manual_seed(0)
    OwnModel(OwnConfig(initializer_range=0.2)).save_pretrained(tmp_path / "own")
    helpers.tiny_tokenizer().save_pretrained(tmp_path / "own")
    return f"model.name_or_path={tmp_path / 'own'}"


@pytest.mark.slow
def test_a_model_with_its_own_code(own_code, run, tmp_path):
    with pytest.raises(UserError, match="model.trust_remote_code=true"):
        run(own_code)
    settings = [own_code, "model.trust_remote_code=true", "activation_checkpointing=true"]
    assert_same_adapters(run(*settings, "adapter=qlora", *FSDP), run(*settings, "adapter=qlora"))
    # Trained in full, experts without a token have no gradient on one worker.
    sharded = run(*settings, *FSDP)
    assert_same_run(sharded, run(*settings), helpers.weights_in(tmp_path / "own"))
    shutil.rmtree(tmp_path / "own")
    assert "auto_map" in json.loads((sharded.folder / "LATEST" / "config.json").read_text())
    assert type(plain_model(sharded.folder / "LATEST", trust_remote_code=True)).__name__ == "OwnModel"


def test_what_cannot_work_is_refused_before_loading(run, monkeypatch, tiny, no_weights):
    no_weights()
    with pytest.raises(helpers.WeightsLoaded):
        run("adapter=qlora")
    with pytest.raises(UserError, match="FSDPTrainer or adapter=lora"):
        run("adapter=qlora", *TP)
    with pytest.raises(UserError, match="no layer named k_prj"):
        run("adapter=lora", "adapter.target_modules=[q_proj,k_prj]")
    with pytest.raises(UserError, match="no layer named gate_up_proj"):
        run("adapter=qlora", "adapter.target_modules=[gate_up_proj]", f"model.name_or_path={tiny('mixtral')}")
    monkeypatch.setattr("leandpo.errors.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"peft and bitsandbytes.*\[adapters\]"):
        run("adapter=qlora")


ON_TIED_WEIGHTS = [
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    {"target_modules": ["q_proj"], "trainable_token_indices": [5, 6]},
]


@pytest.mark.slow
@pytest.mark.parametrize("settings", ON_TIED_WEIGHTS, ids=str)
def test_pefts_adapter_on_one_of_two_tied_weights_keeps_its_function(settings, run, tiny, tmp_path):
    torch.manual_seed(0)
    wrapper, tokens = get_peft_model(plain_model(tiny("qwen2")), LoraConfig(r=2, **settings)), torch.arange(20)[None]
    for weight in wrapper.parameters():
        weight.data += weight.requires_grad * 0.2 * torch.randn_like(weight)
    wrapper.save_pretrained(adapter := tmp_path / "adapter")
    merge(str(adapter), tmp_path / "merged", None, torch.float32, False)
    layout = FSDP if settings == ON_TIED_WEIGHTS[0] else []
    started = run(f"model.name_or_path={tiny('qwen2')}", f"model.archive={adapter}", "lr=0", "n_examples=7", *layout)
    for folder in (tmp_path / "merged", started.folder / "LATEST"):
        torch.testing.assert_close(plain_model(folder)(tokens).logits, wrapper(tokens).logits, atol=1e-4, rtol=1e-4)


def test_a_reference_pass_that_fails_leaves_the_trained_adapter_in_place():
    class Failing(torch.nn.Linear):
        def forward(self, examples, keep_logits):
            assert self.weight == 0
            raise torch.OutOfMemoryError

    layer = Failing(1, 1, bias=False)
    layer.weight.data.zero_()
    reference = adapters.StartAdapters(layer, [layer.weight])
    layer.weight.data.fill_(3)
    with pytest.raises(torch.OutOfMemoryError):
        reference.score([], keep_logits=False)
    assert layer.weight == 3
