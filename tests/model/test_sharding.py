"""The same numbers on any layout of workers. Every worker here is a real process."""

import helpers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import assert_same_run, plain_logps, plain_model, relative_error, weights_in
from hydra.utils import get_class
from resuming import assert_identical
from scoring import slow
from transformers import AutoModelForCausalLM, AutoTokenizer

import trainers
from leandpo import devices
from leandpo.batching import Schedule
from leandpo.errors import UserError
from leandpo.model import fsdp, loading
from leandpo.parallel import local

FSDP, TP = "trainer=FSDPTrainer", "trainer=TensorParallelTrainer"
LAYOUTS = {
    "basic-1-accumulated": ["gradient_accumulation_steps=3"],
    "basic-2-accumulated": ["n_workers=2", "gradient_accumulation_steps=3", "activation_checkpointing=true"],
    "fsdp-1": [FSDP],
    "fsdp-2-offloaded": [FSDP, "n_workers=2", "trainer.cpu_offload=true", "activation_checkpointing=true"],
    "tp-2-offloaded": [TP, "n_workers=2", "trainer.cpu_offload=true", "gradient_accumulation_steps=3"],
    "fsdp-3-accumulated": [FSDP, "n_workers=3", "gradient_accumulation_steps=3"],
    "fsdp-2-by-tp-2": [TP, "n_workers=4", "trainer.tp_size=2", "+optimizer_kwargs.foreach=true"],
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, tiny, pairs):
    """15 pairs in batches of 7, 7 and 1, clipped at some updates and not at others."""
    folder = tmp_path_factory.mktemp("one")
    return helpers.run(helpers.small_run(tiny("gpt_neox"), pairs, folder, folder / "run", "max_grad_norm=1"))


@pytest.mark.slow
def test_compiled_blocks_follow_one_process_and_compile_once(one_process, arguments, tiny):
    settings = [f"model.name_or_path={tiny('gpt_neox')}", "max_grad_norm=1", "compile=true", "sample_during_eval=true"]
    layout = [*LAYOUTS["fsdp-2-offloaded"], "trainer.cp_size=2"]
    compiled = helpers.Run(helpers.run_with(arguments(*settings, *layout), train_without_recompiling))
    assert_same_run(compiled, one_process, weights_in(tiny("gpt_neox")))


def train_without_recompiling(job):
    graphs = []

    class Counted(get_class(job.config.trainer._target_)):
        def update(self, *arguments):
            must_stop = super().update(*arguments)
            graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
            return must_stop

    Counted(job).train()
    assert graphs[0] == graphs[-1] > 0


def test_one_process_equals_a_plain_training_loop(one_process, arguments, tiny):
    data = helpers.data_of(arguments())
    policy, reference = plain_model(tiny("gpt_neox")), plain_model(tiny("gpt_neox"))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.02)
    losses, norms = [], []
    for indices in Schedule(15, 15, 7, seed=0):
        margins = []
        for example in (data.train[index] for index in indices):
            chosen, rejected = (
                (plain_logps(policy, example.prompt, r) - plain_logps(reference, example.prompt, r).detach()).sum()
                for r in example.responses
            )
            margins.append(chosen - rejected)
        loss = -F.logsigmoid(0.1 * torch.stack(margins)).mean()
        (loss * len(indices) / 7).backward()  # the last batch's one example weighs what the others did
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1).item())
        optimizer.step()
        optimizer.zero_grad()

    assert min(norms) < 1 < max(norms) and max(losses) - min(losses) > 0.005
    assert one_process.series("loss/train") == pytest.approx(losses, rel=1e-4)
    assert one_process.series("grad_norm") == pytest.approx(norms, rel=1e-4)
    start = reference.state_dict()
    trained = plain_model(one_process.folder / "LATEST")
    changes = [{key: value - start[key] for key, value in model.state_dict().items()} for model in (trained, policy)]
    assert relative_error(*changes) < 1e-4


