"""Sample from a run's checkpoints on held-out prompts, and measure KL, length, reward and win rate.

    python eval.py run=runs/dpo n_prompts=256 max_new_tokens=64 temperatures=[1.0] reward_model=<name>
    python eval.py run=runs/sweep include_start=true last_only=true temperatures=[0,0.5,1] reward_model=<name>
    python eval.py model.name_or_path=<hub name or folder> datasets=[prompts.jsonl] output=results/other

It uses every GPU. The results go to eval.jsonl in each run's folder, or in the output, and the answers also to
alpaca_eval/ there. config/eval.yaml and docs/evaluation.md have the options.
"""

import sys

from leandpo.cli import answer_help

if __name__ == "__main__":  # before the imports, which take seconds
    answer_help(__doc__, "eval")

import hydra
from omegaconf import DictConfig

from leandpo.evaluation.command import evaluate
from utils import run_script


@run_script
@hydra.main(version_base=None, config_path="config", config_name="eval")
@run_script
def main(options: DictConfig) -> None:
    evaluate(options)


if __name__ == "__main__":
    if {"-m", "--multirun"} & set(sys.argv):  # Hydra would also save the judge's address
        sys.exit("error: eval.py needs no -m: run= takes a sweep's folder, and temperatures= a list")
    main()
