"""Figures as people read them."""


def percent(share: float | None, spread: float | None = None) -> str:
    if share is None:
        return "-"
    return f"{share:.1%}" if spread is None else f"{100 * share:.1f} ± {spread:.1%}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("KB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
