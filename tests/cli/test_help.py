"""The help text of every command and option."""

import click
import pytest
from click.testing import CliRunner

from pipeline.cli import COMMANDS, dispatch_command

OPTIONS = [
    pytest.param(parameter, id=f"{command.name} {parameter.opts[0]}")
    for command in COMMANDS
    for parameter in command.params
    if isinstance(parameter, click.Option)
]


def get_help_output(*arguments):
    result = CliRunner().invoke(dispatch_command, [*arguments, "--help"], terminal_width=78)
    assert result.exit_code == 0
    return result.output


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.name)
def test_command_has_help_with_an_untruncated_summary(command):
    assert command.help
    summary = command.help.splitlines()[0]
    assert summary.endswith(".")
    assert summary in get_help_output()
    assert summary in get_help_output(command.name)


@pytest.mark.parametrize("option", OPTIONS)
def test_option_has_help(option):
    assert option.help
    assert option.help[0].isupper()
    assert option.help.endswith(".")


@pytest.mark.parametrize("option", OPTIONS)
def test_option_with_a_value_documents_its_default(option):
    assert option.is_flag or option.show_default or "default" in option.help
