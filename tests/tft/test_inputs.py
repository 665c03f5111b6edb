"""Files as people save them give the rows of clean ones, and what is ambiguous is an error with its place.

These read files as a job does, up to the batches that Transform gets. test_jobs.py runs whole jobs.
"""

import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile
from pathlib import Path

import pytest

import vacate
from tables import read, save

pytestmark = pytest.mark.xdist_group("tensorflow")

CLEAN = 'id,size (m),name\n1,1.5,Zoë\n2,,"a, b; c"\n3,-2e3,"two\nlines"\n4,7,\n'
ROWS = {"id": [1, 2, 3, 4], "size (m)": [1.5, "nan", -2000.0, 7.0], "name": ["Zoë", "a, b; c", "two\nlines", ""]}


def rewritten(**dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(csv.reader(io.StringIO(CLEAN)))
    return text.getvalue()


def zipped(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("rows.csv", text)
    return file.getvalue()


SAVED_AS = {
    "clean": CLEAN,
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Latin-1": CLEAN.encode("latin-1"),
    "CRLF": rewritten(lineterminator="\r\n"),
    "CR": rewritten(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons": rewritten(delimiter=";"),
    "decimal commas": rewritten(delimiter=";").replace("1.5", "1,5"),
    "tabs": rewritten(delimiter="\t"),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "a space after the separator": CLEAN.replace(",", ", ").replace(",  b", ", b"),
    "NA": CLEAN.replace("2,,", "2,NA,").replace("7,", "7,NA"),
    "blank lines": "\n" + CLEAN.replace("Zoë\n", "Zoë\n\n  \n") + "\n\n",
    "a title": "Survey of 2026\n\n" + CLEAN,
    "a title from a spreadsheet": "Survey of 2026,,\n,,\n" + CLEAN,
    "no last line end": CLEAN.rstrip("\n"),
    "Windows-1252 with a total below numbers": (CLEAN + "Total,-1991.5,\n").encode("cp1252"),
    "spaces between thousands": CLEAN.replace("-2e3", "-2 000.0"),
    "Excel's Unicode text": rewritten(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped(CLEAN),
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(variant):
    assert repr(read(save(SAVED_AS[variant]))) == repr({name: ROWS[name] for name in sorted(ROWS)})


@pytest.mark.parametrize("codec", ["zstd", "lz4"])
def test_a_zstd_or_lz4_file_reads_like_the_clean_one(codec):
    @vacate.stage
    def compress(text):
        import pyarrow as pa

        return pa.compress(text.encode(), codec, asbytes=True)

    assert read(save(compress(CLEAN), "rows.csv.lz4" if codec == "lz4" else "rows")) == ROWS


def test_with_no_header_the_names_come_from_columns_and_without_them_it_is_an_error():
    path = save(CLEAN.partition("\n")[2])
    assert read(path, columns=list(ROWS)) == ROWS == read(save(CLEAN, "headed.csv"), columns=list(ROWS))
    with pytest.raises(ValueError, match=r"rows\.csv, line 1, column 1: .* looks like data.*columns="):
        read(path)


def test_a_first_row_with_gaps_is_no_title_in_a_file_with_no_header():
    assert read(save("bob,\namy,3\nzoe,4\n"), columns=["name", "age"])["name"] == ["bob", "amy", "zoe"]


def test_a_type_that_shows_far_down_or_in_another_file_decides_the_column():
    save("a,b,c,d\n" + "1,2,3,\n" * 100_000 + "1.5,x,3,4\n", "part-1.csv")
    save("a,b,c,d\n1,2,,5\n", "part-2.csv")
    with pytest.raises(ValueError, match=r"part-1.csv, line 100002, column 'b': 'x' is not a plain number"):
        read("part-*.csv")
    found = read("part-*.csv", types={"b": "string"})
    assert repr([found[name][0] for name in "abcd"]) == "[1.0, '2', 3.0, 'nan']" and found["a"][-2] == 1.5


def test_digits_that_a_number_would_lose_stay_text_and_so_does_namibia():
    text = "zip,card,country,n\n01234,123456789012345678901,NA,1\n99999,1,DE,2\n"
    assert read(save(text)) == {
        "zip": ["01234", "99999"],
        "card": ["123456789012345678901", "1"],
        "country": ["NA", "DE"],
        "n": [1, 2],
    }


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("a,b\n1,2\n3,4\n5\n6,7\n", "line 4: column 'b' is missing"),
        ("a,b\n1,2\n3,4\n5,6,7\n", "line 4: column 3 is extra"),
        ('a,b\n1,x\n2,"open\n3,y\n', "line 3: .*quote"),
        ("a,a\n1,2\n", "line 1: column 'a' appears twice"),
        ("a;b\n1,234;x\n2,500;y\n", "line 2, column 'a': '1,234' could have a decimal comma"),
        ("a,b;c\nx,y;z\n", "line 1: both .* could be the separator"),
        ("mass,size\nkg,m\n1,2\n3,4\n", "line 2, column 'mass': 'kg' stands above numbers"),
        ("a\nZoë\n".encode() + "Zoë\n".encode("latin-1"), "line 3: this is not UTF-8"),
        (gzip.compress(CLEAN.encode() * 50)[:-20], "truncated"),
        (b"PAR1 and no more", "truncated"),
        ("", "is empty"),
        ("a,b\n", "has no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_is_ambiguous_or_broken_is_an_error_with_its_place(content, complaint):
    with pytest.raises(ValueError, match=f"rows.csv.*{complaint}"):
        read(save(content))


@pytest.mark.parametrize("seed", range(10))
def test_random_tables_survive_random_dialects(seed):
    chance = random.Random(seed)
    texts = ["x" + "".join(chance.choices("ab ,;\t|\"'\né", k=chance.randrange(6))) for _ in range(40)]
    table = {
        "n": [chance.randrange(-99, 99) for _ in texts],
        "text": texts,
        "x": [chance.randrange(99) / 4 + 0.125 for _ in texts],
    }
    with open("rows.csv", "w", newline="", encoding=chance.choice(["utf-8", "utf-8-sig", "latin-1"])) as file:
        dialect = {"delimiter": chance.choice(",;\t|"), "lineterminator": chance.choice(["\n", "\r\n"])}
        csv.writer(file, **dialect).writerows([table, *zip(*table.values(), strict=True)])
    assert read("rows.csv", encoding=file.encoding) == table


@vacate.stage(preload=["tensorflow_transform.beam"])
def write_typed_files():
    import pyarrow as pa
    import pyarrow.parquet
    import tensorflow as tf

    table = {"id": ROWS["id"], "size (m)": [1.5, None, -2000.0, 7.0], "name": ROWS["name"]}
    pyarrow.parquet.write_table(pa.table(table), "rows.parquet")
    pyarrow.parquet.write_table(pa.table({"tags": [["a", "b"], []], "pair": [[1, 2], [3, 4]]}), "lists.parquet")
    for name, compression in (("rows.tfrecord", ""), ("rows.gz", "GZIP")):
        with tf.io.TFRecordWriter(name, compression) as writer:
            for number, size, text in zip(*table.values(), strict=True):
                features = (example := tf.train.Example()).features.feature
                features["id"].int64_list.value.append(number)
                features["name"].bytes_list.value.append(text.encode())
                if size:
                    features["size (m)"].float_list.value.append(size)
                writer.write(example.SerializeToString())


def test_parquet_and_tfrecords_give_the_same_rows_as_csv():
    write_typed_files()
    assert read("rows.parquet") == read("rows.tfrecord") == read("rows.gz") == ROWS
    assert read("lists.parquet") == {"tags": [["a", "b"], []], "pair": [[1, 2], [3, 4]]}
    assert read({"train": "rows.parquet", "eval": ["rows.gz", save(CLEAN)]})["id"] == ROWS["id"] * 3
    with pytest.raises(ValueError, match="not a sound file"):
        read(save(Path("rows.tfrecord").read_bytes()[:-5], "cut.tfrecord"))


def test_a_feature_spec_or_a_schema_chooses_columns_types_and_defaults():
    def spec(tf):
        return {"id": tf.io.FixedLenFeature([], tf.string), "size (m)": tf.io.FixedLenFeature([], tf.float32, 0.5)}

    def schema(tf):
        from tensorflow_transform.tf_metadata import schema_utils

        return schema_utils.schema_from_feature_spec({"id": tf.io.FixedLenFeature([], tf.float32)})

    assert read(save(CLEAN), spec) == {"id": ["1", "2", "3", "4"], "size (m)": [1.5, 0.5, -2000.0, 7.0]}
    assert repr(read("rows.csv", schema)) == "{'id': [1.0, 2.0, 3.0, 4.0]}"
    for name, complaint in {
        "name": "line 2, column 'name': 'Zoë' is not a plain number",
        "age": "has no column 'age'",
    }.items():
        with pytest.raises(ValueError, match=complaint):
            read("rows.csv", lambda tf, name=name: {name: tf.io.FixedLenFeature([], tf.int64)})


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ("none-*.csv", "no file matches"),
        ("abfs://bucket/a.csv", "Install adlfs"),
        ({}, "must be a path"),
        ([3], "save it as a file"),
    ],
)
def test_inputs_that_name_no_file_are_refused(inputs, complaint):
    with pytest.raises((OSError, ValueError, TypeError), match=complaint):
        vacate.tft.transform(print, inputs)
