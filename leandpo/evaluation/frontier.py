"""A run's checkpoints to rows of eval.jsonl: KL, length, reward and win rate at each temperature and best-of-N."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock
from omegaconf import DictConfig, OmegaConf
from transformers import PreTrainedTokenizerBase

from leandpo.data.messages import transcript
from leandpo.data.prompts import Prompt
from leandpo.data.records import stable_hash
from leandpo.errors import UserError
from leandpo.evaluation import best_of, runs
from leandpo.evaluation.held_out import HeldOut
from leandpo.evaluation.intervals import MOST_UNUSABLE, summarize, with_margin
from leandpo.evaluation.judge import Judge, Verdict
from leandpo.evaluation.memo import FILE_NAME, Memo
from leandpo.evaluation.options import check_temperatures
from leandpo.evaluation.policies import EDITS, Policy, open_model
from leandpo.evaluation.questions import TokenizedPrompt, default_new_tokens, encode_prompts
from leandpo.evaluation.reward_function import reward_from, rewards_by_prompt
from leandpo.evaluation.rewards import RewardModel
from leandpo.model.checkpoint_info import ADAPTER_CONFIG
from leandpo.model.weights import policy_source, reference_source, vocabulary_of

# Streams of random numbers, far from those of make_pairs.py: a sample must not meet itself as the chosen response.
OUR_DRAW, OPPONENTS_DRAW = 2**20, 2**20 + 1  # best-of-N takes ours, then those after the opponent's
OUTCOMES = {"wins": 1.0, "ties": 0.5, "losses": 0.0, "unusable": None}
ALPACA_EVAL = "alpaca_eval"  # the folder of the files that its --model_outputs takes
COUNTS = ("ties", "unusable", "unscored")  # that are printed


@dataclass(frozen=True)
class Plan:
    """What to evaluate of one run. Making it finds the user's mistakes, and loads no weights."""

    folder: Path
    policies: dict[int, Policy]  # by examples seen
    reference: Policy | None  # a model that is no run may have none, and then no KL
    questions: list[TokenizedPrompt]
    opponent_questions: list[TokenizedPrompt]  # the same prompts, in the opponent's tokens
    max_new_tokens: int
    corrects_rewards: bool  # of earlier releases


