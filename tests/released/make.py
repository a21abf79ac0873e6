"""Store the files that a released version writes, as fixtures for the backward-compatibility tests.

Usage: `PYTHONPATH=tests python -m released.make PATH_OF_ITS_FEDMDD_COMMAND`.

Only the command line is used, so this works with any version. It creates a directory beside this file with a
model of each preset, a federation's directories without secrets, and that version's outputs for them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path

from fedmdd_common.protocol.wire import reserve_loopback_address
from released import cohort
from support.commands import wait_until

MODEL_STUDIES = {
    **{preset: f"preset = '{preset}'" for preset in ("default", "frontal", "gupta-2024", "kwho-cnn")},
    "private": "[privacy]\nepsilon = 8",
    "private-gradient": "signals = ['eeg']\n[privacy]\nepsilon = 8\nmethod = 'gradient'",
    "regression": "signals = ['eeg']\ntarget = 'phq9'\ntask = 'score'",
    "deep-lstm": "signals = ['eeg']\n[model]\nencoder = 'lstm'\nunits = 5\nlayers = 2\ndense = [7, 3]",
}
SECRET_FILE_PATTERNS = ("*key.pem", "*-token", "dashboard-link")
FEDERATION_STUDIES = {
    "private": "signals = ['eeg']\n[privacy]\nepsilon = 3",
    "small": "signals = ['eeg']\n[model]\nunits = 2\n"
    "[federation]\nrounds = 16\nstrategy = 'fedavgm'\naverage_last = 0.9",
}


def run_released_command(*arguments):
    """Run the released version's command with `arguments`, and return its standard output."""
    return subprocess.check_output([sys.argv[1], *map(str, arguments)], text=True)


