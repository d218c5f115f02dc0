import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# What `git clone` takes to fetch this project. Or leave it empty, and upload a wheel or an archive.
REPOSITORY = ""


def fetch():
    """What pip is to install: the project's folder, or a wheel."""
    folder = Path(tempfile.mkdtemp())
    if REPOSITORY:
        subprocess.run(["git", "clone", "--quiet", "--depth=1", REPOSITORY, folder], check=True)
        return folder
    kinds = ("whl", "zip", "tar", "tar.gz", "tgz")
    uploads = [path for kind in kinds for path in Path().glob(f"jaxdeform*.{kind}")]
    if not uploads:
        raise RuntimeError(
            "Set REPOSITORY, above, to the URL of jaxdeform's git repository. Or upload its wheel, "
            f"or a .zip or .tar.gz of it, to {Path.cwd()} under a name that starts with jaxdeform."
        )
    upload = max(uploads, key=os.path.getmtime)
    print(f"Installing {upload}")
    if upload.suffix == ".whl":  # pip refuses the " (1)" in the name of a second download
        return Path(shutil.copy(upload, folder / re.sub(r" ?\(\d+\)", "", upload.name)))
    shutil.unpack_archive(upload, folder, filter=None if upload.suffix == ".zip" else "data")
    for project in [*folder.glob("pyproject.toml"), *folder.glob("*/pyproject.toml")]:
        return project.parent
    raise RuntimeError(f"{upload} is not an archive of the project: it has no pyproject.toml.")


def imported_versions():
    """The installed version of each package that this session has imported."""
    owners = importlib.metadata.packages_distributions()
    names = {name for module in list(sys.modules) for name in owners.get(module, ()) if name}
    return {name: importlib.metadata.version(name) for name in names}


def install(source, keep):
    """Upgrades only what jaxdeform needs, and keeps the versions in `keep` if that can be done."""
    extras = "notebooks,nnx"
    if shutil.which("nvidia-smi"):  # the CUDA plugin has to be upgraded along with JAX
        extras += ",cuda13" if importlib.util.find_spec("jax_cuda13_plugin") else ",cuda12"
    pins = Path(tempfile.mkdtemp(), "pins.txt")
    pins.write_text("".join(f"{name}=={version}\n" for name, version in keep.items()))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", f"{source}[{extras}]"]
    result = subprocess.run([*pip, "--constraint", pins], capture_output=True, text=True)
    if result.returncode and "ResolutionImpossible" in result.stderr:
        result = subprocess.run(pip, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"pip could not install jaxdeform:\n{result.stderr[-3000:]}")
    importlib.invalidate_caches()


SOURCE = Path("..")  # a checkout's own environment has everything already
if not (SOURCE / "jaxdeform" / "__init__.py").exists():
    # A second run of this cell must remember the versions that the first one found in memory.
    SOURCE, IN_MEMORY = fetch(), imported_versions() | globals().get("IN_MEMORY", {})
    install(SOURCE, keep=imported_versions())
    if stale := sorted(name for name, _ in imported_versions().items() - IN_MEMORY.items()):
        raise RuntimeError(
            f"jaxdeform is installed, but it needed another version of {', '.join(stale)}, which "
            "this session had already imported. Restart the session (in Colab: Runtime > Restart "
            "session), and run this cell again."
        )

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves GPU memory for torch

import jax
import jax.numpy as jnp

import jaxdeform as jd


def why_xla():
    """The reason that the kernels cannot run and its remedy, or None if they can."""
    if jax.default_backend() == "cpu" and not shutil.which("nvidia-smi"):
        return "This machine has no NVIDIA GPU. In Colab: Runtime > Change runtime type > T4 GPU."
    if jax.default_backend() == "cpu":
        return (
            "This machine has an NVIDIA driver, but JAX does not use it. Unset JAX_PLATFORMS, "
            f'run `pip install "jax[cuda12]=={jax.__version__}"`, and restart the session.'
        )
    try:
        jax.jit(lambda x: jd.normalize(x, implementation="pallas")).lower(jnp.ones(8))
    except ValueError as error:
        return f"The {str(error).partition(', but the ')[2] or error}"


WHY_XLA = why_xla()
KERNELS = not WHY_XLA
print(f"jaxdeform {jd.__version__} and JAX {jax.__version__} on {jax.devices()[0].device_kind}")
if KERNELS:
    print("The Pallas kernels are running.")
else:
    print(f"XLA is running: the same results, more slowly.\n{WHY_XLA}")
