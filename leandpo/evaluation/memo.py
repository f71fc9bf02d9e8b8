"""Finished work: samples, KLs, rewards and verdicts, each under a hash of everything that it depends on."""

import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")
FILE_NAME = ".eval_cache-v1.jsonl"  # hidden, so that a folder of pairs does not seem to hold another data file


class Memo:
    """One folder's file, which grows by a batch at a time. Values in `others`, such as a sweep's, are copied in."""

    def __init__(self, folder: Path, others: Sequence["Memo"] = ()) -> None:
        self.path, self.others = folder / FILE_NAME, others
        self.values: dict[str, Any] = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else []:
            with suppress(ValueError):  # a blank line, or one that an interruption left unfinished
                self.values |= json.loads(line)

    def get(
        self, what: str, setting: object, items: Sequence[T], compute: Callable[[list[T]], list[Any]], batch_size: int
    ) -> list[Any]:
        """The value of each item. `compute` gets those not known yet, and what it returns as None is not kept."""
        texts = [json.dumps([what, setting, item]) for item in items]
        keys = [hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts]
        for other in self.others:
            self._keep({key: other.values[key] for key in keys if key in other.values and key not in self.values})
        by_length = sorted(range(len(items)), key=lambda index: -len(texts[index]))  # for less padding
        missing = list({keys[index]: items[index] for index in by_length if keys[index] not in self.values}.items())
        with tqdm(desc=what, total=len(missing), file=sys.stdout, leave=False, delay=2, disable=None) as bar:
            for start in range(0, len(missing), batch_size):
                batch = dict(missing[start : start + batch_size])
                computed = zip(batch, compute(list(batch.values())), strict=True)
                self._keep({key: value for key, value in computed if value is not None})
                bar.update(len(batch))
        return [self.values.get(key) for key in keys]

    def _keep(self, new: dict[str, Any]) -> None:
        if new:
            self.values |= new
            with open(self.path, "a") as file:
                file.write(f"\n{json.dumps(new)}")
