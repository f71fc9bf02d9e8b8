"""What the server that forks the tests' workers and scripts does once, so that each of them need not."""

import gc
import importlib
from contextlib import suppress

import helpers
from transformers import AutoConfig, AutoModelForCausalLM, conversion_mapping

import trainers
from leandpo import losses, provenance
from leandpo.runtime import settings

for module in ["pandas", "peft", "bitsandbytes", "leandpo.online", "leandpo.model.tensor_parallel"]:
    with suppress(ModuleNotFoundError):  # a node without network may lack the optional ones
        importlib.import_module(module)
for architecture in helpers.ARCHITECTURES:
    with suppress(ValueError):  # or have an older transformers
        AutoModelForCausalLM._model_mapping[type(AutoConfig.for_model(architecture))]
conversion_mapping.get_checkpoint_conversion_mapping("llama")  # it compiles a thousand patterns
provenance.Code(losses.DPO, trainers.BasicTrainer, samples=True)  # it parses the source
provenance.installed_packages()
settings.declared_keys()
gc.freeze()  # or each child's first collection would copy all of its memory
