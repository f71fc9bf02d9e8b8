"""Sample from a run's checkpoints on held-out prompts, and measure KL, length, reward and win rate.

    python eval.py run=runs/sweep include_start=true temperatures=[0,0.5,1] reward_model=<name>
    python eval.py model.name_or_path=<hub name or folder> datasets=[prompts.jsonl] output=results/other

The results go to eval.jsonl in each run's folder, or in the output. config/eval.yaml has the options.
"""

import json
import math
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

from filelock import FileLock
from omegaconf import DictConfig, ListConfig, OmegaConf

from leandpo.checksums import stable_hash
from leandpo.data.messages import transcript
from leandpo.data.prompts import Prompt, default_new_tokens, encode_prompts
from leandpo.errors import UserError, refuse_if, whole_number
from leandpo.evaluation import policies, runs
from leandpo.evaluation.held_out import HeldOut
from leandpo.evaluation.intervals import summarize, with_margin
from leandpo.evaluation.judge import Judge, points_for_a
from leandpo.evaluation.policies import Policy, Questions, open_policy, rewards_of
from leandpo.evaluation.rewards import RewardModel, reward_from
from leandpo.evaluation.runs import MEASURES, Row, Run
from leandpo.evaluation.work import FILE_NAME, Memo, workers
from leandpo.model.checkpoint_info import ADAPTER_CONFIG, is_checkpoint
from leandpo.model.weights import check_base, policy_source, reference_source, vocabulary_of
from utils import run_with_hydra

# Streams of random numbers, far from those of make_pairs.py: a sample must not meet itself as the chosen response.
OUR_DRAW, OPPONENTS_DRAW = 2**20, 2**20 + 1  # best-of-N takes ours, then those after the opponent's
OUTCOMES = {"wins": 1.0, "ties": 0.5, "losses": 0.0, "unusable": None}


def evaluate(options: DictConfig) -> None:
    policies.check_options(options, "eval")
    with workers(options.n_workers) as map_batches:
        evaluator, plans = Evaluator(options, Memo(None, map_batches)), list[Plan]()
        while not plans:  # again, if training has meanwhile renamed or deleted a checkpoint
            named = policies.named_runs(options)
            with runs.unless_deleted(*(folder for run in named for folder in run.checkpoints.values())):
                plans = list(map(evaluator.plan, named))
        for plan in plans:
            with nullcontext() if plan.run.checkpoints else claim_output(plan, str(options.model.name_or_path)):
                evaluator.evaluate(plan)


@dataclass(frozen=True)
class Plan:
    """What to evaluate of one run. Making it finds the user's mistakes, and loads no weights."""

    run: Run
    policies: dict[int, Policy]  # by examples seen
    reference: Policy | None
    questions: Questions
    opponent_questions: Questions  # the same prompts, in the opponent's tokens
    max_new_tokens: int


