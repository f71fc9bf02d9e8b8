"""Sample from a run's checkpoints on held-out prompts, and measure KL, length, reward and win rate.

    python eval.py run=runs/dpo n_prompts=256 temperatures=[1.0] reward_model=<name>
    python eval.py run=runs/sweep include_start=true last_only=true temperatures=[0,0.5,1] reward_model=<name>
    python eval.py model.name_or_path=<hub name or folder> datasets=[prompts.jsonl] output=results/other

It uses every GPU. The results go to eval.jsonl in each run's folder, or in the output, and the answers also to
alpaca_eval/ there. config/eval.yaml and docs/evaluation.md have the options.
"""

import sys
from contextlib import ExitStack
from pathlib import Path

from leandpo.cli import answer_help

if __name__ == "__main__":  # before the imports, which take seconds
    answer_help(__doc__, "eval")

import hydra
import transformers
from omegaconf import DictConfig

from leandpo.data.records import stable_hash
from leandpo.errors import UserError
from leandpo.evaluation.frontier import Evaluator, Plan
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.options import check_options, explaining_failures
from leandpo.evaluation.policies import model_options, open_model
from leandpo.evaluation.runs import MODEL_RECORD, RESULTS, claiming, find_runs, unless_deleted
from leandpo.evaluation.workers import Workers, count_workers
from utils import run_script

ONLY_FOR_A_MODEL = ("policy_dtype", "tokenizer_name_or_path", "chat_template", "chat_template_kwargs")


def evaluate(options: DictConfig) -> None:
    check_options(options)
    if (options.run is None) == (options.model.get("name_or_path") is None):
        raise UserError(
            "name a run's folder, a checkpoint or a sweep's folder, as in run=runs/dpo, "
            "or in place of it any model, with model.name_or_path=<model> datasets=[...] output=<folder>"
        )
    transformers.logging.disable_progress_bar()
    memos: list[Memo] = []
    with explaining_failures(), ExitStack() as stack:
        evaluator, plans = plan_model(options, stack) if options.run is None else plan_runs(options)
        workers = stack.enter_context(Workers(count_workers(options)))
        for plan in plans:
            memos.append(Memo(plan.folder, list(memos), workers))
            evaluator.evaluate(plan, memos[-1])


def plan_runs(options: DictConfig) -> tuple[Evaluator, list[Plan]]:
    unread = [f"model.{key}" for key in model_options(options) if key in ONLY_FOR_A_MODEL]
    if unread := unread + ["output"] * (options.get("output") is not None):
        raise UserError(f"a run has its own {unread[0]}: leave that out, or name its checkpoint as model.name_or_path")
    evaluator = Evaluator(options)
    while True:
        runs = find_runs(options.run)
        if not any(run.checkpoints for run in runs):
            raise UserError(f"{options.run} has no checkpoint")
        if waiting := [str(run.folder) for run in runs if not run.checkpoints]:
            print(f"Left out, with no checkpoint yet: {', '.join(waiting)}")
        with unless_deleted(*(folder for run in runs for folder in run.checkpoints.values())):
            return evaluator, [evaluator.plan(run) for run in runs if run.checkpoints]


def plan_model(options: DictConfig, stack: ExitStack) -> tuple[Evaluator, list[Plan]]:
    if options.datasets is None or options.output is None:
        raise UserError("a model that is no run needs datasets=[...] for its prompts, and output=<folder> for results")
    if options.include_start:
        raise UserError("a model that is no run has no start weights: leave include_start out")
    name, output = str(options.model.name_or_path), Path(str(options.output)).expanduser()
    policy, evaluator = open_model(name, options, model_options(options)), Evaluator(options)
    reference = None if options.reference is None else evaluator.named_reference(policy, None)
    plan = evaluator.with_questions(output, {0: policy}, reference, None)  # as the results after 0 examples
    how_it_reads = [policy.tokenizer.chat_template, sorted(policy.encoder.template_arguments.items())]
    record = {"name": name, "identity": f"{stable_hash([policy.identity, how_it_reads]):016x}"}  # for the report too
    stack.enter_context(claiming(output, MODEL_RECORD, record, RESULTS, free=["name"]))
    return evaluator, [plan]


@run_script
@hydra.main(version_base=None, config_path="config", config_name="eval")
@run_script
def main(options: DictConfig) -> None:
    evaluate(options)


if __name__ == "__main__":
    if {"-m", "--multirun"} & set(sys.argv):  # Hydra would also save the judge's address
        sys.exit("error: eval.py needs no -m: run= takes a sweep's folder, and temperatures= a list")
    main()
