import pytest

from toh_cli.core.text import common_ends, one_typo_apart


@pytest.mark.parametrize(
    ("word", "close"),
    [("logni", True), ("logn", True), ("loggin", True), ("lagin", True), ("lgoni", False), ("log", False)],
)
def test_one_slip_is_one_edit_or_swap(word, close):
    assert one_typo_apart(word, "login") == close


@pytest.mark.parametrize(
    ("a", "b", "ends"),
    [("a-xy", "a+xy", (1, 2)), ("aa", "aaa", (2, 0)), (b"xb", b"b", (0, 1)), ("", "a", (0, 0))],
)
def test_common_ends_do_not_overlap(a, b, ends):
    assert common_ends(a, b) == ends
