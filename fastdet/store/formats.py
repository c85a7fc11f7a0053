"""Records in every format, as text or as files, made a piece at a time in constant memory."""

import csv
import io
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from fastdet.files import replacing
from fastdet.options import Format
from fastdet.plain_data import Detection
from fastdet.store.paths import with_ending
from fastdet.store.records import Record, json_line
from fastdet.wording import printable
from fastdet_kernels.errors import FastdetError

COLUMNS = (
    *("source", "frame", "time", "width", "height"),
    *("x1", "y1", "x2", "y2", "score", "class_id", "name"),
)
_ROW_GROUP = 2**15
_PARQUET_TYPES = (
    *("string", "int64", "float64", "int32", "int32"),
    *("float64", "float64", "float64", "float64", "float64", "int32", "string", "bool"),
)
_STARTS_A_FORMULA = tuple("=+-@\t\r")


def check_installed(kind: Format) -> None:
    if kind == "parquet" and not find_spec("pyarrow"):
        raise FastdetError("Parquet needs pyarrow. Run: pip install pyarrow")


def export_table(
    records: Iterable[Record],
    kind: Format,
    names: Sequence[str],
    path: Path,
    still_column: bool = False,
) -> None:
    with replacing(path, durable=True) as partial:
        if kind == "parquet":
            _write_parquet(records, partial, still_column)
            return
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.writelines(as_text(records, kind, names, still_column))


def export_frame_labels(records: Iterable[Record], stem: str, folder: Path) -> None:
    with replacing(folder) as partial:
        partial.mkdir()
        for record in records:
            path = with_ending(partial / stem, f"_{record['frame']:06}.txt")
            path.write_bytes(yolo_labels(record).encode())


def as_text(
    records: Iterable[Record], kind: Format, names: Sequence[str], still_column: bool = False
) -> Iterator[str]:
    """The records' text in one format. `still_column` adds a CSV column that marks still frames."""
    writers: dict[Format, Callable[[Iterable[Record]], Iterator[str]]] = {
        "table": partial(map, _table),
        "jsonl": partial(map, json_line),
        "csv": partial(_csv, still_column),
        "coco": partial(_coco, names),
        "darknet": _darknet,
    }
    return writers[kind](records)


def with_file_name(record: Record, kind: Format, path_below: str) -> Record:
    """The record as a format names it. COCO's readers join `path_below` to a folder of images."""
    return record | {"source": path_below} if kind == "coco" else record


def columns(still_column: bool) -> tuple[str, ...]:
    return (*COLUMNS, "still") if still_column else COLUMNS


def rows(record: Record, still_column: bool = False) -> list[tuple[Any, ...]]:
    """A row of `columns` for each detection. A frame without detections gets one row."""
    frame = record["source"], record["frame"], record["time"], record["width"], record["height"]
    found = [(*x["box"], x["score"], x["class_id"], x["name"]) for x in record["detections"]]
    mark = (record.get("still", False),) if still_column else ()
    return [(*frame, *rest, *mark) for rest in found or [(None,) * 7]]


def yolo_labels(record: Record) -> str:
    """The text of a YOLO label file. As in Darknet's -save_labels, a box has one class."""
    best = {tuple(x["box"]): x for x in reversed(record["detections"])}
    return "".join(
        " ".join([str(x["class_id"]), *(f"{value:.6f}" for value in _relative(record, x))]) + "\n"
        for x in sorted(best.values(), key=lambda x: -x["score"])
    )


