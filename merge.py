"""Merge an adapter into its base, and write a plain model folder.

    python merge.py runs/lora/LATEST merged/
    python merge.py runs/lora/LATEST merged/ --dtype bfloat16

AutoModelForCausalLM.from_pretrained and servers such as llama.cpp then open it without peft.
"""

from pathlib import Path

from leandpo.cli import one_line_errors, parser_for

if __name__ == "__main__":  # before the imports, which take seconds
    parser = parser_for(__doc__)
    parser.add_argument("adapter", help="an adapter run's checkpoint folder")
    parser.add_argument("output", type=Path)
    parser.add_argument("--base", help="where the base model is now, if it has moved")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--allow-other-base", action="store_true", help="even if it is not the adapter's own")
    given = parser.parse_args()

import json
import shutil
from dataclasses import replace

import torch
import transformers

from leandpo.data.tokenization import load_tokenizer
from leandpo.errors import UserError
from leandpo.files import follow_umask, writing_to
from leandpo.model import adapters, reward_head, side_files
from leandpo.model.checkpoint_info import ADAPTER_CONFIG, CHECKPOINT_INFO, AdapterBase, checkpoint_info
from leandpo.model.loading import load_model, skipped_weights
from leandpo.model.weights import check_base, find_weights, has_tokenizer
from leandpo.runtime import checkpoints, model_card


def merge(
    adapter: str,
    output: Path,
    base: str | None,
    dtype: torch.dtype,
    trust_remote_code: bool,
    allow_other_base: bool = False,
) -> None:
    unfinished = output / checkpoints.UNFINISHED  # inside, since the output may be a mount point
    if output.exists() and (output.is_file() or set(output.iterdir()) - {unfinished}):
        raise UserError(f"{output} exists and is not an empty folder")
    if not (Path(adapter) / ADAPTER_CONFIG).exists():
        raise UserError(f"{adapter} holds no adapter, so there is nothing to merge")
    if base is None:
        source = find_weights(adapter, None, trust_remote_code)
    elif Path(base).is_file():
        source = replace(
            find_weights(base, AdapterBase.of(Path(adapter), moved=True).name, trust_remote_code), adapter=adapter
        )
    else:
        source = replace(find_weights(None, base, trust_remote_code), adapter=adapter)
    adapters.require("peft")
    source.config()
    source.check_whole()
    check_base(source, allow_other_base, "--allow-other-base")
    tokenizer_name = adapter if has_tokenizer(adapter) else source.base
    tokenizer = load_tokenizer(tokenizer_name, trust_remote_code=trust_remote_code)
    try:
        with writing_to(output):
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
        transformers.logging.disable_progress_bar()
        adapters.import_peft()
        model = adapters.merge_adapter(load_model(source, dtype, len(tokenizer)), adapter)
        weights, files = model.state_dict() | skipped_weights(source, model), side_files.read(source, tokenizer)
        if reading := reward_head.trained_on(Path(adapter)):
            weights |= reward_head.stored_in(source)
        with writing_to(output):
            checkpoints.export_model(unfinished, model.config, weights, tokenizer, trust_remote_code, like=model)
            if reading:
                reward_head.describe_as_classifier(unfinished, tokenizer, reading)
            tokenizer.save_pretrained(unfinished)
            side_files.write(unfinished, files)
            model_card.write_for_merged(Path(adapter), unfinished)
            if run_dir := checkpoint_info(Path(adapter)).get("run_dir"):  # so that eval.py knows what it trained on
                (unfinished / CHECKPOINT_INFO).write_text(json.dumps({"run_dir": run_dir}))
            follow_umask(unfinished)
            for file in list(unfinished.iterdir()):
                file.rename(output / file.name)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    print(f"Saved {output}")


if __name__ == "__main__":
    dtype = getattr(torch, given.dtype)
    with one_line_errors():
        merge(given.adapter, given.output, given.base, dtype, given.trust_remote_code, given.allow_other_base)
