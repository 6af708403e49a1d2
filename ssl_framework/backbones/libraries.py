"""The classifiers of timm and torchvision, without their last layer."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any

from torch import nn
from torchvision import models

from ssl_framework import clock
from ssl_framework.backbones.backbone import Backbone
from ssl_framework.backbones.downloads import download_problem
from ssl_framework.errors import InputError, require_known
from ssl_framework.types import Framing, Size

_WITH_SIDE_HEADS = ("googlenet", "inception_v3")
RESAMPLINGS = ("antialiased", "plain", "dino")  # of a position embedding: as in timm, in transformers and in DINO


def is_timm_model(name: str) -> bool:
    import timm  # slow to import, and most runs don't need it

    return timm.is_model(name)


def timm_network(name: str) -> tuple[Callable[..., nn.Module], int, Sequence[float], Sequence[float]]:
    """A builder for a timm model, and the image size, mean and standard deviation that its weights expect."""
    import timm

    hint = "timm.list_models() and timm.list_pretrained() give the names."
    tagged = "." in name
    require_known("timm model", name, timm.list_pretrained() if tagged else timm.list_models(), hint)
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()

    def build(
        image_size: Size,
        channels: int = 3,
        pretrained: bool = False,
        norm_eps: float | None = None,
        resampling: str = RESAMPLINGS[0],
        **args: Any,
    ) -> nn.Module:
        require_known("resampling", resampling, RESAMPLINGS)
        if pretrained and not config.has_weights:
            raise InputError(f"timm has no pretrained weights for {name!r}. timm.list_pretrained() names those it has.")
        # Transformers need the image size. Some also accept other sizes with dynamic_img_size, which small crops need.
        sizings: list[dict[str, Any]] = [{}]
        if config.fixed_input_size:
            sizings = [{"img_size": image_size, "dynamic_img_size": True}, {"img_size": image_size}, {}]
        while True:
            options: dict[str, Any] = {"num_classes": 0, **sizings.pop(0), **args}
            options |= {} if channels == 3 else {"in_chans": channels}
            try:
                with clock.stopped() if pretrained else nullcontext():
                    net: Any = timm.create_model(name, pretrained=pretrained, **options)
                break
            except TypeError as error:
                if not sizings or "img_size" not in str(error):
                    raise
            except OSError as error:
                repository = config.hf_hub_id or f"timm/{name}"
                problem = download_problem(error, repository, "Fill its cache (HF_HOME) on a machine that can.")
                raise InputError(f"Couldn't download the weights of timm/{name}: {problem}") from error
        net.resampling = resampling  # for loading weights that were saved at another size
        net.built_by = "timm", name, options  # for an export's instructions
        for layer in net.modules():
            if norm_eps and isinstance(layer, nn.LayerNorm):  # timm has no plain argument for it
                layer.eps = norm_eps
        if pretrained:
            net.framing = timm_framing(name)
        return net

    return build, config.input_size[-1], config.mean, config.std


def timm_framing(name: str) -> Framing:
    import timm

    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    return Framing.published(config.crop_pct, config.interpolation)._replace(whole=config.crop_mode == "squash")


def antialiased(encoder: Backbone) -> dict[str, str]:
    """The argument that smooths its table of positions when that shrinks, which is more accurate at small sizes.

    It is empty unless the encoder follows a library that doesn't.
    """
    return {"resampling": RESAMPLINGS[0]} if "resampling" in encoder.spec["args"] else {}


def without_download(name: str, args: dict[str, Any]) -> dict[str, Any]:
    """The arguments that build the same network without fetching its pretrained weights."""
    kept = {key: value for key, value in args.items() if key not in ("pretrained", "weights")}
    if name.endswith(tuple(f"torchvision/{model}" for model in _WITH_SIDE_HEADS)) and args.get("weights"):
        return {"transform_input": True} | kept  # torchvision turns it on along with the weights
    return kept


def torchvision_network(name: str, /, image_size: int, **args: Any) -> nn.Module:
    hint = "torchvision.models.list_models(torchvision.models) gives the names."
    require_known("torchvision model", name, models.list_models(models), hint)
    if name.startswith("vit_"):
        args = {"image_size": image_size} | args
    elif name.startswith("maxvit"):
        args = {"input_size": (image_size, image_size)} | args
    elif name in _WITH_SIDE_HEADS and not args.get("weights"):
        args = {"aux_logits": False, "init_weights": True} | args
    net = torchvision_model(name, args)
    _remove_classifier(net)
    return net


def torchvision_model(name: str, args: dict[str, Any]) -> nn.Module:
    net, plain = models.get_model(name, **args), without_download(f"torchvision/{name}", args)
    if args.get("weights"):
        steps = models.get_model_weights(name).verify(args["weights"]).transforms()
        net.framing = Framing.published(steps.crop_size[0] / steps.resize_size[0], steps.interpolation.value)
        if name in _WITH_SIDE_HEADS:  # the weights can't be loaded without them
            net.aux_logits, net.aux1, net.aux2, net.AuxLogits = False, None, None, None
            plain |= {"aux_logits": False, "init_weights": True}
    net.built_by = "torchvision", name, plain  # for an export's instructions
    return net


def _remove_classifier(net: nn.Module) -> None:
    if isinstance(net, models.SqueezeNet):  # the only network whose classifier is a convolution
        net.classifier = nn.AdaptiveAvgPool2d(1)
        return
    neighbours = reversed(list(pairwise(net.named_modules())))
    (before_name, before), (name, _) = next(pair for pair in neighbours if isinstance(pair[1][1], nn.Linear))
    net.set_submodule(name, nn.Identity())
    if isinstance(before, nn.Dropout):  # it regularised the classifier, and would only blank out features
        net.set_submodule(before_name, nn.Identity())
