"""A flag that is given twice never loses a value, in any command."""

import functools
import itertools

import pytest
import typer

from podserve.cluster.cli.arguments import prepare_arguments
from podserve.cluster.cli.main import _COMMANDS, _build_app, main
from podserve.cluster.config.parsing import parse_settings
from podserve.protos.errors import StartError


def context_of(name):
    command = typer.main.get_command(_build_app(name)).commands[name]
    return command.context_class(command)


def prepare_or_refuse(context, words):
    prepared = prepare_arguments(context, words)
    parse_settings(refusals=context.obj.refusals)
    return prepared


@pytest.mark.parametrize("command", _COMMANDS)
def test_two_values_are_refused_under_any_two_spellings_that_the_parser_has(command):
    context = context_of(command)
    options = [each for each in context.command.params if each.param_type_name == "option"]
    prepare = functools.partial(prepare_or_refuse, context)
    assert options
    for option in options:
        for one, other in itertools.product(option.opts, option.secondary_opts):
            with pytest.raises(StartError, match="has two"):
                prepare([one, other])
        for one, other in itertools.product(option.opts, repeat=2):
            if option.is_flag:
                assert prepare([one, other]) == [one, other]
            elif option.multiple:
                parsed = context.command.make_parser(context).parse_args(
                    prepare([one, "1", other, "2"])
                )
                assert parsed[0][option.name] == ["1", "2"]
            else:
                assert prepare([one, "1", other, "1"])
                with pytest.raises(StartError, match="has two"):
                    prepare([one, "1", other, "2"])


@pytest.mark.parametrize(
    ("line", "part"),
    [
        ("batch -o a.jsonl -o b.jsonl -i in", "-o 'a.jsonl' and -o 'b.jsonl'"),
        ("batch -oa.jsonl --output_file=b.jsonl -i in", "--output-file takes one value"),
        ("batch -o -a.jsonl -o b.jsonl -i in", "'-a.jsonl'"),
        ("manifest -tp=2 --tensor_parallel_size 4", "--tensor-parallel-size"),
        ("manifest --enforce-eager --enforce-eager=false", "--no-enforce-eager"),
        ("manifest --enable-log-requests --disable-log-requests", "--disable-log-requests"),
        ("manifest --limit-mm-per-prompt image=1 --limit-mm-per-prompt.image 2", "has two"),
        (
            "manifest --limit-mm-per-prompt.image 1 --limit-mm-per-prompt.image 2",
            ".image is set twice",
        ),
        ("manifest --mm-processor-kwargs.a 1 --mm-processor-kwargs.a.b 2", ".a.b is set twice"),
        ("manifest --mm-processor-kwargs.a.b 2 --mm-processor-kwargs.a 1", ".a is set twice"),
        ("bench --api-key hunter2 --api-key other", "--api-key"),
        ("manifest --model http://me:hunter2@host/m --model other", "--model"),
    ],
)
def test_the_refusal_names_the_flag_and_no_secret(line, part, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(line.split())
    said = capsys.readouterr().err
    assert part in said and "hunter2" not in said
