"""Any value that a file might hold, for the property tests."""

from hypothesis import strategies as st

JSON = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from(["size", "counts", "id"]), inner),
    max_leaves=8,
)
TOML_VALUES = st.recursive(
    st.sampled_from(["1", "-1", "0.5", "nan", "true", '"a"', '""', '"\\u0000"', "1979-05-27", "{}"]),
    lambda inner: st.lists(inner, max_size=3).map(lambda v: f"[{', '.join(v)}]") | inner.map(lambda v: f"{{a = {v}}}"),
    max_leaves=5,
)
