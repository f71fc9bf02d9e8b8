"""Keep keys, tokens and passwords out of what a run folder records."""

import os
import re
from collections.abc import Mapping
from typing import Any

MARK = "<secret>"
SHORTEST = 8
VARIABLE = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS)$", re.IGNORECASE)
SPECIAL_TOKEN = re.compile(r"<\S*>|\[\S*\]")  # as in EOS_TOKEN
# Here a bare "token" or "key" is usually a word of the vocabulary or of a dict.
NAME = r"(?i:api[_-]?key|(?:access|secret|private)_key|secret|passw(?:or)?d|(?:hf|hub|auth|access|api|wandb)_token)"
PATTERNS = [  # each replaces what follows its first group
    re.compile(rf"({NAME}['\"]?[ \t]{{0,8}}[=:][ \t]{{0,8}}['\"])[^'\"\s]{{{SHORTEST},}}(?=['\"])"),
    re.compile(rf"({NAME}(?:=|: ))[\w+/=!#%&*@-]{{{SHORTEST},200}}$", re.MULTILINE),  # in YAML, or an argument
    re.compile(r"(://)[^/@\s:]{0,200}:[^/@\s]{1,200}(?=@)"),
    re.compile(r"(?<![\w-])()(?:hf_[A-Za-z0-9]{30,}|(?:sk-|gh[pousr]_|github_pat_|wandb_v1_)[\w-]{20,}|AKIA\w{16})"),
]
_in_config: set[str] = set()


def learn_secrets(tree: Any, key: str = "") -> None:
    """Those of a config, so that they are also recognised where they are printed without their names."""
    if isinstance(tree, Mapping):
        for name, branch in tree.items():
            learn_secrets(branch, str(name))
    elif re.search(f"{NAME}$", key):
        _in_config.add(str(tree))


def redacted(text: str) -> str:
    """Without the environment's and the config's secrets, and without whatever is named or formed like one."""
    for secret in {value.strip() for name, value in os.environ.items() if VARIABLE.search(name)} | _in_config:
        if len(secret) >= SHORTEST and not SPECIAL_TOKEN.fullmatch(secret):
            text = text.replace(secret, MARK)
    for pattern in PATTERNS:
        text = pattern.sub(rf"\1{MARK}", text)
    return text


def redacted_tree(tree: Any, key: str = "") -> Any:
    """The same for a config, as dicts and lists."""
    if isinstance(tree, dict):
        return {name: redacted_tree(branch, str(name)) for name, branch in tree.items()}
    if isinstance(tree, list):
        return [redacted_tree(branch, key) for branch in tree]
    if re.search(f"{NAME}$", key) and not isinstance(tree, bool | None):
        return MARK
    return redacted(tree) if isinstance(tree, str) and not os.path.exists(tree) else tree
