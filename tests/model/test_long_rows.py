"""Long rows: attention in blocks, and sequence parallelism on real processes."""

from functools import partial

import helpers
import pytest
import torch
from helpers import assert_same_run, weights_in
from loss_cases import FILES, options_for
from resuming import SIX, assert_identical, cut_back
from scoring import CANNOT_BE_PACKED, assert_equals_plain_forward, probed_scorer, random_examples
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leandpo import attention
from leandpo.attention import attend_where
from leandpo.errors import UserError
from leandpo.examples import Example
from leandpo.model import adapters
from trainers import FSDPTrainer

FSDP = "trainer=FSDPTrainer"
TWO, FOUR, TWO_BY_TWO = ([FSDP, f"n_workers={n}", f"trainer.cp_size={size}"] for n, size in [(2, 2), (4, 4), (4, 2)])


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "mistral", "gemma2"])
@pytest.mark.parametrize("block", [1, 3, 8])
def test_attention_in_blocks_equals_the_plain_forward(architecture, block, tiny, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_QUERIES", block)
    monkeypatch.setattr(attention, "MOST_SCORES", 0)
    examples = random_examples(block, count=2, n_responses=3)
    assert_equals_plain_forward(probed_scorer(tiny(architecture)), tiny(architecture), examples)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        self.elements = max([self.elements, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
def test_twice_the_tokens_take_no_more_than_twice_the_memory(architecture, dtype, tiny, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_QUERIES", 32)
    monkeypatch.setattr(attention, "MOST_SCORES", 2**10)
    scorer = probed_scorer(tiny(architecture), dtype)

    def sizes(n):
        saved = []
        counting = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each)
        with Largest() as largest:
            with counting:
                logps = scorer([Example([1] * n, [[2] * n, [3] * n])])[0]
            logps.sum().backward()
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
        return torch.tensor([largest.elements, sum(storages.values())])

    assert (sizes(384) / sizes(192)).max() < 2.02


def test_many_blocks_add_no_rounding_to_the_gradient(monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_QUERIES", 1)
    states = torch.randn(3, 512, 1, 8, generator=torch.Generator().manual_seed(0)).bfloat16()

    def gradients(dtype):
        query, key, value = (each.to(dtype).requires_grad_() for each in states)
        attend = partial(attend_where, torch.ones(1, 1, dtype=torch.bool), layer=attention.Layer(0.3))
        attention.in_blocks(attend, query, key, value, None).sum().backward()
        return torch.stack([key.grad, value.grad]).flatten(1).float()

    exact = gradients(torch.float32)
    assert ((gradients(torch.bfloat16) - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.005


def test_offloading_saves_each_blocks_input_and_changes_no_number(run, monkeypatch):
    packed, hooks = [], torch.autograd.graph.saved_tensors_hooks

    def watched(pack, unpack):
        return hooks(lambda tensor: packed.append(tensor.shape) or pack(tensor), unpack)

    settings = ["activation_checkpointing=true", "n_examples=7", FSDP, "model.fsdp_policy_mp=bfloat16"]
    kept = run(*settings, "check_precision=false")
    monkeypatch.setattr(torch.autograd.graph, "saved_tensors_hooks", watched)
    assert_identical(run(*settings, "check_precision=false", "activation_offload=true"), kept)
    assert [shape[-1] for shape in packed if shape[-1]] == [32, 32]


# ---- Sequence parallelism


@pytest.mark.parametrize(
    "architecture, layouts",
    [
        ("gemma2", [TWO_BY_TWO]),
        pytest.param("gemma2", [TWO, FOUR], marks=pytest.mark.slow),
        *(
            pytest.param(name, [TWO, FOUR, TWO_BY_TWO], marks=pytest.mark.slow)
            for name in ["llama", "gpt_neox", "qwen3", "mixtral"]
        ),
    ],
)
def test_one_example_per_batch_equals_plain_training(architecture, layouts, check_against_plain_training, tiny):
    check_against_plain_training([f"model.name_or_path={tiny(architecture)}", "batch_size=1", "n_examples=5"], layouts)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_every_loss_equals_plain_training(name, check_against_plain_training, tiny, tmp_path):
    check_against_plain_training([*options_for(name, tiny, tmp_path), "batch_size=8", "n_examples=13"], [TWO])


@pytest.mark.slow
def test_a_row_may_be_shorter_than_its_workers_are_many(check_against_plain_training, tmp_path):
    (file := tmp_path / "short.jsonl").write_text('{"prompt": "a", "completion": " cat"}\n')
    check_against_plain_training([f"datasets=[{file}]", "loss=sft", "batch_size=1", "n_epochs=2"], [FOUR])


class Watching(FSDPTrainer):
    def update(self, batch, *arguments):
        drawn, in_the_head = [], []

        def term(logps, _):
            in_the_head.append(logps.std(1).min())
            return logps[:, 0]

        hook = self.policy.model.model.register_forward_pre_hook(lambda *_: drawn.append(torch.rand(1).item()))
        for _ in range(2):
            with torch.no_grad(), adapters.dropout(self.policy, active=True):
                self.policy(batch, term, self.policy(batch, keep_logits=True)[1])
        hook.remove()
        all_drawn = [None, None]
        torch.distributed.all_gather_object(all_drawn, (drawn, torch.rand(1).item()))
        (first, for_loss), (second, also_for_loss) = all_drawn
        assert len({*first, *second}) == 8 and for_loss == also_for_loss
        assert min(in_the_head) > 1e-3
        return super().update(batch, *arguments)


@pytest.mark.slow
def test_each_slice_has_dropout_of_its_own_and_the_head_sees_only_real_tokens(run):
    watched = ["trainer._target_=test_long_rows.Watching", "adapter=lora", "adapter.dropout=0.1", "n_examples=7"]
    assert len(run(*TWO, *watched).series("grad_norm")) == 1


@pytest.mark.slow
def test_three_workers_take_two_key_heads(check_against_plain_training, tiny):
    model = tiny("qwen3", num_attention_heads=6)
    check_against_plain_training([f"model.name_or_path={model}"], [[FSDP, "n_workers=3", "trainer.cp_size=3"]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings, tolerance",
    [
        (["adapter=lora", "live_reference=true", "activation_checkpointing=true", "activation_offload=true"], 1e-4),
        (["adapter=qlora", "gradient_accumulation_steps=2"], 1e-4),
        (["live_reference=true", "max_grad_norm=1", "trainer.cpu_offload=true"], 1e-4),
        (["model.fsdp_policy_mp=bfloat16"], 5e-2),
        (["compile=true"], 1e-4),
    ],
    ids=str,
)
def test_other_settings_follow_one_process(settings, tolerance, run, tiny):
    start = {} if settings[0].startswith("adapter") else weights_in(tiny())
    alone = run(FSDP, *(each for each in settings if each != "compile=true"))
    assert_same_run(run(*settings, *TWO), alone, start, tolerance)


@pytest.mark.slow
def test_it_samples_alike_and_resumes_on_any_layout(run, tiny, tmp_path):
    settings = [*SIX, "sample_during_eval=true", "n_eval_model_samples=3", "max_length=32"]
    alone, shared = run(*settings), run(*settings, *TWO)
    assert shared.read("samples.jsonl") == alone.read("samples.jsonl") != []
    assert_identical(run(*settings, *TWO, cut_back(shared, 14, tmp_path / "same")), shared)
    for number, (first, then) in enumerate([(shared, []), (alone, TWO_BY_TWO)]):
        assert_same_run(run(*settings, *then, cut_back(first, 14, tmp_path / str(number))), alone, weights_in(tiny()))


def test_a_run_stays_within_the_positions_that_longrope_does_not_rescale(run, tmp_path, capsys):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "rope_theta": 100.0}
    rope["original_max_position_embeddings"] = 36
    model = helpers.save_tiny_model(tmp_path / "model", "llama", rope_parameters=rope)
    settings = [f"model.name_or_path={model}", "max_length=null", "sample_during_eval=true"]
    assert_same_run(run(*settings, "micro_batch_tokens=1"), run(*settings), weights_in(model))
    assert "skipped, over 36 tokens" in capsys.readouterr().out
    with pytest.raises(UserError, match="max_length=37 is above the 36 positions"):
        run(*settings, "max_length=37")


@pytest.mark.parametrize(
    "settings, message",
    [
        ([FSDP, "trainer.cp_size=2"], "does not divide the 1 worker"),
        ([FSDP, "trainer.cp_size=0"], "trainer.cp_size must be"),
        ([FSDP, "trainer.cp_size=null"], "trainer.cp_size must be"),
        ([FSDP, "trainer.cp_size=3", "n_workers=3"], "does not divide the 4 heads"),
        (["+trainer.cp_size=2", "n_workers=2"], "needs trainer=FSDPTrainer"),
        (["trainer=TensorParallelTrainer", "+trainer.cp_size=2", "n_workers=2"], "needs trainer=FSDPTrainer"),
        ([*TWO, "fixed_shapes=true"], "does not work with fixed shapes"),
        (["activation_offload=true"], "needs activation_checkpointing=true"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, run, no_weights):
    no_weights()
    with pytest.raises(UserError, match=message):
        run(*settings)


@pytest.mark.parametrize("architecture", CANNOT_BE_PACKED)
def test_a_reference_that_needs_padded_rows_is_refused(architecture, run, tiny):
    """It is a UserError only if no worker has started."""
    with pytest.raises(UserError, match="trainer.cp_size needs packed rows"):
        run(*TWO, f"model.reference={tiny(architecture)}")
