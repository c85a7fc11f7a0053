"""From raw heads or scored boxes to detections: decode, selection and NMS."""
