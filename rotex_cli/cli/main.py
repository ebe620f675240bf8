"""The `rotex` command. Nothing heavy is imported until a command runs, so that help is instant."""

import gc
import os
import signal
import sys
from typing import Any, NoReturn

import click

import rotex_cli
from rotex_cli.cli.commands import (
    classify,
    crops,
    demo,
    dupes,
    evaluate,
    export,
    find,
    group,
    index,
    info,
    locate,
    outliers,
    query,
    segment,
    serve,
)
from rotex_cli.cli.output import EXIT_ERROR, print_message
from rotex_cli.errors import RotexError, describe_error

COMMAND_SECTIONS = {
    "Maintain an index": (index, info),
    "Search": (query, locate, serve),
    "Analyze regions": (find, segment, outliers),
    "Sort and check": (classify, group, dupes),
    "Experiment": (evaluate, export, crops, demo),
}


class _SectionedGroup(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, modules in COMMAND_SECTIONS.items():
            with formatter.section(title):
                commands = [module.run_command for module in modules]
                formatter.write_dl([(f"{item.name:9}", item.short_help) for item in commands])


@click.group(
    cls=_SectionedGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[module.run_command for modules in COMMAND_SECTIONS.values() for module in modules],
)
@click.version_option(rotex_cli.__version__, prog_name="rotex")
@click.option("--index", "index_path", metavar="PATH", help="The same as a command's own --index.")
def rotex(index_path: str | None) -> None:
    """Find images by their texture, at any rotation.

    Exit status: 0 done, 1 nothing matched, 2 an error.

    \b
    Examples:
      rotex demo
      rotex index ./images
      rotex query img.png --method gabor -n 5
      rotex evaluate --noise 50
    """


class _Terminated(KeyboardInterrupt):
    pass


def _raise_terminated(*_: Any) -> NoReturn:
    raise _Terminated


def _run_command() -> int:
    try:
        # On Windows, click would expand `--exclude "*.png"` too; `inputs` expands images alone.
        status = rotex.main(prog_name="rotex", standalone_mode=False, windows_expand_args=False)
        sys.stdout.flush()
        return status or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "rotex"
        print_message(f"error: {' '.join(error.format_message().split())} See `{command} --help`.")
    except (click.ClickException, RotexError) as error:
        print_message(f"error: {error}")
    except click.Abort as abort:
        print_message("stopped")
        return 128 + (signal.SIGTERM if isinstance(abort.__cause__, _Terminated) else signal.SIGINT)
    except MemoryError:
        print_message("error: out of memory; try fewer --jobs or fewer queries at once")
    except OSError as error:
        print_message(
            f"error: {describe_error(error)}" + (f": {error.filename}" if error.filename else "")
        )
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # exit would flush again
    except Exception as error:  # Python would exit with 1, which means no match
        if os.environ.get("ROTEX_DEBUG"):
            sys.excepthook(type(error), error, error.__traceback__)
        cause = f"{type(error).__name__}: {describe_error(error)}"
        print_message(
            f"error: unexpected {cause}; this is a fault in rotex, and ROTEX_DEBUG=1 shows where"
        )
    return EXIT_ERROR


def _reopen_closed_streams() -> None:
    """Open the null device for each closed standard stream, so no file takes its descriptor.

    Standard output is opened read-only, so that printing results to it is an error.
    """
    for name, flags in ("stdin", os.O_RDONLY), ("stdout", os.O_RDONLY), ("stderr", os.O_WRONLY):
        if getattr(sys, name) is None:
            mode = "r" if name == "stdin" else "w"
            setattr(sys, name, os.fdopen(os.open(os.devnull, flags), mode))


def main() -> NoReturn:
    _reopen_closed_streams()
    signal.signal(signal.SIGTERM, _raise_terminated)
    # BLAS threads spin while they wait for each other, which on a busy machine makes commands
    # many times slower. The cores are used by worker processes instead.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(50_000)  # imports allocate many objects, and no garbage
    status = _run_command()
    gc.freeze()  # skips a full collection at exit
    sys.exit(status)
