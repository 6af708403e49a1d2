from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional as F

from ssl_framework.augment import CROP_AND_FLIP, SHIFT_AND_FLIP, View
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses import discriminator_loss, encoder_generator_loss
from ssl_framework.losses.numerics import widen
from ssl_framework.methods.method import Method
from ssl_framework.nn.gan import Discriminator, Generator, ResidualMLP, resized
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class BigBiGAN(Method):
    """BigBiGAN (Donahue and Simonyan, 2019): an encoder and a generator make (x, E(x)) and (G(z), z) look alike.

    Args:
        dim: The width of the latents.
        generated_size: The generator's and the discriminator's image side. By default `image_size`, up to 128.
        width: The number of channels of the generator's and the discriminator's largest maps.
        hidden_dim: The width of the discriminator's MLPs. The encoder's is twice that.
        blocks: The residual blocks in each of the discriminator's MLPs. The encoder's has half as many.
        encoder_lr_factor: The encoder's learning rate, as a multiple of the generator's.
        discriminator_lr_factor: The discriminator's learning rate, as a multiple of the generator's.
        latent_weight: The weight of a term that the paper lacks: the squared error of z against the encoder's mean
            for a view of G(z). A short run needs it, as the discriminator is slow to learn which latent fits an image.
    """

    view_count = 1

    def __init__(
        self,
        dim: int = 120,
        generated_size: int | None = None,
        width: int = 96,
        hidden_dim: int = 2048,
        blocks: int = 4,
        encoder_lr_factor: float = 10.0,
        discriminator_lr_factor: float = 4.0,
        latent_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        require_positive(dim=dim, width=width, hidden_dim=hidden_dim, blocks=blocks)
        require_positive(encoder_lr_factor=encoder_lr_factor, discriminator_lr_factor=discriminator_lr_factor)
        require_between(8, generated_size=generated_size)
        require_between(0, latent_weight=latent_weight)
        super().__init__(**kwargs)
        self.encoder_lr_factor, self.discriminator_lr_factor = encoder_lr_factor, discriminator_lr_factor
        self.latent_weight = latent_weight
        shape = dim, generated_size or min(self.image_size, 128), self.backbone.channels, width
        trunk = ResidualMLP(self.backbone.dim, 2 * hidden_dim, blocks // 2)
        self.head = nn.Sequential(trunk, nn.Linear(2 * hidden_dim, 2 * dim))
        self.generator, self.discriminator = Generator(*shape), Discriminator(*shape, hidden_dim, blocks)

    def objective(self, batch: Batch) -> Output:
        (x,) = batch.views
        features = self.backbone(x)
        mean, spread = self.head(features).chunk(2, dim=1)
        encoded, z = mean + F.softplus(spread) * torch.randn_like(mean), torch.randn_like(mean)
        generated = self.generator(z)
        pairs = torch.cat([resized(x, self.generator.size), generated]), torch.cat([encoded, z])
        # Each side takes the other as fixed, so that one backward pass gives both their gradients.
        fixed = {name: parameter.detach() for name, parameter in self.discriminator.named_parameters()}
        terms = {
            "discriminator": discriminator_loss(*self.discriminator(*(half.detach() for half in pairs)).chunk(2)),
            "encoder_generator": encoder_generator_loss(*functional_call(self.discriminator, fixed, pairs).chunk(2)),
        }
        loss = terms["discriminator"] + terms["encoder_generator"]
        if self.latent_weight:
            # Detached, or the generator would hide the latent in marks that no real image has.
            (view,) = self.views(generated.detach().float())
            recovered, _ = self.head(self.backbone(view.to(x))).chunk(2, dim=1)
            terms["latent"] = F.mse_loss(widen(recovered), widen(z))
            loss = loss + self.latent_weight * terms["latent"]
        return Output(loss, features, terms)

    def own_pictures(self, images: Tensor) -> Mapping[str, Sequence[Tensor]]:
        mean, _ = self.head(self.backbone(images)).chunk(2, dim=1)
        drawn = self.generator(torch.cat([mean, torch.randn_like(mean)]))
        return {"reconstructions": resized(drawn, self.image_size).chunk(2)}

    def lr_factors(self) -> Mapping[nn.Module, float]:
        encoder = self.encoder_lr_factor
        return {self.backbone: encoder, self.head: encoder, self.discriminator: self.discriminator_lr_factor}

    def default_views(self) -> Sequence[View]:
        return [SHIFT_AND_FLIP if self.image_size <= 32 else CROP_AND_FLIP]

    def default_optimization(self) -> Optimization:
        return Optimization("adam", 5e-5, 0.0, {"betas": (0.0, 0.999)}, "none", warmup_epochs=0, milestones=[1.0])
