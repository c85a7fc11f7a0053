"""When a video or a photo says that it was recorded. This reads headers alone, without PyTorch."""

import warnings
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import PIL.Image
from PIL.ExifTags import IFD, Base

from fastdet_kernels.errors import FastdetError

# A device whose clock was never set starts at one of these years.
_UNSET_YEARS = 1601, 1904, 1970, 1980, 2000
_HEIF_SUFFIXES = ".heic", ".heif", ".hif"


def video_creation_time(path: Path, track: int | None) -> datetime | None:
    from fastdet.media.video.container import open_video

    with suppress(FastdetError, ValueError), open_video(path, track) as video:
        tags = {
            k.lower(): v for x in (video.stream, video.container) for k, v in x.metadata.items()
        }
        # An iPhone's own tag survives an export, which renews the other.
        stated = tags.get("com.apple.quicktime.creationdate") or tags.get("creation_time", "")
        return _if_set(datetime.fromisoformat(stated)) if ":" in stated else None
    return None


def exif_time(path: Path) -> datetime | None:
    """When a photo was taken. EXIF's plain DateTime tells when it was last edited, so is unused."""
    # Pillow warns of flawed tags, and raises a dozen kinds of error for them.
    with warnings.catch_warnings(action="ignore"), suppress(Exception):
        tags = _exif_tags(path)
        taken = datetime.strptime(str(tags[Base.DateTimeOriginal])[:19], "%Y:%m:%d %H:%M:%S")
        with suppress(KeyError, ValueError):
            zone = datetime.strptime(str(tags[Base.OffsetTimeOriginal])[:6], "%z").tzinfo
            taken = taken.replace(tzinfo=zone)
        return _if_set(taken)
    return None


def _exif_tags(path: Path) -> dict[int, object]:
    exif = PIL.Image.Exif()
    if path.suffix.lower() in _HEIF_SUFFIXES:
        import pillow_heif

        exif.load(pillow_heif.open_heif(path).info["exif"])
        return exif.get_ifd(IFD.Exif)
    with PIL.Image.open(path) as image:
        if image.format != "PNG" or "exif" in image.info:  # Or it would decode the whole picture.
            exif = image.getexif()
        return exif.get_ifd(IFD.Exif)


def _if_set(moment: datetime) -> datetime | None:
    return None if moment.year in _UNSET_YEARS and moment.month == 1 else moment
