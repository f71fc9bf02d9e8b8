"""What a GPU run depends on and a CPU can show. rehearsal/ has the rest of that, and test_gpu.py what needs a GPU."""

import copy
import json
import os
import re
import socket
import time
import tomllib
from functools import partial
from types import SimpleNamespace

import helpers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import ROOT, assert_same_run, compose, plain_logps, plain_model, relative_error, weights_in
from packaging.requirements import Requirement
from resuming import FSDP, TP, assert_identical
from scoring import CPU, probed_scorer

import trainers
from leandpo import attention, devices, parallel
from leandpo.architecture import find_blocks
from leandpo.errors import UserError
from leandpo.model import flops, fsdp, loading, precision
from leandpo.optimizers import FusedRMSprop, build_optimizer
from leandpo.packing import by_response
from leandpo.probe import why_not_packed
from leandpo.runtime import job, launch, metrics

MIXED = "model.fsdp_policy_mp=bfloat16"


@pytest.fixture
def tf32_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def test_the_declared_ranges_hold_the_pins():
    declared = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    pins = dict(line.split("==") for line in (ROOT / "requirements.txt").read_text().split())
    assert {each.name: pins[each.name] in each.specifier for each in declared} == dict.fromkeys(pins, True)


def test_gpus_that_torch_cannot_start_are_refused(run, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match="2 GPU.*driver may be too old"):
        run()
    assert not (tmp_path / "run0").exists()


def test_a_gpu_without_kernels_is_named(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(name="Tesla V100"))
    with pytest.raises(UserError, match="no kernels for the Tesla V100"):
        devices.set_up(torch.device("cuda"), tf32=True)


def test_tf32_has_its_own_reference_cache_and_is_the_float32_peak(run, monkeypatch, capsys):
    run("n_examples=0")
    monkeypatch.setattr(devices, "uses_tf32", lambda _: True)
    run("n_examples=0")
    assert capsys.readouterr().out.count(": 5 examples computed") == 2
    monkeypatch.setattr(flops, "name_of", lambda _: "NVIDIA A100-SXM4-80GB")
    assert [flops.peak_rate(CPU, dtype) for dtype in (torch.bfloat16, torch.float32)] == [312e12, 156e12]


def test_rotary_angles_and_the_probe_never_use_tf32(tiny, monkeypatch, tf32_on):
    scorer, seen = probed_scorer(tiny()), {}

    def watched(name, function, *arguments):
        seen[name] = torch.backends.cuda.matmul.allow_tf32
        return function(*arguments)

    monkeypatch.setattr(torch.Tensor, "cos", lambda angles: watched("cos", torch.cos, angles))
    monkeypatch.setattr(F, "linear", partial(watched, "linear", F.linear))
    scorer([trainers.Example([1], [[2, 3]])])
    assert seen == {"cos": False, "linear": True}
    scorer.model.config._attn_implementation = "sdpa"
    why_not_packed(scorer, 64)
    assert seen == {"cos": False, "linear": False} and torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize(
    "capability, settings, expected",
    [
        ((8, 0), [], "float32 with TF32.\nmodel.fsdp_policy_mp=bfloat16 is faster"),
        ((7, 5), [MIXED], "bfloat16.\nThis GPU only emulates bfloat16"),
        ((9, 0), [MIXED, "batch_size=3"], "bfloat16.\nbatch_size=3 counts over all workers, so 1 of them"),
    ],
)
def test_a_run_names_its_device_and_what_wastes_it(capability, settings, expected, monkeypatch, tf32_on):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(name="Card"))
    mesh = type("Mesh", (), {"size": lambda *_: 4})()
    text = job.describe_workers(compose(settings), parallel.World(torch.device("cuda"), mesh))
    assert text.startswith(f"Workers: 4 x Card, computing in {expected}") and text.count("\n") == 1


def join_with_a_dead_link(job):
    world = parallel.World.join(1, 60)
    world.check_links(seconds=30)
    dist.all_reduce = lambda *_: time.sleep(600)
    world.check_links(seconds=0.1)


def test_workers_that_cannot_reach_each_other_say_what_to_try(arguments):
    with pytest.raises(SystemExit, match="error: .*nothing in 0.1 s. Try NCCL_P2P_DISABLE=1"):
        helpers.run_with(arguments("n_workers=2"), join_with_a_dead_link)


