"""The options that the functions share, each declared once. A new line here is a new keyword and a new flag.

The command line reads this module for its help, so it imports no torch.
"""

from collections.abc import Sequence
from typing import Annotated, Any, TypedDict

from ssl_framework.storage.locations import Place, Table, TableOfImages


class FramingOptions(TypedDict, total=False):
    """What can still be chosen for an encoder that has a fitted head. `inputs.open_encoder` uses them."""

    crop_share: Annotated[
        float | None, "The share of an image's shorter side to keep, up to 1. By default the encoder's own."
    ]
    whole_image: Annotated[
        bool | None, "Stretch the whole image to the encoder's size, and crop nothing. By default as the encoder does."
    ]


class NetworkOptions(TypedDict, total=False):
    """How to build an encoder's network. `inputs.open_encoder` uses them."""

    image_size: Annotated[
        int | Sequence[int] | None, "The side of the images, or their height and width. By default the encoder's own."
    ]
    backbone: Annotated[str | None, "The network of another project's checkpoint, if its weights don't reveal it."]
    backbone_args: Annotated[
        dict[str, Any] | None,
        "Arguments of the network, such as {num_heads: 12}. mean and std replace its normalisation.",
    ]


class EncoderOptions(NetworkOptions, FramingOptions):
    """How to open an encoder."""


class ImageOptions(TableOfImages, total=False):
    """How to read a source's images. `inputs.Images` uses them."""

    value_range: Annotated[
        tuple[float, float] | None,
        "The values that become black and white in deep images. By default the encoder's, or chosen from the data.",
    ]
    data_root: Annotated[Place | None, "Where named datasets are kept. By default ~/.cache/ssl-framework."]


class LabelOptions(Table, total=False):
    """How to read a source's labels. `inputs.Images` uses them."""

    labels: Annotated[bool | None, "Whether a folder's subfolders are classes. By default its layout decides."]


class DeviceOptions(TypedDict, total=False):
    device: Annotated[str | None, "cpu, cuda, cuda:N or mps. By default a CUDA GPU if there is one."]


class PredictOptions(FramingOptions, ImageOptions, DeviceOptions):
    """How to get the features that a fitted head takes."""


class FeatureOptions(EncoderOptions, LabelOptions, ImageOptions, DeviceOptions):
    """How to get features and their labels."""


class NoiseOptions(TypedDict, total=False):
    """How an audit corrupts the labels. The audit's `Settings` uses them."""

    eta: Annotated[float, "The share of labels to corrupt.", 0.05]
    trials: Annotated[int, "The number of noisy trials.", 20]
    noise: Annotated[str, '"other" moves a label to another class, and "uniform" draws from all classes.', "other"]
    seed: Annotated[int, "Decides the noise and the augmentations.", 0]


class ClassifierOptions(TypedDict, total=False):
    """The classifier that an audit fits to frozen features. The audit's `Settings` uses them."""

    classifier: Annotated[str | None, "ridge, linear or mlp. By default ridge."]
    penalty: Annotated[
        float | None, "For ridge: the penalty for each sample, on standardised features. By default 1e-4."
    ]
    optimizer: Annotated[str | None, "For linear and mlp: adam or sgd. By default adam."]
    loss: Annotated[str | None, "For linear and mlp: cross_entropy or squared. By default cross_entropy."]
    lr: Annotated[float | None, "For linear and mlp: the constant rate. By default 2e-4 for adam and 0.1 for sgd."]
    weight_decay: Annotated[float | None, "For linear and mlp. By default 1e-6."]
    epochs: Annotated[int | None, "For linear and mlp. By default 100."]
    batch_size: Annotated[int | None, "For linear and mlp. By default 512."]
    standardize: Annotated[bool, "For linear and mlp: standardise the features first.", False]
    hidden_dim: Annotated[int | None, "For mlp: the width of its hidden layer. By default 64."]


class ExperimentOptions(TypedDict, total=False):
    """The further experiments of any audit. `rrm_audit` and `rrm_audit_procedure` take them."""

    sweep_eta: Annotated[Sequence[float], "Repeat the audit at these noise levels (the paper's Figure D.1).", ()]
    convergence: Annotated[bool, "Show the bounds as trials accumulate (Figure D.2).", False]
    random_labels: Annotated[bool, "Fit fully random labels (Table D.1).", False]


class FrozenExperimentOptions(TypedDict, total=False):
    """The experiments that need frozen features. `rrm_audit` takes them."""

    copies: Annotated[Sequence[int], "Repeat the audit with this many augmented copies of each image (Figure 5).", ()]
    margin: Annotated[bool, "Compute the margin bound for least squares (Lemma F.1).", False]
    refit: Annotated[bool, "Refit with each test point under a random label (Theorem 3.2).", False]


class AuditOptions(NoiseOptions, ClassifierOptions, ExperimentOptions, FrozenExperimentOptions, FeatureOptions):
    """All options of `audit`."""
