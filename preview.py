"""Show the data as the model will see it, without loading weights.

    python preview.py model.name_or_path=openai-community/gpt2 datasets=[demo] loss=dpo

It takes train.py's arguments and fills the same cache, so the training run that follows does not tokenise again.
"""

from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np
from omegaconf import DictConfig

from leandpo.batching import is_online
from leandpo.data.prepared import Examples
from leandpo.data.tokenization import Tokenizer
from leandpo.examples import NOT_SCORED, DataKind
from leandpo.loss_api import Needs
from leandpo.loss_config import build_loss
from leandpo.model.weights import tokenizer_for
from leandpo.runtime.folders import get_local_dir
from leandpo.runtime.going_on import inherit
from leandpo.runtime.settings import check_values
from preference_datasets import prepare_data
from utils import run_with_hydra

PARTS = {
    "pairs": ["prompt", "chosen", "rejected"],
    "chosen": ["prompt", "response"],
    "unpaired": ["prompt", "completion", "mismatched"],
    "list": ["prompt", "all responses"],
}
PERCENTILES = [0, 50, 90, 99, 100]
LONGEST_PIECE = 24  # in tokens; a text may itself be replacement characters


def show(examples: Examples, tokenizer: Tokenizer, kind: DataKind, n_shown: int) -> None:
    for number, example in enumerate(examples[:n_shown], 1):
        columns = "".join(f", {name} = {value:g}" for name, value in example.columns.items())
        print(f"\nExample {number} (scored tokens are in [[ ]], with | between them){columns}")
        print(f"  {'prompt':<11}{tokenizer.decode(example.prompt)!r}")
        parts = [f"score {score:g} " for score in example.scores] if example.scores else PARTS[kind][1:]
        for index, (part, response) in enumerate(zip(parts, example.responses, strict=True)):
            turns = example.turns[index] if example.turns else [0] * len(response)
            print(f"  {part:<11}{with_scored_marked(response, turns, tokenizer)}")
            for name, values in example.token_columns.items():
                scored = [f"{value:g}" for value, turn in zip(values[index], turns, strict=True) if turn != NOT_SCORED]
                print(f"    {name + ' ':<9}{' '.join(scored)}")

    print(f"\n{'Tokens, after truncation':<26}" + "".join(f"{f'p{p}':>7}" for p in PERCENTILES))
    lengths = examples.lengths
    totals = lengths[:, 0] + lengths[:, 1:].max(axis=1)
    total = "prompt + all" if kind == "list" else "prompt + longest"
    for part, values in zip([*PARTS[kind], total], [*lengths.T, totals], strict=True):
        print(f"  {part:<24}" + "".join(f"{value:>7.0f}" for value in np.percentile(values, PERCENTILES)))


def with_scored_marked(ids: list[int], turns: list[int], tokenizer: Tokenizer) -> str:
    shown = ""
    for turn, run in groupby(zip(ids, turns, strict=True), itemgetter(1)):
        texts = [repr(piece)[1:-1] for piece in pieces([token for token, _ in run], tokenizer)]
        shown += "".join(texts) if turn == NOT_SCORED else f"[[{'|'.join(texts)}]]"
    return shown


def pieces(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """The text of each token. Tokens that share one character, as in Chinese or emoji, are shown as one."""
    texts, previous, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        # After the piece before it, as a tokenizer may drop the space that starts a text.
        text = str(tokenizer.decode(ids[previous:end]))
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or end - start == LONGEST_PIECE or end == len(ids):
            texts.append(text[len(tokenizer.decode(ids[previous:start])) :])
            previous, start = start, end
    return texts


def main(config: DictConfig) -> None:
    check_values(config)
    inherit(config, None, Path())
    n_shown = config.n_preview_examples
    needs, tokenizer = Needs(build_loss(config.loss)), tokenizer_for(config.model)
    cache_dir = get_local_dir(config.local_dirs)
    if not is_online(config):
        data = prepare_data(config, tokenizer, needs.data, needs.columns, cache_dir, needs)
        return show(data.train, tokenizer, needs.data, n_shown)
    from leandpo.online import Asked, prepare_prompts  # only here, so that a fork can delete that file

    asked = Asked(data := prepare_prompts(config, tokenizer, needs, cache_dir))
    for index in range(min(n_shown, len(data.train))):
        print(f"\nPrompt {index + 1}: {tokenizer.decode(asked[index].tokens)!r}")
        print(f"  row: {asked[index].prompt.row!r:.500}")


if __name__ == "__main__":
    run_with_hydra(main, "config")
