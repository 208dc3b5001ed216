"""The overlaps of boxes in a plane, which detectors import from spconv 1's `utils`. NumPy only.

A rotated box is its four corners, in order around it. `standup_iou` holds the overlaps of the
boxes' upright bounds, by which the caller rules out most pairs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def rbbox_intersection(
    box_corners: Array, qbox_corners: Array, standup_iou: Array, standup_thresh: float
) -> Array:
    """`[N, K]` areas."""
    boxes = box_corners, qbox_corners, standup_iou, standup_thresh
    return _for_near_pairs("rbbox_intersection", _shared_area, *boxes)


def rbbox_iou(
    box_corners: Array, qbox_corners: Array, standup_iou: Array, standup_thresh: float
) -> Array:
    boxes = box_corners, qbox_corners, standup_iou, standup_thresh
    return _for_near_pairs("rbbox_iou", _rotated_iou, *boxes)


def rotate_non_max_suppression_cpu(
    box_corners: Array, order: Array, standup_iou: Array, thresh: float
) -> list[int]:
    """The rows that are kept, from the best in `order` on."""
    where, count = "rotate_non_max_suppression_cpu", len(box_corners)
    corners = _corners(where, box_corners)
    _check_shape(where, "standup_iou", standup_iou, count, count)

    def is_covered(best: int, others: Array) -> Array:
        covered: Array = standup_iou[best, others] > 0
        near = corners[others[covered]]
        iou = _rotated_iou(np.broadcast_to(corners[best], near.shape), near)
        covered[covered.nonzero()] = (iou > 0) & (iou >= thresh)
        return covered

    return _suppress(order, is_covered)


def non_max_suppression_cpu(
    boxes: Array, order: Array, nms_overlap_thresh: float, eps: float
) -> list[int]:
    """For upright boxes that start with x1, y1, x2, y2. `eps` is added to each side's length."""
    bounds = _bounds("non_max_suppression_cpu", boxes)

    def is_covered(best: int, others: Array) -> Array:
        iou = _upright_iou(bounds[best], bounds[others], eps)
        return (iou > 0) & (iou >= nms_overlap_thresh)

    return _suppress(order, is_covered)


def non_max_suppression(
    boxes: Array, keep_out: Array, nms_overlap_thresh: float, device_id: int = 0
) -> int:
    """For sorted boxes whose bounds are inclusive pixels. Fills `keep_out`, and counts its rows."""
    bounds = _bounds("non_max_suppression", boxes)

    def is_covered(best: int, others: Array) -> Array:
        return _upright_iou(bounds[best], bounds[others], 1) > nms_overlap_thresh

    kept = _suppress(np.arange(len(bounds)), is_covered)
    keep_out[: len(kept)] = kept
    return len(kept)


def _suppress(order: Array, is_covered: Callable[[int, Array], Array]) -> list[int]:
    kept, waiting = [], np.asarray(order)
    while len(waiting):
        best, others = int(waiting[0]), waiting[1:]
        kept.append(best)
        waiting = others[~is_covered(best, others)]
    return kept


def _check_shape(where: str, name: str, array: Array, *shape: int) -> None:
    if array.shape != shape:
        raise ValueError(
            f"{where}: expected {name} of shape {list(shape)}, found {list(array.shape)}.\n"
            "Reshape or transpose it."
        )


def _corners(where: str, corners: Array) -> Array:
    _check_shape(where, "corners", corners, len(corners), 4, 2)
    return corners.astype(np.float64)


def _bounds(where: str, boxes: Array) -> Array:
    if boxes.ndim != 2 or boxes.shape[1] < 4:
        _check_shape(where, "boxes", boxes, len(boxes), 5)
    return boxes[:, :4].astype(np.float64)


def _for_near_pairs(
    where: str,
    measure: Callable[[Array, Array], Array],
    corners: Array,
    queries: Array,
    standup_iou: Array,
    threshold: float,
) -> Array:
    _check_shape(where, "standup_iou", standup_iou, len(corners), len(queries))
    rows, columns = (standup_iou > threshold).nonzero()
    out = np.zeros(standup_iou.shape, np.result_type(corners, np.float32))
    out[rows, columns] = measure(_corners(where, corners)[rows], _corners(where, queries)[columns])
    return out


def _ratio(part: Array, whole: Array) -> Array:
    out: Array = np.divide(part, whole, out=np.zeros_like(part), where=whole != 0)
    return out


def _upright_iou(box: Array, others: Array, eps: float) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]) + eps
    shared = sides.clip(min=0).prod(1)
    areas = (box[2:] - box[:2] + eps).prod() + (others[:, 2:] - others[:, :2] + eps).prod(1)
    return _ratio(shared, areas - shared)


def _cross(a: Array, b: Array) -> Array:
    product: Array = a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    return product


def _signed_area(polygons: Array) -> Array:
    """Above 0 if the corners run anticlockwise."""
    spokes = polygons - polygons[:, :1]
    area: Array = _cross(spokes, np.roll(spokes, -1, 1)).sum(1) / 2
    return area


def _rotated_iou(a: Array, b: Array) -> Array:
    shared = _shared_area(a, b)
    return _ratio(shared, abs(_signed_area(a)) + abs(_signed_area(b)) - shared)


def _shared_area(a: Array, b: Array) -> Array:
    """Of each pair of boxes: `a` is cut along each side of `b` in turn."""
    whole = _signed_area(b)
    turn = np.sign(whole)[:, None, None]
    for corner in range(4):
        start, end = b[:, None, corner - 1], b[:, None, corner]
        a = _left_part(a, start, (end - start) * turn)
    area = abs(_signed_area(a))
    # Boxes that are apart leave a flat polygon, whose area is 0 only up to rounding.
    return np.where((area > 1e-9 * abs(whole)) & (whole != 0), area, 0)


def _left_part(polygons: Array, start: Array, direction: Array) -> Array:
    """The part to the left of a line, with twice the corners, so that all polygons have as many.

    Each side gives its first corner and the point where it crosses the line. A corner on the
    wrong side is moved onto the line, where it adds no area.
    """
    height = _cross(direction, polygons - start)[..., None]
    next_height, next_corners = np.roll(height, -1, 1), np.roll(polygons, -1, 1)
    firsts = np.where(height >= 0, polygons, start)
    crossings = polygons + _ratio(height, height - next_height) * (next_corners - polygons)
    seconds = np.where((height >= 0) != (next_height >= 0), crossings, firsts)
    return np.stack([firsts, seconds], 2).reshape(len(polygons), 2 * polygons.shape[1], 2)
