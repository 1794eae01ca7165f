import pytest

from prims import InvalidArguments
from prims.memory.tags import parse_tag


@pytest.mark.parametrize(
    ("alias", "letters"),
    [
        *[("nchw", "abcd"), ("oihw", "abcd"), ("nhwc", "acdb"), ("NHWC", "acdb"), ("ohwi", "acdb"), ("hwio", "cdba")],
        *[("goihw", "abcde"), ("hwigo", "decab"), ("ndhwc", "acdeb"), ("kyxc", "acdb"), ("x", "a"), ("io", "ba")],
        *[("tnc", "abc"), ("ntc", "bac"), ("ldnc", "abcd"), ("ldigo", "abcde"), ("ldgoi", "abdec")],
        *[("nChw16c", "aBcd16b"), ("OIhw16i16o", "ABcd16b16a"), ("OIhw4i16o4i", "ABcd4b16a4b"), ("nChw1c", "abcd")],
        *[("Bacde8b", "Bacde8b"), ("BA4a16b16a", "BA4a16b16a"), ("aB7b", "aB7b"), (" nhwc ", "acdb")],
    ],
)
def test_alias_is_spelled_with_letters(alias, letters):
    assert str(parse_tag(alias)) == letters
    assert parse_tag(letters) == parse_tag(alias)


@pytest.mark.parametrize(("rank", "letters"), [(1, "a"), (2, "ab"), (3, "acb"), (5, "acdeb")])
def test_channels_last_fits_any_rank(rank, letters):
    assert str(parse_tag("channels_last", rank)) == letters


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nhwx", "Did you mean 'nhwc'"),
        ("aabc", "not a tag"),
        ("abce", "not a tag"),
        ("nChw16", "not a tag"),
        ("nchw16c", "capitals"),
        ("nChw", "capitals"),
        ("nChw16h", "capitals"),
        ("nChw0c", "size 0"),
        ("abc", "3 axes, but the tensor has 4"),
    ],
)
def test_bad_tag_names_its_fault(text, message):
    with pytest.raises(InvalidArguments, match=message):
        parse_tag(text, 4)
