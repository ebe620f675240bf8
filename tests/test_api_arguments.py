"""The Python API validates its arguments as the commands do, and raises specific exceptions."""

import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rotex_cli
from rotex_cli import Index, InvalidArgumentError
from rotex_cli.pipelines.query.search import QueryOptions

QUERY = "images/bark/0.png"


@pytest.mark.parametrize(
    ("method_name", "arguments", "keywords"),
    [
        ("query", [QUERY], {"n": 2.5}),
        ("query", [QUERY], {"n": True}),
        ("query", [QUERY], {"n": None}),
        ("query", [QUERY], {"max_distance": "0.2"}),
        ("query", [QUERY], {"exclude_self": "no"}),
        ("query", [QUERY], {"label": 3}),
        ("query", [QUERY], {"method": ["gabor"]}),
        ("classify", [QUERY], {"min_confidence": 90}),
        ("audit", [], {"region": "0,0,64,64"}),
        ("group", [], {"k": "3"}),
        ("locate", [QUERY], {"n": 0}),
        ("dupes", [], {"min_confidence": float("nan")}),
        ("find", [QUERY], {"jobs": 1.5}),
        ("segment", [QUERY], {"out": 7}),
        ("outliers", [QUERY], {"out": 7}),
        ("evaluate", [], {"seed": -1}),
        ("evaluate", [], {"settings": ["vq.words=3"]}),
        ("update", [], {"wait": "long"}),
        ("update", [], {"prune": "no"}),
        ("info", [], {"check": "yes"}),
    ],
)
def test_an_invalid_argument_is_rejected_by_name(
    in_indexed_directory, method_name, arguments, keywords
):
    (keyword,) = keywords
    with pytest.raises(InvalidArgumentError, match=keyword):
        getattr(Index(), method_name)(*arguments, **keywords)


def test_a_heat_map_is_of_one_image(in_indexed_directory):
    with pytest.raises(InvalidArgumentError, match="images/bark"):
        Index().heat_map("images/bark")


def test_numpy_scalars_equal_python_numbers(in_indexed_directory):
    assert Index().query(QUERY, n=np.int64(2), max_distance=np.float32(1)) == Index().query(
        QUERY, n=2
    )
    assert (
        Index().evaluate("edge", noise=np.int64(10)).scores
        == Index().evaluate("edge", noise=10).scores
    )


@given(
    st.integers() | st.floats() | st.text() | st.booleans() | st.none() | st.lists(st.integers())
)
def test_a_count_is_accepted_only_as_a_positive_integer(value):
    if type(value) is int and value >= 1:
        assert QueryOptions(n=value).n == value
    else:
        with pytest.raises(InvalidArgumentError, match="n cannot be"):
            QueryOptions(n=value)


@pytest.mark.parametrize("name", [name for name in dir(Index) if name.endswith("_each")])
def test_each_form_has_the_parameters_of_its_list_form(name):
    def get_defaults(method_name):
        code = getattr(Index, method_name)
        signature = inspect.signature(code)
        return {
            key.replace("patches", "images"): value.default
            for key, value in signature.parameters.items()
        }

    expected = get_defaults(name.removesuffix("_each"))
    expected.pop("calibrate", None)  # its rows are for thresholds, not for images
    assert get_defaults(name) == expected


def test_each_kind_of_failure_has_its_own_exception(in_indexed_directory, tmp_path):
    (tmp_path / "text.h5").write_text("not an index")
    with pytest.raises(rotex_cli.IndexNotFoundError):
        Index(tmp_path / "missing.h5").info()
    with pytest.raises(rotex_cli.InvalidIndexError):
        Index(tmp_path / "text.h5").info()
    with pytest.raises(rotex_cli.UnreadableImageError):
        Index().query("missing.png")
    index = Index(tmp_path / "edge.h5")
    index.update(QUERY, "edge")
    with pytest.raises(rotex_cli.MissingMethodError) as raised:
        index.locate(QUERY)
    assert raised.value.methods == ("tiles",)
