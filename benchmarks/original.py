"""The method of the DPO paper's code as a rival, for benchmarks/harness.py. It needs only torch and transformers."""

from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import BETA, DEVICE, LR, Batches, Result
from leandpo.examples import Example


def load(model: str, dtype: torch.dtype = torch.float32) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)


def padded_loop(model: str, batches: Batches, paper: Any = None, micro_batch_size: int | None = None) -> Result:
    """A padded row per response, logits at every position and a live reference.

    `paper` is a config whose precision, RMSprop, warm-up and clipping replace the harness's settings.
    """
    dtype = getattr(torch, paper and paper.model.fsdp_policy_mp or "float32")
    result, policy, reference = Result(), load(model).to(DEVICE), load(model, dtype).to(DEVICE)
    if paper:
        optimizer: Any = torch.optim.RMSprop(policy.parameters(), paper.lr)
    else:
        optimizer = torch.optim.AdamW(policy.parameters(), LR, weight_decay=0, fused=True)
    warmup_steps, max_grad_norm = (paper.warmup_steps, paper.max_grad_norm) if paper else (0, 1)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda update: min(1, (update + 1) / (warmup_steps + 1)))

    def pad(rows: list[list[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(DEVICE)

    def gaps(scorer: Any, batch: list[Example]) -> Tensor:
        texts = [(example.prompt, example.responses[side]) for side in (0, 1) for example in batch]
        tokens = pad([prompt + response for prompt, response in texts])
        roles = pad([[1] * len(prompt) + [2] * len(response) for prompt, response in texts])  # 0 is padding
        with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
            logits = scorer(tokens, attention_mask=roles > 0, use_cache=False).logits[:, :-1]
        logps = logits.float().log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        chosen, rejected = (logps * (roles[:, 1:] == 2)).sum(1).chunk(2)
        return chosen - rejected

    with result.timing():
        for batch in batches:
            size, shares = micro_batch_size or len(batch), []
            for part in (batch[start : start + size] for start in range(0, len(batch), size)):
                with torch.no_grad():
                    reference_gaps = gaps(reference, part)
                loss = -torch.nn.functional.logsigmoid(BETA * (gaps(policy, part) - reference_gaps)).sum() / len(batch)
                loss.backward()
                shares.append(loss.detach())
            torch.nn.utils.clip_grad_norm_(policy.parameters(), max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            warm_up.step()
            result.losses.append(torch.stack(shares).sum().item())
    return result
