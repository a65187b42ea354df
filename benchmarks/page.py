"""Rewrite the tables and the plot of docs/performance.md from the files in benchmarks/results/."""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from ktg_fast.reporting.canvas import rendered, styled

from .cases import OTHER_GRAPHS

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/performance.md"
# A benchmark, its name on the page, and its goal against eager on a GPU, a CPU with native bf16, and one without.
GOALS = {
    "loss[3-nodes]": ("Loss and gradient, 3 nodes × 64 × 100", 20, 3, None),
    "loss[7-nodes]": ("The same, 7 nodes", 100, 8, None),
    "loss[5-nodes-windows]": ("The same, 5 nodes, windows on 14×14 maps", 500, 50, None),
    "epoch[three-resnet32]": ("Epoch: three ResNet-32s", 20, 2.5, 1.4),
    "epoch[mixed]": ("Epoch: ResNet-32, WRN-28-2, frozen ResNet-110", 20, 2.5, 1.4),
    "epoch[three-abn18]": ("Epoch: three ABN ResNet-18s, 224 pixels", 20, 2.5, 1.4),
}
CASES = {
    "three-resnet32": "Three ResNet-32s",
    "mixed": "ResNet-32, WRN-28-2, frozen ResNet-110",
    "three-abn18": "Three ABN ResNet-18s",
}


def duration(seconds):
    unit, name = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{seconds / unit:.3g} {name}"


def timing(row):
    return duration(row["median"]) + (f" ± {100 * row['spread'] / row['median']:.0f}%" if row["rounds"] > 1 else "")


def table(headings, rows):
    return (
        "\n".join("| " + " | ".join(map(str, row)) + " |" for row in (headings, ["---"] * len(headings), *rows))
        if rows
        else ""
    )


def fastest(timings, prefix):
    return min(row["median"] for name, row in timings.items() if name.startswith(prefix))


def goals(results, column):
    rows = []
    for key, (name, *wanted) in GOALS.items():
        goal, timings = f"{wanted[column]}x" if wanted[column] else "none", results.get(key, {}).get("timings", {})
        if not any(kind.startswith("tuned") for kind in timings):
            rows.append((name, *["not measured"] * 2, goal, "not measured"))
            continue
        eager, tuned = (fastest(timings, kind) / timings["ours"]["median"] for kind in ("eager", "tuned"))
        against_tuned = f"{tuned:.2f}x"
        if "ours, compiled" in timings:
            plain, compiled = (
                timings["tuned"]["median"] / timings["ours"]["median"],
                timings["tuned, compiled"]["median"] / timings["ours, compiled"]["median"],
            )
            against_tuned += f" (neither compiled: {plain:.2f}x; both: {compiled:.2f}x)"
        rows.append((name, timing(timings["ours"]), f"{eager:.2f}x", goal, against_tuned))
    return table(
        ("Work", "ktg_fast", "Against eager", "Goal", "Against the best tuned"), rows + searches(results, column)
    )


def searches(results, column):
    """Each ratio is of throughputs, from one run, against the fastest baseline of its kind in that run."""

    def ratio(against, state):
        timings = results.get(f"search[{against}]", {}).get(state, {})
        paces = {name: row["seconds"] / row["trial_epochs"] for name, row in timings.items()}
        others = [pace for name, pace in paces.items() if name != "ours"]
        return f"{min(others) / paces['ours']:.2f}x" if others else "not measured"

    rows = []
    for state in ("cold", "warm"):
        ours = results.get("search[tuned]", {}).get(state, {}).get("ours")
        tuned = ratio("tuned", state)
        tuned += f" (both compiled: {ratio('compiled', state)})" if "search[compiled]" in results else ""
        time, goal = duration(ours["seconds"]) if ours else "not measured", ("30x", "3x", "none")[column]
        rows.append((f"Search in the 3-node ACCV space, {state}", time, ratio("eager", state), goal, tuned))
    return rows


def counts():
    record = json.loads((ROOT / "benchmarks/counts.json").read_text())
    rows = [
        (
            case,
            kind.replace("ours", "ktg_fast"),
            *(f"{row[key]:,}" for key in ("kernels", "launches", "syncs")),
            duration(row["host seconds"]),
            f"1/{found['eager']['host seconds'] / row['host seconds']:.0f}",
        )
        for case, found in record["results"].items()
        for kind, row in found.items()
    ]
    networks = [
        (
            model,
            kind,
            *(row[key] for key in ("step", "evaluation")),
            *(f"{row[key] / 2**20:.0f} MiB ({row[key] / found['stock'][key]:.3f})" for key in ("moved", "held")),
        )
        for model, found in record["networks"].items()
        for kind, row in found.items()
    ]
    headings = "Network", "Stock, or the fused tiling", "Kernels in a step", "In an evaluation", "Moved", "Held"
    versions = " and ".join(f"{name} {version}" for name, version in record["versions"].items())
    return (
        f"## Counts from the CUDA stand-in\n\nOne step at batch 64, with {versions}. **These are not GPU times.**"
        "\n\n"
        + table(("Graph", "", "Kernels", "Launches", "Syncs", "Host time", "Share of eager's"), rows)
        + "\n\nOne network's replayed passes, not compiled. In brackets is the share of the stock operators'.\n\n"
        + table(headings, networks)
    )


def variants(results, *keys):
    return table(
        ("", "Time"),
        [(name, timing(row)) for key in keys for name, row in results.get(key, {}).get("timings", {}).items()],
    )


