"""`search`: the nearest images to some queries."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Unpack, cast

import numpy as np

from ssl_framework.api.features import is_embedded
from ssl_framework.api.inputs import Encoder, Images, open_encoder
from ssl_framework.api.options import FeatureOptions
from ssl_framework.api.searched import Listed, stored
from ssl_framework.data.sources import Source, has_columns, require_table
from ssl_framework.data.sources.columns import column_options
from ssl_framework.errors import InputError, setting
from ssl_framework.evaluation.features import signature_of
from ssl_framework.evaluation.search import Collection, find
from ssl_framework.options import takes
from ssl_framework.reports.embeddings import Embeddings
from ssl_framework.reports.result import writable_folder
from ssl_framework.reports.search import Neighbours
from ssl_framework.storage.locations import Place, Table

_SAME_ENCODER = 0.01  # the relative difference that another device's rounding may cause


@takes(FeatureOptions)
def search(
    encoder: Encoder | None = None,
    data: Source | Embeddings | None = None,
    queries: Source | Embeddings | Sequence[Place] | None = None,
    k: int = 5,
    *,
    out: Place | None = None,
    split: str | None = None,
    query_split: str | None = None,
    **options: Unpack[FeatureOptions],
) -> Neighbours:
    """Find the images that are nearest to each query. With labels, measure recall and mAP.

    Args:
        encoder: A run, checkpoint, export, hf/OWNER/NAME or timm/NAME. It isn't needed if both sides are embedded.
        data: The images to search: a dataset's name, a folder, a manifest, arrays, shards, or what `embed` gave.
        queries: The images to search for: any such source, or one or more image files.
        k: How many images to find for each query.
        out: A folder for neighbours.csv, search.html and search.json.
        split: Search only this part of the data, such as train. By default all parts.
        query_split: Take only this part of the queries, such as test. By default all parts.
    """
    if data is None or queries is None:
        raise InputError(f"Give the images to search as {setting('data')}, and those to find as {setting('queries')}.")
    if not isinstance(k, Integral) or k < 1:
        raise InputError(f"{setting('k')} is the number of images to find, so it can't be {k!r}. Give 1 or more.")
    if isinstance(queries, list) and len(queries) == 1 and isinstance(queries[0], str):  # as a flag gives a source
        (queries,) = queries
    folder = None if out is None else writable_folder(out)
    require_table(cast(Table, options), data, queries)
    collection, asked = _opened(encoder, _images(data, options, split), _images(queries, options, query_split))
    return Neighbours(collection, asked, find(collection, asked, min(int(k), len(collection))))._saved_to(folder)


def _images(source: Any, options: FeatureOptions, split: str | None) -> Images:
    idle = [] if has_columns(source) else column_options(cast(Table, options))  # they are for the other side's table
    return Images(
        source, cast(FeatureOptions, {name: each for name, each in options.items() if name not in idle}), split
    )


def _opened(encoder: Encoder | None, data: Images, queries: Images) -> tuple[Collection, Collection]:
    """Both sides are checked before either is encoded."""
    collection, asked = (stored(side.data, side.split) if is_embedded(side.data) else None for side in (data, queries))
    if collection and asked:
        _require_alike(collection, asked.name, asked.index.features.shape[1], asked.signature)
        return collection, asked
    if encoder is None:
        raise InputError(f"Images must be encoded to be compared. Add {setting('encoder')}, or `embed` both sides.")
    opened = open_encoder(encoder, data.options)
    if embedded := collection or asked:
        network, decoding = opened.network, embedded.decoding
        _require_alike(embedded, opened.name, network.dim, np.array(signature_of(network)))
        if decoding.ends:  # deep images need one range of values
            network.value_range, network.chosen_range = list(decoding.value_range or ()) or None, decoding.chosen_range
        other = Listed(opened, queries if collection else data, embedded.classes).encoded()
        return collection or other, asked or other
    searched = Listed(opened, replace(data, may_choose=True))
    if queries.split == data.split and queries.is_same(data.identity):
        return (both := searched.encoded()), both
    sought = Listed(opened, queries, searched.classes)
    return searched.encoded(), sought.encoded()


def _require_alike(embedded: Collection, name: str, width: int, signature: np.ndarray | None) -> None:
    own_width, own = embedded.index.features.shape[1], embedded.signature
    if own_width != width:
        problem = f"{embedded.name} has {own_width:,} features for each image, and {name} has {width:,}."
        raise InputError(f"{problem} Use one encoder for the data and the queries.")
    if own is None or signature is None:
        return
    if np.linalg.norm(own - signature) > _SAME_ENCODER * np.linalg.norm(own):
        problem = f"{embedded.name} comes from another encoder or image size than {name}."
        raise InputError(f"{problem} Use one encoder and one {setting('image_size')} for the data and the queries.")
