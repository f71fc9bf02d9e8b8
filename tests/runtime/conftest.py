import helpers
import pytest
from resuming import LONG


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, tiny, pairs):
    folder = tmp_path_factory.mktemp("unbroken")
    return helpers.run(helpers.small_run(tiny(), pairs, folder / "cache", folder / "run", *LONG))
