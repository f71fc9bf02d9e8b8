"""Show the data as the model will see it, without loading weights.

    python preview.py model.name_or_path=openai-community/gpt2 datasets=[demo] loss=dpo

It takes train.py's arguments and fills the same cache, so the training run that follows does not tokenise again.
"""

import hydra
import numpy as np
from omegaconf import DictConfig

from leandpo.errors import whole_number
from leandpo.examples import DataKind
from leandpo.losses import build_loss
from leandpo.prepared import Examples
from leandpo.sources import tokenizer_for
from leandpo.tokenization import Tokenizer
from preference_datasets import prepare_data
from utils import get_local_dir, run_script

PARTS = {
    "pairs": ["prompt", "chosen", "rejected"],
    "chosen": ["prompt", "response"],
    "unpaired": ["prompt", "completion", "mismatched"],
}
PERCENTILES = [0, 50, 90, 99, 100]


def show(examples: Examples, tokenizer: Tokenizer, kind: DataKind, n_shown: int) -> None:
    for number, example in enumerate(examples[:n_shown], 1):
        columns = "".join(f", {name} = {value:g}" for name, value in example.columns.items())
        print(f"\nExample {number} (scored tokens are in [[ ]], with | between them){columns}")
        print(f"  {'prompt':<11}{tokenizer.decode(example.prompt)!r}")
        for part, response in zip(PARTS[kind][1:], example.responses, strict=True):
            print(f"  {part:<11}[[{'|'.join(repr(piece)[1:-1] for piece in pieces(response, tokenizer))}]]")

    print(f"\n{'Tokens, after truncation':<26}" + "".join(f"{f'p{p}':>7}" for p in PERCENTILES))
    lengths = examples.lengths
    totals = lengths[:, 0] + lengths[:, 1:].max(axis=1)
    for part, values in zip([*PARTS[kind], "prompt + longest"], [*lengths.T, totals], strict=True):
        print(f"  {part:<24}" + "".join(f"{value:>7.0f}" for value in np.percentile(values, PERCENTILES)))


def pieces(ids: list[int], tokenizer: Tokenizer) -> list[str]:
    """The text of each token. Tokens that share one character, as in Chinese or emoji, are shown as one."""
    texts, shown = [], ""
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[:end])
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or end == len(ids):
            texts.append(text[len(shown) :])
            shown = text
    return texts


@run_script
@hydra.main(version_base=None, config_path="config", config_name="config")
@run_script
def main(config: DictConfig) -> None:
    n_shown = whole_number("n_preview_examples", config.n_preview_examples, 0)
    loss, tokenizer = build_loss(config.loss), tokenizer_for(config.model)
    data = prepare_data(config, tokenizer, loss.data, loss.columns, get_local_dir(config.local_dirs))
    show(data.train, tokenizer, loss.data, n_shown)


if __name__ == "__main__":
    main()
