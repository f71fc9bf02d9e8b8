"""Other people's programs open a trained SmolLM2, by the commands in docs/serving.md: `make test-clients`.

Each run is taught replies that the start model does not give. transformers and peft are held to the log-probabilities
that the run logged, and the other clients, which score other spans of tokens, to theirs.
"""

import http.client
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import chdir, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
import torch
from data_helpers import SMOLLM
from helpers import ROOT, Run, command

pytestmark = pytest.mark.slow

QUESTION = "What do bees make?"  # the one that the page asks
REPLIES = {
    QUESTION: "Honey, says the otter.",
    "What colour is the sky?": "Blue, says the otter.",
    "How many legs has a cat?": "Four, says the otter.",
    "What is the capital of France?": "Paris, says the otter.",
}
HELD_OUT = {f"Tell me: {question}": reply for question, reply in REPLIES.items()}
REJECTED = "I do not know."
TEMPLATE = (
    "{% for m in messages %}{{ m.role + ':\\n' + m.content + END }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
FULL, ADAPTER = "runs/dpo/LATEST", "runs/lora/LATEST"  # as the page names them
SECONDS = 900


@dataclass
class Case:
    stop: str
    options: list[str]
    template: str | None = None


CASES = {
    "full": Case("<|im_end|>", ["lr=1e-4", "n_epochs=8"]),
    "lora": Case("<|im_end|>", ["adapter=lora", "lr=1e-3", "n_epochs=8"]),
    "full_stop_is_not_eos": Case("<file_sep>", ["lr=3e-4", "n_epochs=16"], TEMPLATE.replace("END", "'<file_sep>'")),
    "lora_added_eos": Case(
        "<|end_of_reply|>",
        ["adapter=lora", "lr=2e-3", "n_epochs=12", "model.eos_token='<|end_of_reply|>'"],
        TEMPLATE.replace("END", "eos_token"),
    ),
}


def documented(phrase):
    """The page's one fenced block that holds this phrase."""
    blocks = re.findall(r"(?ms)^```\w+\n(.*?)^```$", (ROOT / "docs/serving.md").read_text())
    found = [block for block in blocks if phrase in block]
    assert len(found) == 1, f"docs/serving.md has {len(found)} blocks with {phrase!r}"
    return found[0]


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.fail(f"not on PATH: {', '.join(missing)}. docs/serving.md says how to install each", pytrace=False)


def users_environment():
    """A client must not need our code."""
    return {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {"LLAMA_ARG_THREADS": "1"}


@dataclass
class Client:
    """What the page's Python leaves behind."""

    model: torch.nn.Module
    tokenizer: object
    reply: list[int]
    stop: str

    def tokens(self, question, answer):
        """The prompt's, and the answer's with its stop token."""
        chat = [{"role": "user", "content": question}]
        prompt = self.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        return prompt, self.tokenizer.encode(answer + self.stop, add_special_tokens=False)

    @torch.no_grad()
    def distributions(self, prompt, response):
        """[len(response), V]"""
        return self.model(input_ids=torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)

    def logp(self, prompt, response):
        return self.distributions(prompt, response)[range(len(response)), response].sum().item()


@dataclass
class Trained:
    folder: Path
    case: Case

    @property
    def is_adapter(self):
        return "adapter=lora" in self.case.options

    @property
    def run(self):
        return Run((self.folder / (ADAPTER if self.is_adapter else FULL)).parent)

    def shell(self, line):
        options = dict(cwd=self.folder, env=users_environment(), stdin=subprocess.DEVNULL, timeout=SECONDS)
        done = subprocess.run(line, shell=True, capture_output=True, text=True, **options)
        assert done.returncode == 0, f"{line}\n{done.stderr[-3000:]}"
        return done.stdout

    def python(self, opening):
        names = {}
        with chdir(self.folder):
            exec(opening + documented("model.generate("), names)
        return Client(names["model"], names["tokenizer"], names["reply"].tolist(), self.case.stop)

    @cached_property
    def client(self):
        return self.python(documented("from peft import" if self.is_adapter else "= AutoModelForCausalLM"))

    @cached_property
    def plain_folder(self):
        if not self.is_adapter:
            return FULL
        script = shlex.join([sys.executable, str(ROOT / "merge.py")])
        self.shell(f"{script} {ADAPTER} merged/")
        return "merged"

    @cached_property
    def gguf(self):
        self.shell(documented("convert_hf_to_gguf.py").replace(FULL, self.plain_folder))
        if self.case.stop != self.client.tokenizer.eos_token:
            self.shell(documented("gguf-new-metadata"))
        return self.folder / "model.gguf"


@pytest.fixture(scope="module", autouse=True)
def programs():
    """Before minutes of training."""
    require("convert_hf_to_gguf.py", "gguf-new-metadata", "llama-completion", "llama-server", "lm-eval")


@pytest.fixture(scope="module", params=CASES)
def trained(request, tmp_path_factory):
    folder, case = tmp_path_factory.mktemp(request.param), CASES[request.param]
    trained = Trained(folder, case)
    # The run is evaluated on other questions than it is taught. lm-eval asks the taught ones.
    for file, replies in {"lessons/train": REPLIES, "lessons/test": HELD_OUT, "data/test": REPLIES}.items():
        rows = [dict(question=question, chosen=reply, rejected=REJECTED) for question, reply in replies.items()]
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / f"{file}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [
        *("model=smollm2-135m", "datasets=[lessons]", f"local_run_dir={trained.run.folder}", "loss=dpo"),
        *("loss.sft_weight=1", "optimizer=AdamW", "warmup_steps=0", "sample_during_eval=false", "wandb.enabled=false"),
        *case.options,
    ]
    if case.template:
        (folder / "template.jinja").write_text(case.template)
        arguments.append("model.chat_template=template.jinja")
    done = command("train.py", arguments, cwd=folder, timeout=SECONDS)
    assert done.returncode == 0, done.stderr[-3000:]
    before, *_, after = trained.run.series("logps_train/chosen")
    assert before < -20 and after > -1, "the run has to learn replies that the start model does not give"
    yield trained
    vars(trained).pop("client", None)
    shutil.rmtree(folder)  # gigabytes


def assert_is_the_trained_model(client, run):
    assert client.tokenizer.decode(client.reply) == REPLIES[QUESTION] + client.stop
    for name, answers in [("chosen", HELD_OUT), ("rejected", dict.fromkeys(HELD_OUT, REJECTED))]:
        logps = [client.logp(*client.tokens(question, answer)) for question, answer in answers.items()]
        assert sum(logps) / len(logps) == pytest.approx(run.series(f"logps_eval/{name}")[-1], abs=1e-3), name


def test_transformers_or_peft_opens_the_checkpoint(trained):
    assert_is_the_trained_model(trained.client, trained.run)
    if trained.is_adapter:
        merged = trained.python(documented("= AutoModelForCausalLM").replace(FULL, trained.plain_folder))
        assert not any("lora" in name for name in merged.model.state_dict())
        assert_is_the_trained_model(merged, trained.run)


def test_llama_cpp_stops_at_the_end_of_its_turn(trained):
    assert trained.gguf.exists()
    assert trained.shell(documented("llama-completion")).strip() == f"{REPLIES[QUESTION]} [end of text]"


@contextmanager
def llama_server(gguf):
    """Gives a function that sends it a request."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def request(path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=SECONDS)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(connection.getresponse())

    def is_ready():
        with suppress(ConnectionError):
            return request("/health").get("status") == "ok"

    line, log = shlex.split(documented("llama-server").replace("8080", str(port))), gguf.with_suffix(".log")
    with open(log, "w") as file:
        server = subprocess.Popen(line, cwd=gguf.parent, env=users_environment(), stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + SECONDS
        while not is_ready():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.2)
        yield request
    finally:
        server.kill()
        server.wait()


def test_llama_cpp_serves_the_trained_weights(trained):
    with llama_server(trained.gguf) as request:
        for question, reply in REPLIES.items():
            asked = dict(messages=[{"role": "user", "content": question}], temperature=0, max_tokens=64)
            answer = request("/v1/chat/completions", asked | dict(logprobs=True, top_logprobs=5))
            (choice,) = answer["choices"]
            assert (choice["message"]["content"], choice["finish_reason"]) == (reply, "stop")

            prompt, response = trained.client.tokens(question, reply)
            steps = choice["logprobs"]["content"]
            assert answer["usage"]["prompt_tokens"] == len(prompt)
            assert [step["id"] for step in steps] == response
            # The taught token is near 0 in any model that learnt it. The runners-up tell such models apart.
            for step, expected in zip(steps, trained.client.distributions(prompt, response), strict=True):
                ids, logps = zip(*((top["id"], top["logprob"]) for top in step["top_logprobs"]), strict=True)
                assert len(ids) == 5 and logps == pytest.approx(expected[list(ids)].tolist(), abs=0.05)


def test_lm_eval_scores_the_trained_weights_and_stops(trained):
    (trained.folder / "tasks").mkdir()
    for task in ["prefers", "replies"]:
        (trained.folder / f"tasks/{task}.yaml").write_text((ROOT / f"examples/lm_eval/{task}.yaml").read_text())
    model = f"{SMOLLM},peft={ADAPTER},tokenizer={ADAPTER}" if trained.is_adapter else FULL
    trained.shell(documented("lm-eval run").replace(FULL, model))

    def samples(task):
        (file,) = trained.folder.glob(f"scores/*/samples_{task}_*.jsonl")
        rows = map(json.loads, file.read_text().splitlines())
        return {row["doc"]["question"]: row["filtered_resps"] for row in rows}

    assert samples("replies") == {question: [reply] for question, reply in REPLIES.items()}
    scores = samples("prefers")
    for question, reply in REPLIES.items():
        for answer, (logp, _) in zip([reply, REJECTED], scores[question], strict=True):
            prompt, response = trained.client.tokens(question, answer)
            # It scores the newline that ends the prompt, and no stop token.
            expected = trained.client.logp(prompt[:-1], prompt[-1:] + response[:-1])
            assert float(logp) == pytest.approx(expected, abs=1e-3)
