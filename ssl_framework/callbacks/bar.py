from pytorch_lightning import LightningModule
from torch import Tensor

_EVERY_N_STEPS = 20


def show_in_bar(method: LightningModule, name: str, value: Tensor) -> None:
    """Put a step's value in the progress bar. Reading it waits for a GPU, so there it is read only now and then."""
    if value.device.type == "cpu" or method.global_step % _EVERY_N_STEPS == 0:
        method.log(name, value.detach().cpu(), prog_bar=True, logger=False)
