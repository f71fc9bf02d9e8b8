"""The data of an online run: a dataset's distinct prompts with their rows, checked and tokenised before it starts."""

import hashlib
import json
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf

from leandpo import checksums, code_identity, devices
from leandpo.data.bare_prompts import with_template
from leandpo.data.layouts import MAX_RESPONSES
from leandpo.data.prepared import PROMPTS, Examples, PreparedData, build_once
from leandpo.data.prompts import Prompt, distinct_prompts, in_order, save_prompts
from leandpo.data.records import PAIR_SCORES
from leandpo.data.rows import plain_name
from leandpo.data.splits import dataset_names, find_splits
from leandpo.data.tokenization import Encoder, Tokenizer
from leandpo.data.values import Skip, number
from leandpo.errors import UserError, whole_number
from leandpo.evaluation.questions import TokenizedPrompt, default_new_tokens, encode_prompts
from leandpo.evaluation.reward_function import Reward, RewardFunction, reward_from
from leandpo.loss_api import Needs
from leandpo.model.weights import length_of_run

ASKED = "asked.jsonl"  # a line for each training prompt, then one for each that is evaluated on
SAMPLER = ("leandpo.online.batches", "leandpo.sampling", "leandpo.kv_cache")


def reward_of(config: DictConfig, device: torch.device = devices.HOST) -> Reward:
    """A reward model's weights load when it first scores."""
    options = {**config.online, "batch_size": config.online.n_samples, "model": config.model}
    try:
        reward = reward_from(OmegaConf.create(options), device)
    except UserError as error:  # it names the keys as eval.py has them
        raise UserError(
            re.sub(r"(?<![^ ])reward_(function|model|label|input|dtype)\b", r"online.\g<0>", str(error))
        ) from None
    if not reward:
        raise UserError("online training needs online.reward_function=<module.function> or online.reward_model=<model>")
    return reward


def code_of(config: DictConfig) -> tuple[dict[str, str], list[ModuleType]]:
    """What an online run's numbers also depend on: the identities of that code, and the user's modules in it."""
    identity = {"sampler": code_identity.of_modules(map(import_module, SAMPLER))}
    if config.online.reward_function is not None and isinstance(reward := reward_of(config), RewardFunction):
        return identity | {"reward function": reward.identity}, [reward.module]
    return identity, []


def check(config: DictConfig, needs: Needs, encoder: Encoder) -> None:
    online, loss = config.online, f"loss={config.loss.name}"
    if whole_number("online.n_samples", online.n_samples, 2) > MAX_RESPONSES:
        raise UserError(f"online.n_samples is limited to {MAX_RESPONSES:,}")
    if type(online.temperature) not in (int, float) or not 0 < online.temperature < np.inf:
        raise UserError("online.temperature must be a number above 0, or a prompt's samples would all be the same")
    n_new = 0 if online.max_new_tokens is None else whole_number("online.max_new_tokens", online.max_new_tokens, 1)
    if encoder.cuts and (needed := encoder.max_prompt_length + n_new) > encoder.max_length:
        raise UserError(
            f"a prompt of max_prompt_length={encoder.max_prompt_length} and online.max_new_tokens="
            f"{online.max_new_tokens} need {needed} tokens: lower one, or raise max_length={config.max_length}"
        )
    if needs.classifier:
        raise UserError(f"{loss} trains a classifier, which cannot sample: leave online.n_samples out")
    if needs.token_columns:
        raise UserError(f"{loss} reads {needs.token_columns[0]} for each token, which online samples do not have")
    if config.max_responses is not None or config.score_turns != "last":
        raise UserError(
            "max_responses and score_turns apply to the data's responses, which an online run does not read"
        )
    reward_of(config)


def columns_of(prompt: Prompt, needs: Needs) -> dict[str, float]:
    """Those that the loss reads from the row. The others come with the samples."""
    of_samples = ("label",) if needs.data == "unpaired" else PAIR_SCORES if needs.data == "pairs" else ()
    try:
        return {name: number(prompt.row, plain_name(name)) for name in needs.columns if name not in of_samples}
    except (Skip, UserError) as error:
        raise UserError(f"the loss cannot read the row of {prompt.followed_by('')[-60:]!r}: {error}") from None


