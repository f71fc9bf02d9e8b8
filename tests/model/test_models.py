"""What goes in comes out: a checkpoint has its start model's class, weight names, settings and side files."""

import functools
import json
import math
import os
import re
import shutil

import pytest
import torch
import transformers
from helpers import assert_same_run, plain_logps, weights_in
from huggingface_hub.utils import filter_repo_objects
from peft import LoraConfig, PeftModel, get_peft_model
from resuming import FSDP, TP, assert_identical, cut_back
from safetensors.torch import save_file
from scoring import slow
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

import trainers
from leandpo.data.tokenization import load_tokenizer
from leandpo.errors import UserError
from leandpo.evaluation.runs import run_of
from leandpo.model import export, loading, tensor_parallel
from leandpo.model.weights import Source
from merge import merge
from sweeps import architectures, tiny_models

SHORT = ["n_examples=14", "n_eval_examples=2", "do_first_eval=false"]
SETTINGS = {"eos_token_id": [2, 7, 9], "do_sample": True, "temperature": 0.6, "top_p": 0.95}


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """built("gemma3") is the folder of one of the sweep's models."""

    @functools.cache
    def folder(architecture):
        place = tmp_path_factory.mktemp(architecture)
        tiny_models.save_tiny_model(architecture, place)
        return place

    return folder


@pytest.fixture
def start(built, tmp_path):
    """start("llama", {name: JSON}) is a copy of such a model with more files."""

    def copy(architecture, files=()):
        folder = shutil.copytree(built(architecture), tmp_path / architecture)
        for name in files:
            (folder / name).write_text(json.dumps(files[name]))
        return folder

    return copy


@pytest.fixture
def train(run):
    return lambda model, *overrides: run(f"model.name_or_path={model}", *SHORT, *overrides)


def merged(adapter_run):
    merge(str(adapter_run.folder / "LATEST"), adapter_run.folder / "merged", None, torch.float32, False)
    return adapter_run.folder / "merged"


def every_output(train, model, *overrides):
    """A full checkpoint, an adapter and its merged model."""
    lora = train(model, "adapter=lora", *overrides)
    return [train(model, *overrides).folder / "LATEST", lora.folder / "LATEST", merged(lora)]


def read(folder, name="generation_config.json"):
    return json.loads((folder / name).read_text())


def changed(folder, start):
    before, after = weights_in(start), weights_in(folder)
    assert after.keys() == before.keys()
    return {name for name in before if not torch.equal(before[name], after[name])}


# ---- Generation settings and side files


def test_generation_settings_come_out_with_the_new_stop_token(train, start):
    model = start("llama", {"generation_config.json": SETTINGS})
    for folder in every_output(train, model, "model.chat_template=chatml", "sample_during_eval=true", "max_length=16"):
        settings = GenerationConfig.from_pretrained(folder)
        new = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("<|im_end|>")
        assert (settings.eos_token_id, settings.temperature, settings.top_p) == ([2, 7, 9, new], 0.6, 0.95)


def test_settings_that_transformers_would_not_save_come_out_too(train, start):
    model = start("llama", {"generation_config.json": {"eos_token_id": 7, "temperature": 0.6, "own": 1}})
    settings = read(train(model).folder / "LATEST")
    assert (settings["eos_token_id"], settings["temperature"], settings["own"]) == ([7, 2], 0.6, 1)


def test_settings_are_found_in_an_older_models_config(train, start):
    model = start("llama")
    (model / "generation_config.json").unlink()
    (model / "config.json").write_text(json.dumps(read(model, "config.json") | SETTINGS))
    assert SETTINGS.items() <= read(train(model).folder / "LATEST").items()


NEEDED = ["preprocessor_config.json", "processor_config.json", "chat_template.json", "spiece.model", "LICENSE"]
STALE = ["pytorch_model.bin", "consolidated.pth", "model.gguf", "optimizer.pt", "trainer_state.json", "README.md"]
STALE += ["hf_quant_config.json", "train.json", "credentials.json", "my_script.py"]


