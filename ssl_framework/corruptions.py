"""The corruptions of ImageNet-C (Hendrycks and Dietterich, 2019), with AlexNet's mean error on each."""

TEST = {
    "gaussian_noise": 0.886,
    "shot_noise": 0.894,
    "impulse_noise": 0.923,
    "defocus_blur": 0.820,
    "glass_blur": 0.826,
    "motion_blur": 0.786,
    "zoom_blur": 0.798,
    "snow": 0.867,
    "frost": 0.827,
    "fog": 0.819,
    "brightness": 0.565,
    "contrast": 0.853,
    "elastic_transform": 0.646,
    "pixelate": 0.718,
    "jpeg_compression": 0.607,
}
VALIDATION = {"speckle_noise": 0.845, "gaussian_blur": 0.787, "spatter": 0.718, "saturate": 0.658}
ALL = TEST | VALIDATION
SEVERITIES = (1, 2, 3, 4, 5)
ALEXNET_CLEAN = 0.435

Cell = tuple[str, int]
"""A corruption and a severity."""
