"""A questionnaire's items: finding their columns, summing them, and checking a total against them."""

import re
from collections.abc import Collection, Sequence

from fedmdd_common.datasets.cohort.cells import is_blank, strip_zero_decimals
from fedmdd_common.questionnaires import QUESTIONNAIRES, Questionnaire

_PHQ_ANSWERS = ("not at all", "several days", "more than half the days", "nearly every day")
_MIN_CELLS_WITHOUT_ZERO = 80  # real answers include a 0 long before this many


def find_item_columns(
    normalised_headers: Sequence[str], total_names: Collection[str]
) -> dict[str, list[int]]:
    """Return the column indices of the items of each questionnaire that has all of them.

    Items that name no version, such as bdi_1, belong to the version in `total_names`, or else the usual one.
    """
    index_by_header = {header: index for index, header in enumerate(normalised_headers)}
    columns, used_indices = {}, set[int]()
    for name, scale in sorted(QUESTIONNAIRES.items(), key=lambda item: item[0] not in total_names):
        families = [re.sub(r"(\d+|ii|fs)$", "", alias) for alias in scale.aliases]
        stems = [*scale.aliases, *(families if name in total_names or name.startswith("phq") else ())]
        for template in (
            f"{stem}{word}{{:{width}}}"
            for stem in stems
            for word in ("", "q", "item", "question")
            for width in (1, "02")
        ):
            headers = [template.format(number) for number in range(1, scale.item_count + 1)]
            if headers and all(header in index_by_header for header in headers):
                if used_indices.isdisjoint(indices := [index_by_header[header] for header in headers]):
                    columns[name] = indices
                    used_indices.update(indices)
                break
    return columns


def detect_item_offset(rows: Sequence[Sequence[str]], scale: Questionnaire) -> tuple[int, str]:
    """Return the code of the lowest answer in the item cells `rows`, and a warning unless it is surely 0."""
    codes = [code for cells in rows for code in map(_parse_item, cells) if code is not None]
    if 0 in codes:
        return 0, ""
    if scale.max_item_score + 1 in codes:
        return 1, (
            f"The {scale.title} items run from 1 to {scale.max_item_score + 1}, and not from 0, so their "
            "sum is "
            f"{scale.item_count} too high. That is subtracted."
        )
    if len(codes) >= _MIN_CELLS_WITHOUT_ZERO:
        return (
            0,
            f"No {scale.title} item is 0. If the answers are coded from 1, every total is "
            f"{scale.item_count} too high.",
        )
    return 0, ""


def check_total(total: str, cells: Sequence[str], offset: int, scale: Questionnaire) -> tuple[str, str]:
    """Return the score that the cell `total` and the item `cells` give, or else "" and any cause of doubt.

    `offset` is from `detect_item_offset`. An item outside its range, such as a missing code, is unanswered.
    """
    codes, total = list(map(_parse_item, cells)), "" if is_blank(total) else strip_zero_decimals(total)
    if any(code is None and not is_blank(cell) for code, cell in zip(codes, cells, strict=True)) and not any(
        code is not None for code in codes
    ):
        return total, ""  # the answers are words
    answers = [code for code in codes if code is not None and 0 <= code - offset <= scale.max_item_score]
    score = sum(answers) - offset * len(answers)
    stated_sums = {"", str(sum(answers)), str(score)}
    if len(answers) == scale.item_count:
        return (
            (str(score), "")
            if total in stated_sums
            else ("", f"is {total:.20}, but its items add up to {score}")
        )
    if (answers or total) and (total in stated_sums or offset):
        return "", f"has {scale.item_count - len(answers)} unanswered items of {scale.item_count}"
    return total, ""  # it was prorated, or entered without its items


def _parse_item(cell: str) -> int | None:
    """Return the code in `cell`, or None. The BDI-II has answers such as 1a, and exports add "1, Often"."""
    if (words := cell.strip().casefold()) in _PHQ_ANSWERS:
        return _PHQ_ANSWERS.index(words)
    match = re.fullmatch(r"(-?[0-9]{1,4})([ab]|\W+\D.*)?", strip_zero_decimals(cell.strip()))
    return int(match[1]) if match else None
