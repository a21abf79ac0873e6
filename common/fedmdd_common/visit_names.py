"""The names of visits, as tables, file names and studies spell them."""

import re
import unicodedata

BASELINE = "baseline"
_ABBREVIATIONS = {"wk": "week", "w": "week", "v": "visit", "fu": "followup", "posttreatment": "post"}
_ABBREVIATIONS |= dict.fromkeys(("base", "bl", "pre", "pretreatment"), BASELINE)
_DAYS_BY_UNIT = {"week": 7, "month": 30, "year": 365}
_NAME_IN_PATH = re.compile(
    r"(?<![a-z])(ses-[a-z0-9]+|baseline|follow.?up\d*|(week|wk|month|visit)[-_ ]?\d+|pre|post)(?![a-z])"
)


def normalise_visit(name: str) -> str:
    """Return a comparison key for the visit `name`. "Week 08", "ses-wk8" and "week_8_arm_1" give "week8"."""
    text = re.sub(
        r"^ses-|[_ ]arm[_ ]\d+$|\(arm \d.*|(?<=\d)\.0+$",
        "",
        unicodedata.normalize("NFKC", name).casefold().strip(),
    )
    text = re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"[\W_]", "", text))
    text = re.sub(r"^(\d+)(week|wk|month|year)s?$", r"\2\1", text)
    word = text.rstrip("0123456789")
    return _ABBREVIATIONS.get(word, word) + text[len(word) :]


def find_visit_in_path(relative_path: str) -> str:
    """Return the name of the last visit that `relative_path` mentions, or "" if there is none."""
    return next((match[1] for match in [*_NAME_IN_PATH.finditer(relative_path.casefold())][-1:]), "")


def get_visit_rank(key: str) -> tuple[int, int, str]:
    """Return a sort key that puts the normalised visit `key` in its probable chronological order."""
    word, digits = key.rstrip("0123456789"), "".join(re.findall(r"\d", key))[:12]
    phases = (
        "screen|enrol|consent",
        f"{BASELINE}|initial|intake|admission",
        "(?!post|follow|end|final|discharge)",
        "",
    )
    phase = next(index for index, pattern in enumerate(phases) if re.match(pattern, key))
    return phase, int(digits or 0) * _DAYS_BY_UNIT.get(word, 1), key
