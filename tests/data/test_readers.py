"""Files as people save them, broken files, and files past the limits."""

import csv
import gzip
import io
import json
import re

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from data_helpers import assistant, numbered_pairs, pair, read, save, user, write_jsonl

from leandpo.data import readers
from leandpo.data.readers import MAX_ROW_CHARS
from leandpo.errors import UserError, printable

TRICKY = [["Sum:", "007", "1.50"], ["Due, José?", "2024-01-02", "NA"], ['Say "hi"; twice:', "hi\nhi", "null"]]
TRICKY_ROWS = [pair(*cells) for cells in TRICKY]


def table(rows=TRICKY, header=("prompt", "chosen", "rejected"), separator=","):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n").writerows([header, *rows])
    return file.getvalue()


def parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in TRICKY_ROWS)
SAVED = {
    "windows.json": "\ufeff" + json.dumps(TRICKY_ROWS, indent=2).replace("\n", "\r\n"),
    "lines.json": LINES,
    "joined.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n\ufeff"),
    "capitals.JSONL": LINES.replace('"prompt"', '"Prompt"'),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "windows.csv": "\ufeff" + table(separator=";").replace("\n", "\r\n"),
    "capitals.csv": table(header=("Prompt", "CHOSEN", "Rejected ")),
    "empty_rows.csv": "\n" + table([[], TRICKY[0], ["", "", ""], *TRICKY[1:]]),
    "two_files_joined.csv": table(TRICKY[:1]) + "\ufeff" + table(TRICKY[1:]),
    "spaced.csv": table().replace(",chosen,", ", chosen, ").replace(",007,", ", 007, "),
    "plain.tsv": table(separator="\t"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "plain.parquet": parquet(TRICKY_ROWS),
    "packed.parquet.gz": gzip.compress(parquet(TRICKY_ROWS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_pairs(tmp_path, name):
    assert [[each.prompt, *each.texts] for each in read(save(tmp_path / name, SAVED[name]))[0]] == TRICKY


def test_chats_that_differ_in_their_keys_are_the_same_however_datasets_saves_them(tmp_path, load):
    call = assistant("", tool_calls=[{"function": {"name": "f", "arguments": {"a": 1, "b": None}}}])
    rows = [
        pair([user("Q"), call, {"role": "tool", "name": "f", "content": "1"}], "007", "b"),
        pair([user("Q")], "a", "b"),
    ]
    rows = [row | {"tools": [{"name": "f", "strict": True}, {"name": "g"}]} for row in rows]
    path = write_jsonl(tmp_path / "chats.jsonl", rows)
    dataset = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path / "downloads"))
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "saved.parquet")
    assert (
        load(tmp_path / "saved").fingerprint == load(tmp_path / "saved.parquet").fingerprint == load(path).fingerprint
    )


CLEAN = 'prompt,response,score\n"Half of 9, please","4,5",4.5\nHalf of 3,NA,-1.125\n'
SEMICOLONS = "prompt;response;score\nHalf of 9, please;4,5;4,5\nHalf of 3;NA;-1,125\n"
TABS = "prompt\tresponse\tscore\nHalf of 9, please\t4,5\t4.5\nHalf of 3\tNA\t-1.125\n"
SHEETS = {  # the text, and the rows of it that are above the header
    "title.csv": ("My export\n\n" + CLEAN, 1),
    "title_like_a_column.csv": ("Responses,,\n,,\n" + CLEAN, 1),
    "details.csv": ("Made on,2024-01-02\nScore,1 to 5\n" + CLEAN, 2),
    "two_headers.csv": ("Texts,,Numbers\n" + CLEAN, 1),
    "title_with_commas.csv": ("Halves, thirds, and more\n" + SEMICOLONS, 1),
    "title.tsv": ("Halves; thirds, and more\n" + TABS, 1),
    "exponent.csv": (SEMICOLONS.replace("-1,125", "-1,125E+00"), 0),
    "sep_windows.csv": ("\ufeff" + ('"sep=;"\n' + SEMICOLONS).replace("\n", "\r\n"), 0),
    "sep_and_title.csv": ("sep=^\nMy export\n" + TABS.replace("\t", "^"), 1),
    "quoted.csv": (re.sub("[^;\n]+", r'"\g<0>"', SEMICOLONS), 0),
}


