"""The options that the commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from fedmdd.cli.output import LOG_FORMAT_VARIABLE
from fedmdd.default_directories import NODE_HOME_VARIABLE, SERVER_HOME_VARIABLE
from fedmdd_common.config import schemes

DataArgument = Annotated[
    Path, typer.Argument(metavar="DATA", help="A directory of recordings.", show_default=False)
]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model file.", show_default=False)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
StudyOption = Annotated[
    str | None,
    typer.Option(
        "--study", metavar="FILE_OR_PRESET", help="default, frontal, gupta-2024, kwho-cnn or a file."
    ),
]
SitesOption = Annotated[int, typer.Option(min=1, max=1000, help="How many sites.")]
SchemeOption = Annotated[schemes.PartitionScheme, typer.Option(help="How the sites differ.")]
RoundsOption = Annotated[int | None, typer.Option(min=1, help="Overrides the study's number of rounds.")]
SeedOption = Annotated[int | None, typer.Option(min=0, help="Overrides the study's seed.")]
ServerHomeOption = Annotated[Path, typer.Option(envvar=SERVER_HOME_VARIABLE, help="The server's directory.")]
NodeHomeOption = Annotated[Path, typer.Option(envvar=NODE_HOME_VARIABLE, help="The node's directory.")]
RunDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="RUN", help="The directory for the model and its report.")
]
LogFormatOption = Annotated[
    Literal["text", "json"],
    typer.Option(envvar=LOG_FORMAT_VARIABLE, help="Plain text, or one JSON object per line."),
]