def test_side_files_come_along_and_stale_ones_do_not(train, start):
    model = start("gemma3", {name: {"from": name} for name in [*NEEDED, *STALE, "pytorch_model.bin.index.json"]})
    full, adapter, plain = every_output(train, model)
    again = train(model, f"model.archive={full}", "adapter=lora")
    for folder in [full, adapter, plain, merged(again)]:
        assert all(read(folder, name) == {"from": name} for name in NEEDED)
        copied = {file.name for file in folder.iterdir() if file.is_file() and file.read_bytes()[:7] == b'{"from"'}
        assert copied == set(NEEDED)
    assert not {"checksums.json", "policy.pt"} & set(os.listdir(again.folder / "merged"))
    assert run_of(shutil.move(again.folder / "merged", again.folder.parent / "elsewhere")).folder == again.folder


def test_no_side_file_overrules_the_trained_tokenizer(train, start):
    files = {"special_tokens_map.json": {"eos_token": "</s>"}, "chat_template.json": {"chat_template": "old"}}
    files["processor_config.json"] = {"chat_template": "old", "patch_size": 14}
    latest = train(start("llama", files), "model.eos_token='<end>'", "model.chat_template=chatml").folder / "LATEST"
    assert transformers.AutoTokenizer.from_pretrained(latest).eos_token == "<end>"
    assert not (latest / "chat_template.json").exists() and read(latest, "processor_config.json") == {"patch_size": 14}


def test_code_comes_along_where_a_setting_names_it(train, start):
    model = start("llama", {"processor_config.json": {"auto_map": {"AutoProcessor": "own.Processor"}}, "own.py": 1})
    assert read(train(model).folder / "LATEST", "own.py") == 1


@pytest.mark.parametrize("settings", [{"max_new_tokens": -1}, {"eos_token_id": [[2, 3]]}])
def test_invalid_generation_settings_are_refused_in_one_line(settings, train, start):
    with pytest.raises(UserError, match=f"^.*{min(settings)}.*$"):
        train(start("llama", {"generation_config.json": settings}))


