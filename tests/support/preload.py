"""What the server that forks the tests' workers imports beforehand."""

import gc
import importlib
from contextlib import suppress

for module in ["helpers", "trainers", "pandas", "peft", "bitsandbytes", "transformers.models.llama.modeling_llama"]:
    with suppress(ModuleNotFoundError):  # a node without network may lack the optional ones
        importlib.import_module(module)
gc.freeze()  # or each child's first collection would copy all of its memory
