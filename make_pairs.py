"""Make model-labelled preference data: sample responses from a checkpoint, and rank them with a reward model.

    python make_pairs.py run=runs/sft reward_model=<name> output=data/round1
    python train.py loss=dpo model.archive=runs/sft/LATEST datasets=[data/round1]

config/pairs.yaml and docs/evaluation.md have the options.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from leandpo.cli import answer_help

if __name__ == "__main__":  # before the imports, which take seconds
    answer_help(__doc__, "pairs")

import hydra
import transformers
from omegaconf import DictConfig, OmegaConf

from leandpo.data.layouts import known_columns
from leandpo.data.prompts import Prompt, read_prompts
from leandpo.data.records import stable_hash
from leandpo.data.splits import MADE_WITH
from leandpo.errors import UserError
from leandpo.evaluation.held_out import HeldOut
from leandpo.evaluation.intervals import MOST_UNUSABLE
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.options import check_options, check_temperatures, explaining_failures
from leandpo.evaluation.policies import Policy, Sample, model_options, open_model
from leandpo.evaluation.questions import TokenizedPrompt, encode_prompts
from leandpo.evaluation.reward_function import Reward, RewardFunction, reward_from, rewards_by_prompt
from leandpo.evaluation.runs import Run, claiming, find_one_run, run_of, write_lines
from leandpo.evaluation.workers import Workers, count_workers
from leandpo.redaction import redacted_tree
from utils import run_script

PAIRINGS = ("all", "best_worst", "list")
FOR_SPEED = ("batch_size", "sampling_tokens", "n_workers", "local_dirs")
BY_CONTENT = ("run", "output", "model", "datasets", "sources", "allow_other_base", "reward_model", "reward_function")


def find_policy(options: DictConfig) -> tuple[Policy, Run | None]:
    if (options.run is None) == (options.model.name_or_path is None):
        raise UserError("name what to sample from, either with run=<folder> or with model.name_or_path=<model>")
    if options.run is not None:
        run = find_one_run(options.run)
        return Policy.of_checkpoint(run.last, run.config, options.model.trust_remote_code).checked(options), run
    if options.datasets is None:
        raise UserError("a model that is no run brings no prompts: name them with datasets=[...]")
    return open_model(str(options.model.name_or_path), options, model_options(options)), None


def write_pairs(options: DictConfig) -> None:
    check_options(options)
    if check_temperatures(options.temperature) != [options.temperature] or options.temperature == 0:
        raise UserError("temperature must be one number above 0, or a prompt's samples would all be the same")
    if options.pairs not in PAIRINGS:
        raise UserError(f"pairs must be all, best_worst or list, not {options.pairs!r}")
    has_reward = options.reward_model is not None or options.get("reward_function") is not None
    if options.output is None or not (has_reward or options.pairs == "list"):
        raise UserError(
            "set reward_model=<a model that ranks the samples> or reward_function=<module.function>, "
            "and output=<a folder for the pairs>. Only pairs=list needs no reward"
        )
    (policy, run), reward, finder = find_policy(options), reward_from(options), HeldOut(options)
    datasets, output = finder.datasets(policy, run, options.datasets), Path(str(options.output)).expanduser()
    held_out, own = read_prompts(datasets, held_out=True), run_of(policy.folder)
    kept, _ = (own and finder.kept(own)) or ([], set())  # the data may have been split again since
    held_out_ids = {prompt.id for prompt in held_out + kept}
    training = [prompt for prompt in read_prompts(datasets, False, options.seed) if prompt.id not in held_out_ids]
    held_out = finder.unseen(held_out, [policy]) if options.n_test_prompts else []
    policy.encoder.cuts = policy.encoder.cuts_every_prompt = False  # a row holds the prompt that was sampled from
    test, train = (
        encode_prompts(policy.encoder, prompts, n_wanted, options.max_new_tokens, policy.positions)
        for prompts, n_wanted in [(held_out, options.n_test_prompts), (training, options.n_prompts)]
    )
    if not train:
        raise UserError(f"{', '.join(split.name for split, _ in datasets)} has no training prompt")
    record: Any = redacted_tree(OmegaConf.to_container(options, resolve=True))
    record = {key: value for key, value in record.items() if key not in FOR_SPEED}
    record["prompts"] = stable_hash([[question.tokens for question in part] for part in (test, train)])
    record |= {"weights": policy.fingerprint, "reward_weights": reward and reward.setting}
    if any(question.prompt.keep_start for question in train):
        source = f"{{path: {output}, keep_prompt_start: true}}"
        print(f"To cut long prompts as their source does, train with datasets=[pairs] '+sources.pairs={source}'")

    transformers.logging.disable_progress_bar()
    with explaining_failures(), claiming(output, MADE_WITH, record, "train.jsonl", BY_CONTENT):
        if (output / "train.jsonl").exists():  # a run that trains on them can only be resumed while they stay the same
            return print(f"{output} already holds these pairs.")
        if (output / "test.jsonl").exists():
            raise UserError(f"{output} holds a test.jsonl but no train.jsonl: rename or delete that file")
        made, kind = {}, "lists" if options.pairs == "list" else "pairs"
        with Workers(count_workers(options)) as workers:
            memo = Memo(output, workers=workers)
            for file, part in {output / "test.jsonl": test, output / "train.jsonl": train}.items():
                made[file], notes = make_pairs(policy, reward, part, options, memo)
                print(f"{file}: {len(made[file]):,} {kind} from {len(part):,} prompts", *notes, sep="\n  ")
        if not made[output / "train.jsonl"]:
            raise UserError("no prompt gave two samples with different rewards: raise temperature or n_samples")
        for file in filter(made.get, made):  # train.jsonl last, as it marks the folder done
            write_lines(file, made[file])


def make_pairs(
    policy: Policy, reward_model: Reward | None, questions: Sequence[TokenizedPrompt], options: DictConfig, memo: Memo
) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows of a data file, and notes on the samples: how many finished, and what was left out."""
    samples = policy.sample_several(questions, options.temperature, options, memo, range(options.n_samples))
    rewards = rewards_by_prompt(reward_model, samples, memo) if reward_model else [[] for _ in samples]
    labeller = "labelled by the function" if isinstance(reward_model, RewardFunction) else "model-labelled by"
    source = {"label_source": f"{labeller} {reward_model.name}"} if reward_model else {}

    n_unscored, n_samples = sum(scores.count(None) for scores in rewards), sum(map(len, samples))
    if n_unscored > MOST_UNUSABLE * n_samples:
        problem = f"{n_unscored:,} of {n_samples:,} samples are too long for the reward model, with their prompts"
        raise UserError(f"{problem}: take one that reads more, or lower max_new_tokens. The samples are kept")
    rows, left_out = [], Counter({"samples that are too long for the reward model": n_unscored})
    for question, own, scores in zip(questions, samples, rewards, strict=True):
        if None in scores:
            own = [sample for sample, score in zip(own, scores, strict=True) if score is not None]
            scores = [score for score in scores if score is not None]
        made = [as_list(own, scores)] if options.pairs == "list" else as_pairs(own, scores, options.pairs, left_out)
        read = other_columns(question.prompt) if isinstance(reward_model, RewardFunction) else {}
        rows += [read | asked(question.prompt, policy) | responses | source for responses in made if own]
    finished = sum(each.finished for own in samples for each in own) / max(1, n_samples)
    return rows, [f"finished {finished:.0%}", *(f"left out: {n:,} {reason}" for reason, n in (+left_out).items())]


