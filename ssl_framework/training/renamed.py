"""A checkpoint that was written under a version of transformers with other names for the backbone's tensors."""

from typing import Any

from pytorch_lightning import LightningModule
from torch.optim import Optimizer

from ssl_framework.backbones.renaming import with_present_names
from ssl_framework.errors import InputError, setting
from ssl_framework.lightning.internals import attached_trainer


def follow_renaming(module: LightningModule, checkpoint: dict[str, Any]) -> None:
    """Give the checkpoint's tensors the names that `module` has, and its optimiser's moments their order, in place."""
    saved = checkpoint["state_dict"]
    if (state := with_present_names(saved, module)).keys() == saved.keys():
        return
    checkpoint["state_dict"] = state
    trainer = attached_trainer(module)
    if not (trainer and trainer.state.fn == "fit" and checkpoint.get("optimizer_states")):
        return
    # An optimiser knows its parameters only by their order, which is that of the state dict.
    order = {key: place for place, key in enumerate(state)}
    places = {parameter: order.get(name, 0) for name, parameter in module.named_parameters()}
    optimizer = module.configure_optimizers()
    assert isinstance(optimizer, Optimizer)
    groups = checkpoint["optimizer_states"][0]["param_groups"]
    if [len(group["params"]) for group in groups] != [len(group["params"]) for group in optimizer.param_groups]:
        raise InputError(
            "The checkpoint was written under a version of transformers that builds this model from other layers. "
            f"Resume under that version, or start a new run from the checkpoint with {setting('model.init_from')}."
        )
    for group, present in zip(groups, optimizer.param_groups, strict=True):
        numbers = dict(zip(sorted(present["params"], key=places.__getitem__), group["params"], strict=True))
        group["params"] = [numbers[parameter] for parameter in present["params"]]
