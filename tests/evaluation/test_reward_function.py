"""What a reward function is given, and what it may give back."""

import sys

import pytest
from helpers import compose

from leandpo.data.prompts import Prompt
from leandpo.errors import UserError
from leandpo.evaluation.rewards import reward_from


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def rule(tmp_path, monkeypatch):
    """Makes a reward of the function `f` in a module in the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def make(source, name="own_rule.f", *options):
        sys.modules.pop("own_rule", None)
        (tmp_path / "own_rule.py").write_text(source)
        return reward_from(compose([f"reward_function={name}", *options], "eval"))

    yield make
    sys.modules.pop("own_rule", None)


def returning(value):
    return f"import numpy as np, torch\ndef f(prompt, responses, row):\n    return {value}\n"


def test_a_function_gets_copies_of_each_prompts_samples_in_one_call(rule):
    reward = rule(
        "import copy\ncalls = []\ndef f(prompt, responses, row):\n"
        "    calls.append(copy.deepcopy((prompt, responses, row)))\n"
        "    scores = [len(each) for each in responses]\n"
        "    for each in (responses, row.get('tests', []), row, *([prompt[0]] if type(prompt) is list else [])):\n"
        "        each.clear()\n"
        "    return scores\n"
    )
    plain, chat = Prompt(1, "Q:", None, row={"prompt": "Q: ", "tests": [1]}), Prompt(2, [user("Hi")], None)
    for _ in range(2):
        assert reward.rewards([plain, plain, chat], ["a", "bcd", ""]) == [1.0, 3.0, 0.0]
    calls = [("Q: ", ["a", "bcd"], {"prompt": "Q: ", "tests": [1]}), ([user("Hi")], [""], {})]
    assert sys.modules["own_rule"].calls == calls * 2


def test_scores_are_numbers_in_any_sequence_and_all_else_is_one_line(rule):
    def scores(value):
        return rule(returning(value)).rewards([Prompt(0, "Why\nso?", None)] * 2, ["a", "b"])

    tensors = ["torch.tensor([1.0, 0], dtype=torch.bfloat16)", "[torch.tensor(1), np.bool_(False)]"]
    for value in ["[True, 0]", "(1.0, False)", "np.array([1, 0]) > 0", *tensors]:
        assert [(type(each), each) for each in scores(value)] == [(float, 1.0), (float, 0.0)]
    for value, cause in {
        "[1, np.nan]": "the score nan",
        "[1, -1e39]": "the score -1e+39",
        "[1, 1e20]": "the score 1e+20",  # its square, in the gradient's norm, overflows
        "[1, None]": "the score None",
        "['1', '0']": "the score '1'",
        "np.ones((2, 2))": "the score [1.0, 1.0]",
        "[1]": "[1], not a list of 2",
        "None": "returned None, not a list",
        "'10'": "returned '10', not a list",
        "row['answer']": "raised KeyError: 'answer' (",
        "np.stack([])": "own_rule.py, line 3)",
        "exec('raise ValueError(chr(10).join(responses))')": "ValueError: a b",
        "__import__('sys').exit(3)": "SystemExit: 3",
    }.items():
        with pytest.raises(UserError) as caught:
            scores(value)
        (line,) = str(caught.value).splitlines()
        assert cause in line and "own_rule.f" in line and "'Why\\nso?'" in line


def test_a_bad_function_is_refused_at_once(rule):
    good = returning("[]")
    for arguments, message in [
        ((good + "\ndef correct(): ...", "own_rule.corect"), "has no function corect. Did you mean correct"),
        ((good, "own_rule.np"), "has no function np"),
        ((good, "own_rule.py"), "is not module.function"),
        ((good, "./own_rule.f"), "is not module.function"),
        ((good, "f"), "is not module.function"),
        ((good, "no_such_rule.f"), "working directory .* No module named 'no_such_rule'"),
        (("import no_such_library",), r"No module named 'no_such_library' \(.*own_rule.py, line 1"),
        (("\ndef f(:",), r"SyntaxError.*own_rule.py, line 2\)$"),
        (("def f(prompt, responses): ...",), "three arguments"),
        ((good, "own_rule.f", "reward_model=any"), "both set"),
    ]:
        with pytest.raises(UserError, match=message):
            rule(*arguments)
    assert reward_from(compose([], "eval")) is None


def test_a_function_is_known_by_the_code_that_it_reaches(rule):
    source = "SCALE = 2\ndef size(text): return SCALE * len(text)\n" + returning("list(map(size, responses))")
    identity = rule(source).identity
    assert rule(f"# A comment\n{source}def other(): ...").identity == identity
    assert rule(source.replace("= 2", "= 30")).identity != identity
