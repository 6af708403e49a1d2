"""The same work with lightly's and stable-pretraining's parts, on our backbone."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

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

Objective = Callable[[Tensor, Tensor], Tensor]


class _Mapped(Dataset[Any]):
    def __init__(self, items: Sequence[Any], function: Callable[[Any], Any]) -> None:
        self.items, self.function = items, function

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.function(self.items[index])


def _loader(dataset: Dataset[Any], batch: int, workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, batch, shuffle=True, drop_last=True, num_workers=workers)


def _in_memory(data: Data, transform: Callable[[Image.Image], Any]) -> Dataset[Any]:
    """Decoded already, as in torchvision's CIFAR-10."""
    pixels = data.images()[0].permute(0, 2, 3, 1).contiguous().numpy()
    return _Mapped(pixels, lambda array: transform(Image.fromarray(array)))


def _lightly_method(name: str, backbone: nn.Module, width: int) -> tuple[nn.Module, Objective]:
    """What learns, and the loss of two views."""
    from lightly import loss
    from lightly.models import modules, utils

    if name == "simclr":
        net, nt_xent = nn.Sequential(backbone, modules.SimCLRProjectionHead(width, HIDDEN, DIM)), loss.NTXentLoss()
        return net, lambda a, b: nt_xent(net(a), net(b))
    head = modules.BYOLProjectionHead if name == "byol" else modules.MoCoProjectionHead
    net = nn.Sequential(backbone, head(width, HIDDEN, DIM))
    target = deepcopy(net).requires_grad_(False)
    predictor, cosine = modules.BYOLPredictionHead(DIM, HIDDEN, DIM), loss.NegativeCosineSimilarity()
    info_nce = loss.NTXentLoss(memory_bank_size=(QUEUE, DIM))

    def objective(a: Tensor, b: Tensor) -> Tensor:
        utils.update_momentum(net, target, 0.99)
        if name == "moco":
            return info_nce(net(a), target(b))
        return cosine(predictor(net(a)), target(b)) + cosine(predictor(net(b)), target(a))

    return nn.ModuleList([net, predictor]), objective


def lightly_training(data: Data, name: str, helped: bool = False) -> dict[str, Any]:
    """In a bare loop, without a probe. `helped` lends it our allocator settings."""
    from lightly.transforms import SimCLRTransform

    backbone = build_backbone("small_cnn")
    learner, objective = _lightly_method(name, backbone, backbone.dim)
    optimizer = torch.optim.AdamW(learner.parameters(), LR)
    dataset = _in_memory(data, SimCLRTransform(input_size=32, gaussian_blur=0.0, normalize=None))
    MemoryReuse(helped).on_train_start(None, SimpleNamespace(device=torch.device("cpu")))

    def steps(workers: int) -> Iterator[None]:
        for a, b in _loader(dataset, BATCH, workers):
            objective(a, b).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return at_its_best(lambda workers, clock: clock.run(steps(workers)), BATCH, STEPS)


def _lightly_dino(vit: nn.Module) -> tuple[nn.Module, Callable[[list[Tensor]], Tensor], Any]:
    from lightly.loss import DINOLoss
    from lightly.models import modules, utils
    from lightly.transforms import DINOTransform

    student = nn.Sequential(vit, modules.DINOProjectionHead(vit.embed_dim, HIDDEN, DIM, PROTOTYPES))
    teacher = nn.Sequential(deepcopy(vit), modules.DINOProjectionHead(vit.embed_dim, HIDDEN, DIM, PROTOTYPES))
    teacher.requires_grad_(False)
    criterion = DINOLoss(PROTOTYPES)

    def objective(views: list[Tensor]) -> Tensor:
        utils.update_momentum(student, teacher, 0.99)
        large, small = torch.cat(views[:2]), torch.cat(views[2:])  # one pass for each size, as in its benchmarks
        scores = [*student(large).chunk(2), *student(small).chunk(LOCAL_CROPS)]
        return criterion(list(teacher(large).chunk(2)), scores, teacher_temp=0.04)

    transform = DINOTransform(global_crop_size=32, local_crop_size=LOCAL_SIZE, n_local_views=LOCAL_CROPS)
    return student, objective, transform


def _lightly_mae(vit: nn.Module) -> tuple[nn.Module, Callable[[list[Tensor]], Tensor], Any]:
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
    optimizer, dataset = torch.optim.AdamW(learner.parameters(), LR), _in_memory(data, transform)
    MemoryReuse(helped).on_train_start(None, SimpleNamespace(device=torch.device("cpu")))

    def steps(workers: int) -> Iterator[None]:
        for views in _loader(dataset, VIT_BATCH, workers):
            objective(views).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return at_its_best(lambda workers, clock: clock.run(steps(workers)), VIT_BATCH, VIT_STEPS[name])


def lightly_photo_loader(data: Data) -> dict[str, Any]:
    from lightly.transforms import SimCLRTransform
    from torchvision.datasets.folder import pil_loader

    transform = SimCLRTransform(input_size=224, normalize=None)
    dataset = _Mapped(data.photo_paths(), lambda path: transform(pil_loader(path)))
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
    dataset = _in_memory(data, lambda image: both({"image": image}))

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
