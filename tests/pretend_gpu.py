"""A GPU in name only. Unlike fake tensors, its tensors have values, so code that branches on them can run."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda")
_PRODUCTS = {torch.addmm, torch.cdist, F.linear, Tensor.matmul, Tensor.__matmul__}


def _is_there(tensor):
    return getattr(tensor.untyped_storage(), "is_on_the_gpu", False)


def _tensors(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _put(result, there):
    for tensor in _tensors(result) if there else ():
        tensor.untyped_storage().is_on_the_gpu = True
    return result


class PretendGpu(TorchFunctionMode):
    """Raises where CUDA would for mixed devices, and counts each device's `multiplications` in matrix products.

    `threads` has the numbers of threads with which the GPU's products were started.
    `operations` counts all of its work.
    """

    def __init__(self):
        super().__init__()
        self.multiplications, self.threads = Counter(), set()
        self.operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == Tensor.device.__get__:
            return CUDA if _is_there(args[0]) else function(*args)
        if function == Tensor.is_cuda.__get__:
            return _is_there(args[0])
        if function == Tensor.is_cpu.__get__:
            return not _is_there(args[0])
        if function in (torch._has_compatible_shallow_copy_type, Tensor.data.__set__):  # how a module moves
            return function(*args)
        if function is Tensor.__deepcopy__:
            return _put(function(*args), _is_there(args[0]))
        if function is Tensor.pin_memory:
            return args[0]
        if function in (Tensor.to, Tensor.cpu):
            return self._moved(*args, *["cpu"] * (function is Tensor.cpu), **kwargs)
        if function in (Tensor.numpy, Tensor.__array__) and _is_there(args[0]):
            raise TypeError("can't convert a GPU's tensor to numpy")
        there = self._device_of(function, args, kwargs)
        if kwargs.get("device") is not None:
            there, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
        result = function(*args, **kwargs)
        self.operations += there
        if function in _PRODUCTS:
            self.multiplications["cuda" if there else "cpu"] += result.numel() * args[function is torch.addmm].shape[-1]
            self.threads |= {torch.get_num_threads()} if there else set()
        return _put(result, there)

    def _moved(self, tensor, *args, **kwargs):
        there, dtype = _is_there(tensor), tensor.dtype
        for each in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(each, Tensor):
                there, dtype = _is_there(each), each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif each is not None and not isinstance(each, bool):
                there = torch.device(each).type == "cuda"
        return _put(tensor.to(dtype, copy=kwargs.get("copy", False) or there != _is_there(tensor)), there)

    def _device_of(self, function, args, kwargs):
        """Whether the result is on the GPU. Copies may cross, and the host's scalars and indices may go there."""
        operands = _tensors(args, kwargs)
        if function in (Tensor.__getitem__, Tensor.__setitem__):
            indices = [index for index in _tensors(args[1]) if index.ndim]
            operands = [args[0], *filter(_is_there, indices), *(_tensors(args[2:]) if indices else ())]
        elif function in (Tensor.copy_, Tensor.view_as, Tensor.expand_as):
            operands = operands[:1]
        there, name = any(map(_is_there, operands)), getattr(function, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if there and any(not _is_there(x) and (x.ndim or (is_in_place and x is args[0])) for x in operands):
            raise RuntimeError(f"{function} got tensors on both devices")
        return there


@contextmanager
def pretend_gpu():
    answers = {"is_available": True, "device_count": 1, "empty_cache": None, "mem_get_info": (10**11, 10**11)}
    answers |= {"synchronize": None}
    replaced = {name: lambda *_, answer=answer: answer for name, answer in answers.items()}
    checks = {name: lambda _: None for name in dir(Optimizer) if name.endswith("health_check")}  # they ask for a stream
    with patch.multiple(torch.cuda, **replaced), patch.multiple(Optimizer, **checks), PretendGpu() as gpu:
        yield gpu
