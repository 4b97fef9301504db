"""torchvision's Mask R-CNN and Faster R-CNN, which train their encoder."""
