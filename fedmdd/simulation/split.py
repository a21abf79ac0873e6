"""`fedmdd.split`: copying a cohort into one directory for each site."""

from dataclasses import replace
from pathlib import Path

from fedmdd.arguments import PathLike, SiteCount, StudyLike, resolve_study, validate_arguments
from fedmdd.simulation.shards import partition_subjects
from fedmdd.subjects import prepare_usable_subjects
from fedmdd_common.config.schemes import PartitionScheme
from fedmdd_common.datasets.cohort.read import read_cohort
from fedmdd_common.datasets.cohort.write import require_new_directory, write_cohort
from fedmdd_common.datasets.complete import complete_study
from fedmdd_common.errors import OptionError
from fedmdd_common.runtime.progress import ProgressCallback, ignore_progress
from fedmdd_common.subjects import Subject


@validate_arguments
def split(
    data: PathLike,
    *,
    out: PathLike,
    sites: SiteCount | None = None,
    scheme: PartitionScheme = "iid",
    study: StudyLike = None,
    seed: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> dict[Path, dict[str, int]]:
    """Copy the usable subjects of `data` into `out/site-N`, and return class counts by directory.

    `scheme` sets how they are partitioned into `sites` sites. With `scheme="site"`, the sites come from the
    subject table and are numbered in the order of their names. Any other scheme requires `sites`.
    """
    if sites is None and scheme != "site":
        raise OptionError(
            "sites", "give the number of sites, or use the scheme 'site' for the subject table's."
        )
    cohort = read_cohort(Path(data))
    require_new_directory(Path(out), outside=Path(data))
    resolved_study, class_counts_by_directory = complete_study(resolve_study(study, seed=seed), cohort), {}
    shards = partition_subjects(
        prepare_usable_subjects(cohort, resolved_study, progress), sites or 0, scheme, resolved_study.seed
    )
    if sites not in (None, len(shards)):
        raise OptionError(
            "sites", f"omit it, because the scheme 'site' takes the subject table's {len(shards)} sites."
        )
    listed_by_id = {subject.id: subject for subject in cohort.subjects}
    for site_number, site_subjects in enumerate(shards, 1):
        site_directory, labels = (
            Path(out, f"site-{site_number}"),
            [prepared.label for prepared in site_subjects],
        )
        subjects = [
            _restore_visits(prepared.subject, listed_by_id[prepared.subject.id]) for prepared in site_subjects
        ]
        write_cohort(subjects, site_directory, source=cohort, copy=True)
        class_counts_by_directory[site_directory] = {
            class_name: labels.count(index) for index, class_name in enumerate(resolved_study.classes)
        }
    return class_counts_by_directory


def _restore_visits(selected: Subject, listed: Subject) -> Subject:
    """Return the subject as `listed` in the table, with every visit, but only the signals of `selected`."""
    source = listed if listed.visits else selected
    return replace(listed, recordings={signal: source.recordings[signal] for signal in selected.recordings})
