"""A trace reads the same however it was saved, or is refused with the line and the cause."""

import gzip
import json

import pytest

from pdcore.errors import FatalError
from pdgate.bench.traces import read_trace

AZURE = """\
TIMESTAMP,ContextTokens,GeneratedTokens
2024-02-29 23:59:58.2500000,1200,40
2024-03-01 00:00:01.0000000,35,7
2024-03-01 00:00:01.5000000,810,300
"""
AZURE_MEANS = [(0, 1200, 40, ()), (2.75, 35, 7, ()), (3.25, 810, 300, ())]
MOONCAKE = """\
{"timestamp": 1500, "input_length": 1200, "output_length": 40, "hash_ids": [0, 1, 2]}
{"timestamp": 1500, "input_length": 35, "output_length": 7, "hash_ids": [3]}
{"timestamp": 4750, "input_length": 810, "output_length": 300, "hash_ids": [0, 4]}
"""
MOONCAKE_MEANS = [(0, 1200, 40, (0, 1, 2)), (0, 35, 7, (3,)), (3.25, 810, 300, (0, 4))]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(r.at, r.input_tokens, r.output_tokens, r.blocks) for r in read_trace(path)]

    return read


def each_line(text, change):
    return "".join(change(line) + "\n" for line in text.splitlines())


def last_row_first(text):
    *earlier, one, two, three = text.splitlines(keepends=True)
    return "".join([*earlier, three, one, two])


ANY_FILE = {
    "as published": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank rows": lambda text: "\n \n" + text.replace("\n", "\n\n"),
    "upper case": str.upper,
    "lower case": str.lower,
    "comments": lambda text: f"# the start\n{text}// the end\n",
    "out of order": last_row_first,
}
TABLES = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "a separator hint": lambda text: "sep=|\n" + text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: each_line(text, lambda line: '"' + line.replace(",", '","') + '"'),
    "a title in cp1252": lambda text: ("Requêtes, février\n\n" + text).encode("cp1252"),
    "empty cells": lambda text: each_line(text, lambda line: line + ",,") + ",,,,\n",
    "other column order": lambda text: each_line(text, lambda x: ",".join(x.split(",")[::-1])),
    "an index column": lambda text: each_line(text, lambda line: "7," + line),
    "spaced names": lambda text: text.replace("Tokens", " tokens"),
    "decimals": lambda text: text.replace(",40", ",40.0"),
    "a zone": lambda text: text.replace("03-01 00:00:01.0000000", "03-01T01:00:01+01:00"),
    "a second header": lambda text: text + text.splitlines()[0],
}


@pytest.mark.parametrize("how", ANY_FILE | TABLES)
def test_an_azure_trace_reads_the_same_however_it_was_saved(read, how):
    assert read((ANY_FILE | TABLES)[how](AZURE)) == AZURE_MEANS


@pytest.mark.parametrize("how", ANY_FILE)
def test_a_mooncake_trace_reads_the_same_however_it_was_saved(read, how):
    assert read(ANY_FILE[how](MOONCAKE)) == MOONCAKE_MEANS


@pytest.mark.parametrize(
    ("february", "march"),
    [
        ("2024/02/29", "2024/03/01"),
        ("29 Feb 2024", "1 Mar 2024"),
        ("29-Feb-2024", "01-Mar-2024"),
        ("February 29 2024", "March 1 2024"),
        ("29/02/2024", "01/03/2024"),
        ("29.02.2024", "01.03.2024"),
        ("2/29/2024", "3/1/2024"),
    ],
)
@pytest.mark.parametrize("order", [str, last_row_first])
def test_dates_may_be_written_in_any_form_that_has_one_reading(read, february, march, order):
    text = AZURE.replace("2024-02-29", february).replace("2024-03-01", march)

    assert read(order(text)) == AZURE_MEANS


def test_a_twelve_hour_clock_is_read(read):
    text = AZURE.replace("23:59:58.2500000", "11:59:58.25 PM").replace(" 00:00:01", " 12:00:01")

    assert read(text.replace("000,", "000 AM,")) == AZURE_MEANS


