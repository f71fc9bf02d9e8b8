"""A run's checkpoints to rows of eval.jsonl: KL, length, reward and win rate at each temperature and best-of-N."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from omegaconf import DictConfig, OmegaConf
from transformers import PreTrainedTokenizerBase

from leandpo.data.prompts import Prompt
from leandpo.data.records import stable_hash
from leandpo.errors import UserError
from leandpo.evaluation import alpaca_eval, best_of
from leandpo.evaluation.curves import sampled
from leandpo.evaluation.intervals import summarize, with_margin
from leandpo.evaluation.judge import Judge, Verdict
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.options import check_temperatures
from leandpo.evaluation.other_models import open_model
from leandpo.evaluation.policies import EDITS, Policy
from leandpo.evaluation.questions import TokenizedPrompt
from leandpo.evaluation.reward_function import reward_from, rewards_by_prompt
from leandpo.evaluation.runs import (
    RESULTS,
    Run,
    checkpoint_identity,
    find_one_run,
    is_run,
    read_lines,
    samples_file,
    write_lines,
)
from leandpo.model.checkpoint_info import ADAPTER_CONFIG
from leandpo.model.weights import policy_source, reference_source, vocabulary_of

# Streams of random numbers, far from those of make_pairs.py: a sample must not meet itself as the chosen response.
OUR_DRAW, OPPONENTS_DRAW = 2**20, 2**20 + 1  # best-of-N takes ours, then those after the opponent's
OUTCOMES = {"wins": 1.0, "ties": 0.5, "losses": 0.0, "unusable": None}


@dataclass(frozen=True)
class Plan:
    """What to evaluate of one run. Making it finds the user's mistakes, and loads no weights."""

    folder: Path
    policies: dict[int, Policy]  # by examples seen
    reference: Policy | None  # a model that is no run may have none, and then no KL
    questions: list[TokenizedPrompt]
    opponent_questions: list[TokenizedPrompt]  # the same prompts, in the opponent's tokens


