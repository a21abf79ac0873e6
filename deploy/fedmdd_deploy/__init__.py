"""The launcher of `fedmdd compose`: a federation in containers on one machine.

`recipe/` links to the repository's Dockerfile, pins and shared services. A wheel contains copies of them.
"""

from pathlib import Path

import fedmdd_common as fedmdd_common  # disables telemetry before Flower loads

RECIPE_DIRECTORY = Path(__file__).parent / "recipe"