@pytest.mark.parametrize(
    ("february", "march", "message"),
    [
        ("01/02/2024", "02/02/2024", "line 2: .* could have the day or the month first"),
        ("29/02/2024", "03/13/2024", "line 3: .* in another order than an earlier row"),
        ("29/02/24", "01/03/24", "line 2: .* must be a date and time"),
        ("Feb 2024", "Mar 2024", "line 2: .* must be a date and time"),
    ],
)
def test_a_date_with_two_readings_is_refused(read, february, march, message):
    with pytest.raises(FatalError, match=message):
        read(AZURE.replace("2024-02-29", february).replace("2024-03-01", march))


def test_a_mooncake_trace_may_be_an_array_or_a_table(read):
    rows = [json.loads(line) for line in MOONCAKE.splitlines()]
    assert read(json.dumps(rows, indent=2)) == MOONCAKE_MEANS
    assert read("\n".join(json.dumps(row, indent=2) for row in rows)) == MOONCAKE_MEANS
    table = [",".join(rows[0])] + [",".join(f'"{v}"' for v in row.values()) for row in rows]
    assert read("\n".join(table)) == MOONCAKE_MEANS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no requests"),
        (AZURE.splitlines()[0], "holds no requests"),
        (AZURE.partition("\n")[2], "line 1: the header has no column timestamp"),
        ("a title\n" + AZURE.replace("Generated", "Made"), "line 2: .* no column GeneratedTokens"),
        (AZURE.replace(",35,", ",,"), "line 3: it has no value for ContextTokens"),
        (AZURE.replace(",35,", ",-35,"), "line 3: ContextTokens '-35' must be a count"),
        (AZURE.replace(",35,", ",3.5,"), "line 3: ContextTokens '3.5' must be a count"),
        (AZURE.replace("1200", "1.000"), "line 2: ContextTokens '1.000' .* in plain digits"),
        (AZURE.replace("1200", "1,200"), "line 2: it has 4 fields, and the header 3"),
        (AZURE.replace("1200", "9" * 12), "line 2: ContextTokens .* from 0 to 10000000"),
        (AZURE.replace("2024-02-29", "01/02/2024"), "line 2: TIMESTAMP '01/02.* like 2023-11-16"),
        (AZURE.replace("2024-02-29", "2023-02-29"), "line 2: TIMESTAMP '2023-02-29"),
        (AZURE.replace("2024-02-29 23:59:58.2500000", "45351.99"), "line 2: .* must be a date"),
        (AZURE.replace("2024-02-29", "2004-02-29"), "line 3: .* over a year away"),
        (AZURE.replace("\n", "\r\n\r\n") + "Total,2045,347", "line 9: TIMESTAMP 'Total'"),
        (MOONCAKE[:-20], "line 3: it is not JSON"),
        (MOONCAKE + "\n7\n", "line 5: it is not a JSON object"),
        ("[" + MOONCAKE, "line 3: the JSON array is cut short"),
        (MOONCAKE.replace("4750", "NaN"), "line 3: timestamp 'nan' must be milliseconds"),
        (MOONCAKE.replace("35", "true"), "line 2: input_length 'True' must be a count"),
        (MOONCAKE.replace("[3]", '["a"]'), "line 2: hash_ids .* list of whole numbers"),
        (MOONCAKE.replace("7,", '7, "output_length": 8,'), "line 2: output_length is given twice"),
        (gzip.compress(AZURE.encode())[:-12], "gzip data is cut short"),
        (b"PK\x03\x04...", "a workbook or an archive; save it as CSV"),
        (bytes(range(256)), "line 1: the header has no column"),
    ],
)
def test_what_is_unclear_is_refused_with_its_line(read, content, message):
    with pytest.raises(FatalError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FatalError, match=r"cannot read .*absent\.csv: No such file"):
        read_trace(tmp_path / "absent.csv")
