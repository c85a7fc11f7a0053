"""Seeded streets whose arrivals are known, as a noisy detector would record them."""

import random
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import numpy as np

from tests.report.results import write_records

WIDTH, HEIGHT, SECONDS = 1280, 720, 240
NOON = datetime(2027, 1, 2, 11, 58)
_CLASS_IDS = {"person": 0, "car": 2, "truck": 7}


@dataclass
class Thing:
    name: str
    size: tuple[float, float]
    path: list[tuple[float, float, float]]
    """Times, with the x and y of its centre then."""
    hidden: list[tuple[float, float]] = field(default_factory=list)
    recall: float = 0.95
    comes: bool = True

    def box(self, time):
        times, xs, ys = zip(*self.path, strict=True)
        if not times[0] <= time <= times[-1] or any(a <= time < b for a, b in self.hidden):
            return None
        (x, y), (w, h) = (np.interp(time, times, z) for z in (xs, ys)), self.size
        box = [max(x - w / 2, 0), y - h / 2, min(x + w / 2, WIDTH), y + h / 2]
        return box if box[2] - box[0] > w / 3 else None

    def stay(self):
        """When it is first and last in view."""
        times = [
            x
            for x in np.arange(self.path[0][0], min(self.path[-1][0], SECONDS), 0.05)
            if self.box(x)
        ]
        return times[0], times[-1]


def street(rng):
    def spells(start, end, longest):
        starts = np.arange(start + rng.uniform(5, 15), end - longest - 8, longest + 10)
        return [(x, x + rng.uniform(1, longest)) for x in starts]

    def standing(name, size, x, y, **more):
        return Thing(name, size, [(0, x, y), (SECONDS, x, y)], comes=False, **more)

    things = [
        standing("car", (120, 70), 200, 90, hidden=spells(0, SECONDS, 30)),
        standing("car", (120, 70), 330, 90),
        standing("person", (30, 70), 1100, 90, recall=rng.uniform(0.05, 0.4)),
        standing("car", (90, 60), 900, 90, recall=rng.uniform(0.05, 0.4)),
    ]
    leaves = rng.uniform(30, 200)
    path = [(0, 900, 230), (leaves, 900, 230), (leaves + 1, 940, 230), (leaves + 4, 1400, 230)]
    things.append(Thing("car", (120, 70), path, spells(0, leaves, 10), comes=False))
    for x, start in (600, rng.uniform(5, 40)), (400, rng.uniform(50, 70)):  # These two park.
        path = [(start, -60, 230), (start + 3, x - 50, 230), (start + 4, x, 230), (SECONDS, x, 230)]
        things.append(Thing("car", (120, 70), path, spells(start + 4, SECONDS, 20)))
    for name, size, y, speeds in [
        ("car", (120, 70), 380, (150, 400)),
        ("car", (120, 70), 470, (-400, -150)),
        ("person", (36, 90), 620, (45, 80)),
    ]:
        start, speed = rng.uniform(3, 20), rng.uniform(*speeds)
        seconds = (WIDTH + 120) / abs(speed)
        while start + seconds < SECONDS:
            ends = (-60, WIDTH + 60)[:: 1 if speed > 0 else -1]
            pillar = start + seconds * rng.uniform(0.45, 0.55)
            hidden = [(pillar, pillar + rng.uniform(0, min(3, seconds / 6)))]
            things.append(
                Thing(name, size, [(start, ends[0], y), (start + seconds, ends[1], y)], hidden)
            )
            start += rng.uniform(5, 40)
    return things


def detect(thing, time, rng):
    if not (box := thing.box(time)) or rng.random() > thing.recall:
        return []
    box = [round(x + rng.gauss(0, min(thing.size) / 40), 2) for x in box]
    names = [thing.name] + ["truck"] * (thing.name == "car" and rng.random() < 0.1)
    return [
        {"box": box, "score": round(rng.uniform(0.4, 0.9), 3), "class_id": _CLASS_IDS[x], "name": x}
        for x in names
    ]


def write_street(seed, rate, name="out/gate_{:%Y%m%d_%H%M%S}.mp4.jsonl"):
    """The records of a recorder's files. Returns each arrival's class, start and end, in order."""
    rng = random.Random(seed)
    things, frame = street(rng), 0
    while frame < SECONDS * rate:  # A file's name drops the fraction of a second.
        numbers = range(frame, min(frame + round(rng.uniform(20, 50) * rate), SECONDS * rate))
        frames = ([x for thing in things for x in detect(thing, n / rate, rng)] for n in numbers)
        path = name.format(NOON + timedelta(seconds=frame / rate))
        write_records(path, frames, rate, size=(WIDTH, HEIGHT))
        frame = numbers.stop
    return sorted((x.name, *x.stay()) for x in things if x.comes)
