"""Inputs where they lie: frames, and URLs on a real S3-compatible server and a web server."""

import functools
import gzip
import http.server
import json
import logging
import sys
import threading
import traceback
from pathlib import Path

import fsspec
import pytest

import jobs
import vacate
from support import free_port, get, wait_for
from tables import parquet, read, save
from vacate.tft import transform

pytestmark = pytest.mark.xdist_group("tensorflow")
SECRET = "very-secret-key"


def identity(inputs):
    return dict(inputs)


def frames():
    import pandas as pd

    table = {"n": [9, 1, 2], "word": pd.Categorical(["z", "a", None]), "tags": [[], ["x"], ["x", "y"]]}
    return pd.DataFrame(table).iloc[[1, 2]]  # its index is no longer the rows' numbers


def test_pandas_polars_and_arrow_give_the_same_rows():
    def kinds():
        import polars as pl
        import pyarrow as pa

        frame = frames()
        frame.to_parquet("rows.parquet")
        polars, table = pl.from_pandas(frame), pa.table(frame)
        return [frame, frame.set_index("n"), "rows.parquet", polars, polars.lazy(), table, pa.table(polars)]

    assert read(kinds) == {"n": [1, 2] * 7, "word": ["a", ""] * 7, "tags": ["x", ["x", "y"]] * 7}


def test_a_frame_from_an_earlier_stage_with_a_mixed_column_that_is_not_used():
    made = vacate.stage(lambda: frames().assign(junk=[1, "x"])).bind()
    data = vacate.run(transform.bind(lambda inputs: {"n": inputs["n"] + 1}, {"train": made})).value
    assert vacate.stage(jobs.columns_of)(data) == {"n": [2, 3]}
    with pytest.raises(ValueError, match=r"DataFrame of split 'train', column 'junk'.*astype"):
        read(lambda: frames().assign(junk=[1, "x"]))


def test_a_file_url():
    save("n\n1\n", "my data/rows.csv")
    folder = Path("my data").absolute()
    assert read([folder.as_uri(), f"file://{folder}/*.csv"]) == {"n": [1, 1]}


@pytest.fixture
def s3(program, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    port = free_port()
    program([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], stdout=-3, stderr=-3)

    def is_up():
        try:
            return get(f"http://127.0.0.1:{port}")
        except OSError:
            return False

    wait_for(is_up)
    options = {"key": "someone", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{port}"}
    store = fsspec.filesystem("s3", **options, skip_instance_cache=True)
    store.mkdir("bucket")
    return store, options


def test_s3_files_globs_and_partitioned_folders(s3):
    store, options = s3
    store.put(parquet(n=[1]), "bucket/data/day=1/part.parquet")
    store.pipe({"bucket/data/day=2/part.csv": b"n\n2\n", "bucket/data/_SUCCESS": b"", "bucket/bad.csv": b"a,a\n1,2\n"})
    for given in ("s3://bucket/data", "s3://bucket/data/", "s3://bucket/data/**", "s3://bucket/data/*/part.*"):
        assert read(given, storage_options=options) == {"n": [1, 2], "day": [1, 2]}
    with pytest.raises(ValueError, match=r"^s3://bucket/bad.csv, line 1"):
        read("s3://bucket/bad.csv", storage_options=options)
    with pytest.raises(FileNotFoundError, match=r"no file matches 's3://bucket/none\*'"):
        read("s3://bucket/none*", storage_options=options)


def test_one_s3_object_is_read_with_no_right_to_list_its_bucket(monkeypatch):
    class Store(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path == "/bucket/rows.csv" else self.send_error(403)

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save("n\n1\n", "bucket/rows.csv")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Store) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"key": "someone", "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        try:
            assert read("s3://bucket/rows.csv", storage_options=options) == {"n": [1]}
        finally:
            server.shutdown()


def test_an_object_that_is_stored_with_gzip_as_its_encoding_is_read_whole(s3):
    rows = b"n\n" + b"1\n" * 5000
    packed = gzip.compress(rows)

    class Gcs(http.server.BaseHTTPRequestHandler):
        """As GCS does, it lists the packed size, and ignores a range for such an object."""

        def do_GET(self):
            listed = {"name": "rows.csv", "bucket": "bucket", "size": len(packed), "contentEncoding": "gzip"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(rows if "alt=media" in self.path else json.dumps(listed).encode())

    s3[0].pipe("bucket/rows.csv", packed, ContentEncoding="gzip")
    assert read("s3://bucket/rows.csv", storage_options=s3[1]) == {"n": [1] * 5000}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gcs) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"token": "anon", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        try:
            assert read("gs://bucket/rows.csv", storage_options=options) == {"n": [1] * 5000}
        finally:
            server.shutdown()


def test_resume_follows_the_etag_and_no_secret_is_kept_or_shown(s3, caplog, capfd):
    store, options = s3
    caplog.set_level(logging.DEBUG, "vacate")

    def status(**changes):
        node = transform.bind(identity, "s3://bucket/*.csv", storage_options=options | changes)
        return vacate.run(node, resume=True).report.status

    store.pipe("bucket/rows.csv", b"n\n1\n")
    assert [status(), status(secret="rotated")] == ["succeeded", "reused"]
    store.pipe("bucket/rows.csv", b"n\n2\n")
    assert status() == "succeeded"
    with pytest.raises(OSError, match="cannot be read") as raised:
        status(endpoint_url=SECRET)
    shown = "".join([*traceback.format_exception(raised.value), caplog.text, *capfd.readouterr()])
    kept = b"".join(path.read_bytes() for path in Path(".vacate").rglob("*") if path.is_file())
    assert SECRET not in shown and SECRET.encode() not in kept


def test_a_web_server_with_no_etag_is_read_and_never_trusted(caplog, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save("n\n1\n", "site/rows.csv")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path("site").absolute())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            node = transform.bind(identity, f"{site}/rows.csv?token={SECRET}")
            assert [vacate.run(node, resume=True).report.status for _ in range(2)] == ["succeeded"] * 2
            assert "rows.csv has no version or ETag" in caplog.text and SECRET not in caplog.text
            assert read([f"{site}/*.csv", f"{site}/"]) == {"n": [1, 1]}
            with pytest.raises(FileNotFoundError, match=r"none\.csv cannot be read") as raised:
                read(f"{site}/none.csv?token={SECRET}")
            assert SECRET not in str(raised.value)
        finally:
            server.shutdown()
