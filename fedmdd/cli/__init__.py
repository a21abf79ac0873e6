"""The `fedmdd` command: it parses options, calls the Python API and prints results.

Each command imports its dependencies in its body, to keep start-up fast.
"""

import signal
import sqlite3
import sys
from typing import Annotated

import typer

from fedmdd.cli import (
    analysis,
    compose,
    dashboard,
    data,
    evaluate,
    model,
    node,
    plan,
    run,
    server,
    train,
    user,
)
from fedmdd.cli.output import configure_api_logging, configure_output_encoding, stderr
from fedmdd_common import __version__
from fedmdd_common.errors import FedmddError, OptionError, describe_os_error
from fedmdd_common.runtime.process import configure_process
from fedmdd_common.runtime.resources import get_core_count
from fedmdd_common.storage.scratch import delete_stale_scratch_directories

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(train.app)
app.add_typer(evaluate.app)
app.add_typer(analysis.app)
app.add_typer(model.app)
app.add_typer(dashboard.app)
app.add_typer(data.app, name="data")
app.add_typer(server.app, name="server")
app.add_typer(plan.app, name="plan")
app.add_typer(server.site_app, name="site")
app.add_typer(user.app, name="user")
app.add_typer(node.app, name="node")
app.add_typer(run.app, name="run")
app.add_typer(compose.app, name="compose")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fedmdd {__version__}")
        raise typer.Exit


@app.callback()
def check_environment(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train a depression classifier on EEG and speech across hospitals. Not a medical device."""
    get_core_count()  # raises now if the core count setting is invalid, rather than hours into a run


def main() -> None:
    """Run the command line. Print an expected error and exit with 1, or with 2 for an invalid option."""
    configure_process()
    configure_api_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    if (
        hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN
    ):  # nohup ignores SIGHUP
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    configure_output_encoding()
    delete_stale_scratch_directories()
    try:
        app(prog_name="fedmdd")
    except OptionError as error:
        stderr.print(f"Error: Invalid value for --{error.option.replace('_', '-')}: {error.cause}")
        sys.exit(2)
    except FedmddError as error:
        stderr.print(f"Error: {error}")
        sys.exit(1)
    except sqlite3.Error as error:
        stderr.print(f"Error: A database in the directory cannot be used: {error}.")
        sys.exit(1)
    except OSError as error:
        stderr.print(f"Error: {describe_os_error(error)}")
        sys.exit(1)
