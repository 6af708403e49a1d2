"""Makes the API reference show the options of a `@takes` function as its own keywords, as Python and the flags do.

mkdocstrings reads the source, where they are one `**options`. Its own extension for `Unpack` follows neither a group's
bases nor the descriptions in `Annotated`.
"""

import inspect
import re

import griffe


class FlatOptions(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: object) -> None:
        if not any(each.callable_path == "ssl_framework.options.takes" for each in func.decorators):
            return
        function = griffe.dynamic_import(func.path)
        own = [parameter for parameter in func.parameters if parameter.kind is not griffe.ParameterKind.var_keyword]
        options = list(inspect.signature(function).parameters.values())[len(own) :]
        func.parameters = griffe.Parameters(*own, *map(_as_griffe, options))
        for parameter in func.parameters:
            parameter.function = func
        if func.docstring:
            func.docstring.value = inspect.getdoc(function)


def _as_griffe(option: inspect.Parameter) -> griffe.Parameter:
    annotation = re.sub(r"\b(\w+\.)+", "", inspect.formatannotation(option.annotation))
    kind = griffe.ParameterKind.keyword_only
    return griffe.Parameter(option.name, annotation=annotation, kind=kind, default=repr(option.default))
