"""Hypothesis strategies for schemas, and for values near enough to them to be valid often."""

from hypothesis import strategies as st

names = st.sampled_from(["a", "b", "é"])
counts = st.integers(0, 3)
numbers = st.sampled_from([-12, -1.5, 0, 0.25, 1, 2, 7, 100])
scalars = st.none() | st.booleans() | numbers | st.sampled_from(["", "a", "ab", "b1", '"\n', "é🦔"])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3),
    max_leaves=4,
)


def _typed(name, **keywords):
    return st.fixed_dictionaries({}, optional={"type": st.just(name), **keywords})


_bounds = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], numbers)
_leaves = st.one_of(
    _typed(
        "string",
        minLength=counts,
        maxLength=counts,
        pattern=st.sampled_from(["^a", "b$", r"\d", "^[^a]*$", "^(?!ab)"]),
    ),
    _typed("number", multipleOf=st.sampled_from([0.25, 1, 2]), **_bounds),
    _typed("integer", multipleOf=st.sampled_from([2, 7]), **_bounds),
    st.fixed_dictionaries({"enum": st.lists(values, min_size=1, max_size=4)}),
    st.sampled_from([{"type": ["string", "null"]}, {"type": "boolean"}, {"type": "integer"}]),
)


def _containers(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    return st.one_of(
        _typed(
            "array",
            items=inner,
            prefixItems=several,
            minItems=counts,
            maxItems=counts,
            uniqueItems=st.booleans(),
        ),
        _typed("array", items=inner, contains=inner, minContains=counts, maxContains=counts),
        _typed(
            "object",
            properties=st.dictionaries(names, inner | st.just({"$ref": "#"})),
            required=st.lists(names, unique=True),
            additionalProperties=inner | st.booleans(),
            patternProperties=st.dictionaries(st.sampled_from(["^a", "b"]), inner),
        ),
        _typed(
            "object",
            properties=st.dictionaries(names, inner),
            minProperties=counts,
            maxProperties=counts,
            dependentRequired=st.dictionaries(names, st.lists(names, unique=True, max_size=2)),
        ),
        st.dictionaries(
            st.sampled_from(["allOf", "anyOf", "oneOf"]), several, min_size=1, max_size=2
        ),
        st.fixed_dictionaries(
            {"unevaluatedProperties": inner | st.just(False), "unevaluatedItems": st.just(False)},
            optional={"anyOf": several, "if": inner, "contains": inner},
        ),
        st.dictionaries(st.sampled_from(["not", "if", "then", "else"]), inner, min_size=1),
    )


schemas = st.recursive(_leaves, _containers, max_leaves=6)
