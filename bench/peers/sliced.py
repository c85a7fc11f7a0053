"""SAHI's sliced prediction, with its defaults, around a fastdet detector."""

from importlib.util import find_spec


def sahi_detect(detector, tile, conf):
    """A function from an image's path to (boxes, scores, class ids), or None without SAHI."""
    if not find_spec("sahi"):
        return None
    from sahi.models.base import DetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.prediction import ObjectPrediction
    from sahi.utils.compatibility import fix_full_shape_list, fix_shift_amount_list

    class Model(DetectionModel):
        def load_model(self):
            self.model = detector

        def perform_inference(self, image):
            self.perform_batch_inference([image])

        def perform_batch_inference(self, images):
            self._original_predictions = detector(images, conf, color="rgb")

        def _create_object_prediction_list_from_original_predictions(
            self, shift_amount_list=None, full_shape_list=None
        ):
            shifts = fix_shift_amount_list(shift_amount_list)
            shapes = fix_full_shape_list(full_shape_list)
            each = map(objects, self._original_predictions, shifts, shapes)
            self._object_prediction_list_per_image = list(each)

    def objects(found, shift, shape):
        rows = zip(found.boxes.tolist(), found.class_ids.tolist(), found.scores, strict=True)
        return [ObjectPrediction(b, n, "", None, float(s), shift, shape) for b, n, s in rows]

    model = Model(confidence_threshold=conf, device="cpu")

    def detect(path):
        found = get_sliced_prediction(
            str(path), model, tile, tile, verbose=0, batch_size=detector.batch_size
        ).object_prediction_list
        return zip(*((x.bbox.to_xyxy(), x.score.value, x.category.id) for x in found), strict=True)

    return detect
