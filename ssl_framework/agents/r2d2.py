import inspect
from copy import deepcopy
from typing import Any

import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from ssl_framework.agents.actors import Steps, stacked
from ssl_framework.agents.objectives import OBJECTIVES
from ssl_framework.agents.player import Player
from ssl_framework.agents.q_learning import QNetwork, RecurrentHead, double_q_errors
from ssl_framework.agents.replay import Sample
from ssl_framework.augment import DRQ_VIEW, Pipeline, edit_views
from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.callbacks.progress import show_in_bar
from ssl_framework.errors import InputError, require_between, require_known, require_positive
from ssl_framework.losses.numerics import no_autocast
from ssl_framework.nn.modes import evaluating
from ssl_framework.optim.optimization import follow_present_settings
from ssl_framework.seeding import seeded

_ENCODER_CLIP = 40.0


class R2D2(Player):
    """R2D2 (Kapturowski et al., 2019), with the second encoder of the ReLIC appendix's section E.6.

    Args:
        objective: The second encoder's loss: relic, simclr, curl or byol. With "augmentation", Q-learning trains both
            encoders on augmented observations. With "none", there is no second encoder.
        objective_args: The objective's `ema_decay`, and its `temperature`, `alpha`, `dim`, `hidden_dim` or `scale`.
        encoder_lr: The second encoder's learning rate. By default 5e-4, or 1e-3 for curl.
        encoder_epsilon: Adam's epsilon for the second encoder.
        encoder_batch_size: How many of an update's observations the second encoder trains on.
        views: A dict that edits the augmentation.
        backbone: The network of the torso and of the second encoder.
        backbone_args: Arguments for the backbone's builder.
        feed_action: Whether the LSTM sees the previous action, which an agent can also use as a memory.
        batch_size: Sequences in each process's update.
        lr: Adam's learning rate for Q-learning.
        adam_epsilon: Adam's epsilon for Q-learning.
        max_grad_norm: Clips Q-learning's gradient.
        target_period: Updates between copies to the target network.
        priority_exponent: 0 samples sequences uniformly, and 1 in proportion to their priority.
        importance_exponent: The strength of the importance weights. 1 fully corrects the bias of prioritised sampling.

    Attributes:
        backbone: The second encoder, or the torso if there is no second encoder.
    """

    def __init__(
        self,
        objective: str = "relic",
        objective_args: dict[str, Any] | None = None,
        encoder_lr: float | None = None,
        encoder_epsilon: float = 0.01,
        encoder_batch_size: int = 512,
        views: dict[str, Any] | None = None,
        backbone: str = "atari_cnn",
        backbone_args: dict[str, Any] | None = None,
        feed_action: bool = True,
        batch_size: int = 64,
        lr: float = 1e-4,
        adam_epsilon: float = 1e-3,
        max_grad_norm: float = 80.0,
        target_period: int = 2500,
        priority_exponent: float = 0.9,
        importance_exponent: float = 0.6,
        **kwargs: Any,
    ) -> None:
        require_known("objective", objective, [*OBJECTIVES, "augmentation", "none"])
        require_positive(batch_size=batch_size, adam_epsilon=adam_epsilon, max_grad_norm=max_grad_norm)
        require_positive(target_period=target_period, encoder_epsilon=encoder_epsilon)
        require_between(0, lr=lr, encoder_lr=encoder_lr)
        require_between(0, 1, priority_exponent=priority_exponent, importance_exponent=importance_exponent)
        require_between(2, encoder_batch_size=encoder_batch_size)
        super().__init__(**kwargs)
        self.automatic_optimization = False
        self.augments = objective == "augmentation"
        size, args = self.hparams["image_size"], {"mean": [0.0], "std": [1.0]} | (backbone_args or {})
        self.views = Pipeline(edit_views([DRQ_VIEW], views), size)

        count = 1 if objective == "none" else 2
        encoders = [build_backbone(backbone, size, channels=self.layout.stack, **args) for _ in range(count)]
        self.backbone = encoders[-1]
        self.objective = _build_objective(objective, self.backbone, objective_args or {})
        head = RecurrentHead(count * self.backbone.dim, self.actions, self.hparams["lstm_width"], feed_action)
        self.online = QNetwork(encoders if self.objective is None else encoders[:1], head)
        self.target = deepcopy(self.online).requires_grad_(False)

    def forward(self, observations: Tensor, steps: Steps, state: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, T, stack, H, W) uint8 observations to (B, T, actions) rescaled Q-values and the next LSTM state."""
        images = observations.flatten(0, 1).to(self.dtype) / 255
        return self.online(images, self._given(images), steps, state)

    @torch.no_grad()
    def policy(self, observations: Tensor, steps: Steps, states: Tensor) -> tuple[Tensor, Tensor]:
        with evaluating(self.online):
            q, states = self(observations.to(self.device)[:, None], steps.during(None).to(self.device), states)
        return q[:, 0], states

    @torch.no_grad()
    def _given(self, images: Tensor) -> list[Tensor]:
        """The second encoder's features, detached so that Q-learning doesn't train that encoder."""
        with evaluating(self.backbone):
            return [] if self.objective is None else [self.backbone(images)]

    # Learning

    def losses(self, sample: Sample) -> tuple[dict[str, Tensor], Tensor]:
        """The Q-learning loss and any representation loss, and the (B, sequence_length) errors."""
        observations, burn_in = stacked(sample.frames, sample.steps.age), self.layout.burn_in
        states = sample.states, sample.states
        if burn_in:
            with torch.no_grad():
                _, states = self._unroll(observations, sample.steps, states, slice(burn_in))
        (q, target_q), _ = self._unroll(observations, sample.steps, states, trained := slice(burn_in, None))
        steps, discount = sample.steps.during(trained), self.hparams["discount"]
        errors = double_q_errors(q, target_q, steps, discount, self.layout.n_step)
        losses = {"loss": (sample.weights * errors.square().sum(1) / 2).mean()}
        if self.objective is not None:
            pool = observations.flatten(0, 1)
            some = pool[torch.randperm(len(pool), device=pool.device)[: self.hparams["encoder_batch_size"]]]
            losses["representation_loss"] = self.objective(self.backbone, self._view(some), self._view(some))
        return losses, errors

    def _unroll(self, observations: Tensor, steps: Steps, states: tuple[Tensor, ...], times: slice) -> Any:
        """The values of the online and the target network during `times`, and their states afterwards."""
        frames, steps = observations[:, times].flatten(0, 1), steps.during(times)
        images = [self._view(frames), self._view(frames)] if self.augments else [frames.to(self.dtype) / 255] * 2
        given = self._given(images[0])
        inputs = zip((self.online, self.target), images, states, strict=True)
        return zip(*(network(seen, given, steps, state) for network, seen, state in inputs), strict=True)

    def _view(self, observations: Tensor) -> Tensor:
        return self.views(observations)[0].to(self.dtype)

    def training_step(self, *_: object) -> dict[str, Tensor]:
        exponents = self.hparams["priority_exponent"], self.hparams["importance_exponent"]
        with seeded(self._seed, self.global_rank, self.global_step, device=self.device):
            for _step in range(self.hparams["actor_steps"]):
                self.act()
            sample = self.replay.sample(self.hparams["batch_size"], *exponents)
            losses, errors = self.losses(sample.to(self.device))
        self.replay.update(sample.keys, errors)
        total = torch.stack(list(losses.values())).sum()  # the losses share no parameter, so one backward pass serves
        with no_autocast(total):  # a backward pass under autocast would round what the forward pass kept exact
            self._descend(total)
        if self.global_step % self.hparams["target_period"] == 0:
            self.target.load_state_dict(self.online.state_dict())
        self.log_dict({f"train/{name}": loss for name, loss in losses.items()})
        self.log_play()
        show_in_bar(self, "loss", losses["loss"])
        return {"loss": total.detach()}

    def _descend(self, loss: Tensor) -> None:
        self.zero_grad()
        self.manual_backward(loss)
        optimizers: Any = self.optimizers()
        if self.objective is None:
            optimizers.step()
        else:
            self._step_encoder()  # must come first, because Lightning's step updates the loss scale
            optimizers[0].step()

    def _step_encoder(self) -> None:
        """Step the encoder's optimiser directly. Through Lightning, `global_step` would count each update twice."""
        optimizer = self.trainer.optimizers[1]
        scaler = getattr(self.trainer.precision_plugin, "scaler", None) or torch.GradScaler(enabled=False)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], _ENCODER_CLIP)
        scaler.step(optimizer)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        nn.utils.clip_grad_norm_(self.online.parameters(), self.hparams["max_grad_norm"])

    def configure_callbacks(self) -> list[Callback]:
        if self.trainer.gradient_clip_val or self.trainer.accumulate_grad_batches != 1:
            raise InputError("An agent clips and steps by itself. Set its max_grad_norm or batch_size instead.")
        return super().configure_callbacks()

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        optimizers = [torch.optim.Adam(self.online.parameters(), self.hparams["lr"], eps=self.hparams["adam_epsilon"])]
        if self.objective is not None:
            own = [p for part in (self.backbone, self.objective) for p in part.parameters() if p.requires_grad]
            rate = self.objective.lr if self.hparams["encoder_lr"] is None else self.hparams["encoder_lr"]
            optimizers.append(torch.optim.Adam(own, rate, eps=self.hparams["encoder_epsilon"]))
        return list(map(follow_present_settings, optimizers))


def _build_objective(name: str, encoder: Backbone, args: dict[str, Any]) -> Any:
    kind = OBJECTIVES.get(name)
    known = list(inspect.signature(kind).parameters)[1:] if kind else []
    for key, value in args.items():
        require_known(f"argument of {name}", key, known, "" if known else "It takes none, so leave out objective_args.")
        if key in ("alpha", "ema_decay"):
            require_between(0, **{key: value})
        else:
            require_positive(**{key: value})
        if key.endswith("dim") and not isinstance(value, int):
            raise InputError(f"{key} must be a whole number, but is {value!r}.")
    return kind(encoder, **args) if kind else None
