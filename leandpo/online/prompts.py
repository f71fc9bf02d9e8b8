"""The data of an online run: a dataset's distinct prompts with their rows, checked and tokenised before it starts."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf

from leandpo import devices
from leandpo.data import prompts
from leandpo.data.layouts import MAX_RESPONSES
from leandpo.data.prepared import PROMPTS, PreparedData, build_once, short_hash
from leandpo.data.prompts import Prompt, TokenizedPrompt, encode_prompts, in_order
from leandpo.data.records import PAIR_SCORES, with_template
from leandpo.data.splits import find_datasets
from leandpo.data.tokenization import Encoder, Tokenizer
from leandpo.data.values import Skip, number, plain_name
from leandpo.errors import UserError, refuse_if, whole_number
from leandpo.evaluation.reward_function import Reward, reward_from
from leandpo.loss_api import Needs
from leandpo.model.weights import length_of_run

ASKED = "asked.jsonl"  # a line for each training prompt, then one for each that is evaluated on


def reward_of(config: DictConfig, device: torch.device = devices.HOST) -> Reward:
    """A reward model's weights load when it first scores."""
    options = {**config.online, "batch_size": config.online.n_samples, "model": config.model}
    try:
        reward = reward_from(OmegaConf.create(options), device)
    except UserError as error:  # it names the keys as eval.py has them
        message = re.sub(r"(?<![^ ])reward_(function|model|label|input|dtype)\b", r"online.\g<0>", str(error))
        raise UserError(message) from None
    if not reward:
        raise UserError("online training needs online.reward_function=<module.function> or online.reward_model=<model>")
    return reward


def check(config: DictConfig, needs: Needs, encoder: Encoder) -> None:
    online, loss = config.online, f"loss={config.loss.name}"
    if whole_number("online.n_samples", online.n_samples, 2) > MAX_RESPONSES:
        raise UserError(f"online.n_samples is limited to {MAX_RESPONSES:,}")
    if type(online.temperature) not in (int, float) or not 0 < online.temperature < np.inf:
        raise UserError("online.temperature must be a number above 0, or a prompt's samples would all be the same")
    n_new = 0 if online.max_new_tokens is None else whole_number("online.max_new_tokens", online.max_new_tokens, 1)
    if encoder.cuts and encoder.max_prompt_length + n_new > encoder.max_length:
        lengths = f"max_prompt_length={encoder.max_prompt_length} and online.max_new_tokens={n_new}"
        raise UserError(f"{lengths} need {encoder.max_prompt_length + n_new} tokens: lower one, or raise max_length")
    refuse_if(needs.classifier, f"{loss} trains a classifier, which cannot sample: leave online.n_samples out")
    refuse_if(needs.token_columns, f"{loss} reads {', '.join(needs.token_columns)} for each token, which samples lack")
    if config.max_responses is not None or config.score_turns != "last":
        raise UserError("max_responses and score_turns apply to the data's responses, which go unread online")
    reward_of(config)


def columns_of(prompt: Prompt, needs: Needs) -> dict[str, float]:
    """Those that the loss reads from the row. The others come with the samples."""
    of_samples = ("label",) if needs.data == "unpaired" else PAIR_SCORES if needs.data == "pairs" else ()
    try:
        return {name: number(prompt.row, plain_name(name)) for name in needs.columns if name not in of_samples}
    except (Skip, UserError) as error:
        raise UserError(f"the loss cannot read the row of {prompt.followed_by('')[-60:]!r}: {error.args[0]}") from None


def prepare_prompts(config: DictConfig, tokenizer: Tokenizer, needs: Needs, cache_dir: Path) -> PreparedData:
    """As an entry of the token cache, whose examples have stand-ins for the longest responses that may be drawn.

    Those are stretches of the prompts' text. They give the sampler its length, and serve the dry run and the
    check of bfloat16.
    """
    encoder, n_new = Encoder.of(config, tokenizer, length_of_run(config)), config.online.max_new_tokens
    check(config, needs, encoder)
    datasets = [with_template(splits, encoder) for splits in find_datasets(config, cache_dir)]
    training, held_out = prompts.read_sides(datasets)
    if training and not any(prompt.text for prompt in training):
        raise UserError(
            f"every prompt of {config.datasets} is empty: to ask whole texts, set columns: {{prompt: text}}"
        )

    # A short run tokenises only the prompts that it will reach.
    length = encoder.max_length
    encode = partial(encode_prompts, encoder, max_new_tokens=n_new, positions=length, room=length)
    ordered = in_order(training, config.seed) if config.shuffle else training
    max_skipped = max(splits[0].source.max_skipped for splits in datasets)
    train = encode(ordered, config.n_examples or len(ordered), max_skipped=max_skipped)
    evaluated = encode(in_order(held_out), config.n_eval_examples)
    refuse_if(not train, f"{config.datasets} has no training prompt")
    questions = train + evaluated
    for question in questions:
        columns_of(question.prompt, needs)

    # Of all prompts in the files' order, so that it is the same for every seed and length of run.
    asked = [*training, *(question.prompt for question in evaluated)]
    reading = ascii([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, [q.tokens for q in evaluated]])
    digest = short_hash("\n".join([reading, *(prompt.as_line(with_row=True) for prompt in asked)]).encode())
    n_new = n_new or prompts.default_new_tokens(encoder, asked)
    n_responses = {"list": config.online.n_samples, "chosen": 1}.get(needs.data, 2)
    lines = "".join(question.prompt.as_line(with_row=True) for question in questions)

    def build(folder: Path) -> None:
        tokens = np.concatenate([each.tokens for each in questions], dtype=np.int32)
        np.resize(tokens, max(len(tokens), n_responses * n_new)).tofile(folder / "tokens.bin")
        lengths = np.array([len(each.tokens) for each in questions])
        table = np.zeros(len(questions), [("spans", np.int64, (1 + n_responses, 2)), ("columns", [])])
        table["spans"][:, 0] = np.stack([lengths.cumsum() - lengths, lengths], 1)
        table["spans"][:, 1:] = [(index * n_new, n_new) for index in range(n_responses)]
        table["spans"][:, 1:, 1] = np.minimum(n_new, length - lengths)[:, None]
        np.save(folder / "train.npy", table[: len(train)])
        np.save(folder / "eval.npy", table[len(train) :])
        (folder / ASKED).write_text(lines)
        prompts.save_prompts(folder / PROMPTS, held_out, [each.prompt.id for each in train])

    key = [lines, [each.tokens for each in questions], len(train), held_out, n_responses, n_new, length]
    entry = cache_dir.resolve() / "tokens" / f"online-{short_hash(ascii(key).encode())}"
    build_once(entry, build)
    print(f"Data: {len(train):,} training and {len(evaluated):,} evaluation prompts, kept in {entry}", flush=True)
    return PreparedData.at(entry, digest, len(evaluated))


class Asked:
    """A worker's view of the prompts behind `data.train` and then `data.eval`, which it parses as it needs them."""

    def __init__(self, data: Any) -> None:
        self.data, self.lines = data, (data.entry / ASKED).read_bytes().splitlines()

    def __getitem__(self, index: int) -> TokenizedPrompt:
        n_train = len(self.data.train)
        example = self.data.train[index] if index < n_train else self.data.eval[index - n_train]
        return TokenizedPrompt(Prompt(**json.loads(self.lines[index])), example.prompt)
