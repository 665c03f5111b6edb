"""Data that could be misread in silence gives the right values, or a message that names the cause."""

import datetime
import decimal
import gzip
import json

import pyarrow as pa
import pytest

import vacate
from tables import parquet, read, save

pytestmark = pytest.mark.xdist_group("tensorflow")

IDS = [123456789, None, 123456791]
WITH_A_GAP = {
    "csv": lambda: save("id,x\n123456789,a\n,b\n123456791,c\n"),
    "csv from pandas": lambda: save("id,x\n123456789.0,a\n,b\n123456791.0,c\n"),
    "csv with nan": lambda: save("id,x\n123456789,a\nnan,b\n123456791,c\n"),
    "parquet": lambda: parquet(id=IDS),
    "parquet from pandas": lambda: parquet(id=[123456789.0, float("nan"), 123456791.0]),
    "decimals": lambda: parquet(id=[one and decimal.Decimal(one) for one in IDS]),
    "json": lambda: save('{"id": 123456789}\n{}\n{"id": 123456791}\n'),
    "arrow": lambda: pa.table({"id": IDS}),
}


@pytest.mark.parametrize("kind", WITH_A_GAP)
def test_ids_are_never_merged_and_each_remedy_works(kind):
    given = WITH_A_GAP[kind]()
    remedies = r"types={'id': 'int64'} keeps it exact, with fill={'id': -1} for its gaps; types={'id': 'float32'}"
    with pytest.raises(ValueError, match=f"(rows|Table).*(line|row) [12], column 'id': 123456789.*{remedies}"):
        read(given)
    assert repr(read(given, types={"id": "int64"}, fill={"id": -1})["id"]) == "[123456789, -1, 123456791]"
    assert read(given, types={"id": "float32"})["id"] == [123456792, "nan", 123456792]
    with pytest.raises(ValueError, match=r"is missing.*fill="):
        read(given, types={"id": "int64"})


def test_fill_alone_keeps_integers_and_fills_nan_and_text(caplog):
    path = save("id,x,word\n123456789,1.5,a\n,nan,\n")
    found = read(path, fill={"id": -1, "x": 0, "word": "none"})
    assert repr(found) == "{'id': [123456789, -1], 'word': ['a', 'none'], 'x': [1.5, 0.0]}" and not caplog.text
    assert read(parquet(n=[[1, None], [3, 4]]), fill={"n": 0}) == {"n": [[1, 0], [3, 4]]}


@pytest.mark.parametrize(
    "inputs",
    [
        lambda: {"train": parquet(t=[123456789]), "eval": parquet("eval.parquet", t=pa.array([None], pa.int64()))},
        lambda: parquet(t=[1700000000.0, 1700000001.0]),
        lambda: parquet(t=[1700000000.25, 1700000001.5]),
        lambda: parquet(t=[[123456789, None]]),
        lambda: save("t\n0.5\n123456789\n"),
        lambda: save("t;u\n123.456.789;1,5\n;2\n"),
    ],
)
def test_no_other_conversion_merges_whole_numbers(inputs):
    with pytest.raises(ValueError, match=r"column 't'.*would become float32"):
        read(inputs())


def test_what_float32_keeps_is_read_as_before_with_a_notice_for_each_column_with_gaps(caplog):
    found = read(save("n,big,word,full\n16777216,1.5e10,a,1\n,6.022e23,,2\n1073741824,0.1234567891,b,3\n"))
    assert found["n"] == [2**24, "nan", 2**30] and found["big"] == pytest.approx([1.5e10, 6.022e23, 0.1234567891])
    first, second = caplog.messages
    assert "'n' has gaps, first at rows.csv, line 3" in first and "fill={'n': 0}" in first
    assert "'word' has gaps" in second


@pytest.mark.parametrize(
    ("inputs", "settings", "complaint"),
    [
        ("a\n1.5\n", {"types": {"a": "int64"}}, r"line 2, column 'a': 1.5 is not an integer"),
        ("a\n99999999999999999999\n", {"types": {"a": int}}, "too long for int64"),
        ("age\n1\n", {"types": {"agee": "float32"}}, "did you mean 'age'"),
        ("a\n1\n", {"types": {"a": "float64"}}, "Transform has 'int64', 'float32' and 'string'"),
        ("a\n1\n", {"fill": {"a": "x"}}, "the column is int64"),
        ("a\nx\n", {"fill": {"a": 0}}, "the column is string"),
        ("a\n1\n", {"encoding": "utf-9"}, "is not known"),
        ('{"a": 1}\n\n{"a": "x"}\n', {}, "line 3: .*changed from number to string"),
        ('{"a": 1}\n{"a": \n', {}, "line 2: .* is not a whole JSON object"),
        ('[{"a": 1},\n{"a": 2}]', {}, "line 1: .*lines=True"),
        ('# exported today\n{"a": 1}\n', {}, "line 1: '# exported today' is not a whole JSON object"),
        ('{\n "a": 1\n}\n', {}, "line 1: .*lines=True"),
    ],
)
def test_bad_settings_and_bad_json_name_the_cause(inputs, settings, complaint):
    with pytest.raises(ValueError, match=complaint):
        read(save(inputs), **settings)


def test_types_settle_a_column_and_huge_unsigned_numbers_are_refused():
    found = read(save("age,zip,n\n1,01234,7\n"), types={"age": "float32", "zip": "int64", "n": "string"})
    assert repr(found) == "{'age': [1.0], 'n': ['7'], 'zip': [1234]}"
    with pytest.raises(ValueError, match="18446744073709551615 is not an integer that int64 can hold"):
        read(parquet(n=pa.array([2**64 - 1], pa.uint64())))


