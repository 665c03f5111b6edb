"""Text with one sensible reading gets it. Text with two is an error that names the argument, and that settles it."""

import pytest

from tables import read, save

pytestmark = pytest.mark.xdist_group("tensorflow")


@pytest.mark.parametrize("last", ["sum,2", "Grand total:,7"])
def test_a_last_row_that_may_be_a_total_is_never_dropped_unasked(last):
    path = save(f"op,arity\nneg,1\nabs,1\n{last}\n,\n")
    with pytest.raises(ValueError, match=r"line 4: .* may be a row of totals.*skip_footer=1.*skip_footer=0"):
        read(path)
    assert read(path, skip_footer=1) == {"op": ["neg", "abs"], "arity": [1, 1]}
    assert read(path, skip_footer=0)["op"] == ["neg", "abs", last.partition(",")[0]]


def test_a_first_line_that_may_be_the_header_is_never_skipped_unasked():
    path = save("text,,\nhello,a,b\nworld,c,d\n")
    with pytest.raises(ValueError, match=r"line 1: 'text,,' may be a title.*skip_rows=1.*skip_rows=0"):
        read(path)
    assert read(path, skip_rows=0) == {"text": ["hello", "world"], "column_2": ["a", "c"], "column_3": ["b", "d"]}
    assert read(path, skip_rows=1) == {"hello": ["world"], "a": ["c"], "b": ["d"]}
    with pytest.raises(ValueError, match="line 1: 'review' may be a title"):
        read(save("review\nGood, cheap, fast\nBad, slow, ugly\n"))
    assert read("rows.csv", skip_rows=0, separator="|") == {"review": ["Good, cheap, fast", "Bad, slow, ugly"]}


def test_a_total_above_a_note_or_below_late_words_is_asked_about():
    with pytest.raises(ValueError, match=r"line 4: .*skip_footer=2"):
        read(save("firm,n\na,1\nb,2\nTotal,3\nSource: us,\n"))
    with pytest.raises(ValueError, match="line 253: 'total,7' may be"):
        read(save("token,n\n" + "1,1\n" * 250 + "word,1\ntotal,7\n"))


@pytest.mark.parametrize(
    ("cells", "readings"),
    [
        ("1.200 950", {"float32": [pytest.approx(1.2), 950], "int64": [1200, 950]}),
        ("101_202 7", {"string": ["101 202", "7"], "int64": [101202, 7]}),
    ],
)
def test_digits_in_groups_with_two_meanings_are_settled_by_types(cells, readings):
    path = save("place;x\n" + "".join(f"a;{cell.replace('_', ' ')}\n" for cell in cells.split()))
    with pytest.raises(ValueError, match=r"line 2, column 'x': .*could be.*types"):
        read(path)
    assert {kind: read(path, types={"x": kind})["x"] for kind in readings} == readings


def test_notes_above_and_below_are_left_out_by_count_and_lines_keep_their_numbers():
    path = save('Made by: me, today\n\nsay "no\na;b\n1;x\n2;y\n\nSource: us\nAll rights; and more; too\n\n')
    assert read(path, skip_rows=3, skip_footer=2) == {"a": [1, 2], "b": ["x", "y"]}
    with pytest.raises(ValueError, match=r"line 8: .*skip_footer="):
        read(path, skip_rows=3)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1 200,50", "7"], [1200.5, 7]),
        (["\N{MINUS SIGN}1\xa0234\xa0567", "12"], [-1234567, 12]),
        (["1'234.5", "0.5"], [1234.5, 0.5]),
    ],
)
@pytest.mark.parametrize("separator", ",;")
def test_spaces_and_apostrophes_between_thousands_are_numbers(cells, numbers, separator):
    path = save(f"n{separator}x\n" + "".join(f'1{separator}"{cell}"\n' for cell in cells))
    assert repr(read(path)["x"][0]) == repr(numbers[0]) and read(path)["x"] == numbers


@pytest.mark.parametrize(
    "cells",
    [["1.5", "#DIV/0!", "3"], ["2", "?", "?"], ["1", "#REF!", "#NAME?"], ["$1", "$1,200", "$7"], ["4%", "5%", "6%"]],
)
def test_numbers_never_turn_into_text_unasked(cells):
    path = save("n;x\n" + "".join(f"1;{cell}\n" for cell in cells))
    with pytest.raises(ValueError, match=r"line [23], column 'x': .*types={'x': 'string'}"):
        read(path, using=lambda inputs: {"y": inputs["x"] * 2})
    assert read(path, using=lambda inputs: {"y": inputs["n"] * 2}) == {"n": [1, 1, 1]}
    assert read(path, types={"x": "string"})["x"] == cells


def test_a_word_in_one_file_does_not_turn_another_files_numbers_into_text():
    with pytest.raises(ValueError, match=r"eval.csv, line 2, column 'x': '#REF!'"):
        read({"train": save("n,x\n1,1\n2,2\n"), "eval": save("n,x\n3,#REF!\n", "eval.csv")})


def test_ordinary_text_is_text_with_no_notice(caplog):
    rows = "02.01.2026,12A,5 Main Street,10.0.0.1,12:30,1984\n" + "".join(
        f"a,b,c,d,e,{one}\n" for one in ("Emma", "It")
    )
    assert read(save("day,seat,street,address,time,book\n" + rows))["book"] == ["1984", "Emma", "It"]
    assert not caplog.text


def test_a_gap_in_a_table_of_one_column_is_a_row():
    assert read(save('x\n1\n""\n3\n')) == {"x": [1, "nan", 3]}
    assert read(save("x\n1\n\n3\n"), fill={"x": 2}) == {"x": [1, 2, 3]}
    assert read(save("x,y\n1,1\n,\n"), fill={"x": 2, "y": 0}) == {"x": [1, 2], "y": [1, 0]}


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        (["Москва", "Казань"], "cp1251"),
        (["東京", "大阪"], "shift_jis"),
        (["Łódź", "Wrocław", "Białystok", "Częstochowa"], "cp1250"),
        (["São Paulo"], "cp1252"),
        (["€5 a day", "ok 😊"], "utf-16"),
        (["+AGE- ~{ab~}"], "ascii"),
    ],
)
def test_text_is_read_as_it_was_written_wherever_it_begins(words, encoding):
    for before in (0, 30_000):
        text = "n,city\n" + "1,plain\n" * before + "".join(f"2,{word}\n" for word in words)
        assert read(save(text.encode(encoding)))["city"][before:] == words


def test_bytes_that_make_sense_in_two_encodings_are_an_error_that_shows_both():
    path = save("n,name\n1,España\n2,Muñoz\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"may say '1,Espa[ńñ]a' or '1,Espa[ńñ]a'.*encoding='Windows-1252'"):
        read(path)
    assert read(path, encoding="Windows-1252")["name"] == ["España", "Muñoz"]
    assert read(save("n,x\n1,y\n".encode("utf-16-le")), encoding="utf-16-le") == {"n": [1], "x": ["y"]}


@pytest.mark.parametrize("word", ["Αθήνα", "나", "Zoë", "Le café est très bon à Paris et nous aimons la ville"])
@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (20_000, 3), (0, 20_000)])
def test_utf8_with_one_stray_byte_is_an_error_that_names_its_line(word, before, after):
    row = f"1,{word}\n".encode()
    with pytest.raises(ValueError, match=f"rows.csv, line {before + 2}: this is not UTF-8.*encoding="):
        read(save(b"n,city\n" + row * before + b"2,x\xe9\n" + row * after))
