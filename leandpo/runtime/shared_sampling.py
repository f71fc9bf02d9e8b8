# type: ignore
from leandpo import sampling


def sample_together(trainer, scorer, prompts, draws, temperature=1.0):
    job, max_tokens = trainer.job, trainer.config.get("sampling_tokens")
    return sampling.sample_together(
        scorer,
        trainer.world,
        job.tokenizer,
        prompts,
        draws,
        temperature,
        job.max_length,
        max_tokens,
        trainer.kept_whole,
    )
