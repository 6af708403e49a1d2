"""Why a download from Hugging Face failed, and what mends it."""

from typing import Any

from ssl_framework.errors import first_line

_LOG_IN = "run `hf auth login` with a token that may read it"


def download_problem(error: BaseException, repository: str, without_network: str) -> str:
    """The cause and the fix, to follow a colon. `without_network` is the fix if the hub can't be reached."""
    from huggingface_hub import errors

    # The client reports some refusals as a file that its cache lacks.
    refusal: Any = error if getattr(error, "response", None) is not None else error.__cause__
    status = getattr(getattr(refusal, "response", None), "status_code", None)
    if isinstance(refusal, errors.GatedRepoError):
        return f"it is gated. Request access at https://huggingface.co/{repository}. Once it is granted, {_LOG_IN}."
    if isinstance(refusal, errors.RevisionNotFoundError):
        return "it has no such revision. After the @, give one of its branches, tags or commits."
    if isinstance(refusal, errors.RepositoryNotFoundError) or status == 404:
        return f"it doesn't exist, or is private. Check its spelling and any revision, or {_LOG_IN}."
    if status in (401, 403):
        return f"access was refused (HTTP {status}). Check any proxy, and {_LOG_IN}."
    if status:
        return f"huggingface.co answered with HTTP {status}. Try again later."
    if isinstance(error, OSError) and error.filename:
        return f"{first_line(error)}. Set HF_HOME to a folder that can be written, and has room."
    return f"huggingface.co can't be reached. {without_network}"
