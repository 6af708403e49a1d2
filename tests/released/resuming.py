import shutil
from pathlib import Path

HERE = Path(__file__).parent


def resume(cli, name):
    """Finish the released run NAME.ckpt with its NAME.yaml, and return the run's folder."""
    run = Path("runs/old/version_0")
    run.mkdir(parents=True)
    shutil.copy(HERE / f"{name}.ckpt", run / "last.ckpt")
    shutil.copy(HERE / f"{name}.yaml", run / "config.yaml")
    cli("fit --name old --ckpt_path last")
    return run
