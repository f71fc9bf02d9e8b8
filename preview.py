"""Show the data as the model will see it, without loading weights.

    python preview.py model.name_or_path=openai-community/gpt2 datasets=[demo] loss=dpo

It takes train.py's arguments and fills the same cache, so the training run that follows does not tokenise again.
"""

from leandpo.cli import answer_help

if __name__ == "__main__":  # before the imports, which take seconds
    answer_help(__doc__, "config")

import hydra
from omegaconf import DictConfig

from leandpo.batching import is_online
from leandpo.data.preview import show
from leandpo.errors import whole_number
from leandpo.loss_api import Needs
from leandpo.loss_config import build_loss
from leandpo.model.weights import tokenizer_for
from leandpo.runtime.folders import get_local_dir
from preference_datasets import prepare_data
from utils import run_script


@run_script
@hydra.main(version_base=None, config_path="config", config_name="config")
@run_script
def main(config: DictConfig) -> None:
    n_shown = whole_number("n_preview_examples", config.n_preview_examples, 0)
    needs, tokenizer = Needs.of(build_loss(config.loss)), tokenizer_for(config.model)
    if is_online(config):
        from leandpo.online.prompts import prepare_prompts, show_prompts

        return show_prompts(
            prepare_prompts(config, tokenizer, needs, get_local_dir(config.local_dirs)), tokenizer, n_shown
        )
    data = prepare_data(config, tokenizer, needs.data, needs.columns, get_local_dir(config.local_dirs), needs)
    show(data.train, tokenizer, needs.data, n_shown)


if __name__ == "__main__":
    main()
