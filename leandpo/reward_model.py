"""A Bradley–Terry reward model as a loss. model/reward_head.py saves it as a sequence classifier."""

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from transformers import PreTrainedTokenizerBase

from leandpo.loss_api import Columns, Loss, LossOutput, Responses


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
