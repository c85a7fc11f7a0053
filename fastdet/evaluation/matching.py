"""Pairing a dataset's classes with a model's, by name."""

from collections import defaultdict
from collections.abc import Sequence

from fastdet.evaluation.dataset import Dataset
from fastdet.models.class_choice import comparable
from fastdet_kernels.errors import FastdetError


def _are_numbers(names: Sequence[str]) -> bool:
    return all(name == str(number) for number, name in enumerate(names))


def match_classes(
    dataset: Dataset, names: Sequence[str], chosen: Sequence[bool] | None
) -> dict[int, int]:
    """A map from each of the model's scored classes to the dataset's class of that name.

    `names` are the model's, and `chosen` marks those to score. Without `chosen`, every labelled
    class must be matched.
    """
    same_count = len(names) == len(dataset.names)
    unnamed = _are_numbers(names) or _are_numbers(dataset.names)
    if list(names) == list(dataset.names) or (dataset.numbered and same_count and unnamed):
        return {index: index for index in range(len(names)) if chosen is None or chosen[index]}

    by_name = defaultdict(list)
    for class_id, name in enumerate(names):
        by_name[comparable(name)].append(class_id)
    labelled = {truth.class_index for sample in dataset.samples for truth in sample.truths}
    matches: dict[int, int] = {}
    lacking = []
    # Labelled classes go first, so that an unused class of the same name cannot take their match.
    for index in sorted(range(len(dataset.names)), key=lambda index: index not in labelled):
        name = dataset.names[index]
        alike = by_name.get(comparable(name), [])
        alike = [class_id for class_id in alike if names[class_id] == name] or alike
        if len(alike) == 1 and alike[0] not in matches:
            matches[alike[0]] = index
        elif index in labelled and alike:
            raise FastdetError(
                f"{dataset.source}: the class {name!r} is ambiguous: another class of the dataset "
                "or of the model has the same name, apart from spelling"
            )
        elif index in labelled:
            lacking.append(name)
    if chosen is not None:
        if unknown := [name for i, name in enumerate(names) if chosen[i] and i not in matches]:
            raise FastdetError(
                f"{dataset.source}: the dataset lacks these classes: {', '.join(unknown)}"
            )
        return {class_id: index for class_id, index in matches.items() if chosen[class_id]}
    if lacking and _are_numbers(names):
        raise FastdetError(
            f"{dataset.source}: the model's classes have no names, so they match none of the "
            "dataset's. Name them with --names or names=, such as --names coco"
        )
    if lacking:
        spare = [name for class_id, name in enumerate(names) if class_id not in matches]
        raise FastdetError(
            f"{dataset.source}: the model lacks these classes: {', '.join(lacking)}. "
            + (f"Its own unmatched ones are: {', '.join(spare)}. " if spare else "")
            + "Give the model other names, or choose the classes to score"
        )
    return matches
