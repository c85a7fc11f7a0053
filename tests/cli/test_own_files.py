"""A folder's search passes over what reports and datasets wrote, and nothing else."""

from pathlib import Path

import pytest

from tests.cli.commands import records, run, save
from tests.media.clips import write_clip
from tests.report.results import fastdet as command

pytestmark = pytest.mark.usefixtures("workplace")


def sources(argument):
    return sorted({x["source"] for x in records(argument)})


def test_the_users_files_are_found_among_those_of_reports_and_datasets():
    save("in/=a.png", red=[(16, 16)])
    write_clip("in/b.mp4", 3)
    run("in --out r")
    mine = [f"archive/site1/{x}/mine.png" for x in ("clips", "crops", "images")]
    command("convert r --dataset --format yolo --out archive/set")
    mine.insert(0, "archive/set/images/train/mine.png")
    for name in mine:
        save(name)
    for folder in "archive/site1", "archive", "alone":
        command(f"report r --out {folder} --clips --crops")
    assert sources("archive") == sources("'archive/**/*'") == mine
    command("convert r --dataset --format coco --out archive/coco")
    Path("archive/set/labels/train/mine.txt").touch()
    assert run("archive").stderr.endswith("; left out 1 .txt\n")
    assert len(sources("archive/set")) == 5
    assert any("crops" in x for x in sources("alone"))
