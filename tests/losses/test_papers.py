"""examples/papers.py: each method's training run against its formula, written out again in loops over one pair.

A formula takes two `Sequence`s, which come from transformers' own forward pass. It uses nothing of the class.
"""

import json
import math
import random
from dataclasses import dataclass

import helpers
import pytest
import torch
from helpers import ROOT, WORDS, plain_logps, plain_model, relative_error, tiny_tokenizer, weights_in
from torch.nn.functional import gelu

from leandpo.batching import with_random_columns

EXAMPLES = f"hydra.searchpath=[file://{ROOT / 'examples'}]"  # what --config-dir does
N_PAIRS, BATCH_SIZE, LR, LOSS_LR = 10, 5, 0.05, 0.5
EOS = "<|endoftext|>"
TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@dataclass
class Sequence:
    """One response. Each tensor has a row for each of its tokens."""

    prompt: list[int]
    tokens: list[int]
    logps: torch.Tensor  # [T]
    ratios: torch.Tensor  # [T] log π − log π_ref
    kl: torch.Tensor  # [T] KL(π ‖ π_ref)
    states: torch.Tensor  # [T, d] those that predict the tokens, detached
    given: dict  # this side's columns in the file, and its "random" numbers

    def __len__(self):
        return len(self.tokens)


def scored(policy, reference, prompt, tokens, given):
    ids, predictors = torch.tensor([prompt + tokens]), slice(len(prompt) - 1, -1)
    output = policy(ids, output_hidden_states=True)
    own, other = (logits[0, predictors].double().log_softmax(-1) for logits in (output.logits, reference(ids).logits))
    picked, states = (range(len(tokens)), tokens), output.hidden_states[-1][0, predictors].detach().double()
    kl = torch.nn.functional.kl_div(other, own, log_target=True, reduction="none").sum(-1)
    return Sequence(prompt, tokens, own[picked], own[picked] - other[picked], kl, states, given)


def L(z):
    return torch.log1p(torch.exp(-z))


def encode(text):
    return tiny_tokenizer().encode(text)


def words(rng, most):
    return "".join(f" {word}" for word in rng.choices(WORDS, k=rng.randint(0, most)))


def text_pairs():
    """Either response may be the longer. Each has a weight for every token, EOS included."""
    rng, rows = random.Random(0), []
    for number in range(N_PAIRS):
        row = {"prompt": f"{number}{words(rng, 4)}"}
        for side, first in [("chosen", " yes"), ("rejected", " no")]:
            row[side] = first + words(rng, 9)
            row[f"{side}_weight"] = [rng.uniform(0.2, 2) for _ in encode(row[side] + EOS)]
        rows.append(row)
    return rows


def agent_pairs():
    """One to four actions on each side. A tool or the user answers every action but the last."""
    rng, rows = random.Random(0), []

    def trajectory(first, n_actions):
        turns = [{"role": "assistant", "content": first + words(rng, 3)}]
        for _ in range(n_actions - 1):
            turns.append({"role": rng.choice(["tool", "user"]), "content": "good" + words(rng, 3)})
            turns.append({"role": "assistant", "content": "the" + words(rng, 3)})
        return turns

    for number in range(N_PAIRS):
        task = [{"role": "user", "content": f"{number}{words(rng, 4)}"}]
        chosen, rejected = trajectory("yes", 1 + number % 4), trajectory("no", 1 + number % 3)
        rows.append({"prompt": task, "chosen": chosen, "rejected": rejected})
    return rows


