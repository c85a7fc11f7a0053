"""Which of a model's classes a user has asked for."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral

from fastdet.catalogue import COCO_SPELLINGS
from fastdet_kernels.errors import FastdetError

Classes = int | str | Iterable[int | str] | None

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


def chosen_classes(classes: Classes, names: tuple[str, ...]) -> tuple[int, ...] | None:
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
                f"classes: expected a name of the model's or a number from 0 to {len(names) - 1}, "
                f"got {wanted!r}" + (f". Did you mean {meant!r}?" if meant else "")
            )
    return tuple(sorted(chosen))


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
