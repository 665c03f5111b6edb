"""One input is divided by a hash of each row, which nothing else in the data can change."""

import json

import pytest

import vacate.tft
from tables import ids_by_split, parquet, save

pytestmark = pytest.mark.xdist_group("tensorflow")
SHARES = {"train": 0.7, "eval": 0.2, "test": 0.1}
ROWS = [(n, n % 50, f"w{n % 7}") for n in range(2000)]


def as_csv(rows, name="rows.csv", pattern="{0},{1},{2}", header="id,user,word"):
    return save(f"{header}\n" + "".join(pattern.format(*row) + "\n" for row in rows), name)


def test_a_row_keeps_its_split_whatever_is_added_reordered_or_saved_another_way():
    first = ids_by_split(as_csv(ROWS), split=SHARES)
    assert sorted(n for ids in first.values() for n in ids) == list(range(2000))
    assert {name: len(ids) / 2000 for name, ids in first.items()} == pytest.approx(SHARES, abs=0.03)
    assert first["test"][:5] == [2, 16, 18, 34, 36]  # a later release must not move rows either
    ids, users, words = zip(*ROWS, strict=True)
    for inputs in (
        [
            save("id,user,word\n9000,,new\n", "new.csv"),
            as_csv(ROWS[::-1], pattern="{2};{1}.0;{0}", header="word;user;id"),
        ],
        parquet(id=ids, user=list(map(float, users)), word=words, __index_level_0__=ids[::-1]),
        [as_csv(ROWS[:9], "day=1/a.csv"), as_csv(ROWS[9:], "day=2/a.csv")],
        as_csv(ROWS, "numbered.csv", "{1},{0},{1},{2}", ",id,user,word"),
        save(
            "".join(json.dumps({"id": n, "user": user, "word": word, "x": None}) + "\n" for n, user, word in ROWS),
            "rows.jsonl",
        ),
    ):
        again = ids_by_split(inputs, split=SHARES)
        assert {name: sorted(set(ids) - {9000}) for name, ids in again.items()} == first


def test_rows_that_agree_in_split_by_stay_together():
    found = ids_by_split(as_csv(ROWS), split=SHARES, split_by="user")
    users = [{n % 50 for n in ids} for ids in found.values()]
    assert all(users) and sum(map(len, users)) == 50
    with pytest.raises(ValueError, match=r"split_by names the column 'User', and rows.csv has only 'id', 'user'"):
        ids_by_split("rows.csv", split=SHARES, split_by=["User"])


@pytest.mark.parametrize(
    ("inputs", "more", "complaint"),
    [
        ("rows.csv", {"split": {"train": 90, "eval": 10}}, "add up to 1"),
        ("rows.csv", {"split_by": "id"}, "needs the splits' shares"),
        ({"train": "rows.csv"}, {"split": SHARES}, "one or the other"),
        ("rows.csv", {"output": "csv"}, "'tfrecord' or 'parquet'"),
        ("rows.csv", {"skip_rows": -1}, "0 or more"),
    ],
)
def test_bad_arguments_name_the_remedy(inputs, more, complaint):
    save("id\n1\n")
    with pytest.raises(ValueError, match=complaint):
        vacate.tft.transform(dict, inputs, **more)
