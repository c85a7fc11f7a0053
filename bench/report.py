"""Make Markdown tables and SVG charts from the raw figures that `python -m bench` saves."""

import argparse
from collections import Counter, defaultdict
from pathlib import Path

from bench import store
from bench.figures import number_text, shown_value, traffic_text
from bench.store import NOT_REACHED, PASSED, SKIPPED

_RATE = ", in frames a second"
_OURS = "fastdet", "fastdet fp32", "fastdet int16"
# The tables that get a chart, each with the end of its file's name. Older results have "network".
_CHARTS = {name: name for name in ("detector", "yolo_detect", "ssd_detect")}
_CHARTS |= dict.fromkeys((f"network{_RATE}", f"network, 1 thread, one image{_RATE}"), "network")


def merged(paths):
    """The runs and rows of several files. Of two tries at a row, the later one counts."""
    runs, rows = [], {}
    for results in map(store.read, paths):
        runs += results["runs"]
        for row_id, row in results["rows"].items():
            if row_id not in rows or row["outcome"] not in (NOT_REACHED, SKIPPED):
                rows[row_id] = row
    if len({tuple(run[key] for key in store.HARDWARE) for run in runs}) > 1:
        raise SystemExit("These files come from different hardware. Make a report for each.")
    # A row for a whole stage or file is out of date once another run has got inside it.
    entered = {
        whole
        for row_id, row in rows.items()
        if store.is_test(row_id)
        for whole in (row["stage"], row_id.partition("::")[0])
    }
    return runs, {row_id: row for row_id, row in rows.items() if row_id not in entered}


def write(runs, rows, path):
    lines, (tables, incomplete, traffic) = list(_heading(runs, rows)), _figures(rows)
    for title, cases in tables.items():
        columns = list(dict.fromkeys(name for figures in cases.values() for name in figures))
        speed_ups = {case: _speed_ups(title, figures) for case, figures in cases.items()}
        table = [["Case", *columns], ["---", *["---:"] * len(columns)]]
        for case, figures in cases.items():
            cells = [_cell(figures, speed_ups[case], name) for name in columns]
            marks = (" †" * ((title, case, name) in incomplete) for name in columns)
            table.append([case, *map(str.__add__, cells, marks)])
        if title in traffic:
            last = ["fastdet's bytes a second", "---:", *(traffic[title].get(x, "") for x in cases)]
            table = [[*row, cell] for row, cell in zip(table, last, strict=True)]
        lines += ["", f"## {title}", "", *(f"| {' | '.join(row)} |" for row in table)]
        if any(key[0] == title for key in incomplete):
            lines += ["", "† A variant of this contender has no figure, and might be faster."]
        lines += _chart(title, speed_ups, path)
    unfinished = {k: row for k, row in rows.items() if row["outcome"] not in (PASSED, SKIPPED)}
    lines += ["", "## Rows that did not pass", ""] * bool(unfinished)
    lines += [f"- {row['outcome']}: `{row_id}`" for row_id, row in unfinished.items()]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _heading(runs, rows):
    def each(describe):
        return "; ".join(dict.fromkeys(map(describe, runs)))

    last = runs[-1]
    yield f"# Results on {last['gpu'] or last['cpu']}"
    yield ""
    yield "Written by `python -m bench.report`. Times are medians in milliseconds. In brackets is"
    yield "fastdet's speed over that column's, so above 1× fastdet is ahead. Of two figures, the"
    yield "first is for fastdet in fp32 and the second for int16."
    yield ""
    yield "- Date: " + each(lambda run: run["date"][:10])
    yield "- Commit: " + each(lambda run: f"{run['commit'] or 'unknown'} (source {run['source']})")
    vectors = f", {last['vectors']}" if last.get("vectors") else ""
    yield f"- CPU: {last['cpu']}{vectors}, {last['threads']} threads"
    yield f"- GPU: {last['gpu'] or 'none'}"
    yield "- " + each(lambda run: ", ".join(f"{k} {v}" for k, v in run["versions"].items()))
    for stage in dict.fromkeys(row["stage"] for row in rows.values()):
        counts = Counter(row["outcome"] for row in rows.values() if row["stage"] == stage)
        tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        seconds = sum(run["seconds"].get(stage, 0) for run in runs)
        text = rows[stage].get("reason", tally) if stage in rows else f"{tally} in {seconds} s"
        yield f"- Stage `{stage}`: {text}"


def _figures(rows):
    """Values by table, case and contender; the keys of those that lack a variant; our traffic.

    Of a contender's variants, which are named "contender: variant", the best counts.
    """

    def without_variant(row_id):
        contender = rows[row_id]["contender"]
        return row_id.replace(contender, contender.partition(":")[0])

    lacking = {without_variant(x) for x, row in rows.items() if row["outcome"] != PASSED}
    tables, incomplete = defaultdict(lambda: defaultdict(dict)), set()
    traffic = defaultdict(dict)
    for row_id, row in rows.items():
        for figure in row.get("figures", ()):
            title, case = figure["table"] + _RATE * ("frames" in figure), figure["case"]
            name, _, variant = figure["contender"].partition(":")
            values = tables[title][case]
            known = [x for x in (values.get(name), shown_value(figure)) if x is not None]
            values[name] = (max if "frames" in figure else min)(known, default=None)
            if variant and without_variant(row_id) in lacking:
                incomplete.add((title, case, name))
            if name == "fastdet" and "share_of_copy" in figure:
                traffic[title][case] = traffic_text(figure)
    return tables, incomplete, traffic


def _speed_ups(title, figures):
    """For each other contender: fastdet's speed over its speed, in each of our precisions."""
    ours, is_rate = [figures[x] for x in _OURS if figures.get(x)], title.endswith(_RATE)
    if not ours or (" in " in title and not is_rate):
        return {}
    peers = {name: x for name, x in figures.items() if x and name not in _OURS}
    return {name: [y / x if is_rate else x / y for y in ours] for name, x in peers.items()}


def _cell(figures, speed_ups, name):
    ratios = ", ".join(f"{x:,.{1 if x >= 3 else 2}f}×" for x in speed_ups.get(name, ()))
    return number_text(figures[name]) + f" ({ratios})" * bool(ratios) if name in figures else ""


def _chart(title, speed_ups, path):
    """Saves the table's chart, if it has one, and returns the lines that show it."""
    peers = {k: {n: x[0] for n, x in v.items() if "fastdet" not in n} for k, v in speed_ups.items()}
    if not (name := _CHARTS.get(title)) or not any(peers.values()):
        return []
    try:
        from bench.chart import save_chart
    except ImportError as error:
        print(f"No chart for {name}: {error}")
        return []
    save_chart(title.removesuffix(_RATE), peers, chart := path.with_name(f"{path.stem}-{name}.svg"))
    return ["", f"![The speed-ups of this table]({chart.name})"]


def main(words=None):
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="results.json files, oldest first")
    parser.add_argument("--out", type=Path, help="by default the first file's name, with .md")
    options = parser.parse_args(words)
    out = options.out or options.files[0].with_suffix(".md")
    if out.suffix != ".md":
        parser.error(f"--out: expected the name of a .md file, got {out}")
    runs, rows = merged(options.files)
    out.parent.mkdir(parents=True, exist_ok=True)
    write(runs, rows, out)
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