def test_a_hub_models_side_files_are_fetched_from_its_commit(start, tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--owner--name", "c" * 40
    snapshot = shutil.copytree(start("llama"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)

    def download(name, revision, allow_patterns, ignore_patterns):
        assert (name, revision) == ("owner/name", commit)
        on_the_hub = [*NEEDED[:2], *STALE, "original/params.json"]
        for file in filter_repo_objects(on_the_hub, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (snapshot / file).write_text("{}")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(export, "snapshot_download", download)
    monkeypatch.setattr(export, "is_offline_mode", lambda: False)
    files = export._side_files(Source("owner/name"), load_tokenizer(str(snapshot)))
    assert set(files) == {*NEEDED[:2], "generation_config.json"} and not (snapshot / STALE[0]).exists()


# ---- Vision-language models


@pytest.mark.parametrize("architecture", ["qwen3_5", *map(slow, ["llava", "qwen3_vl_moe"])])
def test_a_wrapper_trains_its_language_layers_and_keeps_the_rest(architecture, train, built):
    model = built(architecture)
    full, adapter, plain = every_output(train, model, "weight_decay=0.5")
    for folder in (full, plain):
        assert read(folder, "config.json")["architectures"] == read(model, "config.json")["architectures"]
        assert changed(folder, model) and all(
            "language" in name or "lm_head" in name for name in changed(folder, model)
        )
    assert all("language_model" in name for name in weights_in(adapter))
    opened = AutoModelForImageTextToText.from_pretrained(model)
    opened.load_state_dict(torch.load(full / "policy.pt")["state"])
    with_adapter = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(model), adapter)
    logps = [plain_logps(each, [5, 6], [7, 8]) for each in (with_adapter, type(opened).from_pretrained(plain))]
    torch.testing.assert_close(*logps)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture, options",
    [
        ("gemma3", [*FSDP, "adapter=qlora"]),
        ("gemma3", TP),
        ("qwen3_5", FSDP),
        ("qwen3_5", [*TP, "adapter=lora"]),
    ],
    ids=str,
)
def test_a_wrapper_shards_and_resumes(architecture, options, train, built, tmp_path):
    model, adapter = built(architecture), [option for option in options if option.startswith("adapter")]
    alone = train(model, "eval_every=7", *adapter)
    resumed = train(model, "eval_every=7", *options, cut_back(alone, 7, tmp_path / "cut"))
    assert "Resuming from" in resumed.printed_by_workers()
    assert_same_run(resumed, alone, {} if adapter else weights_in(model))


def test_the_disk_estimates_count_a_frozen_tower(train, built, capsys):
    options = ["optimizer=RMSprop", "eval_every=14"]
    latest = train(built("qwen3_5"), *options).folder / "LATEST"
    tensors = [*latest.glob("*.safetensors"), latest / "policy.pt", *latest.glob("resume/*.distcp")]
    announced = float(re.search(r"will take (\S+) GB", capsys.readouterr().out)[1])
    planned = read(train(built("qwen3_5"), *options, "dry_run=h100").folder, "plan.json")["disk_gb"]
    assert [announced, planned] == pytest.approx([sum(file.stat().st_size for file in tensors) / 1e9] * 2, rel=0.1)


def with_full_vocabulary(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([f"<unused{number}>" for number in range(tiny_models.VOCABULARY - len(tokenizer))], True)
    tokenizer.save_pretrained(model)
    return model


@pytest.mark.parametrize("architecture", ["gemma4_text", slow("gemma4"), slow("gemma3n_text")])
def test_new_tokens_start_alike_in_every_embedding(architecture, built):
    source = Source(str(built(architecture)))
    first, second = (loading.load_model(source, torch.float32, n_tokens=330).state_dict() for _ in range(2))
    assert sum(weight.shape[:1] == (330,) for weight in first.values()) == 3  # with those for each layer, and the head
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_model_that_embeds_more_than_it_predicts_takes_no_new_tokens(train, start, no_weights):
    model = with_full_vocabulary(start("mllama"))
    no_weights()
    with pytest.raises(UserError, match="cannot take new tokens"):
        train(model, "model.chat_template=chatml")


def test_weights_that_the_class_skips_come_out(train, start):
    model, extra = start("qwen3_5"), {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(weights_in(model) | extra | {"v_head.weight": torch.ones(1)}, model / "model.safetensors")
    full, _, plain = every_output(train, model)
    for weights in map(weights_in, (full, plain)):
        assert torch.equal(weights["mtp.fc.weight"], extra["mtp.fc.weight"]) and "v_head.weight" not in weights


@pytest.mark.parametrize("options", [[], ["adapter=lora"], slow(FSDP)], ids=str)
def test_gpt_oss_trains_from_mxfp4_as_from_the_plain_weights(options, run, tiny, tmp_path):
    """In MXFP4, 32 numbers of four bits, low half of a byte first, share a power of two."""
    values = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    packed, plain = (shutil.copytree(tiny("gpt_oss"), tmp_path / name) for name in ("packed", "plain"))
    weights, stored, generator = weights_in(plain), {}, torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if not name.endswith("_proj"):
            stored[name] = weight
            continue
        codes = torch.randint(16, weight.mT.unflatten(2, (-1, 32)).shape, generator=generator)
        powers = torch.randint(-5, -2, codes.shape[:3], generator=generator)
        weights[name] = (values[codes] * 2.0 ** powers[..., None]).flatten(2).mT.contiguous()
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        stored[f"{name}_scales"] = (powers + 127).to(torch.uint8)
    save_file(weights, plain / "model.safetensors")
    save_file(stored, packed / "model.safetensors")
    config = json.loads((plain / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (packed / "config.json").write_text(json.dumps(config))

    actual, expected = (run(*SHORT, f"model.name_or_path={folder}", *options) for folder in (packed, plain))
    assert_identical(actual, expected)
    if options == ["adapter=lora"]:
        merge(str(actual.folder / "LATEST"), saved := tmp_path / "merged", None, torch.float32, False)
    else:
        saved = actual.folder / "LATEST"
    assert weights_in(saved).keys() == weights.keys() and "mxfp4" not in (saved / "config.json").read_text()


def test_any_other_quantised_model_is_refused(run, tiny, tmp_path):
    file = shutil.copytree(tiny(), tmp_path / "gptq") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "gptq"}}))
    with pytest.raises(UserError, match="already quantised"):
        run(f"model.name_or_path={file.parent}")


def test_weights_keep_the_names_that_their_files_gave_them(train, built, tmp_path):
    """transformers reads experts one by one or stacked, and by itself would write them one by one."""
    model = shutil.copytree(built("mixtral"), tmp_path / "stacked")
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(model, save_original_format=False)
    assert weights_in(model).keys() != weights_in(built("mixtral")).keys()
    assert changed(train(model).folder / "LATEST", model)


@pytest.mark.parametrize("architecture", ["gpt_neox", slow("mixtral"), slow("gemma3")])
def test_a_start_from_policy_pt_keeps_the_published_names(architecture, train, built):
    """policy.pt has the names that the weights have in memory, which no server reads."""
    model = built(architecture)
    archive = train(model, "loss=sft").folder / "LATEST" / "policy.pt"
    assert changed(train(model, f"model.archive={archive}").folder / "LATEST", model)


@pytest.mark.parametrize("adapter", ["none", slow("lora")])
def test_a_run_that_began_in_the_text_only_class_resumes_and_opens(adapter, train, built, tmp_path, monkeypatch):
    model, options = built("qwen3_5"), [f"adapter={adapter}", "eval_every=7", "optimizer=RMSprop", "lr=1e-4"]
    with monkeypatch.context() as patch:  # as earlier releases opened every model
        for module in ("leandpo.architecture", "leandpo.model.loading"):
            patch.setattr(f"{module}.auto_class", lambda _: AutoModelForCausalLM)
        old = train(model, *options)
    assert_identical(train(model, *options, cut_back(old, 7, tmp_path / "cut")), old)
    archive = old.folder / "LATEST"
    assert not any("language_model" in name for name in weights_in(archive))
    if adapter == "none":  # away from its folder, it has only its names to go by
        archive = shutil.copy(archive / "policy.pt", tmp_path)
    again = train(model, f"model.archive={archive}", "n_examples=0", "do_first_eval=true")
    assert again.series("logps_eval/chosen") == pytest.approx(old.series("logps_eval/chosen")[-1:], rel=1e-5)


@pytest.mark.parametrize("architecture", ["blt", slow("nemotron_h_omni")])
def test_nothing_that_text_reaches_is_frozen(architecture, built):
    """One is a text model of several parts, and the other a wrapper that does not name its head."""
    model = loading.load_model(Source(str(built(architecture))), torch.float32, n_tokens=0)
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    model.requires_grad_()(input_ids=torch.arange(3, 20)[None], use_cache=False).logits.sum().backward()
    assert all(weight.grad is None for weight in frozen)


@pytest.mark.filterwarnings("ignore:.*adapter keys")
def test_an_adapter_that_peft_cannot_read_back_is_neither_trained_nor_merged(train, built, tmp_path):
    model = built("deepseek_ocr2")
    with pytest.raises(UserError, match="could not read back"):
        train(model, "adapter=lora")
    settings = LoraConfig(target_modules=r".*language_model.*q_proj", init_lora_weights=False)
    get_peft_model(AutoModelForImageTextToText.from_pretrained(model), settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="loses weights"):
        merge(str(tmp_path / "adapter"), tmp_path / "merged", None, torch.float32, False)


# ---- Hybrids, refusals and reasons


def test_an_adapter_beside_stacked_experts_opens_on_the_layers_that_it_trained(train, built):
    """Its dense layers have the names that the experts once had, and there are enough for peft to shorten the list."""
    model = built("exaone_moe")
    trained = train(model, "adapter=lora")
    opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), trained.folder / "LATEST")
    assert len(opened.targeted_module_names) >= 20 and not opened.targeted_parameter_names
    assert not any(".experts." in name for name in changed(merged(trained), model))


