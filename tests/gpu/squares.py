from tests.media.clips import box_of, moving_square

IMAGES = list(moving_square(24))
RIGHT = [[box_of(index)] for index in range(24)]


def boxes(results):
    return [found.boxes.round().tolist() for found in results]
