"""How figures and graphs are put into words, the same in the terminal and in reports."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any


def percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{100 * fraction:.2f}%"


def points(mean: float, interval: float, signed: bool = False) -> str:
    return f"{100 * mean:{'+' if signed else ''}.2f} ± {100 * interval:.2f}"


def guessing_bound(share: float, images: int) -> float:
    """The accuracy that a guess can reach by luck, where it is right for `share` of the images on average."""
    return share + min(2 * (share * (1 - share) / images) ** 0.5, (1 - share) / 4)


def verdict(mean: float, within_noise: bool) -> str:
    return "within noise" if within_noise else "better" if mean > 0 else "worse"


def failure_note(diverged: list[str], failed: Mapping[str, str]) -> str:
    """For a comparison."""
    counted = f"Diverged, and counted as guessing at random: {'; '.join(diverged)}. " if diverged else ""
    graphs = "; ".join(f"{name} ({what})" for name, what in failed.items())
    return f"{counted}No gain is claimed for or over a graph that failed: {graphs}." if failed else ""


def marked(name: str, failed: Mapping[str, str]) -> str:
    return f"{name} (failed)" if name in failed else name


def failed_trials(trials: list[dict[str, Any]], most: int = 3) -> list[str]:
    """The commonest reasons, each with its first trial."""
    numbers = defaultdict(list)
    for trial in trials:
        if "reason" in trial:
            numbers[trial["reason"]].append(trial["number"])
    commonest = sorted(numbers.items(), key=lambda item: -len(item[1]))[:most]
    return [f"Trial {n[0]}{f' and {len(n) - 1} more' if n[1:] else ''} failed: {reason}" for reason, n in commonest]


def edge_words(edge: Mapping[str, Any]) -> str:
    """An edge's gate, and whatever else about it is not the default."""
    words = [edge.get("gate", "through")]
    prob, attention = edge.get("prob", "closer"), edge.get("attention", "none")
    if (prob, attention) != ("closer", "none"):
        words += [f"{term} {way}" for term, way in (("prob", prob), ("attention", attention)) if way != "none"]
    words += [edge["loss"]] if edge.get("loss") else []
    return ", ".join(words + ([f"T={edge['temperature']:g}"] if edge.get("temperature", 1) != 1 else []))


def graph_words(graph: Mapping[str, Any]) -> str:
    nodes = ", ".join(f"{name}: {node.get('model')}" for name, node in graph["nodes"].items())
    return "\n".join([nodes, *(f"{edge['from']} → {edge['to']}: {edge_words(edge)}" for edge in graph["edges"])])