class Evaluator:
    def __init__(self, options: DictConfig) -> None:
        self.options, self.temperatures = options, check_temperatures(options.temperatures)
        self.held_out, self.reward_model = HeldOut(options), reward_from(options)  # or a function
        self.sizes, self.picker = best_of.sizes_and_picker(options, self.reward_model)
        self.judge = Judge(options.judge) if options.judge.model is not None else None
        if options.judge.base_url is not None and not self.judge:
            raise UserError("judge.base_url is set, but not judge.model: name the model that the endpoint serves")
        if options.against is not None and not (self.reward_model or self.judge):
            raise UserError("against needs a winner to be picked: set reward_model, reward_function or judge.model")
        self.opponent = None if options.against is None else find_opponent(options)

    def plan(self, run: runs.Run) -> Plan:
        options, own_code = self.options, self.options.model.trust_remote_code
        last, policies = Policy.of_checkpoint(run.last, run.config, own_code), {}
        for examples, folder in list(run.checkpoints.items())[-1 if options.last_only else 0 :]:
            policies[examples] = Policy.of_checkpoint(folder, run.config, own_code, last.tokenizer).checked(options)
        if options.include_start:
            policies = {0: self.trained_with(run, "start weights", last.tokenizer)} | policies
        if options.reference is None:
            kind = "reference" if "reference" in run.config.run_info.fingerprints else "start weights"
            reference = self.trained_with(run, kind, last.tokenizer)
        else:
            reference = self.named_reference(last, str(run.last))
        return self.with_questions(run.folder, policies, reference, run)

    def named_reference(self, policy: Policy, checkpoint: str | None) -> Policy:
        """A bare policy.pt borrows the architecture of the checkpoint, or else of the policy's base."""
        options = self.options
        names = {"reference": str(options.reference), "archive": checkpoint}
        names |= {"name_or_path": None if checkpoint else policy.source.base}
        model = OmegaConf.create({**options.model, **names})
        reference = Policy(reference_source(model), policy.config, policy.tokenizer).checked(options)
        if not (vocabulary_of(reference.source) or {}).items() <= policy.tokenizer.get_vocab().items():
            raise UserError(f"reference={options.reference} has another vocabulary than {policy.folder}")
        return reference

    def with_questions(
        self, folder: Path, policies: dict[int, Policy], reference: Policy | None, run: runs.Run | None
    ) -> Plan:
        options, last, n_new = self.options, policies[max(policies)], self.options.max_new_tokens
        files = [*folder.glob(f"{runs.SAMPLES_FOLDER}/step-*"), *folder.glob(f"{ALPACA_EVAL}/step-*")]
        if not (runs.read_results(folder) or (folder / FILE_NAME).exists()) and files:
            raise UserError(f"{files[0]} was not written by eval.py, whose samples have such names: rename it")
        prompts = self.held_out.unseen(self.held_out.prompts(last, run), filter(None, [last, self.opponent]))
        theirs: dict[int, TokenizedPrompt] = {}
        if other := self.opponent:
            askable = encode_prompts(other.encoder, prompts, len(prompts), n_new, other.positions)
            theirs = {question.prompt.key: question for question in askable}
            prompts = [prompt for prompt in prompts if prompt.key in theirs]
        # A run's own reference bounded its length in training too. Another must not shorten the samples.
        positions = min(each.positions for each in [last, reference if options.reference is None else None] if each)
        questions = encode_prompts(last.encoder, prompts, options.n_prompts, n_new, positions)
        if not questions:
            raise UserError(f"{folder} has no held-out prompt: name others with datasets=[...]")
        if len(questions) < options.n_prompts:
            print(f"  there are only {len(questions)} held-out prompts, of n_prompts={options.n_prompts}")
        elif options.datasets is not None and len(prompts) > len(questions):
            print(f"  n_prompts={options.n_prompts} takes the first of {len(prompts):,} prompts, in a shuffled order")
        asked = [question.prompt for question in questions]
        if reference and (longest := max(len(q.tokens) + (q.room or 0) for q in questions)) > reference.positions:
            problem = f"has {reference.positions} positions, and a prompt with its sample up to {longest} tokens"
            raise UserError(f"reference={options.reference} {problem}: lower max_new_tokens, or name another")
        if self.judge and not self.opponent and all(prompt.chosen is None for prompt in asked):
            raise UserError("the data has no chosen responses to judge against: name a run or model with against=")
        corrects = [each.corrects(asked) for each in (self.reward_model, self.picker) if isinstance(each, RewardModel)]
        rivals = [theirs[prompt.key] for prompt in asked if theirs]
        for index, rival in enumerate(rivals):  # the side with less room would lose for that
            room = min(questions[index].room or 0, (other or last).positions - len(rival.tokens))
            questions[index], rivals[index] = replace(questions[index], room=room), replace(rival, room=room)
        n_new = n_new or default_new_tokens(last.encoder, prompts)
        return Plan(folder, policies, reference, questions, rivals, n_new, any(corrects))

    def trained_with(self, run: runs.Run, kind: str, tokenizer: PreTrainedTokenizerBase) -> Policy:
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
        rivals = {temperature: self.rivals(plan, temperature, memo) for temperature in self.temperatures}
        if self.opponent:
            memo.workers.unload(self.opponent)
        print(f"\n{plan.folder}, on {len(plan.questions)} prompts (± is a 95% confidence interval)")
        for examples, policy in plan.policies.items():
            with runs.unless_deleted(*([policy.folder] if examples else [])):
                identity = runs.checkpoint_identity(policy.folder, examples)
                for temperature in self.temperatures:
                    for n, lines in self.measure(policy, plan, temperature, rivals[temperature], memo):
                        place = {"examples": examples, "temperature": temperature, "best_of": n}
                        self.record(plan, place | identity, lines)
            memo.workers.unload(policy)
        if plan.reference:
            memo.workers.unload(plan.reference)

    def record(self, plan: Plan, row: dict[str, Any], lines: list[dict[str, Any]]) -> None:
        runs.write_lines(file := runs.samples_file(plan.folder, row), lines)
        generator = {"generator": f"{plan.folder.resolve().name}_{file.stem}"}
        answers = [alpaca_answer(plan.questions[i].prompt, line["sample"]) | generator for i, line in enumerate(lines)]
        runs.write_text(plan.folder / ALPACA_EVAL / f"{file.stem}.json", json.dumps(answers, indent=2) + "\n")
        row |= summary(lines) | self.settings(plan, row["best_of"])
        row["corrected"] = plan.corrects_rewards or bool(row["unscored"] or (row["unusable"] and not self.judge))
        save(plan.folder, row)
        print(" ", describe(row), flush=True)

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
            samples = [own[pick or 0] for own, pick in zip(candidates, picks, strict=True)]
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
                columns["reward"] = [own[pick or 0] for own, pick in zip(rewards, picks, strict=True)]
                columns |= {"rewards": [own[:n] for own in rewards]} if n > 1 else {}
            lines = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
            for index, verdict in self.verdicts(prompts, columns["sample"], rivals, memo).items():
                lines[index] |= {"against": rivals[index], "win": verdict.points}
                lines[index] |= {"judge_replies": verdict.replies} if self.judge else {}
            for line in (line for line, pick in zip(lines, picks, strict=True) if pick is None):  # no best is known
                line |= dict.fromkeys(line.keys() & {"kl", "length", "reward", "win"})
            yield n, lines

    def rivals(self, plan: Plan, temperature: float, memo: Memo) -> list[str | None]:
        """The responses to beat. The opponent draws other random numbers, or against itself a model would only tie."""
        if self.opponent is None:
            without_stops = plan.policies[max(plan.policies)].encoder.split_off_stops  # as the samples are
            return [q.prompt.chosen and without_stops(q.prompt.chosen)[0] for q in plan.questions]
        samples = self.opponent.sample(plan.opponent_questions, temperature, self.options, memo, OPPONENTS_DRAW)
        print(f"The opponent finished {fmean(each.finished for each in samples):.0%} at temperature {temperature:g}")
        return [each.text for each in samples]

    def verdicts(self, prompts: list[Prompt], samples: list[str], rivals: list[Any], memo: Memo) -> dict[int, Verdict]:
        """By index, for the prompts that have a response to beat."""
        theirs = {index: rival for index, rival in enumerate(rivals) if rival is not None}
        asked, ours = [prompts[index] for index in theirs], [samples[index] for index in theirs]
        if self.judge:
            return dict(zip(theirs, self.judge.compare(asked, ours, list(theirs.values()), memo), strict=True))
        if self.reward_model:
            score: Any = self.reward_model.rewards
            both = [score(asked, texts, memo) for texts in (ours, list(theirs.values()))]
            points = [None if None in (a, b) else 0.5 if a == b else float(a > b) for a, b in zip(*both, strict=True)]
            return dict(zip(theirs, map(Verdict, points), strict=True))
        return {}

    def settings(self, plan: Plan, n: int = 1) -> dict[str, Any]:
        """What has to agree before two rows can be compared."""
        options, rewards, picker = self.options, self.reward_model, self.picker
        return {
            "n_prompts": len(plan.questions),
            "prompts_hash": f"{stable_hash([question.prompt.id for question in plan.questions]):016x}",
            "max_new_tokens": plan.max_new_tokens,
            "seed": options.seed,
            "reference": plan.reference and plan.reference.fingerprint[:16],
            "reward_model": rewards and {"name": rewards.name, "label": rewards.label, "input": rewards.input},
            **({"reward_model_hash": rewards.identity} if rewards else {}),
            **({"picked_by": picker.name, "picked_by_hash": picker.identity} if picker and n > 1 else {}),
            **({"code": "-".join(EDITS)} if EDITS else {}),
            "judge": self.judge and {"model": str(options.judge.model), "question": options.judge.question},
            "against": self.opponent.fingerprint[:16] if self.opponent else "chosen",
        }


