"""The names of a transformers model's tensors, which differ between that library's versions.

transformers converts only from older names to newer ones, and only while it loads a whole model. Our files must open in
both directions, with their targets, adapters and optimisers.
"""

import re
from collections.abc import Collection, Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from ssl_framework.backbones.transformers_models import TransformersNetwork

_SAME = {  # applied in turn, they give every version's name of a tensor the same result
    r"^(vision_model|timm_model|model)\.": "",
    r"^(encoder\.layers?|layer)\.": "layers.",
    r"attention\.(attention|self)\.": "attention.",
    r"\.([qkv])(uery|ey|alue)\.": r".\1_proj.",
    r"(attention\.output\.dense|attention\.output)\.": "attention.o_proj.",
    r"\.out_proj\.": ".o_proj.",
    r"\.(intermediate\.dense|mlp\.dense1|(mlp\.)?fc1)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.dense2|(mlp\.)?fc2)\.": ".mlp.fc2.",
    r"\.weights_out\.": ".down_proj.",
    # BEiT and Swin
    r"^encoder\.relative_position_bias\.": "shared_position_bias.",
    r"(attention\.)?(relative_position_bias\.)?(?=relative_position_bias_table)": "",
    # SegFormer
    r"^encoder\.(patch_embeddings|layer_norm)\.(\d+)\.": r"stages.\2.\1.",
    r"^encoder\.block\.(\d+)\.": r"stages.\1.blocks.",
    r"attention\.(sequence_reduction\.)?layer_norm\.": "attention.layer_norm.",
    r"\.sequence_reduction\.sequence_reduction\.": ".sr.",
    r"\.layer_norm_1\.": ".layernorm_before.",
    r"\.layer_norm_2\.": ".layernorm_after.",
    # YOLOS and DETR
    r"^encoder\.interpolation\.": "encoder.",
    r"^backbone\.conv_encoder\.": "backbone.",
}
_COMPUTED = ("relative_position_index", "position_ids")  # from the configuration; only some versions save them
_JOINED, _GATE, _UP = ".weights_in.", ".gate_proj.", ".up_proj."


def common_name(key: str) -> str:
    """A name for a tensor of a transformers model that is the same under every version."""
    for pattern, replacement in _SAME.items():
        key = re.sub(pattern, replacement, key)
    return key


def with_present_names(saved: Mapping[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Tensors saved from `module`, in their saved order, with the names that the installed transformers gives them."""
    state = dict(saved)
    for place, part in module.named_modules(remove_duplicate=False):
        if isinstance(part, TransformersNetwork):
            state = renamed_like(state, f"{place}.model.".lstrip("."), part.model.state_dict())
    return state


def renamed_like(state: Mapping[str, Tensor], prefix: str, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`state`, with its tensors under `prefix` named as in `own`, the state dict of a transformers model."""
    present = {common_name(name): name for name in own}
    # A tensor that isn't the model's own, such as one of our adapters, follows its layer.
    layers = {common.rpartition(".")[0]: name.rpartition(".")[0] for common, name in present.items()}
    renamed: dict[str, Tensor] = {}
    for is_inside, items in groupby(state.items(), lambda item: item[0].startswith(prefix)):
        if not is_inside:
            renamed |= dict(items)
            continue
        for name, value in with_gates_as_in(own, {key.removeprefix(prefix): value for key, value in items}).items():
            layer, _, role = (common := common_name(name)).rpartition(".")
            if name not in own:
                name = present.get(common) or (f"{layers[layer]}.{role}" if layer in layers else name)
            if name in own or not name.endswith(_COMPUTED):
                renamed[prefix + name] = value
    computed = {prefix + name: value for name, value in own.items() if name.endswith(_COMPUTED)}
    return renamed | {key: value for key, value in computed.items() if key not in renamed}


def with_gates_as_in(names: Collection[str], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Split or join the input layer of DINOv2's gated MLP, which is one layer in transformers 4 and two in 5."""
    splits, joins = (any(part in name for name in names) for part in (_GATE, _JOINED))
    changed = {}
    for key, value in weights.items():
        if not key.endswith(("weight", "bias")):
            changed[key] = value
        elif splits and _JOINED in key:
            changed[key.replace(_JOINED, _GATE)], changed[key.replace(_JOINED, _UP)] = value.chunk(2)
        elif joins and _GATE in key and (up := key.replace(_GATE, _UP)) in weights:
            changed[key.replace(_GATE, _JOINED)] = torch.cat([value, weights[up]])
        elif not (joins and _UP in key):
            changed[key] = value
    return changed
