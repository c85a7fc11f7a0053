"""Making users' text safe to use in a file's name."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from fastdet.store.ledger import digest_of
from fastdet.written_paths import comparable

_LONGEST_NAME = 48  # Characters, which take up to 4 bytes each.
_HARMLESS_SIGNS = "+#=@,"


def safe_name(text: str, keeps_signs: bool = False) -> str:
    """Text as part of a file's name on any system. Different texts can give the same name."""
    signs = "_-" + _HARMLESS_SIGNS * keeps_signs
    # Vowels in Hindi and Thai are marks, not letters.
    kept = (x if x in signs or unicodedata.category(x)[0] in "LMN" else " " for x in text)
    name = re.sub(" +", "_", "".join(kept))[-_LONGEST_NAME:].lstrip("_-")
    name = name.rstrip("_" if keeps_signs else "_-") or "_"
    return f"{name}_" if re.fullmatch(r"(?i)con|prn|aux|nul|(com|lpt)\d", name) else name


def distinct_names(texts: Iterable[str]) -> dict[str, str]:
    """A safe name for each text. Those that would share one keep their signs, or get a digest."""
    names = {text: safe_name(text) for text in texts}
    names |= {text: safe_name(text, keeps_signs=True) for text in _clashing(names)}
    return names | {text: f"{names[text]}~{digest_of(text)[:8]}" for text in _clashing(names)}


def _clashing(names: dict[str, str]) -> list[str]:
    uses = Counter(map(comparable, names.values()))
    return [text for text, name in names.items() if uses[comparable(name)] > 1]
