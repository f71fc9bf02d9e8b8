"""A model to evaluate: its samples, and its exact KL divergence from another. Weights load only if work is left."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leandpo import adapters, devices, models
from leandpo.attention import attention_named
from leandpo.errors import UserError
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.prompts import Prompt
from leandpo.examples import Example
from leandpo.head import vocab_terms
from leandpo.job import Precision
from leandpo.layouts import Skip
from leandpo.logprobs import Scorer
from leandpo.packing import by_example
from leandpo.sampling import sample
from leandpo.sources import Source, find_source
from leandpo.tokenization import Encoder, load_tokenizer, stop_token_ids

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Question:
    """A prompt as one tokenizer reads it."""

    prompt: Prompt
    tokens: list[int]


@dataclass(frozen=True)
class Sample:
    question: Question
    tokens: list[int]  # with the token that stopped it, if one did
    text: str
    finished: bool  # False: it ran into max_new_tokens


class Policy:
    """The weights in `source`, in the precision and with the adapters and quantisation of the run in `config`."""

    def __init__(self, source: Source, config: Any, tokenizer: Any) -> None:
        self.source, self.config, self.tokenizer = source, config, tokenizer
        self.precision = Precision.of_policy(config.model)
        self.positions = getattr(source.config().get_text_config(), "max_position_embeddings", None) or sys.maxsize
        if source.adapter or config.adapter.name == "qlora":
            adapters.require("peft", *(["bitsandbytes"] if config.adapter.name == "qlora" else []))

    @classmethod
    def of_checkpoint(cls, folder: Path, config: Any, trust_remote_code: bool) -> "Policy":
        tokenizer = load_tokenizer(str(folder), trust_remote_code=trust_remote_code)
        return cls(find_source(str(folder), None, trust_remote_code), config, tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        return self.source.fingerprint()

    @property
    def identity(self) -> list[Any]:
        adapter = self.config.adapter.name
        return [self.fingerprint, repr(self.precision), adapter == "qlora", bool(self.source.adapter) and adapter]

    @cached_property
    def scorer(self) -> Scorer:
        adapter, source = self.config.adapter, self.source
        devices.set_up(DEVICE, tf32=False)
        model = models.load_model(source, self.precision.weights, len(self.tokenizer)).requires_grad_(False)
        if source.adapter and adapter.name == "none":
            model = adapters.merge_adapter(model, source.adapter)
        elif source.adapter:  # not merged, since half precision would round most of it away
            adapters.add_adapter(model, adapter, source.adapter, has_new_tokens=False)
        for block in models.find_blocks(model, None) if adapter.name == "qlora" else []:
            adapters.quantize(block.to(DEVICE), self.precision.compute)
        scorer = Scorer(model.to(DEVICE), DEVICE, self.precision.compute)
        if reason := scorer.probe(self.positions):
            print(scorer.use_padded_rows(reason))
        else:
            scorer.use_packed_rows()
        return scorer

    def unload(self) -> None:
        vars(self).pop("scorer", None)

    def encode(self, prompts: Sequence[Prompt], n_wanted: int, max_new_tokens: int) -> list[Question]:
        """The first prompts that the chat template takes, cut as in training if a whole sample would not fit."""
        max_length = self.config.max_length
        encoder = Encoder(self.tokenizer, max_length, self.config.max_prompt_length or max_length // 2)
        questions: list[Question] = []
        n_cut = 0
        for prompt in prompts:
            if len(questions) == n_wanted:
                break
            try:
                text = encoder.render(prompt.text, [], prompt.tools)[0]
            except Skip as reason:
                print(f"  skipped the prompt {prompt.followed_by('')[-60:]!r}: {reason}")
                continue
            ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
            whole, _ = encoder.split([ids, [*ids, encoder.eos]], is_chat=not isinstance(prompt.text, str))
            tokens, _ = encoder.truncate(whole or encoder.start, [[encoder.eos] * max_new_tokens], prompt.keep_start)
            if len(tokens) + max_new_tokens > self.positions:
                room = f"a prompt of {len(tokens)} tokens, in a model of {self.positions} positions"
                raise UserError(f"max_new_tokens={max_new_tokens} does not fit after {room}")
            n_cut += len(tokens) < len(whole)
            questions.append(Question(prompt, tokens))
        if n_cut:
            print(f"  {n_cut} prompts are cut to the run's max_prompt_length, to leave room for max_new_tokens")
        return questions

    def sample(
        self, questions: Sequence[Question], temperature: float, options: Any, memo: Memo, draw: int = 0
    ) -> list[Sample]:
        """A sample depends on its prompt, the seed and `draw`, and not on the other prompts or the batch size."""
        n_tokens, stops = options.max_new_tokens, stop_token_ids(self.tokenizer)

        def generate(batch: list[tuple[int, list[int]]]) -> list[list[int]]:
            generators = [np.random.default_rng([options.seed, draw, prompt_id]) for prompt_id, _ in batch]
            draws = torch.from_numpy(np.stack([generator.random(n_tokens) for generator in generators]))
            scorer, prompts = self.scorer, [tokens for _, tokens in batch]
            with attention_named(scorer.model, scorer.plain_attention), scorer.autocast():
                return sample(scorer.model, self.tokenizer, prompts, n_tokens, DEVICE, temperature, draws)

        setting = [self.identity, stops, float(temperature), n_tokens, options.seed, draw]
        items = [(question.prompt.id, question.tokens) for question in questions]
        drawn = memo.get("Sampling", setting, items, generate, options.batch_size)
        return [
            Sample(question, tokens, self.text_of(question, tokens, stops), finished=tokens[-1] in stops)
            for question, tokens in zip(questions, drawn, strict=True)
        ]

    def text_of(self, question: Question, tokens: list[int], stops: list[int]) -> str:
        """Decoded after its prompt, since some tokenizers drop the space at the start of a text."""
        context, whole = (
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (question.tokens, question.tokens + [token for token in tokens if token not in stops])
        )
        text = whole[len(context) :]
        return text if isinstance(question.prompt.text, str) else text.lstrip()  # a template adds its own space

    def kl_from(self, reference: "Policy", samples: Sequence[Sample], batch_size: int, memo: Memo) -> list[float]:
        """Each sample's sum, over its positions, of the exact KL between the two next-token distributions.

        Over samples at temperature 1 its mean is the KL between the distributions of whole responses.
        """

        @torch.no_grad()
        def compute(batch: list[tuple[list[int], list[int]]]) -> list[float]:
            examples = [Example(prompt, [tokens]) for prompt, tokens in batch]
            terms = vocab_terms(token_kl, self.scorer.logits(examples)[0], reference.scorer.logits(examples)[0])
            if not terms.isfinite().all():
                raise UserError(f"the KL of {self.source.adapter or self.source.base} is not finite")
            return [part.sum().item() for part in by_example(terms.cpu().double(), examples)]

        if self.identity == reference.identity:
            reference = self  # one copy of the weights will do
        items = [(each.question.tokens, each.tokens) for each in samples]
        return memo.get("KL", [self.identity, reference.identity], items, compute, batch_size)


def token_kl(logps: Tensor, reference_logps: Tensor) -> Tensor:
    """Two of [n, V], to [n]."""
    if logps.shape != reference_logps.shape:
        raise UserError("the reference has another number of tokens than the policy, so there is no KL between them")
    return (logps.exp() * (logps - reference_logps)).sum(1)
