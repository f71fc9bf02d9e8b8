"""Make model-labelled preference data: sample responses from a checkpoint, and rank them with a reward model.

    python make_pairs.py run=runs/sft reward_model=<name> output=data/round1
    python train.py loss=dpo model.archive=runs/sft/LATEST datasets=[data/round1]

config/pairs.yaml and docs/evaluation.md have the options.
"""

from leandpo.cli import answer_help

if __name__ == "__main__":  # before the imports, which take seconds
    answer_help(__doc__, "pairs")

import hydra
from omegaconf import DictConfig

from leandpo.evaluation.pairs_command import (
    write_pairs,
)
from utils import run_script


@run_script
@hydra.main(version_base=None, config_path="config", config_name="pairs")
@run_script
def main(options: DictConfig) -> None:
    write_pairs(options)


if __name__ == "__main__":
    main()
