"""Settings for every test, and the fixtures made of tests/support/."""

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import functools  # noqa: E402
import gc  # noqa: E402
import itertools  # noqa: E402
import multiprocessing  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402

pytest_plugins = ["evaluating", "stored_runs"]  # for their fixtures


def pytest_addoption(parser):
    parser.addoption("--on-cpu", action="store_true", help="without a GPU, run the GPU tests' own code on the CPU")


def pytest_configure(config):
    """Only the tests marked gpu are meant for one. The others start more workers than a machine has GPUs."""
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def spare_the_collector():
    """A trainer collects garbage before it loads a model, and would walk all the libraries' objects each time."""
    gc.collect()
    gc.freeze()


# Workers are real processes, forked from a server that has done the seconds of importing once.
FOLDERS = [Path(__file__).with_name("support"), *Path(__file__).parents[:2]]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, FOLDERS), os.getenv("PYTHONPATH")]))
multiprocessing.set_forkserver_preload(["preload"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama", seed=0, **config) is the folder of a random two-layer model with its tokenizer."""
    import helpers

    @functools.cache
    def folder(architecture="llama", seed=0, **settings):
        return helpers.save_tiny_model(tmp_path_factory.mktemp(architecture), architecture, seed, **settings)

    return folder


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    """A dataset folder: 15 training and 5 test pairs of unequal lengths."""
    import helpers

    return helpers.write_pairs(tmp_path_factory.mktemp("pairs"), 15, 5)


@pytest.fixture
def arguments(tmp_path, tiny, pairs):
    """arguments(*overrides) is a command line for a small SGD run of tiny("llama") on `pairs`, in a new folder."""
    import helpers

    numbers = itertools.count()

    def make(*overrides):
        return helpers.small_run(tiny(), pairs, tmp_path / "cache", tmp_path / f"run{next(numbers)}", *overrides)

    return make


@pytest.fixture
def run(arguments):
    """run(*overrides) trains as train.py does, in real processes if n_workers > 1, and returns a helpers.Run."""
    import helpers

    return lambda *overrides: helpers.run(arguments(*overrides))


@pytest.fixture
def no_weights(monkeypatch):
    """After no_weights(), loading any raises WeightsLoaded. It patches transformers, below all our loaders."""
    import helpers
    from transformers import PreTrainedModel

    def refuse(*args, **keywords):
        raise helpers.WeightsLoaded

    return lambda: monkeypatch.setattr(PreTrainedModel, "from_pretrained", refuse)


@pytest.fixture
def check_against_plain_training(arguments, run):
    """check(overrides, layouts) trains once in each layout, and compares every update with plain_training.py."""
    import helpers
    import torch
    from plain_training import EXAMPLES, plain_training

    def check(overrides, layouts):
        overrides = [EXAMPLES, "n_eval_examples=0", *overrides]
        expected = plain_training(arguments(*overrides))
        start = helpers.plain_model(helpers.compose(arguments(*overrides)).model.name_or_path).state_dict()
        for layout in layouts:
            actual = run(*overrides, f"lr={expected.lr}", *layout)
            assert actual.series("loss/train") == pytest.approx(expected.losses, rel=1e-4), layout
            assert actual.series("grad_norm") == pytest.approx(expected.norms, rel=1e-4), layout
            ends = helpers.plain_model(actual.folder / "LATEST").state_dict(), expected.weights
            changes = [{key: end[key] - start[key] for key in start} for end in ends]
            assert helpers.relative_error(*changes) < 1e-4, layout
            if expected.of_loss:
                saved = torch.load(actual.folder / "LATEST/loss.pt")
                changed = {name: saved[name] - first for name, first in expected.first_of_loss.items()}
                assert helpers.relative_error(changed, expected.of_loss) < 1e-4, layout
        return actual

    return check