@pytest.fixture
def check(arguments, tiny, tmp_path):
    """check(formula, rows, *overrides) compares two updates, each of three micro-batches, with plain SGD.

    `head` holds the start values of the loss's own parameters, which the formula reads. They are trained in place.
    """

    def compare(formula, rows, *overrides, head=None):
        data = tmp_path / "data.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [f"datasets=[{data}]", f"model.reference={tiny(seed=1)}", f"batch_size={BATCH_SIZE}", f"lr={LR}"]
        settings += ["gradient_accumulation_steps=3", "shuffle=false", "n_eval_examples=0", "max_length=256"]
        examples = []

        def work(job):
            examples.extend(job.data.train[index] for index in range(len(job.data.train)))
            helpers.recorded_work(job)

        actual = helpers.Run(helpers.run_with(arguments(EXAMPLES, *settings, *overrides), work))
        assert len(examples) == N_PAIRS

        head = head or {}
        start = weights_in(tiny()), {name: weight.detach().clone() for name, weight in head.items()}
        policy, reference = plain_model(tiny()), plain_model(tiny(seed=1)).requires_grad_(False)
        groups = [{"params": policy.parameters(), "lr": LR}, {"params": list(head.values()), "lr": LOSS_LR}]
        optimizer, losses = torch.optim.SGD(groups), []
        for update, first in enumerate(range(0, N_PAIRS, BATCH_SIZE)):
            batch = with_random_columns(examples[first : first + BATCH_SIZE], 0, update)
            mean = 0
            for example, row in zip(batch, rows[first:], strict=False):
                pair = []
                for index, side in enumerate(["chosen", "rejected"]):
                    given = {"text": row[side], "weight": row.get(f"{side}_weight")}
                    given["random"] = example.token_columns["random"][index]
                    pair.append(scored(policy, reference, example.prompt, example.responses[index], given))
                mean = mean + formula(*pair) / BATCH_SIZE
            mean.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(mean.item())

        assert actual.series("loss/train") == pytest.approx(losses, rel=1e-4)
        ends = [(actual.weights(), policy.state_dict())]
        if head:
            ends.append((torch.load(actual.folder / "LATEST" / "loss.pt", weights_only=True), head))
        for before, both in zip(start, ends, strict=False):  # apart, or the larger change would hide the smaller
            assert relative_error(*({name: end[name] - before[name] for name in before} for end in both)) < 1e-4

    return compare


def test_sampo(check):
    def formula(chosen, rejected):
        def sampled_sum(side):
            by_draw = sorted(range(len(side)), key=lambda t: side.given["random"][t])
            return sum(side.ratios[t] for t in by_draw[: min(len(chosen), len(rejected))])

        return L(0.1 * (sampled_sum(chosen) - sampled_sum(rejected)))

    check(formula, text_pairs(), "loss=sampo")


def test_tis_dpo(check):
    def formula(chosen, rejected):
        u = eta = 0
        for sign, side in [(1, chosen), (-1, rejected)]:
            for weight, ratio, kl in zip(side.given["weight"], side.ratios, side.kl, strict=True):
                u = u + sign * 0.1 * weight * ratio
                eta = eta + sign * 0.1 * weight * kl
        return L(u - 0.5 * eta)

    check(formula, text_pairs(), "loss=tis_dpo")


@pytest.mark.parametrize("gamma", [0.7, 1])
def test_dmpo(check, gamma):
    """The actions are found by tokenising the file's turns one by one, and not from the trainer's own marks."""

    def reward(side):
        tokens, actions = [], []
        for turn in side.given["text"]:
            tokens += encode(f"<{turn['role']}>") if tokens else []  # the first header ends the prompt
            start = len(tokens)
            tokens += encode(turn["content"] + EOS)
            if turn["role"] == "assistant":
                actions.append(side.ratios[start : len(tokens)].sum())
        assert tokens == side.tokens
        discounts = [gamma**k for k in range(len(actions))]  # the paper's weight is the share of these still to come
        return 0.1 * sum(sum(discounts[k:]) / sum(discounts) * action for k, action in enumerate(actions))

    overrides = ["loss=dmpo", f"loss.gamma={gamma}", "score_turns=all", f"model.chat_template='{TEMPLATE}'"]
    check(lambda chosen, rejected: L(reward(chosen) - reward(rejected)), agent_pairs(), *overrides)