@pytest.mark.parametrize("layout", [*list(LAYOUTS)[:-2], *map(slow, list(LAYOUTS)[-2:])])
def test_every_layout_gives_the_same_updates(layout, one_process, run, tiny):
    sharded = run(f"model.name_or_path={tiny('gpt_neox')}", "max_grad_norm=1", *LAYOUTS[layout])
    assert sharded.series("counters/examples") == [0, 7, 14, 15, 15]
    assert_same_run(sharded, one_process, weights_in(tiny("gpt_neox")))


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture, layout",
    [
        ("mixtral", [TP, "n_workers=2"]),
        *((name, [TP, "n_workers=2"]) for name in ["qwen2", "gemma2", "gpt_oss", "qwen3_5_text"]),
        ("qwen3", [TP, "n_workers=4", "trainer.tp_size=2", "activation_checkpointing=true"]),
        *((name, [FSDP, "n_workers=2"]) for name in ["gpt2", "bloom"]),
    ],
    ids=str,
)
def test_architectures_shard(architecture, layout, run, tiny):
    model = f"model.name_or_path={tiny(architecture)}"
    sharded = run(model, *layout, "gradient_accumulation_steps=2")
    assert ("padded rows" in sharded.printed_by_workers()) == (architecture == "bloom")
    assert_same_run(sharded, run(model), weights_in(tiny(architecture)))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer, variant", [("RMSprop", "foreach"), ("AdamW", "fused")])
def test_the_optimizer_variants_of_a_gpu_step_on_two_meshes(optimizer, variant, run, tiny):
    settings = [f"optimizer={optimizer}", "lr=1e-3", "+optimizer_kwargs.eps=1e-3", "weight_decay=0.1"]
    sharded = run(*settings, TP, "n_workers=2", f"+optimizer_kwargs.{variant}=true")
    assert_same_run(sharded, run(*settings), weights_in(tiny()), tolerance=1e-3)


def watch_loading_and_measure_shares(job):
    class Watched(get_class(job.config.trainer._target_)):
        def shard(self, scorer, unit, modules):
            super().shard(scorer, unit, modules)
            events.append("shard")

    events, move, read = [], loading.move_weights, loading._read_weights
    loading.move_weights = lambda *args, **more: events.append("move") or move(*args, **more)
    loading._read_weights = lambda *args: events.append("read") or read(*args)
    trainer = Watched(job)
    assert events == ["read"] * (dist.get_rank() == 0) + ["move", "shard"] * 3  # two blocks, and the rest
    trainer.update(list(job.data.train))
    state = [value for each in trainer.optimizer.state.values() for value in each.values() if value.ndim]
    for tensors in ([weight for name, weight in trainer.weights.items() if "norm" not in name], state):
        share = sum(local(t).untyped_storage().nbytes() for t in tensors) / sum(t.numel() * 4 for t in tensors)
        assert share == pytest.approx(1 / dist.get_world_size(), rel=0.05)


@pytest.mark.parametrize("layout", [[FSDP, "n_workers=2"], slow([TP, "n_workers=4", "trainer.tp_size=2"])], ids=str)
def test_one_worker_reads_the_weights_and_each_holds_its_share_block_by_block(layout, arguments):
    helpers.run_with(arguments(*layout, "optimizer=AdamW"), watch_loading_and_measure_shares)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [TP, FSDP])
def test_a_checkpoint_is_the_trained_model(trainer, run, arguments, tiny):
    """With tied embeddings, tokens added for the run, and a chat template."""
    settings = [f"model.name_or_path={tiny('qwen2')}", "model.chat_template=chatml", "model.eos_token='<|im_end|>'"]
    trained = run(*settings, trainer, "n_workers=2")
    folder = trained.folder / "LATEST"
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert not any(report.values())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(tokenizer) == len(model.lm_head.weight) > len(helpers.tiny_tokenizer())
    assert "<|im_start|>" in tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id
    logps = [
        plain_logps(model, e.prompt, e.responses[0]).sum().item() for e in helpers.data_of(arguments(*settings)).eval
    ]
    before, after = trained.series("logps_eval/chosen")
    assert sum(logps) / len(logps) == pytest.approx(after, rel=1e-5) != before


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [FSDP, TP])
def test_sharded_workers_draw_the_samples_of_one_process(trainer, run):
    settings = ["sample_during_eval=true", "n_eval_model_samples=3", "max_length=40", "eval_every=7", "n_examples=14"]
    samples = run(*settings, trainer, "n_workers=2").read("samples.jsonl")
    assert samples == run(*settings).read("samples.jsonl")
    expected = [("reference_samples", 0), *(("policy_samples", step) for step in (0, 7, 14))]
    assert [(row["table"], row["step"]) for row in samples] == [each for each in expected for _ in range(3)]


