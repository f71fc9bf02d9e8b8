"""Time an online update beside TRL's GRPO: python -m benchmarks.online

Each round takes 8 other prompts of HH, and draws 4 samples of up to 64 tokens for each. TRL samples for itself, which
is timed, and then trains on our samples, so that the gradients can be compared. The reward is free for both.
"""

import argparse
from typing import Any

from benchmarks.harness import LR, Result, compose, print_machine, quiet, spread
from benchmarks.rivals import score_only_responses
from benchmarks.trl_online import our_online_run, trl_groups
from benchmarks.trl_training import Run
from leandpo.data.prompts import in_order, read_sides
from leandpo.data.splits import find_splits
from leandpo.model.weights import tokenizer_for
from leandpo.runtime.folders import get_local_dir
from utils import one_line_errors

N_PROMPTS, N_SAMPLES, NEW_TOKENS = 8, 4, 64
PROMPT_TOKENS = 256  # TRL pads every row to the longest, and with HH's longest it needs over 23 GB
TRL_PARTS = 2  # without checkpointing, all its 32 rows at once take over 12 GB
RIVALS: dict[str, dict[str, Any]] = {"TRL, defaults": {}, "TRL, tuned": {"activation_checkpointing": False}}


class Unwatched(Run):
    watch = Result.watch


def hh_prompts(dataset: str, model: str) -> list[dict[str, Any]]:
    """As conversations, in a random order."""
    config = compose(f"model.name_or_path={model}")
    with quiet():
        splits = find_splits(dataset, config.sources, f"{get_local_dir(config.local_dirs)}/datasets", with_test=True)
        prompts = in_order(read_sides([splits])[0])
    chats, tokenizer = [prompt.messages() for prompt in prompts[:1000]], tokenizer_for(config.model)
    templated: Any = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    return [{"prompt": chat} for chat, tokens in zip(chats, templated, strict=True) if len(tokens) <= PROMPT_TOKENS]


def update(model: str, rows: list[dict[str, Any]], new_tokens: int) -> dict[str, float]:
    """TRL's time over ours. By default it recomputes activations; tuned, it keeps them."""
    options = ["loss=grpo", "optimizer=AdamW", f"lr={LR}", f"online.n_samples={N_SAMPLES}"]
    options += [f"batch_size={len(rows)}", f"online.max_new_tokens={new_tokens}"]
    with quiet():
        ours, ratios = our_online_run(model, rows, *options, run=Unwatched()), {}
    for name, own in RIVALS.items():
        settings: Any = {"optim": "adamw_torch_fused", "learning_rate": LR, "run": Unwatched(), **own}
        with quiet():
            theirs = trl_groups("grpo", model, ours.batches, new_tokens, TRL_PARTS, **settings)
        error, ratios[name] = abs(ours.grad_norms[0] / theirs.grad_norms[0] - 1), theirs.seconds / ours.seconds
        print(f"leandpo {ours.seconds:.1f} s, {name} {theirs.seconds:.1f} s. The gradient norms agree to {error:.0e}")
        assert error < 1e-3, "the two did not do the same work"
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="hh", help="a local copy of HH (default: the hub's)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print_machine()
    score_only_responses()
    print(f"## GRPO updates of {args.model}, sampling included. The first pays for set-up")
    update(args.model, [{"prompt": "Hello"}], 2)
    rows = hh_prompts(args.data, args.model)
    runs = [update(args.model, rows[n * N_PROMPTS : (n + 1) * N_PROMPTS], NEW_TOKENS) for n in range(args.rounds)]
    for name in RIVALS:
        print(f"{name}, its time / leandpo's: {spread([ratios[name] for ratios in runs])}")


if __name__ == "__main__":
    with one_line_errors():
        main()
