"""The judge, against an endpoint on this machine."""

import pytest
from evaluating import evaluate
from helpers import Run, compose
from judge_server import judge_server

from leandpo.data.prompts import Prompt
from leandpo.errors import UserError
from leandpo.evaluation.judge import Judge, points_for_a
from leandpo.evaluation.work import Memo

KEY, TIE = "sk-test-0123456789abcdef", "Verdict: tie"


@pytest.fixture(autouse=True)
def key(monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    yield
    assert KEY not in "".join(capsys.readouterr())


def options_for(address):
    return ["judge.model=local", f"judge.base_url={address}", "judge.max_retries=0", "judge.n_parallel=2"]


def ask(address, memo):
    """Of 20 prompts, the later ones longer. Returns how many have no reply."""
    judge, prompts = Judge(compose(options_for(address), "eval").judge), [Prompt(n, "a" * n, None) for n in range(20)]
    return sum(None in both for both in judge.replies(prompts, ["x"] * 20, ["y"] * 20, memo))


def test_only_a_last_line_is_a_verdict():
    replies = ["Verdict: A", "A is rude.\n**Verdict:** b.\n", "So my verdict: Tie", "[[B]]"]
    assert list(map(points_for_a, replies)) == [1, 0, 0.5, 0]
    assert set(map(points_for_a, ["Verdict: A\nor so it says", "Verdict: A or B", "It is a", ""])) == {None}


def test_it_is_asked_in_both_orders_and_again_for_no_verdict_and_its_key_is_kept_nowhere(trained, pairs):
    chosen = {row["prompt"]: row["chosen"].strip() for row in Run(pairs).read("test.jsonl")}

    def reply(texts):
        theirs, ours = "AB" if texts["response_a"] == chosen[texts["prompt"]] else "BA"
        replies = [f"Verdict: {ours}", f"Verdict: {ours}", "Verdict: A", f"Verdict: {theirs}", f"{KEY}?"]
        return replies[int(texts["prompt"][4])] if ours == "A" or texts["prompt"][4] != "4" else "Verdict: B"

    with judge_server(reply) as (address, requests):
        (row,), again = (evaluate(trained, "last_only=true", *options_for(address)) for _ in range(2))
    assert [row[name] for name in ("wins", "ties", "losses", "unusable", "win_rate")] == [2, 1, 1, 1, None]
    orders = {(each["texts"]["response_a"], each["texts"]["response_b"]) for each in requests}
    assert again == [row] and len(requests) == 10 + 1 and orders == {(b, a) for a, b in orders}
    assert {(each["key"], each["model"], each["temperature"]) for each in requests} == {(f"Bearer {KEY}", "local", 0)}
    assert not any(KEY.encode() in path.read_bytes() for path in trained.rglob("*") if path.is_file())


@pytest.mark.parametrize("failure, message", [((401, KEY), "status 401"), ((200, {}), "not answer with a chat")])
def test_a_failure_stops_it_and_loses_no_verdict_of_its_batch(failure, message):
    memo = Memo()
    with judge_server(lambda texts: failure if texts["response_a"] == "x" else TIE) as (address, _):
        with pytest.raises(UserError, match=message) as caught:
            ask(address, memo)
        assert list(memo.values.values()) == [TIE] and KEY not in str(caught.value)


@pytest.mark.parametrize("refusal", [(400, KEY), (403, {}), (200, {"error": {"message": "flagged"}})], ids=str)
def test_refusals_of_long_prompts_are_left_out_and_a_refusal_of_all_stops_at_once(refusal):
    limit = 0
    with judge_server(lambda texts: refusal if len(texts["prompt"]) >= limit else TIE) as (address, requests):
        with pytest.raises(UserError, match="refused every request"):
            ask(address, Memo())
        limit = len(requests)
        assert limit == 5 and ask(address, Memo()) == 15
