"""`diagnose`: the copies, shift, wrong labels and outliers of a dataset, with the names of the images."""

import os
from typing import Unpack

from ssl_framework.api.features import Stored, open_one
from ssl_framework.api.inputs import Encoder, Images, choose_device
from ssl_framework.api.options import FeatureOptions
from ssl_framework.data.sources import Source
from ssl_framework.errors import require_between
from ssl_framework.evaluation.diagnosis.inventory import Inventory
from ssl_framework.evaluation.features import require_finite
from ssl_framework.options import takes
from ssl_framework.reports.diagnosis import Diagnosis, diagnosis_folder
from ssl_framework.reports.embeddings import Embeddings
from ssl_framework.storage.locations import Place


@takes(FeatureOptions)
def diagnose(
    encoder: Encoder | Embeddings | None = None,
    data: Source | None = None,
    *,
    features: Stored | None = None,
    out: Place | None = None,
    drop_suspects: int = 0,
    **options: Unpack[FeatureOptions],
) -> Diagnosis:
    """Find a dataset's copies, leaks, shift, likely wrong labels and outliers. The images are never changed.

    Args:
        encoder: A run, checkpoint or export, hf/OWNER/NAME, a pretrained timm/NAME, or another project's checkpoint.
        data: A dataset's name, a folder, a manifest, an array file or tar shards, with or without labels.
        features: What `embed` gave, or an .npz or dict of train_features, train_labels, test_features and test_labels.
        out: A folder for diagnosis.json, diagnosis.html, suspects.csv and the manifest cleaned.csv.
        drop_suspects: How many of the likeliest wrong labels to leave empty in cleaned.csv.
    """
    require_between(0, drop_suspects=drop_suspects)
    device = choose_device(options.get("device"))
    folder = None if out is None else diagnosis_folder(out, data)
    source = open_one(encoder, features, Images(data, options))
    parts = source.parts()
    require_finite(source.name, *(part.features for part in parts.rows.values()))
    inventory = Inventory(parts, device)
    return Diagnosis(
        source.name,
        source.data,
        **inventory.summary(),
        _inventory=inventory,
        _source=data if isinstance(data, str | os.PathLike) else None,
        _drop_suspects=int(drop_suspects),
    )._saved_to(folder)
