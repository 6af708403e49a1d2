from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.strategies import SingleDeviceStrategy

from ssl_framework.console import announce
from ssl_framework.lightning.internals import attached_trainer, find_callback
from ssl_framework.nn.graphs import Graphed, Recorder
from ssl_framework.nn.state import Holder, State, holders_of, holders_of_optimizer
from ssl_framework.optim.optimizers import Capturable


class CudaGraphs(Callback):
    """Runs the objective with its views and gradients, the optimiser, the EMA and the online probe as CUDA graphs.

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
            if isinstance(optimizer, Capturable):
                optimizer.through = graphs_of(pl_module, "The optimiser", partial(holders_of_optimizer, optimizer))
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


def graphs_of(
    module: LightningModule, title: str, holders: Callable[[], Iterable[Holder]] | None = None
) -> Graphed | None:
    """The graphs of the part `title`, if this run has `CudaGraphs` and the part can use them.

    The `holders` have the part's state. By default it is the whole module's.
    """
    graphs = (trainer := attached_trainer(module)) and find_callback(trainer, CudaGraphs)
    if not (graphs and graphs._recorder):
        return None
    if title not in graphs.parts:
        graphs.parts[title] = Graphed(title, graphs._recorder, State(holders or partial(holders_of, module)))
    return graphs.parts[title] if graphs.parts[title].is_on else None