def test_a_network_interface_that_gloo_cannot_use_is_one_line(run, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nothing0")
    with pytest.raises(UserError, match="cannot connect.*nothing0.*GLOO_SOCKET_IFNAME=eth0"):
        run()


@pytest.mark.parametrize("offload, threads", [("true", [6]), ("false", [])])
def test_under_torchrun_an_offloaded_optimiser_gets_its_share_of_the_cores(offload, threads, monkeypatch):
    calls = []
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 0, 1)]))
    monkeypatch.setattr(launch, "exit_with", lambda _: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12))
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    launch.launch(compose(["trainer=FSDPTrainer", f"trainer.cpu_offload={offload}"]), lambda _: None, None)
    assert calls == threads


def test_a_run_goes_on_when_wandb_is_missing_or_cannot_connect(run, arguments, monkeypatch, tmp_path, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(metrics, "find_spec", lambda _: None)
        assert run("wandb.enabled=true").series("loss/train") and "not installed" in capsys.readouterr().out
    with socket.socket() as closed:  # ours, and it refuses every connection
        closed.bind(("127.0.0.1", 0))
        environment = {key: value for key, value in os.environ.items() if key != "WANDB_MODE"}
        environment |= {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "WANDB_API_KEY": "0" * 40}
        environment |= {"HOME": str(tmp_path), "WANDB__GRAPHQL_RETRY_MAX": "0"}
        result = helpers.command("train.py", arguments("wandb.enabled=true"), env=environment)
    assert result.returncode == 0 and "wandb cannot connect" in result.stdout, result.stderr
    assert list(tmp_path.glob("run1/wandb/offline-run-*")) and "0" * 40 not in result.stdout


def test_the_gradient_norm_does_not_drift_on_a_cpu(arguments):
    values = torch.randn(30_000_000, generator=torch.Generator().manual_seed(0))

    def work(job):
        norm = parallel.global_norm([values, torch.empty(0, 3), torch.ones(4, dtype=torch.bfloat16)])
        assert norm.item() == pytest.approx((values.double().square().sum() + 4).sqrt().item(), rel=1e-7)

    helpers.run_with(arguments(), work)


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "alpha": 0.5, "eps": 1e-3}, {"alpha": 0.9999}], ids=str)
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
def test_fused_rmsprop_equals_torchs_and_keeps_its_state(options, dtype, tolerance):
    torch.manual_seed(0)
    weights = [torch.randn(shape).to(dtype).requires_grad_() for shape in [(37, 19), (3,), (0, 4), (5,)]]
    exact = [weight.detach().double().requires_grad_() for weight in weights]
    fused, plain = FusedRMSprop(weights, 0.01, **options), torch.optim.RMSprop(exact, 0.01, **options)
    for step in range(6):
        for weight, twin in zip(weights[:3], exact, strict=False):  # the last has no gradient
            weight.grad = (torch.randn(weight.shape) * 10.0 ** (step - 4)).to(dtype)
            twin.grad = weight.grad.double()
        fused.step()
        plain.step()
    assert relative_error(dict(enumerate(weights)), dict(enumerate(exact))) < tolerance
    for ours, theirs in zip(fused.state.values(), plain.state.values(), strict=True):
        torch.testing.assert_close(ours, theirs, check_dtype=False, rtol=tolerance, atol=0)


@pytest.mark.parametrize("more", ["momentum=0.9", "centered=true", "foreach=true", "alpha=1"])
def test_rmsprops_other_options_are_left_to_torch(more):
    weights = [torch.ones(2, requires_grad=True)]
    assert type(build_optimizer(compose([]), weights)) is FusedRMSprop
    assert type(build_optimizer(compose([f"+optimizer_kwargs.{more}"]), weights)) is torch.optim.RMSprop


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
    settings = [f"model.name_or_path={tiny(architecture)}", "trainer=FSDPTrainer", MIXED, *more, "max_length=24"]
    settings += ["gradient_accumulation_steps=2", "sample_during_eval=true", "n_examples=14", "check_precision=false"]
    with monkeypatch.context() as patch:
        patch.setattr(fsdp, "fully_shard", None)
        plain = run(*settings, "check_precision=true")  # which also shows that the check leaves no trace
    monkeypatch.setattr(trainers.FSDPTrainer, "needs_fsdp", lambda _: True)
    sharded = run(*settings, f"local_dirs=[{tmp_path / 'other'}]")
    assert_identical(plain, sharded)
    assert plain.read("samples.jsonl") == sharded.read("samples.jsonl")


class KeepsBlocksGathered(trainers.FSDPTrainer):
    def shard(self, scorer, unit, modules):
        super().shard(scorer, unit, modules)
        unit.set_reshard_after_forward(unit is scorer, recurse=False)


def test_a_fork_that_tunes_fsdp_or_sets_tf32_its_own_way_still_runs(run, tiny, tf32_on):
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    forked = run("trainer=FSDPTrainer", "trainer._target_=test_gpu_route.KeepsBlocksGathered")
    assert_same_run(forked, run(), weights_in(tiny()))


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


