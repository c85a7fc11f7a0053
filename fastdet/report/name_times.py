"""The date and time in a file's name, such as gate_20270102_104400.mp4."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from fastdet_kernels.errors import FastdetError

# Only a year of four digits that comes first leaves no doubt about the order of day and month.
# Four bare digits after a date may be a counter, so seconds or a separator must follow.
_YEAR_FIRST = re.compile(
    r"(?<!\d)(?P<Y>(?:19|20)\d\d)(?P<dash>[-_./]?)(?P<m>\d\d)(?P=dash)(?P<d>\d\d)"
    r"(?:[-_ T./]{0,3}| at )(?P<H>\d\d|(?<!\d)\d(?=[.:]))(?P<colon>[-_.:h/]?)(?P<M>\d\d)"
    r"(?:[-_.:m]?(?P<S>\d\d)(?:\.?(?P<f>\d{3}(?:\d{3})?))?|(?<=[-.:h]\d\d))(?!\d)"
    r"(?:[\s_-]?(?P<p>[AaPp][Mm])(?![A-Za-z]))?(?P<z>Z(?![A-Za-z])|\+\d\d:?\d\d(?!\d))?"
)
_FIELDS = {
    **dict.fromkeys("ymdHIMS", r"\d\d?"),
    **dict.fromkeys("bB", r"[A-Za-z]{3,9}"),
    "Y": r"\d{4}",
    "j": r"\d{3}",
    "f": r"\d{1,6}",
    "p": r"[AaPp][Mm]",
    "z": r"Z|[-+]\d\d:?\d\d",
    "s": r"\d{9,10}(?:\.\d+|\d{3})?",
}
_NEEDED = "Yys", "mbBjs", "djs", "HIs", "Ms"


def pattern_of(time_format: str) -> re.Pattern[str]:
    """A pattern that finds a format of `strptime` in a name. `%s` stands for Unix time."""
    fields = [x for x in re.findall("%(.?)", time_format) if x != "%"]
    is_whole = all(set(x) & set(fields) for x in _NEEDED) and ("I" in fields) == ("p" in fields)
    if not is_whole or not set(fields) <= _FIELDS.keys() or len(set(fields)) < len(fields):
        raise FastdetError(
            "--clock: expected a year, month, day, hour and minute, as in %d-%m-%Y_%H.%M.%S, "
            f"or %s for Unix time, got {time_format!r}"
        )
    parts = (
        f"(?P<{x[1]}>{_FIELDS[x[1]]})" if x[0] == "%" and x != "%%" else re.escape(x[0])
        for x in re.findall("%.|.", time_format)
    )
    return re.compile(rf"(?<!\d){''.join(parts)}(?!\d)")


def time_in_name(path: str, pattern: re.Pattern[str] | None = None) -> tuple[datetime, str] | None:
    """The time that a path tells, and the path with `*` in its place. Without a `pattern`, None
    unless the year comes first. Folders may hold the date, if the file's own name holds the rest.
    """
    times = list(_times_in(path, pattern or _YEAR_FIRST))
    # Recorders write the start and then the end. In another order, one of them is something else.
    if not times or any(
        x.replace(tzinfo=None) < times[0][0].replace(tzinfo=None) for x, _ in times
    ):
        return None
    moment, match = times[0]
    return moment, f"{path[: match.start()]}*{path[match.end() :]}"


def _times_in(path: str, pattern: re.Pattern[str]) -> Iterator[tuple[datetime, re.Match[str]]]:
    for match in pattern.finditer(path):
        fields = {key: x for key, x in match.groupdict().items() if x and key in _FIELDS}
        if "p" in fields and "H" in fields:
            fields["I"] = fields.pop("H")
        if match.end() <= path.rfind("/"):
            continue
        with suppress(ValueError):
            if unix := fields.get("s"):
                is_in_milliseconds = len(unix) > 10 and "." not in unix
                yield datetime.fromtimestamp(float(unix) / 1000**is_in_milliseconds, UTC), match
            else:
                text, time_format = " ".join(fields.values()), " ".join(f"%{x}" for x in fields)
                yield datetime.strptime(text, time_format), match
