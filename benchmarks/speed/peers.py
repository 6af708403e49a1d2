"""The same work with lightly's and stable-pretraining's parts, on our backbone."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision.datasets.folder import pil_loader

from benchmarks.speed.clock import Clock, at_its_best
from benchmarks.speed.settings import (
    BATCH,
    DECODER,
    DIM,
    HIDDEN,
    LOCAL_CROPS,
    LOCAL_SIZE,
    LR,
    PHOTO_BATCH,
    PROTOTYPES,
    QUEUE,
    STEPS,
    VIT,
    VIT_ARGS,
    VIT_BATCH,
    VIT_STEPS,
    Data,
)
from ssl_framework.backbones import build_backbone
from ssl_framework.callbacks import MemoryReuse

Objective = Callable[[list[Tensor]], Tensor]


class _Mapped(Dataset[Any]):
    def __init__(self, items: Sequence[Any], function: Callable[[Any], Any]) -> None:
        self.items, self.function = items, function

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.function(self.items[index])


def _loader(dataset: Dataset[Any], batch: int, workers: int, pin_memory: bool = False) -> DataLoader[Any]:
    return DataLoader(dataset, batch, shuffle=True, drop_last=True, num_workers=workers, pin_memory=pin_memory)


def _on_disk(data: Data, transform: Callable[[Image.Image], Any], count: int) -> Dataset[Any]:
    return _Mapped(data.photo_paths(count), lambda path: transform(pil_loader(path)))


def in_memory(images: Tensor, transform: Callable[[Image.Image], Any]) -> Dataset[Any]:
    """Decoded already, as in torchvision's CIFAR-10."""
    pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
    return _Mapped(pixels, lambda array: transform(Image.fromarray(array)))


def lightly_method(name: str, backbone: nn.Module, width: int, temperature: float = 0.1) -> tuple[nn.Module, Objective]:
    """What learns, and the loss of two views."""
    from lightly import loss
    from lightly.models import modules, utils

    if name == "simclr":
        net, nt_xent = (
            nn.Sequential(backbone, modules.SimCLRProjectionHead(width, HIDDEN, DIM)),
            loss.NTXentLoss(temperature),
        )
        return net, lambda views: nt_xent(*map(net, views))
    head = modules.BYOLProjectionHead if name == "byol" else modules.MoCoProjectionHead
    net = nn.Sequential(backbone, head(width, HIDDEN, DIM))
    target = deepcopy(net).requires_grad_(False)
    predictor, cosine = modules.BYOLPredictionHead(DIM, HIDDEN, DIM), loss.NegativeCosineSimilarity()
    info_nce = loss.NTXentLoss(memory_bank_size=(QUEUE, DIM))

    def objective(views: list[Tensor]) -> Tensor:
        a, b = views
        utils.update_momentum(net, target, 0.99)
        if name == "moco":
            return info_nce(net(a), target(b))
        return cosine(predictor(net(a)), target(b)) + cosine(predictor(net(b)), target(a))

    return nn.ModuleList([net, predictor]), objective


def _bare_loop(
    learner: nn.Module, objective: Objective, dataset: Dataset[Any], batch: int, steps: int, device: str, helped: bool
) -> dict[str, Any]:
    """Training without a probe. `helped` lends it our allocator settings. A GPU gets the switches that ours gets."""
    optimizer, on_a_gpu = torch.optim.AdamW(learner.to(device).parameters(), LR, fused=True), device == "cuda"
    MemoryReuse(helped).on_train_start(None, SimpleNamespace(device=torch.device(device)))
    torch.backends.cudnn.benchmark = on_a_gpu

    def training(workers: int) -> Iterator[None]:
        for views in _loader(dataset, batch, workers, pin_memory=on_a_gpu):
            with torch.autocast(device, torch.bfloat16, enabled=on_a_gpu):
                loss = objective([view.to(device, non_blocking=True) for view in views])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return at_its_best(lambda workers, clock: clock.run(training(workers)), batch, steps)


def lightly_training(
    data: Data,
    name: str,
    helped: bool = False,
    backbone: str = "small_cnn",
    image_size: int = 32,
    batch: int = BATCH,
    steps: int = STEPS,
) -> dict[str, Any]:
    from lightly.transforms import SimCLRTransform

    network, count = build_backbone(backbone, image_size), max(10_000, Clock(batch, steps).total * batch)
    if image_size > 32:
        dataset = _on_disk(data, SimCLRTransform(input_size=image_size, normalize=None), count)
    else:
        dataset = in_memory(data.images(count)[0], SimCLRTransform(input_size=32, gaussian_blur=0.0, normalize=None))
    bare = network.net if network.patch_size > 1 else network  # our wrapper would lend it a shorter last block
    return _bare_loop(*lightly_method(name, bare, network.dim), dataset, batch, steps, data.device, helped)


