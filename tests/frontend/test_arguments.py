import re
from contextlib import suppress

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from npuopt.errors import InputError
from npuopt.frontend.arguments import parse_input_shape, parse_input_value, parse_numbers

IMAGE = (1, 3, 224, 224)


def wide(text):
    """As a Chinese input method types it."""
    return "".join("\u3000" if c == " " else chr(ord(c) + 0xFEE0) for c in text)


@pytest.mark.parametrize(
    ("text", "name", "shape"),
    [
        ("1,3,224,224", None, IMAGE),
        ("1x3x224x224", None, IMAGE),
        ("1X3X224X224", None, IMAGE),
        ("1 \u00d7 3 \u00d7 224 \u00d7 224", None, IMAGE),
        ("1*3*224*224", None, IMAGE),
        ("1 3 224 224", None, IMAGE),
        (" [1, 3, 224, 224] ", None, IMAGE),
        ("[[1,3,224,224]]", None, IMAGE),
        ("torch.Size([1, 3, 224, 224])", None, IMAGE),
        (wide("(1,3, 224,224)"), None, IMAGE),
        ("1\u30013\u3001224\u3001224", None, IMAGE),
        ("name=1,3,224,224", "name", IMAGE),
        ("'x:1,3,224,224'", "x", IMAGE),
        ('"Input 1": "1,3,224,224"', "Input 1", IMAGE),
        ("input:0:1,3,224,224", "input:0", IMAGE),
        ("onnx::Conv_0=1x3x224x224", "onnx::Conv_0", IMAGE),
        ("a=b:1,3,224,224", "a=b", IMAGE),
        (f"图像{wide('1:5')}", f"图像{wide('1')}", (5,)),
        ("0:(5,)", "0", (5,)),
        ("rate:", "rate", ()),
        ("rate=[]", "rate", ()),
        ("()", None, ()),
    ],
)
def test_shapes(text, name, shape):
    assert parse_input_shape(text) == (name, shape)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (":1,3", "name is empty"),
        ("1,,3", "missing"),
        ("1x3x", "missing"),
        ("-1,3,224,224", "'-1' is not a whole number above 0"),
        ("N,3,224,224", "fixed sizes"),
        ("input:0", "'0' is not"),
        ("1,3.5", "'3.5' is not"),
        ("1,224\u00b2", "is not a whole number"),
        ("1,16,000", "'000' is not"),
        ("[1,3", "is not"),
        ("9" * 5000, "is not"),
        ("a:1,3,b:1,4", "more than one shape"),
        ("[1,3],[1,4]", "one --input-shape for each input"),
    ],
)
def test_bad_shapes(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_input_shape(text)


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("sr:16000", "sr", 16000),
        ("sr:0=-1.5E-3", "sr:0", -0.0015),
        ("flag=True", "flag", True),
        ("size:[640]", "size", [640]),
        (f"size{wide(':640, 480.')}", "size", [640, 480.0]),
        ("id:9007199254740993", "id", 9007199254740993),
    ],
)
def test_values_keep_their_types(text, name, value):
    assert repr(parse_input_value(text)) == repr((name, value))


@pytest.mark.parametrize("text", ["16000", "sr:", "sr:16k", "sr:16,000", "sr:nan", "sr:1e999"])
def test_bad_values(text):
    with pytest.raises(InputError, match="NAME:16000"):
        parse_input_value(text)


@pytest.mark.parametrize("text", ["0.5,1,2e1", "[[.5, 1, 20]]", "0.5 1 20", wide("0.5,1,20")])
def test_numbers(text):
    assert parse_numbers(text) == (0.5, 1.0, 20.0)


@pytest.mark.parametrize("text", ["", "[]", "0,5 0,5 0,5", "0,5;0,5", "1/255", "inf", "1_0"])
def test_bad_or_ambiguous_numbers(text):
    with pytest.raises(InputError, match="one for each channel"):
        parse_numbers(text)


@st.composite
def spelled_shapes(draw):
    name = draw(st.none() | st.from_regex(r"[a-z输/][\w.:=/]{0,6}", fullmatch=True))
    shape = tuple(draw(st.lists(st.integers(1, 9999), min_size=1, max_size=5)))
    body = draw(st.sampled_from([",", ", ", "x", " x ", " "])).join(map(str, shape))
    body = draw(st.sampled_from(["{}", "[{}]", "({})"])).format(body)
    body = draw(st.sampled_from(":=")) + body if name else body
    return (name or "") + (wide(body) if draw(st.booleans()) else body), name, shape


@st.composite
def mutated(draw):
    text = draw(spelled_shapes())[0]
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        insert = draw(st.text("0123456789,x:=[]()-.e '", max_size=2) | st.text(max_size=1))
        text = text[:at] + insert + text[at + draw(st.integers(0, 2)) :]
    return text


@seed(0)
@settings(deadline=None, database=None)
@given(spelled_shapes())
def test_every_spelling_gives_the_shape(case):
    text, name, shape = case
    assert parse_input_shape(text) == (name, shape)


@seed(0)
@settings(max_examples=400, deadline=None, database=None)
@given(mutated())
def test_mutated_text_gives_the_numbers_in_it_or_one_message(text):
    narrow = "".join(chr(ord(c) - 0xFEE0) if 0xFF00 < ord(c) < 0xFF5F else c for c in text)
    tail = re.split("[:=]", narrow)[-1]
    with suppress(InputError):
        assert list(parse_input_shape(text)[1]) == [int(n) for n in re.findall(r"-?\d+", tail)]
    numbers = [float(n) for n in re.findall(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", tail)]
    with suppress(InputError):
        assert list(parse_numbers(text)) == numbers
    with suppress(InputError):
        value = parse_input_value(text)[1]
        assert [float(n) for n in (value if isinstance(value, list) else [value])] == numbers
