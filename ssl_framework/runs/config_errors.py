"""jsonargparse reports every type that it tried. This finds the one line that matters, and adds the fix."""

import inspect
import re
from collections.abc import Iterator

from pytorch_lightning import Callback, Trainer

from ssl_framework.data import ImageDataModule
from ssl_framework.errors import InputError, Spelling, did_you_mean, first_line, setting
from ssl_framework.runs.request import Request, subclasses
from ssl_framework.trainable import Trainable

_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "dict": "a dict"}


def explain(error: Exception, request: Request) -> str:
    """A short message for an error in parsing `request`, or in building what it describes."""
    for cause in _causes(error):
        if isinstance(cause, InputError):
            return str(cause)
    text, see_help = str(error), Spelling.current.help
    keys = re.findall(r'Parser key "(.+?)"', text)
    if found := re.search(r"arguments are required: (.*)", text):
        return _missing(found[1], request)
    if found := re.search(r"class_path '(.+?)':\s+Option '(.+?)' is not accepted", text):
        owner = found[1].rpartition(".")[2]
        options = [f"data.{found[2]}"] if found[2] in _arguments(ImageDataModule) else _options_of(owner)
        return f"{owner} has no option {found[2]!r}.{did_you_mean(found[2], options)} {see_help}"
    if found := re.search(r"[Uu]nrecognized arguments: ([^\s=]+)|Option '(.+?)' is not accepted", text):
        return _unknown_option(found[1] or found[2])
    if found := re.search(r"Group '(.+?)' does not accept option '(.+?)'", text):
        return _unknown_option(f"{found[1]}.{found[2]}")
    if found := re.search(
        r"import path string: (\S+)|class_path '(.+?)':\s+(?:No module|module .* no attribute)", text
    ):
        return _unknown_class(found[1] or found[2], Trainable if keys[:1] == ["model"] else Callback)
    if keys and (kinds := _expected_kinds(text)):
        value = re.search(r"(?:Got|Given) value: (.*)", text)
        return f"{'.'.join(keys)} must be {' or '.join(kinds)}" + (f", but is {value[1][:80]}." if value else ".")
    reasons = re.findall(r"^\s*- (?!Expected a path|Does not validate)(.+)", text, re.MULTILINE)
    return f"{': '.join([*keys, *reasons[:1]]) if reasons else first_line(error)}. {see_help}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _missing(names: str, request: Request) -> str:
    if "model" in names.split(", ") and request.saved:
        return f"The checkpoint's method, {request.saved.method}, is unknown. First {Spelling.current.importing}."
    if "model" in names.split(", "):
        example = setting("recipe", "quickstart")
        return f"No method was chosen. Give a recipe, as in {example}. {Spelling.current.recipes}"
    return f"These have no default, so set them: {names}."


def _unknown_option(flag: str) -> str:
    known = ["config", "import", "name", "ckpt_path", "seed_everything", "print_config", "model", "data", "trainer"]
    known += [f"trainer.{name}" for name in _arguments(Trainer)] + [
        f"data.{name}" for name in _arguments(ImageDataModule)
    ]
    known += [f"model.{name}" for method in subclasses(Trainable) for name in _arguments(method)]
    name = flag.lstrip("-")
    # The right name in the wrong section, or in none, as in lr or epochs.
    last = name.rpartition(".")[2].replace("-", "_")
    elsewhere = [option for option in known if option.endswith((f".{last}", f"_{last}"))]
    # A config file's keys have no dashes, whoever reads it.
    given, *options = (n if flag == name else setting(n).strip("`") for n in (name, *(elsewhere or known)))
    near = did_you_mean(given, options, cutoff=0 if elsewhere else 0.75)
    return f"Unknown option {given!r}.{near} {Spelling.current.help}"


def _unknown_class(path: str, base: type) -> str:
    near = did_you_mean(path.rpartition(".")[2], [cls.__name__ for cls in subclasses(base)])
    return f"Can't find the class {path!r}.{near} For one of your own, {Spelling.current.importing}."


def _expected_kinds(text: str) -> list[str]:
    kinds = [_KINDS.get(name, f"a {name}") for name in re.findall(r"Expected a <class '(?!NoneType)(\w+)'>", text)]
    kinds += ["a list"] * ("Sequence'>" in text)
    kinds += [f"one of {values}" for values in re.findall(r"Expected a typing.Literal\[(.*)\]", text)]
    return list(dict.fromkeys(kinds))


def _options_of(class_name: str) -> list[str]:
    classes = (cls for base in (Trainable, Callback) for cls in subclasses(base) if cls.__name__ == class_name)
    return [name for cls in classes for name in _arguments(cls)]


def _arguments(cls: type) -> list[str]:
    constructors = [vars(parent)["__init__"] for parent in cls.__mro__[:-1] if "__init__" in vars(parent)]
    names = [name for constructor in constructors for name in inspect.signature(constructor).parameters]
    return [name for name in names if name not in ("self", "args", "kwargs")]
