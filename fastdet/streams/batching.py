"""Gathering the events of all sources into batches."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from fastdet.streams.events import Event, Frame
from fastdet.threads.crew import Producer

# What the frames of one batch may keep alive: 16 of 1080p, 4 of 4K, or a 20 MP photo.
# About seven batches are under way at once.
BATCH_BYTES = 48 << 20
# The most events in a batch besides its pictures and their files' `Begin` and `End`. Without this
# limit, files that are already done, and so give no picture, would pile up.
_MOST_OTHER_EVENTS = 256


class Gathered(NamedTuple):
    events: list[Event]
    frames: list[Frame]
    """Those of the events that need detection."""
    is_last: bool


def gather(
    arrivals: Iterator[list[Event]], batch_size: int, most_bytes: float, deadline: float
) -> Producer[Gathered]:
    """Batches of `batch_size` pictures, in order with the events around them.

    A batch goes short once its frames keep `most_bytes`, once as many still frames as would fill
    it keep their pixels, or once its first picture has waited `deadline` seconds and no event is
    at hand. With a deadline of 0, it never waits.
    """
    events, frames = list[Event](), list[Frame]()
    held, kept_stills, since = 0, 0, 0.0
    for arrived in arrivals:
        for event in arrived:
            events.append(event)
            if isinstance(event, Frame):
                held += event.held_bytes
                if event.staged:
                    since = since if frames else time.monotonic()
                    frames.append(event)
                elif event.still and event.held_bytes:
                    kept_stills += 1
            crowded = len(events) > 3 * len(frames) + _MOST_OTHER_EVENTS
            if batch_size in (len(frames), kept_stills) or held >= most_bytes or crowded:
                yield Gathered(events, frames, False)
                events, frames, held, kept_stills = [], [], 0, 0
        is_due = not deadline or (not arrived and time.monotonic() > since + deadline)
        if events and (not frames or is_due):
            yield Gathered(events, frames, False)
            events, frames, held, kept_stills = [], [], 0, 0
    yield Gathered(events, frames, True)
