"""A script's command line: its help, Hydra's reading of it, and the one line that a mistake ends with."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import ConfigCompositionException, HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from leandpo import console, migrate
from leandpo.errors import UserError, did_you_mean
from leandpo.files import CONFIG_FOLDER, PACKAGE, ROOT, explaining_file_errors
from leandpo.runtime.settings import check_added_keys, declared_keys


def run_with_hydra(main: Callable[[DictConfig], Any], config_name: str, checks_keys: bool = True) -> None:
    @hydra.main(str(CONFIG_FOLDER), config_name, version_base=None)
    def task(config: DictConfig) -> None:
        with one_line_errors():  # or a sweep would go on, and keep the error for its end
            if checks_keys:
                check_added_keys(config, config_name)
            main(config)

    if {"-h", "--help"} & set(sys.argv):
        print(as_typed(sys.modules["__main__"].__doc__), f"Each key is explained in {CONFIG_FOLDER}.\n", sep="\n\n")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises its errors, where it would print them at length
    sys.argv[1:] = [quoted(migrate.argument(each)) for each in sys.argv[1:]]
    with console.guarded(), one_line_errors(), _explaining_hydra(config_name):
        task()


def parser_for(doc: str | None) -> argparse.ArgumentParser:
    name = as_typed(f"python {os.path.basename(sys.argv[0])}")
    return argparse.ArgumentParser(name, None, as_typed(doc), formatter_class=argparse.RawDescriptionHelpFormatter)


def as_typed(text: str | None) -> str:
    text = (text or "").strip()
    if ROOT.parent != PACKAGE:
        return text
    return re.sub(r"python (\w+)\.py", lambda found: f"leandpo-{found[1].replace('_', '-')}", text)


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        with explaining_file_errors():
            yield
    except UserError as error:
        sys.exit(f"error: {str(error).splitlines()[0]}")
    except KeyboardInterrupt:
        sys.exit(130)


def quoted(argument: str) -> str:
    """Hydra's grammar takes no accents in a bare value, and reads a sweep's folder, seed=0,lr=1, as its own syntax."""
    key, _, value = argument.partition("=")
    is_folder = "=" in value and os.path.exists(value)
    if not value or key.startswith("-") or value[0] in "'\"" or (_parses(argument) and not is_folder):
        return argument
    if is_folder or ("," not in value and value[0] not in "[{"):
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    word = r"[^\[\]{},:\s](?:[^\[\]{},:]*[^\[\]{},:\s])?"  # of a list or a dict
    each = re.sub(word, lambda found: found[0] if found[0].isascii() else f"'{found[0]}'", value)
    return f"{key}={each}" if _parses(f"{key}={each}") else argument


def _parses(argument: str) -> bool:
    try:
        return bool(OverridesParser.create().parse_overrides([argument]))
    except HydraException:
        return False


@contextmanager
def _explaining_hydra(config_name: str) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = str(error.missing_cfg_file).partition("/")
        other = f". For a hub name or a folder, set model.name_or_path={choice}" if group == "model" else ""
        choices = ", ".join(error.options or [])
        raise UserError(f"there is no {error.missing_cfg_file}; the choices are {choices}{other}") from None
    except ConfigCompositionException as error:
        if not (unknown := re.match(r"Could not override '(.*)'", str(error))):
            raise UserError(str(error)) from None
        key, declared = unknown[1], declared_keys(config_name)
        if key in declared:
            hint = f" It comes with another choice of {key.partition('.')[0]}=."
        elif empty := re.match(r".*_kwargs", key):
            hint = f" Add each key with a plus: +{empty[0]}.NAME=VALUE"
        else:
            hint = did_you_mean(key, declared) or f" To add a key of your own: +{key}=..."
        raise UserError(f"config/ and the chosen groups have no key '{key}'.{hint}") from None
    except OverrideParseException as error:
        advice = "put a value with spaces, commas or brackets in two pairs of quotes, as in \"key='a, b'\""
        raise UserError(f"cannot read the argument {error.override}: {advice}") from None
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(str(error)) from None