@contextmanager
def start_released_command(*arguments, log):
    """Yield a process of the released version's command that writes to the file `log`, then kill it."""
    with Path(log).open("w") as log_file:
        process = subprocess.Popen([sys.argv[1], *arguments], stdout=log_file, stderr=log_file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def create_models(output_directory):
    """Train each of `MODEL_STUDIES` with the released version, and adapt one of the models.

    Write the model files to `output_directory`, and return each one's card, predictions and labels by model
    name.
    """
    data_directory = cohort.write_data_directory(Path("everyone"), range(24), with_scores=True)
    model_paths = {}
    for name, study_text in MODEL_STUDIES.items():
        Path(f"{name}.toml").write_text(study_text)
        run_released_command(
            "simulate", data_directory, "--sites", 3, "--rounds", 4, "--study", f"{name}.toml", "--out", name
        )
        model_paths[name] = shutil.copy(f"{name}/model.fedmdd", output_directory / f"{name}.fedmdd")
    adaptation_directory = cohort.write_data_directory(Path("new-hospital"), range(200, 212))
    run_released_command("adapt", model_paths["frontal"], adaptation_directory, "--out", "adapted.fedmdd")
    model_paths["adapted"] = output_directory / "adapted.fedmdd"
    held_out_directory = cohort.write_data_directory(Path("held-out"), range(300, 312))
    options = (
        "--sensitivity",
        0.9,
        "--prevalence",
        0.3,
        "--data",
        held_out_directory,
        "--out",
        model_paths["adapted"],
    )
    run_released_command("threshold", "adapted.fedmdd", *options)
    return {name: describe_model(path) for name, path in model_paths.items()}


def describe_model(path):
    """Return the card of the model at `path`, and its predictions and labels for the unseen subjects."""
    card = json.loads(run_released_command("card", path, "--json"))
    predictions = {
        case: json.loads(run_released_command("predict", path, *options, "--json"))
        for case, options in cohort.write_prediction_cases(Path("unseen")).items()
        if len(card["signals"]) == 2 or case.startswith(card["signals"][0])
    }
    return {
        "card": card,
        "predictions": {
            case: prediction["probabilities"] or {"estimate": prediction["estimate"]}
            for case, prediction in predictions.items()
        },
        "labels": {case: prediction["label"] for case, prediction in predictions.items()},
    }


def create_federation():
    """Create a server and its nodes in the working directory, with four finished runs and an interrupted one.

    The finished runs are a survey, an evaluation, and a private and a non-private training run. The server is
    killed during the fifth.
    """
    cohort.write_site_directories(Path("data"))
    for name, study_text in FEDERATION_STUDIES.items():
        Path(f"{name}.toml").write_text(study_text)
    run_released_command("server", "init", "--home", "server", "--address", reserve_loopback_address())
    with ExitStack() as stack:
        server = stack.enter_context(
            start_released_command("server", "start", "--home", "server", log="server.log")
        )
        for site in cohort.SITES:
            run_released_command("site", "invite", site, "--home", "server", "--out", f"{site}.invite")
            join_arguments = ("node", "join", f"{site}.invite", "--home", site, "--data", f"data/{site}")
            stack.enter_context(start_released_command(*join_arguments, log=f"{site}.log"))
        wait_until(lambda: Path("server.log").read_text().count("is online") == len(cohort.SITES))
        run_released_command("site", "invite", "gone", "--home", "server", "--out", "gone.invite")
        run_released_command("site", "revoke", "gone", "--home", "server")
        run_released_command("run", "survey", "--home", "server", "--study", "small.toml", "--wait")
        run_released_command(
            "run", "evaluate", "--home", "server", "--study", "small.toml", "--folds", 2, "--wait"
        )
        for study_name in FEDERATION_STUDIES:
            run_json = run_released_command(
                "run", "start", "--home", "server", "--study", f"{study_name}.toml", "--wait", "--json"
            )
        wait_until(lambda: len(list(Path().glob("*/runs/*/local-report.json"))) == 2 * len(cohort.SITES))
        study_hash = json.loads(run_json)["study_hash"]
        Path("north/policy.toml").write_text(
            f"require_approval = true\napproved_studies = ['{study_hash}']\n"
        )
        run_released_command("run", "export", "--home", "server", "--out", "run")
        previous_count = Path("server.log").read_text().count("Round 4:")
        run_released_command("run", "start", "--home", "server", "--study", "small.toml")
        wait_until(
            lambda: Path("server.log").read_text().count("Round 4:") > previous_count, poll_interval=0.005
        )
        server.kill()
    run_released_command("site", "invite", "east", "--home", "server", "--out", "east.invite")


def archive_federation(archive_path):
    """Write the working directory's federation to `archive_path`, without secrets or absolute data paths."""
    invitation_path = Path("east.invite")
    invitation_path.write_text(re.sub(r'(?s)\nkey = """.*?"""', '\nkey = "KEY"', invitation_path.read_text()))
    for site in cohort.SITES:
        settings_path = Path(site, "node.toml")
        settings_path.write_text(settings_path.read_text().replace(f"{Path.cwd()}/", ""))

    def exclude_secrets(member):
        return None if any(map(Path(member.name).match, SECRET_FILE_PATTERNS)) else member

    with tarfile.open(archive_path, "w:xz") as tar:
        for name in ("server", *cohort.SITES, "run", invitation_path):
            tar.add(name, filter=exclude_secrets)


def describe_federation():
    """Return the released version's JSON output for the federation in the working directory.

    The keys are the argument strings of the commands that list, show or export its runs, sites, logs and
    model cards.
    """
    runs = json.loads(run_released_command("run", "list", "--home", "server", "--json"))["runs"]
    assert [run["state"] for run in runs] == [*["finished"] * 4, "running"]
    commands = [f"{command} --home server" for command in ("run list", "site list", "server log")]
    commands += [f"run show {run['id']} --home server" for run in runs]
    commands += [f"run export {run['id']} --home server --out exported" for run in runs[:-1]]
    commands += [f"node audit --last 3 --home {site}" for site in cohort.SITES]
    commands += [f"node status --home {site}" for site in cohort.SITES]
    commands += [f"card {model_path}" for model_path in sorted(Path("north").glob("runs/*/model.fedmdd"))]
    return {command: json.loads(run_released_command(*command.split(), "--json")) for command in commands}


if __name__ == "__main__":
    version_directory = Path(__file__).resolve().parent / run_released_command("--version").split()[-1]
    version_directory.mkdir()
    with tempfile.TemporaryDirectory() as scratch_directory, chdir(scratch_directory):
        os.environ |= {"FEDMDD_CACHE": f"{scratch_directory}/cache", "USER": "coordinator", "SUDO_USER": ""}
        models = create_models(version_directory)
        create_federation()
        archive_federation(version_directory / "federation.tar.xz")
        expected = {
            "models": models,
            "subjects_per_site": cohort.SUBJECTS_PER_SITE,
            "commands": describe_federation(),
        }
    (version_directory / "expected.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")