@pytest.mark.parametrize("architecture", ["falcon_h1", "mamba", slow("nemotron_h"), slow("bamba")])
def test_a_hybrid_takes_the_default_lora(architecture, train, built):
    trained = train(built(architecture), "adapter=lora")
    assert any("in_proj" in name for name in changed(merged(trained), built(architecture)))


@pytest.mark.parametrize("architecture", ["mamba", slow("jamba")])
def test_a_hybrid_takes_qlora(architecture, train, built):
    trained = train(built(architecture), "adapter=qlora")
    assert trained.series("loss/train")[0] == pytest.approx(math.log(2)) and trained.series("grad_norm")[0] > 0
    assert not any("dt_proj" in name for name in changed(merged(trained), built(architecture)))


@pytest.mark.parametrize("layout", [FSDP, ["n_workers=2"]], ids=str)
@pytest.mark.slow
def test_workers_agree_on_a_weight_that_its_class_freezes(layout, train, built):
    model = built("laguna")
    assert_same_run(train(model, *layout), train(model), weights_in(model))


def test_a_layer_that_peft_refuses_is_refused_in_one_line(train, built, no_weights):
    model = built("falcon_h1")
    no_weights()
    with pytest.raises(UserError, match="out_proj.*in_proj"):
        train(model, "adapter=lora", "adapter.target_modules=[out_proj]")


