"""Which of a model's classes a user has asked for."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any

from fastdet.catalogue import COCO_SPELLINGS
from fastdet.options import check_share
from fastdet_kernels.errors import FastdetError

Classes = int | str | Iterable[int | str] | None
Conf = float | Mapping[Any, float]
"""One threshold, or one for each class by its name or number, with OTHERS for the rest."""
OTHERS = "*"

# Words for one class that are not spelled alike. They only lead to a suggestion.
_SYNONYMS = (
    ("person", "people", "human", "pedestrian", "man", "men", "woman", "women", "child"),
    ("bicycle", "bike"),
    ("motorcycle", "motorbike"),
    ("airplane", "aeroplane", "plane", "aircraft"),
    ("couch", "sofa"),
    ("tv", "tvmonitor", "television"),
    ("truck", "lorry"),
    ("boat", "ship"),
    ("mouse", "mice"),
)


def chosen_classes(
    classes: Classes, names: tuple[str, ...], argument: str = "classes"
) -> tuple[int, ...] | None:
    """The ids of the classes that are given by name or by number, in order. None stands for all."""
    if classes is None:
        return None
    chosen: set[int] = set()
    listed = classes.tolist() if hasattr(classes, "tolist") else classes  # An array or a tensor.
    is_one = isinstance(listed, str) or not isinstance(listed, Iterable)
    for wanted in [listed] if is_one else listed:  # type: ignore[union-attr]
        if isinstance(wanted, str) and (own := own_spelling(wanted, names)) in names:
            chosen |= {class_id for class_id, name in enumerate(names) if name == own}
        elif isinstance(wanted, Integral) and 0 <= int(wanted) < len(names):
            chosen.add(int(wanted))
        else:
            meant = _name_meant(str(wanted), names)
            raise FastdetError(
                f"{argument}: expected a name of the model's or a number from 0 to "
                f"{len(names) - 1}, got {wanted!r}"
                + (f". Did you mean {meant!r}?" if meant else "")
            )
    return tuple(sorted(chosen))


def thresholds_of(
    conf: Conf, names: tuple[str, ...], default: float
) -> tuple[float, tuple[float, ...] | None]:
    """The lowest threshold, and each class's if they differ. `default` is for want of OTHERS."""
    if not isinstance(conf, Mapping):
        return conf, None
    own: dict[int, float] = {}
    for wanted, value in conf.items():
        check_share("conf", value)
        for class_id in () if wanted == OTHERS else chosen_classes([wanted], names, "conf") or ():
            if own.setdefault(class_id, value) != value:
                raise FastdetError(f"conf: the class {names[class_id]!r} has two thresholds")
    each = tuple(float(own.get(x, conf.get(OTHERS, default))) for x in range(len(names)))
    return min(each), each if len(set(each)) > 1 else None


def comparable(name: str) -> str:
    """A class name without case, spaces, `_` and `-`, and in COCO's words where VOC's differ."""
    squeezed = re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold())
    return COCO_SPELLINGS.get(squeezed, squeezed).replace(" ", "")


def own_spelling(word: str, names: tuple[str, ...]) -> str:
    """The one of `names` that `word` spells in another way. Without just one, `word` itself."""
    if word in names or not any(map(str.isalpha, word)):  # -1 is not class 1.
        return word
    alike = {name for name in names if comparable(name) == comparable(word)}
    return alike.pop() if len(alike) == 1 else word


def _name_meant(word: str, names: tuple[str, ...]) -> str | None:
    """The class that `word` is another word for, a part of, or a misspelling of."""
    word, by_lower_case = word.casefold(), {name.casefold(): name for name in names}
    forms = word, word.removesuffix("s")
    synonyms = [x for group in _SYNONYMS if set(forms) & set(group) for x in group]
    containing = [name for name in by_lower_case if set(forms) & set(name.split())]
    # Shared letters alone would lead from "people" to "apple". A slip seldom hits the first one.
    same_start = [name for name in by_lower_case if name[:1] == word[:1]]
    misspelt = get_close_matches(word, by_lower_case, cutoff=0.8)
    misspelt += get_close_matches(word, same_start, cutoff=0.65)
    guesses = *forms, *synonyms, *containing, *misspelt
    return next((by_lower_case[guess] for guess in guesses if guess in by_lower_case), None)
