"""The headline chart: messages a second, for each message and both receivers."""

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter
from results import OBSWIRE, is_rival

TITLES = {
    "step": "step, 169 B",
    "frame": "frame, 202 kB",
    "rollout": "rollout, 3.6 MB",
    "bulk": "bulk, 58 MB",
}
RECEIVERS = {"one_byte": (-0.2, 1.0), "every_byte": (0.2, 0.5)}  # a bar's offset and opacity
OURS, THEIRS = "#0969da", "#57606a"
STYLE = {"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": OBSWIRE}


def draw(results, path):
    """Save the chart of `results` at `path`."""
    times = results.figures("one_byte/step")
    peers = sorted((peer for peer in times if peer == OBSWIRE or is_rival(peer)), key=times.get)
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(10, 4.4), layout="constrained")
        panels = figure.subplots(1, len(TITLES), sharey=True)
        for panel, message in zip(panels, TITLES, strict=True):
            _draw_panel(panel, results, message, peers)
        panels[0].set_yticks(range(len(peers)), peers)
        panels[0].invert_yaxis()
        figure.suptitle("Messages a second between two processes (more is better)", weight="bold")
        keys = [
            Patch(facecolor=THEIRS, alpha=alpha, label=f"receiver reads {name.replace('_', ' ')}")
            for name, (_, alpha) in RECEIVERS.items()
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.savefig(path, metadata={"Date": None})


def _draw_panel(panel, results, message, peers):
    short = EngFormatter(sep="")
    for receiver, (offset, alpha) in RECEIVERS.items():
        times = results.figures(f"{receiver}/{message}")
        for row, peer in enumerate(peers):
            if peer in times:
                rate, color = 1 / times[peer], OURS if peer == OBSWIRE else THEIRS
                bar = panel.barh(row + offset, rate, height=0.38, color=color, alpha=alpha)
                panel.bar_label(bar, [short(float(f"{rate:.3g}"))], padding=2, fontsize=8)
    panel.set_title(TITLES[message])
    panel.margins(x=0.25, y=0.02)
    panel.set_xticks([])
    panel.tick_params(left=False)
    panel.spines[["top", "right", "bottom"]].set_visible(False)
