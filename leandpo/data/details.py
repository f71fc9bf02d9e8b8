"""Each response's score, and its tokens' turns and columns, for an example that has just been tokenised."""

from collections.abc import Callable

from leandpo.data.conversations import Record
from leandpo.data.extras import Details, Extras
from leandpo.data.token_columns import end_of_text, from_numbers, from_spans
from leandpo.data.tokenization import Encoder
from leandpo.data.turns import turns_of_tokens
from leandpo.errors import UserError


def describe_responses(
    example: Record,
    texts: list[str],
    ids: list[list[int]],
    encoder: Encoder,
    extras: Extras,
    with_scores: bool,
    note: Callable[[str], None],
) -> list[Details]:
    """Before truncation. `texts` are the context and then each whole text, and `ids` are theirs."""
    described: list[Details] = [{"columns": {}} for _ in example.responses]
    if with_scores:
        for details, score in zip(described, example.scores or [], strict=True):
            details["score"] = score
    if not extras.per_token:
        return described
    encoder = encoder.with_arguments(example.template_arguments)
    _, responses = encoder.split(ids, is_chat=not isinstance(example.prompt, str))
    for index, (details, whole, response) in enumerate(zip(described, texts[1:], responses, strict=True)):
        offsets = _offsets(whole, encoder)[-len(response) :]
        if not (has_eos := not example.cut[index] or len(response) == 1):
            offsets.pop()
        turns = [0] * len(offsets)
        if extras.all_turns:
            details["turns"] = turns = turns_of_tokens(example, index, whole, offsets, encoder)
        for name in extras.token_columns:
            given = example.token_columns[index][name]
            if given.per_token is not None:
                details["columns"][name] = from_numbers(given, turns, has_eos, note)
            else:
                text_end = end_of_text(example, index, whole, encoder) if given.spans else 0
                details["columns"][name] = from_spans(given, offsets, whole, text_end)
                if any(text_end + end <= offsets[0][0] for _, end, _ in given.spans):
                    note("responses with a span that lies in the prompt, where nothing is scored")
    return described


def _offsets(whole: str, encoder: Encoder) -> list[tuple[int, int]]:
    """The characters of each token. An EOS that is added counts as one more character."""
    if not encoder.tokenizer.is_fast:
        raise UserError(
            "token columns and score_turns=all need a tokenizer that tells where its tokens are: a fast one"
        )
    encoded = encoder.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    offsets = [(min(start, end - 1), end) for start, end in encoded["offset_mapping"]]  # some trim a space to nothing
    return offsets if encoded["input_ids"][-1] in encoder.stop_ids else [*offsets, (len(whole), len(whole) + 1)]
