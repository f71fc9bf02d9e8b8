"""A Bradley–Terry reward model: its loss, and its checkpoint, which opens as a sequence classifier too.

That is a causal LM's folder with one more weight. An adapter's has the head beside it, and merge.py joins them.
"""

import copy
from pathlib import Path
from typing import Any

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES as CLASSIFIERS

from leandpo.architecture import hidden_size
from leandpo.data.prepared import PreparedData
from leandpo.data.tokenization import Tokenizer
from leandpo.errors import UserError
from leandpo.loss_api import Columns, Loss, LossOutput, Responses
from leandpo.model.checkpoint_info import LOSS_WEIGHTS, checkpoint_info
from leandpo.model.weights import Source

HEAD = "score.weight"  # [1, d], in the loss and in transformers' classifiers
READING = ("reward_input", "reward_template_arguments")


class RewardModel(Loss):
    """−log σ(r(y+) − r(y−)), where r is linear in one hidden state. Stiennon et al. 2020, arXiv:2009.01325.

    That state is the one that transformers' classifiers read: at the last token that is not the pad token.
    """

    needs_reference = False
    needs_hidden = True
    needs_logps = False  # so the LM head does not run, and its log-probabilities are NaN
    trains_classifier = True

    def set_up_for_model(self, hidden_size: int, tokenizer: PreTrainedTokenizerBase) -> None:
        self.pad_token_id = tokenizer.pad_token_id
        self.score = nn.Linear(hidden_size, 1, bias=False)
        nn.init.normal_(self.score.weight, std=(hidden_size + 1) ** -0.5)

    def reward(self, responses: Responses) -> Tensor:
        assert responses.hidden is not None and responses.hidden_before is not None
        of_prompt, of_tokens = self.score(responses.hidden_before[:, :1]), self.score(responses.hidden)
        rewards = torch.cat([of_prompt, of_tokens], 1)  # [B, 1+T, 1]
        is_text = responses.mask & (responses.tokens != self.pad_token_id)
        last = (is_text * torch.arange(1, rewards.shape[1], device=rewards.device)).amax(1)  # 0 is the prompt's end
        return rewards[..., 0].gather(1, last[:, None])[:, 0]

    def forward(self, chosen: Responses, rejected: Responses, columns: Columns) -> LossOutput:
        chosen_rewards, rejected_rewards = self.reward(chosen), self.reward(rejected)
        return LossOutput(-logsigmoid(chosen_rewards - rejected_rewards), chosen_rewards, rejected_rewards)


# ---- Its checkpoint


def check_can_be_saved(model: PreTrainedModel, loss: nn.Module) -> None:
    """The model's classifier has to be the same body under the same names, with nothing but the loss's head on it."""
    config, added = copy.deepcopy(model.config), None
    config.num_labels = 1
    if config.model_type in CLASSIFIERS and type(model).__module__.startswith("transformers."):
        with torch.device("meta"):
            weights = AutoModelForSequenceClassification.from_config(config).state_dict()
        added = {name: weights[name].shape for name in weights.keys() - model.state_dict().keys()}
    if added != {HEAD: (1, hidden_size(model))}:
        raise UserError(f"transformers has no classifier with a linear head for {type(model).__name__}, to save it as")
    if added != {name: weight.shape for name, weight in loss.named_parameters() if name.startswith("score.")}:
        raise UserError(
            f"{type(loss).__name__} is saved as a classifier, so its score must be nn.Linear(size, 1, bias=False). "
            "For another head, set trains_classifier = False, and read it from the checkpoint's loss.pt"
        )


def pad_with_eos(tokenizer: Tokenizer, pad_token: str | None, start: Source) -> None:
    """A classifier skips padding, so a text then gets one reward whether or not its user ends it with EOS.

    A start model that is a reward model keeps its own pad token, and so the position at which its head was trained.
    """
    own: Any = start.config().get_text_config().pad_token_id if _is_one_label_classifier(start.config()) else None
    wanted = tokenizer.convert_ids_to_tokens(own) if own in range(len(tokenizer)) else tokenizer.eos_token
    if pad_token not in (None, wanted):
        raise UserError("a reward model pads with its EOS token, or as its start model did: leave model.pad_token out")
    tokenizer.pad_token = wanted


def stored_in(source: Source) -> dict[str, Tensor]:
    """The head of a start model that is a reward model already. Empty for any other."""
    if source.adapter and trained_on(Path(source.adapter)):
        return {HEAD: torch.load(Path(source.adapter) / LOSS_WEIGHTS, weights_only=True)[HEAD]}
    if not _is_one_label_classifier(source.config()):
        return {}
    model, report = AutoModelForSequenceClassification.from_pretrained(source.base, output_loading_info=True)
    if HEAD in report["missing_keys"]:
        raise UserError(f"{source.base} is a reward model by its config, but its files lack {HEAD}")
    return {HEAD: model.state_dict()[HEAD].clone()}


def _is_one_label_classifier(config: PreTrainedConfig) -> bool:
    names = config.architectures or []
    return any(name.endswith("ForSequenceClassification") for name in names) and config.num_labels == 1


def is_reward_model(source: Source) -> bool:
    if source.adapter:
        return bool(trained_on(Path(source.adapter)))
    return _is_one_label_classifier(source.config())


def how_it_reads(data: PreparedData, config: DictConfig) -> dict[str, Any]:
    """For a checkpoint, so that reward_model= writes a text as training did."""
    form = "text" if not data.has_chats else "as_given" if data.has_texts else "chat"
    arguments = OmegaConf.to_container(OmegaConf.create(config.model.chat_template_kwargs or {}), resolve=True)
    return dict(zip(READING, (form, arguments), strict=True))


def trained_on(checkpoint: Path) -> dict[str, Any]:
    """What `how_it_reads` gave. Empty for the checkpoint of a language model."""
    return {key: value for key, value in checkpoint_info(checkpoint).items() if key in READING}


def describe_as_classifier(folder: Path, tokenizer: Tokenizer, reading: dict[str, Any]) -> None:
    config: Any = AutoConfig.from_pretrained(folder)
    config.update({"architectures": [CLASSIFIERS[config.model_type]], "num_labels": 1, **reading})
    config.pad_token_id = config.get_text_config().pad_token_id = tokenizer.pad_token_id
    config.save_pretrained(folder)
