"""A gap never spoils what is learned, and people can see what was: in a notebook, a report and a shell."""

from pathlib import Path

import pyarrow.parquet
import pytest

from support import cli, write
from tables import save
from vacate.tft import transform

pytestmark = pytest.mark.xdist_group("tensorflow")


def scaled(inputs):
    import tensorflow_transform as tft

    return {"x": tft.scale_to_0_1(inputs["x"])}


def test_a_gap_that_would_spoil_an_analyser_is_an_error_that_names_fill():
    with pytest.raises(
        ValueError, match=r"column 'x' has gaps, first at rows.csv, line 3.*scale_to_0_1.*fill={'x': 0}"
    ):
        transform(scaled, save("n,x\n1,1\n2,\n3,3\n"))

    def as_integers(inputs):
        import tensorflow as tf

        return scaled({"x": tf.cast(inputs["x"] * 2, tf.int64)})

    with pytest.raises(ValueError, match=r"column 'x' has gaps.*fill="):
        transform(as_integers, "rows.csv")


def test_analysers_that_leave_gaps_out_and_functions_that_fill_them_go_on():
    def coping(inputs):
        import tensorflow as tf
        import tensorflow_transform as tft

        x, words = inputs["x"], inputs["<b>"]
        tft.vocabulary(words, vocab_filename="counted", store_frequency=True, file_format="tfrecord_gzip")
        filled = tf.where(tf.math.is_nan(x), tft.mean(x), x)
        return scaled({"x": filled}) | {"bucket": tft.bucketize(x, 2), "word": tft.compute_and_apply_vocabulary(words)}

    rows = "1,a b\n" + ",a b\n" * 5 + "2,c\n6,\n"
    data = transform(coping, {"train": save("x,<b>\n" + rows), "none": save("x,<b>\n", "none.csv")}, output="parquet")
    assert data.table()["x"].to_pylist() == pytest.approx([0, *[0.4] * 5, 0.2, 1])
    assert data.table("none").schema == data.table().schema and not data.table("none")
    unnamed = "vocab_compute_and_apply_vocabulary_vocabulary"  # its column has two, so it names neither
    assert data.vocabularies == {"counted": ["a b", "c", ""], unnamed: ["a b", "c"]}
    page = data._repr_html_().replace("</td><td>", "|")
    for row in (
        "rows|8|0",
        "gaps in x|5|0",
        "gaps in &lt;b&gt;|1|0",
        "x|mean|mean|3<",
        "scale_to_0_1|minimum|1<",
        "maximum|6<",
        "boundaries|2<",
        "vocabulary size|2<",
    ):
        assert row in page


def test_a_job_from_a_shell_splits_publishes_and_is_in_the_report():
    write(
        "features.py",
        """
        def scaled(inputs):
            import tensorflow_transform as tft
            return {"id": inputs["id"] + 0, "x": tft.scale_to_0_1(inputs["x"])}
    """,
    )
    save("id,x\n" + "".join(f"{n},{n or ''}\n" for n in range(100)) + "sum,1\n")
    flags = ["--output", "parquet", "--publish-to", "out", "--split", "fit=0.1", "--split", "rest=0.9", "--fill", "x=0"]
    done = cli("transform", "features.py:scaled", "rows.csv", *flags)
    assert done.returncode == 0 and "transformed 100 of 100 rows" in done.stderr and "outputs are in out" in done.stdout
    fit, rest = (pyarrow.parquet.read_table(f"out/splits/{name}").to_pydict() for name in ("fit", "rest"))
    assert sorted(fit["id"] + rest["id"]) == list(range(100))
    low, high = min(fit["id"]), max(fit["id"])
    assert (low, high) != (0, 99) and rest["x"] == pytest.approx([(n - low) / (high - low) for n in rest["id"]])
    assert cli("report").returncode == 0
    assert f"<td>maximum</td><td>{high}</td>" in Path("vacate-report.html").read_text()

    for arguments, complaint in (
        (["features.py"], "defines no function 'preprocessing_fn'"),
        (["features.py", "--fill", "x"], "equals sign"),
    ):
        refused = cli("transform", *arguments, "rows.csv")
        assert refused.returncode == 2 and complaint in refused.stderr
