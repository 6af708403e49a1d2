"""The strategy behind the `fsdp` overlay, for models that outgrow a device."""

from collections.abc import Mapping
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from ssl_framework.backbones import Backbone
from ssl_framework.console import announce
from ssl_framework.distributed import copy_from_first_rank
from ssl_framework.distributed.sharding import is_sharded, sharded_like, whole
from ssl_framework.errors import InputError, setting
from ssl_framework.lightning.internals import keep_out_of_ddp


class Sharded(DDPStrategy):
    """Splits the blocks of every backbone across the ranks with FSDP2, with their gradients and optimiser state.

    A target's blocks are split as the online ones are, so its moving average needs no communication. DDP keeps the
    rest, such as the heads, whole on each rank. Checkpoints hold whole tensors, and are the same as without sharding.
    """

    def __init__(self) -> None:
        super().__init__()

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            if getattr(self.lightning_module, "adaptation", None):
                raise InputError("An adaptation can't be sharded, and its frozen blocks cost little. Use ddp.")
            if trainer.precision == "16-mixed":  # each rank's loss scaler would see only its own shards overflow
                fix = f"Set {setting('trainer.precision', 'bf16-mixed')}."
                raise InputError(f"Sharding doesn't work in 16-mixed. {fix}")
        super().setup(trainer)

    def model_to_device(self) -> None:
        method = self.lightning_module
        assert method is not None
        if method.trainer.state.fn == "fit":
            self._shard(method)  # first, as the whole model may not fit
            keep_out_of_ddp(method, [name for name, weight in method.named_parameters() if is_sharded(weight)])
        super().model_to_device()

    def _shard(self, method: nn.Module) -> None:
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        backbones = (part for part in method.modules() if isinstance(part, Backbone))
        blocks: list[Any] = [block for backbone in backbones for block in backbone.blocks()]
        if not blocks:
            raise InputError("Sharding needs a backbone with blocks in an nn.Sequential or nn.ModuleList. Use ddp.")
        for block in blocks:
            if not any(map(is_sharded, block.parameters())):
                for weight in block.to(self.root_device).parameters():
                    weight.data = weight.data.contiguous()  # FSDP takes no channels_last
                copy_from_first_rank(weight.data for weight in block.parameters())
                fsdp.fully_shard(block, mesh=mesh, reshard_after_forward=True)
        # A target's blocks stay out: the backward pass would prefetch them, and the next step would use stale weights.
        learning = [block for block in dict.fromkeys(blocks) if any(p.requires_grad for p in block.parameters())]
        fsdp.share_comm_ctx(learning)  # without it, each block keeps its whole gradient until the pass ends
        sizes = [(weight.numel(), is_sharded(weight)) for weight in method.parameters()]
        split, total = sum(size for size, is_split in sizes if is_split), sum(size for size, _ in sizes)
        announce(f"{split:,} of the {total:,} weights are split across {self.world_size} processes.")

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        from torch.distributed.tensor.experimental import implicit_replication

        with implicit_replication():  # torch's optimisers and clipping take split and whole tensors in one list
            return super().optimizer_step(*args, **kwargs)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state = super().lightning_module_state_dict()
        state.update({name: whole(value).cpu() for name, value in state.items() if is_sharded(value)})
        return state

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        def gathered(x: Tensor) -> Tensor | None:
            x = whole(x)
            return x.cpu() if self.is_global_zero else None  # only the first rank writes it

        return tree_map_only(Tensor, gathered, optimizer.state_dict())

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            for number, state in saved["state"].items():
                moments = {name: x for name, x in state.items() if isinstance(x, Tensor) and x.ndim}
                state |= {name: sharded_like(x, weights[number]) for name, x in moments.items()}
        super().load_optimizer_state_dict(checkpoint)
