"""Files as people save them, files past the limits, and text that would steer a terminal."""

import gzip
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from data_helpers import assistant, pair, read, save, user, write_jsonl

from leandpo.cli import one_line_errors
from leandpo.data import readers
from leandpo.data.prompts import read_prompts
from leandpo.data.splits import find_splits
from leandpo.errors import UserError, printable
from leandpo.evaluation import tables
from leandpo.evaluation.runs import read_lines
from leandpo.files import read_json

# ---- Spreadsheets

CLEAN = 'prompt,response,score\n"Half of 9, please","4,5",4.5\nHalf of 3,NA,-1.125\n'
SEMICOLONS = "prompt;response;score\nHalf of 9, please;4,5;4,5\nHalf of 3;NA;-1,125\n"
TABS = "prompt\tresponse\tscore\nHalf of 9, please\t4,5\t4.5\nHalf of 3\tNA\t-1.125\n"
SAVED = {  # the text, and the rows of it that are above the header
    "title.csv": ("My export\n\n" + CLEAN, 1),
    "title_cells.csv": ("My export,,\n,,\n" + CLEAN, 1),
    "title_like_a_column.csv": ("Responses,,\n" + CLEAN, 1),
    "details.csv": ("Made on,2024-01-02\nScore,1 to 5\n" + CLEAN, 2),
    "two_headers.csv": ("Texts,,Numbers\n" + CLEAN, 1),
    "title_with_commas.csv": ("Halves, thirds, and more\n" + SEMICOLONS, 1),
    "title.tsv": ("Halves; thirds, and more\n" + TABS, 1),
    "decimal_commas.csv": (SEMICOLONS, 0),
    "exponent.csv": (SEMICOLONS.replace("-1,125", "-1,125E+00"), 0),
    "sep.csv": ("sep=;\n" + SEMICOLONS, 0),
    "sep_windows.csv": ("\ufeff" + ('"sep=;"\n' + SEMICOLONS).replace("\n", "\r\n"), 0),
    "sep_and_title.csv": ("sep=^\nMy export\n" + TABS.replace("\t", "^"), 1),
    "quoted.csv": (re.sub("[^;\n]+", r'"\g<0>"', SEMICOLONS), 0),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_spreadsheet_reads_as_the_clean_file(tmp_path, name):
    text, n_above = SAVED[name]
    records, report = read(save(tmp_path / name, text))
    assert [(record.responses, record.score) for record in records] == [(["4,5"], 4.5), (["NA"], -1.125)]
    assert records == read(save(tmp_path / "clean.csv", CLEAN))[0] and type(records[0].responses[0]) is str
    assert dict(report.counts) == ({"skipped, above the header": n_above} if n_above else {})


def test_the_header_is_found_by_mapped_names_and_for_bare_prompts(tmp_path, capsys):
    path = save(tmp_path / "rows.csv", "My export\nq,good,bad\nSky?,Blue,Red\n")
    (record,), _ = read(path, columns={"prompt": "q", "chosen": "good", "rejected": "bad"})
    assert record.responses == ["Blue", "Red"]
    path = save(tmp_path / "prompts.csv", "My export\nsystem,question\n,Sky?\n")
    (prompt,) = read_prompts([find_splits(str(path), {}, None, False)], held_out=False)
    assert prompt.text == [user("Sky?")] and "1 skipped, above the header: row 1" in capsys.readouterr().out


@pytest.mark.parametrize("header", ["prompt,response", "id,text"])
def test_a_table_inside_a_cell_is_not_taken_for_the_header(tmp_path, header):
    table = "Here:\n| Instruction | Input | Output |\n|--|--|--|\n| add | 1+1 | 2 |\nDone"
    records, report = read(save(tmp_path / "rows.csv", f'{header}\nQ,"{table}"\nR,b\n'))
    assert [record.responses for record in records] == [[table], ["b"]] and not report.counts


@pytest.mark.parametrize("first, second", [("1,200", "2.5"), ("1.200", "2,5"), ("1.200", "800")])
def test_a_mark_that_may_separate_thousands_is_in_doubt(tmp_path, first, second):
    with pytest.raises(UserError, match=f"row 2: score holds '{first}'.*may separate thousands"):
        read(save(tmp_path / "rows.csv", f"prompt;response;score\nQ;a;{first}\nQ;b;{second}\n"))


@pytest.mark.parametrize("mark", ".,")
def test_the_files_other_numbers_show_that_it_is_a_decimal_one(tmp_path, mark):
    records, _ = read(save(tmp_path / "rows.csv", f"prompt;response;score\nQ;a;1{mark}200\nQ;b;0{mark}125\n"))
    assert [record.score for record in records] == [1.2, 0.125]


def test_the_header_is_found_by_columns_that_are_mapped_as_a_list_or_by_a_field(tmp_path):
    path = save(tmp_path / "rows.csv", 'My export\ninfo,a,b,x,y\n"{""q"": ""Sky?""}",Blue,Red,2,1\n')
    (record,), _ = read(path, columns={"prompt": "info.q", "responses": ["a", "b"], "scores": ["x", "y"]})
    assert (record.prompt, record.responses, record.scores) == ("Sky?", ["Blue", "Red"], [2, 1])


def test_a_word_in_the_data_is_not_taken_for_the_header(tmp_path):
    with pytest.raises(UserError, match=r"no known layout has the columns sky\?, blue.*header: \["):
        read(save(tmp_path / "rows.csv", "Sky?,Blue\nOpposite of ask?,Answer\nGrass?,Green\n"))


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv"])
def test_with_no_header_the_separator_is_the_one_that_fits_the_names(tmp_path, name):
    path = save(tmp_path / name, TABS.partition("\n")[2].replace("4,5", "four"))
    records, _ = read(path, header=["prompt", "response", "score"])
    assert [record.prompt for record in records] == ["Half of 9, please", "Half of 3"]


def test_cells_under_no_name_are_reported(tmp_path):
    part = ",prompt,chosen,rejected,\n0,Sky?,Blue,Red,\n"
    records, report = read(save(tmp_path / "rows.csv", part * 2))
    assert len(records) == 2 and report.columns == "prompt, chosen, rejected (ignored: (unnamed))"
    assert report.notes() == ["1 skipped, repeats the header: row 3"]


@pytest.mark.parametrize("missing", ["NA", "n/a", "#N/A", "NULL", "None", " - ", "NaN"])
@pytest.mark.parametrize("columns", ["note,response,score", "note,response,label", "response_0,response_1,winner"])
def test_a_missing_verdict_is_skipped_and_counted(tmp_path, columns, missing):
    records, report = read(save(tmp_path / "rows.csv", f"prompt,{columns}\nQ,a,b,{missing}\nQ,a,b,1\n"))
    assert len(records) == 1 and report.notes() == ["1 skipped, missing value: row 2"]


@pytest.mark.parametrize(
    "separator, score", [(",", "1,234"), ("\t", "4,5"), (";", "1.234,5"), (";", "#DIV/0!"), (",", "\u22122")]
)
def test_a_number_that_is_in_doubt_is_named(tmp_path, separator, score):
    text = f'prompt;response;score\nQ;a;"{score}"\n'.replace(";", separator)
    with pytest.raises(UserError, match=re.escape(f"row 2: score holds {score!a}, not a finite number")):
        read(save(tmp_path / "rows.csv", text))


# ---- JSON

ROWS = [pair(f"Question {i}, é]", f"yes {i}", "no") for i in range(40)]


def test_joined_json_lines_keep_their_byte_order_marks(tmp_path):
    assert len(read(save(tmp_path / "rows.jsonl", f"\ufeff{json.dumps(ROWS[0])}\n" * 2))[0]) == 2


ARRAY = json.dumps(ROWS, indent=2)
BROKEN_ARRAYS = {
    "cut": (ARRAY[:-2], "line 201: not valid JSON"),
    "cut in a text": (ARRAY[:-8], "line 200: not valid JSON"),
    "last comma": (ARRAY[:-2] + ",\n]", "line 202: not valid JSON .Expecting value at ']'"),
    "joined": (ARRAY + "\n" * 999 + ARRAY, "line 1201: not valid JSON .Extra data"),
    "empty": ("[ ]", "has no rows"),
}


@pytest.mark.parametrize("case", BROKEN_ARRAYS)
def test_a_broken_array_is_refused_at_its_place(tmp_path, case):
    text, message = BROKEN_ARRAYS[case]
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / "rows.json", text))