def _lightly_dino(
    vit: nn.Module,
    head: Sequence[int] = (HIDDEN, DIM, PROTOTYPES),
    sizes: Sequence[int] = (32, LOCAL_SIZE),
    crops: int = LOCAL_CROPS,
) -> tuple[nn.Module, Objective, Any]:
    from lightly.loss import DINOLoss
    from lightly.models import modules, utils
    from lightly.transforms import DINOTransform

    student = nn.Sequential(vit, modules.DINOProjectionHead(vit.embed_dim, *head))
    teacher = nn.Sequential(deepcopy(vit), modules.DINOProjectionHead(vit.embed_dim, *head))
    teacher.requires_grad_(False)
    criterion = DINOLoss(head[-1])

    def objective(views: list[Tensor]) -> Tensor:
        utils.update_momentum(student, teacher, 0.99)
        large, small = torch.cat(views[:2]), torch.cat(views[2:])  # one pass for each size, as in its benchmarks
        scores = [*student(large).chunk(2), *student(small).chunk(crops)]
        return criterion(list(teacher(large).chunk(2)), scores, teacher_temp=0.04)

    transform = DINOTransform(global_crop_size=sizes[0], local_crop_size=sizes[1], n_local_views=crops)
    return nn.ModuleList([student, teacher, criterion]), objective, transform


def _lightly_mae(vit: nn.Module) -> tuple[nn.Module, Objective, Any]:
    from lightly.models import modules, utils
    from lightly.transforms import MAETransform

    patches, side, (width, depth, heads) = vit.patch_embed.num_patches, VIT_ARGS["patch_size"], DECODER.values()
    encoder = modules.MaskedVisionTransformerTIMM(vit.to(memory_format=torch.contiguous_format))
    decoder = modules.MAEDecoderTIMM(patches, side, 3, vit.embed_dim, width, depth, heads)

    def objective(views: list[Tensor]) -> Tensor:
        (images,) = views
        keep, hidden = utils.random_token_mask((len(images), patches + 1), 0.75)
        seen = decoder.embed(encoder.encode(images, idx_keep=keep))
        tokens = utils.set_at_index(utils.repeat_token(decoder.mask_token, (len(images), patches + 1)), keep, seen)
        predictions = decoder.predict(utils.get_at_index(decoder.decode(tokens), hidden))
        targets = utils.normalize_mean_var(utils.get_at_index(utils.patchify(images, side), hidden - 1))
        return nn.functional.mse_loss(predictions, targets)

    return nn.ModuleList([encoder, decoder]), objective, MAETransform(32)


def lightly_on_a_vit(data: Data, name: str, helped: bool = False) -> dict[str, Any]:
    """As `lightly_training`, for DINO with multi-crop and for MAE."""
    vit = build_backbone(f"timm/{VIT}", 32, **VIT_ARGS).net
    learner, objective, transform = {"dino": _lightly_dino, "mae": _lightly_mae}[name](vit)
    return _bare_loop(
        learner, objective, in_memory(data.images()[0], transform), VIT_BATCH, VIT_STEPS[name], "cpu", helped
    )


def lightly_dino_on_photos(data: Data, backbone: str, image_size: int, batch: int, steps: int) -> dict[str, Any]:
    vit, sizes = build_backbone(backbone, image_size).net, (image_size, image_size * 3 // 7)
    learner, objective, transform = _lightly_dino(vit, (2048, 256, 65_536), sizes, crops=8)
    dataset = _on_disk(data, transform, max(2000, Clock(batch, steps).total * batch))
    return _bare_loop(learner, objective, dataset, batch, steps, data.device, helped=False)


def lightly_photo_loader(data: Data) -> dict[str, Any]:
    from lightly.transforms import SimCLRTransform

    dataset = _on_disk(data, SimCLRTransform(input_size=224, normalize=None), 2000)
    return at_its_best(lambda workers, clock: clock.run(_loader(dataset, PHOTO_BATCH, workers)), PHOTO_BATCH, STEPS)


def stable_pretraining(data: Data) -> dict[str, Any]:
    """SimCLR through its `Module`, with the transforms in the workers and without a probe."""
    import lightning
    import stable_pretraining as spt
    from stable_pretraining.data import transforms
    from stable_pretraining.forward import simclr

    from ssl_framework.nn import MLP

    view = transforms.Compose(
        transforms.RandomResizedCrop((32, 32)),
        transforms.RandomHorizontalFlip(p=0.5),
        transforms.ColorJitter(0.8, 0.8, 0.8, 0.2, p=0.8),
        transforms.RandomGrayscale(p=0.2),
        transforms.ToImage(),
    )
    both = transforms.MultiViewTransform([view, view])
    dataset = in_memory(data.images()[0], lambda image: both({"image": image}))

    def run(workers: int, clock: Clock) -> Clock:
        backbone = build_backbone("small_cnn")
        module = spt.Module(
            forward=simclr,
            backbone=backbone,
            projector=MLP(backbone.dim, HIDDEN, DIM, output_norm=True),
            simclr_loss=spt.losses.NTXEntLoss(temperature=0.1),
            optim={"optimizer": {"type": "AdamW", "lr": LR}},
        )
        ticks = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: clock.tick())
        quiet: dict[str, Any] = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, limit_train_batches=clock.total, callbacks=ticks, **quiet
        )
        trainer.fit(module, _loader(dataset, BATCH, workers))
        return clock

    return at_its_best(run, BATCH, STEPS)
