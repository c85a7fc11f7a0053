"""A row's figures as text."""


def shown_value(figure):
    """Milliseconds, frames a second, or a value that is not a time. None for an absent peer."""
    if "seconds" not in figure:
        return figure.get("value")
    return figure["frames"] / figure["seconds"] if "frames" in figure else 1000 * figure["seconds"]


def number_text(value):
    return "absent" if value is None else f"{float(f'{value:.3g}'):,.10g}"


def traffic_text(figure):
    rate, share = figure["bytes_per_second"] / 1e9, 100 * figure["share_of_copy"]
    return f"{number_text(rate)} GB/s, {number_text(share)}% of a copy's"


def figure_text(figure):
    unit = "" if "seconds" not in figure else " frames a second" if "frames" in figure else " ms"
    traffic = f", {traffic_text(figure)}" if "share_of_copy" in figure else ""
    names = " | ".join(figure[key] for key in ("table", "case", "contender"))
    return f"{names}: {number_text(shown_value(figure))}{unit}{traffic}"
