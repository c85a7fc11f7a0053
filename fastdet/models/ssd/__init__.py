"""VGG-SSD models, from the checkpoints of lufficc/SSD, amdegroot/ssd.pytorch and torchvision."""

from fastdet.models.ssd.config import Overrides
from fastdet.models.ssd.loading import is_ssd, load_ssd

__all__ = ["Overrides", "is_ssd", "load_ssd"]