def sample_to_unequal_lengths(job):
    trainer = get_class(job.config.trainer._target_)(job)
    trainer.KEEP_GATHERED_BYTES = 0  # as for a large model
    prompts, draws = [[5], [6, 7, 8], [9, 10]], torch.full((3, 1, 30), 0.5, dtype=torch.float64)
    for row, length in enumerate([1, 20, 5]):
        draws[row, 0, length - 1] = 0  # which gives the EOS
    for packed in (True, False):  # and by the model's own generate
        if not packed:
            trainer.policy.packed, trainer.policy.model.config._attn_implementation = False, "sdpa"
        for part in (slice(3), slice(1, 2)):  # in the second, one worker is idle
            drawn = trainer.draw_samples(trainer.policy, prompts[part], draws[part])
            assert [len(each.tokens) for (each,) in drawn] == [1, 20, 5][part]
    trainer.update(list(job.data.train))


@pytest.mark.parametrize("trainer", [FSDP, slow(TP)])
def test_samples_that_stop_at_different_times_finish(trainer, arguments, tmp_path):
    helpers.run_with(arguments(trainer, "n_workers=2"), sample_to_unequal_lengths)
    assert len(helpers.Run(tmp_path / "run0").series("loss/train")) == 1


@pytest.mark.parametrize(
    "architecture, settings, message",
    [
        ("gpt2", "n_workers=2", "no tensor-parallel plan.*FSDPTrainer"),
        ("llama", "n_workers=4", "2 key/value heads cannot be split 4 ways: use trainer.tp_size=2, or"),
        ("llama", "n_workers=3 trainer.tp_size=2", "tp_size=2 does not divide"),
        ("llama", "n_workers=2 compile=true", "compile=true does not work"),
    ],
)
def test_impossible_splits_are_refused_with_what_would_work(architecture, settings, message, run, tiny):
    with pytest.raises(UserError, match=message):
        run(TP, f"model.name_or_path={tiny(architecture)}", *settings.split())


# ---- One worker, and gathering once


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture, more",
    [
        ("gpt_neox", ["activation_checkpointing=true"]),
        ("qwen2", ["live_reference=true"]),
        ("mixtral", ["adapter=qlora", "activation_checkpointing=true", "live_reference=true"]),
        ("bloom", []),
    ],
    ids=str,
)
def test_one_worker_without_fsdp_has_fsdps_numbers(architecture, more, run, tiny, tmp_path, monkeypatch):
    settings = [
        f"model.name_or_path={tiny(architecture)}",
        "trainer=FSDPTrainer",
        "model.fsdp_policy_mp=bfloat16",
        *more,
        "max_length=24",
    ]
    settings += ["gradient_accumulation_steps=2", "sample_during_eval=true", "n_examples=14", "check_precision=false"]
    with monkeypatch.context() as patch:
        patch.setattr(fsdp, "fully_shard", None)
        plain = run(*settings, "check_precision=true")  # which also shows that the check leaves no trace
    monkeypatch.setattr(trainers.FSDPTrainer, "needs_fsdp", lambda _: True)
    sharded = run(*settings, f"local_dirs=[{tmp_path / 'other'}]")
    assert_identical(plain, sharded)
    assert plain.read("samples.jsonl") == sharded.read("samples.jsonl")


def count_gathers(job):
    trainer, gathers = trainers.FSDPTrainer(job), []
    all_gather = dist.fsdp._fully_shard._fsdp_param_group.foreach_all_gather
    dist.fsdp._fully_shard._fsdp_param_group.foreach_all_gather = lambda *a: gathers.append(1) or all_gather(*a)
    cache = 8 * (2 * 2 * 16) * 4  # tokens, by keys and values of two layers, by bytes
    needed, samples = 2 * sum(weight.nbytes for weight in trainer.weights.values()) + cache, []
    for free, is_once in [(needed, True), (needed - dist.get_rank(), False)]:  # the fullest worker decides
        devices.free_memory = lambda *_, free=free: free
        gathers.clear()
        samples.append(trainer.get_batch_samples(trainer.policy, [[5, 6]]))
        assert (len(gathers) == 3) == is_once
    assert samples[0] == samples[1]


@pytest.mark.slow
def test_sampling_gathers_once_if_the_model_fits_in_half_the_free_memory(arguments):
    helpers.run_with(arguments(FSDP, "n_workers=2", "max_length=8"), count_gathers)