def test_a_timestamp_has_the_right_date_and_one_text_whatever_its_unit():
    last, exact = datetime.datetime(9999, 12, 31), datetime.datetime(2026, 1, 2, 3, 4, 50, 250_000)
    spark = parquet(options={"use_deprecated_int96_timestamps": True, "store_schema": False}, t=[last, exact])
    assert read(spark) == {"t": ["9999-12-31 00:00:00", "2026-01-02 03:04:50.25"]}
    whole = exact.replace(microsecond=0)
    table = {unit: pa.array([whole], pa.timestamp(unit, "UTC")) for unit in ("s", "ms", "us", "ns")}
    assert read(pa.table(table)) == {unit: ["2026-01-02 03:04:50Z"] for unit in table}


def test_sequence_examples_are_refused_by_name_and_examples_read_without_a_warning(capfd, caplog):
    @vacate.stage(preload=["tensorflow_transform.beam"])
    def write():
        import tensorflow as tf

        record = tf.train.SequenceExample()
        record.context.feature["id"].int64_list.value.append(1)
        with tf.io.TFRecordWriter("plain") as plain, tf.io.TFRecordWriter("sequences") as sequences:
            plain.write(record.SerializeToString()), sequences.write(record.SerializeToString())
            record.feature_lists.feature_list["clicks"].feature.add().int64_list.value.append(2)
            sequences.write(record.SerializeToString())

    write()
    assert read("plain") == {"id": [1]} and "deprecated" not in capfd.readouterr().err + caplog.text
    with pytest.raises(ValueError, match=r"tf.SequenceExample.*'clicks'"):
        read("sequences")
    assert read("sequences", lambda tf: {"id": tf.io.FixedLenFeature([], tf.int64)}) == {"id": [1, 1]}


@pytest.mark.parametrize("given", ["data", "data/**/*.*", "data/*/*/*"])
def test_hive_partitions_are_columns(given):
    parquet("data/year=2025/city=New%20York/part-0.parquet", x=[1])
    save("x\n2\n", "data/year=2026/city=__HIVE_DEFAULT_PARTITION__/part-0.csv")
    save("", "data/year=2025/city=New%20York/_SUCCESS")
    assert read(given) == {"x": [1, 2], "year": [2025, 2026], "city": ["New York", ""]}


def test_a_folder_that_the_path_names_is_a_column_only_if_it_varies_or_is_asked_for():
    one, other = (parquet(f"seed={seed}/rows.parquet", x=[0]) for seed in (1, 2))
    assert read(one) == read("seed=1") == {"x": [0]}
    assert read({"train": one, "eval": other})["seed"] == [1, 2]
    assert read("seed=1", types={"seed": "string"})["seed"] == ["1"]


RECORDS = [{"day": "2026-01-02", "user": {"name": "Zoë", "age": 3}, "tags": [{"id": 1}, {"id": 2}]}, {"tags": []}]
LINES = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in RECORDS)


@pytest.mark.parametrize(
    "content",
    [
        LINES,
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.rstrip(),
        gzip.compress(LINES.encode()),
    ],
    ids=["clean", "Notepad", "PowerShell", "no last line end", "gzip"],
)
def test_json_lines_and_struct_fields(content):
    expected = {"day": ["2026-01-02", ""], "user.name": ["Zoë", ""], "user.age": [3, "nan"], "tags.id": [[1, 2], []]}
    assert read(save(content)) == expected == read(pa.Table.from_pylist(RECORDS))


def test_json_with_one_key_and_a_key_or_type_that_comes_late():
    found = read(save('{"a": 1, "s": null}\n' * 80_000 + '{"a": 0.5, "s": {"b": "x"}}\n'))
    assert {name: cells[-2:] for name, cells in found.items()} == {"a": [1.0, 0.5], "s.b": ["", "x"]}
    assert read(save('{"text": "a, b"}\n{"text": "c"}\n')) == {"text": ["a, b", "c"]}


def test_a_column_that_cannot_be_read_stops_the_job_only_if_it_is_used():
    path = parquet(x=[1, 2, 3], id=IDS, wait=[datetime.timedelta(1)] * 3, deep=[[[1]]] * 3, __index_level_0__=[4, 5, 6])

    def without_them(inputs):
        return {name: one for name, one in inputs.items() if name not in ("id", "wait", "deep")}

    assert read(path, using=without_them) == {"x": [1, 2, 3]}
    for name, complaint in {"id": "would become float32", "wait": "no feature type for duration"}.items():
        with pytest.raises(ValueError, match=f"column '{name}'.*{complaint}"):
            read(path, using=lambda inputs, name=name: {"y": inputs[name] * 2.0})


def test_partition_values_never_merge_and_sparks_temporary_folder_is_no_data():
    for name in ("zip=007/month=01", "zip=7/month=12", "_temporary/zip=7/month=12"):
        save("x\n1\n", f"data/{name}/a.csv")
    assert read("data/**/*.csv") == {"zip": ["007", "7"], "month": [1, 12], "x": [1, 1]}


@pytest.mark.parametrize(("other", "kind"), [("12345678901234567891", "string"), ("1.0", "int64"), ("2" * 20, None)])
def test_json_numbers_that_arrow_would_round_are_refused(other, kind):
    with pytest.raises(ValueError, match=r"line 1, column 'id': .*Write it in quotes"):
        read(save(f'{{"id": 9007199254740993}}\n{{"id": {other}}}\n'), types=kind and {"id": kind})


def test_large_amounts_of_money_get_only_a_notice_and_ids_in_separate_files_do_not_merge(caplog):
    assert read(parquet(x=[decimal.Decimal("25000000.55")])) == {"x": [25000000]} and "is rounded" in caplog.text
    with pytest.raises(ValueError, match="would become float32"):
        read([save("x\n123456790.0\n", "a.csv"), save("x\n123456792.0\n", "b.csv")])
