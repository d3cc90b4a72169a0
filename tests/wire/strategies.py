"""Values for fuzzing the parsers."""

import json

from hypothesis import strategies as st

_scalars = st.none() | st.booleans() | st.integers() | st.text(max_size=8)
json_values = st.recursive(
    _scalars | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=8,
)


def _paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _paths(value[key], (*path, key))


@st.composite
def mutations_of(draw, sample):
    """The sample with one member, at any depth, removed or replaced by any JSON."""
    root = {"value": json.loads(json.dumps(sample))}
    *parents, last = draw(st.sampled_from([("value", *path) for path in _paths(sample)]))
    holder = root
    for key in parents:
        holder = holder[key]
    if parents and draw(st.booleans()):
        del holder[last]
    else:
        holder[last] = draw(json_values | st.sampled_from([10**400, "\ud800"]))
    return root["value"]
