"""Whether bfloat16 is sound: Pythia's keys, and the check of the gradient."""

import copy
import json
import re

import helpers
import pytest
import torch
import torch.nn.functional as F
from helpers import plain_logps, plain_model, relative_error
from resuming import FSDP, TP
from scoring import probed_scorer, slow

import trainers
from leandpo import attention, devices, parallel
from leandpo.architecture import find_blocks
from leandpo.errors import UserError
from leandpo.model import loading, precision
from leandpo.packing import by_response

MIXED = "model.fsdp_policy_mp=bfloat16"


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
        slow("Sharded", [*FSDP, "trainer.cp_size=2", "trainer.cpu_offload=true", "activation_checkpointing=true"]),
        slow("Sharded", [*FSDP, "adapter=qlora"]),
        slow("Split", [*TP, "adapter=lora"]),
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
    settings += [*layout, f"trainer._target_=test_precision.{kind}", "n_eval_examples=0"]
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
        heads_first = (each.transpose(0, 1) for each in states)
        return F.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(0, 1)

    with torch.autocast("cpu", torch.bfloat16):
        attention.in_kernels_dtype(attend, *ours).backward(above.bfloat16())
    attend(*(each[0].transpose(0, 1) for each in exact)).backward(above.double())
    assert all((a.grad - b.grad).norm() < 0.01 * b.grad.norm() for a, b in zip(ours, exact, strict=True))
