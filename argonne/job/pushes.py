"""A run's uploads: checking them before it starts, and making those that it still owes when it has finished."""

import shlex
from pathlib import Path

from argonne.checkpoint.format import list_checkpoints
from argonne.checkpoint.logs import latest, read_log
from argonne.console import log, warn
from argonne.errors import ArgonneError, RunFailed, UserError
from argonne.ownership import is_run
from argonne.settings.options import SupervisionOptions


def check_pushes(options: SupervisionOptions, out: Path, dry_run: bool) -> None:
    if options.push_checkpoints and not options.push_to_hub:
        raise UserError("--push-checkpoints names a branch. Give the repository with --push-to-hub.")
    if options.push_to_hub and not dry_run:  # the check makes the repository
        from argonne.interop.upload import HubUnavailable, check_access

        try:
            check_access(options.push_to_hub, not options.public)
        except HubUnavailable as error:
            if not is_run(out):
                fix = "On a machine with no internet, leave out --push-to-hub, and push later with `argonne export`."
                raise UserError(f"{error} {fix}") from error
            warn(f"{error} The run goes on, and each push is tried when it is due.")


def format_loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4f}"


def push_finished(options: SupervisionOptions, out: Path, step: int, with_checkpoint: bool) -> None:
    """Push the final model, and `with_checkpoint` the last checkpoint, unless pushed.json says that it is there.

    A model that doesn't arrive fails the command, since whatever waits for success may then discard this machine.
    """
    repo = options.push_to_hub
    if not repo:
        return
    from argonne.interop.upload import CheckpointUploader, Pushed, push_folder

    loss = latest(read_log(out, "metrics", step)).get("val_loss")
    message = f"Step {step}: validation loss {format_loss(loss)}"
    last = list_checkpoints(out)[step]
    branch = options.push_checkpoints
    if with_checkpoint and branch and not Pushed.read(out).has(repo, branch, last.name):
        uploader = CheckpointUploader(repo, branch, not options.public)
        uploader.submit(last, message)
        uploader.close()
    pushed = Pushed.read(out)
    model = f"final of step {step}"
    if not (out / "final").is_dir():
        log(f"There is no final/ to push to {repo}, since this model has no Hugging Face equivalent.")
    elif not pushed.has(repo, "main", model):
        try:
            log(f"Pushed to {push_folder(out / 'final', repo, message, not options.public)}")
            pushed.adding(repo, "main", model).write(out)
        except ArgonneError as error:
            again = f"argonne export {shlex.quote(str(out))} --push-to-hub {shlex.quote(repo)}"
            if options.public:
                again += " --public"
            raise RunFailed(f"{error}\nThe model is only on disk. Run the same command, or: {again}") from error