class Evaluator:
    def __init__(self, options: DictConfig, memo: Memo) -> None:
        self.options, self.memo, self.held_out = options, memo, HeldOut(options)
        temperatures = listed(options.temperatures)
        are_numbers = temperatures and all(type(each) in (int, float) and 0 <= each < math.inf for each in temperatures)
        refuse_if(not are_numbers, f"a temperature must be a number from 0 up, not {options.temperatures}")
        self.temperatures = list(dict.fromkeys(map(float, temperatures)))
        self.sizes = sorted({whole_number("best_of", n, 1) for n in listed(options.best_of)})
        refuse_if(not self.sizes or self.sizes[-1] > 4096, "best_of needs one or more numbers from 1 to 4,096")
        refuse_if(options.best_of_model and self.sizes == [1], "best_of_model has nothing to pick from: set best_of")
        refuse_if(options.judge.base_url and not options.judge.model, "judge.base_url is set, but not judge.model")
        refuse_if(options.run and options.output, "a run has its own output, which is its folder")
        refuse_if(options.include_start and not options.run, "include_start needs run=: a model has no start weights")
        self.reward = self.picker = reward_from(options)
        if options.best_of_model is not None:
            own: Any = OmegaConf.merge(options, {"reward_label": None, "reward_input": None})
            self.picker = RewardModel(own, key="best_of_model")
        self.judge = None if options.judge.model is None else Judge(options.judge)
        refuse_if(self.sizes != [1] and not self.picker, "best_of needs a reward to pick by, or best_of_model")
        refuse_if(options.against and not (self.reward or self.judge), "against needs a reward or judge.model")
        self.opponent = None if options.against is None else find_opponent(options)

    def plan(self, run: Run) -> Plan:
        options = self.options
        samples = [*run.folder.glob("eval_samples/step-*"), *run.folder.glob("alpaca_eval/step-*")]
        if not (runs.read_results(run.folder) or (run.folder / FILE_NAME).exists()) and samples:
            raise UserError(f"{samples[0]} was not written by eval.py, whose samples have such names: rename it")
        last = open_policy(run, options)
        by_examples = {0: trained_with(run, "start weights", last)} if options.include_start else {}
        for examples, folder in [] if options.last_only else list(run.checkpoints.items())[:-1]:
            by_examples[examples] = open_policy(run, options, folder, last.tokenizer)
        by_examples[max(run.checkpoints, default=0)] = last
        reference, positions = None, last.positions
        if options.reference is not None:
            reference = named_reference(options, run, last)
        elif run.checkpoints:
            kind = "reference" if "reference" in run.config.run_info.fingerprints else "start weights"
            reference = trained_with(run, kind, last)
            positions = min(positions, reference.positions)  # as in training. Another must not shorten the samples
        plan = Plan(run, by_examples, reference, *self.questions(run, last, positions))
        if reference and max(len(each.tokens) + each.room for each in plan.questions) > reference.positions:
            raise UserError(f"reference={options.reference} has {reference.positions} positions: lower max_new_tokens")
        return plan

    def questions(self, run: Run, policy: Policy, positions: int) -> tuple[Questions, Questions, int]:
        """Ours, the opponent's, and the most tokens in a sample."""
        n_wanted, n_new, opponent = self.options.n_prompts, self.options.max_new_tokens, self.opponent
        prompts = self.held_out.prompts(policy, run if run.checkpoints else None)
        prompts, theirs = self.held_out.unseen(prompts, filter(None, [policy, opponent])), Questions()
        if opponent:
            theirs = encode_prompts(opponent.encoder, prompts, len(prompts), n_new, opponent.positions)
            prompts = [each.prompt for each in theirs]
        most_new = n_new or default_new_tokens(policy.encoder, prompts)
        ours = encode_prompts(policy.encoder, prompts, n_wanted, n_new, positions, room=most_new)
        refuse_if(not ours, f"{run.folder} has no held-out prompt: name others with datasets=[...]")
        print(f"{run.folder}: n_prompts={n_wanted} takes {len(ours):,} of {len(prompts):,} prompts")
        has_rivals = opponent or any(each.prompt.chosen is not None for each in ours)
        refuse_if(self.judge and not has_rivals, "the data has no chosen responses to judge against: set against=")
        for model, question in product({self.reward, self.picker}, ours):
            if isinstance(model, RewardModel):
                model.texts_for(question.prompt, "")  # its template may refuse the prompt
        if opponent:  # the side with less room would lose for that
            by_key = {each.prompt.key: each for each in theirs}
            theirs = [by_key[each.prompt.key] for each in ours]
            for index, rival in enumerate(theirs):
                room = min(ours[index].room, opponent.positions - len(rival.tokens))
                ours[index], theirs[index] = replace(ours[index], room=room), replace(rival, room=room)
        return ours, theirs, most_new

    def evaluate(self, plan: Plan) -> None:
        self.memo.move_to(plan.run.folder)
        rivals = {temperature: self.rivals(plan, temperature) for temperature in self.temperatures}
        print(f"\n{plan.run.folder} (± is a 95% confidence interval)")
        for examples, policy in plan.policies.items():
            with runs.unless_deleted(*([policy.folder] if examples else [])):
                weights = plan.run.checkpoint_hash(examples)
                for temperature in self.temperatures:
                    for n, lines in self.measure(plan, policy, temperature, rivals[temperature]):
                        row: Row = {"examples": examples, "temperature": temperature, "best_of": n}
                        row |= {"checkpoint_hash": weights} if weights else {}
                        row |= summary(lines) | self.settings(plan, n)
                        save(plan, row, lines)
                        print(" ", describe(row), flush=True)

    def rivals(self, plan: Plan, temperature: float) -> list[Any]:
        """The responses to beat, or None. An opponent has its own draw, or against itself a model would only tie."""
        if self.opponent is None:
            without_stops = plan.policies[max(plan.policies)].encoder.split_off_stops  # as the samples are
            return [q.prompt.chosen and without_stops(q.prompt.chosen)[0] for q in plan.questions]
        samples = self.opponent.sample(plan.opponent_questions, temperature, [OPPONENTS_DRAW], self.options, self.memo)
        print(f"The opponent finished {fmean(only.finished for (only,) in samples):.0%} at temperature {temperature:g}")
        return [only.text for (only,) in samples]

    def measure(self, plan: Plan, policy: Policy, temperature: float, rivals: list[Any]) -> Iterator[tuple[int, list]]:
        """For each N of best_of, a line for each prompt."""
        sizes = self.sizes if temperature else [1]  # greedy samples are all the same
        draws = [OUR_DRAW, *range(OPPONENTS_DRAW + 1, OPPONENTS_DRAW + sizes[-1])]
        candidates = policy.sample(plan.questions, temperature, draws, self.options, self.memo)
        rewards = rewards_of(candidates, self.reward, self.memo)
        scores = rewards if self.picker is self.reward else rewards_of(candidates, self.picker, self.memo)
        for n in sizes:
            # Of equals the first, which is as good as a coin. No best is known if a sample has no score.
            picks = [0 if n == 1 else None if None in own[:n] else own.index(max(own[:n])) for own in scores]
            samples = [own[pick or 0] for own, pick in zip(candidates, picks, strict=True)]
            kls = plan.reference and policy.kls(plan.reference, samples, n, self.options.batch_size, self.memo)
            verdicts = self.verdicts([q.prompt for q in plan.questions], [each.text for each in samples], rivals)
            lines = []
            for index, (sample, pick) in enumerate(zip(samples, picks, strict=True)):
                line: Row = {"prompt": sample.question.prompt.text, "sample": sample.text, "finished": sample.finished}
                line |= {"length": len(sample.tokens)} | ({"kl": kls[index]} if kls else {})
                line |= {"reward": rewards[index][pick or 0]} if self.reward else {}
                line |= {"rewards": rewards[index][:n]} if self.reward and n > 1 else {}
                line |= verdicts.get(index, {})
                if pick is None:  # so nothing is known of the best
                    line |= dict.fromkeys(line.keys() & MEASURES.values())
                lines.append(line)
            yield n, lines

    def verdicts(self, prompts: list[Prompt], samples: list[str], rivals: list[Any]) -> dict[int, Row]:
        """By index, for the prompts that have a response to beat."""
        indices = [index for index, rival in enumerate(rivals) if rival is not None]
        asked, ours, theirs = [prompts[i] for i in indices], [samples[i] for i in indices], [rivals[i] for i in indices]
        if self.judge:  # if it picks the same position in both orders, it has preferred neither response
            replies = self.judge.replies(asked, ours, theirs, self.memo)
            found = [{"win": points(*map(points_for_a, both)), "judge_replies": both} for both in replies]
        elif self.reward:
            rewards = [self.reward.rewards(asked, texts, self.memo) for texts in (ours, theirs)]
            found = [{"win": win} for win in map(points, *rewards)]
        else:
            return {}
        return {index: {"against": rivals[index]} | verdict for index, verdict in zip(indices, found, strict=True)}

    def settings(self, plan: Plan, n: int) -> Row:
        """What has to agree before two rows can be compared."""
        options, reward, picker = self.options, self.reward, self.picker
        return {
            "n_prompts": len(plan.questions),
            "prompts_hash": f"{stable_hash([question.prompt.id for question in plan.questions]):016x}",
            "max_new_tokens": plan.max_new_tokens,
            "seed": options.seed,
            "reference": plan.reference and plan.reference.fingerprint[:16],
            "reward_model": reward and {"name": reward.name, "label": reward.label, "input": reward.input},
            **({"reward_model_hash": reward.identity} if reward else {}),
            **({"picked_by": picker.name, "picked_by_hash": picker.identity} if picker and n > 1 else {}),
            **({"code": "-".join(policies.EDITS)} if policies.EDITS else {}),
            "judge": self.judge and {"model": str(options.judge.model), "question": options.judge.question},
            "against": self.opponent.fingerprint[:16] if self.opponent else "chosen",
        }


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, ListConfig) else [value]


