"""Reading the input, as people and programs save it."""

import gzip
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from v2serve.envelopes import Spec
from v2serve.scoring import ScoreError
from v2serve.scoring.columns import Task
from v2serve.scoring.formats import CONTENT, PROBLEM, Format
from v2serve.scoring.source import Source, find_files

CLEAN = 'id,text\n007,"café, au lait"\n1e3,NA\n'
ROWS = [{"id": "007", "text": "café, au lait"}, {"id": "1e3", "text": "NA"}]
TEXT = {"text": Spec("BYTES", [-1], encoding="utf-8")}


def open_source(pattern, **options):
    return Source(find_files(str(pattern), Path("no-output"), print), Format(**options))


def read(pattern, **options):
    source = open_source(pattern, **options)
    rows = pa.concat_tables(source.chunks(0, source.rows, lambda: 3)).to_pylist()
    return [{name: value for name, value in row.items() if name != PROBLEM or value} for row in rows]


def saved(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN, {}),
        (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), {}),
        (CLEAN.replace("\n", "\r"), {}),
        ("id\ttext\r\n007\tcafé, au lait\r\n1e3\tNA".encode("utf-16"), {}),
        ("id;text\n007;café, au lait\n;\n\n1e3;NA\n;;;\n", {}),
        ('\n,,\n id , text ,\n007,"café, au lait",\n1e3,NA,\n', {}),
        (f"Reviews, 2024\n\n{CLEAN}", {"skip_rows": 1}),
        (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    ],
)
def test_a_csv_as_a_spreadsheet_saves_it(tmp_path, content, options):
    assert read(saved(tmp_path, "t.CSV", content), **options) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN.encode("cp1252"), "--encoding cp1252"),
        ("t.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3 has a quote"),
        ("t.csv", "id,id\n1,2\n", "more than one column named 'id'"),
        ("t.csv", "id,text\n", "no rows"),
        ("t.csv", "", "no header"),
        ("t.parquet", "text", "t.parquet: .*Parquet"),
        ("t.xlsx", "PK", "expected .parquet"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(ScoreError, match=message):
        open_source(saved(tmp_path, name, content))


@pytest.mark.parametrize("title", ["Reviews", "Reviews,", "Reviews, of May, 2024"])
def test_a_title_above_the_header_is_named_as_the_cause(tmp_path, title):
    source = open_source(saved(tmp_path, "t.csv", f"{title}\n{CLEAN}"))
    with pytest.raises(ScoreError, match=r"no column 'text'.*title stands above the header, give --skip-rows"):
        Task(hint=source.hint).feeds(TEXT, source.schema.names)


def test_a_csv_row_may_be_longer_than_a_block(tmp_path):
    long = "é\n" * 1_500_000
    rows = read(saved(tmp_path, "t.csv", f'id,text\n1,a\n2,"{long}"\n3,c\n'))
    assert [len(row["text"]) for row in rows] == [1, len(long), 1]


def test_quotes_can_be_plain_text(tmp_path):
    file = saved(tmp_path, "t.tsv", 'id\ttext\n1\t"No" she said\n')
    assert read(file, has_quotes=False) == [{"id": "1", "text": '"No" she said'}]


def test_a_misshapen_csv_row_keeps_its_place(tmp_path):
    rows = read(saved(tmp_path, "t.csv", 'a,b\nshort\n1,"two\nlines"\n\n\n2,3,4\n5\n6,7\nlast'))
    assert [row["a"] for row in rows] == [None, "1", None, None, "6", None]
    assert "'2,3,4' has 3 cells, and the header has 2" in rows[2][PROBLEM]


def test_json_lines_keep_their_values_and_their_bad_lines(tmp_path):
    lines = (
        '{"id": "2024-01-02", "x": [1]}\n\n{broken\n[1]\n{"x": [2.5], "mixed": 1}\n{"mixed": "a"}\n{"id": "\\ud800"}'
    )
    rows = read(saved(tmp_path, "t.jsonl.gz", gzip.compress(lines.encode("utf-8-sig"))))
    assert rows[0] == {"id": "2024-01-02", "x": [1.0], "mixed": None}
    assert "line 3" in rows[1][PROBLEM] and "expected a JSON object" in rows[2][PROBLEM] and PROBLEM in rows[5]
    assert [row["mixed"] for row in rows[3:5]] == ["1", "a"]


def test_a_folder_is_read_in_the_order_of_its_numbers_from_any_row(tmp_path):
    (tmp_path / "year=007").mkdir()
    for number in (10, 2, 1):
        pq.write_table(pa.table({"n": [number] * 3}), tmp_path / f"year=007/{number}.parquet", row_group_size=2)
    chunks = list(open_source(tmp_path).chunks(4, 9, lambda: 4))
    assert [chunk["n"].to_pylist() for chunk in chunks] == [[2, 2, 10, 10], [10]]
    assert chunks[0]["year"][0].as_py() == "007"
    assert len(read(tmp_path / "**/1*.parquet")) == 6


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    saved(tmp_path, "a.csv", "a\n1\n")
    saved(tmp_path, "b.csv", "b\n1\n")
    with pytest.raises(ScoreError, match=r"b.csv: its columns"):
        open_source(tmp_path)
    saved(tmp_path, "c.png", "")
    with pytest.raises(ScoreError, match="different kinds"):
        open_source(tmp_path)


def test_each_image_is_a_row_and_other_files_are_named(tmp_path, capsys):
    image = saved(tmp_path, "cats/1.JPG", b"\xff\xd8")
    saved(tmp_path, "notes.txt", "")
    (tmp_path / "lost.png").symlink_to("nowhere")
    found, lost = read(tmp_path)
    assert found == {"path": str(image), CONTENT: b"\xff\xd8"} and "cannot be read" in lost[PROBLEM]
    assert "notes.txt" in capsys.readouterr().out


def test_an_input_that_changes_during_the_run_stops_it(tmp_path):
    source = open_source(saved(tmp_path, "t.csv", CLEAN))
    saved(tmp_path, "t.csv", CLEAN + "3,more\n")
    with pytest.raises(ScoreError, match="has changed"):
        list(source.chunks(0, 2, lambda: 1))