@pytest.mark.parametrize("name", SHEETS)
def test_a_spreadsheet_reads_as_the_clean_file(tmp_path, name):
    text, n_above = SHEETS[name]
    found, report = read(save(tmp_path / name, text))
    assert [(each.texts, each.best.score) for each in found] == [(["4,5"], 4.5), (["NA"], -1.125)]
    assert found == read(save(tmp_path / "clean.csv", CLEAN))[0] and type(found[0].best.text) is str
    assert dict(report.counts) == ({"skipped, above the header": n_above} if n_above else {})


NAMES, CELL = ["prompt", "chosen", "rejected"], "Here:\n| Instruction | Input | Output |\n|--|--|--|\n| add | 1+1 | 2 |"
LISTED = {"prompt": "info.q", "responses": ["a", "b"], "scores": ["x", "y"]}


@pytest.mark.parametrize(
    "text, source, expected",
    [
        (
            "Export\nq,good,bad\nSky?,a,b\n",
            {"columns": dict(zip(NAMES, ["q", "good", "bad"], strict=True))},
            ["Sky?", "a", "b"],
        ),
        ('Export\ninfo,a,b,x,y\n"{""q"": ""Sky?""}",Blue,Red,2,1\n', {"columns": LISTED}, ["Sky?", "Blue", "Red"]),
        (f'prompt,response\nQ,"{CELL}"\n', {}, ["Q", CELL]),
        (f'id,text\nQ,"{CELL}"\n', {}, ["", CELL]),
        ("Sky:, blue, red\n", {"header": NAMES}, ["Sky:", " blue", " red"]),
        ("Sky, please\tblue\tred\n", {"header": NAMES}, ["Sky, please", "blue", "red"]),
    ],
)
def test_the_header_and_the_separator_are_found(tmp_path, text, source, expected):
    (record,), _ = read(save(tmp_path / "rows.csv", text), **source)
    assert [record.prompt, *record.texts] == expected


@pytest.mark.parametrize("mark", ".,")
def test_the_files_other_numbers_show_that_it_is_a_decimal_one(tmp_path, mark):
    records, _ = read(save(tmp_path / "rows.csv", f"prompt;response;score\nQ;a;1{mark}200\nQ;b;0{mark}125\n"))
    assert [record.best.score for record in records] == [1.2, 0.125]


def test_cells_under_no_name_and_a_repeated_header_are_reported(tmp_path):
    found, report = read(save(tmp_path / "rows.csv", ",prompt,chosen,rejected,\n0,Sky?,Blue,Red,\n" * 2))
    assert len(found) == 2 and "(ignored: (unnamed))\n  1 skipped, repeats the header: row 3" in report.describe("")


@pytest.mark.parametrize("missing", ["NA", "n/a", "#N/A", "NULL", "None", " - ", "NaN"])
@pytest.mark.parametrize("columns", ["note,response,score", "note,response,label", "response_0,response_1,winner"])
def test_a_missing_verdict_is_skipped_and_counted(tmp_path, columns, missing):
    records, report = read(save(tmp_path / "rows.csv", f"prompt,{columns}\nQ,a,b,{missing}\nQ,a,b,1\n"))
    assert len(records) == 1 and report.notes() == ["1 skipped, missing value: row 2"]


def scores(*cells, separator=";"):
    return table([["Q", "a", cell] for cell in cells], ("prompt", "response", "score"), separator)


