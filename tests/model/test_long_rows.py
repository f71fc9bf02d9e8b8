"""Long rows: offloaded activations, and sequence parallelism on real processes."""

import helpers
import pytest
import torch
from helpers import assert_same_run, weights_in
from loss_cases import options_for
from resuming import SIX, assert_identical, cut_back
from scoring import CANNOT_BE_PACKED, KINDS_OF_LOSS, slow

from leandpo.errors import UserError
from leandpo.model import adapters
from trainers import FSDPTrainer

FSDP = "trainer=FSDPTrainer"
TWO, FOUR, TWO_BY_TWO = ([FSDP, f"n_workers={n}", f"trainer.cp_size={size}"] for n, size in [(2, 2), (4, 4), (4, 2)])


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
    "architecture, layout",
    [
        ("gemma2", TWO),
        slow("gpt_neox", TWO_BY_TWO),
        slow("mixtral", FOUR),
        slow("gpt_oss", TWO),
    ],
)
def test_one_example_per_batch_equals_plain_training(architecture, layout, check_against_plain_training, tiny):
    check_against_plain_training([f"model.name_or_path={tiny(architecture)}", "batch_size=1", "n_examples=5"], [layout])


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS_OF_LOSS)
def test_every_kind_of_loss_equals_plain_training(name, check_against_plain_training, tiny, tmp_path):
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
    "settings",
    [
        ["adapter=qlora", "live_reference=true", "activation_checkpointing=true", "activation_offload=true"],
        ["max_grad_norm=1", "trainer.cpu_offload=true", "gradient_accumulation_steps=2"],
    ],
    ids=str,
)
def test_other_settings_follow_one_process(settings, run, tiny):
    start = {} if settings[0].startswith("adapter") else weights_in(tiny())
    alone = run(FSDP, *settings)
    assert_same_run(run(*settings, *TWO), alone, start)


@pytest.mark.slow
def test_it_samples_alike_and_resumes_on_any_layout(run, tiny, tmp_path):
    settings = [*SIX, "sample_during_eval=true", "n_eval_model_samples=3", "max_length=32"]
    alone, shared = run(*settings), run(*settings, *TWO)
    assert shared.read("samples.jsonl") == alone.read("samples.jsonl") != []
    assert_identical(run(*settings, *TWO, cut_back(shared, 14, tmp_path / "same")), shared)
    assert_same_run(run(*settings, cut_back(shared, 14, tmp_path / "alone")), alone, weights_in(tiny()))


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
