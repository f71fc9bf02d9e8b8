"""What cannot work, or would give a wrong number, is refused before any weights load."""

import shutil

import helpers
import pytest
import torch

from leandpo.errors import UserError
from leandpo.losses import DPO


@pytest.mark.parametrize(
    "setting, message",
    [
        ("model.policy_dtype=bfloat16", "round most updates away.*model.fsdp_policy_mp=bfloat16"),
        ("loss=rloo", "needs the policy's own samples: set online.n_samples"),
        ("+warmup_ratio=0.1", "Did you mean warmup_steps"),
    ],
)
def test_what_would_train_to_a_wrong_number_is_refused(setting, message, run, no_weights):
    no_weights()
    for more in ([], ["dry_run=h100"]):
        with pytest.raises(UserError, match=message):
            run(setting, *more)


@pytest.mark.parametrize(
    "override, message",
    [
        ("model.name_or_path=null", "no model"),
        ("model.name_or_path=/no/such/model", "cannot open the model"),
        ("datasets=[nothing.jsonl]", "nothing.jsonl"),
        ("model.archive=nothing/policy.pt", "model.archive=nothing/policy.pt does not exist"),
        ("model.archive=/", "is not a checkpoint"),
        ("model.reference=nothing.pt", "does not exist"),
        ("max_length=4096", "above the 2048 positions"),
        ("model.block_name=Blok", "block_name=Blok"),
        ("model.policy_dtype=float16", "bfloat16"),
        ("model.fsdp_policy_mp=float16", "bfloat16"),
        ("model.fsdp_policy_mp=bf16", "must be one of"),
        ("optimizer=LBFGS", "cannot be used"),
        ("+optimizer_kwargs.momentun=0.9", "momentun"),
        ("lr_schedule=cos", "cosine"),
        ("batch_size=0", "batch_size must be"),
        ("micro_batch_tokens=0", "micro_batch_tokens must be"),
        ("model.tf32=off", "true or false"),
        ("lr=fast", "lr must be"),
        ("debug=no", "true or false"),
        ("n_epochs=null", "never end"),
        ("model.archive=123", "does not exist"),
        ("+optimizer_kwargs.lr=0.5", "by its own key"),
        ("loss.name=sft", "use loss=sft"),
    ],
)
def test_bad_input_is_refused_before_weights_load(override, message, run, no_weights, tmp_path):
    no_weights()
    with pytest.raises(UserError, match=message) as error:
        run(override)
    assert "\n" not in str(error.value) and not (tmp_path / "run0").exists()


def test_good_input_gets_as_far_as_loading_weights(run, no_weights):
    no_weights()
    with pytest.raises(helpers.WeightsLoaded):
        run()


def test_broken_weight_files_are_named(run, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:9000])
    torch.save([1], tmp_path / "policy.pt")
    for archive in [model, tmp_path / "policy.pt"]:
        with pytest.raises(UserError, match=f"cannot read {archive} as weights"):
            run(f"model.archive={archive}")


@pytest.mark.parametrize("name, value, message", [("data", "lists", "one of pairs"), ("columns", "weight", "a tuple")])
def test_a_need_that_cannot_be_met_is_refused(name, value, message, run, monkeypatch, no_weights):
    monkeypatch.setattr(DPO, name, value)
    no_weights()
    with pytest.raises(UserError, match=message):
        run()


@pytest.mark.parametrize(
    "target, message", [("nowhere.Trainer", "on PYTHONPATH"), ("trainers.FSDPTrainer", "trainer=FSDP")]
)
def test_a_trainer_that_cannot_be_used_is_named(target, message, run, no_weights):
    no_weights()
    with pytest.raises(UserError, match=message):
        run(f"trainer._target_={target}")
