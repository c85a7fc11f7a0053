"""Networks that decode their own heads into one table, with a row for each prediction."""

from fastdet.models.rows.decoder import RowDecoder
from fastdet.models.rows.layouts import RowLayout
from fastdet.models.rows.recognition import Evidence, Recognised, Stated, recognise

__all__ = ["Evidence", "Recognised", "RowDecoder", "RowLayout", "Stated", "recognise"]
