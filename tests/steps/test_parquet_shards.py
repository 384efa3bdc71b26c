import datetime
import decimal
import uuid

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from riffle.kernels.buffers import value_bytes
from riffle.steps.shuffle.parquet_shards import pack_rows, unpack_rows

COLUMNS = {
    pa.null(): st.none(),
    pa.bool_(): st.booleans(),
    pa.int8(): st.integers(-128, 127),
    pa.string(): st.text(max_size=5),
    pa.large_binary(): st.binary(max_size=5),
    pa.binary(2): st.binary(min_size=2, max_size=2),
    pa.timestamp("ms", "UTC"): st.just(datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc)),
    pa.decimal128(5, 2): st.just(decimal.Decimal("1.25")),
    pa.list_(pa.float32(), 2): st.just([0.5, None]),
    pa.map_(pa.string(), pa.int64()): st.lists(st.tuples(st.text(max_size=2), st.integers(0, 9)), max_size=2),
    pa.list_(pa.struct({"a": pa.list_(pa.string()), "b": pa.null()})): st.lists(
        st.none() | st.fixed_dictionaries({"a": st.none() | st.lists(st.text(max_size=3), max_size=2)}), max_size=3
    ),
    pa.uuid(): st.just(uuid.UUID(int=7).bytes),
}


@given(st.lists(st.tuples(*(st.none() | values for values in COLUMNS.values())), min_size=2), st.randoms())
def test_rows_of_any_type_come_back_in_any_order(rows, rng):
    arrays = [pa.array(values, kind) for values, kind in zip(zip(*rows, strict=True), COLUMNS, strict=True)]
    batch = pa.record_batch(arrays, list(map(str, COLUMNS)))[1:]
    order = rng.sample(range(len(batch)), len(batch))
    data, offsets = value_bytes(pack_rows(batch).take(order))
    back = unpack_rows(data, np.diff(offsets), batch.schema)
    back.validate(full=True)
    assert back.equals(batch.take(order))
