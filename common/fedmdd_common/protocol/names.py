"""Identifiers in messages. Their syntax is strict, because they appear in paths, certificates and logs."""

from typing import Annotated

from pydantic import Field

SITE_NAME_PATTERN = r"^\w([\w .-]{0,46}\w)?$"
SiteName = Annotated[str, Field(pattern=SITE_NAME_PATTERN)]
StageName = Annotated[str, Field(pattern=r"^[a-z][a-z-]{0,39}$")]
RunId = Annotated[str, Field(pattern=r"^[0-9a-z][0-9a-z-]{0,39}$")]