# ---- Limits


def nested(depth):
    return "[" * depth + "]" * depth


def with_id(text):
    return json.dumps(ROWS[0])[:-1] + f', "id": {text}}}'


def with_call(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return json.dumps(pair([user("Q")], [assistant("", tool_calls=[call])], "no"))


TOO_DEEP = {
    "line.jsonl": with_id,
    "array.json": lambda value: f"[{with_id(value)}]",
    "arguments.jsonl": with_call,
    "cell.csv": lambda value: f"prompt,chosen,rejected,tools\nQ,a,b,{value}\n",
}


@pytest.mark.parametrize("depth", [101, 900, 100_000])
@pytest.mark.parametrize("name", TOO_DEEP)
def test_nesting_has_a_limit(tmp_path, name, depth):
    assert len(read(save(tmp_path / name, TOO_DEEP[name](nested(99))))[0]) == 1
    with pytest.raises(UserError, match=rf"{name}, row \d: .* over the limit of 100 deep"):
        read(save(tmp_path / name, TOO_DEEP[name](nested(depth))))


@pytest.mark.parametrize("reader", [read_json, read_lines])
def test_a_runs_own_json_may_be_damaged_by_nesting(tmp_path, reader):
    with pytest.raises(UserError, match="not valid JSON"):
        reader(save(tmp_path / "eval.jsonl", nested(2000)))


def test_a_number_with_very_many_digits(tmp_path):
    with pytest.raises(UserError, match="row 1: a number has too many digits"):
        read(save(tmp_path / "rows.jsonl", with_id("9" * 100_000)))
    with pytest.raises(UserError, match="row 1: score holds 1000"):
        read(write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Q", "response": "a", "score": 10**400}]))


def test_a_row_of_many_cells_and_lines_has_the_limit_too(tmp_path):
    with pytest.raises(UserError, match="row 2: the row is over the limit"):
        read(save(tmp_path / "rows.csv", "prompt,chosen,rejected\n" + f'"{"a" * 9999}\n",' * 500))


EXPANDS = "unpacks to over the limit of 200 times its size"


@pytest.mark.parametrize("extension", ["json", "jsonl", "csv", "tsv", "parquet", "arrow"])
def test_a_gzip_file_that_expands_too_far_is_refused_before_any_row(tmp_path, extension):
    path = save(tmp_path / f"rows.{extension}.gz", gzip.compress(b"[" + b"{}," * 2**18) * 140)
    with pytest.raises(UserError, match=EXPANDS):
        next(readers.read_file(path))


@pytest.mark.parametrize(
    "name, column",
    [
        ("compressed.parquet", ["a" * 2_000_000]),
        ("repeated.parquet", ["a" * 1000] * 2000),
        ("nulls.parquet", [[None] * 200_000]),
        ("compressed.arrow", ["a" * 2_000_000]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_that_expands_too_far_is_refused_before_any_row(tmp_path, monkeypatch, name, column):
    table, path = pyarrow.table({"text": column}), tmp_path / name
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, compression="zstd")
    else:
        with pyarrow.ipc.new_stream(
            path, table.schema, options=pyarrow.ipc.IpcWriteOptions(compression="zstd")
        ) as file:
            file.write(table)
    assert len(list(readers.read_file(path))) == len(column)  # a small file may expand as far as it likes
    monkeypatch.setattr(readers, "ALWAYS_ALLOWED", 10**6)
    with pytest.raises(UserError, match=EXPANDS):
        next(readers.read_file(path))


def test_a_large_file_that_is_packed_as_usual_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "ALWAYS_ALLOWED", 10)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    for path in (tmp_path / "rows.parquet", save(tmp_path / "rows.json.gz", gzip.compress(ARRAY.encode()))):
        assert [row for _, row in readers.read_file(path)] == ROWS


# ---- Control characters

STEERING, SHOWN = "\x1b[2j\x07\x9b\u202e", r"\x1b[2j\x07\x9b\u202e"


def test_only_control_characters_are_escaped():
    assert printable(f"{STEERING}\r\n\udcff") == SHOWN + r"\r\n\udcff"
    assert printable(ordinary := "β=0.1 Zoë\u00a0天\u3000👩\u200d🔧 C:\\data") == ordinary


def test_the_data_report_escapes_columns_and_files(tmp_path, capsys):
    folder = tmp_path / f"data{STEERING}"
    for name in ("train-0", f"train-1\n{STEERING}", f"spare{STEERING}"):
        write_jsonl(folder / f"{name}.jsonl", [ROWS[0] | {f"id{STEERING}": 1}, {"prompt": "Q"}])
    _, report = read(folder)
    assert report.columns.endswith(f"(ignored: id{SHOWN})") and f"data{SHOWN} (2 train files)" in report.name
    assert rf"train-1\n{SHOWN}.jsonl:2" in report.notes()[0] and report.notes()[0].isprintable()
    assert capsys.readouterr().out.endswith(f"data{SHOWN}: 1 file(s) in no split, so not read: spare{SHOWN}.jsonl\n")


def test_an_error_line_is_escaped_and_whole(tmp_path):
    with pytest.raises(SystemExit) as stop, one_line_errors():
        read(write_jsonl(tmp_path / "two\nlines.jsonl", [{f"id{STEERING}": 1}]))
    assert rf"two\nlines.jsonl: no known layout has the columns id{SHOWN}." in stop.value.code


@pytest.mark.parametrize("write, shown", [(tables.markdown, r"\\x1b"), (tables.latex, r"\textbackslash{}x1b")])
def test_a_table_escapes_its_labels_and_caption(write, shown):
    text = write([["Run", "Seeds"], [f"dpo{STEERING}", "1"]], f"by {STEERING}")
    assert text.count(shown) == 2 and text.replace("\n", "").isprintable()
