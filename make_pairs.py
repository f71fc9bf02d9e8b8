"""Make model-labelled preference data: sample responses from a checkpoint, and rank them with a reward.

    python make_pairs.py run=runs/sft reward_model=<name> output=data/round1
    python train.py loss=dpo model.archive=runs/sft/LATEST datasets=[data/round1]

config/pairs.yaml has the options.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from leandpo.checksums import stable_hash
from leandpo.data.layouts import known_columns
from leandpo.data.prompts import Prompt, encode_prompts, in_order, read_sides
from leandpo.data.splits import MADE_WITH
from leandpo.errors import UserError, refuse_if
from leandpo.evaluation import policies
from leandpo.evaluation.held_out import HeldOut
from leandpo.evaluation.intervals import MOST_UNUSABLE
from leandpo.evaluation.policies import Policy, Questions, Sample
from leandpo.evaluation.rewards import Reward, RewardFunction, reward_from
from leandpo.evaluation.runs import Row, Run, claiming, run_of, write_lines
from leandpo.evaluation.work import Memo, workers
from leandpo.redaction import redacted_tree
from utils import run_with_hydra

FOR_SPEED = ("batch_size", "sampling_tokens", "n_workers", "local_dirs")
BY_CONTENT = ("run", "output", "model", "datasets", "sources", "allow_other_base", "reward_model", "reward_function")


def write_pairs(options: DictConfig) -> None:
    policies.check_options(options, "pairs")
    is_warm = type(options.temperature) in (int, float) and 0 < options.temperature < math.inf
    refuse_if(not is_warm, "temperature must be one number above 0, or a prompt's samples would all be the same")
    refuse_if(options.pairs not in ("all", "best_worst", "list"), "pairs must be all, best_worst or list")
    refuse_if(options.output is None, "set output=<a folder for the pairs>")
    reward = reward_from(options)
    refuse_if(not reward and options.pairs != "list", "set reward_model or reward_function, or else pairs=list")
    runs, output = policies.named_runs(options), Path(str(options.output)).expanduser()
    policy = policies.open_only_policy(runs, options)
    test, train = find_questions(policy, runs[0], options)
    record: Any = redacted_tree(OmegaConf.to_container(options, resolve=True))
    record = {key: value for key, value in record.items() if key not in FOR_SPEED}
    record["prompts"] = stable_hash([[question.tokens for question in part] for part in (test, train)])
    record |= {"weights": policy.fingerprint, "reward_weights": reward and reward.setting}
    if any(question.prompt.keep_start for question in train):
        source = f"{{path: {output}, keep_prompt_start: true}}"
        print(f"To cut long prompts as their source does, train with datasets=[pairs] '+sources.pairs={source}'")

    with workers(options.n_workers) as map_batches, claiming(output / MADE_WITH, record, "train.jsonl", BY_CONTENT):
        if (output / "train.jsonl").exists():  # a run that trains on them can only be resumed while they stay the same
            return print(f"{output} already holds these pairs.")
        refuse_if((output / "test.jsonl").exists(), f"{output} holds a test.jsonl but no train.jsonl: move that file")
        memo, rows = Memo(output, map_batches), {}
        for name, questions in {"test.jsonl": test, "train.jsonl": train}.items():
            print(f"{output / name}, from {len(questions):,} prompts:")
            rows[name] = make_rows(policy, reward, questions, options, memo)
        refuse_if(not rows["train.jsonl"], "no prompt's samples differ in their reward: raise temperature or n_samples")
        for name in filter(rows.get, rows):  # train.jsonl last, as it marks the folder done
            write_lines(output / name, rows[name])


def find_questions(policy: Policy, run: Run, options: DictConfig) -> tuple[Questions, Questions]:
    """The held-out ones, and those for training."""
    finder, own = HeldOut(options), run_of(policy.folder)
    datasets = finder.datasets(policy, run if run.checkpoints else None, options.datasets)
    training, held_out = read_sides(datasets)
    kept, _ = (own and finder.kept(own)) or ([], set())  # the data may have been split again since
    kept_ids = {prompt.id for prompt in kept}
    training = [prompt for prompt in in_order(training, options.seed) if prompt.id not in kept_ids]
    held_out = finder.unseen(in_order(held_out), [policy]) if options.n_test_prompts else []
    policy.encoder.cuts = policy.encoder.cuts_every_prompt = False  # a row holds the prompt that was sampled from
    test = encode_prompts(policy.encoder, held_out, options.n_test_prompts, options.max_new_tokens, policy.positions)
    train = encode_prompts(policy.encoder, training, options.n_prompts, options.max_new_tokens, policy.positions)
    if not train:
        raise UserError(f"{', '.join(splits[0].name for splits in datasets)} has no training prompt")
    return test, train


def make_rows(policy: Policy, reward: Reward | None, questions: Questions, options: DictConfig, memo: Memo) -> list:
    samples = policy.sample(questions, options.temperature, range(options.n_samples), options, memo)
    rewards, is_function = policies.rewards_of(samples, reward, memo), isinstance(reward, RewardFunction)
    n_unscored, n_samples = sum(scores.count(None) for scores in rewards), sum(map(len, samples))
    if n_unscored > MOST_UNUSABLE * n_samples:
        problem = f"{n_unscored:,} of {n_samples:,} samples are too long for the reward model, with their prompts"
        raise UserError(f"{problem}: take one that reads more, or lower max_new_tokens. The samples are kept")
    labeller = "labelled by the function" if is_function else "model-labelled by"
    source = {"label_source": f"{labeller} {reward.name}"} if reward else {}
    rows, left_out = [], Counter({"samples that are too long for the reward model": n_unscored})
    for question, own, scores in zip(questions, samples, rewards, strict=True):
        if None in scores:
            own = [sample for sample, score in zip(own, scores, strict=True) if score is not None]
            scores = [score for score in scores if score is not None]
        made = [as_list(own, scores)] if options.pairs == "list" else as_pairs(own, scores, options.pairs, left_out)
        asked = (other_columns(question.prompt) if is_function else {}) | prompt_columns(question.prompt, policy)
        rows += [asked | responses | source for responses in made if own]
    finished = sum(each.finished for own in samples for each in own) / max(1, n_samples)
    notes = [f"left out: {n:,} {reason}" for reason, n in left_out.items() if n]
    print(f"  {len(rows):,} rows, finished {finished:.0%}", *notes, sep="\n  ")
    return rows


def other_columns(prompt: Prompt) -> Row:
    """So that the function can score a model that was trained on these rows. None may be taken for their layout."""
    taken = known_columns() - {"answer"}  # it is a response only in a row that has no other
    kept = [name for name in prompt.row if name not in taken and not re.search("chosen|rejected|responses", name)]
    return json.loads(json.dumps({name: prompt.row[name] for name in kept}, default=str))


def prompt_columns(prompt: Prompt, policy: Policy) -> Row:
    row: Row = {"prompt": prompt.text} | ({"tools": prompt.tools} if prompt.tools else {})
    arguments = policy.encoder.template_arguments | prompt.template_arguments
    return row | ({"chat_template_kwargs": arguments} if arguments and isinstance(prompt.text, list) else {})


def as_list(samples: list[Sample], scores: list[float]) -> Row:
    """As they were drawn, with any repeats, so that the row is a fair sample of the model."""
    row = {"responses": [each.text for each in samples], "responses_cut": [not each.finished for each in samples]}
    return row | ({"scores": scores} if scores else {})


def as_pairs(samples: list[Sample], scores: list[float], pairs: str, left_out: Counter[str]) -> Iterator[Row]:
    distinct = {each.text: (each, score) for each, score in zip(samples, scores, strict=True) if each.text.strip()}
    ranked = sorted(distinct.values(), key=lambda item: -item[1])
    left_out["empty or repeated samples"] += len(samples) - len(distinct)
    left_out["prompts without two different samples"] += len(ranked) < 2
    if pairs == "best_worst":
        del ranked[1:-1]
    for (chosen, high), (rejected, low) in combinations(ranked, 2):
        left_out["tied pairs"] += high == low
        if high > low:
            row: Row = {"chosen": chosen.text, "rejected": rejected.text}
            row |= {"chosen_cut": not chosen.finished, "rejected_cut": not rejected.finished}
            yield row | {"score_chosen": high, "score_rejected": low}


if __name__ == "__main__":
    run_with_hydra(write_pairs, "pairs")
