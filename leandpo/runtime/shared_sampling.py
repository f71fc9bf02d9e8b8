"""Sampling during a run: each data-parallel worker draws for some of the prompts, and all get all the samples."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from tqdm import tqdm

from leandpo.batching import split_evenly
from leandpo.logprobs import Scorer
from leandpo.parallel import gather, largest
from leandpo.progress import progress_of
from leandpo.sampling import SAMPLING_TOKENS, Continuation, Pace

if TYPE_CHECKING:
    from leandpo.runtime.base import TrainerBase


class WorkerPace(Pace):
    def __init__(self, bar: tqdm, is_sharded: bool) -> None:
        self.bar, self.is_sharded = bar, is_sharded

    def anyone_needs_a_pass(self, this_worker_does: bool) -> bool:
        """FSDP gathers weights from all workers, so one that has finished has to go on making passes."""
        return largest(this_worker_does)[0] > 0 if self.is_sharded else this_worker_does

    def advance(self, n_draws: int) -> None:
        self.bar.update(n_draws)


def sample_together(
    trainer: "TrainerBase", scorer: Scorer, prompts: Sequence[list[int]], draws: Tensor, temperature: float = 1.0
) -> list[list[Continuation]]:
    """Each prompt's samples, from `draws` of [prompts, samples, most new tokens]. All workers have to call it alike."""
    world, max_tokens = trainer.world, trainer.config.get("sampling_tokens") or SAMPLING_TOKENS
    job, (_, n_samples, n_new) = trainer.job, draws.shape
    lengths = [len(prompt) + n_samples * n_new for prompt in prompts]
    own = split_evenly(lengths, world.dp_size * world.cp_size, 1, None)[world.mesh.get_local_rank("dp")]
    repeated, own_draws = [prompts[index] for index in own for _ in range(n_samples)], draws[own].flatten(0, 1)
    longest = min(max(map(len, prompts)) + n_new, job.max_length)
    cached_tokens = min(len(prompts) * n_samples * longest, max(max_tokens, longest))

    bar = progress_of("Sampling", "token", brief=True, total=own_draws.numel(), disable=not world.is_main)
    with bar, trainer.kept_whole(scorer, cached_tokens):
        pace = WorkerPace(bar, isinstance(scorer, FSDPModule))
        drawn = scorer.draw_samples(job.tokenizer, repeated, own_draws, temperature, max_tokens, pace, job.max_length)
    shares = gather({index: drawn[n * n_samples : (n + 1) * n_samples] for n, index in enumerate(own)})
    by_prompt = {index: samples for share in shares for index, samples in share.items()}
    return [by_prompt[index] for index in range(len(prompts))]