def test_sampling_gathers_once_if_the_model_fits_in_half_the_free_memory(arguments):
    helpers.run_with(arguments(*FSDP, "max_length=8"), count_gathers)


# ---- The fallback to padded rows


def attend_wrongly_with_shared_keys(query, key, *rest, attend=attention._attend):
    return attend(query, key, *rest) * (1 if query.shape[1] == key.shape[1] else 0.5)


@pytest.mark.parametrize("mixed", [[], [MIXED]], ids=str)
@pytest.mark.parametrize("broken", [lambda *_: 1 / 0, attend_wrongly_with_shared_keys], ids=["raises", "is wrong"])
def test_a_fault_in_our_attention_is_never_trained_on(broken, mixed, run, monkeypatch, capsys):
    expected = run(*mixed).series("loss/train")
    monkeypatch.setattr(attention, "_attend", broken)
    assert run(*mixed).series("loss/train") == pytest.approx(expected, abs=0.02 if mixed else 1e-5)
    assert "Falling back to padded rows" in capsys.readouterr().out


# ---- Whether bfloat16 is safe


def with_large_key_biases(folder, output):
    """As in Pythia. A bias that all keys share changes nothing in exact arithmetic."""
    model = plain_model(folder)
    for block in model.gpt_neox.layers:
        block.attention.query_key_value.bias.data.view(4, 3, 8)[:, 1, 2:] += 1000
        block.attention.query_key_value.weight.data.view(4, 3, 8, -1)[:, :2] *= 3  # so that the scores matter
    model.save_pretrained(output)
    helpers.tiny_tokenizer().save_pretrained(output)
    return output


def cosine_in(text):
    return float(re.search(r"cosine of (\S+) with", text)[1])


class NotesItsGradient:
    def clip_gradient(self):
        gradients = {name: parallel.unsharded(weight.grad).clone() for name, weight in self.weights.items()}
        if self.world.is_main:
            torch.save(gradients, self.job.run_dir / "gradients.pt")
        return super().clip_gradient()


class Basic(NotesItsGradient, trainers.BasicTrainer): ...


class Sharded(NotesItsGradient, trainers.FSDPTrainer): ...


class Split(NotesItsGradient, trainers.TensorParallelTrainer): ...


