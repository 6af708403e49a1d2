"""The `embed` command."""

from collections.abc import Sequence
from pathlib import Path

from ssl_framework.cli.options import ENCODERS, SOURCES, Parser, add_data_options, add_encoder_options, writable_folder
from ssl_framework.errors import InputError


def run(command: str, args: Sequence[str]) -> None:
    parser = Parser(command, "Write the features, label and path of every image.")
    parser.add_argument("--encoder", metavar="E", required=True, help=ENCODERS)
    parser.add_argument("--data", metavar="D", required=True, help=SOURCES)
    parser.add_argument("--out", metavar="F", required=True, help="a .npz or .csv file")
    parser.add_argument("--split", help="only this part of the data, such as train or test (all)")
    add_encoder_options(parser)
    add_data_options(parser)
    options = parser.parse_args(args)
    out = _out_file(options.out, options.data)
    # Imported only now, so that --help and a mistyped flag answer at once.
    from ssl_framework.cli.encoding import choose_device, decoding_for, loader_for, open_encoder
    from ssl_framework.data.reading import looked_over
    from ssl_framework.data.sources import DEFAULT_ROOT, catalog_of
    from ssl_framework.evaluation.embeddings import write_embeddings

    encoder = open_encoder(options.encoder, options).to(choose_device(options.device))
    catalog = catalog_of(
        options.data, options.data_root or DEFAULT_ROOT, options.labels, decoding_for(encoder, options)
    )
    parts = looked_over(catalog.select(options.split))
    count = write_embeddings(
        out, encoder, [(loader_for(encoder, s), s.namer(name)) for name, s in parts.items()], catalog.classes
    )
    skipped = sum(map(len, parts.values())) - count
    print(
        f"Wrote {encoder.dim:,} features of {count:,} images to {out}"
        + (f", and skipped {skipped:,}." if skipped else ".")
    )


def _out_file(given: str, data: str) -> Path:
    out = Path(given).expanduser()
    if out.suffix.lower() not in (".npz", ".csv") or out.is_dir():
        raise InputError(f"--out is a file that ends in .npz or .csv, not {given}.")
    if out.resolve() == Path(data).expanduser().resolve():
        raise InputError(f"--out would overwrite {data}, which is the data. Choose another file.")
    writable_folder(out.parent)
    return out