def other_columns(prompt: Prompt) -> dict[str, Any]:
    """So that the function can score a model that was trained on these rows. None may be taken for their layout."""
    taken = known_columns() - {"answer"}  # it is a response only in a row that has no other
    kept = [name for name in prompt.row if name not in taken and not re.search("chosen|rejected|responses", name)]
    return dict(json.loads(json.dumps({name: prompt.row[name] for name in kept}, default=str)))


def asked(prompt: Prompt, policy: Policy) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": prompt.text} | ({"tools": prompt.tools} if prompt.tools else {})
    arguments = policy.encoder.template_arguments | prompt.template_arguments
    return row | ({"chat_template_kwargs": arguments} if arguments and isinstance(prompt.text, list) else {})


def as_list(samples: list[Sample], scores: list[float]) -> dict[str, Any]:
    """As they were drawn, with any repeats, so that the row is a fair sample of the model."""
    row = {"responses": [each.text for each in samples], "responses_cut": [not each.finished for each in samples]}
    return row | ({"scores": scores} if scores else {})


def as_pairs(samples: list[Sample], scores: list[float], pairs: str, left_out: Counter[str]) -> Iterator[dict]:
    written = [(sample, score) for sample, score in zip(samples, scores, strict=True) if sample.text.strip()]
    distinct = {sample.text: (sample, score) for sample, score in written}
    ranked = sorted(distinct.values(), key=lambda item: -item[1])
    left_out["empty samples"] += len(samples) - len(written)
    left_out["repeated samples"] += len(written) - len(distinct)
    left_out["prompts without two different samples"] += len(ranked) < 2
    if pairs == "best_worst":
        ranked = ranked[:1] + ranked[1:][-1:]
    for (chosen, high), (rejected, low) in combinations(ranked, 2):
        left_out["tied pairs"] += high == low
        if high > low:
            row: dict[str, Any] = {"chosen": chosen.text, "rejected": rejected.text}
            row |= {"chosen_cut": not chosen.finished, "rejected_cut": not rejected.finished}
            yield row | {"score_chosen": high, "score_rejected": low}


@run_script
@hydra.main(version_base=None, config_path="config", config_name="pairs")
@run_script
def main(options: DictConfig) -> None:
    write_pairs(options)


if __name__ == "__main__":
    main()