def anatomy(results):
    rows = []
    for case, name in CASES.items():
        floor, profile = (results.get(f"{kind}[{case}]") for kind in ("floor", "profile"))
        if profile:
            shares = ", ".join(
                f"{op.removeprefix('aten::')[:40]} {share:.0%}" for op, share in list(profile["shares"].items())[:4]
            )
            kinds = "arithmetic_floor", "memory_floor"
            rows.append(
                (name, *(f"{floor['epoch'] / floor[k]:.1f}x" if floor else "not measured" for k in kinds), shares)
            )
    return table(("Graph", "Over the arithmetic floor", "Over the memory floor", "Operators' time"), rows)


def details(results):
    launches = results.get("launches_and_host_reads", {}).get("counts", {})
    parts = {
        "An epoch of other graphs": table(
            ("Graph", "ktg_fast", "Against eager", "Against the best tuned"),
            [
                (name, timing(t["ours"]), *(f"{fastest(t, k) / t['ours']['median']:.2f}x" for k in ("eager", "tuned")))
                for name in OTHER_GRAPHS
                if (t := results.get(f"epoch[{name}]", {}).get("timings"))
            ],
        ),
        "Where an epoch goes": anatomy(results),
        "Peak memory in training": table(
            ("Graph", "ktg_fast", "Share of eager's"),
            [
                (name, f"{peak['ours']} MiB", f"{peak['ours'] / peak['eager']:.2f}x")
                for case, name in CASES.items()
                if (peak := results.get(f"memory[{case}]", {}).get("megabytes"))
            ],
        ),
        "A step of three ResNet-32s": table(
            ("", "Launches", "Host reads"),
            [(k, f"{c['launches']:.0f}", f"{c['host reads']:.0f}") for k, c in launches.items()],
        ),
        **{
            f"Fused convolutions: {key.removeprefix('fused_').replace('[', ', ').rstrip(']')}": variants(results, key)
            for key in results
            if key.startswith("fused_")
        },
        "What each part adds to that epoch": variants(results, "without"),
        "More data, other batches, and a search's trials at once": variants(
            results, "ten_times_the_data", "batch_size", "trials_at_once"
        ),
        "Loading 400 JPEGs of 500×375": variants(results, "loading"),
        "Whole commands, with Python's start": variants(results, "commands"),
    }
    if saving := results.get("saving"):
        parts["Whole commands, with Python's start"] += (
            f"\n\nCheckpoints took {saving['share']:.1%} of a run that saved {saving['saves']} times."
        )
    if many := results.get("6000_trials"):
        parts["6,000 trials of a trivial model"] = table(
            ("", "Near the start", "Near the end"),
            [
                ("A trial", duration(many["trial_early"]), duration(many["trial_late"])),
                ("Resident memory", f"{many['megabytes_early']} MiB", f"{many['megabytes_late']} MiB"),
                ("Reopening the study and running one more trial", "", duration(many["reopen_and_run_one_more"])),
                ("`status`; `report`", "", f"{duration(many['status'])}; {duration(many['report'])}"),
            ],
        )
    return "".join(f"\n\n### {title}\n\n{text}" for title, text in parts.items() if text)


def plot(results, path):
    sizes = {
        tuple(map(int, re.findall(r"\d+", key))): row["timings"]
        for key, row in results.items()
        if key.startswith("loss_size")
    }
    if not sizes:
        return ""
    with styled():
        figure = Figure((10, 2.9))
        for axis, axes in enumerate(figure.subplots(1, 3)):
            usual = [value for k, value in enumerate((3, 64, 100)) if k != axis]
            chosen = sorted(size for size in sizes if [value for k, value in enumerate(size) if k != axis] == usual)
            for kind in ("ours", "eager", "tuned"):
                axes.loglog(
                    [size[axis] for size in chosen],
                    [1e3 * sizes[size][kind]["median"] for size in chosen],
                    "o-",
                    label=kind,
                )
            axes.set(xlabel=("nodes", "batch", "classes")[axis])
            axes.minorticks_off()
            axes.set_xticks([size[axis] for size in chosen], [f"{size[axis]:,}" for size in chosen], size=8)
            axes.yaxis.set_major_formatter("{x:g}")
        figure.axes[0].set_ylabel("loss and gradient, ms")
        figure.axes[0].legend()
        path.write_bytes(rendered(figure, "png"))
    return f"\n\n![The loss's time against nodes, batch and classes](images/{path.name})"


def main():
    sections, any_gpu = [], False
    for path in sorted((ROOT / "benchmarks/results").glob("*.json")):
        machine, results = (json.loads(path.read_text())[key] for key in ("machine", "results"))
        any_gpu |= (on_gpu := "CUDA" in machine["path"])
        column = 0 if on_gpu else 1 if machine["precision"].startswith("bf16") else 2
        versions = ", ".join(f"{name} {machine[name]}" for name in ("python", "torch", "triton"))
        picture = plot(results, ROOT / "docs/images" / f"{path.stem}.png")
        sections.append(
            f"## {machine['device']}, {machine['precision']}\n\nWith {versions}.\n\n"
            f"{goals(results, column)}{picture}{details(results)}"
        )
    sections.insert(0, counts())
    if not any_gpu:
        sections.insert(0, f"## H100\n\nThe goal against tuned is 3x in every row.\n\n{goals({}, column=0)}")
    before, rest = PAGE.read_text().split("<!-- figures -->")
    PAGE.write_text(
        before + "<!-- figures -->\n\n" + "\n\n".join(sections) + "\n\n<!-- end -->" + rest.split("<!-- end -->")[1]
    )


if __name__ == "__main__":
    main()
