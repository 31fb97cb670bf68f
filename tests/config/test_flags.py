"""Parsing the gin flags."""

import argparse
import subprocess
import sys

import pytest

from sketchax.config.flags import ConfigArgs, add_config_flags, parse_arguments
from sketchax.errors import UserError


def parse_command(*argv):
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers(dest="command")
    train = commands.add_parser("train")
    train.add_argument("--output_dir")
    add_config_flags(train)
    commands.add_parser("inspect").add_argument("run")
    return parse_arguments(parser, argv)


def test_all_forms_keep_their_order():
    namespace, args = parse_command(
        *[
            "train",
            "--gin_file=a",
            "--gin.A=1",
            "--config",
            "B=2",
            "--config_file",
            "b",
            "--gin.s/C.d",
            "-3",
            "--gin_bindings=A=4",
        ],
        *("--gin_search_paths=x,y", "--output_dir", "out", "--gin_search_paths", "z", "--gin_file", "c"),
    )
    assert args == ConfigArgs(("a", "b", "c"), ("A = 1", "B=2", "s/C.d = -3", "A=4"), ("x", "y", "z"))
    assert (namespace.command, namespace.output_dir) == ("train", "out")
    assert parse_command("inspect", "directory")[1] == ConfigArgs()


@pytest.mark.parametrize(
    "word", ["corpus.txt", "data/*.txt", "tfds:x", "2024-01", "1#2", "a=b c", "it's.txt", r"C:\new", "[ab]*.txt", "."]
)
def test_words_are_quoted(word):
    assert parse_command("train", f"--gin.X={word}")[1].bindings == (f"X = {word!r}",)


@pytest.mark.parametrize("value", ["1e-3", ".5", "'7'", "@a/B()", "%M", "{'data': 2}", "[1]", "(1,)", "-inf"])
def test_gin_values_pass_through(value):
    assert parse_command("train", "--gin.X", value)[1].bindings == (f"X = {value}",)


def test_python_keywords_are_case_insensitive():
    args = parse_command("train", "--gin.A=true", "--gin.B=FALSE", "--gin.C=none")[1]
    assert args.bindings == ("A = True", "B = False", "C = None")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train --gin-file=a", "Unknown flag --gin-file. Did you mean '--gin_file'"),
        ("train --output=a", "Did you mean '--output_dir'"),
        ("train --STEPS=5", "Did you mean '--gin.STEPS'"),
        ("train STEPS=5", "Did you mean --gin.STEPS=5"),
        ("train a.gin", "Did you mean --gin_file=a.gin"),
        ("train --gin.DATA=", "--gin.DATA needs"),
        ("train --gin.DATA --output_dir=a", "--gin.DATA needs"),
        ("inspect directory --gin.A=1", "Unknown flag --gin.A"),
    ],
)
def test_invalid_argument_gets_a_suggestion(argv, message):
    with pytest.raises(UserError, match=message):
        parse_command(*argv.split())


def test_cli_and_config_do_not_import_jax():
    code = "import sys, sketchax.cli, sketchax.config; assert not {'jax', 'optax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