def _relative(record: Record, detection: Detection) -> tuple[float, ...]:
    (x1, y1, x2, y2), width, height = detection["box"], record["width"], record["height"]
    sides = max((x2 - x1) / width, 1e-6), max((y2 - y1) / height, 1e-6)  # They get 6 decimals.
    return (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, *sides


def _table(record: Record) -> str:
    found, time = record["detections"], record["time"]
    title = f"{printable(record['source'])} ({record['width']}x{record['height']})"
    if time is not None:
        title += (
            f", frame {record['frame']} at {time:.3f} s{', still' * record.get('still', False)}"
        )
    elif record["frame"]:
        title += f", frame {record['frame']}"
    lines = [f"{title}: {len(found) or 'nothing'} found"]
    if found:
        names = [printable(x["name"]) for x in found]
        widest = max(map(len, ("class", *names)))
        lines.append(f"  {'class':{widest}}  score{'x1':>7}{'y1':>7}{'x2':>7}{'y2':>7}")
        for name, x in zip(names, found, strict=True):
            x1, y1, x2, y2 = map(round, x["box"])
            decimals = 2 if x1 == x2 or y1 == y2 else 0
            corners = "".join(f" {corner:6.{decimals}f}" for corner in x["box"])
            lines.append(f"  {name:{widest}}  {x['score']:5.3f}{corners}")
    return "\n".join(lines) + "\n"


def write_csv_rows(file: TextIO, rows: Iterable[Sequence[Any]]) -> None:
    """Write rows as CSV. Text that a spreadsheet would run gets a leading apostrophe."""
    csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(
        [f"'{x}" if isinstance(x, str) and x.startswith(_STARTS_A_FORMULA) else x for x in row]
        for row in rows
    )


def _csv(still_column: bool, records: Iterable[Record]) -> Iterator[str]:
    yield ",".join(columns(still_column)) + "\n"
    for record in records:
        write_csv_rows(text := io.StringIO(), rows(record, still_column))
        yield text.getvalue()


def _coco(names: Sequence[str], records: Iterable[Record]) -> Iterator[str]:
    categories = [{"id": number, "name": name} for number, name in enumerate(names, 1)]
    yield f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(categories)},\n"images": ['
    with tempfile.TemporaryFile("w+", encoding="ascii") as annotations:
        count = 0
        for image_id, record in enumerate(records, 1):
            image = {"id": image_id, "file_name": record["source"]}
            image |= {"width": record["width"], "height": record["height"]}
            if record["time"] is not None or record["frame"]:
                # Readers take a repeated name for an error, or keep only the last of them.
                image["file_name"] = f"{record['source']}/frame_{record['frame']:06}.jpg"
                image |= {"source": record["source"], "frame": record["frame"]}
                image |= {"time": record["time"]} | _mark(record)
            yield _element(image_id, image)
            for detection in record["detections"]:
                count += 1
                annotations.write(_element(count, _annotation(count, image_id, detection)))
        yield '\n],\n"annotations": ['
        annotations.seek(0)
        yield from iter(partial(annotations.read, 2**16), "")
    yield "\n]}\n"


def _annotation(number: int, image_id: int, detection: Detection) -> dict[str, Any]:
    x1, y1, x2, y2 = detection["box"]
    width, height = round(x2 - x1, 2), round(y2 - y1, 2)
    return {
        "id": number,
        "image_id": image_id,
        "category_id": detection["class_id"] + 1,
        "bbox": [x1, y1, width, height],
        "area": max(round(width * height, 2), 0.01),
        "segmentation": [],
        "iscrowd": 0,
        "score": detection["score"],
    }


def _darknet(records: Iterable[Record]) -> Iterator[str]:
    keys = "center_x", "center_y", "width", "height"
    yield "["
    for number, record in enumerate(records, 1):
        objects = [
            {
                "class_id": x["class_id"],
                "name": x["name"],
                "relative_coordinates": {
                    key: round(value, 6)
                    for key, value in zip(keys, _relative(record, x), strict=True)
                },
                "confidence": x["score"],
            }
            for x in record["detections"]
        ]
        frame_id = number if record["time"] is None else record["frame"] + 1
        entry = {"frame_id": frame_id, "filename": record["source"], "objects": objects}
        yield _element(number, entry | _mark(record))
    yield "\n]\n"


def _mark(record: Record) -> dict[str, bool]:
    return {"still": True} if record.get("still") else {}


def _element(number: int, value: object) -> str:
    return f"{',' if number > 1 else ''}\n{json.dumps(value)}"


def _write_parquet(records: Iterable[Record], path: Path, still_column: bool) -> None:
    check_installed("parquet")
    import pyarrow
    from pyarrow import parquet

    def encodable(record: Record) -> Record:  # A file's name need not be valid UTF-8.
        return record | {"source": record["source"].encode(errors="backslashreplace").decode()}

    schema = pyarrow.schema(list(zip(columns(still_column), _PARQUET_TYPES, strict=False)))
    remaining = chain.from_iterable(rows(encodable(x), still_column) for x in records)
    with path.open("wb") as file, parquet.ParquetWriter(file, schema) as writer:
        while group := list(islice(remaining, _ROW_GROUP)):
            writer.write_table(pyarrow.table(list(zip(*group, strict=True)), schema=schema))
