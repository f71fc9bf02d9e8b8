"""Which prompts are held out where a dataset has no test split: those whose hash is below a limit.

So a prompt is on the same side for every loss, tokenizer and order of the file.
"""

from array import array
from collections import Counter
from collections.abc import Collection

import numpy as np

from leandpo.data.conversations import Record
from leandpo.data.messages import SPEAKER, is_blank
from leandpo.data.records import Records, Report, Split, read_records, stable_hash
from leandpo.data.rows import Place

IN_TRAINING = "left out of evaluation, as the training split has the same prompt"


def prompt_hash(record: Record) -> int:
    """A hash in [0, 2**63) of the prompt's words, which is the same for a transcript and for its messages."""
    prompt = record.prompt or record.responses[record.sft_target]  # texts with no prompt must not all share a hash
    words = prompt if isinstance(prompt, str) else " ".join(turn["content"] for turn in prompt)
    return stable_hash(" ".join(SPEAKER.sub(" ", words).split()))


def suits_every_loss(record: Record) -> bool:
    """Whether every loss could use the row, whatever the tokenizer."""
    responses = record.responses
    return len(set(map(str, responses))) == len(responses) and not any(map(is_blank, responses))


class HoldOut:
    """Watches a split's records go by, to find the limit. It keeps all that a hold-out of `share` may take."""

    def __init__(self, share: float) -> None:
        self.share, self.kept = share, list[tuple[Place, Record, int]]()
        self.prompts, self.sound = array("q"), array("q")  # the hashes of all, and of those that suit every loss

    def watching(self, records: Records) -> Records:
        lowest_sound = 2**63
        for place, record in records:
            self.prompts.append(key := prompt_hash(record))
            if key < int(self.share * 2**63) or (self.share and key <= lowest_sound):
                self.kept.append((place, record, key))
            if suits_every_loss(record):
                self.sound.append(key)
                lowest_sound = min(key, lowest_sound)
            yield place, record

    def limit(self, fraction: float) -> int:
        """Prompts that hash below it are held out. A small file still has one on each side, a sound one if it can."""
        limit, hashes = int(fraction * 2**63), self.sound or self.prompts
        return min(max(limit, int(np.min(hashes)) + 1), int(np.max(hashes))) if limit and hashes else limit


def read_side(
    train: Split, test: Split | None, held_out: bool, trained: Collection[int] = ()
) -> tuple[list[tuple[Place, Record]], Report]:
    """One dataset's training or held-out records, all in memory, without those of the prompts in `trained`."""
    split = test if test and held_out else train
    report, hold_out = Report(split.name), HoldOut(share=0)
    records = list(hold_out.watching(read_records(split, [], report)))
    report.check(split.source.max_skipped)
    limit, kept = hold_out.limit(split.source.holdout), []
    for (place, record), prompt in zip(records, hold_out.prompts, strict=True):
        if prompt in trained:
            report.note(IN_TRAINING, place)
        elif test or (prompt < limit) == held_out:
            kept.append((place, record))
    return kept, report


def shuffled(table: np.ndarray) -> np.ndarray:
    """Order examples by a hash of the prompt, so that SFT and DPO evaluate on much the same ones."""
    seen: Counter[int] = Counter()
    ranks = []
    for prompt in table["prompt_hash"].tolist():
        ranks.append(stable_hash((prompt, seen[prompt])))
        seen[prompt] += 1
    return table[np.argsort(ranks)]