@pytest.mark.parametrize(
    "kind, layout",
    [
        ("Basic", []),
        ("Basic", ["adapter=lora"]),
        ("Sharded", ["trainer=FSDPTrainer", "fixed_shapes=true"]),
        ("Sharded", [*FSDP, "activation_checkpointing=true"]),
        ("Split", TP),
        pytest.param("Sharded", [*FSDP, "trainer.cp_size=2", "trainer.cpu_offload=true"], marks=pytest.mark.slow),
        pytest.param("Sharded", [*FSDP, "adapter=lora", "model.policy_dtype=bfloat16"], marks=pytest.mark.slow),
        pytest.param("Sharded", [*FSDP, "adapter=qlora"], marks=pytest.mark.slow),
        pytest.param("Split", [*TP, "adapter=lora"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_keys_as_large_as_pythias_leave_the_gradient_sound(kind, layout, run, tiny, tmp_path):
    fragile = with_large_key_biases(tiny("gpt_neox"), tmp_path / "fragile")
    if "adapter=qlora" in layout:  # so that both precisions round the base to the same 4 bits
        model = plain_model(fragile)
        for weight in model.parameters():
            weight.data = weight.data.bfloat16().float() if weight.ndim > 1 else weight.data
        model.save_pretrained(fragile)
    settings = [f"model.name_or_path={fragile}", "n_examples=7"]
    settings += [*layout, f"trainer._target_=test_gpu_route.{kind}", "n_eval_examples=0"]
    runs = run(*settings, MIXED), run(*settings, "model.policy_dtype=float32")
    rounded, exact = (torch.load(each.folder / "gradients.pt") for each in runs)
    assert relative_error(rounded, exact) < 0.1
    # transformers' split layers round otherwise without gradients, as in the reference pass.
    assert runs[0].series("rewards_train/chosen") == [pytest.approx(0, abs=0.01 * (kind == "Split"))]
    assert "n_workers=2" not in layout or "padded rows" not in runs[0].printed_by_workers()


def test_the_sampler_keeps_such_keys_apart_too(arguments, tiny, tmp_path):
    fragile = with_large_key_biases(tiny("gpt_neox"), tmp_path / "fragile")

    def work(job):
        policy, prompts = trainers.FSDPTrainer(job).policy, [example.prompt for example in job.data.train]
        draws = torch.rand(len(prompts), 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        drawn, plain = policy.draw_samples(job.tokenizer, prompts, draws), plain_model(fragile)
        errors = [each.logp - plain_logps(plain, p, each.tokens).sum() for p, each in zip(prompts, drawn, strict=True)]
        assert policy.packed and max(map(abs, errors)) < 0.3

    helpers.run_with(arguments(f"model.name_or_path={fragile}", MIXED, "trainer=FSDPTrainer"), work)


def test_a_run_whose_gradient_is_still_noise_is_refused(run, tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loading, "make_keys_exact", lambda *_: None)
    run(f"model.name_or_path={tiny('gpt_neox')}", MIXED, "n_examples=0")
    assert cosine_in(capsys.readouterr().out) > 0.99
    fragile = f"model.name_or_path={with_large_key_biases(tiny('gpt_neox'), tmp_path / 'fragile')}"
    with pytest.raises(UserError, match="cosine of 0.[0-8].*model.fsdp_policy_mp=null"):
        run(fragile, MIXED)
    assert run(fragile, "model.fsdp_policy_mp=null", f"local_run_dir={tmp_path / 'run1'}").weights()


def test_the_checks_figures_are_those_of_the_plain_float32_gradient(arguments, tiny, tmp_path):
    fragile = with_large_key_biases(tiny("gpt_neox"), tmp_path / "fragile")
    examples, plain = helpers.data_of(arguments()).train[: precision.N_EXAMPLES], plain_model(fragile)
    scorer = probed_scorer(fragile, torch.bfloat16)
    mixed = copy.deepcopy(scorer)
    for example in examples:
        chosen, rejected = (plain_logps(plain, example.prompt, response).sum() for response in example.responses)
        (chosen - rejected).backward()
    chosen, rejected = by_response(mixed(examples)[0], examples)
    (chosen - rejected).sum().backward()
    rounded, exact = (torch.cat([each.grad.flatten() for each in model.parameters()]) for model in (mixed, plain))
    expected = [F.cosine_similarity(rounded, exact, dim=0).item(), (rounded.norm() / exact.norm()).item()]

    def work(job):
        scorer.blocks = find_blocks(scorer.model, None)
        assert precision.compare_gradients(scorer, examples) == pytest.approx(expected, rel=2e-3)

    helpers.run_with(arguments(), work)


def test_responses_that_begin_alike_raise_no_false_alarm(run, tmp_path, capsys):
    rows = [dict(prompt=f"the {n}", chosen=" cat" * 90 + " yes", rejected=" cat" * 90 + " no") for n in range(4)]
    (tmp_path / "alike.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run(MIXED, f"datasets=[{tmp_path / 'alike.jsonl'}]", "max_length=512", "n_examples=0", "n_eval_examples=0")
    assert cosine_in(capsys.readouterr().out) > 0.99


def test_the_check_covers_4_bit_weights_and_says_when_it_has_no_room(run, tiny, monkeypatch, capsys):
    settings = [f"model.name_or_path={tiny('dbrx')}", "adapter=qlora", "model.policy_dtype=bfloat16", "n_examples=0"]
    figures, compare = [], precision.compare_gradients
    monkeypatch.setattr(precision, "compare_gradients", lambda *a: figures.extend(compare(*a)) or figures)
    run(*settings)
    assert 0.9 < figures[0] < 1 - 1e-5  # unrounded: on some CPUs the printed cosine is 1.000
    assert cosine_in(capsys.readouterr().out) == round(figures[0], 3)
    monkeypatch.setattr(devices, "free_memory", lambda *_: 0)
    run(*settings)
    assert "too little free memory to check" in capsys.readouterr().out


@pytest.mark.parametrize("size", [1e-9, 1, 1e6])
def test_float16_attention_keeps_a_gradient_of_any_size(size):
    torch.manual_seed(0)
    exact = [(torch.randn(1, 2, 9, 8, dtype=torch.float64) + 500 * (n == 1)).requires_grad_() for n in range(3)]
    ours, above = [each.detach().float().requires_grad_() for each in exact], size * torch.randn(9, 2, 8)

    def attend(*states):
        return F.scaled_dot_product_attention(*(each.transpose(0, 1) for each in states), is_causal=True).transpose(
            0, 1
        )

    with torch.autocast("cpu", torch.bfloat16):
        attention.in_kernels_dtype(attend, *ours).backward(above.bfloat16())
    attend(*(each[0].transpose(0, 1) for each in exact)).backward(above.double())
    assert all((a.grad - b.grad).norm() < 0.01 * b.grad.norm() for a, b in zip(ours, exact, strict=True))
