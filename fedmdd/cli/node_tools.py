"""`fedmdd node doctor` and `fedmdd node console`, which work before and after joining."""

import itertools
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fedmdd.cli.options import JsonOption, NodeHomeOption
from fedmdd.cli.output import print_json, stderr, stdout
from fedmdd.default_directories import DEFAULT_NODE_HOME

_CONSOLE_PORT = 8781
DataOption = Annotated[
    Path | None, typer.Option(metavar="DATA", help="The directory of recordings, before joining.")
]


def run_doctor(
    invitation: Annotated[
        Path | None, typer.Argument(metavar="[INVITE]", help="Before joining. It is not used up.")
    ] = None,
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    data: DataOption = None,
    bundle: Annotated[
        Path | None,
        typer.Option(metavar="FILE.zip", help="Write a support bundle, which names no subject or file."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the connection to the server step by step, and this machine. Exit with 1 if a step fails."""
    from fedmdd.api import doctor
    from fedmdd_client import home as node
    from fedmdd_client.node.diagnosis import diagnose_connection, format_firewall_request
    from fedmdd_common.storage.files import write_atomically

    node_home, findings = node.NodeHome(home), []
    credentials = doctor.load_credentials(node_home, invitation)
    for finding in itertools.chain(
        diagnose_connection(credentials), doctor.diagnose_machine(node_home, data)
    ):
        findings.append(finding)
        if not as_json:
            stdout.print(
                f"{finding.status:8}{finding.step:13}{finding.detail} {finding.local_detail}".rstrip()
            )
    is_ok, request = (
        all(finding.status != "failed" for finding in findings),
        format_firewall_request(credentials.address),
    )
    if as_json:
        print_json(
            {"ok": is_ok, "checks": doctor.format_findings_json(findings), "firewall_request": request}
        )
    else:
        stdout.print(f"\nIf the firewall or proxy needs a change, send this to IT:\n{request}")
    if bundle:
        write_atomically(bundle, doctor.build_support_bundle(node_home, findings))
        stderr.print(f"Wrote {bundle}.")
    sys.exit(int(not is_ok))


def run_console(
    home: NodeHomeOption = DEFAULT_NODE_HOME,
    data: DataOption = None,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port on this machine, if it is free.")
    ] = _CONSOLE_PORT,
) -> None:
    """Serve the hospital's web pages on this machine alone, and print their login link."""
    from fedmdd.console.app import create_app
    from fedmdd.console.workspace import Workspace
    from fedmdd_client import home as node
    from fedmdd_common.web.endpoint import Endpoint
    from fedmdd_common.web.pages import serve_application
    from fedmdd_common.web.tokens import Tokens

    workspace, endpoint, tokens = (
        Workspace(node.NodeHome(home), data),
        Endpoint(preferred_port=port),
        Tokens(),
    )
    with endpoint.create_listener() as listener, suppress(KeyboardInterrupt):
        stderr.print("Open this link on this machine. Ctrl-C ends the console, and not the node.")
        stdout.print(endpoint.build_login_link(listener, tokens.login))
        serve_application(create_app(workspace, tokens), endpoint, listener)
