"""Finished work: samples, KLs, rewards and verdicts, each under a hash of everything that it depends on."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from leandpo.batching import in_batches
from leandpo.files import writing_to
from leandpo.progress import progress_of

FILE_NAME = ".eval_cache-v1.jsonl"  # hidden, so that a folder of pairs does not seem to hold another data file
Compute = Callable[..., list[Any]]  # (batch, *models) to a value for each item


def map_here(compute: Compute, batches: list[list[Any]], models: dict[str, Any]) -> Iterator[list[Any]]:
    return (compute(batch, *models.values()) for batch in batches)


class Memo:
    def __init__(self, folder: Path | None = None, map_batches: Callable[..., Iterator[list[Any]]] = map_here) -> None:
        self.values: dict[str, Any] = {}
        self.map_batches = map_batches
        self.move_to(folder)

    def move_to(self, folder: Path | None) -> None:
        """Its file grows by a batch at a time. What the folders before it knew is copied in, as it is used."""
        self.path, self.in_file = folder / FILE_NAME if folder else None, dict[str, Any]()
        for line in self.path.read_bytes().splitlines() if self.path and self.path.exists() else []:
            with suppress(ValueError, TypeError):  # a blank line, or one that an interruption has spoilt
                self.in_file |= json.loads(line)
        self.values |= self.in_file

    def get(
        self,
        what: str,
        causes: list[list[Any]],
        items: list[Any],
        compute: Compute,
        batch_size: int,
        models: dict[str, Any] | None = None,
        suffix: str = "",
        is_final: Callable[[Any], bool] = lambda value: value is not None,
    ) -> list[Any]:
        """The value of each item, which depends on its `causes` alone. One that is not final is not kept."""
        texts = [json.dumps([what, *each]) for each in causes]
        keys = [hashlib.sha256(text.encode()).hexdigest()[:32] + suffix for text in texts]
        values = {key: self.values[key] for key in keys if is_final(self.values.get(key))}
        self._keep(values)
        by_length = sorted(range(len(items)), key=lambda index: -len(texts[index]))  # for less padding
        missing = list({keys[index]: items[index] for index in by_length if keys[index] not in values}.items())
        batches = list(map(dict, in_batches(missing, batch_size)))
        answers = self.map_batches(compute, [list(batch.values()) for batch in batches], models or {})
        with progress_of(what, "item", total=len(missing), brief=True) as bar:
            for batch, answer in zip(batches, answers, strict=True):
                values |= zip(batch, answer, strict=True)
                self._keep({key: values[key] for key in batch if is_final(values[key])})
                bar.update(len(batch))
        return [values[key] for key in keys]

    def _keep(self, values: dict[str, Any]) -> None:
        new = {key: value for key, value in values.items() if self.in_file.get(key) != value}
        self.values |= new
        self.in_file |= new
        if new and self.path:
            with writing_to(self.path), open(self.path, "a") as file:
                file.write(f"\n{json.dumps(new)}")
