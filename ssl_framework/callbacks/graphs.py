from contextlib import ExitStack
from functools import partial

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import SingleDeviceStrategy

from ssl_framework.console import announce
from ssl_framework.lightning.internals import attached_trainer, find_callback
from ssl_framework.nn.graphs import Graphed, Recorder, state_of_optimizer
from ssl_framework.optim.optimizers import Capturable


class CudaGraphs(Callback):
    """Runs the objective with its views and gradients, the optimiser and the online probe as CUDA graphs.

    That saves launching each kernel from Python, which is most of a small step. A part whose graph would differ from
    its plain steps goes on without one, and a note says why. It needs one CUDA GPU.

    Attributes:
        parts: Each part's graphs, by its name in notes.
    """

    def __init__(self) -> None:
        self.parts: dict[str, Graphed] = {}
        self._recorder: Recorder | None = None
        self._undoing = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.parts = {}
        self._recorder = self._start(pl_module.device) if isinstance(trainer.strategy, SingleDeviceStrategy) else None
        if self._recorder is None:
            announce("Going on without CUDA graphs, which need a run on one CUDA GPU, without DDP.")
        for optimizer in trainer.optimizers[:1]:
            if isinstance(optimizer, Capturable) and (graphs := graphs_of(pl_module, "The optimiser")):
                optimizer.through = partial(graphs, state=partial(state_of_optimizer, optimizer))
                self._undoing.callback(setattr, optimizer, "through", None)

    def _start(self, device: torch.device) -> Recorder | None:
        """The default stream can't be recorded. Autograd remembers streams, so all of training moves to another."""
        if device.type != "cuda":
            return None
        torch.cuda.synchronize(device)
        self._undoing.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        self._undoing.callback((recorder := Recorder()).close)
        self._undoing.callback(torch.cuda.synchronize, device)
        return recorder

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._recorder = None
        self._undoing.close()
        for part in self.parts.values():
            part.release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)


def graphs_of(module: LightningModule, title: str) -> Graphed | None:
    """The graphs of the part `title`, if this run has `CudaGraphs` and the part can use them."""
    graphs = (trainer := attached_trainer(module)) and find_callback(trainer, CudaGraphs)
    if not (graphs and graphs._recorder):
        return None
    if title not in graphs.parts:
        graphs.parts[title] = Graphed(title, graphs._recorder)
    return graphs.parts[title] if graphs.parts[title].is_on else None
