"""The `export` command."""

from collections.abc import Sequence

from ssl_framework.cli.options import ENCODERS, Parser, add_encoder_options, writable_folder


def run(command: str, args: Sequence[str]) -> None:
    parser = Parser(command, "Write an encoder as files that plain timm, torchvision, torch or ONNX can load.")
    parser.add_argument("--encoder", metavar="E", required=True, help=ENCODERS)
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder to write")
    parser.add_argument("--onnx", action="store_true", help="also write model.onnx, with a dynamic batch")
    parser.add_argument("--program", action="store_true", help="write model.pt2 even if a library has the network")
    add_encoder_options(parser)
    options = parser.parse_args(args)
    out = writable_folder(options.out)
    # Imported only now, so that --help and a mistyped flag answer at once.
    from ssl_framework.cli.encoding import open_encoder
    from ssl_framework.encoders import export_encoder

    files = export_encoder(open_encoder(options.encoder, options), out, options.onnx, options.program or None)
    print(f"Wrote {', '.join(file.name for file in files)} to {out}. README.md has the lines that load it.")