@pytest.mark.parametrize(
    "architecture, reason",
    [("bart", "encoder-decoder"), ("blip", "needs pixel_values"), ("vit", "nor as a vision-language model")],
)
def test_a_model_that_cannot_train_is_refused_before_its_weights_load(architecture, reason, train, tmp_path):
    transformers.AutoConfig.for_model(architecture).save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match=reason):
        train(tmp_path / "model")


@pytest.mark.parametrize(
    "architecture, settings, reason",
    [
        ("bert", {"is_decoder": False}, "not causal"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("prophetnet", {}, "not causal"),  # its logits depend on the width of the batch
        ("reformer", {}, "reversible layers"),
        slow("kosmos-2", {}, "fails on text alone"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(architecture, settings, reason, train, start):
    model = start(architecture)
    (model / "config.json").write_text(json.dumps(read(model, "config.json") | settings))
    with pytest.raises(UserError, match=reason):
        train(model)


def test_a_window_with_exceptions_is_not_packed(train, built, capsys):
    train(built("unlimited_ocr"), "n_examples=0")
    assert "exceptions to its sliding window" in capsys.readouterr().out


# ---- Tensor-parallel plans that are wrong for training as they ship


@pytest.mark.parametrize("architecture", ["qwen3_vl_moe", "apertus", "param2moe", "ergo", "gemma3n_text"])
@pytest.mark.slow
def test_a_mended_plan_changes_every_weight_as_one_worker_does(architecture, train, built):
    model, before = built(architecture), weights_in(built(architecture))
    alone, split = train(model).weights(), train(model, *TP).weights()
    for name, start in before.items():
        assert (split[name] - alone[name]).norm() <= 0.02 * (alone[name] - start).norm() + 1e-6, name


class WithoutMending(trainers.TensorParallelTrainer):
    """Its first gradient is zero, which must not pass for a check of the plan."""

    def shard(self, *arguments):
        tensor_parallel.FED_BY.clear()  # in a worker
        super().shard(*arguments)

    def add_gradients(self, loss):
        super().add_gradients(loss * self.progress.updates)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [[], ["n_workers=4", "trainer.tp_size=2"]], ids=str)
def test_a_plan_that_overlooks_a_weight_is_refused_before_it_changes_one(layout, train, built):
    with pytest.raises(SystemExit, match=r"^error: .*[qk]_norm.weight a wrong gradient: use trainer=FSDPTrainer$"):
        train(built("qwen3_vl_moe"), *TP, *layout, "trainer._target_=test_models.WithoutMending")


@pytest.mark.slow
def test_a_plan_that_breaks_the_forward_pass_is_named(train, built):
    with pytest.raises(SystemExit, match="plan may be the cause"):
        train(built("doge"), *TP)


# ---- The sweep


@pytest.mark.slow
def test_the_sweep_notices_a_wrong_gradient_behind_right_losses(monkeypatch):
    assert architectures.outcome_of("llama", []).route == "packed"
    monkeypatch.setattr("trainers.BasicTrainer.add_gradients", lambda _, loss: (1.01 * loss).backward())
    outcome = architectures.outcome_of("llama", [])
    assert outcome.route == architectures.FAILED and "updates differ" in outcome.reason
