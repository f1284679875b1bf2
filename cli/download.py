"""`v2serve download`, which a Deployment's init container runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from v2serve.archives import hub


def download(
    uri: Annotated[str, Argument(help="The model, as hf://OWNER/MODEL or hf://OWNER/MODEL:REVISION.")],
    folder: Annotated[Path, Argument(help="The folder to fill with links into the hub's cache.")],
) -> None:
    """Download what PyTorch needs of a Hugging Face model, and link it into a folder."""
    model_id, _, revision = uri.removeprefix("hf://").partition(":")
    snapshot, names = hub.download(model_id, revision or None)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink(missing_ok=True)  # An init container may run again.
        (folder / name).symlink_to(snapshot / name)
