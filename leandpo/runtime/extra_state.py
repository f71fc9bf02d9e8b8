"""Whatever state a fork's trainer adds, in a checkpoint: tensors, numbers and text, in lists and dicts.

Sharded tensors are gathered, so it resumes under any sharding. If the workers' states differ, each saves its own.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map

from leandpo.errors import UserError
from leandpo.parallel import World, gather, on_first_host, sharded_like, unsharded

FILE, OWN_FILE = "resume/extra_state.pt", "resume/__{}_extra_state.pt"  # the first worker's, and another's
ADVICE = "keep the state in tensors, lists and dicts, or allow those with torch.serialization.add_safe_globals"


def why_not_storable(state: Any) -> str | None:
    try:
        pickle.dumps(tree_map(lambda leaf: None if isinstance(leaf, Tensor) else leaf, state))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        return f"what get_extra_state returns cannot be saved ({error}): keep it in tensors, lists and dicts"
    return None


def save(folder: Path, state: Any, world: World) -> None:
    def on_the_host(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().to(world.device)
            return on_first_host(leaf) if is_shared else unsharded(leaf).cpu()
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    if state is NotImplemented:
        return
    if problem := next(filter(None, gather(why_not_storable(state))), None):  # the weights are still worth saving
        return world.say(f"WARNING: {problem}. This checkpoint cannot be resumed.")
    is_shared = len(set(gather(_summary(state)))) == 1
    state = tree_map(on_the_host, state)
    if world.is_main or not is_shared:
        file = folder / (FILE if world.is_main else OWN_FILE.format(dist.get_rank()))
        with open(file, "wb") as opened:  # so that a full disk is an OSError
            torch.save(state, opened)
        if classes := torch.serialization.get_unsafe_globals_in_checkpoint(file):
            world.say(f"WARNING: a resumed run will refuse the {', '.join(classes)} in get_extra_state: {ADVICE}.")


def _summary(state: Any) -> str:
    leaves = [leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor | int | float | str)]
    whole = [leaf for leaf in leaves if not isinstance(leaf, DTensor)]
    return repr([leaf.detach().sum().item() if isinstance(leaf, Tensor) else leaf for leaf in whole])


def load(folder: Path, fresh: Any, restore: Callable[[Any], None]) -> None:
    """`fresh` is the state of a trainer that has just been made, whose tensors show where the saved ones belong."""
    advice = "resume with the code that began the run"
    if fresh is NotImplemented:
        if (folder / FILE).exists():
            raise UserError(f"{folder} has extra state, but this trainer has none: {advice}")
        return
    if not (folder / FILE).exists():
        raise UserError(f"{folder} has no extra state, but this trainer does: {advice}")
    if (n_saved := 1 + len(list(folder.glob(OWN_FILE.format("*"))))) not in (1, dist.get_world_size()):
        raise UserError(f"each of the {n_saved} workers of {folder} had its own extra state: resume on as many")
    file = folder / (OWN_FILE.format(dist.get_rank()) if n_saved > 1 and dist.get_rank() else FILE)
    try:
        saved = torch.load(file, weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise UserError(f"{file} holds objects whose loading could run code: {ADVICE}") from None
    except (OSError, RuntimeError) as error:
        raise UserError(f"cannot resume from {file}: {str(error).splitlines()[0]}") from None
    restore(_placed_like(saved, fresh))


def _placed_like(saved: Any, fresh: Any) -> Any:
    """Where `fresh` has no counterpart, as in a list that has grown, a tensor stays on the CPU."""
    if isinstance(saved, Tensor) and isinstance(fresh, Tensor):
        return sharded_like(saved, fresh).to(fresh.device, copy=True)
    if isinstance(saved, dict) and isinstance(fresh, dict):
        for key in [key for key in saved if key in fresh]:  # in one order on every worker
            saved[key] = _placed_like(saved[key], fresh[key])
    elif type(saved) in (list, tuple) and type(fresh) is type(saved) and len(saved) == len(fresh):
        return type(saved)(map(_placed_like, saved, fresh))
    return saved
