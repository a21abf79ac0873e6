"""The approval sheet: an analysis plan in plain words, for a hospital's staff and data protection officer."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from fedmdd_common.config.plan import MAX_STRONG_EPSILON, AnalysisPlan
from fedmdd_common.formatting import format_epsilon, format_name_list
from fedmdd_common.questionnaires import QUESTIONNAIRES
from fedmdd_common.reports.rendering import render_template
from fedmdd_common.signals import SIGNALS

_TERMINAL_WIDTH = 100
_TARGET_TITLES = {"label": "the diagnosis", **{name: scale.title for name, scale in QUESTIONNAIRES.items()}}
_RELEASES = (
    "Recordings, subject ids, file names, dates and recording headers never leave.",
    "Sums over subjects leave, with each subject's part limited and random noise added: of features, model "
    "updates, test results, age, sex, questionnaire scores and the further columns above, and of how the "
    "classes rank on equipment, duration and date. The coordinator can read only the total of {min_sites} or "
    "more hospitals, even if only one has a column. All of them get the model.",
    "These leave without noise: counts of subjects by class and by reason for exclusion, and the kinds of "
    "equipment and electrodes.",
)
_LIMITS = (
    "A study without noise, and a model from elsewhere, each wait for a separate approval.",
    "An exact count can reveal the class of a subject whom only one study's settings exclude.",
    "The design and the code have had no outside audit.",
)


@dataclass(frozen=True)
class SheetSection:
    """A heading with labelled facts, then paragraphs."""

    heading: str
    facts: Sequence[tuple[str, str]] = ()
    paragraphs: Sequence[str] = ()


@dataclass(frozen=True)
class SiteFacts:
    """What a hospital's policy and ledger add to a plan on its sheet."""

    signals: Sequence[str]  # those that both the policy and the plan allow
    table_columns: Sequence[str]  # the policy's names and patterns
    min_sites: int
    requires_masks: bool
    run_count: int  # of the plan, so far
    plan_epsilon: float  # spent under the plan so far
    total_epsilon: float  # spent under all plans
    epsilon_budget: float | None  # the policy's limit for all plans
    status: str  # whether it is approved, and by whom


def build_plan_sections(plan: AnalysisPlan, site: SiteFacts) -> list[SheetSection]:
    """Return the sections that describe `plan` at the hospital with the facts `site`."""
    sources = [SIGNALS[signal].title for signal in site.signals if not SIGNALS[signal].extract_from_table]
    if site.table_columns and any(SIGNALS[signal].extract_from_table for signal in plan.signals):
        plan_limit = (
            f", as far as they match {format_name_list(plan.table_columns, 20)}" if plan.table_columns else ""
        )
        sources.append(f"the table's columns {format_name_list(site.table_columns, 20)}{plan_limit}")
    budget = f"ε = {format_epsilon(plan.epsilon)} at δ = {plan.delta:g}, in at most {plan.max_runs} runs"
    if site.epsilon_budget:
        site_budget = format_epsilon(site.epsilon_budget)
        budget += f". This hospital's policy allows ε = {site_budget} for all plans together"
    spent = (
        f"ε = {format_epsilon(site.plan_epsilon)} in {site.run_count} runs of this plan, and "
        f"ε = {format_epsilon(site.total_epsilon)} in all"
    )
    facts = [
        ("Purpose", plan.purpose),
        ("Investigator", plan.investigator),
        ("Ethics reference", plan.ethics_reference),
        ("Hospitals", ", ".join(plan.sites) or "Any that the coordinator invites"),
        ("Data", ", ".join(sources) or "None that this hospital's policy allows"),
        ("Further columns", ", ".join(dict(plan.covariates)) or "None"),
        ("Models predict", ", ".join(_TARGET_TITLES.get(target, target) for target in plan.targets)),
        ("Jobs", ", ".join(plan.jobs)),
        ("Budget", budget),
        ("Spent so far", spent),
        ("Expires", f"After {plan.expires}"),
        ("Status", site.status),
        ("Hash", plan.compute_digest()),
    ]
    releases = [text.format(min_sites=site.min_sites) for text in _RELEASES]
    if not site.requires_masks:
        releases.append(
            "This hospital's policy also lets a study turn the masks off, which shows its own sums."
        )
    return [
        SheetSection("Analysis plan", facts),
        SheetSection("What leaves the hospital", paragraphs=releases),
        SheetSection(
            "What the protection covers",
            _list_protections(plan, min(plan.epsilon, site.epsilon_budget or plan.epsilon)),
        ),
        SheetSection("What it does not cover", paragraphs=_LIMITS),
    ]


def format_sheet(title: str, sections: Sequence[SheetSection]) -> str:
    """Return the sheet with `title` and `sections` as wrapped text for a terminal."""
    lines = [title]
    for section in sections:
        lines += ["", section.heading.upper()]
        for text in (*(f"{label}: {value}" for label, value in section.facts), *section.paragraphs):
            lines += textwrap.wrap(
                text, _TERMINAL_WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
            )
    return "\n".join(lines)


def render_sheet(title: str, sections: Sequence[SheetSection]) -> str:
    """Return the sheet with `title` and `sections` as a self-contained, printable HTML page without
    scripts.
    """
    return str(render_template("approval.html", title=title, sections=sections))


def _list_protections(plan: AnalysisPlan, epsilon: float) -> list[tuple[str, str]]:
    """Return what each kind of adversary can learn under `plan`, whose effective budget is `epsilon`."""
    bound = f"ε = {format_epsilon(epsilon)}"
    before_approval = ("Anyone, before approval", "Nothing that is derived from subjects leaves.")
    if epsilon <= MAX_STRONG_EPSILON:
        guarantee = f"Differential privacy with {bound} bounds what they learn about any one subject."
        return [
            before_approval,
            ("A coordinator, even with a modified server, and anyone with a model", guarantee),
        ]
    return [
        before_approval,
        (
            "A coordinator who uses any command, setting or file",
            "Comparing two runs does not give a subject's record, though a coarse trait, such as how "
            "the model scores "
            "them, may be guessed. Each repeat of the comparison sharpens it, which is why the plan "
            "ends after "
            f"{plan.max_runs} runs.",
        ),
        ("Someone with a model and a subject's recording", "They may infer whether that subject took part."),
        (
            "A coordinator with a modified server",
            f"Only the budget applies, and {bound} is too large to be a guarantee. For one, ask for a "
            "plan with ε of "
            f"{MAX_STRONG_EPSILON} or less, which costs accuracy.",
        ),
    ]
