"""What several runs show together: their ranking, the mean over seeds, and the settings that were swept."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev

from argonne.console import first_few, plural
from argonne.reporting.runs import Run
from argonne.settings.flags import flag_name, names
from argonne.settings.options import IntervalOptions, MachineOptions

# Runs that differ only in these are repeats of one experiment.
_INCIDENTAL = {"seed", "cache_dir", *names(MachineOptions), *names(IntervalOptions)} - {"precision", "rollback_spikes"}


@dataclass(eq=False)
class Group:
    """Runs that differ only in their seed, or one run alone."""

    runs: list[Run]
    text: str  # the hash of their validation text
    rank: int | None = None
    edges: dict[str, str] = field(default_factory=dict)  # where it is best, at a setting's "lowest" or "highest" value

    def scores(self, key: str) -> list[float]:
        """The runs' latest values. One that is behind the others is left out, unless it has diverged."""
        curves = [run.curves[key] for run in self.runs if run.curves[key]]
        furthest = max(map(max, curves), default=0)
        return [curve.last for curve in curves if furthest in curve or math.isinf(curve.last)]

    def mean(self, key: str) -> float:
        return fmean(self.scores(key) or [math.inf])

    def std(self, key: str) -> float | None:
        """The sample standard deviation, which one run doesn't have."""
        scores = self.scores(key)
        return stdev(scores) if len(scores) > 1 and math.isfinite(sum(scores)) else None

    def setting(self, name: str) -> str:
        return self.runs[0].setting(name)

    def number(self, name: str) -> float | None:
        value = self.runs[0].settings.get(name)
        return value if type(value) in (int, float) else None

    @property
    def was_tried(self) -> bool:
        """False while nothing is known yet. A run that diverges may never get to a validation."""
        rollbacks = [event for run in self.runs for event in run.events if event.name == "rollback"]
        return bool(rollbacks or self.scores("val_loss"))


class Sweep:
    """Runs are ranked by their latest validation, and only against those that scored the same text."""

    def __init__(self, runs: Sequence[Run]) -> None:
        validated = [run for run in runs if math.isfinite(run.curves["val_loss"].last)]
        has_bytes = all(math.isfinite(run.curves["val_bpb"].last) for run in validated)
        self.metric = "val_bpb" if has_bytes else "val_loss"
        self.texts = [text for text, _ in Counter(run.text for run in validated).most_common()] or [""]

        alone = [Group([run], run.text if run.text in self.texts else self.texts[0]) for run in runs]
        self.ranks = {group.runs[0]: group.rank for group in self._ranked(alone)}  # best first
        self.runs = list(self.ranks)
        self.differing = _differing(runs)
        self.varied = [name for name in self.differing if name not in _INCIDENTAL]
        self.groups = self._ranked(_over_seeds(alone, self.varied))
        self.swept = _independent(self.groups, self.varied)
        for name in self.swept:
            for best, *others in self.lines(name):
                _note_edge(name, best, others)

    @property
    def has_seeds(self) -> bool:
        return len(self.groups) < len(self.runs)

    def lines(self, name: str) -> list[list[Group]]:
        """The sets of groups that differ in the swept setting `name`, and in no other. Each has its best first."""
        lines = defaultdict(list)
        for group in self.groups:
            others = tuple(group.setting(other) for other in self.swept if other != name)
            if group.was_tried:
                lines[group.text, others].append(group)
        return [line for line in lines.values() if len({group.setting(name) for group in line}) > 1]

    def describe_line(self, name: str, group: Group) -> str:
        """What sets the line of `name` that has this group apart from the other lines."""
        words = [f"{other} {group.setting(other)}" for other in self.swept if other != name]
        if len(self.texts) > 1:
            words.append(f"text {group.text[:8]}")
        return ", ".join(words)

    @property
    def warning(self) -> str | None:
        if len(self.texts) == 1:
            return None
        scored = [run for run in self.runs if run.curves["val_loss"]]
        sets = [first_few([run.name for run in scored if run.text == text], 3) for text in self.texts]
        return (
            f"the runs were validated on different text ({first_few(sets, 4, '; ')}), and are ranked only within each. "
            "Give them one --val-data, or score them with `argonne evaluate RUN --data FILE`."
        )

    def findings(self) -> Iterator[str]:
        for name in self.swept:
            flag = flag_name(name).replace(".", " ")
            places = defaultdict(list)
            for group in self.groups:
                if name in group.edges:
                    places[group.setting(name), group.edges[name]].append(self.describe_line(name, group))
            for (value, edge), lines in places.items():
                where = f" with {first_few(lines, 3, '; ')}" if len(lines) < len(self.lines(name)) else ""
                yield (
                    f"The best {flag}{where} is {value}, at the grid's edge. It is the {edge} that was "
                    "tried, so a better one may lie beyond."
                )
        unfinished = sum(run.status != "finished" for run in self.runs)
        if unfinished and len(self.runs) > 1:
            yield f"With {plural(unfinished, 'run')} not finished, the ranking goes by the latest validation."

    def _ranked(self, groups: list[Group]) -> list[Group]:
        """Best first within each text. Equal groups share a rank.

        One with no finite result has none, nor has one that reads later tokens, or that is alone with its text.
        """
        scores = {group: group.mean(self.metric) if group.runs[0].causal else math.inf for group in groups}
        for group, score in scores.items():
            rivals = [scores[other] for other in groups if other.text == group.text and math.isfinite(scores[other])]
            if math.isfinite(score) and (len(rivals) > 1 or len(self.texts) == 1):
                group.rank = 1 + sum(rival < score for rival in rivals)
        return sorted(groups, key=lambda group: (group.rank is None, self.texts.index(group.text), scores[group]))


def _note_edge(name: str, best: Group, others: list[Group]) -> None:
    value = best.number(name)
    tried = {other.number(name) for other in others}
    rest = [number for number in tried if number is not None and number != value]
    if best.rank and value and rest:  # nothing is below 0
        if value < min(rest):
            best.edges[name] = "lowest"
        elif value > max(rest):
            best.edges[name] = "highest"


def _differing(runs: Sequence[Run]) -> list[str]:
    """The settings in which the runs differ, apart from their folders. Runs without settings are ignored."""
    every = dict.fromkeys(name for run in runs for name in run.settings if name != "out")
    return [name for name in every if len({run.setting(name) for run in runs if run.settings}) > 1]


def _over_seeds(alone: list[Group], varied: list[str]) -> list[Group]:
    """A seed counts once in a group, since a repeat of it would understate the spread."""
    groups: dict[tuple, Group] = {}
    repeats: Counter[tuple] = Counter()
    for one in alone:
        experiment = (one.text, *map(one.setting, varied))
        trial = (experiment, one.setting("seed"))
        repeats[trial] += 1
        groups.setdefault((experiment, repeats[trial]), Group([], one.text)).runs += one.runs
    return list(groups.values())


def _independent(groups: list[Group], varied: list[str]) -> list[str]:
    """The settings that don't follow from earlier ones, as the default lr does from the width.

    config.yaml has each setting after those that it follows from, except that the width comes late. A plugin's
    arguments go first, the most varied leading, so that the stock model is a point on their line.
    """

    def combinations(settings: list[str]) -> int:
        return len({tuple(map(group.setting, settings)) for group in groups})

    def order(name: str) -> int:
        if name.startswith("plugin_args."):
            return -combinations([name])
        return name != "n_embd"

    swept: list[str] = []
    for name in sorted(varied, key=order):
        if combinations([*swept, name]) > combinations(swept):
            swept.append(name)
    return swept