class Evaluator:
    def __init__(self, options: DictConfig) -> None:
        self.options, self.temperatures = options, check_temperatures(options.temperatures)
        self.reward_model = reward_from(options)  # or a function
        self.sizes, self.picker = best_of.sizes_and_picker(options, self.reward_model)
        self.judge = Judge(options.judge) if options.judge.model is not None else None
        if options.judge.base_url is not None and not self.judge:
            raise UserError("judge.base_url is set, but not judge.model: name the model that the endpoint serves")
        self.opponent = None
        if options.against is not None:
            if not (self.reward_model or self.judge):
                raise UserError(
                    "against needs someone to pick the winner: set reward_model, reward_function or judge.model"
                )
            self.opponent = find_opponent(options)

    def plan(self, run: Run, prompts: Sequence[Prompt]) -> Plan:
        options = self.options
        chosen = list(run.checkpoints.items())[-1 if options.last_only else 0 :]
        policies = {n: Policy.of_checkpoint(path, run.config, options.model.trust_remote_code) for n, path in chosen}
        policies = {examples: policy.checked(options) for examples, policy in policies.items()}
        last = policies[max(policies)]
        if options.include_start:
            policies = {0: self.trained_with(run, "start weights", last.tokenizer)} | policies
        if options.reference is None:
            kind = "reference" if "reference" in run.config.run_info.fingerprints else "start weights"
            reference = self.trained_with(run, kind, last.tokenizer)
        else:
            reference = self.named_reference(last, str(chosen[-1][1]))
        return self.with_questions(run.folder, policies, reference, prompts)

    def plan_model(self, policy: Policy, output: Path, prompts: Sequence[Prompt]) -> Plan:
        """Of a model that is no run. Its results count as those after 0 examples."""
        reference = None if self.options.reference is None else self.named_reference(policy, None)
        return self.with_questions(output, {0: policy}, reference, prompts)

    def named_reference(self, policy: Policy, checkpoint: str | None) -> Policy:
        """A bare policy.pt borrows the architecture of the checkpoint, or else of the policy's base."""
        options = self.options
        names = {"reference": str(options.reference), "archive": checkpoint}
        names |= {"name_or_path": None if checkpoint else policy.source.base}
        model = OmegaConf.create({**options.model, **names})
        reference = Policy(reference_source(model), policy.config, policy.tokenizer).checked(options)
        if not (vocabulary_of(reference.source) or {}).items() <= policy.tokenizer.get_vocab().items():
            raise UserError(
                f"reference={options.reference} has another vocabulary than {checkpoint or policy.source.base}"
            )
        return reference

    def with_questions(
        self, folder: Path, policies: dict[int, Policy], reference: Policy | None, prompts: Sequence[Prompt]
    ) -> Plan:
        options, last = self.options, policies[max(policies)]
        questions = last.encode(prompts, options.n_prompts, options.max_new_tokens)
        if not questions:
            raise UserError(f"{folder} has no held-out prompt: name others with datasets=[...]")
        if len(questions) < options.n_prompts:
            print(f"  there are only {len(questions)} held-out prompts, of n_prompts={options.n_prompts}")
        elif options.datasets is not None and len(prompts) > len(questions):
            print(f"  n_prompts={options.n_prompts} takes the first of {len(prompts):,} prompts, in a shuffled order")
        asked = [question.prompt for question in questions]
        theirs = self.opponent.encode(asked, len(asked), options.max_new_tokens) if self.opponent else questions
        if len(theirs) < len(asked):
            raise UserError(f"the chat template of against={options.against} refuses some of the prompts")
        if self.judge and not self.opponent and all(prompt.chosen is None for prompt in asked):
            raise UserError("the data has no chosen responses to judge against: name a run or model with against=")
        return Plan(folder, policies, reference, questions, theirs)

    def trained_with(self, run: Run, kind: str, tokenizer: PreTrainedTokenizerBase) -> Policy:
        """A run's reference or start weights, which must still be what they were."""
        hint = "reference= names another for the KL, without include_start"
        try:
            source = (reference_source if kind == "reference" else policy_source)(run.config.model)
        except UserError as error:
            raise UserError(f"{run.folder}: {error}. Put it back, or start where training started; {hint}") from None
        policy = Policy(replace(source, trust_remote_code=self.options.model.trust_remote_code), run.config, tokenizer)
        if not policy.source.has_fingerprint(run.config.run_info.fingerprints[kind]):
            raise UserError(f"the {kind} of {run.folder} changed since it was trained; {hint}")
        return policy

    def evaluate(self, plan: Plan, memo: Memo) -> None:
        prompts = [question.prompt for question in plan.questions]
        rivals = {temperature: self.rivals(plan, temperature, memo) for temperature in self.temperatures}
        if self.opponent:
            memo.workers.unload(self.opponent)
        print(f"\n{plan.folder}, on {len(plan.questions)} prompts (± is a 95% confidence interval)")
        for examples, policy in plan.policies.items():
            if examples and not Path(policy.source.adapter or policy.source.base).exists():
                print(f"  after {examples} examples: training has since renamed or deleted this checkpoint")
                continue
            for temperature in self.temperatures:
                for n, lines in self.measure(policy, plan, temperature, rivals[temperature], memo):
                    row = {"examples": examples, "temperature": temperature, "best_of": n}
                    write_lines(file := samples_file(plan.folder, row), lines)
                    answers = plan.folder / alpaca_eval.FOLDER / f"{file.stem}.json"
                    generator = f"{plan.folder.resolve().name}_{file.stem}"
                    alpaca_eval.write_answers(answers, generator, prompts, [line["sample"] for line in lines])
                    row |= summary(lines) | self.settings(plan, n)
                    weights = Path(policy.source.adapter or policy.source.base)
                    save(plan.folder, row | checkpoint_identity(weights, examples))
                    print(" ", describe(row), flush=True)
            memo.workers.unload(policy)
        if plan.reference:
            memo.workers.unload(plan.reference)

    def measure(
        self, policy: Policy, plan: Plan, temperature: float, rivals: list[str | None], memo: Memo
    ) -> Iterator[tuple[int, list[dict[str, Any]]]]:
        """For each N of best_of, a line for each prompt."""
        prompts, batch_size = [question.prompt for question in plan.questions], self.options.batch_size
        sizes = self.sizes if temperature else [1]  # greedy samples are all the same
        draws = [OUR_DRAW, *range(OPPONENTS_DRAW + 1, OPPONENTS_DRAW + sizes[-1])]
        candidates = policy.sample_several(plan.questions, temperature, self.options, memo, draws)
        rewards = rewards_by_prompt(self.reward_model, candidates, memo) if self.reward_model else []
        has_own_picker = self.picker is not self.reward_model
        scores = rewards_by_prompt(self.picker, candidates, memo) if self.picker and has_own_picker else rewards
        for n in sizes:
            picks = best_of.picks(scores, n) if n > 1 else [0] * len(prompts)
            samples = [own[pick] for own, pick in zip(candidates, picks, strict=True)]
            columns: dict[str, list[Any]] = {
                "prompt": [prompt.text for prompt in prompts],
                "sample": [each.text for each in samples],
                "finished": [each.finished for each in samples],
                "length": [len(each.tokens) for each in samples],
            }
            if plan.reference and n > 1:
                columns["kl"] = best_of.kl_bounds(policy, plan.reference, samples, n, batch_size, memo)
            elif plan.reference:
                columns["kl"] = policy.kl_from(plan.reference, samples, batch_size, memo)
            if rewards:
                columns["reward"] = [own[pick] for own, pick in zip(rewards, picks, strict=True)]
                columns |= {"rewards": [own[:n] for own in rewards]} if n > 1 else {}
            lines = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            for index, verdict in self.verdicts(prompts, columns["sample"], rivals, memo).items():
                lines[index] |= {"against": rivals[index], "win": verdict.points}
                lines[index] |= {"judge_replies": verdict.replies} if self.judge else {}
            yield n, lines

    def rivals(self, plan: Plan, temperature: float, memo: Memo) -> list[str | None]:
        """The responses to beat. The opponent draws other random numbers, or against itself a model would only tie."""
        if self.opponent is None:
            return [question.prompt.chosen for question in plan.questions]
        samples = self.opponent.sample(plan.opponent_questions, temperature, self.options, memo, OPPONENTS_DRAW)
        return [each.text for each in samples]

    def verdicts(
        self, prompts: list[Prompt], samples: list[str], rivals: list[str | None], memo: Memo
    ) -> dict[int, Verdict]:
        """By index, for the prompts that have a response to beat."""
        theirs = {index: rival for index, rival in enumerate(rivals) if rival is not None}
        asked, ours = [prompts[index] for index in theirs], [samples[index] for index in theirs]
        if self.judge:
            return dict(zip(theirs, self.judge.compare(asked, ours, list(theirs.values()), memo), strict=True))
        if self.reward_model:
            rewards = (self.reward_model.rewards(asked, texts, memo) for texts in (ours, list(theirs.values())))
            return {i: Verdict(0.5 if a == b else float(a > b)) for i, a, b in zip(theirs, *rewards, strict=True)}
        return {}

    def settings(self, plan: Plan, n: int = 1) -> dict[str, Any]:
        """What has to agree before two rows can be compared."""
        options, rewards = self.options, self.reward_model
        return {
            "n_prompts": len(plan.questions),
            "prompts_hash": f"{stable_hash([question.prompt.id for question in plan.questions]):016x}",
            "max_new_tokens": options.max_new_tokens,
            "seed": options.seed,
            "reference": plan.reference and plan.reference.fingerprint[:16],
            "reward_model": rewards and {"name": rewards.name, "label": rewards.label, "input": rewards.input},
            **({"reward_model_hash": rewards.identity} if rewards else {}),
            **(
                {"picked_by": self.picker.name, "picked_by_hash": self.picker.identity} if self.picker and n > 1 else {}
            ),
            **({"code": "-".join(EDITS)} if EDITS else {}),
            "judge": self.judge and {"model": str(options.judge.model), "question": options.judge.question},
            "against": self.opponent.fingerprint[:16] if self.opponent else "chosen",
        }


