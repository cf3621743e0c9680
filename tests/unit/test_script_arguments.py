import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from rankwise.config import overrides
from rankwise.config.interpolation import resolve
from rankwise.script_arguments import as_words


def words_for(style, *typed):
    config = {"args": {}, "run": {"dir": None, "env": {}}}
    overrides.apply_all(config, [overrides.choices(word, multirun=False)[0] for word in typed], [])
    return as_words(resolve(config)["args"], style)


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("space", ["--optim.lr", "1e-3", "--layers", "1", "2", "--fast", "--amp", "false"]),
        ("equals", ["--optim.lr=1e-3", "--layers=[1,2]", "--fast", "--amp=false"]),
        ("hydra", ["optim.lr=1e-3", "layers=[1,2]", "fast=null", "amp=false"]),
    ],
)
def test_each_style(style, expected):
    typed = ("+args.optim.lr=1e-3", "args.layers=[1,2]", "args.fast=null", "args.amp=false")
    assert words_for(style, *typed) == expected


@pytest.mark.parametrize("order", [1, -1])
def test_a_group_and_one_of_its_keys_are_both_passed(order):
    typed = ["args.optim=sgd", "args.optim.lr=0.1", "args.model/encoder=big", "args.+new=1", "args.++any.key=2"]
    expected = {"optim=sgd", "optim.lr=0.1", "model/encoder=big", "+new=1", "++any.key=2"}
    assert set(words_for("hydra", *typed[::order])) == expected


def test_a_dotted_argument_can_be_changed_deleted_and_referred_to():
    assert words_for("hydra", "args.a=x", "args.a.b=1", "args.a.b=2") == ["a=x", "a.b=2"]
    assert words_for("hydra", "args.a=x", "args.a.b=1", "~args.a.b") == ["a=x"]
    assert words_for("hydra", "args.a.b=1", "args.a.c=2", "~args.a") == []
    assert words_for("hydra", "args.a.b=1", "args.c=${args.a.b}") == ["a.b=1", "c=1"]
    assert words_for("hydra", "args.a=[1,2]", "args.a.0=3") == ["a=[3,2]"]


@pytest.mark.parametrize(
    "text", ["a,b", "a b", "it's", 'say "x"', "a=b", "", "é", "[x]", "C:\\", "a\\'b", "f(x)", "a\\b"]
)
def test_hydra_reads_back_the_text_that_was_given(text):
    (word,) = as_words({"key": text}, "hydra")
    parsed = OverridesParser.create().parse_override(word)
    assert not parsed.is_sweep_override()
    assert parsed.value() == text


def test_run_dir_is_left_for_the_nodes_unless_it_is_escaped():
    assert words_for("equals", "args.out=${run.dir}/x") == ["--out=<run.dir>/x"]
    assert words_for("equals", "args.out='\\${run.dir}'") == ["--out=${run.dir}"]