def test_mrpo_with_three_references(check, tiny):
    references, was_clipped = [plain_model(tiny(seed=seed)).requires_grad_(False) for seed in (1, 2, 3)], set()

    def formula(*pair):
        logps = [[plain_logps(model, side.prompt, side.tokens).sum().item() for model in references] for side in pair]
        confidences = [abs(of_chosen - of_rejected) for of_chosen, of_rejected in zip(*logps, strict=True)]
        rewards = []
        for side, own in zip(pair, logps, strict=True):
            epsilon, reciprocal = 0.1 * abs(sum(own)) / (abs(sum(logps[0])) + abs(sum(logps[1]))), 0
            for confidence, logp in zip(confidences, own, strict=True):
                clipped = min(max(logp, (1 + epsilon) * own[0]), (1 - epsilon) * own[0])
                reciprocal += confidence / sum(confidences) / math.exp(clipped)
                was_clipped.add("up" if clipped > logp else "down" if clipped < logp else "no")
            rewards.append(0.1 * (side.logps.sum() - math.log(1 / reciprocal)))
        return L(rewards[0] - rewards[1])

    frozen = [f"+model.frozen.second={tiny(seed=2)}", f"+model.frozen.third={tiny(seed=3)}"]
    check(formula, text_pairs(), "loss=mrpo", "loss.references=[second,third]", *frozen)
    assert was_clipped == {"up", "down", "no"}


@pytest.mark.parametrize("entropy, marginal", [(1.0, 0.2), (0.1, 0.1)])  # the authors' plan is nearly flat
def test_otpo(check, entropy, marginal):
    def formula(chosen, rejected):
        costs = [[math.dist(one, other) for other in rejected.states.tolist()] for one in chosen.states.tolist()]
        largest = max(1, *(cost for row in costs for cost in row))
        kernel = [[math.exp(-cost / largest / entropy) for cost in row] for row in costs]
        rows, columns, power = range(len(chosen)), range(len(rejected)), marginal / (marginal + entropy)
        v = [1.0 for _ in columns]
        for _ in range(40):  # far past convergence, so that this checks n_iterations too
            u = [(1 / sum(kernel[i][j] * v[j] for j in columns)) ** power for i in rows]
            v = [(1 / sum(kernel[i][j] * u[i] for i in rows)) ** power for j in columns]
        plan = {(i, j): u[i] * kernel[i][j] * v[j] for i in rows for j in columns}
        moved = sum(mass * (chosen.ratios[i] - rejected.ratios[j]) for (i, j), mass in plan.items())
        return L(0.1 * moved * min(len(chosen), len(rejected)) / sum(plan.values()))

    check(formula, text_pairs(), "loss=otpo", "loss.beta=0.1", f"loss.entropy={entropy}", f"loss.marginal={marginal}")


def test_token_bpo_trains_its_head_too(check):
    torch.manual_seed(0)  # the run's seed, from which its head starts
    inner, outer, was_clipped = torch.nn.Linear(32, 16), torch.nn.Linear(16, 1, bias=False), set()

    def formula(chosen, rejected):
        gaps = []
        for of_chosen, of_rejected in zip(chosen.states.float(), rejected.states.float(), strict=False):
            gaps.append(outer(gelu(inner(of_rejected)))[0] - outer(gelu(inner(of_chosen)))[0])
        total = 0
        for t, gap in enumerate(gaps):
            centred = gap - sum(gaps) / len(gaps)
            was_clipped.add(bool(centred.abs() > 0.2))
            ratio = torch.exp(0.5 * (rejected.ratios[t] - chosen.ratios[t] + centred.clamp(-0.2, 0.2)))
            total = total + (ratio + ratio.log()) / 4
        return total / len(gaps)

    head = {"inner.weight": inner.weight, "inner.bias": inner.bias, "outer.weight": outer.weight}
    overrides = ["loss=token_bpo", "loss.beta=0.5", "loss.width=16", "loss.clip=0.2", f"loss_lr={LOSS_LR}"]
    check(formula, text_pairs(), *overrides, head=head)
    assert was_clipped == {True, False}
