"""Images whose picture lies in their alpha channel."""

import numpy as np
import PIL.Image
import pytest

from fastdet.media.images import as_picture

ALPHA = np.arange(256, dtype=np.uint8).reshape(16, 16)


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "png"), ("LA", "png"), ("RGBA", "tif")])
@pytest.mark.parametrize(("ink", "shown"), [("black", 255 - ALPHA), ("white", ALPHA)])
def test_a_picture_of_one_colour_is_drawn_by_its_alpha(tmp_path, mode, suffix, ink, shown):
    image = PIL.Image.new(mode, (16, 16), ink)
    image.putalpha(PIL.Image.fromarray(ALPHA))
    image.save(path := tmp_path / f"a.{suffix}")
    for source in path, image:
        assert (as_picture(source, "bgr").bgr() == shown[..., None]).all()


def test_other_pictures_keep_their_stored_colours():
    image = PIL.Image.fromarray(np.dstack([ALPHA.T] * 3 + [ALPHA]))
    assert (as_picture(image, "bgr").bgr() == ALPHA.T[..., None]).all()
