"""Read inputs as a job does, up to the batches that Transform gets."""

from pathlib import Path

import vacate
from vacate.tft._reading.request import checked


@vacate.stage(preload=["tensorflow_transform.beam"])
def read(inputs, spec=lambda tf: None, columns=None, separator=None, *, using=dict, **more):
    """Gives columns. `inputs` may be a function that makes them in the worker, and `using` is the preprocessing_fn."""
    import tensorflow as tf

    from vacate.tft._job import job, steps

    inputs = inputs() if callable(inputs) else inputs
    request = checked(using, inputs, feature_spec=spec(tf), columns=columns, separator=separator, **more)
    reading = job._Job(request, vacate.output_dir())._reading
    found = {column.name: [] for column in reading.layout.columns if not column.blank}
    reader = steps.ReadChunk(reading.layout.columns, 1000, "/dev/null")
    for batch in (batch for chunks in reading.chunks.values() for chunk in chunks for batch in reader.process(chunk)):
        for name, cells in found.items():
            rows = [
                [one.decode() if type(one) is bytes else one if one == one else "nan" for one in row]
                for row in batch[name].to_pylist()
            ]
            cells += [row[0] if len(row) == 1 else row for row in rows]
    return found


@vacate.stage(preload=["tensorflow_transform.beam"])
def ids_by_split(inputs, **more):
    from vacate.tft._job import job

    reading = job._Job(checked(dict, inputs, **more), vacate.output_dir())._reading
    found = {
        split: [int(float(one)) for chunk in chunks for one in chunk.read()["id"].to_pylist()]
        for split, chunks in reading.chunks.items()
    }
    assert reading.rows == {split: len(ids) for split, ids in found.items()}
    return found


def save(content, name="rows.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def parquet(name="rows.parquet", options=None, **columns):
    import pyarrow as pa
    import pyarrow.parquet

    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pa.table(columns), name, **options or {})
    return name
