from collections.abc import Iterable

import numpy as np
import torch


class Strings:
    """Many strings in two tensors, which a loader's workers share. Merely reading a list makes each of them copy it."""

    def __init__(self, strings: Iterable[str]) -> None:
        packed = np.frombuffer(bytearray("\0".join([*strings, ""]).encode(errors="surrogatepass")), np.uint8)
        self._bytes = torch.from_numpy(packed)
        self._starts = torch.from_numpy(np.concatenate([[0], np.flatnonzero(packed == 0) + 1]))

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> str:
        start, after = self._starts.numpy()[index : index + 2]
        return self._bytes.numpy()[start : after - 1].tobytes().decode(errors="surrogatepass")
