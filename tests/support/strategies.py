"""What the property-based tests draw."""

from hypothesis import strategies as st

from atom_core.kernels.interface import FLOAT_DTYPES
from tests.support.kernels.tensors import QUANTIZED

dtypes = st.sampled_from(FLOAT_DTYPES)
storages = st.sampled_from([*FLOAT_DTYPES, *QUANTIZED])
seeds = st.integers(0, 2**31)
# (query tokens, tokens already cached) for each request
ragged_requests = st.lists(
    st.tuples(st.sampled_from([0, 1, 1, 1, 2, 3]) | st.integers(0, 80), st.integers(0, 60) | st.integers(0, 900)),
    max_size=4,
)
page_sizes = st.sampled_from([1, 3, 16, 64])
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-3, 40)
    | st.floats(-3, 40)
    | st.sampled_from([float("nan"), 10**30, "", "yarn"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "factor", "dtype"]), inner),
    max_leaves=4,
)
