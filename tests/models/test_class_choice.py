import pytest

from fastdet import FastdetError
from fastdet.models.class_choice import chosen_classes
from fastdet.models.names import class_names, coco_names


@pytest.mark.parametrize("names", [class_names("coco", 80, "a"), tuple(coco_names(False))])
def test_a_class_is_chosen_by_any_of_its_spellings(names):
    assert chosen_classes(["couch", "Dining_Table", "TV"], names) == (57, 60, 62)
    assert chosen_classes(["sofa", "diningtable", "tv-monitor"], names) == (57, 60, 62)


def test_an_exact_name_wins_and_a_doubtful_one_is_refused():
    names = "sofa", "couch", "1"
    assert [chosen_classes(x, names) for x in names] == [(0,), (1,), (2,)]
    for doubtful in "Couch", "-1":
        with pytest.raises(FastdetError, match="expected a name of the model's"):
            chosen_classes(doubtful, names)