def points(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or theirs is None else 0.5 if ours == theirs else float(ours > theirs)


def find_opponent(options: DictConfig) -> Policy:
    """A run's last checkpoint, one of its checkpoints, or else any model."""
    path = Path(str(options.against)).expanduser()
    is_model = any((path / name).exists() for name in ("config.json", ADAPTER_CONFIG))
    if path.exists() and (not is_model or (is_checkpoint(path) and runs.open_run(path.resolve().parent))):
        return policies.open_only_policy(runs.find_runs(path), options)
    settings = {key: options.model[key] for key in ("policy_dtype", "trust_remote_code") if options.model[key]}
    return open_policy(policies.as_run(options.against, settings, path), options)


def trained_with(run: Run, kind: str, last: Policy) -> Policy:
    """A run's reference or start weights, which must still be what they were."""
    hint = "reference= names another for the KL, without include_start"
    try:
        source = (reference_source if kind == "reference" else policy_source)(run.config.model)
    except UserError as error:
        raise UserError(f"{run.folder}: {error}. Put it back, or start where training started; {hint}") from None
    policy = Policy(replace(source, trust_remote_code=last.source.trust_remote_code), run.config, last.tokenizer)
    if not policy.source.has_fingerprint(run.config.run_info.fingerprints[kind]):
        raise UserError(f"the {kind} of {run.folder} changed since it was trained, in {policy.folder}; {hint}")
    return policy


def named_reference(options: DictConfig, run: Run, last: Policy) -> Policy:
    """A bare policy.pt borrows the architecture of the checkpoint, or of the model that is no run."""
    own = {"archive": str(run.last)} if run.checkpoints else {"archive": None, "name_or_path": last.source.base}
    source = reference_source(OmegaConf.create({**options.model, **own, "reference": str(options.reference)}))
    reference = Policy(source, run.config, last.tokenizer)
    source.check_whole()
    check_base(source, options.allow_other_base)
    fits = (vocabulary_of(source) or {}).items() <= last.tokenizer.get_vocab().items()
    refuse_if(not fits, f"reference={options.reference} has another vocabulary than {last.folder}")
    return reference


def claim_output(plan: Plan, name: str) -> Any:
    """For a model that is no run. The report knows it by this record."""
    policy = plan.policies[0]
    how_it_reads = [policy.tokenizer.chat_template, sorted(policy.encoder.template_arguments.items())]
    record = {"name": name, "identity": f"{stable_hash([policy.identity, how_it_reads]):016x}"}
    return runs.claiming(plan.run.folder / runs.MODEL_RECORD, record, runs.RESULTS, free=["name"])


def summary(lines: list[Row]) -> Row:
    row: Row = {}
    for name, column in MEASURES.items():
        row |= summarize(name, [line[column] for line in lines if column in line])
    row |= {name: [line["win"] for line in lines if "win" in line].count(win) for name, win in OUTCOMES.items()}
    row["unscored"] = sum(line.get("reward", 0) is None for line in lines)
    return row | {"finished": fmean(line["finished"] for line in lines)}


def describe(row: Row) -> str:
    parts = [f"{name} {with_margin(row[name], row[name + '_margin'], 3)}" for name in MEASURES if row[name] is not None]
    parts += [f"finished {row['finished']:.0%}"]
    parts += [f"{name} {row[name]}" for name in ("ties", "unusable", "unscored") if row[name]]
    return "\n    ".join([f"{runs.place_of(row)}: {', '.join(parts)}", *runs.missing_figures(row)])


def save(plan: Plan, row: Row, lines: list[Row]) -> None:
    """In place of any earlier results for the same checkpoint, temperature and N."""
    folder, answers = plan.run.folder, []
    runs.write_lines(file := runs.samples_file(folder, row), lines)
    for question, line in zip(plan.questions, lines, strict=True):
        answers.append(alpaca_answer(question.prompt, line["sample"], f"{folder.resolve().name}_{file.stem}"))
    runs.write_text(folder / f"alpaca_eval/{file.stem}.json", json.dumps(answers, indent=2) + "\n")
    place_of = itemgetter("examples", "temperature", "best_of")
    with FileLock(folder / ".eval.lock"):
        rows = {place_of(each): each for each in runs.read_results(folder)}
        before, rows[place_of(row)] = rows.get(place_of(row), {}), row
        runs.write_lines(folder / runs.RESULTS, (rows[place] for place in sorted(rows)))
    if any(before.get(key) and not row[key] for key in ("reward_model", "judge")):
        print("  the next row replaces one with a reward or judge: the earlier options bring that back at no cost")


def alpaca_answer(prompt: Prompt, sample: str, generator: str) -> Row:
    """AlpacaEval finds the answer to beat by the instruction, so a lone question stays exactly as the data has it."""
    given, turns, dataset = prompt.row.get("instruction"), prompt.messages(), prompt.row.get("dataset")
    asked = transcript(turns).strip() if len(turns) > 1 else str(turns[0]["content"])
    instruction = given if isinstance(given, str) and given.strip() == asked.strip() else asked
    answer = {"instruction": instruction, "output": sample.strip()}
    return answer | ({"dataset": dataset} if isinstance(dataset, str) else {}) | {"generator": generator}


if __name__ == "__main__":
    if {"-m", "--multirun"} & set(sys.argv):  # Hydra would also save the judge's address
        sys.exit("error: eval.py needs no -m: run= takes a sweep's folder, and temperatures= a list")
    run_with_hydra(evaluate, "eval")