def find_opponent(options: DictConfig) -> Policy:
    """A run's last checkpoint, one of its checkpoints, or else any model."""
    path = Path(str(options.against)).expanduser()
    is_model = not path.exists() or any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG))
    if is_model and not (path.exists() and runs.is_run(path.resolve().parent)):
        dtype = options.model.get("policy_dtype") or "float32"
        return open_model(str(options.against), options, {"policy_dtype": dtype})
    run = runs.find_one_run(options.against)
    return Policy.of_checkpoint(run.last, run.config, options.model.trust_remote_code).checked(options)


def alpaca_answer(prompt: Prompt, sample: str) -> dict[str, str]:
    """AlpacaEval finds the answer to beat by the instruction, so a lone question stays exactly as the data has it."""
    given, turns, dataset = prompt.row.get("instruction"), prompt.messages(), prompt.row.get("dataset")
    asked = transcript(turns).strip() if len(turns) > 1 else str(turns[0]["content"])
    instruction = given if isinstance(given, str) and given.strip() == asked.strip() else asked
    answer = {"instruction": instruction, "output": sample.strip()}
    return answer | ({"dataset": dataset} if isinstance(dataset, str) else {})


def summary(lines: list[dict[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name in ("kl", "length", "reward"):
        row |= summarize(name, [line[name] for line in lines if name in line])
    points = [line["win"] for line in lines if "win" in line]
    row |= summarize("win_rate", points, is_rate=True)
    row |= {name: points.count(value) for name, value in OUTCOMES.items()}
    row["unscored"] = sum(line.get("reward", 0) is None for line in lines)
    return row | {"finished": sum(line["finished"] for line in lines) / len(lines)}


def describe(row: dict[str, Any]) -> str:
    parts = [
        f"{name} {with_margin(row[name], row[name + '_margin'], 3)}"
        for name in ("kl", "length", "reward", "win_rate")
        if row[name] is not None
    ]
    parts += [f"finished {row['finished']:.0%}", *(f"{name} {row[name]}" for name in COUNTS if row[name])]
    for name, count in {"reward": "unscored", "win_rate": "unusable"}.items():
        if row[count] and row[name] is None:
            is_judged = name == "win_rate" and row["judge"]
            cause = "the judge gave no verdict" if is_judged else "a text is too long for the reward model"
            parts[-1] += f"\n    There is no {name}: for over {MOST_UNUSABLE:.0%} of the prompts, {cause}."
    picked = f", best of {row['best_of']}" if row["best_of"] > 1 else ""
    return f"after {row['examples']} examples, temperature {row['temperature']:g}{picked}: {', '.join(parts)}"


def save(folder: Path, row: dict[str, Any]) -> None:
    """In place of any earlier row for the same checkpoint, temperature and N."""
    place_of = itemgetter("examples", "temperature", "best_of")
    with FileLock(folder / ".eval.lock"):
        rows = {place_of(each): each for each in runs.read_results(folder)}
        place = place_of(row)
        for name in ("reward", "win_rate"):
            if rows.get(place, {}).get(name) is not None and row[name] is None and not row["reward_model"]:
                print(f"  the next row replaces one that had a {name}; the earlier options bring that back at no cost")
        rows[place] = row
        runs.write_lines(folder / runs.RESULTS, (rows[key] for key in sorted(rows)))
