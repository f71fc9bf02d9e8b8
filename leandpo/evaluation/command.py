"""What eval.py does: find the runs, or a model that is no run, and their prompts, then evaluate each."""

from pathlib import Path

import transformers
from omegaconf import DictConfig

from leandpo.data.prompts import Prompt
from leandpo.errors import UserError
from leandpo.evaluation.frontier import Evaluator, Plan
from leandpo.evaluation.held_out import held_out_prompts, prompts_in_datasets
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.options import check_options, explaining_failures
from leandpo.evaluation.other_models import claim_output, model_options, open_model
from leandpo.evaluation.runs import find_runs
from leandpo.evaluation.workers import Workers, count_workers
from leandpo.model.checkpoint_info import check_whole

ONLY_FOR_A_MODEL = ("policy_dtype", "tokenizer_name_or_path", "chat_template", "chat_template_kwargs")


def evaluate(options: DictConfig) -> None:
    check_options(options)
    if (options.run is None) == (options.model.get("name_or_path") is None):
        raise UserError(
            "name a run's folder, a checkpoint or a sweep's folder, as in run=runs/dpo, "
            "or in place of it any model, with model.name_or_path=<model> datasets=[...] output=<folder>"
        )
    evaluator, plans = plan_model(options) if options.run is None else plan_runs(options)
    transformers.logging.disable_progress_bar()
    memos: list[Memo] = []
    with explaining_failures(), Workers(count_workers(options)) as workers:
        for plan in plans:
            memos.append(Memo(plan.folder, list(memos), workers))
            evaluator.evaluate(plan, memos[-1])


def plan_runs(options: DictConfig) -> tuple[Evaluator, list[Plan]]:
    unread = [f"model.{key}" for key in model_options(options) if key in ONLY_FOR_A_MODEL]
    if unread := unread + ["output"] * (options.get("output") is not None):
        raise UserError(
            f"a run has its own {unread[0]}: leave that out, or name its checkpoint with model.name_or_path=<folder>"
        )
    runs = find_runs(options.run)
    if not any(run.checkpoints for run in runs):
        raise UserError(f"{options.run} has no checkpoint")
    evaluator, plans, known = Evaluator(options), [], dict[str, list[Prompt]]()
    for run in runs:
        if run.checkpoints:
            check_whole(run.checkpoints[max(run.checkpoints)])  # it has the tokenizer
            plans.append(evaluator.plan(run, held_out_prompts(run, options, known)))
        else:
            print(f"{run.folder} has no checkpoint yet, and is left out.")
    return evaluator, plans


def plan_model(options: DictConfig) -> tuple[Evaluator, list[Plan]]:
    if options.datasets is None or options.output is None:
        raise UserError("a model that is no run needs datasets=[...] for its prompts, and output=<folder> for results")
    if options.include_start:
        raise UserError("a model that is no run has no start weights: leave include_start out")
    name, output = str(options.model.name_or_path), Path(str(options.output)).expanduser()
    policy, evaluator = open_model(name, options, model_options(options)), Evaluator(options)
    plan = evaluator.plan_model(policy, output, prompts_in_datasets(policy.config, None, options))
    claim_output(output, name, policy)
    return evaluator, [plan]
