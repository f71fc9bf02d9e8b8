"""Merge an adapter into its base, and write a plain model folder.

    python merge.py runs/lora/LATEST merged/
    python merge.py runs/lora/LATEST merged/ --dtype bfloat16

AutoModelForCausalLM.from_pretrained and servers such as llama.cpp then open it without peft.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from leandpo import reward_model
from leandpo.data.prompts import TRAINED
from leandpo.data.tokenization import load_tokenizer
from leandpo.errors import UserError
from leandpo.files import writing_to
from leandpo.model.checkpoint_info import (
    ADAPTER_CONFIG,
    CHECKPOINT_INFO,
    UNFINISHED,
    AdapterBase,
    checkpoint_info,
)
from leandpo.model.export import Export
from leandpo.model.loading import load_merged
from leandpo.model.weights import check_base, find_weights, has_tokenizer
from leandpo.runtime import model_card
from leandpo.runtime.folders import all_trained_ids
from utils import one_line_errors, parser_for


def merge(
    adapter: str, output: Path, base: str | None, dtype: torch.dtype, trust: bool, allow_other_base: bool = False
) -> None:
    folder, unfinished = Path(adapter), output / UNFINISHED  # inside, since the output may be a mount point
    if output.exists() and (output.is_file() or set(output.iterdir()) - {unfinished}):
        raise UserError(f"{output} exists and is not an empty folder")
    if not (folder / ADAPTER_CONFIG).exists():
        raise UserError(f"{adapter} holds no adapter, so there is nothing to merge")
    if base is None:
        source = find_weights(adapter, None, trust)
    else:  # a policy.pt takes its architecture from the base that the adapter names
        archive, name = (base, AdapterBase.of(folder, moved=True).name) if Path(base).is_file() else (None, base)
        source = replace(find_weights(archive, name, trust), adapter=adapter)
    source.config()
    source.check_whole()
    check_base(source, allow_other_base, "--allow-other-base")
    tokenizer = load_tokenizer(adapter if has_tokenizer(adapter) else source.base, trust_remote_code=trust)
    transformers.logging.disable_progress_bar()
    shutil.rmtree(unfinished, ignore_errors=True)
    try:
        with writing_to(output):
            unfinished.mkdir(parents=True)
        model, reading = load_merged(source, dtype, len(tokenizer)), reward_model.trained_on(folder)
        export, head = Export(source, model, tokenizer), reward_model.stored_in(source) if reading else {}
        with writing_to(output):
            export.write(unfinished, model.state_dict(), head, reading)
            model_card.write_for_merged(folder, unfinished)
            # Evaluation leaves these prompts out, wherever the runs go.
            ids, are_all_known = all_trained_ids(folder, source.base)
            if ids and are_all_known:
                np.save(unfinished / TRAINED, sorted(ids))
            if run_dir := checkpoint_info(folder).get("run_dir"):
                (unfinished / CHECKPOINT_INFO).write_text(json.dumps({"run_dir": run_dir}))
            for file in list(unfinished.iterdir()):
                file.rename(output / file.name)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    print(f"Saved {output}")


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("adapter", help="an adapter run's checkpoint folder")
    parser.add_argument("output", type=Path)
    parser.add_argument("--base", help="where the base model is now, if it has moved")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="bfloat16 loses small updates"
    )
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--allow-other-base", action="store_true", help="even if it is not the adapter's own")
    given = parser.parse_args()
    dtype = getattr(torch, given.dtype)
    with one_line_errors():
        merge(given.adapter, given.output, given.base, dtype, given.trust_remote_code, given.allow_other_base)
