"""Writing records to files: as one table, or as YOLO labels for each frame."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path

from fastdet.files import replacing
from fastdet.options import Format
from fastdet.store.formats import as_text, columns, rows, yolo_labels
from fastdet.store.paths import with_ending
from fastdet.store.records import Record
from fastdet_kernels.errors import FastdetError

_ROW_GROUP = 2**15
_PARQUET_TYPES = (
    *("string", "int64", "float64", "int32", "int32"),
    *("float64", "float64", "float64", "float64", "float64", "int32", "string", "bool"),
)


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