def prepare_prompts(config: DictConfig, tokenizer: Tokenizer, needs: Needs, cache_dir: Path) -> PreparedData:
    encoder, n_new = Encoder.of(config, tokenizer, length_of_run(config)), config.online.max_new_tokens
    check(config, needs, encoder)
    n_eval = whole_number("n_eval_examples", config.n_eval_examples, 0)
    names = dataset_names(config.datasets)
    datasets = [find_splits(name, config.sources, str(cache_dir / "datasets"), with_test=n_eval > 0) for name in names]
    datasets = with_template(datasets, encoder)
    held_out = distinct_prompts(datasets, held_out=True) if n_eval else {}
    found = distinct_prompts(datasets if n_eval else [(train, train) for train, _ in datasets], held_out=False)
    held_out_ids = {prompt.id for prompt in held_out.values()}
    training = {key: prompt for key, prompt in found.items() if prompt.id not in held_out_ids}
    if found and not any(prompt.text for prompt in found.values()):
        hint = "to ask a column of whole texts, name it in the source, as columns: {prompt: text}"
        raise UserError(f"every prompt of {', '.join(names)} is empty: {hint}")
    if len(training) < len(found):
        print(f"  {len(found) - len(training):,} training prompts are left out, as they are also held out")

    # A short run tokenises only the prompts that it will reach.
    ordered = in_order(training, config.seed) if config.shuffle else list(training.values())
    max_skipped = max(split.source.max_skipped for split, _ in datasets)
    train = encode_prompts(encoder, ordered, config.n_examples or len(ordered), n_new, encoder.max_length, max_skipped)
    evaluated = encode_prompts(encoder, in_order(held_out), n_eval, n_new, encoder.max_length)
    if not train:
        raise UserError(f"{', '.join(names)} has no training prompt")
    for question in train + evaluated:
        columns_of(question.prompt, needs)
    n_responses = {"list": config.online.n_samples, "chosen": 1}.get(needs.data, 2)
    # Of all prompts in the files' order, so that it is the same for every seed and length of run.
    reading = ascii([sorted(tokenizer.get_vocab().items()), tokenizer.chat_template, [q.tokens for q in evaluated]])
    asked = [*training.values(), *(question.prompt for question in evaluated)]
    fingerprint = f"{_digest([reading, *map(_line, asked)])}-{len(evaluated)}"
    shape = n_responses, n_new or default_new_tokens(encoder, asked), encoder.max_length
    data = _store(train, evaluated, in_order(held_out), shape, fingerprint, cache_dir)
    print(f"Data: {len(train):,} training and {len(evaluated):,} evaluation prompts, kept in {data.entry}", flush=True)
    return data


def _store(
    train: list[TokenizedPrompt],
    evaluated: list[TokenizedPrompt],
    held_out: list[Prompt],
    responses_shape: tuple[int, int, int],  # how many, their most tokens, and the most with a prompt
    fingerprint: str,
    cache_dir: Path,
) -> PreparedData:
    """As an entry of the token cache, whose examples have stand-ins for the longest responses that may be drawn.

    Those are stretches of the prompts' text. They give the sampler its length, and serve the dry run and the
    check of bfloat16.
    """
    questions, (n_responses, n_new, max_length) = train + evaluated, responses_shape
    lines = "".join(_line(each.prompt) for each in questions)

    def build(folder: Path) -> None:
        tokens = np.concatenate([each.tokens for each in questions], dtype=np.int32)
        np.resize(tokens, max(len(tokens), n_responses * n_new)).tofile(folder / "tokens.bin")
        lengths = np.array([len(each.tokens) for each in questions])
        table = np.zeros(len(questions), [("spans", np.int64, (1 + n_responses, 2)), ("columns", [])])
        table["spans"][:, 0] = np.stack([lengths.cumsum() - lengths, lengths], 1)
        table["spans"][:, 1:] = [(index * n_new, n_new) for index in range(n_responses)]
        table["spans"][:, 1:, 1] = np.minimum(n_new, max_length - lengths)[:, None]
        np.save(folder / "train.npy", table[: len(train)])
        np.save(folder / "eval.npy", table[len(train) :])
        (folder / ASKED).write_text(lines)
        (folder / PROMPTS).mkdir()
        save_prompts(folder / PROMPTS, held_out, np.unique([each.prompt.id for each in train]))

    content = [lines, ascii([[each.tokens for each in questions], len(train), held_out, responses_shape])]
    entry = cache_dir.resolve() / "tokens" / f"online-{_digest(content)}"
    build_once(entry, build)
    sides = Examples(entry / "train.npy", len(train)), Examples(entry / "eval.npy", len(evaluated))
    return PreparedData(*sides, fingerprint, entry, checksums.read(entry))


def _line(prompt: Prompt) -> str:
    return json.dumps(vars(prompt), default=str) + "\n"


def _digest(texts: Sequence[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:24]


class Asked:
    """A worker's view of the prompts behind `data.train` and then `data.eval`, which it parses as it needs them."""

    def __init__(self, data: Any) -> None:
        self.data, self.lines = data, (data.entry / ASKED).read_bytes().splitlines()

    def __getitem__(self, index: int) -> TokenizedPrompt:
        n_train = len(self.data.train)
        example = self.data.train[index] if index < n_train else self.data.eval[index - n_train]
        return TokenizedPrompt(Prompt(**json.loads(self.lines[index])), example.prompt)


def show_prompts(data: PreparedData, tokenizer: Tokenizer, n_shown: int) -> None:
    """For preview.py."""
    asked = Asked(data)
    for index in range(min(n_shown, len(data.train))):
        print(
            f"\nPrompt {index + 1}: {tokenizer.decode(asked[index].tokens)!r}\n  row: {asked[index].prompt.row!r:.500}"
        )
