"""The `embed` command."""

from collections.abc import Sequence

from ssl_framework.cli.options import ENCODERS, SOURCES, Parser, add_data_options, add_encoder_options, out_file


def run(command: str, args: Sequence[str]) -> None:
    parser = Parser(command, "Write the features, label and path of every image.")
    parser.add_argument("--encoder", metavar="E", required=True, help=ENCODERS)
    parser.add_argument("--data", metavar="D", required=True, help=SOURCES)
    parser.add_argument("--out", metavar="F", required=True, help="a .npz or .csv file")
    parser.add_argument("--split", help="only this part of the data, such as train or test (all)")
    add_encoder_options(parser)
    add_data_options(parser)
    options = parser.parse_args(args)
    out = out_file(options.out, options.data, [".npz", ".csv"])
    # Imported only now, so that --help and a mistyped flag answer at once.
    from ssl_framework.cli.encoding import choose_device, every_image, loader_for, open_encoder
    from ssl_framework.evaluation.embeddings import write_embeddings

    encoder = open_encoder(options.encoder, options).to(choose_device(options.device))
    parts, classes = every_image(encoder, options)
    count = write_embeddings(
        out, encoder, [(loader_for(encoder, s), s.namer(name)) for name, s in parts.items()], classes
    )
    skipped = sum(map(len, parts.values())) - count
    print(
        f"Wrote {encoder.dim:,} features of {count:,} images to {out}"
        + (f", and skipped {skipped:,}." if skipped else ".")
    )
