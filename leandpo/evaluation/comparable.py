"""Which rows of eval.jsonl can stand in one table. What is left out is named."""

from collections.abc import Sequence
from itertools import chain, combinations

from leandpo.data.records import stable_hash
from leandpo.errors import UserError, printable
from leandpo.evaluation.curves import Row, has_win_rate, lines_of, n_judged, values_of
from leandpo.evaluation.intervals import MOST_UNUSABLE
from leandpo.evaluation.runs import RESULTS, Run, checkpoint_identity, read_results


def say(line: str) -> None:
    """Labels and folders' names may come from someone else's runs."""
    print(printable(line))


def place_of(row: Row) -> str:
    return f"{row['folder']} after {row['examples']} examples at temperature {row['temperature']:g}"


def current_rows(run: Run) -> list[Row]:
    rows = []
    for row in read_results(run.folder):
        row["folder"], checkpoint = run.folder, run.checkpoints.get(row["examples"])
        if row["unusable"] > MOST_UNUSABLE * (row["unusable"] + n_judged(row)):
            say(f"{place_of(row)} has no win rate: {row['unusable']} of its verdicts are unusable.")
            row["win_rate"] = None
        if row.get("unscored") and row["reward"] is None:
            say(f"{place_of(row)} has no reward: {row['unscored']} of its texts are too long for the reward model.")
        now = checkpoint_identity(checkpoint, row["examples"]) if checkpoint else {}
        if all(row.get(key, value) == value for key, value in now.items()):
            # A row names a model that it was up against, but the data's responses are only in its samples' file.
            lines = lines_of(row) if row.get("against") == "chosen" and has_win_rate(row) else []
            if values_of("win_rate", row, lines):
                row["responses_to_beat"] = stable_hash([line.get("against") for line in lines])
            rows.append(row)
        else:
            say(f"{place_of(row)} is left out: it is of other weights than are there now. Run eval.py.")
    return rows


def differences(row: Row, other: Row) -> list[str]:
    """What two rows would have to share to stand in one table."""
    agree = {key: row.get(key) == other.get(key) for key in ("n_prompts", "prompts_hash", "max_new_tokens", "code")}
    agree["max_new_tokens"] |= min(row["finished"], other["finished"]) >= 1 - MOST_UNUSABLE  # it has cut next to none
    ours, theirs = (each.get("reward_model_hash") or each.get("reward_model") for each in (row, other))
    # A row that does not say is from a release that misread some texts, or scored them in part.
    agree["reward_model"] = ours == theirs and {row.get("corrected"), other.get("corrected")} != {True, None}
    return [key for key in agree if not agree[key]]


def results_at(runs: Sequence[Run], temperature: float | None, results: list[list[Row]]) -> list[list[Row]]:
    """Each run's rows of eval.jsonl at one temperature. Rows that measure different things are never drawn together."""
    found = sorted({row["temperature"] for rows in results for row in rows})
    if temperature is None:
        temperature = found[0] if len(found) == 1 else 1.0
    if found and temperature not in found:
        raise UserError(f"nothing was evaluated at temperature {temperature:g}: give --temperature one of {found}")
    results = [[row for row in rows if row["temperature"] == temperature] for rows in results]
    placed = list(chain(*results))
    for first, row in combinations(placed, 2):
        if differing := differences(row, first):
            raise UserError(
                f"{place_of(first)} and {place_of(row)} were evaluated with another {', '.join(differing)}: "
                f"run eval.py on both with the same options, max_new_tokens too, or delete a stale line of {RESULTS}"
            )
    if len(pickers := {row["picked_by_hash"]: place_of(row) for row in placed if row["best_of"] > 1}) > 1:
        raise UserError(
            f"the best of N of {' and '.join(pickers.values())} were picked by different rewards: "
            f"run eval.py on them with the same best_of_model, or delete a stale line of {RESULTS}"
        )
    keep_one_contest(list(filter(has_win_rate, placed)))
    if len({row.get("reference") for row in placed} - {None}) > 1:
        say("These runs' KLs are from different references. eval.py's reference= gives them a common one.")
    for run, rows in zip(runs, results, strict=True):
        if placed and not rows:
            say(f"{run.folder} has not been evaluated at temperature {temperature:g}.")
    return results


def keep_one_contest(rows: list[Row]) -> None:
    """Clears the win rates that have another judge or opponent than the latest checkpoint's."""
    latest = max(rows, key=lambda row: (row["examples"], "responses_to_beat" in row), default={})
    for row in rows:
        if not same_contest(row, latest):
            say(
                f"The win rate of {place_of(row)} is left out: it has another judge or opponent than "
                f"{place_of(latest)}, or other chosen responses. eval.py's against= or datasets= gives them the same."
            )
            row["win_rate"] = None


def same_contest(row: Row, other: Row) -> bool:
    """Rounds of iterative DPO have the same prompts, but each its own chosen responses."""
    keys = ["judge", "against", *{"responses_to_beat"} & row.keys() & other.keys()]
    return all(row.get(key) == other.get(key) for key in keys)


def measured_alike(shown: list[Row], rows: list[Row]) -> list[Row]:
    """The win rates, at any temperature, that can be set beside those that the table shows."""
    beside, alike = {(row["examples"], row["best_of"]): row for row in shown if has_win_rate(row)}, []
    for row in filter(has_win_rate, rows):
        if (other := beside.get((row["examples"], row["best_of"]))) is None:
            continue
        same_picker = row.get("picked_by_hash") == other.get("picked_by_hash")
        if same_picker and same_contest(row, other) and not differences(row, other):
            alike.append(row)
        else:
            say(f"The win rate of {place_of(row)} is left out: it was measured with other options than the table's.")
    return alike
