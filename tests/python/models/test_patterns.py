"""The patterns of `--ignore` and of `quantize_model`'s `exclude`."""

import pytest

from lowcast._models.patterns import compile_pattern

UP_1, UP_10, KEY_1 = "layers.1.mlp.up_proj", "layers.10.mlp.up_proj", "layers.1.attention.key"
BRACKETS, CALLED_WEIGHT, BESIDE_IT = "heads.[cls]", "gate.weight", "gate.shift"
MODULES = [UP_1, UP_10, KEY_1, BRACKETS, CALLED_WEIGHT, BESIDE_IT]


def named_by(pattern, **options):
    return list(filter(compile_pattern("exclude", pattern, **options), MODULES))


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("up_proj", [UP_1, UP_10]),
        ("proj", []),
        ("layers.1", [UP_1, KEY_1]),
        ("layers.1?", [UP_10]),
        ("*_proj", [UP_1, UP_10]),
        ("layers.*.key", [KEY_1]),
        (BRACKETS, [BRACKETS]),
        (CALLED_WEIGHT, [CALLED_WEIGHT]),
        (r"re:layers\.\d\.", [UP_1, KEY_1]),
        ("re:mlp", []),
    ],
)
def test_a_pattern_names_whole_parts(pattern, expected):
    assert named_by(pattern) == expected


def test_a_tensor_can_stand_for_its_module():
    assert named_by("key.weight", suffix=".weight") == [KEY_1]


def test_a_bad_expression_is_named_with_its_option():
    with pytest.raises(ValueError, match=r"^exclude 're:\(': not a regular expression"):
        named_by("re:(")