ARRAY = json.dumps(numbered_pairs(40), indent=2)
BROKEN = {
    "number.jsonl": ({"responses": 2, "pairs": 1, "sft_target": "a"}, "responses holds 2, not a list"),
    "shp.csv": ("history,human_ref_A,human_ref_B,labels\nQ,a,b,2\n", "row 2: labels holds '2', not 1"),
    "headerless.csv": ("Sky?,Blue\nOpposite of ask?,Answer\nGrass?,Green\n", r"columns sky\?, blue.*header: \["),
    "twice.csv": (table(header=("prompt", "chosen", "Chosen")), "row 1: two columns have the same name"),
    "open_quote.csv": ('prompt,chosen,rejected\nQ,a,b\nQ,"a,b\n', "row 3: bad quoting"),
    "unquoted.csv": ("prompt,chosen,rejected\nQ,a,b,c\n", "row 2: 4 cells under 3"),
    "latin.csv": (table().encode("cp1252"), "not UTF-8"),
    "thousands.csv": (scores("1,200", "2.5"), "row 2: the mark in 1,200 may separate thousands"),
    "mirrored.csv": (scores("1.200", "2,5"), "row 2: the mark in 1.200 may separate thousands"),
    "no_decimals.csv": (scores("1.200", "800"), "row 2: the mark in 1.200 may separate thousands"),
    "both_marks.csv": (scores("1.234,5"), "row 2: score holds '1.234,5', not a finite number"),
    "comma.csv": (scores("1,234", separator=","), "row 2: score holds '1,234', not a finite number"),
    "minus.csv": (scores("\u22122"), r"row 2: score holds '\\u22122', not a finite number"),
    "large.jsonl": ({"prompt": "Q", "response": "a", "score": 10**400}, "row 1: score holds 1000"),
    "label.jsonl": ({"prompt": "Q", "response": "a", "label": "B"}, "row 1: label holds 'b', not true or false"),
    "digits.jsonl": (f'{{"id": {"9" * 100_000}}}', "row 1: a number has too many digits"),
    "cut.jsonl": (LINES + '{"prompt": "Q', "line 4: not valid JSON"),
    "cut.json": (ARRAY[:-8], "line 200: not valid JSON"),
    "joined.json": (ARRAY + "\n" * 999 + ARRAY, "line 1201: not valid JSON .Extra data"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cannot be read as .jsonl.gz"),
    "list.jsonl": (LINES + "[1]\n", "row 4: a row must be a JSON object"),
    "float.jsonl": (pair("Q", 1.5, "b"), "row 1: chosen holds 1.5"),
    "turns.jsonl": (pair(["Hi"], "a", "b"), "row 1: 'Hi' is not a message"),
    "pandas.csv": (table([["Q", [assistant("a")], "b"]]), "row 2: chosen holds messages saved as a string"),
    "datasets.csv": (table([[[json.dumps(user("Q"))], "a", "b"]]), "row 2: prompt holds messages saved as a string"),
    "winner.csv": ("prompt,response_a,response_b,winner\nQ,x,y,1\n", "row 2: winner holds '1', not a, b or tie"),
    "unknown.jsonl": ({"q": "Q", "good": "a", "bad": "b"}, "columns q, good, bad.*Map other names"),
    "two_scores.jsonl": ({"prompt": "Q", "response": "a", "rating": 1, "reward": 2}, "rating, reward could be"),
    "sft.jsonl": ({"prompt": "Q", "completion": "a"}, "no usable training example.*loss=sft"),
    "unscored.jsonl": ({"prompt": "Q", "responses": [{"text": "a", "score": 1}, "b"]}, "needs a scores"),
    "ranks.jsonl": ({"prompt": "Q", "completions": [{"text": "a", "rank": 1}]}, "scores: -completions.rank"),
    "pairs.jsonl": ({"responses": ["a", "b"], "pairs": [0, 1], "sft_target": "a"}, "pairs must hold"),
    "arguments.jsonl": (pair("Q", "a", "b", chat_template_kwargs="on"), "holds 'on', not a JSON object"),
    "empty.json": ("[ ]", "has no rows"),
    "text.parquet": ("not parquet", "cannot be read as .parquet"),
    "sheet.xlsx": ("", "not a .jsonl"),
    "huge.jsonl": (pair("Q" * MAX_ROW_CHARS, "a", "b"), "row 1: the row is over the limit"),
    "huge.csv": (table([[("Q" * 999 + "\n") * 2001, "a", "b"]]), "row 2: the row is over"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_gets_one_line_that_names_it(tmp_path, load, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"(?i){name}.*{message}") as error:
        load(save(tmp_path / name, json.dumps(content) if isinstance(content, dict) else content))
    assert "\n" not in str(error.value)
    assert not [path for path in (tmp_path / "cache").glob("tokens/*") if path.is_dir()]


NESTING = {
    "line.jsonl": '{"prompt": "Q", "completion": "a", "id": NESTED}',
    "call.jsonl": json.dumps(pair("Q", [assistant("", tool_calls=[{"name": "f", "arguments": "NESTED"}])], "no")),
    "cell.csv": "prompt,chosen,rejected,tools\nQ,a,b,NESTED\n",
}


@pytest.mark.parametrize("depth", [101, 900, 100_000])
@pytest.mark.parametrize("name", NESTING)
def test_nesting_has_a_limit(tmp_path, name, depth):
    assert len(read(save(tmp_path / name, NESTING[name].replace("NESTED", "[" * 99 + "]" * 99)))[0]) == 1
    with pytest.raises(UserError, match=rf"{name}, row \d: .* over the limit of 100 deep"):
        read(save(tmp_path / name, NESTING[name].replace("NESTED", "[" * depth + "]" * depth)))


def arrow(rows):
    file, rows = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with pyarrow.ipc.new_stream(file, rows.schema, options=pyarrow.ipc.IpcWriteOptions(compression="zstd")) as stream:
        stream.write(rows)
    return file.getvalue()


EXPANDING = {
    "packed.json.gz": (lambda rows: gzip.compress(json.dumps(rows).encode()), ["a" * 2_000_000]),
    "repeated.parquet": (parquet, ["a" * 1000] * 2000),
    "nulls.parquet": (parquet, [[None] * 200_000]),
    "compressed.arrow": (arrow, ["a" * 2_000_000]),
}


@pytest.mark.parametrize("name", EXPANDING)
def test_a_file_that_expands_too_far_is_refused_before_any_row(tmp_path, monkeypatch, name):
    write, column = EXPANDING[name]
    path = save(tmp_path / name, write([{"text": each} for each in column]))
    assert len(list(readers.read_file(path))) == len(column)  # a small file may expand as far as it likes
    monkeypatch.setattr(readers, "ALWAYS_ALLOWED", 10)
    with pytest.raises(UserError, match="unpacks to over the limit of 200 times its size"):
        next(readers.read_file(path))
    assert [row for _, row in readers.read_file(save(path, write(TRICKY_ROWS)))] == TRICKY_ROWS


STEERING, SHOWN = "\x1b[2j\x07\x9b\u202e", r"\x1b[2j\x07\x9b\u202e"


def test_the_report_and_errors_escape_columns_and_files(tmp_path, capsys):
    folder = tmp_path / f"data{STEERING}"
    for name in ("train-0", f"train-1\n{STEERING}", f"spare{STEERING}"):
        write_jsonl(folder / f"{name}.jsonl", [pair("Q", "a", "b") | {f"id{STEERING}": 1}, {"prompt": "Q"}])
    heading, columns, note = read(folder)[1].describe("").splitlines()
    assert columns.endswith(f"(ignored: id{SHOWN})") and f"data{SHOWN} (2 train files)" in heading
    assert rf"train-1\n{SHOWN}.jsonl:2" in note and note.isprintable()
    assert capsys.readouterr().out.endswith(f"data{SHOWN}: 1 file(s) in no split, so not read: spare{SHOWN}.jsonl\n")
    with pytest.raises(UserError, match=re.escape(rf"two\nlines.jsonl: no known layout has the columns id{SHOWN}.")):
        read(write_jsonl(tmp_path / "two\nlines.jsonl", [{f"id{STEERING}": 1}]))
    assert printable(ordinary := "β=0.1 Zoë\u00a0天\u3000👩\u200d🔧 C:\\data") == ordinary