def find_opponent(options: DictConfig) -> Policy:
    """A run's last checkpoint, one of its checkpoints, or else any model."""
    path = Path(str(options.against)).expanduser()
    is_model = not path.exists() or any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG))
    if is_model and not (path.exists() and is_run(path.resolve().parent)):
        return open_model(
            str(options.against), options, {"policy_dtype": options.model.get("policy_dtype") or "float32"}
        )
    run = find_one_run(options.against)
    last = run.checkpoints[max(run.checkpoints)]
    return Policy.of_checkpoint(last, run.config, options.model.trust_remote_code).checked(options)


def summary(lines: list[dict[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name in ("kl", "length", "reward"):
        row |= summarize(name, [line[name] for line in lines if name in line])
    points = [line["win"] for line in lines if "win" in line]
    row |= summarize("win_rate", [each for each in points if each is not None], is_rate=True)
    row |= {name: points.count(value) for name, value in OUTCOMES.items()}
    return row | {"finished": sum(line["finished"] for line in lines) / len(lines)}


def describe(row: dict[str, Any]) -> str:
    parts = [
        f"{name} {with_margin(row[name], sampled(name, row, []).margin, 3)}"
        for name in ("kl", "length", "reward", "win_rate")
        if row[name] is not None
    ]
    parts += [f"{name} {row[name]}" for name in ("ties", "unusable") if row[name]]
    picked = f", best of {row['best_of']}" if row.get("best_of", 1) > 1 else ""
    return f"after {row['examples']} examples, temperature {row['temperature']:g}{picked}: {', '.join(parts)}"


def save(folder: Path, row: dict[str, Any]) -> None:
    """In place of any earlier row for the same checkpoint, temperature and N."""

    def place_of(row: dict[str, Any]) -> tuple[int, float, int]:
        return row["examples"], row["temperature"], row.get("best_of", 1)

    with FileLock(folder / ".eval.lock"):
        rows = {place_of(each): each for each in read_lines(folder / RESULTS)}
        place = place_of(row)
        for name in ("reward", "win_rate"):
            if rows.get(place, {}).get(name) is not None and row[name] is None:
                print(f"  the next row replaces one that had a {name}; the earlier options bring that back at no cost")
        rows[place] = row
        write_lines(folder / RESULTS, (rows[key] for key in sorted(rows)))
