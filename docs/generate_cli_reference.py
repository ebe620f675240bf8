"""Write docs/cli.md from the commands' help. Run it after changing an option."""

from collections import defaultdict
from pathlib import Path

import click

from rotex_cli.cli.main import rotex

REFERENCE_PATH = Path(__file__).with_name("cli.md")
MIN_SHARING_COMMANDS = 3
INTRODUCTION = """# Option reference

Generated from `--help` by `docs/generate_cli_reference.py`. The help adds examples."""


def get_help_records(command: click.Command) -> list[tuple[str, str]]:
    """Return the signature and the help text of each visible option."""
    context = click.Context(command)
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    return [record for option in options if (record := option.get_help_record(context))]


def format_option_list(records: list[tuple[str, str]]) -> str:
    return "\n".join(f"- `{signature}`: {' '.join(text.split())}" for signature, text in records)


def render_reference() -> str:
    users = defaultdict(list)
    for name, command in rotex.commands.items():
        for record in get_help_records(command):
            users[record].append(name)
    shared = [record for record, names in users.items() if len(names) >= MIN_SHARING_COMMANDS]
    blocks = [INTRODUCTION, "## Shared options", format_option_list(shared)]
    for name, command in rotex.commands.items():
        usage = " ".join(["rotex", name, *command.collect_usage_pieces(click.Context(command))[1:]])
        records = get_help_records(command)
        shared_names = [
            f"`{record[0].split()[0].rstrip(',')}`" for record in records if record in shared
        ]
        blocks += [f"## rotex {name}", f"`{usage}`: {command.short_help}"]
        blocks.append(format_option_list([record for record in records if record not in shared]))
        blocks.append(f"Shared: {' '.join(shared_names)}" if shared_names else "")
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference())
