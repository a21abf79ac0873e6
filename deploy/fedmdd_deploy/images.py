"""Building the images from the installed packages, so that containers run the same code as this command."""

import importlib
import shutil
import tempfile
from pathlib import Path

import fedmdd_common
from fedmdd_common.errors import FedmddError
from fedmdd_common.signals.speech.pretrained import list_pinned_weights
from fedmdd_common.storage.weight_files import copy_weights
from fedmdd_deploy import RECIPE_DIRECTORY
from fedmdd_deploy.engine import execute_command

# Each package, and the directory of the repository that contains it.
_PACKAGE_PARENT_DIRECTORIES = {
    "fedmdd": ".",
    "fedmdd_client": "client",
    "fedmdd_common": "common",
    "fedmdd_deploy": "deploy",
    "fedmdd_server": "server",
}


def get_image_name(role: str) -> str:
    """Return the image name and tag for `role`, "server" or "node".

    The tag is not `latest`, which a production coordinator or hospital on this machine would use.
    """
    return f"fedmdd-{role}:{fedmdd_common.__version__}-local"


def build_image(role: str, *, base_image: str | None, wheel_directory: Path | None) -> None:
    """Build the Docker image for `role`, "server" or "node". An unchanged image comes from Docker's cache.

    `base_image` replaces the default base, and `wheel_directory` supplies wheels for an offline build. Raises
    FedmddError if the build fails.
    """
    with tempfile.TemporaryDirectory(prefix="fedmdd-") as context_directory:
        write_build_context(Path(context_directory), role, wheel_directory)
        build_arguments = [f"ROLE={role}", *([f"BASE={base_image}"] if base_image else [])]
        execute_command(
            [
                *("docker", "build", "--force-rm", "--tag", get_image_name(role)),
                *(f"--build-arg={argument}" for argument in build_arguments),
                context_directory,
            ],
            f"The {role} image could not be built. Without internet, give --base-image and --wheels. "
            "Docker output:",
        )


def write_build_context(context_directory: Path, role: str, wheel_directory: Path | None) -> None:
    """Write the build context for `role` to `context_directory`, with the pretrained weights for a node.

    It matches the repository as filtered by .dockerignore, so builds from either share Docker's cache.
    """
    for package, parent in _PACKAGE_PARENT_DIRECTORIES.items():
        shutil.copytree(
            importlib.import_module(package).__path__[0],
            context_directory / parent / package,
            ignore=shutil.ignore_patterns("__pycache__", RECIPE_DIRECTORY.name),
        )
    (context_directory / "requirements").mkdir()
    shutil.copy(RECIPE_DIRECTORY / "Dockerfile", context_directory)
    for pins_filename in (f"{role}.txt", "cuda.txt"):
        shutil.copy(RECIPE_DIRECTORY / pins_filename, context_directory / "requirements")
    if wheel_directory is not None:
        _copy_wheels(wheel_directory, context_directory / "requirements" / "wheels")
    if role == "node":
        for weights in list_pinned_weights():
            copy_weights(weights, context_directory / "requirements" / "weights")


def _copy_wheels(wheel_directory: Path, destination: Path) -> None:
    if not (wheel_paths := list(wheel_directory.glob("*.whl"))):
        raise FedmddError(
            f"{wheel_directory} contains no wheels. Fill it on a machine with internet:\n"
            f"  pip download --no-deps --only-binary :all: --dest DIRECTORY "
            f"--requirement {RECIPE_DIRECTORY / 'node.txt'}"
        )
    destination.mkdir()
    for wheel_path in wheel_paths:
        shutil.copy(wheel_path, destination)
