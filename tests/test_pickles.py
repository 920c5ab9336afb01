"""The restricted unpickler, against Python's own."""

import collections
import datetime
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.properties import quick
from visuomotor.pickles import load_plain

NUMBERS = arrays.arrays(
    st.sampled_from(["?", "u1", "<i4", ">i8", "<f4", ">f8"]), arrays.array_shapes(min_dims=0, min_side=0)
)
LEAVES = (
    st.none() | st.integers() | st.floats() | st.text(max_size=300) | st.binary() | NUMBERS | NUMBERS.map(np.transpose)
)
DATA = st.recursive(
    LEAVES | st.integers(0, 9).map(np.int64),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.tuples(st.integers()), inner),
    max_leaves=8,
)


@quick
@given(DATA, st.integers(0, 5))
def test_plain_data_is_read_as_pickle_reads_it(value, protocol):
    np.testing.assert_equal(load_plain(pickle.dumps(value, protocol)), value)


@quick
@given(DATA, st.integers(0, 5), st.integers(0, 10**6), st.integers(0, 255))
def test_a_damaged_pickle_is_read_or_refused(value, protocol, place, byte):
    data = bytearray(pickle.dumps(value, protocol))
    with pytest.raises(ValueError):
        load_plain(bytes(data[: place % len(data)]))
    data[place % len(data)] = byte
    try:
        load_plain(bytes(data))
    except ValueError as error:
        assert str(error)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(datetime.date(2020, 1, 1)), "names datetime.date"),
        (pickle.dumps(np.load), "names numpy.load"),
        (pickle.dumps(np.array([None])), "array of 'O8'"),
        (b"cbuiltins\neval\n(V1\ntR.", "names builtins.eval"),
        (b"\x80\x04Nr" + struct.pack("<I", 2**31) + b".", "malformed"),
        (b"Np99999999999\n.", "malformed"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b".", "expected"),
    ],
)
def test_anything_else_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        load_plain(data)


def test_the_standard_librarys_dicts_become_plain_ones():
    value = [collections.OrderedDict(a=1), collections.defaultdict(list, b=[2])]
    assert [load_plain(pickle.dumps(value, protocol)) for protocol in (2, 4)] == [[{"a": 1}, {"b": [2]}]] * 2
