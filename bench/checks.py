"""A time counts only if the answer is the same."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np


def in_own_thread(function, *arguments):
    """For a rival's answer. cuDNN keeps its plans by thread, so the timed call inherits none."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def assert_agree(ours, theirs):
    """Two collections of detections. Rounding may tip a few across a threshold.

    Returns how many we found.
    """
    ours, theirs = set(ours), set(theirs)
    assert len(ours & theirs) >= 0.99 * len(ours | theirs)
    return len(ours)


def listed(results):
    """(image, class, row) for each detection of a peer."""
    pairs = (zip(ids.tolist(), rows.tolist(), strict=True) for *_, ids, rows in results)
    return [(image, *pair) for image, each in enumerate(pairs) for pair in each]


def unpadded(found):
    return [x for x in listed(zip(found.class_ids, found.rows, strict=True)) if x[2] >= 0]


def share_matched(frames, other_frames, conf, score_tolerance, least_iou):
    """Of the detections in two runs' JSON Lines records, the share that the other run has too.

    A detection within `score_tolerance` of `conf` is not counted, since rounding may drop it.
    """

    def alike(one, other):
        a, b = np.array([one["box"], other["box"]])
        shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
        return (
            one["class_id"] == other["class_id"]
            and abs(one["score"] - other["score"]) <= score_tolerance
            and shared >= least_iou * ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared)
        )

    matches = [
        any(alike(one, other) for other in theirs["detections"])
        for pair in zip(frames, other_frames, strict=True)
        for ours, theirs in (pair, pair[::-1])
        for one in ours["detections"]
        if one["score"] > conf + score_tolerance
    ]
    return sum(matches) / max(1, len(matches))
