"""From the [yolo], [region] and [Gaussian_yolo] sections to what the decode kernels need."""

from dataclasses import dataclass

from fastdet.graph.nodes import Shape, ShapeError
from fastdet.models.darknet.cfg import Section
from fastdet_kernels.yolo_spec import YoloHead, YoloKind, YoloSpec

HEAD_SECTIONS = ("yolo", "region", "gaussian_yolo")

_MAX_ANCHORS = 256
_CENTRE_SHIFTS = {"center": 0.0, "left_top": 0.5, "right_bottom": -0.5}
_TRAINING_AND_TRACKING_KEYS = frozenset(
    """
    absolute beta1 bias_match class_scale cls_normalizer coord_scale counters_per_class
    delta_normalizer dets_for_show dets_for_track embedding_layer focal_loss ignore_thresh iou_loss
    iou_normalizer iou_thresh iou_thresh_kind jitter label_smooth_eps log map mask_scale max
    max_delta noobject_scale obj_normalizer object_scale objectness_smooth onlyforward random
    rescore resize show_details sim_thresh sqrt stopbackward thresh track_ciou_norm
    track_history_size truth_thresh uc_normalizer
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Head:
    """A layer that marks its input as an output of the network. The kernels do the decoding."""

    spec: YoloSpec
    """How to decode this one head."""
    diou_exponent: float | None
    """The exponent of the distance in DIoU NMS, or None for plain IoU."""

    def shape(self, *inputs: Shape) -> Shape:
        anchors, fields = len(self.spec.heads[0].anchors), self.spec.fields
        if inputs[0].channels != anchors * fields:
            raise ShapeError(
                f"{anchors} anchors and {self.spec.num_classes} classes need "
                f"filters={anchors * fields} in the layer before"
            )
        return inputs[0]


def read_head(section: Section) -> Head:
    classes, count = section.integer("classes", 20), section.integer("num", 1)
    anchors = _anchors(section, count)
    if section.name == "region":
        head = Head(YoloSpec((YoloHead(anchors[:count]),), classes, _region_kind(section)), None)
    else:
        mask = section.integers("mask") or range(count)
        if len(mask) > _MAX_ANCHORS or not all(0 <= slot < len(anchors) for slot in mask):
            raise section.error(f"expected anchor numbers from 0 to {len(anchors) - 1}", "mask")
        kind: YoloKind = "gaussian"
        shift = 0.0
        if section.name == "yolo":
            kind = "new_coords" if section.flag("new_coords") else "yolo"
        else:
            shift = _CENTRE_SHIFTS[section.choice("yolo_point", "center", _CENTRE_SHIFTS)]
        chosen = tuple(anchors[slot] for slot in mask)
        constants = YoloHead(chosen, section.number("scale_x_y", 1), shift)
        head = Head(YoloSpec((constants,), classes, kind), _diou_exponent(section))
    section.warn_of_unused(_TRAINING_AND_TRACKING_KEYS)
    return head


def _anchors(section: Section, count: int) -> tuple[tuple[float, float], ...]:
    sizes = section.numbers("anchors")
    if count > _MAX_ANCHORS:
        raise section.error(f"expected at most {_MAX_ANCHORS} anchors", "num")
    if any(size < 0 for size in sizes):
        raise section.error("expected no negative sizes", "anchors")
    # Darknet fills a short list with 0.5, and models have been trained that way.
    sizes += [0.5] * (2 * count - len(sizes))
    # A long list is kept whole: the stock cspx-p7 cfg masks anchors past its `num`.
    return tuple(zip(sizes[::2], sizes[1::2], strict=False))


def _region_kind(section: Section) -> YoloKind:
    if section.text("tree"):
        raise section.error("YOLO9000's class hierarchy is not supported", "tree")
    section.refuse("background")
    section.refuse("coords", unless=4)
    if section.number("classfix", 0) == -1:  # Its other values affect only training.
        section.refuse("classfix")
    return "region" if section.flag("softmax") else "region_linear"


def _diou_exponent(section: Section) -> float | None:
    kind = section.choice("nms_kind", "default", ("default", "greedynms", "diounms", "cornersnms"))
    beta = section.number("beta_nms", 0.6)
    if kind == "diounms" and beta <= 0:
        raise section.error("expected more than 0", "beta_nms")
    # Despite its name, Darknet's greedynms is DIoU, with a fixed exponent.
    return {"greedynms": 0.6, "diounms": beta}.get(kind)
