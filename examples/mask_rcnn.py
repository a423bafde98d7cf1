"""torchvision's Mask R-CNN, which reports the mAP of its masks in the original images' pixels.

    python examples/detection.py fit --config configs/mask_rcnn.yaml

The recipe, large-scale jitter with copy-paste, is in that file.
"""

from typing import Any

from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

import flash_data as fd
from examples.detection import Detector, tiny_backbone


def tiny_rcnn(kind: type, num_classes: int, size: int, **heads: Any) -> nn.Module:
    """One of torchvision's R-CNNs, with few channels and few proposals."""
    return kind(
        tiny_backbone(),
        min_size=size,
        max_size=size,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16, 28, 44),), ((1.0,),)),
        rpn_post_nms_top_n_train=48,
        rpn_post_nms_top_n_test=16,
        box_roi_pool=MultiScaleRoIAlign(["0"], 4, 1),
        box_head=detection.faster_rcnn.TwoMLPHead(64 * 4 * 4, 64),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(64, num_classes),
        box_batch_size_per_image=24,
        box_detections_per_img=8,
        **heads,
    )


class MaskDetector(Detector):
    iou_type = "segm"

    @staticmethod
    def make_net(num_classes: int, size: int, backbone: str) -> nn.Module:
        if backbone != "tiny":
            return detection.maskrcnn_resnet50_fpn(
                weights_backbone=None, num_classes=num_classes, min_size=size, max_size=size
            )
        return tiny_rcnn(
            detection.MaskRCNN,
            num_classes,
            size,
            mask_roi_pool=MultiScaleRoIAlign(["0"], 7, 1),
            mask_head=detection.mask_rcnn.MaskRCNNHeads(64, (32, 32), 1),
            mask_predictor=detection.mask_rcnn.MaskRCNNPredictor(32, 16, num_classes),
        )

    configure_task = None  # the config names the Task

    def predict_step(self, batch: Any) -> list[dict]:
        """Each image's "boxes" and "masks" in its own pixels. `to_coco` would give COCO's result entries."""
        found = fd.vision.Detection.to_original(batch, self.net(batch[0]))
        return [{**one, "masks": one["masks"][:, 0] > 0.5} for one in found]
