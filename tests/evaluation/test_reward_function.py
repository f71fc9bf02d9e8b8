"""What a reward function is given of a file of prompts, and what it may give back."""

import json
import sys

import numpy as np
import pytest
from data_helpers import write_jsonl
from helpers import compose

from leandpo.data.prompts import HELD_OUT, Prompt, distinct_prompts, read_prompts, save_prompts
from leandpo.data.splits import find_splits
from leandpo.errors import UserError
from leandpo.evaluation.memo import Memo
from leandpo.evaluation.reward_function import reward_from


def user(text):
    return {"role": "user", "content": text}


def prompts_in(path, **source):
    splits = find_splits("mine", {"mine": {"path": str(path), "holdout": 0, **source}}, None, False)
    return list(distinct_prompts([splits], held_out=False).values())


TALK = [user("Hi"), {"role": "assistant", "content": "Hello"}, user("1+1?")]
FILES = [  # a row, then its prompt and its chosen response
    ({"prompt": "1+1?"}, "1+1?", None),
    ({"prompt": "1+1?", "answer": 2}, "1+1?", "2"),
    ({"prompt": "1+1?", "answer": 2.5}, "1+1?", None),
    ({"prompt": "1+1?", "answer": True, "score": 1, "rating": 2}, "1+1?", None),
    ({"prompt": "1+1?", "answer": [2, 3]}, "1+1?", None),
    ({"prompt": "1+1?", "completion": {"value": 2}}, "1+1?", None),
    ({"prompt": "1+1?", "label": "two"}, "1+1?", None),
    ({"prompt": "1+1?", "solution": "2", "score": None}, "1+1?", None),
    ({"prompt": "1+1?", "responses": ["2", "3"]}, "1+1?", None),
    ({"question": "1+1?", "answer": "2"}, [user("1+1?")], "2"),
    ({"question": "1+1?", "answers": ["2", "two"]}, [user("1+1?")], None),
    ({"prompt": TALK, "solution": 2}, TALK, None),
    ({"messages": TALK[:1], "solution": 2}, TALK[:1], None),
    ({"messages": TALK, "label": "B"}, TALK, None),
    ({"messages": TALK, "answer": 2}, TALK, "2"),
    ({"messages": TALK[:2], "label": "greeting"}, TALK[:1], "Hello"),
]


@pytest.mark.parametrize(("row", "text", "chosen"), FILES)
def test_a_prompt_keeps_its_row_whatever_else_is_in_it(tmp_path, row, text, chosen):
    (prompt,) = prompts_in(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert (prompt.text, prompt.chosen, prompt.row) == (text, chosen, row)


def test_rows_have_plain_and_mapped_names_and_stay_with_their_prompts(tmp_path, capsys):
    path = tmp_path / "rows.csv"
    path.write_text("Problem,Final Answer\nz?,1\na?,2\nProblem,Final Answer\nz?,3\nm?,4\n")
    prompts = prompts_in(path, columns={"prompt": "Problem"})
    expected = [("z?", "3"), ("a?", "2"), ("m?", "4")]
    assert [prompt.row for prompt in prompts] == [{"problem": q, "prompt": q, "final_answer": a} for q, a in expected]
    printed = capsys.readouterr().out
    assert "1 with the prompt of an earlier row, which is asked once: row 5" in printed
    assert "columns: prompt (only for a reward function: final_answer)" in printed

    for shard in "ab":  # rows of the same number, in files of the same name; a decimal only after the first 100
        rows = [{"prompt": f"{shard} {n}", "answer": n if n < 120 else n + 0.5} for n in range(130)]
        write_jsonl(tmp_path / "shards" / shard / "train.jsonl", rows)
    splits = find_splits(str(tmp_path / "shards"), {}, None, True)
    prompts = read_prompts([splits], held_out=False) + read_prompts([splits], held_out=True)
    assert len(prompts) == 260 and "Only the prompts of" in capsys.readouterr().out
    assert all(p.row["prompt"] == p.text and int(p.row["answer"]) == int(p.text[2:]) for p in prompts)

    save_prompts(tmp_path, prompts[:1], np.array([]))
    assert list(json.loads((tmp_path / HELD_OUT).read_text())) == (
        ["id", "text", "chosen", "tools", "keep_start", "template_arguments"]
    )
    with pytest.raises(UserError, match="rejected holds 1.5"):  # broken pairs are no file of prompts
        prompts_in(write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": 1.5}]))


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
        assert reward.rewards([plain, plain, chat], ["a", "bcd", ""], Memo(None)) == [1.0, 3.0, 0.0]
    calls = [("Q: ", ["a", "bcd"], {"prompt": "Q: ", "tests": [1]}), ([user("Hi")], [""], {})]
    assert sys.modules["own_rule"].calls == calls * 2


def test_scores_are_numbers_in_any_sequence_and_all_else_is_one_line(rule):
    def scores(value):
        return rule(returning(value)).rewards([Prompt(0, "Why\nso?", None)] * 2, ["a", "b"], Memo(None))

    for value in [
        "[True, 0]",
        "(1.0, False)",
        "np.array([1, 0]) > 0",
        "torch.tensor([1.0, 0], dtype=torch.bfloat16)",
        "[torch.tensor(1), np.bool_(False)]",
    ]:
        assert [(type(each), each) for each in scores(value)] == [(float, 1.0), (float, 0.0)]
    for value, cause in {
        "[1, np.nan]": "the score nan",
        "torch.tensor([1, -torch.inf])": "the score -inf",
        "[1, 10**400]": "the score 1000",
        "[1, -1e39]": "the score -1e+39",
        "[1, 1e20]": "the score 1e+20",  # its square, in the gradient's norm, overflows
        "[1, None]": "the score None",
        "['1', '0']": "the score '1'",
        "np.ones((2, 2))": "the score [1.0, 1.0]",
        "[1]": "1 scores for 2 responses",
        "None": "returned None, not a list",
        "'10'": "returned '10', not a list",
        "torch.tensor(1.0)": "not a list",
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
        ((good, "no_such_rule.f"), "no module no_such_rule in the working directory"),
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
