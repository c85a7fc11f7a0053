"""A table's speed-ups as a bar chart."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}


def save_chart(title, speed_ups, path):
    """`speed_ups` is by case, then by peer."""
    peers = list(dict.fromkeys(peer for ratios in speed_ups.values() for peer in ratios))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((8, 1.2 + len(speed_ups) * (0.1 + 0.16 * len(peers))), layout="constrained")
        axes, height = figure.subplots(), 0.8 / len(peers)
        for place, peer in enumerate(peers):
            rows = {row: x[peer] for row, x in enumerate(speed_ups.values()) if peer in x}
            middles = [row - 0.4 + (place + 0.5) * height for row in rows]
            bars = axes.barh(middles, [x - 1 for x in rows.values()], height, left=1, label=peer)
            axes.bar_label(bars, [f"{x:.2f}×" for x in rows.values()], padding=2, fontsize=8)
        axes.set(title=f"{title}: fastdet's speed over each peer's")
        axes.set_xscale("log", base=2)
        axes.use_sticky_edges = False
        axes.margins(0.15, 0.02)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}×"))
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.set_yticks(range(len(speed_ups)), list(speed_ups))
        axes.invert_yaxis()
        axes.axvline(1, color="black", linewidth=0.8)
        figure.legend(loc="outside lower center", ncols=min(3, len(peers)), frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
    path.write_text(" ".join(path.read_text("utf-8").split()) + "\n", "utf-8")  # A smaller file.
